// A fused kernel on a GPU. Mapping.h says which thread takes what. A row that fits its team's
// registers is read once; a longer one is computed again in each pass.
#include "backends/cuda/compiler/Functions.h"
#include "backends/cuda/compiler/Mapping.h"
#include "backends/cuda/compiler/StepWriter.h"
#include "backends/fusion/RowPasses.h"

namespace neb::cuda {
namespace {

using fusion::Instruction;
using fusion::Opcode;

/// The columns that a thread holds at one time.
struct Share {
  Regs columns;
  Regs inside; ///< Whether each is an element of the domain. Adjacent columns have one answer.
};

class FusedEmitter {
public:
  /// `partials` holds the teams' sums for each `ColumnSum`, by instruction.
  FusedEmitter(Code &code, const fusion::Kernel &kernel, const Mapping &mapping,
               const llvm::MapVector<int, View> &partials, bool takesIntegers)
      : code(code), domain(kernel.domain), all(kernel.instructions), mapping(mapping),
        plan(kernel, /*rescalesSums=*/mapping.span() < kernel.domain.columns), partials(partials),
        takesIntegers(takesIntegers), fitsRegisters(mapping.span() >= domain.columns),
        arrays(all.size()), values(all.size()) {}

  void emit() {
    // Threads past the last row stay for the barriers, so indices run somewhat past the domain.
    int64_t bound =
        (domain.rows + mapping.teams + mapping.threads) * mapping.lanes + domain.columns;
    index = bound < INT32_MAX / 2 ? code.i32 : code.i64;
    Reg thread = code.globalThread(index), rows = code.parameter(domain.rows, index);
    team = thread / mapping.lanes;
    lane = thread % mapping.lanes;
    for (int i = 0; i < std::ssize(all); ++i)
      if (all[i].touchesMemory())
        arrays[i] = code.buffer(startOf(i), all[i].type);
    if (!mapping.sumsColumns)
      return emitRow(team, team < rows);

    Reg teams = code.parameter(mapping.teams, index), isTeam = team < teams;
    Regs totals;
    if (fitsRegisters)
      totals.assign(partials.size() * mapping.share, code.constant(code.f32, 0));
    totals = code.loop(0, rows, teams, totals, [&](const Reg &first, const Regs &carried) {
      columnSums = carried;
      isFirstRow = first == 0;
      emitRow(first + team, isTeam & (first + team < rows));
      // The next row's reductions take the same shared memory.
      if (code.sharedBytes > 0)
        code.barrier();
      return columnSums;
    });
    if (!fitsRegisters)
      return;
    active = isTeam;
    for (auto [position, entry] : llvm::enumerate(partials))
      store(entry.first, shareAt(code.constant(index, 0)),
            Regs(llvm::ArrayRef(totals).slice(position * mapping.share, mapping.share)));
  }

  /// What `emit`'s code reads and writes. The cache serves what one pass reads twice.
  int64_t movedBytes() const { return llvm::sum_of(llvm::make_second_range(accesses), int64_t{0}); }

private:
  void countAccess(int i) {
    const auto &[rows, columnStride, offset] = all[i].addressing;
    bool isGather = all[i].opcode == Opcode::Gather;
    int64_t count = isGather ? domain.rows : 1;
    for (const fusion::Run &run : isGather ? llvm::ArrayRef<fusion::Run>() : rows)
      count *= run.stride == 0 ? 1 : run.size;
    count *= columnStride == 0 ? 1 : domain.columns;
    fusion::Place place = all[i].place;
    int64_t &bytes =
        accesses[{passes, all[i].isStore(), place.space, place.index, place.offsetBytes}];
    bytes = std::max(bytes, count * fusion::byteWidth(all[i].type));
  }

  fusion::Place startOf(int i) const {
    if (all[i].opcode == Opcode::ColumnSum)
      return partials.find(i)->second.place;
    fusion::Place start = all[i].place;
    start.offsetBytes += all[i].addressing.offset * fusion::byteWidth(all[i].type);
    return start;
  }

