// Attention and rotary embeddings. Attention is spelled out, since its variants have no one op;
// `neb-raise` then makes `neb.attention` of those that fit it.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

constexpr int64_t kSwapHeadsAndSequence[] = {0, 2, 1, 3};

/// `[B, S, H * D]` becomes `[B, H, S, D]`, and that stays as it is.
Result<Value> splitHeads(Builder &b, Value input, std::optional<int64_t> heads) {
  NEB_TRY(checkRank(input, 3, 4));
  Sizes shape = shapeOf(input);
  if (shape.size() == 4)
    return input;
  if (heads.value_or(0) < 1 || shape[2] % *heads != 0)
    return badInput("the shape {} needs a number of heads that divides its last axis",
                    formatShape(shape));
  return b.transpose(b.reshape(input, {shape[0], shape[1], *heads, shape[2] / *heads}),
                     kSwapHeadsAndSequence);
}

/// The inverse of `splitHeads` on `original`.
Value mergeHeadsLike(Builder &b, Value input, Value original) {
  if (rankOf(original) == 4)
    return input;
  Sizes shape = shapeOf(input);
  return b.reshape(b.transpose(input, kSwapHeadsAndSequence),
                   {shape[0], shape[2], shape[1] * shape[3]});
}

/// Keys or values with heads split and the cache, if any, before them.
Result<Value> readWithPast(Node &node, Builder &b, size_t index, size_t pastIndex) {
  NEB_ASSIGN(Value current, splitHeads(b, node.input(index), node.intAttribute("kv_num_heads")));
  Value past = node.input(pastIndex);
  if (!past)
    return current;
  Sizes shape = shapeOf(current);
  if (rankOf(past) != 4 || shapeOf(past).take_front(2) != shape.take_front(2) ||
      shapeOf(past)[3] != shape[3])
    return badInput("the cache {} does not fit {}", formatShape(shapeOf(past)), formatShape(shape));
  return b.concat({past, current}, 2);
}

/// Repeats each head for the query heads of its group.
Result<Value> repeatHeads(Builder &b, Value input, int64_t heads) {
  Sizes shape = shapeOf(input);
  if (shape[1] == 0 || heads % shape[1] != 0)
    return badInput("{} query heads do not make groups for {} key heads", heads, shape[1]);
  Shape grouped = {shape[0], shape[1], heads / shape[1], shape[2], shape[3]};
  NEB_TRY(checkShape(grouped));
  return b.reshape(b.broadcast(b.unsqueeze(input, 2), grouped),
                   {shape[0], heads, shape[2], shape[3]});
}

Value blockUnless(Builder &b, Value isVisible, Value bias) {
  return b.select(isVisible, bias, -kInfinity);
}

/// The input `attn_mask` as a bias for scores of `shape`. Keys past its end are blocked.
Result<Value> readMask(Node &node, Builder &b, Sizes shape) {
  Value zero = b.splat({}, b.ops.getF32Type(), 0), mask = node.input(3);
  if (!mask)
    return zero;
  NEB_TRY(checkRank(mask, 1));
  Value bias = elementTypeOf(mask).isInteger(1) ? blockUnless(b, mask, zero)
                                                : b.convert(mask, b.ops.getF32Type());
  Shape missing(shapeOf(bias));
  missing.back() = shape.back() - missing.back();
  if (missing.back() > 0)
    bias = b.concat({bias, b.splat(missing, b.ops.getF32Type(), -kInfinity)}, -1);
  NEB_TRY(checkBroadcastsTo(bias, shape));
  return bias;
}

/// The mask, with the keys blocked that padding, causality or a window hides.
Result<Value> buildBias(Node &node, Builder &b, Sizes shape) {
  NEB_ASSIGN(Value bias, readMask(node, b, shape));
  Value key = indicesAlong(b, shape, 3), query = indicesAlong(b, shape, 2);
  if (Value lengths = node.input(6)) {
    if (shapeOf(lengths) != shape.take_front())
      return badInput("nonpad_kv_seqlen needs a length for each of {} rows", shape[0]);
    lengths = b.reshape(b.convert(lengths, b.ops.getI64Type()), {shape[0], 1, 1, 1});
    bias = blockUnless(b, b.compare(Predicate::Lt, key, lengths), bias);
    query = b.add(query, b.sub(lengths, static_cast<double>(shape[2])));
  } else if (Value past = node.input(4)) {
    query = b.add(query, static_cast<double>(shapeOf(past)[2]));
  }

  int64_t behind = node.intAttribute("left_window_size").value_or(-1);
  int64_t ahead = node.intAttribute("right_window_size").value_or(-1);
  if (node.flag("is_causal"))
    ahead = 0;
  Value distance = b.sub(key, query);
  if (ahead >= 0)
    bias = blockUnless(b, b.compare(Predicate::Le, distance, integerConstant(b, ahead)), bias);
  if (behind >= 0)
    bias = blockUnless(b, b.compare(Predicate::Ge, distance, integerConstant(b, -behind)), bias);
  return bias;
}

