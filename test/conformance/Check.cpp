// Finds a suite's expected values with the interpreter, and runs it on a device.
#include "backends/npu/Target.h"
#include "backends/reference/Interpreter.h"
#include "runtime/selftest/Cases.h"
#include "runtime/selftest/SelfTest.h"
#include "support/Packed.h"
#include "test/conformance/Suite.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>
#include <mlir/IR/Verifier.h>

#include <cmath>
#include <deque>
#include <random>

namespace neb::conformance {
namespace {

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
    value = draw.step ? std::round(value / draw.step) * draw.step : value;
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

/// Any bytes would give scales of any size, so a packed variable holds normal values.
Tensor drawVariable(VariableOp variable, const Draw &draw, std::mt19937_64 &random) {
  Tensor tensor = drawTensor(variable.getType(), draw, random);
  if (int bits = variable.getPackedBits()) {
    std::vector<float> values(variable.countValues());
    for (float &value : values)
      value = std::normal_distribution<float>()(random);
    std::vector<std::byte> bytes(tensor.integers.size());
    if (packBlocks(values, bits, bytes))
      llvm::transform(bytes, tensor.integers.begin(), [](std::byte it) { return int8_t(it); });
  }
  return tensor;
}

/// `storage` holds what the result views.
Result<selftest::Case> interpret(const Case &test, std::deque<std::vector<std::byte>> &storage) {
  auto view = [&](const Tensor &tensor) {
    return TensorView{specOf(tensor.type), storage.emplace_back(tensor.toBytes())};
  };
  StageOp stage = test.stage;
  selftest::Case recorded = {stage.getName().str()};
  std::mt19937_64 random(llvm::xxh3_64bits(stage.getName()));
  Tensors arguments;
  for (auto [type, draw] : llvm::zip_equal(stage.getOperandTypes(), test.draws))
    recorded.arguments.push_back(view(arguments.emplace_back(drawTensor(type, draw, random))));

  Interpreter interpreter;
  for (mlir::FlatSymbolRefAttr name : stage.getVariables()) {
    auto variable = mlir::SymbolTable::lookupNearestSymbolFrom<VariableOp>(stage, name);
    Tensor value = drawVariable(variable, test.variableDraw, random);
    recorded.variables.push_back(view(value));
    interpreter.variables.emplace(name.getValue(), std::move(value));
  }
  NEB_ASSIGN(Tensors results, interpreter.run(stage, arguments));
  for (const Tensor &result : results)
    recorded.expectedResults.push_back(view(result));
  for (mlir::FlatSymbolRefAttr name : stage.getVariables())
    recorded.expectedVariables.push_back(view(interpreter.variables.at(name.getValue().str())));
  return recorded;
}

std::string print(StageOp stage) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  stage->print(stream, mlir::OpPrintingFlags().useLocalScope());
  return text;
}

} // namespace

Status Suite::writeCases(const std::filesystem::path &file) {
  if (cases.empty() || failed(mlir::verify(*module)))
    return systemFailure("the suite is empty or not valid");
  std::deque<std::vector<std::byte>> storage;
  std::vector<selftest::Case> recorded;
  for (const Case &test : cases) {
    NEB_ASSIGN(recorded.emplace_back(), interpret(test, storage));
  }
  return selftest::writeCases(file, recorded);
}

Status Suite::writeProgram(const DeviceTarget &target, const std::filesystem::path &folder) {
  NEB_TRY(checkTarget(target));
  bool isFp16 = target.backend == "npu" && npu::findTarget(target.variant)->computesInFp16();
  selftest::Tolerances tolerances;
  std::vector<StageOp> stages;
  for (const Case &test : cases)
    if (tolerances.emplace_back(isFp16 ? test.fp16Tolerance : test.tolerance))
      stages.push_back(test.stage);
  NEB_TRY(createFolder(folder));
  if (!stages.empty() || cases.empty())
    NEB_TRY(compileStages(target, stages, folder));
  return selftest::writeTolerances(folder, tolerances);
}

Status Suite::check(const DeviceTarget &target) {
  TemporaryFolder folder;
  std::filesystem::path file = folder.path / "cases.safetensors", program = folder.path / "program";
  NEB_TRY(writeCases(file));
  NEB_TRY(writeProgram(target, program));
  NEB_ASSIGN(selftest::Outcome outcome, selftest::runGroup(target.backend, program, file));
  if (outcome.failures.empty())
    return {};
  auto first = llvm::find_if(cases, [&](Case &test) {
    return outcome.failures.front().starts_with(test.stage.getName().str() + ":");
  });
  return systemFailure("on {} {}{}{}:\n{}\nThe first is {}", target.backend, target.target,
                       target.variant, target.variant, llvm::join(outcome.failures, "\n"),
                       print(first->stage));
}

} // namespace neb::conformance
