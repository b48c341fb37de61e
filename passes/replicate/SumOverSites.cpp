#include "passes/replicate/SumOverSites.h"

#include "passes/Stages.h"
#include "passes/compress/Channel.h"
#include "passes/compress/Codecs.h"
#include "passes/replicate/Router.h"
#include "support/Sites.h"
#include "support/TensorNames.h"

using namespace mlir;

namespace neb {
namespace {

/// Below this width a codec's scales would cost more than it saves.
constexpr int64_t kLeastWidth = 16;
/// Few values are best chosen from many, so a sparse codec sees a matrix in rows of this length.
constexpr int64_t kSparseWidth = 4096;
constexpr double kMostSparseShare = 1.0 / 8;
/// What one stage sends. Uncompressed, it is half of what a message may hold.
constexpr int64_t kMostStageValues = int64_t{1} << 27;

/// Some rows of a term, as a matrix.
struct Slice {
  size_t term = 0;
  int64_t first = 0, rows = 0;
  size_t adder = 0; ///< The site that adds it up, if one does.
};

/// What a slice's adder has made of it.
struct Sum {
  Values parts;
  Value dropped;
};

class SumBuilder {
public:
  SumBuilder(GraphOp graph, SymbolTable &symbols, ArrayRef<std::vector<Term>> terms,
             const Codec &codec, bool feedsBack)
      : graph(graph), symbols(symbols), terms(terms), codec(codec), feedsBack(feedsBack),
        sharesAdding(neb::sharesAdding(terms.size())),
        hasStandIns(sharesAdding && findOp<ExchangeOp>(graph.getParentOp()).getSitesMayLeave()),
        ops(OpBuilder::atBlockEnd(graph.getBody())), b(ops, graph.getLoc()),
        router(graph.getParentOp(), b) {}

  void build() {
    cutSlices();
    for (size_t site = 0; site < terms.size(); ++site) {
      own.push_back(buildStages("send", site, [&](size_t index) { return encode(site, index); }));
      for (auto [slice, parts] : llvm::zip(slices, own.back()))
        for (size_t other = 0; other < terms.size(); ++other)
          if (!sharesAdding || other == slice.adder)
            router.request(parts, deviceOf(other, slice.term));
          else if (hasStandIns && other == standInOf(slice.adder, terms.size()))
            router.request(parts, deviceOf(other, slice.term), cloudOf(slice.adder));
      router.deliver();
    }
    sums.resize(slices.size());
    standInSums.resize(slices.size());
    for (size_t site = 0; sharesAdding && site < terms.size(); ++site) {
      addUpShare(site, site, sums);
      if (hasStandIns)
        addUpShare(standInOf(site, terms.size()), site, standInSums);
    }
    for (size_t site = 0; site < terms.size(); ++site)
      merge(site);
  }

private:
  RankedTensorType typeOfTerm(size_t term) const {
    return VariableOp(terms[0][term].like).getTensorType();
  }

  StringRef deviceOf(size_t site, size_t term) const {
    return *VariableOp(terms[site][term].like).getDevice();
  }

  StringRef cloudOf(size_t site) const {
    return symbols.lookup<DeviceOp>(deviceOf(site, 0)).getCloudName();
  }

  /// The matrix that a codec sees, or nothing for a tensor that crosses exactly. Vectors are a tiny
  /// part of a model. A narrow matrix, as LoRA has, is taken in long rows.
  std::optional<Shape> matrixOf(size_t term) const {
    RankedTensorType type = typeOfTerm(term);
    if (type.getRank() < 2)
      return std::nullopt;
    int64_t width = type.getShape().back(), rest = type.getNumElements() / width;
    if (codec.reduction == Reduction::TopK && codec.share <= kMostSparseShare &&
        width * rest >= kSparseWidth)
      return Shape{llvm::divideCeilSigned(width * rest, kSparseWidth), kSparseWidth};
    if (width < kLeastWidth)
      std::swap(width, rest);
    return width < kLeastWidth ? std::nullopt : std::optional(Shape{rest, width});
  }

