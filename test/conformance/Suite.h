// Stages that every backend must compute as the reference interpreter does.
#pragma once

#include "backends/Compilers.h"
#include "ir/Builder.h"
#include "ir/semantics/Tensor.h"

namespace neb::conformance {

/// How an argument is drawn. Floats are normal and integers take any bits, unless `range` is set.
struct Draw {
  std::optional<std::pair<double, double>> range; ///< Uniform, with both ends.
  double step = 0;      ///< Unless it is zero, floats are rounded to multiples of this.
  bool special = false; ///< Half are edge values: zeros, halves, limits, infinities and NaN.
};

struct Case {
  StageOp stage;
  std::vector<Draw> draws; ///< One for each argument.
  Draw variableDraw;
  /// A float may differ by this share of its size plus its tensor's typical size, at most one.
  double tolerance = 1e-5;
  /// The same for a device that computes in fp16, which leaves out a case without one.
  std::optional<double> fp16Tolerance;
};

class Suite {
public:
  Suite();

  /// Adds the cases of one of `groupNames`.
  void addGroup(llvm::StringRef name);

  /// Adds a case whose results are the values that `build` returns or leaves unused.
  Case &add(llvm::StringRef name, mlir::TypeRange arguments,
            llvm::function_ref<llvm::SmallVector<mlir::Value>(Builder &, mlir::ValueRange)> build);
  VariableOp addVariable(VariableKind kind, mlir::Type type);

  /// Writes each case's arguments, and the interpreter's answers.
  Status writeCases(const std::filesystem::path &file);
  /// Compiles the cases that `target` can hold.
  Status writeProgram(const DeviceTarget &target, const std::filesystem::path &folder);

  /// Does both, and runs the program as `neb-run --self-test` would.
  Status check(const DeviceTarget &target);

  mlir::MLIRContext context;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  GraphOp graph;
  std::vector<Case> cases;
};

/// The files under cases/, the sweeps, and the batches of random graphs. Each is one program.
std::vector<std::string> groupNames();

/// The sources of `addGroup`. `addSweep` returns false for a name that is not among `sweepNames`.
std::vector<std::string> sweepNames();
bool addSweep(Suite &suite, llvm::StringRef name);
void addRandomGraphs(Suite &suite, int firstSeed, int count);

/// Every target of the CPU that this machine runs, best first.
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