Result<Outputs> importAttention(Node &node, Builder &b) {
  node.ignoreAttribute("softmax_precision");
  NEB_ASSIGN(Value query, splitHeads(b, node.input(0), node.intAttribute("q_num_heads")));
  NEB_ASSIGN(Value presentKey, readWithPast(node, b, 1, 4));
  NEB_ASSIGN(Value presentValue, readWithPast(node, b, 2, 5));
  NEB_ASSIGN(Value key, repeatHeads(b, presentKey, shapeOf(query)[1]));
  NEB_ASSIGN(Value value, repeatHeads(b, presentValue, shapeOf(query)[1]));

  NEB_ASSIGN(Value products, batchedMatmul(b, query, key, false, /*transposeRhs=*/true));
  Value scaled =
      b.mul(products, node.floatAttribute("scale").value_or(1 / std::sqrt(shapeOf(query)[3])));
  double cap = node.floatAttribute("softcap").value_or(0);
  Value capped = cap > 0 ? b.mul(b.unary(UnaryKind::Tanh, b.div(scaled, cap)), cap) : scaled;
  NEB_ASSIGN(Value bias, buildBias(node, b, shapeOf(products)));
  Value biased = b.add(capped, bias);
  Value probabilities = b.create<SoftmaxOp>(biased);
  NEB_ASSIGN(Value result, batchedMatmul(b, probabilities, value));

  Values stages = {scaled, capped, biased, probabilities};
  int64_t stage = node.intAttribute("qk_matmul_output_mode").value_or(0);
  if (stage < 0 || stage >= std::ssize(stages))
    return badInput("qk_matmul_output_mode {} is not supported", stage);
  return Values{mergeHeadsLike(b, result, node.input(0)), presentKey, presentValue, stages[stage]};
}

/// The cosines or sines in input `index`, as `[B, 1, S, pairs]`.
Result<Value> readAngles(Node &node, Builder &b, size_t index, Sizes shape, int64_t pairs) {
  Value table = node.input(index);
  if (Value positions = node.input(3)) {
    if (rankOf(table) != 2 || sizeOf(table) == 0)
      return badInput("with position ids, each cache must be a matrix");
    NEB_ASSIGN(positions, checkIndices(node, b, positions, table, 0));
    table = b.gather(table, positions, 0);
  }
  NEB_TRY(checkRank(table, 3, 3));
  NEB_TRY(checkBroadcastsTo(table, {shape[0], shape[2], pairs}));
  return b.unsqueeze(table, 1);
}

Result<Outputs> importRotaryEmbedding(Node &node, Builder &b) {
  NEB_ASSIGN(Value input, splitHeads(b, node.input(0), node.intAttribute("num_heads")));
  Sizes shape = shapeOf(input);
  int64_t width = node.intAttribute("rotary_embedding_dim").value_or(0);
  width = width == 0 ? shape[3] : width;
  if (width < 2 || width > shape[3] || width % 2 != 0)
    return badInput("cannot rotate {} of a head's {} elements in pairs", width, shape[3]);
  int64_t pairs = width / 2;
  NEB_ASSIGN(Value cosine, readAngles(node, b, 1, shape, pairs));
  NEB_ASSIGN(Value sine, readAngles(node, b, 2, shape, pairs));

  bool interleaved = node.flag("interleaved");
  auto half = [&](int64_t start) {
    return b.slice(input, {0, 0, 0, start}, {shape[0], shape[1], shape[2], pairs},
                   {1, 1, 1, interleaved ? 2 : 1});
  };
  Value x = half(0), y = half(interleaved ? 1 : pairs);
  Values products = {b.mul(x, cosine), b.mul(y, sine), b.mul(x, sine), b.mul(y, cosine)};
  Values parts = {b.sub(products[0], products[1]), b.add(products[2], products[3])};
  if (interleaved) {
    Value paired = b.concat({b.unsqueeze(parts[0], -1), b.unsqueeze(parts[1], -1)}, -1);
    parts = {b.reshape(paired, {shape[0], shape[1], shape[2], width})};
  }
  if (width < shape[3])
    parts.push_back(b.sliceAxis(input, 3, width, shape[3] - width));
  return mergeHeadsLike(b, b.concat(parts, 3), node.input(0));
}

constexpr Operator kOperators[] = {
    {"Attention", 23, "FFF?tFFi", importAttention},
    {"RotaryEmbedding", 23, "FFF?i", importRotaryEmbedding},
};

} // namespace

llvm::ArrayRef<Operator> attentionOperators() { return kOperators; }

} // namespace neb::onnx_import
