#include "backends/cuda/compiler/Code.h"

#include "backends/fusion/Arithmetic.h"

#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/Dialect/LLVMIR/LLVMDialect.h>
#include <mlir/Dialect/SCF/IR/SCF.h>

namespace neb::cuda {

using mlir::Type;
using mlir::Value;
namespace arith = mlir::arith;
namespace gpu = mlir::gpu;
namespace LLVM = mlir::LLVM;
namespace scf = mlir::scf;

template <typename Op, typename... Args>
Reg Code::op(Args &&...args) {
  return {*this, Op::create(builder, std::forward<Args>(args)...)->getResult(0)};
}

Reg Reg::to(Type target) const {
  if (type() == target)
    return *this;
  bool widens = target.getIntOrFloatBitWidth() > type().getIntOrFloatBitWidth();
  if (!type().isFloat())
    return owner->map(fusion::Movement::Convert, {*this}, type(), target);
  if (!target.isFloat())
    return owner->op<arith::FPToSIOp>(target, value);
  return widens ? owner->op<arith::ExtFOp>(target, value)
                : owner->op<arith::TruncFOp>(target, value);
}

Reg Reg::zeroExtended(Type target) const { return owner->op<arith::ExtUIOp>(target, value); }
Reg Reg::bitsAs(Type target) const { return owner->op<arith::BitcastOp>(target, value); }

static Reg typed(const Reg &a, const Reg &b) { return a.isLiteral() ? b : a; }

Reg apply(fusion::Function function, const Reg &a, const Reg &b) {
  Reg known = typed(a, b);
  return known.code().map(function, {a, b}, known.type(), known.type());
}

Reg apply(UnaryKind kind, const Reg &a) { return a.code().map(kind, {a}, a.type(), a.type()); }

Reg operator/(const Reg &a, const Reg &b) {
  Reg known = typed(a, b);
  return known.code().arithmetic(known.type().isFloat() ? "divf" : "divui", a, b);
}

Reg operator%(const Reg &a, const Reg &b) { return typed(a, b).code().arithmetic("remui", a, b); }

Reg select(const Reg &condition, const Reg &onTrue, const Reg &onFalse) {
  Type type = typed(onTrue, onFalse).type();
  return condition.code().map(fusion::Movement::Select, {condition, onTrue, onFalse}, type, type);
}

Array Array::operator+(const Reg &count) const {
  Code &code = pointer.code();
  Value base = code.valuesOf({pointer})[0], offset = code.valuesOf({count}, code.i64)[0];
  return {code.op<LLVM::GEPOp>(base.getType(), fusion::memoryType(element), base, offset), element};
}

Reg Array::load(const Reg &index, int alignment) const {
  Code &code = pointer.code();
  Reg loaded = code.op<LLVM::LoadOp>(fusion::memoryType(element),
                                     code.valuesOf({(*this + index).pointer})[0],
                                     std::max<unsigned>(alignment, fusion::byteWidth(element)));
  return element.isInteger(1) ? loaded != 0 : loaded;
}

void Array::store(const Reg &index, const Reg &value, int alignment) const {
  Code &code = pointer.code();
  Type stored = fusion::memoryType(element);
  auto operands = code.valuesOf(
      {element.isInteger(1) ? value.to(stored) : value, (*this + index).pointer}, stored);
  LLVM::StoreOp::create(code.builder, operands[0], operands[1],
                        std::max<unsigned>(alignment, fusion::byteWidth(element)));
}

Reg Array::loadF32(const Reg &index) const {
  Code &code = pointer.code();
  return code.map(fusion::Movement::Convert, {load(index)}, element, code.f32);
}

void Array::storeF32(const Reg &index, const Reg &value, int alignment) const {
  Code &code = pointer.code();
  store(index, code.map(fusion::Movement::Convert, {value}, code.f32, element), alignment);
}

Reg Array::loadIf(const Reg &condition, const Reg &index, const Reg &otherwise) const {
  return pointer.code().when(condition, [&] { return Regs{load(index)}; }, {otherwise})[0];
}

void Array::storeIf(const Reg &condition, const Reg &index, const Reg &value) const {
  pointer.code().when(condition, [&] { store(index, value); });
}

Code::Code(mlir::Block &body, mlir::MLIRContext *context, int threads)
    : threads(threads), i1(mlir::IntegerType::get(context, 1)),
      i32(mlir::IntegerType::get(context, 32)), i64(mlir::IntegerType::get(context, 64)),
      f32(mlir::Float32Type::get(context)), f64(mlir::Float64Type::get(context)), body(body),
      builder(mlir::UnknownLoc::get(context), context) {
  assert(threads % kWarpSize == 0 && "shuffles name all lanes of a warp");
  builder.setInsertionPointToEnd(&body);
}

llvm::SmallVector<Value> Code::valuesOf(const Regs &regs, Type type) {
  for (const Reg &reg : llvm::reverse(regs))
    if (!type && !reg.isLiteral())
      type = reg.type();
  return llvm::map_to_vector<6>(regs, [&](const Reg &reg) {
    return reg.isLiteral() ? constant(type, reg).value : reg.value;
  });
}

Regs Code::regsOf(mlir::ValueRange values) {
  return llvm::map_to_vector<4>(values, [&](Value value) { return Reg(*this, value); });
}

Array Code::buffer(const Argument &start, Type element) {
  arguments.push_back(start);
  Type pointer = LLVM::LLVMPointerType::get(builder.getContext(), kGlobalSpace);
  return {{*this, body.addArgument(pointer, builder.getLoc())}, element};
}

Reg Code::parameter(int64_t value, Type type) {
  arguments.emplace_back(value);
  return Reg(*this, body.addArgument(i64, builder.getLoc())).to(type);
}

Array Code::shared(Type element, int64_t count) {
  constexpr int64_t kWidestAccess = 16;
  Array bytes = {op<LLVM::AddressOfOp>(
                     LLVM::LLVMPointerType::get(builder.getContext(), kSharedSpace), kSharedMemory),
                 builder.getI8Type()};
  Reg start = (bytes + sharedBytes).pointer;
  sharedBytes += roundUp(count * fusion::byteWidth(element), kWidestAccess);
  return {start, element};
}

Reg Code::constant(Type type, const Reg &literal) {
  if (type.isFloat())
    return constant(builder.getFloatAttr(
        type,
        std::visit([](auto number) { return static_cast<double>(number); }, literal.literal)));
  llvm::APInt bits(64, std::get<int64_t>(literal.literal), /*isSigned=*/true);
  return constant(builder.getIntegerAttr(type, bits.trunc(type.getIntOrFloatBitWidth())));
}

Reg Code::constant(mlir::TypedAttr value) {
  return {*this, fusion::emitConstant(builder, value, value.getType())};
}

Reg Code::thread() {
  return op<arith::IndexCastOp>(i32, op<gpu::ThreadIdOp>(gpu::Dimension::x).value);
}

Reg Code::block() {
  return op<arith::IndexCastOp>(i32, op<gpu::BlockIdOp>(gpu::Dimension::x).value);
}

Regs Code::loop(const Reg &begin, const Reg &end, const Reg &step, const Regs &carried,
                llvm::function_ref<Regs(Reg, Regs)> build) {
  bool allLiteral = begin.isLiteral() && end.isLiteral() && step.isLiteral();
  auto bounds = valuesOf({begin, end, step}, allLiteral ? i32 : Type());
  auto fill = [&](mlir::OpBuilder &, mlir::Location, Value index, mlir::ValueRange values) {
    auto next = valuesOf(build({*this, index}, regsOf(values)));
    scf::YieldOp::create(builder, next);
  };
  return regsOf(
      scf::ForOp::create(builder, bounds[0], bounds[1], bounds[2], valuesOf(carried), fill)
          .getResults());
}

void Code::loop(const Reg &begin, const Reg &end, const Reg &step,
                llvm::function_ref<void(Reg)> build) {
  loop(begin, end, step, {}, [&](Reg index, const Regs &) { return build(index), Regs(); });
}

Regs Code::repeat(const Regs &carried, llvm::function_ref<Regs(Regs)> build) {
  auto initial = valuesOf(carried);
  auto before = [&](mlir::OpBuilder &, mlir::Location, mlir::ValueRange values) {
    auto next = valuesOf(build(regsOf(values)));
    Value again = next.pop_back_val();
    scf::ConditionOp::create(builder, again, next);
  };
  auto after = [&](mlir::OpBuilder &, mlir::Location, mlir::ValueRange values) {
    scf::YieldOp::create(builder, values);
  };
  return regsOf(scf::WhileOp::create(builder, mlir::TypeRange(mlir::ValueRange(initial)), initial,
                                     before, after)
                    .getResults());
}

Regs Code::when(const Reg &condition, llvm::function_ref<Regs()> build, const Regs &otherwise) {
  llvm::SmallVector<Value> values;
  auto onTrue = [&](mlir::OpBuilder &, mlir::Location) {
    values = valuesOf(build());
    scf::YieldOp::create(builder, values);
  };
  auto onFalse = [&](mlir::OpBuilder &, mlir::Location) {
    for (auto [value, other] : llvm::zip_equal(values, otherwise))
      value = valuesOf({other}, value.getType())[0];
    scf::YieldOp::create(builder, values);
  };
  return regsOf(scf::IfOp::create(builder, condition.value, onTrue, onFalse).getResults());
}

void Code::when(const Reg &condition, llvm::function_ref<void()> build) {
  when(condition, [&] { return build(), Regs(); }, {});
}

void Code::barrier() { gpu::BarrierOp::create(builder); }

/// The hardware exchanges 32 bits at a time. The width is always a whole warp: `gpu.shuffle` takes
/// a smaller one to mean that only the first lanes take part, and not as groups.
Reg Code::exchange(const Reg &value, const Reg &lane, bool isXor) {
  Type type = value.type();
  if (type.isF64())
    return exchange(value.bitsAs(i64), lane, isXor).bitsAs(f64);
  if (type == i64) {
    Reg low = exchange(value.to(i32), lane, isXor);
    return exchange((value >> 32).to(i32), lane, isXor).to(i64) << 32 | low.zeroExtended(i64);
  }
  if (type != i32 && type != f32)
    return exchange(value.to(i32), lane, isXor).to(type);
  auto operands = valuesOf({value, lane, kWarpSize}, i32);
  return op<gpu::ShuffleOp>(operands[0], operands[1], operands[2],
                            isXor ? gpu::ShuffleMode::XOR : gpu::ShuffleMode::IDX);
}

Reg Code::shuffle(const Reg &value, const Reg &sourceLane) {
  return exchange(value, sourceLane, /*isXor=*/false);
}

Reg Code::reduceLanes(Reg value, int64_t lanes, llvm::function_ref<Reg(Reg, Reg)> combine) {
  assert(llvm::isPowerOf2_64(lanes) && lanes <= kWarpSize);
  for (int64_t distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, exchange(value, distance, /*isXor=*/true));
  return value;
}

/// LLVM takes its `mma` intrinsics for pure functions of one thread, and may sink them into a
/// branch that only some lanes take. Assembly with side effects stays where it is.
Regs Code::multiplyFragments(const Regs &a, const Regs &b, const Regs &sums) {
  auto operands = valuesOf(a);
  operands.append(valuesOf(b));
  operands.append(valuesOf(sums, f32));
  auto product = LLVM::InlineAsmOp::create(
      builder, LLVM::LLVMStructType::getLiteral(builder.getContext(), {f32, f32, f32, f32}),
      operands,
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
      "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", /*has_side_effects=*/true, /*is_align_stack=*/false,
      LLVM::TailCallKind::None, nullptr, nullptr);
  return llvm::map_to_vector<4>(llvm::seq<int64_t>(4), [&](int64_t index) {
    return op<LLVM::ExtractValueOp>(product.getRes(), index);
  });
}

Reg Code::intrinsic(llvm::StringRef name, Type result, const Regs &operands) {
  return op<LLVM::CallIntrinsicOp>(result, builder.getStringAttr(name), valuesOf(operands));
}

Reg Code::map(fusion::Function function, const Regs &operands, Type from, Type to) {
  return {*this, fusion::emitMap(builder, function, valuesOf(operands, from), from, to)};
}

Reg Code::arithmetic(llvm::StringRef name, const Reg &a, const Reg &b) {
  auto operands = valuesOf({a, b});
  return {*this, builder
                     .create(builder.getLoc(), builder.getStringAttr("arith." + name), operands,
                             operands[0].getType())
                     ->getResult(0)};
}

} // namespace neb::cuda
