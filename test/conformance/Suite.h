// Stages that every backend must compute as the reference interpreter does.
#pragma once

#include "backends/Backends.h"
#include "ir/Builder.h"
#include "ir/semantics/Tensor.h"

namespace neb::conformance {

/// How an argument is drawn. Floats are normal and integers take any bits, unless `range` is set.
struct Draw {
  std::optional<std::pair<double, double>> range; ///< Uniform, with both ends.
  bool whole = false;                             ///< Floats are rounded to integers.
  bool special = false; ///< Half are edge values: zeros, halves, limits, infinities and NaN.
};

struct Case {
  StageOp stage;
  std::vector<Draw> draws; ///< One for each argument.
  Draw variableDraw;
  /// A float may differ by this share of its size plus its tensor's typical size, at most one.
  double tolerance = 1e-5;
};

class Suite {
public:
  Suite();

  /// Adds the functions of a file under cases/; docs/backends.md describes their form.
  void load(const std::filesystem::path &file);

  /// Adds a case whose results are the values that `build` returns or leaves unused.
  Case &add(llvm::StringRef name, mlir::TypeRange arguments,
            llvm::function_ref<llvm::SmallVector<mlir::Value>(Builder &, mlir::ValueRange)> build);
  VariableOp addVariable(VariableKind kind, mlir::Type type);

  /// Compiles all cases for `target`, and expects each to match the interpreter, to stay within
  /// its tensors, and to repeat bit for bit.
  void check(const DeviceTarget &target);

  mlir::MLIRContext context;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  GraphOp graph;
  std::vector<Case> cases;
};

/// Every target that this machine runs, best first.
std::vector<DeviceTarget> runnableTargets();

/// A fresh folder that goes away with this object.
struct TemporaryFolder {
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder &) = delete;
  TemporaryFolder &operator=(const TemporaryFolder &) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

} // namespace neb::conformance