  int64_t widthOf(size_t term) const {
    return matrixOf(term) ? matrixOf(term)->back() : typeOfTerm(term).getNumElements();
  }

  /// Each site adds an equal share of the matrices, and the sites take the other tensors in turn.
  void cutSlices() {
    int64_t total = 0, dealt = 0;
    for (size_t term = 0; term < terms[0].size(); ++term)
      total += matrixOf(term) ? llvm::product_of(*matrixOf(term)) : 0;
    int64_t share = sharesAdding ? llvm::divideCeil(total, terms.size()) : total;
    for (size_t term = 0; term < terms[0].size(); ++term) {
      std::optional<Shape> matrix = matrixOf(term);
      if (!matrix)
        slices.push_back({term, 0, 1, term % terms.size()});
      for (int64_t first = 0; matrix && first < matrix->front(); first += slices.back().rows) {
        int64_t room = std::min(kMostStageValues, share - dealt % share);
        int64_t rows =
            std::min(matrix->front() - first, llvm::divideCeilSigned(room, matrix->back()));
        slices.push_back({term, first, rows, static_cast<size_t>(dealt / share)});
        dealt += rows * matrix->back();
      }
    }
  }

  /// Makes stages on the site's devices, of what `buildFor` builds for each slice that it `takes`.
  /// Gives what that returns, as the stages' results.
  std::vector<Values> buildStages(StringRef name, size_t site,
                                  function_ref<Values(size_t)> buildFor,
                                  function_ref<bool(const Slice &)> takes = nullptr) {
    llvm::MapVector<std::pair<StringRef, int64_t>, SmallVector<size_t>> groups;
    llvm::StringMap<std::pair<int64_t, int64_t>> filling; // by device: the stage, and its values
    for (auto [index, slice] : llvm::enumerate(slices)) {
      if (takes && !takes(slice))
        continue;
      auto &[stage, values] = filling[deviceOf(site, slice.term)];
      int64_t size = slice.rows * widthOf(slice.term);
      if (values > 0 && values + size > kMostStageValues)
        std::tie(stage, values) = std::pair(stage + 1, 0);
      values += size;
      groups[{deviceOf(site, slice.term), stage}].push_back(index);
    }
    std::vector<Values> results(slices.size());
    for (const auto &[place, indices] : groups) {
      auto [device, number] = place;
      StageOp stage = buildStage(
          b, Phase::Norm, nameOf(name, device) + (number > 0 ? "." + std::to_string(number) : ""),
          device, {}, [&](ValueRange) {
            Values all;
            for (size_t index : indices)
              llvm::append_range(all, results[index] = buildFor(index));
            return all;
          });
      for (auto result = stage.result_begin(); size_t index : indices)
        for (Value &part : results[index])
          part = *result++;
    }
    return results;
  }

  /// Stages of one name share their memory, which graphs that run side by side cannot.
  std::string nameOf(StringRef name, StringRef device) {
    return ((graph.getDelay() > 0 ? graph.getName() + "." : Twine()) + name + "." + device).str();
  }

  Value asMatrix(size_t term, Value tensor) {
    std::optional<Shape> matrix = matrixOf(term);
    if (!matrix)
      return tensor;
    if (int64_t size = llvm::product_of(*matrix); size > sizeOf(tensor))
      tensor = b.pad(b.reshape(tensor, {sizeOf(tensor)}), {0}, {size});
    return b.reshape(tensor, *matrix);
  }

  Value asTensor(size_t term, ValueRange pieces) {
    Value whole = pieces.size() == 1 ? pieces[0] : b.concat(pieces, 0);
    if (int64_t size = typeOfTerm(term).getNumElements(); size < sizeOf(whole))
      whole = b.sliceAxis(b.reshape(whole, {sizeOf(whole)}), 0, 0, size);
    return b.reshape(whole, typeOfTerm(term).getShape());
  }

  /// Builds both ends of the codec. The end that is not needed is dead, and goes.
  Value passThrough(const Slice &slice, Value rows, function_ref<Value(Value)> send) {
    if (!matrixOf(slice.term) || codec.isNone())
      return send(rows);
    Value given = codec.reduction == Reduction::Svd ? b.unsqueeze(rows, 0) : rows;
    return b.reshape(buildCodec(codec, given, {{b}, {b}, send}).restored, shapeOf(rows));
  }

