// A double of cuDNN's backend API. It knows nothing of attention: it computes each op of a graph as
// the manual defines it. Whether the real one takes a graph is for test_cudnn.py to find.
//
// With the setting DNN_REFUSES it has no plan for any graph, and with DNN_ERRS its products are
// wrong.
#include "test/cuda/double/Arithmetic.h"
#include "test/cuda/double/Card.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace neb::fake {

using namespace cuda::api;
using namespace cuda::api::dnn;

namespace {

constexpr int kBadParameter = 2000;
using Index = std::array<int64_t, 4>;

/// A descriptor. It keeps those that it names alive, as cuDNN does by copying them.
struct Record {
  int kind;
  bool isFinal = false;
  std::map<int, std::vector<int64_t>> numbers;
  std::map<int, std::vector<std::shared_ptr<Record>>> parts;

  int64_t number(int name) const { return numbers.at(name).at(0); }
  const Record &part(int name) const { return *parts.at(name).at(0); }
  Index sizes(int name) const {
    require(numbers.at(name).size() == 4, "the double's tensors have four axes");
    Index all;
    std::ranges::copy(numbers.at(name), all.begin());
    return all;
  }
};

struct Values {
  explicit Values(Index shape) : shape(shape), all(shape[0] * shape[1] * shape[2] * shape[3]) {}

  /// Along an axis that is shorter than that of `whole`, neighbours share an element.
  float &at(Index index, Index whole) {
    int64_t position = 0;
    for (int axis = 0; axis < 4; ++axis)
      position = position * shape[axis] + index[axis] / (whole[axis] / shape[axis]);
    return all[position];
  }
  float &at(Index index) { return at(index, shape); }

  Index shape;
  std::vector<float> all;
};

void forEach(Index shape, const std::function<void(Index)> &visit) {
  for (Index i = {}; i[0] < shape[0]; ++i[0])
    for (i[1] = 0; i[1] < shape[1]; ++i[1])
      for (i[2] = 0; i[2] < shape[2]; ++i[2])
        for (i[3] = 0; i[3] < shape[3]; ++i[3])
          visit(i);
}

float applyFunction(int64_t function, float a, float b, float c) {
  switch (function) {
  case kAdd:
    return a + b;
  case kSub:
    return a - b;
  case kMul:
    return a * b;
  case kDiv:
    return a / b;
  case kExp:
    return std::exp(a);
  case kLog:
    return std::log(a);
  case kTanh:
    return std::tanh(a);
  case dnn::kGreater:
    return a > b;
  case kAtLeast:
    return a >= b;
  default:
    require(function == kSelect, "the double lacks this function");
    return c != 0 ? a : b;
  }
}

class Execution {
public:
  /// Numbers are read during the call, and the card's tensors when the work runs.
  Execution(std::shared_ptr<Record> planned, const Record &call) : plan(std::move(planned)) {
    for (size_t i = 0; i < call.numbers.at(kCallIds).size(); ++i)
      addresses[call.numbers.at(kCallIds)[i]] = call.numbers.at(kCallAddresses).at(i);
    for (const auto &op : ops())
      for (const auto &[name, tensors] : op->parts)
        if (const Record &tensor = *tensors[0];
            tensor.kind == kTensor && tensor.number(kTensorIsByValue)) {
          auto bits = *std::bit_cast<const int32_t *>(addresses.at(tensor.number(kTensorId)));
          known.try_emplace(tensor.number(kTensorId), Index{1, 1, 1, 1}).first->second.all[0] =
              tensor.number(kTensorType) == kI32 ? float(bits) : std::bit_cast<float>(bits);
        }
  }

  void run() {
    for (const auto &op : ops())
      op->kind == kMapOp       ? map(*op)
      : op->kind == kProductOp ? multiply(*op)
      : op->kind == kReduceOp  ? reduce(*op)
                               : transpose(*op);
  }

private:
  const std::vector<std::shared_ptr<Record>> &ops() const {
    return plan->part(kPlanConfig).part(kAdviceGraph).parts.at(kGraphOps);
  }

  std::byte *locate(const Record &tensor, Index index) const {
    auto start = static_cast<uint64_t>(addresses.at(tensor.number(kTensorId)));
    require(start % tensor.number(dnn::kTensorAlignment) == 0, "a tensor is as aligned as it says");
    size_t width = tensor.number(kTensorType) == kBf16 ? 2 : 4;
    for (int axis = 0; axis < 4; ++axis)
      start += index[axis] * tensor.numbers.at(kTensorStrides)[axis] * width;
    return card().memory.at(start, width);
  }

  Values &read(const Record &tensor) {
    auto [entry, isNew] = known.try_emplace(tensor.number(kTensorId), tensor.sizes(kTensorShape));
    Values &values = entry->second;
    bool isNarrow = tensor.number(kTensorType) == kBf16;
    if (isNew)
      forEach(values.shape, [&](Index index) {
        uint32_t bits = 0;
        std::memcpy(&bits, locate(tensor, index), isNarrow ? 2 : 4);
        values.at(index) = std::bit_cast<float>(isNarrow ? bits << 16 : bits);
      });
    return values;
  }

  void write(const Record &tensor, const std::function<float(Index, Index)> &compute) {
    Values values(tensor.sizes(kTensorShape));
    bool isNarrow = tensor.number(kTensorType) == kBf16;
    forEach(values.shape, [&](Index index) {
      float value = compute(index, values.shape);
      uint32_t bits = isNarrow ? roundToBf16(value) : std::bit_cast<uint32_t>(value);
      values.at(index) = std::bit_cast<float>(isNarrow ? bits << 16 : bits);
      if (!tensor.number(kTensorIsVirtual))
        std::memcpy(locate(tensor, index), &bits, isNarrow ? 2 : 4);
    });
    known.emplace(tensor.number(kTensorId), std::move(values));
  }

