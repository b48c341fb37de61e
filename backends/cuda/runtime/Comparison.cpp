#include "backends/cuda/runtime/Comparison.h"

#include <bit>
#include <cmath>
#include <map>
#include <random>

namespace neb::cuda {
namespace {

using Tensor = format::Choice::Tensor;
/// An f32 is two of these, of which the second is its bf16.
using Halves = std::vector<uint16_t>;

/// Stands in for the memory that a stage would be given, as far as a choice uses it.
class Bench {
public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the comparison must repeat.
  Bench(Gpu &gpu, Executor &executor, const format::Stage &stage)
      : gpu(gpu), executor(executor), arguments(stage.arguments()), results(stage.results()),
        variables(stage.variables()) {}

  Status allocate(const format::Choice &choice) {
    std::map<DeviceAddress *, uint64_t> sizes;
    for (const auto *tensors : {&choice.inputs(), &choice.outputs()})
      for (const Tensor &tensor : *tensors)
        if (DeviceAddress *slot = slotOf(tensor.start()))
          sizes[slot] = std::max(sizes[slot], tensor.start().offset() + tensor.bytes());
    for (auto [slot, bytes] : sizes) {
      NEB_ASSIGN(memory.emplace_back(), gpu.allocate(bytes));
      *slot = memory.back()->address();
    }
    return {};
  }

  /// Both ways follow one formula, so the inputs need not agree with each other.
  Status draw(const Tensor &tensor) {
    if (tensor.start().space() == format::SPACE_CONSTANT)
      return {};
    Halves values(tensor.bytes() / 2);
    for (uint16_t &value : values)
      value = std::bit_cast<uint32_t>(std::uniform_real_distribution<float>(-1, 1)(random)) >> 16;
    return gpu.upload(std::as_bytes(std::span(values)), addressOf(tensor));
  }

  /// Returns each output's values.
  Result<std::vector<std::vector<float>>> run(const format::Choice &choice,
                                              const Executor::Commands &way) {
    for (const Tensor &tensor : choice.outputs()) {
      Halves notNumbers(tensor.bytes() / 2, UINT16_MAX);
      NEB_TRY(gpu.upload(std::as_bytes(std::span(notNumbers)), addressOf(tensor)));
    }
    NEB_TRY(gpu.awaitUploads(executor.stream()));
    Status started = executor.enqueue(way, {arguments, results, variables});
    NEB_TRY(executor.finish());
    NEB_TRY(started);
    std::vector<std::vector<float>> outputs;
    for (const Tensor &tensor : choice.outputs()) {
      NEB_ASSIGN(outputs.emplace_back(), read(tensor));
    }
    return outputs;
  }

private:
  DeviceAddress *slotOf(const format::Word &word) {
    return word.space() == format::SPACE_ARGUMENT   ? &arguments[word.index()]
           : word.space() == format::SPACE_RESULT   ? &results[word.index()]
           : word.space() == format::SPACE_VARIABLE ? &variables[word.index()]
                                                    : nullptr;
  }

  DeviceAddress addressOf(const Tensor &tensor) const {
    return std::bit_cast<DeviceAddress>(
        executor.resolve(tensor.start(), {arguments, results, variables}));
  }

  Result<std::vector<float>> read(const Tensor &tensor) {
    Halves halves(tensor.bytes() / 2);
    NEB_TRY(gpu.download(addressOf(tensor), std::as_writable_bytes(std::span(halves))));
    bool isWide = tensor.type() != Tensor::BF16;
    size_t count = halves.size() / (1 + isWide);
    std::vector<float> values(tensor.type() == Tensor::TWO_TERMS ? count / 2 : count);
    for (size_t i = 0; i < count; ++i)
      values[i % values.size()] += std::bit_cast<float>(
          isWide ? uint32_t{halves[2 * i + 1]} << 16 | halves[2 * i] : uint32_t{halves[i]} << 16);
    return values;
  }

  Gpu &gpu;
  Executor &executor;
  std::vector<DeviceAddress> arguments, results, variables;
  std::vector<std::unique_ptr<Allocation>> memory;
  std::minstd_rand random;
};

double distanceBetween(const std::vector<float> &own, const std::vector<float> &other) {
  double difference = 0, size = std::numeric_limits<double>::min();
  for (size_t i = 0; i < own.size(); ++i) {
    difference += std::pow(double{own[i]} - other[i], 2);
    size += std::pow(double{own[i]}, 2);
  }
  return std::sqrt(difference / size);
}

} // namespace

Result<double> compareWays(Gpu &gpu, Executor &executor, const format::Stage &stage,
                           const format::Choice &choice) {
  Bench bench(gpu, executor, stage);
  NEB_TRY(bench.allocate(choice));
  for (const Tensor &tensor : choice.inputs())
    NEB_TRY(bench.draw(tensor));
  NEB_ASSIGN(auto own, bench.run(choice, choice.by_own_kernels()));
  NEB_ASSIGN(auto other, bench.run(choice, choice.by_cudnn()));
  double most = 0;
  for (size_t output = 0; output < own.size() && !std::isnan(most); ++output)
    most = std::max(distanceBetween(own[output], other[output]), most);
  return most;
}

} // namespace neb::cuda
