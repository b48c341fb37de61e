#include "bundle/Keyring.h"

#include "runtime/format/BundleFile.h"
#include "runtime/format/Keys.h"
#include "support/Files.h"

#include <algorithm>

namespace neb::bundle {
namespace {

namespace fs = std::filesystem;

constexpr const char *kWaitingFolder = ".keys";

fs::path waitingKey(const fs::path &folder, const job::Cloud &cloud) {
  return folder / kWaitingFolder / (cloud.name + ".pem");
}

Result<std::string> issueKey(const fs::path &folder, const job::Cloud &cloud) {
  std::error_code error;
  if (fs::path delivered = folder / cloud.name / kBundleKeyFile; fs::exists(delivered, error))
    return ensureKey(delivered);
  NEB_TRY(createFolder(folder / kWaitingFolder));
  NEB_TRY(writeFile(folder / kWaitingFolder / kGitIgnoreFile, "*\n"));
  return ensureKey(waitingKey(folder, cloud));
}

} // namespace

Result<std::vector<std::string>> issueKeys(const job::Job &job, const fs::path &folder) {
  std::vector<std::string> keys;
  for (const job::Cloud &cloud : job.clouds) {
    keys.push_back(cloud.publicKey);
    if (cloud.publicKey.empty() && job.clouds.size() > 1) {
      NEB_ASSIGN(keys.back(), issueKey(folder, cloud));
    }
  }
  return keys;
}

Status deliverKeys(const job::Job &job, const fs::path &folder) {
  std::error_code error;
  for (const job::Cloud &cloud : job.clouds) {
    fs::path bundle = folder / cloud.name;
    if (fs::exists(waitingKey(folder, cloud), error) && fs::exists(bundle / kBundleFile, error) &&
        !fs::exists(bundle / kBundleKeyFile, error))
      NEB_TRY(renameDurably(waitingKey(folder, cloud), bundle / kBundleKeyFile));
  }
  auto isKey = [](const fs::path &file) { return file.extension() == ".pem"; };
  if (std::ranges::none_of(fs::directory_iterator(folder / kWaitingFolder, error), isKey))
    dropWaitingKeys(folder);
  return {};
}

void dropWaitingKeys(const fs::path &folder) { std::ignore = removeAll(folder / kWaitingFolder); }

} // namespace neb::bundle
