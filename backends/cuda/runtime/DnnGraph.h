// A graph of ops on tensors of four axes, as cuDNN's "backend API" takes it, and the plan that
// cuDNN compiles from one.
#pragma once

#include "backends/cuda/runtime/Api.h"
#include "support/Error.h"

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace neb::cuda {

/// Whom cuDNN plans for: the card of a handle, or else one that JSON describes, which needs no GPU.
struct DnnTarget {
  const api::DnnFunctions &dnn;
  api::Dnn handle = nullptr;
  std::string cardJson;
};

class DnnGraph {
public:
  using Sizes = std::array<int64_t, 4>;
  struct Tensor {
    api::Descriptor descriptor;
    int type;
    Sizes shape, strides;
  };

  /// `target` must outlive this.
  explicit DnnGraph(const DnnTarget &target) : target(target) {}

  /// A tensor in the card's memory. `run` takes their addresses in the order of these calls.
  Tensor given(int type, Sizes shape, Sizes strides);
  /// A tensor that stays inside cuDNN's kernels.
  Tensor inner(int type, Sizes shape);
  Tensor number(float value);
  Tensor integer(int32_t value);

  /// Each writes its last argument, and returns it. Without one, that is an inner f32 tensor.
  Tensor map(int function, std::initializer_list<Tensor> operands,
             std::optional<Tensor> result = {});
  Tensor multiply(const Tensor &lhs, const Tensor &rhs, std::optional<Tensor> result = {});
  Tensor reduce(int kind, const Tensor &input, const Tensor &result);
  Tensor indexAlong(int64_t axis, const Tensor &like);
  /// With the last two axes swapped.
  Tensor transposed(const Tensor &input, int type);

  /// Compiles cuDNN's best plan among those that repeat their bits and need no more workspace. It
  /// also reports any failure of the calls above.
  Status compile(uint64_t mostWorkspaceBytes);
  /// Puts the plan on the stream of the target's handle.
  Status run(std::span<void *const> addresses, void *workspace);

private:
  struct Attribute {
    template <typename Value>
    Attribute(int name, int type, const Value *values, size_t count = 1)
        : name(name), type(type), values(static_cast<const void *>(values)), count(count) {}

    int name, type;
    const void *values;
    size_t count;
  };

  api::Descriptor create(int kind);
  api::Descriptor describe(int kind, const std::vector<Attribute> &attributes);
  Tensor addTensor(int type, Sizes shape, Sizes strides, bool isVirtual, bool isByValue);
  Tensor addNumber(int type, uint32_t bits);
  void addMap(api::Descriptor function, std::initializer_list<Tensor> operands,
              const Tensor &result);
  std::vector<api::Descriptor> listConfigs(api::Descriptor card);
  bool repeatsItsBits(api::Descriptor config);
  void note(int result);

  const DnnTarget &target;
  Status status; ///< The first failure.
  std::vector<std::unique_ptr<void, int (*)(void *)>> descriptors;
  std::vector<api::Descriptor> ops;
  api::Descriptor plan = nullptr;
  int64_t lastId = 0;
  std::vector<int64_t> givenIds, numberIds;
  std::deque<uint32_t> numbers;
};

} // namespace neb::cuda
