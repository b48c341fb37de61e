#include "bundle/OutputFolder.h"

#include "bundle/Bundle.h"
#include "bundle/Keyring.h"
#include "bundle/Plan.h"
#include "runtime/format/BundleFile.h"
#include "runtime/format/Fetched.h"
#include "runtime/format/Keys.h"
#include "runtime/format/Layout.h"
#include "support/Sha256.h"

#include <google/protobuf/util/message_differencer.h>
#include <llvm/TargetParser/Host.h>
#include <nlohmann/json.hpp>
#include <sys/stat.h>

#include <set>

namespace neb::bundle {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr const char *kPlanFile = "plan.json";
/// In prepared data: what may quote the rows, and so stays with them.
constexpr const char *kPrivateNotesFile = "private.json";
constexpr const char *kStampFile = "stamp";
/// No cloud's name has a dot.
constexpr const char *kStagingFolder = ".compiling";
constexpr const char *kLockFile = ".compiling.lock";
constexpr const char *kScratchFolder = ".data";

bool isPresent(const fs::path &path) {
  std::error_code error;
  return fs::exists(path, error);
}

/// Changes whenever the file is written or replaced.
std::string identityOf(const fs::path &file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0)
    return "absent\n";
  return fmt::format("{} {} {}.{}\n", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec);
}

std::string describeTrust(const job::Job &job) {
  Json trust = Json::array({job.isRehearsal});
  for (const job::Data &data : job.dataSets)
    trust.push_back(data.trusted);
  for (const job::Cloud &cloud : job.clouds)
    trust.push_back(cloud.mirror ? Json(*cloud.mirror) : Json());
  return trust.dump();
}

/// The plan that any release of `neb-compile` wrote in the folder, or null.
Json readPlan(const fs::path &folder) {
  Json plan = Json::parse(readFile(folder / kPlanFile).value_or(""), nullptr, false);
  return plan.contains("plan_hash") && plan.contains("job_hash") ? plan : Json();
}

std::string describeDifference(const Json &before, const Json &now) {
  Json old = before.flatten();
  Json current = now.flatten();
  for (const auto &[pointer, value] : current.items()) {
    if (old.value(pointer, Json()) == value)
      continue;
    std::string key = pointer.substr(1);
    std::ranges::replace(key, '/', '.');
    return fmt::format("its {} is {}, not {}", key, old.value(pointer, Json()).dump(),
                       value.dump());
  }
  return old == current ? "its model or data differ" : "its job file has more keys";
}

/// Links the prepared files into `target`, or copies them where the file system cannot.
Status placeData(const job::Manifest &manifest, const fs::path &source, const fs::path &target) {
  std::set<std::string> files{std::string(job::kManifestFile)};
  for (const job::Split *split : manifest.splits())
    files.insert(split->file);
  if (!std::ranges::all_of(files,
                           [&](const std::string &file) { return isPresent(source / file); }))
    return {};
  // Data that the compiler prepared has no such file.
  if (isPresent(source / kPrivateNotesFile))
    files.insert(kPrivateNotesFile);
  NEB_TRY(createFolder(target));
  std::error_code error;
  fs::permissions(target, fs::perms::owner_all, error); // Not every file system has permissions.
  for (const std::string &file : files)
    NEB_TRY(linkOrCopy(source / file, target / file));
  return {};
}

bool hasItsData(const proto::Bundle &bundle, const fs::path &folder) {
  return std::ranges::all_of(dataSetsOwnedBy(bundle, bundle.cloud()), [&](size_t index) {
    const proto::Data &data = dataSet(bundle, index);
    fs::path files = dataSetFolder(bundle, index, folder / kBundleDataFolder);
    return isPresent(files / data.train().file()) &&
           (!data.has_eval() || isPresent(files / data.eval().file()));
  });
}

