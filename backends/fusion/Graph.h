// A stage as the fuser sees it. Views are gone: each operand reads some node's elements through
// a layout. A node is only given memory if something outside its kernel needs it.
#pragma once

#include "backends/fusion/Layout.h"
#include "ir/Ops.h"

#include <variant>

namespace neb::fusion {

using NodeId = int32_t;
constexpr NodeId kNoNode = -1;

struct Tensor {
  NodeId node = kNoNode;
  Layout layout;

  Sizes shape() const { return layout.shape; }
  bool operator==(const Tensor &) const = default;
};

/// `Task` is memory that a step hands to each of its parallel tasks.
enum class Space : uint8_t { Scratch, Argument, Result, Variable, Constant, Task };

struct Place {
  Space space = Space::Scratch;
  uint32_t index = 0;
  int64_t offsetBytes = 0;
};

enum class Movement : uint8_t { Copy, Select, Convert };
using Function = std::variant<Movement, UnaryKind, BinaryKind, Predicate, ReduceKind>;

enum class NodeKind : uint8_t {
  Input,      ///< An argument, a variable or a constant, already in memory.
  Splat,      ///< One value everywhere.
  Position,   ///< Each element is its own offset, so a view of it is an iota.
  Map,        ///< `function` of the operands' elements.
  Gather,     ///< Operand 0, read as many elements further on as operand 1 says.
  MaskedRead, ///< Operand 0 where operand 1 holds, else operand 2. Only those places are read.
  RowReduce,  ///< Reduces the column axis by `function`.
  ColumnSum,  ///< Sums over every axis before the column axis.
  CallResult, ///< A result of `call`.
};

/// The operands have the shape of the node, but for those of reductions and calls.
struct Node {
  NodeKind kind;
  mlir::Type type; ///< Of one element.
  Shape shape;
  llvm::SmallVector<Tensor, 2> operands;
  Function function;
  mlir::TypedAttr splat;
  int32_t call = -1;
  /// The node whose memory this one takes over, after all that read it have run.
  NodeId overwrites = kNoNode;
  std::optional<Place> place;
  int64_t pitch = 0; ///< Unless it is zero, how many elements apart its rows lie.
  bool isOutput = false;
  llvm::StringRef origin; ///< The op that it came from, for profiles.

  bool isComputed() const { return kind >= NodeKind::Map; }
  /// Whether that operand is read at other places than the node's own element.
  bool readsFromMemory(size_t operand) const {
    return operand == 0 && (kind == NodeKind::Gather || kind == NodeKind::MaskedRead);
  }
  /// How it lies, if it is stored.
  Layout layout() const;
  int64_t bytes() const;
};

/// Work for a vendor's library or for hand-written code: a matrix product, attention, a scatter,
/// a running sum, a scan or an SVD. LowerCalls.cpp gives the form of each one's inputs and outputs.
struct Call {
  mlir::Operation *op;
  llvm::SmallVector<Tensor> inputs;
  llvm::SmallVector<Tensor> outputs;
  /// If not 0, a product's right-hand side is packed in so many bits, and its layout counts the
  /// values that the bytes stand for.
  int packedBits = 0;
  double scale = 1; ///< What a product is multiplied by.

  /// Of a product: the greatest rank of a low-rank pair, and whether it has one.
  static constexpr int64_t kMostRank = 64;
  bool hasLowRank() const { return inputs.size() == 4; }
};

int64_t byteWidth(mlir::Type element);
BinaryKind combinerOf(ReduceKind kind);
mlir::TypedAttr identityOf(ReduceKind kind, mlir::Type element);

/// Nodes come after their operands.
class Graph {
public:
  explicit Graph(mlir::MLIRContext *context) : builder(context) {}

  Node &operator[](NodeId id) { return nodes[id]; }
  const Node &operator[](NodeId id) const { return nodes[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes.size()); }
  mlir::Type typeOf(const Tensor &tensor) const { return nodes[tensor.node].type; }

  /// The first node of the chain that shares this one's memory. It holds their place.
  NodeId bufferOf(NodeId id) const;
  /// Whether the tensor is all of its node's elements, in their order.
  bool isWhole(const Tensor &tensor) const;

  Tensor add(Node node);
  Tensor input(Place place, mlir::Type type, Sizes shape);
  Tensor splat(mlir::TypedAttr value, Sizes shape);
  Tensor splat(mlir::Type type, double value, Sizes shape);
  Tensor iota(mlir::Type type, Sizes shape, int64_t axis);

  /// The result has the type of the last operand, unless `type` is given.
  Tensor map(Function function, llvm::ArrayRef<Tensor> operands, mlir::Type type = {});
  Tensor map(Function function, const Tensor &lhs, double rhs);
  Tensor copy(const Tensor &tensor) { return map(Movement::Copy, {tensor}); }
  Tensor reduceRows(ReduceKind kind, const Tensor &tensor);

  /// Whether the node only turns 16 bits into 32, which is cheaper to repeat than to store.
  bool widens(NodeId id) const;

  /// These copy the tensor only if they must.
  Tensor reshape(const Tensor &tensor, Sizes shape);
  Tensor inMemory(const Tensor &tensor);

  mlir::Builder builder;
  std::vector<Call> calls;
  llvm::StringRef origin; ///< Given to each new node.

private:
  std::vector<Node> nodes;
};

inline Tensor resized(const Tensor &tensor, Sizes shape) {
  return {tensor.node, tensor.layout.resized(shape)};
}

} // namespace neb::fusion
