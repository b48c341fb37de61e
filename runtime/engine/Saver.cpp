#include "runtime/engine/Saver.h"

#include "runtime/engine/Divergence.h"
#include "runtime/log/Log.h"

#include <algorithm>
#include <cassert>

namespace neb {
namespace {

Status removeOld(RunFolder &run, const std::vector<int64_t> &steps, int64_t commonStep,
                 int64_t healthyStep) {
  Milestones milestones = run.milestones();
  milestones.hasDiverged &= commonStep <= milestones.commonStep;
  milestones.commonStep = std::max(milestones.commonStep, commonStep);
  milestones.healthyStep = healthyStep;
  // The new way back is noted before the old one goes. But a full disk needs the room.
  Status noted = run.setMilestones(milestones);
  for (Progress held : run.checkpoints().list())
    if (std::ranges::count(steps, held.step) > 0)
      NEB_TRY(run.checkpoints().remove(held.step));
  return noted ? noted : run.setMilestones(milestones);
}

} // namespace

Saver::Saver(LocalCloud &cloud, Executor &disk, Broadcaster &notices, Mirroring &mirroring,
             int64_t restoredStep, int64_t healthyStep)
    : cloud(cloud), disk(disk), notices(notices), mirroring(mirroring), savedStep(restoredStep),
      unreportedStep(restoredStep), healthyStep(healthyStep) {
  for (Progress held : cloud.run.checkpoints().list())
    if (held.step < restoredStep)
      common.push_back(held.step);
  if (restoredStep > 0)
    common.push_back(restoredStep);
}

void Saver::save(Progress progress) {
  assert(!reading && progress.step > savedStep && "saves read one at a time, and in order");
  reading = true;
  unreportedStep = progress.step;
  auto culprit = std::make_shared<std::optional<std::string>>();
  auto inspect = [this, culprit](const proto::Variable &variable, auto piece) -> Status {
    if (!hasOverflowed(cloud, variable, piece))
      return {};
    *culprit = variable.name();
    return systemFailure("\"{}\" has overflowed", variable.name());
  };
  // Both halves are queued at once, so that nothing else uses the store between them.
  auto drafted = std::make_shared<Status>();
  jobs.submit(
      disk,
      [this, progress, drafted, inspect, standing = cloud.standing] {
        return *drafted = cloud.run.syncRecords().and_then([&] {
          return cloud.run.checkpoints().draft(
              progress,
              [&](Variables::Kind kind, const std::filesystem::path &path) {
                return cloud.variables.write(kind, path, inspect);
              },
              standing);
        });
      },
      [this, culprit, step = progress.step](const Status &) {
        reading = false;
        if (*culprit && !overflowed)
          overflowed.emplace(step, **culprit);
      });
  jobs.submit(
      disk, [this, drafted] { return *drafted ? cloud.run.checkpoints().commit() : *drafted; },
      [this, step = progress.step](Status status) { conclude(step, std::move(status)); });
}

void Saver::amend() {
  jobs.submit(
      disk,
      [this, step = savedStep, standing = cloud.standing] {
        return cloud.run.checkpoints().amend(step, standing);
      },
      [](const Status &status) {
        if (!status)
          logWarning("{}", status.error().message);
      });
}

void Saver::conclude(int64_t step, Status status) {
  assert(step > savedStep);
  if (status)
    savedStep = step;
  else if (!overflowed)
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
  if (holders.size() == notices.cloudsPresent())
    prune(report.step(), std::ranges::all_of(holders, [](auto holder) { return holder.second; }));
}

void Saver::reportHealthy() {
  if (unreportedStep == 0)
    return;
  proto::Notice notice;
  notice.set_healthy(std::exchange(unreportedStep, 0));
  notices.post(std::move(notice));
}

void Saver::noteHealthy(int64_t step) {
  if (++healthyReports[step] == notices.cloudsPresent())
    removeSpare();
}

void Saver::prune(int64_t step, bool isCommon) {
  // All clouds have moved on to `step`, so an earlier one that some failed to save is lost for
  // good.
  std::vector<int64_t> useless;
  while (reports.begin()->first < step)
    useless.push_back(reports.extract(reports.begin()).key());
  if (isCommon) {
    reports.erase(step);
    common.push_back(step);
    mirroring.offer(step);
  }
  removeSpare(std::move(useless));
}

void Saver::removeSpare(std::vector<int64_t> steps) {
  for (auto [step, count] : healthyReports)
    if (count == notices.cloudsPresent() && std::ranges::count(common, step) > 0)
      healthyStep = step;
  healthyReports.erase(healthyReports.begin(), healthyReports.upper_bound(healthyStep));

  int64_t keep = cloud.settings.keepCheckpoints;
  for (auto index = std::ssize(common) - keep - 1; keep > 0 && index >= 0; --index) {
    if (common[index] == healthyStep || mirroring.pins(common[index]))
      continue;
    assert(index + 1 < std::ssize(common) && "the newest common checkpoint stays");
    steps.push_back(common[index]);
    common.erase(common.begin() + index);
  }
  jobs.submit(
      disk,
      [this, steps, newest = newestCommonStep(), healthy = healthyStep] {
        return removeOld(cloud.run, steps, newest, healthy);
      },
      [](const Status &status) {
        if (!status)
          logWarning("{}", status.error().message);
      });
}

} // namespace neb
