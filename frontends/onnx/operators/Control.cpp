// Branches and sequences, which are resolved while importing and leave no op behind.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

Result<Outputs> importIf(Node &node, Builder &b) {
  NEB_ASSIGN(int64_t condition, node.integer(0));
  node.ignoreAttribute(condition ? "else_branch" : "then_branch");
  return node.inlineGraph(condition ? "then_branch" : "else_branch");
}

Result<Outputs> importSequenceEmpty(Node &node, Builder &b) {
  node.ignoreAttribute("dtype");
  return Outputs::sequence({});
}

Result<Outputs> importSequenceConstruct(Node &node, Builder &b) {
  return Outputs::sequence(node.inputs());
}

Result<Outputs> importSequenceLength(Node &node, Builder &b) {
  return b.splat({}, b.ops.getI64Type(), node.binding(0).sequence->size());
}

/// Input `index` as a position in the sequence that is input 0, of at most `last`.
Result<int64_t> readPosition(Node &node, size_t index, int64_t last) {
  int64_t length = node.binding(0).sequence->size();
  NEB_ASSIGN(int64_t position, node.input(index) ? node.integer(index) : last);
  if (position < -length || position > last)
    return badInput("position {} is outside a sequence of {}", position, length);
  return position < 0 ? position + length : position;
}

Result<Outputs> importSequenceAt(Node &node, Builder &b) {
  const Values &sequence = *node.binding(0).sequence;
  NEB_ASSIGN(int64_t position, readPosition(node, 1, std::ssize(sequence) - 1));
  return sequence[position];
}

Result<Outputs> importSequenceInsert(Node &node, Builder &b) {
  Values sequence = *node.binding(0).sequence;
  if (!sequence.empty() && elementTypeOf(sequence.front()) != elementTypeOf(node.input(1)))
    return badInput("the tensor's type differs from the sequence's");
  NEB_ASSIGN(int64_t position, readPosition(node, 2, sequence.size()));
  sequence.insert(sequence.begin() + position, node.input(1));
  return Outputs::sequence(sequence);
}

constexpr Operator kOperators[] = {
    {"If", 1, "b", importIf, "Constant condition"},
    {"SequenceAt", 11, "si", importSequenceAt, "Constant `position`"},
    {"SequenceConstruct", 11, "T*", importSequenceConstruct},
    {"SequenceEmpty", 11, "", importSequenceEmpty},
    {"SequenceInsert", 11, "st?i", importSequenceInsert, "Constant `position`"},
    {"SequenceLength", 11, "s", importSequenceLength},
};

} // namespace

llvm::ArrayRef<Operator> controlOperators() { return kOperators; }

} // namespace neb::onnx_import