  VariableOp residualOf(size_t site, size_t term) {
    if (!feedsBack || !matrixOf(term))
      return {};
    VariableOp residual = addState(symbols, terms[site][term].like, "residual");
    residual.setDispensable(true);
    return residual;
  }

  Value give(size_t site, size_t term) {
    Value tensor = terms[site][term].give(b);
    VariableOp residual = residualOf(site, term);
    return residual ? b.add(tensor, b.read(residual)) : tensor;
  }

  Values encode(size_t site, size_t index) {
    const Slice &slice = slices[index];
    Value rows = asMatrix(slice.term, give(site, slice.term));
    if (matrixOf(slice.term))
      rows = b.sliceAxis(rows, 0, slice.first, slice.rows);
    Values parts;
    passThrough(slice, rows, [&](Value part) { return parts.emplace_back(part); });
    return parts;
  }

  Value zerosLike(const Slice &slice) {
    RankedTensorType type = typeOfTerm(slice.term);
    return b.splat(matrixOf(slice.term) ? Shape{slice.rows, widthOf(slice.term)}
                                        : Shape(type.getShape()),
                   type.getElementType(), 0);
  }

  /// Takes `parts` into the stage that is being built, from its own device.
  Value decode(const Slice &slice, ValueRange parts) {
    Values taken = takeIn(b, parts);
    ArrayRef<Value> rest = taken;
    return passThrough(slice, zerosLike(slice), [&](Value) { return rest.consume_front(); });
  }

  /// The sum of all sites' terms. Also gives the site's own, as the others have it.
  Value addUp(size_t site, size_t index, Value &restoredOwn) {
    Value sum;
    for (size_t other = 0; other < terms.size(); ++other) {
      Value term =
          decode(slices[index], router.get(own[other][index], deviceOf(site, slices[index].term)));
      restoredOwn = other == site ? term : restoredOwn;
      sum = sum ? b.add(sum, term) : term;
    }
    return sum;
  }

  /// Lets `site` add up the slices of `adder`.
  void addUpShare(size_t site, size_t adder, std::vector<Sum> &found) {
    auto isOwn = [&](const Slice &slice) { return slice.adder == adder; };
    std::vector<Values> results = buildStages(
        site == adder ? "add" : "stand_in", site,
        [&](size_t index) {
          Value ignored, sum = addUp(site, index, ignored);
          Values parts;
          Value restored =
              passThrough(slices[index], sum, [&](Value part) { return parts.emplace_back(part); });
          if (residualOf(site, slices[index].term))
            parts.push_back(b.sub(sum, restored));
          return parts;
        },
        isOwn);
    for (auto [slice, parts, sum] : llvm::zip(slices, results, found)) {
      if (!isOwn(slice))
        continue;
      sum = {parts, residualOf(site, slice.term) ? parts.back() : Value()};
      sum.parts.pop_back_n(sum.dropped != nullptr);
      for (size_t other = 0; other < terms.size(); ++other)
        router.request(sum.parts, deviceOf(other, slice.term), site == adder ? "" : cloudOf(adder));
    }
    router.deliver();
  }

  void mergeTerm(size_t site, size_t term) {
    VariableOp residual = residualOf(site, term);
    Values pieces, delivered;
    for (auto [index, slice] : llvm::enumerate(slices)) {
      if (slice.term != term)
        continue;
      Value &restored = delivered.emplace_back();
      pieces.push_back(sharesAdding
                           ? decode(slice, router.get(sums[index].parts, deviceOf(site, term)))
                           : addUp(site, index, restored));
      if (sharesAdding && residual)
        restored = decode(slice, own[site][index]);
      // What the sum has lost goes with its adder's next term.
      if (sharesAdding && residual && slice.adder == site)
        restored = b.sub(restored, takeIn(b, sums[index].dropped)[0]);
      if (!hasStandIns)
        continue;
      const Sum &spare = standInSums[index];
      Value isAway =
          b.compare(Predicate::Gt, takeSetting(b, Twine(kIsAwayPrefix) + cloudOf(slice.adder)), 0);
      pieces.back() = b.select(isAway, decode(slice, router.get(spare.parts, deviceOf(site, term))),
                               pieces.back());
      if (residual && standInOf(slice.adder, terms.size()) == site)
        restored = b.select(isAway, b.sub(restored, takeIn(b, spare.dropped)[0]), restored);
    }
    if (residual)
      b.create<WriteOp>(b.sub(give(site, term), asTensor(term, delivered)), residual.getName());
    terms[site][term].take(b, asTensor(term, pieces));
  }

