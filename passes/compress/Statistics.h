// What both ends of a link remember of each channel of a tensor that crosses it.
//
// Each end adds up what the receiver restores, so they agree without a word. Only the update folds
// a step's sums into the state. So no token's code depends on any other token of its step.
#pragma once

#include "ir/Builder.h"

#include <map>

namespace neb {

/// Tells a tensor that crosses from the others of its graph, alike in every bucket.
struct CrossingId {
  bool isForward = true;
  int64_t from = 0, to = 0; ///< Segments.
  int64_t width = 0;
  int ordinal = 0; ///< Among those that are alike in all of the above.

  auto operator<=>(const CrossingId &) const = default;
};

/// Vectors over the channels, as one end reads them.
struct ChannelShape {
  mlir::Value mean;      ///< Zeros for a gradient.
  mlir::Value deviation; ///< Only their proportions count.
  /// Values divided by this suffer least from an error that is equal in all channels.
  mlir::Value unit;
};

class ChannelStatistics {
public:
  ChannelStatistics(mlir::ModuleOp module, mlir::SymbolTable &symbols)
      : module(module), symbols(symbols) {}

  void declare(const CrossingId &id, TransferOp transfer);
  bool has(const CrossingId &id) const { return kept.contains(id); }

  /// `b` stands in a stage of `device`, which is either end.
  ChannelShape read(Builder &b, const CrossingId &id, llvm::StringRef device) const;
  /// Tokens of zeros do not count.
  void add(Builder &b, const CrossingId &id, llvm::StringRef device, mlir::Value tokens) const;

  /// Makes the update graph fold each step's sums into the state.
  void addUpdates() const;

private:
  struct End {
    VariableOp state, sums;
  };
  /// The gradient of an activation, or the activation of a gradient, if that is plain.
  std::optional<CrossingId> partnerOf(const CrossingId &id) const;

  mlir::ModuleOp module;
  mlir::SymbolTable &symbols;
  std::map<CrossingId, std::map<llvm::StringRef, End>> kept; ///< By device.
};

/// For each token, the inverse of its mean square, or zero if it has none. An error counts by its
/// token's size, and a few huge tokens must not speak for the rest.
mlir::Value buildTokenWeights(Builder &b, mlir::Value tokens);

} // namespace neb
