#include "backends/cpu/compiler/Emit.h"

#include "backends/fusion/Arithmetic.h"

#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/LLVMIR/LLVMDialect.h>
#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/Dialect/Vector/IR/VectorOps.h>

namespace neb::cpu {
namespace {

using fusion::Instruction;
using fusion::Opcode;
using mlir::Type;
using mlir::Value;
namespace arith = mlir::arith;
namespace LLVM = mlir::LLVM;

using Values = llvm::SmallVector<Value>;

/// The columns that one trip of a loop works on. Outside loops, both values are null.
struct Lanes {
  Value first;
  Value mask; ///< Null unless the row ends within the vector.
};

mlir::vector::CombiningKind combiningKind(ReduceKind kind, bool isFloat) {
  using enum mlir::vector::CombiningKind;
  switch (kind) {
  case ReduceKind::Sum:
    return ADD;
  case ReduceKind::Prod:
    return MUL;
  case ReduceKind::Max:
    return isFloat ? MAXIMUMF : MAXSI;
  case ReduceKind::Min:
    return isFloat ? MINIMUMF : MINSI;
  }
  llvm_unreachable("unknown reduction");
}

class KernelEmitter {
public:
  KernelEmitter(mlir::ModuleOp module, const fusion::Kernel &kernel, const Interface &interface,
                const RowPasses &plan)
      : builder(mlir::ImplicitLocOpBuilder::atBlockEnd(module.getLoc(), module.getBody())),
        code(kernel.instructions), interface(interface), plan(plan), i64(builder.getI64Type()),
        pointer(LLVM::LLVMPointerType::get(module.getContext())), values(code.size()),
        rowOffsets(code.size()) {}

  void emit(llvm::StringRef name) {
    auto function = op<LLVM::LLVMFuncOp>(
        name, LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(builder.getContext()),
                                          {pointer, pointer, i64, i64, i64, pointer}));
    mlir::Block *entry = function.addEntryBlock(builder);
    builder.setInsertionPointToStart(entry);
    operands = loadArray(entry->getArgument(0), pointer, interface.operands.size());
    parameters = loadArray(entry->getArgument(1), i64, interface.parameters.size());
    readable = entry->getArgument(0);
    columns = entry->getArgument(4);
    temporaries = entry->getArgument(5);
    loop(entry->getArgument(2), entry->getArgument(3), 1, {}, [&](Value row, const Values &) {
      emitRow(row);
      return Values();
    });
    op<LLVM::ReturnOp>(mlir::ValueRange());
  }

private:
  template <typename Op, typename... Args>
  Op op(Args &&...args) {
    return Op::create(builder, std::forward<Args>(args)...);
  }
  Value number(int64_t value) { return op<arith::ConstantOp>(builder.getI64IntegerAttr(value)); }
  Value add(Value a, Value b) { return op<arith::AddIOp>(a, b); }
  Value mul(Value a, Value b) { return op<arith::MulIOp>(a, b); }
  mlir::VectorType vectorOf(Type element) const {
    return mlir::VectorType::get(interface.lanes, element);
  }
  Value spread(Value value) {
    if (llvm::isa<mlir::VectorType>(value.getType()))
      return value;
    return op<mlir::vector::BroadcastOp>(vectorOf(value.getType()), value);
  }
  Value convert(Value value, Type from, Type to) {
    return fusion::emitMap(builder, fusion::Movement::Convert, value, from, to);
  }
  Value laneNumbers(Type element) {
    auto numbers = llvm::map_to_vector(llvm::seq(interface.lanes), [&](int lane) {
      return mlir::Attribute(builder.getIntegerAttr(element, lane));
    });
    return op<arith::ConstantOp>(mlir::DenseElementsAttr::get(vectorOf(element), numbers));
  }
  Value advance(Value address, Type element, Value count) {
    return op<LLVM::GEPOp>(fusion::shapedLike(count.getType(), pointer), element, address, count);
  }

  Values loadArray(Value array, Type element, size_t count) {
    return llvm::map_to_vector<6>(llvm::seq<int64_t>(count), [&](int64_t index) -> Value {
      return op<LLVM::LoadOp>(element, advance(array, element, number(index)));
    });
  }

  Values loop(Value begin, Value end, int64_t step, const Values &initial,
              llvm::function_ref<Values(Value, const Values &)> body) {
    auto build = [&](mlir::OpBuilder &, mlir::Location, Value index, mlir::ValueRange carried) {
      op<mlir::scf::YieldOp>(body(index, carried));
    };
    return op<mlir::scf::ForOp>(begin, end, number(step), initial, build).getResults();
  }

  Value parameter(int i, int index) const {
    return parameters[interface.slots[i].firstParameter + index];
  }

