// A reader for PTX, as far as LLVM's output for Nebula's kernels goes. It refuses all else.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace neb::fake {

/// Something that a GPU or its libraries would refuse, or that they leave undefined.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// clang-format off
#define NEB_PTX_OPCODES(X)                                                                         \
  X(Abs, "abs") X(Add, "add") X(And, "and") X(Bar, "bar") X(Bfe, "bfe") X(Bfi, "bfi")              \
  X(Bra, "bra") X(Copysign, "copysign") X(Cvt, "cvt") X(Div, "div") X(Ex2, "ex2") X(Fma, "fma")    \
  X(Ld, "ld") X(Mad, "mad") X(Max, "max") X(Min, "min") X(Mma, "mma") X(Mov, "mov") X(Mul, "mul")  \
  X(Neg, "neg") X(Not, "not") X(Or, "or") X(Prmt, "prmt") X(Rcp, "rcp") X(Rem, "rem")              \
  X(Ret, "ret") X(Selp, "selp") X(Setp, "setp") X(Shf, "shf") X(Shfl, "shfl") X(Shl, "shl")        \
  X(Shr, "shr") X(Sqrt, "sqrt") X(St, "st") X(Sub, "sub") X(Xor, "xor")

#define NEB_PTX_MODIFIERS(X)                                                                       \
  X(Global, "global") X(Shared, "shared") X(Param, "param") X(Lo, "lo") X(Hi, "hi")                \
  X(Wide, "wide") X(Rn, "rn") X(Rna, "rna") X(Rni, "rni") X(Rzi, "rzi") X(Rmi, "rmi")              \
  X(Rpi, "rpi") X(Approx, "approx") X(Ftz, "ftz") X(Nan, "NaN") X(Sync, "sync") X(Bfly, "bfly")    \
  X(Idx, "idx") X(Left, "l") X(Right, "r") X(Wrap, "wrap") X(Clamp, "clamp") X(Uni, "uni")         \
  X(V2, "v2") X(V4, "v4") X(Aligned, "aligned") X(M16n8k8, "m16n8k8") X(Row, "row") X(Col, "col")
// clang-format on

#define NEB_PTX_ENUMERATOR(name, text) name,
enum class Opcode : uint8_t { NEB_PTX_OPCODES(NEB_PTX_ENUMERATOR) };
enum class Modifier : uint8_t { NEB_PTX_MODIFIERS(NEB_PTX_ENUMERATOR) };
#undef NEB_PTX_ENUMERATOR

struct Type {
  char kind = 0; ///< The first letter of b, u, s, f, pred or tf32.
  int bits = 0;
};

/// The ways in which two numbers can compare. `setp` holds for a set of them.
enum Order : uint8_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

/// Operands are numbers of registers. Immediates get registers too, which no instruction writes.
struct Instruction {
  Opcode opcode;
  uint32_t modifiers = 0;
  uint8_t orders = 0;
  std::vector<Type> types;
  /// In the order written, with vectors spelled out. The address of an access comes first.
  std::vector<int> operands;
  int results = 1;    ///< How many operands the first group holds.
  int64_t offset = 0; ///< Of an address; or the target of a branch, or a parameter's byte.
  int guard = -1;
  bool guardIsNegated = false;
  std::string text;

  bool has(Modifier modifier) const { return modifiers >> static_cast<int>(modifier) & 1; }
};

constexpr int kThreadRegister = 0, kBlockRegister = 1;

struct Kernel {
  std::string name;
  int parameters = 0; ///< Of 64 bits each.
  unsigned mostThreads = 1024;
  int registers = 2;
  std::map<uint64_t, int> immediates;
  std::vector<Instruction> code;
  unsigned mostSharedBytes = 48 << 10; ///< Until `cuFuncSetAttribute` says otherwise.
};

struct Assembly {
  int version = 0; ///< 78 for PTX 7.8.
  int target = 0;  ///< 90 for sm_90.
  std::map<std::string, Kernel> kernels;
};

Assembly parsePtx(std::string_view text);

} // namespace neb::fake
