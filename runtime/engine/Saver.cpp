#include "runtime/engine/Saver.h"

#include "runtime/log/Log.h"

#include <algorithm>

namespace neb {
namespace {

Status removeOld(RunFolder &run, const std::vector<int64_t> &steps, int64_t commonStep) {
  for (Progress held : run.checkpoints().list())
    if (std::ranges::count(steps, held.step) > 0)
      NEB_TRY(run.checkpoints().remove(held.step));
  Milestones milestones = run.milestones();
  milestones.commonStep = std::max(milestones.commonStep, commonStep);
  return run.setMilestones(milestones);
}

} // namespace

Saver::Saver(LocalCloud &cloud, Executor &disk, Noticeboard &notices, Mirroring &mirroring,
             int64_t restoredStep)
    : cloud(cloud), disk(disk), notices(notices), mirroring(mirroring), savedStep(restoredStep) {
  for (Progress held : cloud.run.checkpoints().list())
    if (held.step < restoredStep)
      common.push_back(held.step);
  if (restoredStep > 0)
    common.push_back(restoredStep);
}

void Saver::save(Progress progress) {
  reading = true;
  // Both halves are queued at once, so that nothing else uses the store between them.
  auto drafted = std::make_shared<Status>();
  jobs.submit(
      disk,
      [this, progress, drafted] {
        return *drafted = cloud.run.syncRecords().and_then([&] {
          return cloud.run.checkpoints().draft(
              progress, std::bind_front(&Variables::write, &cloud.variables));
        });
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
  if (holders.size() == notices.audience())
    prune(report.step(), std::ranges::all_of(holders, [](auto holder) { return holder.second; }));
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
  int64_t keep = cloud.settings.keepCheckpoints;
  for (auto index = std::ssize(common) - keep - 1; keep > 0 && index >= 0; --index) {
    if (mirroring.pins(common[index]))
      continue;
    steps.push_back(common[index]);
    common.erase(common.begin() + index);
  }
  jobs.submit(
      disk,
      [this, steps, newest = newestCommonStep()] { return removeOld(cloud.run, steps, newest); },
      [](const Status &status) {
        if (!status)
          logWarning("{}", status.error().message);
      });
}

} // namespace neb
