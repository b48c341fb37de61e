#include "passes/replicate/SumOverClouds.h"

#include "passes/Stages.h"
#include "passes/compress/Channel.h"
#include "passes/compress/Codecs.h"

using namespace mlir;

namespace neb {
namespace {

/// What crosses for one tensor.
using Parts = Values;

/// Below this width a codec's scales would cost more than it saves.
constexpr int64_t kLeastWidth = 16;

/// The matrix that a codec sees, or nothing for a tensor that crosses exactly. Vectors are a tiny
/// part of a model. A narrow matrix, as LoRA has, is taken in long rows.
std::optional<Shape> matrixFor(RankedTensorType type) {
  if (type.getRank() < 2)
    return std::nullopt;
  int64_t width = type.getShape().back(), rest = type.getNumElements() / width;
  if (width < kLeastWidth)
    std::swap(width, rest);
  return width < kLeastWidth ? std::nullopt : std::optional(Shape{rest, width});
}

class AllReduceBuilder {
public:
  AllReduceBuilder(GraphOp graph, SymbolTable &symbols, ArrayRef<DeviceOp> clouds,
                   ArrayRef<std::vector<Term>> terms, const Codec &codec, bool feedsBack)
      : module(graph->getParentOfType<ModuleOp>()), symbols(symbols), clouds(clouds), terms(terms),
        codec(codec), feedsBack(feedsBack), ops(OpBuilder::atBlockEnd(graph.getBody())),
        b(ops, graph.getLoc()) {}

  void build() {
    std::vector<std::map<size_t, Message>> bySource;
    bySource.reserve(clouds.size());
    for (size_t source = 0; source < clouds.size(); ++source)
      bySource.push_back(spread(source, buildStages("send", source, [&](size_t tensor) {
                                  return encode(terms[source][tensor]);
                                })));
    for (size_t cloud = 0; cloud < clouds.size(); ++cloud)
      buildStages("merge", cloud, [&](size_t tensor) {
        const Term &term = terms[cloud][tensor];
        Value sum;
        for (std::map<size_t, Message> &arrived : bySource) {
          Value value = decode(term, takeIn(b, arrived[cloud][tensor]));
          sum = sum ? b.add(sum, value) : value;
        }
        term.take(b, sum);
        return Parts();
      });
  }

private:
  /// One cloud's terms of all tensors.
  using Message = std::vector<Parts>;

  StringRef deviceOf(size_t cloud, size_t tensor) const {
    return *VariableOp(terms[cloud][tensor].like).getDevice();
  }

  /// Makes a stage on each of the cloud's devices, of what `buildFor` builds for each tensor there.
  /// Gives what that returns, as the stages' results.
  Message buildStages(const Twine &name, size_t cloud, function_ref<Parts(size_t)> buildFor) {
    llvm::MapVector<StringRef, SmallVector<size_t>> byDevice;
    for (size_t tensor = 0; tensor < terms[cloud].size(); ++tensor)
      byDevice[deviceOf(cloud, tensor)].push_back(tensor);

    Message message(terms[cloud].size());
    for (const auto &[device, tensors] : byDevice) {
      StageOp stage = buildStage(b, Phase::Norm, name + "." + device, device, {}, [&](ValueRange) {
        Parts results;
        for (size_t tensor : tensors)
          llvm::append_range(results, message[tensor] = buildFor(tensor));
        return results;
      });
      for (auto result = stage.result_begin(); size_t tensor : tensors)
        for (Value &part : message[tensor])
          part = *result++;
    }
    return message;
  }

  /// Builds both ends of the codec. The end that is not needed is dead, and goes.
  Value passThrough(Value tensor, function_ref<Value(Value)> send) {
    std::optional<Shape> matrix = matrixFor(typeOf(tensor));
    if (!matrix || codec.isNone())
      return send(tensor);
    if (codec.reduction == Reduction::Svd)
      matrix->insert(matrix->begin(), 1);
    Delivery delivery = buildCodec(codec, b.reshape(tensor, *matrix), {{b}, {b}, send});
    return b.reshape(delivery.restored, shapeOf(tensor));
  }

  Parts encode(const Term &term) {
    Value tensor = term.give(b);
    VariableOp residual;
    if (feedsBack && matrixFor(typeOf(tensor))) {
      residual = addState(symbols, term.like, "residual");
      tensor = b.add(tensor, b.read(residual));
    }
    Parts parts;
    Value restored = passThrough(tensor, [&](Value part) { return parts.emplace_back(part); });
    if (residual)
      b.create<WriteOp>(b.sub(tensor, restored), residual.getName());
    return parts;
  }

  Value decode(const Term &term, ArrayRef<Value> parts) {
    return passThrough(b.read(term.like), [&](Value) { return parts.consume_front(); });
  }

  /// Brings `message` to every cloud by a shortest chain of links.
  std::map<size_t, Message> spread(size_t source, const Message &message) {
    std::map<size_t, Message> arrived{{source, message}}, sendable = arrived;
    SmallVector<size_t> reached{source};
    for (size_t next = 0; next < reached.size(); ++next) {
      for (size_t from = reached[next], to = 0; to < clouds.size(); ++to) {
        if (arrived.contains(to) || !findLink(module, nameOf(from), nameOf(to)))
          continue;
        // Only a stage's results can be sent, so passing a message on takes a stage.
        if (!sendable.contains(from))
          sendable[from] = buildStages("relay." + nameOf(source), from, [&](size_t tensor) {
            return takeIn(b, arrived[from][tensor]);
          });
        for (auto [tensor, parts] : llvm::enumerate(arrived[to] = sendable[from]))
          for (Value &part : parts)
            part = b.create<TransferOp>(part, deviceOf(from, tensor), deviceOf(to, tensor), true);
        reached.push_back(to);
      }
    }
    return arrived;
  }

  StringRef nameOf(size_t cloud) const { return DeviceOp(clouds[cloud]).getName(); }

  ModuleOp module;
  SymbolTable &symbols;
  ArrayRef<DeviceOp> clouds;
  ArrayRef<std::vector<Term>> terms;
  const Codec &codec;
  bool feedsBack;
  OpBuilder ops;
  Builder b;
};

} // namespace

bool needsErrorFeedback(const Codec &codec) {
  return codec.reduction != Reduction::None || bitsOf(codec.format) < 8;
}

double estimateHeldBytes(ArrayRef<Codec> codecs, size_t clouds) {
  double term = 0;
  for (const Codec &codec : codecs)
    term = std::max(term, estimateUnpackedRatio(codec));
  return term * clouds + llvm::any_of(codecs, needsErrorFeedback);
}

VariableOp addState(SymbolTable &symbols, VariableOp like, StringRef suffix) {
  OpBuilder ops(like.getContext());
  StringRef weight = like.getOf().value_or(like.getKey());
  std::string name = (weight + "." + suffix).str();
  std::string symbol = name + "@" + like.getDevice()->str();
  if (auto known = symbols.lookup<VariableOp>(symbol))
    return known;
  auto state = VariableOp::create(ops, like.getLoc(), VariableKind::State, symbol, like.getType(),
                                  like.getDeviceAttr(), ops.getStringAttr(weight));
  state.setStoredName(name);
  symbols.insert(state, std::next(Block::iterator(like)));
  return state;
}

void buildSumOverClouds(GraphOp graph, SymbolTable &symbols, ArrayRef<DeviceOp> clouds,
                        ArrayRef<std::vector<Term>> terms, const Codec &codec, bool feedsBack) {
  AllReduceBuilder(graph, symbols, clouds, terms, codec, feedsBack).build();
}

} // namespace neb
