// Measures what the codecs lose, so that a run can record it.
#pragma once

#include "ir/Builder.h"
#include "passes/Placement.h"

#include <map>

namespace neb {

/// Each sender adds up its squared error and its squared values over a step. The update graph gives
/// the root of their ratio as the output `codec_error.<direction>.<sender>.<receiver>`.
class ErrorMeter {
public:
  ErrorMeter(mlir::ModuleOp module, mlir::SymbolTable &symbols)
      : module(module), symbols(symbols) {}

  /// `sender` stands in the stage that `transfer` leaves.
  void record(Builder &sender, TransferOp transfer, mlir::Value squaredError,
              mlir::Value squaredSignal);

  /// Adds the outputs, if the module has an update graph.
  void report();

private:
  struct Sums {
    VariableOp error, signal;
  };
  /// By the name of the stage, since only one stage may add to a variable.
  using Gauge = std::map<std::string, Sums>;

  VariableOp declare(const llvm::Twine &name, TransferOp transfer);
  static mlir::Value readRelativeError(Builder &b, const Gauge &gauge);

  mlir::ModuleOp module;
  mlir::SymbolTable &symbols;
  /// By the sending device, and then by the name of the output.
  std::map<llvm::StringRef, std::map<std::string, Gauge>> gauges;
};

} // namespace neb
