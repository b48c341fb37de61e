// Brings the results of stages to other devices, through further clouds where there is no link.
#pragma once

#include "passes/Stages.h"
#include "passes/Topology.h"

namespace neb {

class Router {
public:
  /// `b` stands at the end of a graph.
  Router(mlir::ModuleOp module, Builder &b) : topology(module), b(b) {}

  /// Asks for stages' results on `device`, always or only while some cloud is away.
  void request(mlir::ValueRange values, llvm::StringRef device, llvm::StringRef standsInFor = {});
  /// Builds the transfers for all requests so far. Each value crosses each link at most once.
  void deliver();
  /// What was requested, once it is delivered.
  Values get(mlir::ValueRange values, llvm::StringRef device) const;

private:
  using Copy = std::pair<mlir::Value, int>; ///< A stage's result, on some device.

  /// Only a stage's results can be sent, so passing values on takes a stage.
  void relay(mlir::Operation *origin, int device, mlir::ValueRange values);

  struct Request {
    mlir::Value value;
    llvm::SmallVector<int> path;
    llvm::StringRef standsInFor;
  };

  Topology topology;
  Builder &b;
  std::vector<Request> paths;
  llvm::DenseMap<Copy, mlir::Value> arrived, sendable;
};

} // namespace neb
