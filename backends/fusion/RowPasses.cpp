#include "backends/fusion/RowPasses.h"

namespace neb::fusion {

RowPasses::RowPasses(const Kernel &kernel) {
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
      for (int operand : code[i].operands)
        needed[operand] = varies[operand];
    }
    std::ranges::reverse(pass.loop);
  }
}

} // namespace neb::fusion