/// Notes whether the bundle has data, so that a bundle that has lost it is not taken as whole.
std::string stampOf(const Fingerprint &fingerprint, const fs::path &folder) {
  return fmt::format("{}{}\n", fingerprint.build,
                     isPresent(folder / kBundleDataFolder) ? " with data" : "");
}

/// Replaces a bundle's own entries and leaves whatever else the user keeps in its folder.
Status install(const fs::path &staged, const fs::path &target) {
  if (!isPresent(target))
    return renameDurably(staged, target);
  NEB_TRY(removeAll(target / kStampFile));
  NEB_TRY(removeAll(target / kBundleFile));
  NEB_TRY(removeAll(target / kStartFolder));
  if (!isPresent(target / kGitIgnoreFile))
    NEB_TRY(renameDurably(staged / kGitIgnoreFile, target / kGitIgnoreFile));
  for (const char *entry : {kBundleWeightsFile, kBundleProgramFolder, kBundleDataFolder,
                            kStagesFile, kStartFolder, kBundleFile, kStampFile}) {
    if (!isPresent(staged / entry))
      continue;
    NEB_TRY(removeAll(target / entry));
    NEB_TRY(renameDurably(staged / entry, target / entry));
  }
  return {};
}

} // namespace

Fingerprint takeFingerprint(const job::Job &job, std::span<const fs::path> files,
                            const std::string &delivery) {
  std::string inputs = job.compiledJson;
  for (const fs::path &file : files)
    inputs += identityOf(file);
  return {sha256(inputs), sha256(inputs + delivery + describeTrust(job) +
                                 identityOf("/proc/self/exe") + llvm::sys::getHostCPUName().str())};
}

Result<OutputFolder> OutputFolder::open(const fs::path &path, Fingerprint fingerprint) {
  bool isNew = !isPresent(path);
  fs::path staging = path / kStagingFolder;
  std::error_code error;
  fs::create_directories(path, error);
  if (error)
    return badInput("{}: cannot write to this folder: {}", path.string(), error.message());
  NEB_ASSIGN(std::optional<FileLock> lock, FileLock::tryLock(path / kLockFile));
  if (!lock)
    return badInput("{}: another compiler is writing to this folder; wait for it, or choose "
                    "another --out",
                    path.string());
  // A compiler that was killed leaves its files behind.
  NEB_TRY(removeAll(staging));
  NEB_TRY(createFolder(staging));
  return OutputFolder(path, std::move(fingerprint), std::move(*lock), isNew);
}

OutputFolder::~OutputFolder() {
  if (!lock)
    return;
  std::error_code ignored;
  fs::remove_all(path / kStagingFolder, ignored);
  // A failure may have come after the keys were issued.
  if (isNew && !isPresent(path / kPlanFile))
    dropWaitingKeys(path);
  lock.release();
  if (isNew)
    fs::remove(path, ignored);
}

int64_t OutputFolder::steps() const { return readPlan(path).at("steps"); }

fs::path OutputFolder::scratch() const { return path / kStagingFolder / kScratchFolder; }

Result<bool> OutputFolder::refresh(const job::Job &job,
                                   std::span<const job::CloudId> clouds) const {
  Json plan = readPlan(path);
  std::vector<std::pair<fs::path, proto::Bundle>> bundles;
  for (job::CloudId cloud : clouds) {
    fs::path folder = path / job.clouds[cloud].name;
    if (plan.is_null() || readFile(folder / kStampFile) != stampOf(fingerprint, folder))
      return false;
    Result<proto::Bundle> bundle = readBundle(folder);
    if (!bundle || plan["plan_hash"] != bundle->plan_hash() ||
        (isPresent(folder / kBundleDataFolder) && !hasItsData(*bundle, folder)))
      return false;
    bundles.emplace_back(folder, std::move(*bundle));
  }

  NEB_ASSIGN(std::vector<std::string> keys, issueKeys(job, path));
  for (auto &[folder, bundle] : bundles) {
    proto::Bundle before = bundle;
    setRunTimeValues(job, keys, bundle);
    if (!google::protobuf::util::MessageDifferencer::Equals(bundle, before))
      NEB_TRY(writeBundle(folder, bundle));
    NEB_TRY(removeAll(folder / kStartFolder));
  }
  NEB_TRY(deliverKeys(job, path));
  // Nothing else in a plan can change without its stamp.
  if (int64_t steps = job.train.settingsFor(plan.at("train_rows")).steps;
      std::exchange(plan["steps"], steps) != steps)
    NEB_TRY(writeFile(path / kPlanFile, plan.dump(2) + "\n"));
  return true;
}

