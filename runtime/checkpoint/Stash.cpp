#include "runtime/checkpoint/Stash.h"

#include "runtime/checkpoint/RunFile.h"

#include <fmt/format.h>

#include <cstdlib>

namespace neb {
namespace {

namespace fs = std::filesystem;

Status copyRecords(const fs::path &from, const fs::path &to) {
  for (const char *name : {kMetricsFile, kEvalFile}) {
    // A cloud that does not know the loss has no evaluations.
    if (Result<MappedFile> file = MappedFile::open(from / name))
      NEB_TRY(writeFile(to / name, asText(file->bytes())));
  }
  return {};
}

/// Moves the entries named `step-N<suffix>` whose N is above `step`. The stash is deleted in the
/// end, so a user's `step-N-best` must stay where it is.
Status moveAfter(int64_t step, std::string_view suffix, const fs::path &from, const fs::path &to) {
  std::vector<fs::path> names;
  std::error_code missing;
  for (const auto &entry : fs::directory_iterator(from, missing))
    names.push_back(entry.path().filename());
  for (const fs::path &name : names) {
    int64_t own =
        name.native().starts_with("step-") ? std::strtoll(name.c_str() + 5, nullptr, 10) : 0;
    if (own <= step || name.native() != fmt::format("step-{}{}", own, suffix))
      continue;
    NEB_TRY(createFolder(to));
    NEB_TRY(removeAll(to / name));
    NEB_TRY(renameDurably(from / name, to / name));
  }
  return {};
}

/// The checkpoints go last, so that a crash on the way leaves a move that can be repeated.
Status moveWork(int64_t step, const fs::path &from, const fs::path &to) {
  NEB_TRY(createFolder(to));
  NEB_TRY(copyRecords(from, to));
  NEB_TRY(moveAfter(step, ".safetensors", from / kPredictionsFolder, to / kPredictionsFolder));
  return moveAfter(step, "", from / kCheckpointsFolder, to / kCheckpointsFolder);
}

} // namespace

Stash::Stash(fs::path runFolder, const proto::Bundle &bundle)
    : runFolder(std::move(runFolder)), folder(this->runFolder / kStashFolder),
      store(folder / kCheckpointsFolder, bundle, bundle.cloud()) {}

int64_t Stash::newestStep() const {
  std::vector<Progress> held = list();
  return held.empty() ? 0 : held.back().step;
}

Status Stash::takeAfter(int64_t step) { return moveWork(step, runFolder, folder); }

Status Stash::giveBack() {
  NEB_TRY(moveWork(0, folder, runFolder));
  return clear();
}

Status Stash::clear() { return removeAll(folder); }

} // namespace neb