  void map(const Record &op) {
    const Record &function = op.part(kMapOpFunction);
    int64_t mode = function.number(kFunctionMode);
    auto operand = [&](int name) {
      return &read(op.part(op.parts.contains(name) ? name : kMapOpFirst));
    };
    Values *a = operand(kMapOpFirst), *b = operand(kMapOpSecond), *c = operand(kMapOpThird);
    write(op.part(kMapOpResult), [&](Index i, Index whole) {
      return mode == kIndex
                 ? float(i[function.number(kFunctionAxis)])
                 : applyFunction(mode, a->at(i, whole), b->at(i, whole), c->at(i, whole));
    });
  }

  void multiply(const Record &op) {
    Values &lhs = read(op.part(kProductOpLhs)), &rhs = read(op.part(kProductOpRhs));
    require(lhs.shape[3] == rhs.shape[2], "a product's factors are equally deep");
    auto fault = float(setting("DNN_ERRS", 0));
    write(op.part(kProductOpResult), [&](Index i, Index whole) {
      const float *row = &lhs.at({i[0], i[1], i[2], 0});
      const float *column = &rhs.at({i[0], i[1] / (whole[1] / rhs.shape[1]), 0, i[3]});
      float sum = fault;
      for (int64_t k = 0; k < lhs.shape[3]; ++k)
        sum += row[k] * column[k * rhs.shape[3]];
      return sum;
    });
  }

  void reduce(const Record &op) {
    Values &input = read(op.part(kReduceOpInput));
    Values totals(op.part(kReduceOpResult).sizes(kTensorShape));
    bool isMax = op.part(kReduceOpReduction).number(kReductionKind) == kMax;
    std::ranges::fill(totals.all, isMax ? -INFINITY : 0);
    forEach(input.shape, [&](Index i) {
      float &total = totals.at(i, input.shape);
      total = isMax ? std::max(total, input.at(i)) : total + input.at(i);
    });
    write(op.part(kReduceOpResult), [&](Index i, Index) { return totals.at(i); });
  }

  void transpose(const Record &op) {
    Index strides = op.part(kViewOpInput).sizes(kTensorStrides);
    std::swap(strides[2], strides[3]);
    require(op.part(kViewOpResult).sizes(kTensorStrides) == strides,
            "the double's only view swaps the last two axes");
    Values &input = read(op.part(kViewOpInput));
    write(op.part(kViewOpResult),
          [&](Index i, Index) { return input.at({i[0], i[1], i[3], i[2]}); });
  }

  std::shared_ptr<Record> plan;
  std::map<int64_t, int64_t> addresses; ///< By id.
  std::map<int64_t, Values> known;
};

} // namespace

// NOLINTBEGIN(readability-identifier-naming)
NEB_CUDNN_FUNCTIONS(NEB_EXPORT)
extern "C" {

size_t cudnnGetVersion() { return setting("DNN_VERSION", 91900); }
const char *cudnnGetErrorString(int) { return "refused"; }
void cudnnGetLastErrorString(char *text, size_t size) {
  std::snprintf(text, size, "by the double");
}

int cudnnCreate(Dnn *handle) {
  auto lock = enter();
  return *handle = create<Dnn>(Stream()), 0;
}

int cudnnDestroy(Dnn handle) { return enter(), destroy(handle); }
int cudnnSetStream(Dnn handle, Stream stream) {
  return enter(), *share<Stream>(handle) = stream, 0;
}

int cudnnBackendCreateDescriptor(int kind, Descriptor *descriptor) {
  auto lock = enter();
  return *descriptor = create<Descriptor>(Record{kind}), 0;
}

int cudnnBackendDestroyDescriptor(Descriptor descriptor) { return enter(), destroy(descriptor); }

int cudnnBackendSetAttribute(Descriptor descriptor, int name, int type, int64_t count,
                             const void *values) {
  auto lock = enter();
  Record &record = *share<Record>(descriptor);
  require(!record.isFinal, "a final descriptor does not change");
  size_t width =
      type == kAsBool                                                                           ? 1
      : type == kAsType || type == kAsFunction || type == kAsReduction || type == kAsHeuristics ? 4
                                                                                                : 8;
  for (int64_t i = 0; i < count; ++i) {
    int64_t value = 0;
    std::memcpy(&value, static_cast<const char *>(values) + i * width, width);
    if (type != kAsDescriptor)
      record.numbers[name].push_back(value);
    else if (!record.parts[name].emplace_back(share<Record>(std::bit_cast<void *>(value)))->isFinal)
      return kBadParameter;
  }
  return 0;
}

int cudnnBackendFinalize(Descriptor descriptor) {
  return enter(), share<Record>(descriptor)->isFinal = true, 0;
}

/// Its one engine has no notes, and needs no workspace.
int cudnnBackendGetAttribute(Descriptor descriptor, int name, int, int64_t room, int64_t *count,
                             void *values) {
  auto lock = enter();
  *count = name != kEngineNotes && (name != kAdviceConfigs || !setting("DNN_REFUSES", 0));
  if (name == kPlanWorkspaceBytes)
    *static_cast<int64_t *>(values) = 0;
  if (name == kAdviceConfigs && room > 0)
    *share<Record>(*static_cast<Descriptor *>(values)) = *share<Record>(descriptor);
  return 0;
}

int cudnnBackendExecute(Dnn handle, Descriptor plan, Descriptor call) {
  auto lock = enter();
  ++card().counts["cudnn_calls"];
  share<Queue>(*share<Stream>(handle))
      ->add([execution = Execution(share<Record>(plan), *share<Record>(call))] {
        Execution(execution).run();
      });
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)

} // namespace neb::fake