Status OutputFolder::checkOwnership(const job::Job &job, const std::string &planHash) const {
  constexpr std::string_view kRemedy = "choose another --out, or remove it first";
  if (Json plan = readPlan(path); !plan.is_null()) {
    // With the same inputs, only another release of the compiler can have made another plan.
    if (plan["plan_hash"] == planHash || plan["job_hash"] == fingerprint.job)
      return {};
    return badInput("{}: holds another job ({}); {}", path.string(),
                    describeDifference(plan["job"], Json::parse(job.compiledJson)), kRemedy);
  }
  if (isPresent(path / kPlanFile))
    return badInput("{}: is not a plan of Nebula's; {}", (path / kPlanFile).string(), kRemedy);
  for (const job::Cloud &cloud : job.clouds) {
    fs::path folder = path / cloud.name;
    std::error_code error;
    if (!isPresent(folder) || (fs::is_directory(folder, error) && fs::is_empty(folder, error)))
      continue;
    if (Result<proto::Bundle> bundle = readBundle(folder);
        !bundle || bundle->plan_hash() != planHash)
      return badInput("{}: exists and is not a bundle of this job; {}", folder.string(), kRemedy);
  }
  return {};
}

Status OutputFolder::write(Compilation &compilation, std::span<const job::CloudId> clouds,
                           const Additions &additions) const {
  const job::Job &job = compilation.job;
  Plan &plan = compilation.plan;
  NEB_ASSIGN(plan.planHash, hashPlan(compilation));
  NEB_TRY(checkOwnership(job, plan.planHash));
  plan.jobHash = fingerprint.job;
  plan.job = job.compiledJson;
  NEB_ASSIGN(std::vector<std::string> keys, issueKeys(job, path));
  for (job::CloudId cloud : clouds) {
    fs::path staged = path / kStagingFolder / job.clouds[cloud].name;
    proto::Bundle own = describeCloud(compilation, cloud);
    setRunTimeValues(job, keys, own);
    own.mutable_model()->insert(additions.model.begin(), additions.model.end());
    if (auto added = additions.ownModel.find(cloud); added != additions.ownModel.end())
      own.mutable_model()->insert(added->second.begin(), added->second.end());
    NEB_TRY(additions.addCode(own, staged));
    NEB_TRY(writeCloud(compilation, own, staged));
    NEB_TRY(writeFile(staged / kGitIgnoreFile,
                      fmt::format("/{}\n/{}/\n/{}/\n/{}/\n", kBundleKeyFile, kBundleDataFolder,
                                  kStartFolder, kFetchedFolder)));
    for (size_t index : dataSetsOwnedBy(own, cloud))
      NEB_TRY(placeData(compilation.data[index].manifest, compilation.data[index].folder,
                        dataSetFolder(own, index, staged / kBundleDataFolder)));
    if (additions.addStart)
      NEB_TRY(additions.addStart(staged));
    NEB_TRY(writeFile(staged / kStampFile, stampOf(fingerprint, staged)));
  }
  // The plan goes first: it claims the folder, so the same job may finish an interrupted install.
  NEB_TRY(writeFile(path / kPlanFile, printJson(plan)));
  for (job::CloudId cloud : clouds)
    NEB_TRY(install(path / kStagingFolder / job.clouds[cloud].name, path / job.clouds[cloud].name));
  return deliverKeys(job, path);
}

} // namespace neb::bundle
