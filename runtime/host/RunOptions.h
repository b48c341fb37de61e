// The command line of `neb-run`, and what it makes of a bundle.
#pragma once

#include "runtime/net/TcpTransport.h"

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace neb {

struct RunOptions {
  std::filesystem::path bundle;
  std::filesystem::path out;
  std::optional<std::filesystem::path> data;
  std::optional<std::filesystem::path> key;
  /// For a bundle that names its weights; see `FetchOptions`.
  std::vector<std::filesystem::path> weights;
  std::filesystem::path fetchTo;
  bool onlyFetches = false;
  std::optional<std::string> listen;
  std::optional<int> listenDescriptor;
  std::vector<std::string> peers;              ///< NAME=HOST:PORT
  std::vector<std::string> assignments;        ///< KEY=VALUE
  std::optional<std::filesystem::path> replay; ///< Another run's codecs.jsonl.
  bool slowLinks = false;
  bool profile = false;
  bool reopens = false;
};

/// The bundle's settings after `--set`, which also changes its addresses and threads.
Result<RunSettings> applyAssignments(const std::vector<std::string> &assignments,
                                     proto::Bundle &bundle);

/// Decides where this cloud listens and whom it dials, and reads its key.
Result<NetworkOptions> chooseNetwork(const RunOptions &options, const proto::Bundle &bundle);

} // namespace neb