  Value rowOffset(int i, Value row) {
    Value offset = parameter(i, kOffset);
    for (int run = static_cast<int>(code[i].addressing.rows.size()) - 1; run >= 0; --run) {
      Value size = parameter(i, kRowRuns + 2 * run), digit = row;
      if (run > 0) {
        // The reciprocal is found once, outside the loops. It is exact for numbers below 2^32.
        Value reciprocal = add(op<arith::DivUIOp>(number(-1), size), number(1));
        row = op<arith::MulUIExtendedOp>(row, reciprocal).getHigh();
        digit = op<arith::SubIOp>(digit, mul(row, size));
      }
      offset = add(offset, mul(digit, parameter(i, kRowRuns + 2 * run + 1)));
    }
    return offset;
  }

  void emitRow(Value row) {
    for (int i = 0; i < std::ssize(code); ++i)
      if (code[i].touchesMemory() || code[i].opcode == Opcode::Position)
        rowOffsets[i] = rowOffset(i, row);
    for (const RowPasses::Pass &pass : plan.passes) {
      for (int i : pass.before)
        values[i] = emitInstruction(i, {});
      if (!pass.loop.empty())
        emitLoop(pass);
    }
  }

  void emitLoop(const RowPasses::Pass &pass) {
    auto reductions = llvm::filter_to_vector(
        pass.loop, [&](int i) { return code[i].opcode == Opcode::RowReduce; });
    auto body = [&](Lanes lanes, const Values &carried) {
      for (auto [i, partial] : llvm::zip_equal(reductions, carried))
        values[i] = partial;
      for (int i : pass.reload)
        values[i] = load(keptAddress(i, lanes), code[i].type, {lanes.first}, {});
      for (int i : pass.loop) {
        values[i] = emitInstruction(i, lanes);
        if (plan.keptAt.contains(i))
          store(values[i], keptAddress(i, lanes), code[i].type, {});
      }
      return llvm::map_to_vector<6>(reductions, [&](int i) { return values[i]; });
    };

    Values partials = llvm::map_to_vector<6>(reductions, [&](int i) { return identity(i); });
    Value whole = op<arith::AndIOp>(columns, number(-interface.lanes));
    partials = loop(number(0), whole, interface.lanes, partials,
                    [&](Value first, const Values &carried) { return body({first}, carried); });
    if (interface.hasTail) {
      Type i32 = builder.getI32Type();
      Value left = spread(convert(op<arith::SubIOp>(columns, whole), i64, i32));
      Value mask = op<arith::CmpIOp>(arith::CmpIPredicate::slt, laneNumbers(i32), left);
      partials = body({whole, mask}, partials);
    }
    for (auto [i, partial] : llvm::zip_equal(reductions, partials))
      values[i] = op<mlir::vector::ReductionOp>(
          combiningKind(std::get<ReduceKind>(code[i].function), code[i].type.isFloat()), partial,
          arith::FastMathFlags::reassoc);
  }

  Value identity(int i) {
    auto kind = std::get<ReduceKind>(code[i].function);
    return fusion::emitConstant(builder, fusion::identityOf(kind, code[i].type), vectorOf(i64));
  }

  /// The vectors kept for one trip of the loop lie side by side.
  Value keptAddress(int i, Lanes lanes) {
    Value offset = add(mul(lanes.first, number(plan.keptBytesPerColumn)),
                       number(plan.keptAt.at(i) * interface.lanes));
    return advance(temporaries, builder.getI8Type(), offset);
  }

  Value emitInstruction(int i, Lanes lanes) {
    const Instruction &instruction = code[i];
    Type type = instruction.type;
    auto operand = [&](int index) {
      Value value = values[instruction.operands[index]];
      return lanes.first ? spread(value) : value;
    };
    switch (instruction.opcode) {
    case Opcode::Constant:
      if (interface.slots[i].firstParameter >= 0)
        return convert(parameter(i, 0), i64, type);
      return fusion::emitConstant(builder, instruction.constant, type);
    case Opcode::Position:
      return position(i, lanes);
    case Opcode::Read:
      return load(address(i, lanes, {}), type, lanes, {});
    case Opcode::Gather:
      return load(address(i, lanes, values[instruction.operands[0]]), type, lanes, {});
    case Opcode::MaskedRead:
      return maskedRead(i, lanes, operand(0), operand(1));
    case Opcode::Map:
      return fusion::emitMap(
          builder, instruction.function,
          llvm::map_to_vector(llvm::seq<int>(instruction.operands.size()), operand),
          code[instruction.operands.back()].type, type);
    case Opcode::RowReduce: {
      Value term =
          lanes.mask ? op<arith::SelectOp>(lanes.mask, operand(0), identity(i)) : operand(0);
      return fusion::emitMap(builder,
                             fusion::combinerOf(std::get<ReduceKind>(instruction.function)),
                             {values[i], term}, type, type);
    }
    case Opcode::ColumnSum: {
      // A task's partial sums are padded to whole vectors, so they need no mask.
      Value partial = address(i, lanes, {});
      store(op<arith::AddFOp>(load(partial, type, {lanes.first}, {}), operand(0)), partial, type,
            {});
      return {};
    }
    case Opcode::Write:
      store(operand(0), address(i, lanes, {}), type, lanes.mask);
      return {};
    }
    llvm_unreachable("unknown instruction");
  }