  void merge(size_t site) {
    llvm::MapVector<StringRef, SmallVector<size_t>> byDevice;
    for (size_t term = 0; term < terms[site].size(); ++term)
      byDevice[deviceOf(site, term)].push_back(term);
    for (const auto &[device, held] : byDevice)
      buildStage(b, Phase::Norm, nameOf("merge", device), device, {}, [&](ValueRange) {
        for (size_t term : held)
          mergeTerm(site, term);
        return Values();
      }).setYields(true);
  }

  GraphOp graph;
  SymbolTable &symbols;
  ArrayRef<std::vector<Term>> terms;
  const Codec &codec;
  bool feedsBack, sharesAdding, hasStandIns;
  OpBuilder ops;
  Builder b;
  Router router;
  std::vector<Slice> slices;
  std::vector<std::vector<Values>> own; ///< By site and slice: its term, compressed.
  std::vector<Sum> sums, standInSums;   ///< By slice.
};

} // namespace

Value takeSetting(Builder &b, const Twine &name) {
  auto stage = cast<StageOp>(b.ops.getInsertionBlock()->getParentOp());
  Block &graph = *stage->getBlock();
  std::string text = name.str();
  for (InputOp input : graph.getOps<InputOp>())
    if (input.getDeviceAttr() == stage.getDeviceAttr() && input.getName() == text)
      return takeIn(b, input.getResult())[0];
  auto ops = OpBuilder::atBlockBegin(&graph);
  auto input = InputOp::create(ops, b.loc, RankedTensorType::get({}, ops.getF32Type()),
                               InputRole::Setting, text, stage.getDeviceAttr());
  return takeIn(b, input.getResult())[0];
}

bool needsErrorFeedback(const Codec &codec) {
  return codec.reduction != Reduction::None || bitsOf(codec.format) < 8;
}

double countCopiesSent(size_t sites) {
  return (static_cast<double>(sites) - 1) * (sharesAdding(sites) ? 2.0 / sites : 1);
}

double estimateHeldBytes(ArrayRef<Codec> codecs, size_t sites, bool sitesMayLeave) {
  double term = 0;
  for (const Codec &codec : codecs)
    term = std::max(term, estimateUnpackedRatio(codec));
  double residual = llvm::any_of(codecs, needsErrorFeedback);
  double shares = sharesAdding(sites) ? 1 + sitesMayLeave : 0;
  return term * (1 + std::max(1.0, shares) * countCopiesSent(sites)) +
         residual * (1 + shares / sites);
}

VariableOp addState(SymbolTable &symbols, VariableOp like, StringRef suffix) {
  OpBuilder ops(like.getContext());
  StringRef weight = like.getOf().value_or(like.getKey());
  std::string name = (weight + "." + suffix).str();
  std::string symbol = name + "@" + like.getDevice()->str();
  if (auto known = symbols.lookup<VariableOp>(symbol))
    return known;
  auto state = VariableOp::create(ops, like.getLoc(), VariableKind::State, symbol, like.getType(),
                                  like.getDeviceAttr(), ops.getStringAttr(weight));
  state.setStoredName(name);
  symbols.insert(state, std::next(Block::iterator(like)));
  return state;
}

void buildSumOverSites(GraphOp graph, SymbolTable &symbols, ArrayRef<std::vector<Term>> terms,
                       const Codec &codec, bool feedsBack) {
  SumBuilder(graph, symbols, terms, codec, feedsBack).build();
}

} // namespace neb