  Reg rowOffset(int i) {
    if (all[i].opcode == Opcode::ColumnSum)
      return team.to(code.i64) * domain.columns;
    Reg offset = code.constant(code.i64, 0), rest = row;
    llvm::ArrayRef<fusion::Run> runs = all[i].addressing.rows;
    for (const fusion::Run &run : llvm::reverse(runs)) {
      bool isOutermost = &run == runs.begin();
      offset = offset + (isOutermost ? rest : rest % run.size).to(code.i64) * run.stride;
      if (!isOutermost)
        rest = rest / run.size;
    }
    return offset;
  }

  /// From the start of an instruction's array; `share` is null for a value of the row.
  Regs offsetsOf(int i, const Share *share) {
    Reg start = rowOffset(i);
    if (!share)
      return {start};
    int64_t stride = all[i].addressing.columnStride;
    start = start + share->columns[0].to(code.i64) * stride;
    int64_t distance = (mapping.isAdjacent ? 1 : mapping.lanes) * stride;
    return llvm::map_to_vector<4>(llvm::seq(mapping.share),
                                  [&](int element) { return start + element * distance; });
  }

  /// What is known of the address of a share's first element, or zero.
  int alignmentOf(int i) const {
    const fusion::Addressing &addressing = all[i].addressing;
    int bytes = std::min<int>(mapping.share * fusion::byteWidth(all[i].type), 16);
    auto keepsIt = [&](const fusion::Run &run) { return run.stride % mapping.share == 0; };
    bool isAligned = mapping.isAdjacent && addressing.columnStride == 1 &&
                     startOf(i).offsetBytes % bytes == 0 && llvm::all_of(addressing.rows, keepsIt);
    return isAligned ? bytes : 0;
  }

  /// An element of a share, as a constant distance from the first, so that accesses can be joined.
  std::tuple<Array, int64_t, int> locate(int i, const Regs &offsets, int element) {
    if (int alignment = alignmentOf(i))
      return {arrays[i] + offsets[0], element,
              llvm::MinAlign(alignment, element * fusion::byteWidth(all[i].type))};
    return {arrays[i] + offsets[element], 0, 0};
  }

  Share shareAt(const Reg &first) {
    Share share;
    for (int element = 0; element < mapping.share; ++element) {
      share.columns.push_back(first + (mapping.isAdjacent ? lane * mapping.share + element
                                                          : lane + element * mapping.lanes));
      share.inside.push_back(mapping.isAdjacent && element > 0
                                 ? share.inside[0]
                                 : active & (share.columns.back() < domain.columns));
    }
    return share;
  }

  /// Calls `visit` with the elements that one condition guards.
  void forEachGuard(const Share &share,
                    llvm::function_ref<void(const Reg &, llvm::iota_range<int>)> visit) const {
    int together = mapping.isAdjacent ? mapping.share : 1;
    for (int first = 0; first < mapping.share; first += together)
      visit(share.inside[first], llvm::seq(first, first + together));
  }

  /// All reads start before any arithmetic, so that their latencies overlap.
  void load(llvm::ArrayRef<int> reads, const Share &share) {
    for (int i : reads)
      countAccess(i);
    auto offsets = llvm::map_to_vector(reads, [&](int i) { return offsetsOf(i, &share); });
    forEachGuard(share, [&](const Reg &inside, llvm::iota_range<int> elements) {
      auto loadAll = [&] {
        Regs loaded;
        for (auto [i, offset] : llvm::zip_equal(reads, offsets))
          for (int element : elements) {
            auto [array, distance, alignment] = locate(i, offset, element);
            loaded.push_back(array.load(distance, alignment));
          }
        return loaded;
      };
      Regs loaded = code.when(inside, loadAll, Regs(reads.size() * elements.size(), 0));
      for (auto [position, value] : llvm::enumerate(loaded))
        values[reads[position / elements.size()]].push_back(value);
    });
  }

  void store(int i, const Share &share, const Regs &stored) {
    countAccess(i);
    Regs offsets = offsetsOf(i, &share);
    forEachGuard(share, [&](const Reg &inside, llvm::iota_range<int> elements) {
      code.when(inside, [&] {
        for (int element : elements) {
          auto [array, distance, alignment] = locate(i, offsets, element);
          array.store(distance, stored[element], alignment);
        }
      });
    });
  }

  Reg operand(int i, int position, int element) const {
    int source = all[i].operands[position];
    return values[source][plan.varies[source] ? element : 0];
  }

