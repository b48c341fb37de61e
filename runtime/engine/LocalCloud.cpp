#include "runtime/engine/LocalCloud.h"

#include <algorithm>

namespace neb {
namespace {

bool isDue(int64_t step, int64_t interval, int64_t lastStep) {
  return step > 0 && (step == lastStep || (interval > 0 && step % interval == 0));
}

} // namespace

LocalCloud::LocalCloud(const proto::Bundle &bundle, std::filesystem::path bundleFolder,
                       const RunSettings &settings, RunFolder &run, Device &device, Trace *trace)
    : bundle(bundle), bundleFolder(std::move(bundleFolder)), settings(settings), run(run),
      device(device), trace(trace), peers(peersOf(bundle)), program(bundle),
      variables(bundle, device) {}

Status LocalCloud::openData(const std::filesystem::path &folder) {
  NEB_ASSIGN(trainData, Dataset::open(folder, bundle, proto::Graph::TRAIN));
  if (bundle.data().has_eval()) {
    NEB_ASSIGN(evalData, Dataset::open(folder, bundle, proto::Graph::EVAL));
  }
  return {};
}

bool LocalCloud::evaluatesAt(int64_t step) const {
  return bundle.data().has_eval() && isDue(step, settings.evalEvery, settings.steps);
}

bool LocalCloud::savesAt(int64_t step) const {
  return isDue(step, settings.checkpointEvery, settings.steps) || mirrorsAt(step);
}

bool LocalCloud::mirrorsAt(int64_t step) const {
  return std::ranges::any_of(bundle.clouds(), &proto::Cloud::has_mirror) &&
         isDue(step, settings.mirrorEvery, settings.steps);
}

std::optional<CloudId> LocalCloud::mirrorOf(CloudId cloud) const {
  if (cloud >= cloudCount() || !bundle.clouds(int(cloud)).has_mirror())
    return std::nullopt;
  return bundle.clouds(int(cloud)).mirror();
}

} // namespace neb
