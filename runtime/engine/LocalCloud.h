// What a cloud's process holds from its start to its end.
#pragma once

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/data/Dataset.h"
#include "runtime/engine/Program.h"
#include "runtime/format/Settings.h"
#include "runtime/log/Trace.h"

#include <memory>
#include <optional>

namespace neb {

/// The bundle, folder, device and trace must outlive it.
struct LocalCloud {
  LocalCloud(const proto::Bundle &bundle, std::filesystem::path bundleFolder,
             const RunSettings &settings, RunFolder &run, Device &device, Trace *trace = nullptr);

  /// The data's owner must call this before an engine starts.
  Status openData(const std::filesystem::path &folder);

  CloudId id() const { return bundle.cloud(); }
  size_t cloudCount() const { return bundle.clouds_size(); }
  bool ownsData() const { return bundle.data().owner() == id(); }
  const std::string &nameOf(CloudId cloud) const { return bundle.clouds(int(cloud)).name(); }
  bool evaluatesAt(int64_t step) const;
  bool savesAt(int64_t step) const;
  bool mirrorsAt(int64_t step) const;
  /// The cloud that keeps copies of `cloud`'s checkpoints.
  std::optional<CloudId> mirrorOf(CloudId cloud) const;

  const proto::Bundle &bundle;
  std::filesystem::path bundleFolder;
  RunSettings settings;
  RunFolder &run;
  Device &device;
  Trace *trace;
  std::vector<CloudId> peers;
  Program program;
  Variables variables;
  std::optional<Dataset> trainData;
  std::optional<Dataset> evalData;
};

} // namespace neb
