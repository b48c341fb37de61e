// The folder that `neb-compile` writes: plan.json, and a bundle for each cloud.
#pragma once

#include "bundle/Compilation.h"
#include "runtime/format/Bundle.pb.h"
#include "support/FileLock.h"

namespace neb::bundle {

/// In a bundle, the state that `--from` carried over.
constexpr const char *kStartFolder = "start";

/// Says, without reading the model or the data, whether compiling again would change anything.
struct Fingerprint {
  /// The job but for its run-time values, and the identity of its model and data files.
  std::string job;
  /// The same, with whom the data trusts and where it is mirrored, which the compiler verifies,
  /// and the identity of the compiler and of this machine's processor.
  std::string build;
};

/// `delivery` says how the weights get to the clouds, which changes bundles but no plan.
Fingerprint takeFingerprint(const job::Job &job, std::span<const std::filesystem::path> files,
                            const std::string &delivery);

/// What the bundles get beside the compiled job.
struct Additions {
  /// Writes a cloud's code into its new folder. It may add to the plan.
  std::function<Status(const proto::Bundle &, const std::filesystem::path &)> addCode;
  /// See `proto::Bundle::model`.
  std::map<std::string, std::string> model;
  /// What only one cloud's bundle adds to `model`.
  std::map<job::CloudId, std::map<std::string, std::string>> ownModel;
  /// If set, gives a whole bundle the checkpoint to start from. A failure leaves no bundle changed.
  std::function<Status(const std::filesystem::path &)> addStart;
};

/// Holds the folder against other compilers for as long as it lives. All is written in a staging
/// folder and moved into place, so a bundle.pb always stands beside the files that it describes.
class OutputFolder {
public:
  static Result<OutputFolder> open(const std::filesystem::path &path, Fingerprint fingerprint);
  OutputFolder(OutputFolder &&) = default;
  ~OutputFolder();

  /// If the bundles of `clouds` are whole and were compiled from the same inputs, gives them the
  /// job's run-time values, removes any checkpoint that they were to start from, and returns true.
  Result<bool> refresh(const job::Job &job, std::span<const job::CloudId> clouds) const;

  /// The length of the run, once `refresh` or `write` has succeeded.
  int64_t steps() const;

  /// A place to prepare data in before `write`.
  std::filesystem::path scratch() const;

  /// Writes the plan and the bundles of `clouds`, unless the folder holds another job's.
  Status write(Compilation &compilation, std::span<const job::CloudId> clouds,
               const Additions &additions) const;

private:
  OutputFolder(std::filesystem::path path, Fingerprint fingerprint, FileLock lock, bool isNew)
      : path(std::move(path)), fingerprint(std::move(fingerprint)), lock(std::move(lock)),
        isNew(isNew) {}

  Status checkOwnership(const job::Job &job, const std::string &planHash) const;

  std::filesystem::path path;
  Fingerprint fingerprint;
  FileLock lock;
  /// Whether `open` created the folder, which then does not outlast a failure.
  bool isNew;
};

} // namespace neb::bundle
