#include "backends/fusion/RowPasses.h"

namespace neb::fusion {

static std::optional<RowPasses::SumOfPowers> matchSumOfPowers(llvm::ArrayRef<Instruction> code,
                                                              int sum) {
  // That operand of an instruction with this function, or -1.
  auto operandOf = [&](int i, Function function, int index = 0) {
    bool isArithmetic =
        i >= 0 && (code[i].opcode == Opcode::Map || code[i].opcode == Opcode::RowReduce);
    return isArithmetic && code[i].function == function ? code[i].operands[index] : -1;
  };
  int difference = operandOf(operandOf(sum, ReduceKind::Sum), UnaryKind::Exp);
  int values = operandOf(difference, BinaryKind::Sub),
      shift = operandOf(difference, BinaryKind::Sub, 1);
  int largest = operandOf(shift, BinaryKind::Max), floor = operandOf(shift, BinaryKind::Max, 1);
  if (floor < 0 || code[floor].opcode != Opcode::Constant ||
      operandOf(largest, ReduceKind::Max) != values)
    return std::nullopt;
  return RowPasses::SumOfPowers{values, largest, shift};
}

RowPasses::RowPasses(const Kernel &kernel, bool rescalesSums) {
  const std::vector<Instruction> &code = kernel.instructions;
  int count = static_cast<int>(code.size());

  // The first pass in which each instruction could run.
  std::vector<int> earliest(count);
  int lastLoop = 0;
  auto needsLoop = [&](int i) {
    return code[i].opcode == Opcode::RowReduce || (code[i].isStore() && varies[i]);
  };
  for (int i = 0; i < count; ++i) {
    bool operandVaries = false;
    for (int operand : code[i].operands) {
      operandVaries |= varies[operand];
      earliest[i] =
          std::max(earliest[i], earliest[operand] + (code[operand].opcode == Opcode::RowReduce));
    }
    if (auto sum = rescalesSums ? matchSumOfPowers(code, i) : std::nullopt) {
      rescaled[i] = *sum;
      earliest[i] = earliest[sum->largest];
    }
    varies.push_back(code[i].opcode != Opcode::RowReduce &&
                     (operandVaries || code[i].addressing.columnStride != 0));
    if (needsLoop(i))
      lastLoop = std::max(lastLoop, earliest[i]);
  }

  // Stores come after every read, so that they may overwrite an operand. The extra pass at the
  // end has no loop.
  passes.resize(lastLoop + 2);
  for (int i = 0; i < count; ++i)
    if (!varies[i] && !needsLoop(i))
      passes[code[i].isStore() ? lastLoop + 1 : earliest[i]].before.push_back(i);

  // Each loop computes what its reductions and stores need, and no more.
  std::vector<bool> computed(count);
  for (int index = 0; index <= lastLoop; ++index) {
    Pass &pass = passes[index];
    std::vector<bool> needed(count);
    for (int i = count - 1; i >= 0; --i) {
      bool endsHere = needsLoop(i) && index == (code[i].isStore() ? lastLoop : earliest[i]);
      if (!endsHere && !needed[i])
        continue;
      // A plain read costs as little as a reload.
      if (computed[i] && !code[i].operands.empty()) {
        pass.reload.push_back(i);
        if (keptAt.try_emplace(i, keptBytesPerColumn).second)
          keptBytesPerColumn += std::max<int64_t>(byteWidth(code[i].type), sizeof(float));
        continue;
      }
      computed[i] = true;
      pass.loop.push_back(i);
      for (int operand : rescaled.contains(i) ? llvm::ArrayRef<int>() : code[i].operands)
        needed[operand] = varies[operand];
    }
    std::ranges::reverse(pass.loop);
  }
}

} // namespace neb::fusion
