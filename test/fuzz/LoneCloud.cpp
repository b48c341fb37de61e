#include "test/fuzz/LoneCloud.h"

namespace neb::fuzz {

Result<std::unique_ptr<LoneCloud>> LoneCloud::open(const sim::ToyJob &job, CloudId id,
                                                   const proto::Bundle &bundle, uint64_t process) {
  NEB_ASSIGN(std::unique_ptr<RunFolder> folder, RunFolder::open(job.runFolder(id), bundle));
  auto lone = std::make_unique<LoneCloud>(job, id, bundle, process, std::move(folder));
  NEB_TRY(lone->cloud.openData(job.dataFolder(id)));
  return lone;
}

LoneCloud::LoneCloud(const sim::ToyJob &job, CloudId id, const proto::Bundle &bundle,
                     uint64_t process, std::unique_ptr<RunFolder> folder)
    : run(std::move(folder)), device(bundle),
      cloud(bundle, job.bundleFolder(id), job.settings, *run, device),
      engine(cloud, host, process) {}

void LoneCloud::settle() {
  // Some turns start no work and only prepare the next.
  for (int idleTurns = 0; idleTurns < 2; ++idleTurns) {
    for (engine.advance(); !jobs.empty(); engine.advance()) {
      auto [work, done] = std::move(jobs.front());
      jobs.pop_front();
      done(work());
      idleTurns = 0;
    }
  }
}

} // namespace neb::fuzz