  /// Each lane's distance from the start of its row.
  Value columnOffsets(int i, Lanes lanes, Type index) {
    Value column = add(spread(convert(lanes.first, i64, index)), laneNumbers(index));
    if (code[i].addressing.columnStride == 1)
      return column;
    return mul(column, spread(convert(parameter(i, kColumnStride), i64, index)));
  }

  Value position(int i, Lanes lanes) {
    Type index = code[i].type.isInteger(64) ? i64 : builder.getI32Type();
    Value offset = convert(rowOffsets[i], i64, index);
    if (lanes.first)
      offset = add(spread(offset), columnOffsets(i, lanes, index));
    return convert(offset, index, code[i].type);
  }

  /// One pointer if the lanes lie side by side, and else one for each lane. `further` is null, or
  /// a number of elements for the row or for each lane.
  Value address(int i, Lanes lanes, Value further) {
    Type element = fusion::memoryType(code[i].type);
    Value start = advance(operands[interface.slots[i].operand], element, rowOffsets[i]);
    bool scattered = further && llvm::isa<mlir::VectorType>(further.getType());
    if (further && !scattered)
      start = advance(start, element, further);
    if (!lanes.first)
      return start;
    if (!scattered && code[i].addressing.columnStride == 1)
      return advance(start, element, lanes.first);
    Value offsets = columnOffsets(i, lanes, i64);
    return advance(start, element, scattered ? add(offsets, further) : offsets);
  }

  Value maskedRead(int i, Lanes lanes, Value condition, Value otherwise) {
    Value source = address(i, lanes, {});
    if (lanes.first) {
      Value mask = lanes.mask ? op<arith::AndIOp>(lanes.mask, condition) : condition;
      return load(source, code[i].type, {lanes.first, mask}, otherwise);
    }
    source = op<LLVM::SelectOp>(condition, source, readable);
    return op<arith::SelectOp>(condition, load(source, code[i].type, {}, {}), otherwise);
  }

  Value toMemory(Value value, Type type) {
    return type.isInteger(1) ? convert(value, type, fusion::memoryType(type)) : value;
  }

  /// Lanes outside the mask get `otherwise`, or zero.
  Value load(Value address, Type type, Lanes lanes, Value otherwise) {
    Type element = fusion::memoryType(type), stored = lanes.first ? vectorOf(element) : element;
    auto alignment = static_cast<unsigned>(fusion::byteWidth(type));
    bool scattered = address.getType() != pointer;
    Value value;
    if (!scattered && !lanes.mask) {
      value = op<LLVM::LoadOp>(stored, address, alignment);
    } else {
      Value rest = otherwise ? toMemory(otherwise, type)
                             : fusion::emitConstant(builder, builder.getZeroAttr(element), stored);
      Value mask = lanes.mask ? lanes.mask
                              : fusion::emitConstant(builder, builder.getBoolAttr(true), stored);
      value = scattered ? Value(op<LLVM::masked_gather>(stored, address, mask, rest, alignment))
                        : Value(op<LLVM::MaskedLoadOp>(stored, address, mask, rest, alignment));
    }
    return type.isInteger(1) ? convert(value, element, type) : value;
  }

  void store(Value value, Value address, Type type, Value mask) {
    auto alignment = static_cast<unsigned>(fusion::byteWidth(type));
    if (mask)
      op<LLVM::MaskedStoreOp>(toMemory(value, type), address, mask, alignment);
    else
      op<LLVM::StoreOp>(toMemory(value, type), address, alignment);
  }

  mlir::ImplicitLocOpBuilder builder;
  const std::vector<Instruction> &code;
  const Interface &interface;
  const RowPasses &plan;
  Type i64;
  Type pointer;
  Values operands;
  Values parameters;
  Value columns;
  Value temporaries;
  Value readable; ///< Any address from which one element can be read.
  Values values;  ///< Of each instruction, in the loop being written or for the row.
  Values rowOffsets;
};

} // namespace

void loadKernelDialects(mlir::MLIRContext &context) {
  context.loadDialect<arith::ArithDialect, LLVM::LLVMDialect, mlir::math::MathDialect,
                      mlir::scf::SCFDialect, mlir::vector::VectorDialect>();
}

void emitKernel(mlir::ModuleOp module, llvm::StringRef name, const fusion::Kernel &kernel,
                const Interface &interface, const RowPasses &passes) {
  KernelEmitter(module, kernel, interface, passes).emit(name);
}

} // namespace neb::cpu
