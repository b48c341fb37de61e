// A fused kernel, for any device: straight-line code that says what happens at one element of a
// domain of rows and columns. A backend chooses the loops.
#pragma once

#include "backends/fusion/Grouping.h"

namespace neb::fusion {

enum class Opcode : uint8_t {
  Constant,
  Position,   ///< The offset that `addressing` gives, as a number.
  Read,       ///< From `place`, by `addressing`.
  Gather,     ///< As `Read`, but as many elements further on as operand 0 says.
  MaskedRead, ///< As `Read` where operand 0 holds, else operand 1.
  Map,        ///< `function` of the operands.
  RowReduce,  ///< Of operand 0 over its row, by `function`.
  ColumnSum,  ///< Of operand 0 over all rows, into the vector at `place`.
  Write,      ///< Operand 0 to `place`. It must follow every read of that element in the kernel.
};

struct Instruction {
  Opcode opcode;
  mlir::Type type;                    ///< Of the value that it gives or stores.
  llvm::SmallVector<int, 3> operands; ///< Earlier instructions.
  Function function;
  mlir::TypedAttr constant;
  Place place; ///< Of a buffer's start. The addressing holds any further offset.
  Addressing addressing;

  bool isStore() const { return opcode == Opcode::ColumnSum || opcode == Opcode::Write; }
  bool touchesMemory() const {
    return isStore() || (opcode >= Opcode::Read && opcode <= Opcode::MaskedRead);
  }
};

struct Kernel {
  Domain domain;
  std::vector<Instruction> instructions;
};

/// Every buffer that the group reads or stores to must have its place.
Kernel buildKernel(const Graph &graph, const Group &group);

} // namespace neb::fusion
