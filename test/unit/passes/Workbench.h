// Builds small modules, runs passes on them and interprets the result.
#pragma once

#include "backends/reference/Interpreter.h"
#include "ir/Builder.h"
#include "passes/Pipeline.h"

#include <mlir/Parser/Parser.h>
#include <mlir/Pass/PassRegistry.h>

#include <gtest/gtest.h>

#include <random>

namespace neb {

class Workbench {
public:
  using Sizes = llvm::ArrayRef<int64_t>;

  /// `declarations` is the text of the module's clouds, links and so on.
  Workbench(GraphMode mode, int64_t rows, llvm::StringRef declarations = "", unsigned seed = 0)
      : random(seed) {
    context.loadDialect<NebDialect>();
    module = mlir::parseSourceString<mlir::ModuleOp>(declarations, &context);
    ops.setInsertionPointToEnd(module->getBody());
    graph = b.create<GraphOp>(mode, "model", rows);
    ops.setInsertionPointToEnd(graph.getBody());
  }

  Tensor draw(mlir::Type type, double low, double high) {
    Tensor tensor(type);
    std::uniform_real_distribution<double> uniform(low, high);
    for (double &x : tensor.reals)
      x = uniform(random);
    for (int64_t &x : tensor.integers)
      x = std::floor(uniform(random));
    tensor.fitToType();
    return tensor;
  }

  mlir::Value constant(Sizes shape, mlir::Type element, double low, double high) {
    return b.constant(draw(mlir::RankedTensorType::get(shape, element), low, high).toAttribute());
  }

  mlir::Value weight(Sizes shape, mlir::Type element, double low, double high) {
    std::string name = "w" + std::to_string(interpreter.variables.size());
    auto type = mlir::RankedTensorType::get(shape, element);
    interpreter.variables.emplace(name, draw(type, low, high));
    mlir::OpBuilder outside(graph);
    return b.read(
        VariableOp::create(outside, b.loc, VariableKind::Weight, name, type, nullptr, nullptr));
  }

  mlir::Value input(InputRole role, llvm::StringRef name, const Tensor &value) {
    inputs.emplace(name.str(), value);
    return b.create<InputOp>(value.type, role, name);
  }

  bool runPasses(llvm::StringRef pipeline) {
    [[maybe_unused]] static const bool registered = (registerPasses(), true);
    mlir::PassManager passes(&context);
    return succeeded(parsePassPipeline(pipeline, passes)) && succeeded(passes.run(*module));
  }

  NamedTensors run(llvm::StringRef name = "model") {
    Result<NamedTensors> outputs = interpreter.run(module->lookupSymbol<GraphOp>(name), inputs);
    EXPECT_TRUE(outputs) << outputs.error().message;
    return outputs.value_or(NamedTensors());
  }

  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  mlir::OpBuilder ops{&context};
  Builder b{ops, ops.getUnknownLoc()};
  mlir::OwningOpRef<mlir::ModuleOp> module;
  GraphOp graph;
  Interpreter interpreter;
  NamedTensors inputs;
  std::mt19937 random;
};

} // namespace neb
