#include "runtime/engine/Saver.h"

#include "runtime/log/Log.h"

#include <algorithm>

namespace neb {
namespace {

/// Removes the `useless` checkpoints, and all but the newest `keep` of those up to `commonStep`.
Status removeOld(RunFolder &run, const std::vector<int64_t> &useless, int64_t commonStep,
                 int64_t keep) {
  std::vector<Progress> held = run.checkpoints().list();
  int64_t kept = 0;
  for (auto entry = held.rbegin(); entry != held.rend(); ++entry)
    if (std::ranges::count(useless, entry->step) > 0 ||
        (entry->step <= commonStep && keep > 0 && ++kept > keep))
      NEB_TRY(run.checkpoints().remove(entry->step));
  Milestones milestones = run.milestones();
  milestones.commonStep = std::max(milestones.commonStep, commonStep);
  return run.setMilestones(milestones);
}

} // namespace

void Saver::save(Progress progress) {
  reading = true;
  // Both halves are queued at once, so that nothing else uses the store between them.
  auto drafted = std::make_shared<Status>();
  jobs.submit(
      disk,
      [this, progress, drafted] {
        return *drafted = cloud.run.syncRecords().and_then(
                   [&] { return cloud.run.checkpoints().draft(progress, cloud.variables); });
      },
      [this](const Status &) { reading = false; });
  jobs.submit(
      disk, [this, drafted] { return *drafted ? cloud.run.checkpoints().commit() : *drafted; },
      [this, step = progress.step](Status status) { conclude(step, std::move(status)); });
}

void Saver::conclude(int64_t step, Status status) {
  if (status)
    savedStep = step;
  else
    logWarning("the checkpoint of step {} was not saved: {}", step, status.error().message);
  proto::Notice notice;
  notice.mutable_saved()->set_step(step);
  notice.mutable_saved()->set_failed(!status);
  notices.post(std::move(notice));
  lastStatus = std::move(status);
}

void Saver::note(CloudId origin, const proto::Saved &report) {
  std::map<CloudId, bool> &holders = reports[report.step()];
  holders[origin] = !report.failed();
  if (holders.size() == cloud.cloudCount())
    prune(report.step(), std::ranges::all_of(holders, [](auto holder) { return holder.second; }));
}

void Saver::prune(int64_t step, bool isCommon) {
  // All clouds have moved on to `step`, so an earlier one that some failed to save is lost for
  // good.
  std::vector<int64_t> useless;
  while (reports.begin()->first < step)
    useless.push_back(reports.extract(reports.begin()).key());
  if (isCommon)
    reports.erase(step);
  jobs.submit(
      disk,
      [this, useless, commonStep = isCommon ? step : 0] {
        return removeOld(cloud.run, useless, commonStep, cloud.settings.keepCheckpoints);
      },
      [](const Status &status) {
        if (!status)
          logWarning("{}", status.error().message);
      });
}

} // namespace neb
