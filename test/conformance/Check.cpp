// Runs a suite on a device and on the interpreter, and compares them.
#include "backends/reference/Interpreter.h"
#include "runtime/device/Device.h"
#include "test/conformance/Suite.h"

#include <gtest/gtest.h>
#include <llvm/Support/xxhash.h>
#include <mlir/IR/Verifier.h>

#include <cmath>
#include <random>

namespace neb::conformance {
namespace {

using Bytes = std::vector<std::byte>;

Tensor drawTensor(mlir::Type type, const Draw &draw, std::mt19937_64 &random) {
  constexpr double kEdges[] = {0,     -0.0,  1,     -1,  0.5,   1.5,      -2.5,     2,
                               127.5, -129,  1e-10, 100, -100,  65520,    2.2e9,    -2.2e9,
                               1e19,  -1e19, 1e30,  NAN, -1e30, INFINITY, -INFINITY};
  Tensor tensor(type);
  int64_t least = INT64_MIN >> (64 - tensor.type.getElementTypeBitWidth());
  const int64_t integerEdges[] = {0, 1, -1, 2, 7, 8, 31, 32, 63, 64, least, ~least};
  auto pick = [&](const auto &edges) { return edges[random() % std::size(edges)]; };
  auto [low, high] = draw.range.value_or(std::pair(0, 0));
  for (double &value : tensor.reals) {
    value = draw.range ? std::uniform_real_distribution(low, high)(random)
                       : std::normal_distribution()(random);
    value = draw.whole ? std::round(value) : value;
    value = draw.special && random() % 2 ? pick(kEdges) : value;
  }
  for (int64_t &value : tensor.integers) {
    value = draw.range ? std::uniform_int_distribution<int64_t>(low, high)(random)
                       : static_cast<int64_t>(random());
    value = draw.special && random() % 2 ? pick(integerEdges) : value;
    value = tensor.type.getElementType().isInteger(1) ? value & 1 : value;
  }
  tensor.fitToType();
  return tensor;
}

testing::AssertionResult matches(const Tensor &actual, const Tensor &expected, double tolerance) {
  double squares = 0;
  for (double value : expected.reals)
    squares += std::isfinite(value) ? value * value : 0;
  double typical = std::min(1.0, std::sqrt(squares / expected.size()));
  for (int64_t i = 0; i < expected.size(); ++i) {
    double got = actual.number(i), wanted = expected.number(i);
    bool close = !expected.isReal()   ? actual.integers[i] == expected.integers[i]
                 : std::isnan(wanted) ? std::isnan(got)
                 : !std::isfinite(wanted)
                     ? got == wanted
                     : std::abs(got - wanted) <= tolerance * (std::abs(wanted) + typical);
    if (!close)
      return testing::AssertionFailure() << "element " << i << " of " << formatShape(actual.shape())
                                         << " is " << got << ", not " << wanted;
  }
  return testing::AssertionSuccess();
}

/// A stage's tensors in the order of its bindings: arguments, results, variables.
struct Memory {
  Tensors before;
  Tensors after;
};

Memory interpret(const Case &test) {
  StageOp stage = test.stage;
  std::mt19937_64 random(llvm::xxh3_64bits(stage.getName()));
  Tensors arguments;
  for (auto [type, draw] : llvm::zip_equal(stage.getOperandTypes(), test.draws))
    arguments.push_back(drawTensor(type, draw, random));
  Memory memory = {arguments, arguments};
  for (mlir::Type type : stage.getResultTypes())
    memory.before.push_back(drawTensor(type, {.special = true}, random));

  Interpreter interpreter;
  for (mlir::FlatSymbolRefAttr name : stage.getVariables()) {
    auto variable = mlir::SymbolTable::lookupNearestSymbolFrom<VariableOp>(stage, name);
    memory.before.push_back(drawTensor(variable.getType(), test.variableDraw, random));
    interpreter.variables.emplace(name.getValue(), memory.before.back());
  }
  Result<Tensors> results = interpreter.run(stage, arguments);
  EXPECT_TRUE(results) << results.error().message;
  llvm::append_range(memory.after, results.value());
  for (mlir::FlatSymbolRefAttr name : stage.getVariables())
    memory.after.push_back(interpreter.variables.at(name.getValue().str()));
  return memory;
}

/// Runs a stage with a guard on both sides of each tensor, and returns all tensors afterwards.
std::vector<Bytes> execute(Device &device, size_t entry, StageOp stage, const Tensors &tensors) {
  const Bytes guard(kTensorAlignment, std::byte{0xff});
  std::vector<std::unique_ptr<Allocation>> allocations;
  std::vector<DeviceAddress> addresses;
  std::vector<Bytes> images;
  for (const Tensor &tensor : tensors) {
    Bytes &image = images.emplace_back(guard);
    llvm::append_range(image, tensor.toBytes());
    llvm::append_range(image, guard);
    DeviceAddress start =
        allocations.emplace_back(device.allocate(image.size()).value())->address();
    EXPECT_TRUE(device.upload(image, start));
    addresses.push_back(start + guard.size());
  }
  std::span<const DeviceAddress> all = addresses;
  size_t arguments = stage.getNumOperands(), results = stage.getNumResults();
  Status status = device.run(entry, {all.first(arguments), all.subspan(arguments, results),
                                     all.subspan(arguments + results)});
  EXPECT_TRUE(status) << status.error().message;
  for (auto [image, allocation] : llvm::zip_equal(images, allocations)) {
    EXPECT_TRUE(device.download(allocation->address(), image));
    EXPECT_TRUE(std::equal(guard.begin(), guard.end(), image.begin()) &&
                std::equal(guard.rbegin(), guard.rend(), image.rbegin()))
        << "the stage wrote outside a tensor";
    image = Bytes(image.begin() + kTensorAlignment, image.end() - kTensorAlignment);
  }
  return images;
}

std::string print(StageOp stage) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  stage->print(stream, mlir::OpPrintingFlags().useLocalScope());
  return text;
}

} // namespace

void Suite::check(const DeviceTarget &target) {
  ASSERT_FALSE(cases.empty());
  ASSERT_TRUE(succeeded(mlir::verify(*module)));
  TemporaryFolder folder;
  auto compiled = compileStages(
      target, llvm::map_to_vector(cases, [](const Case &test) { return test.stage; }), folder.path);
  ASSERT_TRUE(compiled) << compiled.error().message;
  auto device = openDevice(target.device, {.programFolder = folder.path, .threads = 3});
  ASSERT_TRUE(device) << device.error().message;

  for (auto [entry, test] : llvm::enumerate(cases)) {
    SCOPED_TRACE(fmt::format("on {}: {}", target.target, print(test.stage)));
    Memory memory = interpret(test);
    std::vector<Bytes> actual = execute(**device, entry, test.stage, memory.before);
    for (auto [index, expected] : llvm::enumerate(memory.after))
      EXPECT_TRUE(matches(Tensor(expected.type, actual[index]), expected,
                          index < test.draws.size() ? 0 : test.tolerance))
          << "in binding " << index << ", of which " << test.draws.size() << " are arguments";
    EXPECT_TRUE(actual == execute(**device, entry, test.stage, memory.before))
        << "a second run gave other bits";
  }
}

} // namespace neb::conformance