  Regs operandOfShare(int i) const {
    return llvm::map_to_vector<4>(llvm::seq(mapping.share),
                                  [&](int element) { return operand(i, 0, element); });
  }

  /// Any instruction but a reduction or a store; `share` is null for a value of the row.
  void compute(int i, const Share *share) {
    const Instruction &instruction = all[i];
    bool isAddressed = instruction.opcode != Opcode::Constant && instruction.opcode != Opcode::Map;
    if (instruction.touchesMemory())
      countAccess(i);
    Regs offsets = isAddressed ? offsetsOf(i, share) : Regs();
    auto computeElement = [&](int element) -> Reg {
      const Reg &inside = share ? share->inside[element] : active;
      switch (instruction.opcode) {
      case Opcode::Constant:
        if (auto integer = llvm::dyn_cast<mlir::IntegerAttr>(instruction.constant);
            integer && takesIntegers)
          return code.parameter(integer.getValue().getSExtValue(), instruction.type);
        return code.constant(instruction.constant);
      case Opcode::Position:
        return code.map(fusion::Movement::Convert,
                        {offsets[element] + instruction.addressing.offset}, code.i64,
                        instruction.type);
      case Opcode::Read:
        return arrays[i].loadIf(inside, offsets[element]);
      case Opcode::Gather:
        return arrays[i].loadIf(inside, offsets[element] + operand(i, 0, element));
      case Opcode::MaskedRead:
        return arrays[i].loadIf(inside & operand(i, 0, element), offsets[element],
                                operand(i, 1, element));
      case Opcode::Map:
        return mapOnGpu(
            code, instruction.function,
            llvm::map_to_vector<4>(llvm::seq<int>(instruction.operands.size()),
                                   [&](int position) { return operand(i, position, element); }),
            all[instruction.operands.back()].type, instruction.type);
      case Opcode::RowReduce:
      case Opcode::ColumnSum:
      case Opcode::Write:
        break;
      }
      llvm_unreachable("reductions and stores are not computed");
    };
    values[i] = llvm::map_to_vector<4>(llvm::seq(share ? mapping.share : 1), computeElement);
  }

  void emitRow(const Reg &number, const Reg &exists) {
    row = number;
    active = exists;
    for (const fusion::RowPasses::Pass &pass : plan.passes) {
      auto isStore = [&](int i) { return all[i].isStore(); };
      for (int i : pass.before)
        if (!isStore(i))
          compute(i, nullptr);
      storeRowValues(llvm::filter_to_vector(pass.before, isStore));
      if (!pass.loop.empty())
        emitPass(pass);
      ++passes;
    }
  }

  void storeRowValues(llvm::ArrayRef<int> stores) {
    if (stores.empty())
      return;
    // The first lane may store over a value that the other lanes have yet to read.
    if (mapping.lanes > 1 && llvm::any_of(stores, [&](int i) { return isAlsoRead(all[i].place); }))
      code.barrier();
    code.when(active & (lane == 0), [&] {
      for (int i : stores) {
        countAccess(i);
        arrays[i].store(rowOffset(i), operand(i, 0, 0));
      }
    });
  }

  bool isAlsoRead(const fusion::Place &place) const {
    return llvm::any_of(all, [&](const Instruction &other) {
      return other.opcode == Opcode::Read && other.place.space == place.space &&
             other.place.index == place.index && other.place.offsetBytes == place.offsetBytes;
    });
  }

  Reg combine(int i, const Reg &a, const Reg &b) const {
    return apply(fusion::combinerOf(std::get<ReduceKind>(all[i].function)), a, b);
  }

  Reg identity(int i) {
    return code.constant(fusion::identityOf(std::get<ReduceKind>(all[i].function), all[i].type));
  }

