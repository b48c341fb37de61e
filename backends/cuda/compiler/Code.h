// Writes the body of one GPU kernel, in MLIR's `gpu`, `scf`, `arith` and `llvm` dialects, with
// C++'s operators. C++'s own loops and branches run at compile time, and so unroll.
#pragma once

#include "backends/fusion/Graph.h"

namespace neb::cuda {

constexpr int kWarpSize = 32;

inline int64_t divideUp(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
inline int64_t roundUp(int64_t count, int64_t unit) { return divideUp(count, unit) * unit; }

class Code;

/// What one thread holds in a register. A literal takes the type of the value that it meets.
class Reg {
public:
  Reg() = default;
  Reg(Code &code, mlir::Value value) : owner(&code), value(value) {}
  template <std::integral Integer>
  Reg(Integer literal) : literal(static_cast<int64_t>(literal)) {}
  Reg(double literal) : literal(literal) {}

  bool isLiteral() const { return !value; }
  Code &code() const { return *owner; }
  mlir::Type type() const { return value.getType(); }

  /// Between any two types of number. Integers count as signed, and a float must fit its integer.
  Reg to(mlir::Type type) const;
  Reg zeroExtended(mlir::Type type) const;
  Reg bitsAs(mlir::Type type) const;

private:
  friend class Code;
  Code *owner = nullptr;
  mlir::Value value;
  std::variant<int64_t, double> literal;
};

using Regs = llvm::SmallVector<Reg, 4>;

/// One operand of each of these must be no literal.
Reg apply(fusion::Function function, const Reg &a, const Reg &b);
inline Reg operator+(const Reg &a, const Reg &b) { return apply(BinaryKind::Add, a, b); }
inline Reg operator-(const Reg &a, const Reg &b) { return apply(BinaryKind::Sub, a, b); }
inline Reg operator*(const Reg &a, const Reg &b) { return apply(BinaryKind::Mul, a, b); }
inline Reg operator&(const Reg &a, const Reg &b) { return apply(BinaryKind::And, a, b); }
inline Reg operator|(const Reg &a, const Reg &b) { return apply(BinaryKind::Or, a, b); }
inline Reg operator^(const Reg &a, const Reg &b) { return apply(BinaryKind::Xor, a, b); }
inline Reg operator<<(const Reg &a, const Reg &b) { return apply(BinaryKind::Shl, a, b); }
inline Reg operator>>(const Reg &a, const Reg &b) { return apply(BinaryKind::Shr, a, b); }
inline Reg operator==(const Reg &a, const Reg &b) { return apply(Predicate::Eq, a, b); }
inline Reg operator!=(const Reg &a, const Reg &b) { return apply(Predicate::Ne, a, b); }
inline Reg operator<(const Reg &a, const Reg &b) { return apply(Predicate::Lt, a, b); }
inline Reg operator<=(const Reg &a, const Reg &b) { return apply(Predicate::Le, a, b); }
inline Reg operator>(const Reg &a, const Reg &b) { return apply(Predicate::Gt, a, b); }
inline Reg operator>=(const Reg &a, const Reg &b) { return apply(Predicate::Ge, a, b); }
inline Reg min(const Reg &a, const Reg &b) { return apply(BinaryKind::Min, a, b); }
inline Reg max(const Reg &a, const Reg &b) { return apply(BinaryKind::Max, a, b); }
/// Integers must not be negative here.
Reg operator/(const Reg &a, const Reg &b);
Reg operator%(const Reg &a, const Reg &b);
Reg apply(UnaryKind kind, const Reg &a);
Reg select(const Reg &condition, const Reg &onTrue, const Reg &onFalse);

/// Elements in global or shared memory.
struct Array {
  Reg pointer;
  mlir::Type element; ///< Of the tensor; `fusion::registerType` of it is what a register holds.

  Array operator+(const Reg &count) const;
  /// A wider `alignment`, in bytes, lets LLVM join this access with those of the next elements.
  Reg load(const Reg &index, int alignment = 0) const;
  void store(const Reg &index, const Reg &value, int alignment = 0) const;
  /// For any kind of float in memory.
  Reg loadF32(const Reg &index) const;
  void storeF32(const Reg &index, const Reg &value, int alignment = 0) const;
  /// Touches no memory unless `condition` holds.
  Reg loadIf(const Reg &condition, const Reg &index, const Reg &otherwise = 0) const;
  void storeIf(const Reg &condition, const Reg &index, const Reg &value) const;
};

/// The word that tells the runtime of an SVD whose input is not finite.
struct Diverged {};
/// The 64 bits of a kernel's argument. `Space::Task` stands for the step's workspace.
using Argument = std::variant<fusion::Place, Diverged, int64_t>;

class Code {
public:
  /// `body` gets an argument for each call of `buffer` or `parameter`.
  Code(mlir::Block &body, mlir::MLIRContext *context, int threads);

  /// These give the kernel an argument, and this launch its value. Launches whose code is the same
  /// share a kernel, so what differs between layers and buckets should come this way.
  Array buffer(const Argument &start, mlir::Type element);
  Reg parameter(int64_t value, mlir::Type type);

  Array shared(mlir::Type element, int64_t count);
  Reg constant(mlir::Type type, const Reg &literal);
  Reg constant(mlir::TypedAttr value);

  Reg thread();
  Reg block();
  Reg globalThread(mlir::Type type) { return block().to(type) * threads + thread().to(type); }

  /// `for (index = begin; index < end; index += step) carried = body(index, carried)`.
  Regs loop(const Reg &begin, const Reg &end, const Reg &step, const Regs &carried,
            llvm::function_ref<Regs(Reg, Regs)> body);
  void loop(const Reg &begin, const Reg &end, const Reg &step, llvm::function_ref<void(Reg)> body);
  /// Runs `body` until the value that it returns after the carried ones is false.
  Regs repeat(const Regs &carried, llvm::function_ref<Regs(Regs)> body);
  Regs when(const Reg &condition, llvm::function_ref<Regs()> body, const Regs &otherwise);
  void when(const Reg &condition, llvm::function_ref<void()> body);

  /// Every thread of the block must reach a barrier, and every lane of the warp a shuffle or a
  /// product. Only a barrier orders memory.
  void barrier();
  Reg shuffle(const Reg &value, const Reg &sourceLane);
  /// Combines `value` over each group of `lanes` neighbours, a power of two, for all of them.
  Reg reduceLanes(Reg value, int64_t lanes, llvm::function_ref<Reg(Reg, Reg)> combine);
  /// `mma.m16n8k8` on fragments of TF32, held as i32. Tiles.h describes their layout.
  Regs multiplyFragments(const Regs &a, const Regs &b, const Regs &sums);

  /// An intrinsic of LLVM that all threads may call on their own.
  Reg intrinsic(llvm::StringRef name, mlir::Type result, const Regs &operands);
  /// As `fusion::emitMap`.
  Reg map(fusion::Function function, const Regs &operands, mlir::Type from, mlir::Type to);
  /// An op of `arith` by its name, on two operands of one type.
  Reg arithmetic(llvm::StringRef name, const Reg &a, const Reg &b);

  const int threads; ///< In a block; a multiple of the warp's size.
  const mlir::Type i1, i32, i64, f32, f64;
  std::vector<Argument> arguments;
  int64_t sharedBytes = 0;

  /// The symbol of the block's shared memory, which the module must declare.
  static constexpr llvm::StringLiteral kSharedMemory = "neb_shared";
  static constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;

private:
  friend class Reg;
  friend struct Array;

  template <typename Op, typename... Args>
  Reg op(Args &&...args);
  /// The values of `regs`, where literals take `type`, or else the type of the last other value.
  llvm::SmallVector<mlir::Value> valuesOf(const Regs &regs, mlir::Type type = {});
  Regs regsOf(mlir::ValueRange values);
  Reg exchange(const Reg &value, const Reg &lane, bool isXor);

  mlir::Block &body;
  mlir::ImplicitLocOpBuilder builder;
};

} // namespace neb::cuda
