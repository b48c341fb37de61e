// Lanes have their own program counters, as since Volta. Those at the earliest instruction run
// together, and wait at a shuffle, product or barrier for the rest to reach that very instruction.
#include "test/cuda/double/Grid.h"

#include "test/cuda/double/Arithmetic.h"

#include <algorithm>
#include <cstring>

namespace neb::fake {
namespace {

constexpr uint32_t kAllLanes = UINT32_MAX;
constexpr size_t kEnded = SIZE_MAX;

struct Warp {
  unsigned firstThread;
  std::vector<Lanes> registers;
  std::array<size_t, kLanes> next;
};

class Grid {
public:
  Grid(const Launch &launch, GlobalMemory &memory)
      : launch(launch), code(launch.kernel->code), memory(memory), shared(launch.sharedBytes) {
    for (unsigned first = 0; first < launch.threads; first += kLanes) {
      Warp &warp = warps.emplace_back(Warp{first, std::vector<Lanes>(launch.kernel->registers)});
      for (auto [value, index] : launch.kernel->immediates)
        warp.registers[index].fill(value);
      for (int lane = 0; lane < kLanes; ++lane)
        warp.registers[kThreadRegister][lane] = first + lane;
    }
  }

  void runBlock(unsigned index) {
    block = index;
    sharedRaces = RaceDetector(true);
    for (Warp &warp : warps) {
      warp.registers[kBlockRegister].fill(block);
      warp.next.fill(0);
    }
    for (phase = 0;; ++phase) {
      for (Warp &warp : warps)
        runToBarrier(warp);
      size_t barrier = warps[0].next[0];
      for (Warp &warp : warps) {
        if (std::ranges::count(warp.next, barrier) != kLanes)
          throw Fault("the threads of a block do not all reach one barrier, shuffle or product");
        warp.next.fill(barrier + 1);
      }
      if (barrier == kEnded)
        return;
    }
  }

  const Instruction *current = nullptr;

private:
  static bool isTogether(const Instruction &i) {
    return i.opcode == Opcode::Shfl || i.opcode == Opcode::Mma;
  }

  /// Returns when no lane can go on.
  void runToBarrier(Warp &warp) {
    for (;;) {
      bool isConverged = std::ranges::count(warp.next, warp.next[0]) == kLanes;
      size_t earliest = kEnded;
      for (size_t at : warp.next)
        if (at < earliest && code[at].opcode != Opcode::Bar &&
            (isConverged || !isTogether(code[at])))
          earliest = at;
      if (earliest == kEnded)
        return;
      uint32_t mask = 0;
      for (int lane = 0; lane < kLanes; ++lane)
        mask |= static_cast<uint32_t>(warp.next[lane] == earliest) << lane;
      runStraight(warp, earliest, mask);
    }
  }

  /// Runs until a branch, a wait, or a place where other lanes stand.
  void runStraight(Warp &warp, size_t at, uint32_t mask) {
    size_t others = kEnded;
    for (size_t next : warp.next)
      others = next > at ? std::min(others, next) : others;
    auto moveTo = [&](uint32_t lanes, size_t target) {
      forEachLane(lanes, [&](int lane) { warp.next[lane] = target; });
    };
    for (; at != others; ++at) {
      const Instruction &i = *(current = &code.at(at));
      uint32_t enabled = mask;
      if (i.guard >= 0)
        forEachLane(mask, [&](int lane) {
          if (static_cast<bool>(warp.registers[i.guard][lane] & 1) == i.guardIsNegated)
            enabled &= ~(1U << lane);
        });
      if (i.opcode == Opcode::Bra || i.opcode == Opcode::Ret) {
        moveTo(mask, at + 1);
        return moveTo(enabled, i.opcode == Opcode::Ret ? kEnded : i.offset);
      }
      if (i.guard >= 0 && (i.opcode == Opcode::Bar || isTogether(i)))
        throw Fault("a guard on an instruction that all threads must run");
      if (i.opcode == Opcode::Bar || (isTogether(i) && mask != kAllLanes))
        break;
      if (isTogether(i))
        computeTogether(i, warp.registers.data());
      else if (i.opcode == Opcode::Ld || i.opcode == Opcode::St)
        forEachLane(enabled, [&](int lane) { access(i, warp, lane); });
      else
        compute(i, warp.registers.data(), enabled);
    }
    moveTo(mask, at);
  }

  void access(const Instruction &i, Warp &warp, int lane) {
    size_t width = i.types[0].bits / 8, count = i.operands.size() - 1, bytes = width * count;
    uint64_t address = warp.registers[i.operands[0]][lane] + i.offset;
    if (address % bytes != 0)
      throw Fault("a misaligned access");
    if (i.has(Modifier::Param)) {
      uint64_t bits = launch.arguments.at(address / 8) >> address % 8 * 8;
      warp.registers[i.operands[1]][lane] = extend(bits, i.types[0]);
      return;
    }
    bool isShared = i.has(Modifier::Shared);
    if (isShared ? address >= shared.size() || address + bytes > shared.size()
                 : !i.has(Modifier::Global))
      throw Fault("an access outside shared memory, or to no known space");
    std::byte *data = isShared ? &shared[address] : memory.at(address, bytes);
    RaceDetector &races = isShared ? sharedRaces : globalRaces;
    Accessor by = {block, phase, warp.firstThread + lane};
    if (i.opcode == Opcode::St)
      races.write(address, bytes, by);
    else
      races.read(address, bytes, by);
    for (size_t index = 0; index < count; ++index, data += width) {
      uint64_t &value = warp.registers[i.operands[1 + index]][lane];
      if (i.opcode == Opcode::St) {
        std::memcpy(data, &value, width);
      } else {
        std::memcpy(&value, data, width);
        value = extend(value, i.types[0]);
      }
    }
  }

  const Launch &launch;
  const std::vector<Instruction> &code;
  GlobalMemory &memory;
  std::vector<Warp> warps;
  std::vector<std::byte> shared;
  RaceDetector globalRaces{false}, sharedRaces{true};
  uint32_t block = 0, phase = 0;
};

} // namespace

void runGrid(const Launch &launch, GlobalMemory &memory) {
  Grid grid(launch, memory);
  unsigned block = 0;
  try {
    for (; block < launch.blocks; ++block)
      grid.runBlock(block);
  } catch (const Fault &fault) {
    throw Fault(launch.kernel->name + ", block " + std::to_string(block) + ", at" +
                grid.current->text + ": " + fault.what());
  }
}

} // namespace neb::fake