  void emitPass(const fusion::RowPasses::Pass &pass) {
    auto reductions = llvm::filter_to_vector(
        pass.loop, [&](int i) { return all[i].opcode == Opcode::RowReduce; });
    auto stores = llvm::filter_to_vector(pass.loop, [&](int i) { return all[i].isStore(); });
    auto emitSpan = [&](const Reg &first, Regs partial) {
      Share share = shareAt(first);
      computeOperands(pass.loop, share);
      Regs before = partial;
      for (auto [i, value] : llvm::zip_equal(reductions, partial)) {
        Regs terms;
        if (const auto *sum = plan.rescaled.find(i); sum != plan.rescaled.end()) {
          size_t largest = llvm::find(reductions, sum->second.largest) - reductions.begin();
          value = value * powerOf(sum->second, before[largest], partial[largest]);
          for (const Reg &term : operandOfShare(sum->second.largest))
            terms.push_back(powerOf(sum->second, term, partial[largest]));
        } else {
          terms = operandOfShare(i);
        }
        for (auto [term, inside] : llvm::zip_equal(terms, share.inside))
          value = select(inside, combine(i, value, term), value);
      }
      for (int i : stores)
        if (all[i].opcode == Opcode::Write)
          store(i, share, operandOfShare(i));
        else
          addToColumnSum(i, share);
      return partial;
    };
    Regs partial = llvm::map_to_vector<4>(reductions, [&](int i) { return identity(i); });
    Reg zero = code.constant(index, 0);
    partial = fitsRegisters ? emitSpan(zero, partial)
                            : code.loop(zero, domain.columns, mapping.span(), partial, emitSpan);
    reduceAcrossTeam(reductions, partial);
    // Each lane's sum is of powers below its own largest value.
    for (auto [i, value] : llvm::zip_equal(reductions, partial))
      if (const auto *sum = plan.rescaled.find(i); sum != plan.rescaled.end()) {
        int largest = sum->second.largest;
        Reg own = partial[llvm::find(reductions, largest) - reductions.begin()];
        reduceAcrossTeam(i, {value * powerOf(sum->second, own, values[largest][0])});
      }
  }

  Reg powerOf(const fusion::RowPasses::SumOfPowers &sum, const Reg &value, const Reg &largest) {
    Reg shift = max(largest, code.constant(all[all[sum.shift].operands[1]].constant));
    return mapOnGpu(code, UnaryKind::Exp, {value - shift}, code.f32, code.f32);
  }

  /// Computes what the reductions and stores among `instructions` need and no register holds.
  void computeOperands(llvm::ArrayRef<int> instructions, const Share &share) {
    std::vector<bool> needed(all.size());
    llvm::SmallVector<int> reads, others;
    for (int i = static_cast<int>(all.size()) - 1; i >= 0; --i) {
      if (plan.varies[i] && !fitsRegisters)
        values[i].clear();
      bool isEnd = all[i].opcode == Opcode::RowReduce || all[i].isStore();
      if (isEnd ? !llvm::is_contained(instructions, i) : !needed[i] || !values[i].empty())
        continue;
      if (!isEnd)
        (all[i].opcode == Opcode::Read ? reads : others).push_back(i);
      for (int source : plan.rescaled.contains(i) ? llvm::ArrayRef<int>() : all[i].operands)
        needed[source] = true;
    }
    if (!reads.empty())
      load(reads, share);
    for (int i : llvm::reverse(others))
      compute(i, &share);
  }

  void addToColumnSum(int i, const Share &share) {
    Regs terms = operandOfShare(i);
    if (fitsRegisters) {
      Reg *totals = &columnSums[(partials.find(i) - partials.begin()) * mapping.share];
      for (auto [element, term] : llvm::enumerate(terms))
        totals[element] = select(active, totals[element] + term, totals[element]);
      return;
    }
    for (auto [term, offset, inside] : llvm::zip_equal(terms, offsetsOf(i, &share), share.inside))
      term = arrays[i].loadIf(inside & (isFirstRow == false), offset) + term;
    store(i, share, terms);
  }

