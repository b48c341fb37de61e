#include "backends/cuda/compiler/Mapping.h"

#include "backends/cuda/compiler/StepWriter.h"

namespace neb::cuda {

using fusion::Instruction;
using fusion::Opcode;

/// Four floats are the widest access.
constexpr int kFullShare = 4;
constexpr int64_t kMostThreads = 1024;

static bool isAddressed(const Instruction &instruction) {
  return instruction.touchesMemory() || instruction.opcode == Opcode::Position;
}

/// A value for each row, stored once, takes a team that knows which of its lanes is the first.
static bool sharesRowValues(const fusion::Kernel &kernel) {
  return kernel.domain.columns > 1 && llvm::any_of(kernel.instructions, [](const Instruction &i) {
           return i.opcode == Opcode::RowReduce || (i.isStore() && i.addressing.columnStride == 0);
         });
}

static bool hasColumnSums(const fusion::Kernel &kernel) {
  return llvm::any_of(kernel.instructions,
                      [](const Instruction &i) { return i.opcode == Opcode::ColumnSum; });
}

/// How many neighbours a thread takes of so many, if they divide into such shares.
static int shareOf(int64_t count) {
  auto wanted = static_cast<int>(Tuning::current().share);
  return count % wanted == 0 ? wanted : kFullShare;
}

void flatten(fusion::Kernel &kernel) {
  auto inOrder = [](const fusion::Domain &domain, int64_t offset) {
    fusion::Layout layout = fusion::Layout::dense({domain.rows, domain.columns});
    layout.offset = offset;
    return domain.address(layout);
  };
  auto isUniform = [](const fusion::Addressing &addressing) {
    return addressing.rows.empty() && addressing.columnStride == 0;
  };
  if (sharesRowValues(kernel) || hasColumnSums(kernel) ||
      !llvm::all_of(kernel.instructions, [&](const Instruction &i) {
        return isUniform(i.addressing) ||
               i.addressing == inOrder(kernel.domain, i.addressing.offset);
      }))
    return;
  int64_t size = kernel.domain.rows * kernel.domain.columns;
  int64_t columns = size % kFullShare == 0 ? shareOf(size) : 1;
  kernel.domain = {size / columns, columns};
  for (Instruction &instruction : kernel.instructions)
    if (!isUniform(instruction.addressing))
      instruction.addressing = inOrder(kernel.domain, instruction.addressing.offset);
}

/// A reduction along an outer axis reads neighbours in memory from neighbouring rows.
static bool runsDownRows(const fusion::Kernel &kernel) {
  bool isStrided = false;
  for (const Instruction &instruction : llvm::make_filter_range(kernel.instructions, isAddressed)) {
    if (instruction.addressing.columnStride == 1)
      return false;
    isStrided |= instruction.addressing.columnStride != 0;
  }
  return isStrided && kernel.domain.rows >= kernel.domain.columns;
}

Mapping::Mapping(const fusion::Kernel &kernel)
    : reducesRows(sharesRowValues(kernel)), sumsColumns(hasColumnSums(kernel)),
      isAdjacent(kernel.domain.columns % kFullShare == 0), teams(kernel.domain.rows),
      threads(static_cast<int>(Tuning::current().threads)) {
  auto [rows, columns] = kernel.domain;
  share = isAdjacent || columns > kFullShare * kWarpSize ? shareOf(columns) : 1;
  lanes = divideUp(columns, share);
  if (reducesRows) {
    if (runsDownRows(kernel))
      lanes = 1;
    else if (lanes <= kWarpSize)
      lanes = static_cast<int64_t>(llvm::PowerOf2Ceil(lanes));
    else
      lanes = std::min(roundUp(lanes, kWarpSize), kMostThreads);
    threads = static_cast<int>(std::max<int64_t>(threads / lanes, 1) * lanes);
  }
  if (sumsColumns) {
    // Partial sums cost as much as a row, and this many threads fill the largest card. The order
    // of the sums thus depends on the kernel alone, and not on the card.
    constexpr int64_t kLeastRows = 4, kEnoughThreads = 1 << 18;
    teams = std::min(divideUp(rows, kLeastRows), divideUp(kEnoughThreads * share, columns));
  }
}

} // namespace neb::cuda
