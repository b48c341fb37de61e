#include "backends/cpu/compiler/Interface.h"

#include <fmt/ranges.h>

namespace neb::cpu {

using fusion::Opcode;

Interface::Interface(const fusion::Kernel &kernel, int lanes)
    : lanes(lanes), hasTail(kernel.domain.columns % lanes != 0), signature(hasTail ? "tail" : "") {
  auto out = std::back_inserter(signature);
  for (const fusion::Instruction &instruction : kernel.instructions) {
    Slots &slot = slots.emplace_back();
    // Types and attributes are unique within their context, so their addresses stand for them.
    fmt::format_to(
        out, "\n{} {} {}.{} {}", llvm::to_underlying(instruction.opcode),
        instruction.type.getAsOpaquePointer(), instruction.function.index(),
        std::visit([](auto kind) { return static_cast<int>(kind); }, instruction.function),
        fmt::join(instruction.operands, ","));

    // Kernels of one row are small, and many differ only in a number, such as a dropout stream.
    auto integer = llvm::dyn_cast_if_present<mlir::IntegerAttr>(instruction.constant);
    if (integer && kernel.domain.rows == 1) {
      slot.firstParameter = static_cast<int>(parameters.size());
      parameters.push_back(integer.getValue().getSExtValue());
    } else if (instruction.constant) {
      fmt::format_to(out, " {}", instruction.constant.getAsOpaquePointer());
    }

    if (instruction.touchesMemory() || instruction.opcode == Opcode::Position)
      addAddressing(instruction.addressing, slot);
    if (instruction.touchesMemory()) {
      slot.operand = static_cast<int>(operands.size());
      operands.push_back(instruction.place);
    }
    if (instruction.opcode == Opcode::ColumnSum) {
      operands.back() = {fusion::Space::Task, static_cast<uint32_t>(columnSums.size())};
      columnSums.push_back(instruction.place);
    }
  }
}

void Interface::addAddressing(const fusion::Addressing &addressing, Slots &slot) {
  slot.firstParameter = static_cast<int>(parameters.size());
  parameters.insert(parameters.end(), {addressing.offset, addressing.columnStride});
  for (fusion::Run run : addressing.rows)
    parameters.insert(parameters.end(), {run.size, run.stride});
  // The code tells apart only repeated, adjacent and scattered columns.
  signature += fmt::format(" [{} {}]", addressing.rows.size(),
                           std::min<int64_t>(addressing.columnStride, 2));
}

} // namespace neb::cpu