  /// Gives every lane the result: by shuffles within each warp, and by shared memory between them.
  void reduceAcrossTeam(llvm::ArrayRef<int> reductions, const Regs &partial) {
    auto reduceWarp = [&](int i, const Reg &value, int64_t lanes) {
      return code.reduceLanes(value, lanes,
                              [&](const Reg &a, const Reg &b) { return combine(i, a, b); });
    };
    for (auto [i, value] : llvm::zip_equal(reductions, partial))
      values[i] = {reduceWarp(i, value, std::min<int64_t>(mapping.lanes, kWarpSize))};
    if (mapping.lanes <= kWarpSize || reductions.empty())
      return;

    int64_t warps = mapping.lanes / kWarpSize;
    auto slotsRead = static_cast<int64_t>(llvm::PowerOf2Ceil(warps));
    Reg warp = code.thread() / kWarpSize, inWarp = code.thread() % kWarpSize;
    auto slots = llvm::map_to_vector(
        reductions, [&](int i) { return code.shared(all[i].type, code.threads / kWarpSize); });
    for (auto [i, array] : llvm::zip_equal(reductions, slots))
      array.storeIf(inWarp == 0, warp, values[i][0]);
    code.barrier();
    Reg slot = inWarp % slotsRead, firstSlot = warp - warp % warps;
    for (auto [i, array] : llvm::zip_equal(reductions, slots))
      values[i] = {
          reduceWarp(i, array.loadIf(slot < warps, firstSlot + slot, identity(i)), slotsRead)};
  }

  Code &code;
  fusion::Domain domain;
  const std::vector<Instruction> &all;
  const Mapping &mapping;
  fusion::RowPasses plan;
  const llvm::MapVector<int, View> &partials;
  bool takesIntegers; ///< Whether integer constants are arguments.
  bool fitsRegisters;
  mlir::Type index; ///< Of threads, rows and columns. Offsets in memory are always i64.
  Reg team, lane, row, active, isFirstRow;
  std::vector<Array> arrays;
  std::vector<Regs> values; ///< Of each instruction: one for the row, or one for each of a share.
  Regs columnSums;          ///< This thread's share of each, while the row fits the registers.
  int passes = 0;
  /// Bytes, by the pass, whether they are stored, and their buffer.
  std::map<std::tuple<int, bool, fusion::Space, uint32_t, int64_t>, int64_t> accesses;
};

/// Adds up the teams' partial sums, in an order that depends on their number alone.
void writeColumnTotals(StepWriter &step, const View &partials, fusion::Place target) {
  constexpr int kSlices = 32;
  int64_t blocks = divideUp(partials.shape[1], kWarpSize);
  step.launch("column_totals", blocks, kSlices * kWarpSize, [&](Code &code) {
    Reg teams = code.parameter(partials.shape[0], code.i64);
    Reg columns = code.parameter(partials.shape[1], code.i64);
    Reg slice = code.thread() / kWarpSize, lane = code.thread() % kWarpSize;
    Reg column = code.block().to(code.i64) * kWarpSize + lane.to(code.i64);
    Array terms = code.buffer(partials.place, code.f32) + column;
    Regs sum = code.loop(slice.to(code.i64), select(column < columns, teams, 0), kSlices,
                         {code.constant(code.f32, 0)}, [&](const Reg &team, const Regs &before) {
                           return Regs{before[0] + terms.load(team * columns)};
                         });
    Array sums = code.shared(code.f32, code.threads);
    sums.store(code.thread(), sum[0]);
    code.barrier();
    code.when((slice == 0) & (column < columns), [&] {
      Reg total = sum[0];
      for (int other = 1; other < kSlices; ++other)
        total = total + sums.load(lane + other * kWarpSize);
      code.buffer(target, code.f32).store(column, total);
    });
  });
  // The fused kernel has written them, too.
  step.countBytes(2 * partials.elements() * fusion::byteWidth(partials.element));
}

} // namespace

void writeFused(StepWriter &step, fusion::Kernel kernel) {
  // Kernels of one row are small, and many differ only in a number, such as a dropout stream.
  bool takesIntegers = kernel.domain.rows == 1;
  flatten(kernel);
  Mapping mapping(kernel);
  llvm::MapVector<int, View> partials;
  for (auto [i, instruction] : llvm::enumerate(kernel.instructions))
    if (instruction.opcode == Opcode::ColumnSum)
      partials[i] = step.temporary(instruction.type, {mapping.teams, kernel.domain.columns});
  int64_t movedBytes = 0;
  step.launch("fused", divideUp(mapping.teams * mapping.lanes, mapping.threads), mapping.threads,
              [&](Code &code) {
                FusedEmitter emitter(code, kernel, mapping, partials, takesIntegers);
                emitter.emit();
                movedBytes = emitter.movedBytes();
              });
  step.countBytes(movedBytes);
  for (const auto &[i, view] : partials)
    writeColumnTotals(step, view, kernel.instructions[i].place);
}

} // namespace neb::cuda
