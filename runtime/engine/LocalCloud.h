// What a cloud's process holds from its start to its end.
#pragma once

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/data/Dataset.h"
#include "runtime/engine/Cluster.h"
#include "runtime/engine/Program.h"
#include "runtime/format/Fetched.h"
#include "runtime/format/Settings.h"
#include "runtime/log/Trace.h"

#include <memory>
#include <optional>
#include <set>

namespace neb {

/// The bundle, folder, device, trace and cluster must outlive it.
struct LocalCloud {
  /// `cluster` is set if the bundle has several ranks, and `device` is then that of rank 0.
  LocalCloud(const proto::Bundle &bundle, std::filesystem::path bundleFolder,
             const RunSettings &settings, RunFolder &run, Device &device, Trace *trace = nullptr,
             Cluster *cluster = nullptr);

  /// Opens the data sets that this cloud owns, as it must before an engine starts.
  Status openData(const std::filesystem::path &folder);

  CloudId id() const { return bundle.cloud(); }
  size_t cloudCount() const { return bundle.clouds_size(); }
  const std::string &nameOf(CloudId cloud) const { return bundle.clouds(int(cloud)).name(); }
  bool owns(size_t data) const { return dataSet(bundle, data).owner() == id(); }
  bool mayBeAway(CloudId cloud) const { return bundle.clouds(int(cloud)).away_after_seconds() > 0; }
  bool sitesMayLeave() const { return bundle.sites_may_leave(); }
  /// Whether the other sites may train on. Of two groups that cannot reach each other, at most one
  /// may.
  /// Those that are `blank` have no vote.
  bool mayGoOnWithout(const std::set<CloudId> &sites, std::set<CloudId> blank = {}) const;
  /// The graphs that follow the step's micro-batches.
  std::vector<uint32_t> updatesAt(int64_t step) const;
  /// And those that follow a survey's.
  std::vector<uint32_t> talliesOf(proto::Survey survey) const;
  /// `train.steps`, or the step at which `train.patience` has run out.
  int64_t lastStep() const;
  bool hasFinished() const { return run.milestones().finishedStep == lastStep(); }
  bool evaluatesAt(int64_t step) const;
  bool savesAt(int64_t step) const;
  bool mirrorsAt(int64_t step) const;
  /// The cloud that keeps copies of `cloud`'s checkpoints.
  std::optional<CloudId> mirrorOf(CloudId cloud) const;
  std::vector<RankMemory> measureRanks() const;

  const proto::Bundle &bundle;
  std::filesystem::path bundleFolder;
  /// Has the weights that the bundle only names.
  std::filesystem::path fetchedFolder = bundleFolder / kFetchedFolder;
  RunSettings settings;
  /// If it has finished, it waits for the others all the same, as one may have lost its results.
  bool reopens = false;
  /// Another run's choices of codecs, which this one is to repeat.
  std::optional<CodecLog> replayed;
  /// A full disk may cost the last predictions. They are made again only once, as there may be
  /// room for the checkpoint and never for them.
  bool hasRepeatedEvaluation = false;
  Standing standing;      ///< As of the step that the cloud has reached.
  std::set<CloudId> away; ///< Those that the present attempt goes on without.
  RunFolder &run;
  Trace *trace;
  Cluster *cluster;
  Layout layout;
  std::vector<Device *> devices; ///< By rank.
  std::vector<CloudId> peers;
  Program program;
  Variables variables;
  std::vector<size_t> peakPoolBytes; ///< By rank, over all attempts.
  /// By index, those that this cloud owns.
  std::map<size_t, Dataset> trainData;
  std::map<size_t, Dataset> evalData;
};

} // namespace neb
