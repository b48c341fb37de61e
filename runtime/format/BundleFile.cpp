#include "runtime/format/BundleFile.h"

#include "runtime/format/Limits.h"
#include "runtime/format/Versions.h"
#include "support/Files.h"
#include "support/Sha256.h"
#include "support/TensorNames.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>

namespace neb {
namespace {

namespace fs = std::filesystem;

/// Maps are written in key order, so that equal bundles are equal files.
std::string serialize(const proto::Bundle &bundle) {
  std::string bytes;
  google::protobuf::io::StringOutputStream stream(&bytes);
  google::protobuf::io::CodedOutputStream coded(&stream);
  coded.SetSerializationDeterministic(true);
  bundle.SerializeToCodedStream(&coded);
  coded.Trim();
  return bytes;
}

std::string ownChecksum(proto::Bundle bundle) {
  bundle.mutable_checksums()->erase(kBundleFile);
  return sha256(serialize(bundle));
}

Status addChecksums(const fs::path &folder, proto::Bundle &bundle) {
  auto &checksums = *bundle.mutable_checksums();
  checksums.clear();
  NEB_ASSIGN(checksums[kBundleWeightsFile], sha256OfFile(folder / kBundleWeightsFile));
  std::error_code noProgram;
  for (const auto &entry :
       fs::recursive_directory_iterator(folder / kBundleProgramFolder, noProgram)) {
    if (!entry.is_regular_file())
      continue;
    NEB_ASSIGN(checksums[entry.path().lexically_relative(folder)], sha256OfFile(entry.path()));
  }
  std::string own = ownChecksum(bundle);
  checksums[kBundleFile] = own;
  return {};
}

tl::unexpected<Error> damaged(const fs::path &path) {
  return badInput("{}: is damaged, or is not what the compiler wrote; copy or compile the bundle "
                  "again",
                  path.string());
}

Status verifyChecksums(const fs::path &folder, const proto::Bundle &bundle) {
  auto own = bundle.checksums().find(kBundleFile);
  if (own == bundle.checksums().end() || own->second != ownChecksum(bundle))
    return damaged(folder / kBundleFile);
  for (const auto &[name, expected] : bundle.checksums()) {
    if (name == kBundleFile)
      continue;
    fs::path relative = fs::path(name).lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..")
      return damaged(folder / kBundleFile);
    NEB_ASSIGN(std::string actual, sha256OfFile(folder / relative));
    if (actual != expected)
      return damaged(folder / relative);
  }
  return {};
}

} // namespace

std::vector<CloudId> peersOf(const proto::Bundle &bundle) {
  std::vector<CloudId> peers;
  for (const proto::Link &link : bundle.links())
    if (link.first() == bundle.cloud() || link.second() == bundle.cloud())
      peers.push_back(link.first() == bundle.cloud() ? link.second() : link.first());
  return peers;
}

const proto::Link *findLink(const proto::Bundle &bundle, CloudId a, CloudId b) {
  for (const proto::Link &link : bundle.links())
    if (std::minmax({link.first(), link.second()}) == std::minmax({a, b}))
      return &link;
  return nullptr;
}

std::string nameOf(const proto::Bundle &bundle, const proto::Link &link) {
  return nameLink(bundle.clouds(int(link.first())).name(),
                  bundle.clouds(int(link.second())).name());
}

std::optional<size_t> findAdaptiveLink(const proto::Bundle &bundle, std::string_view input) {
  for (int index = 0; index < bundle.links_size(); ++index)
    if (const proto::Link &link = bundle.links(index);
        link.adaptive_bits() != 0 && input == std::string(kCodecStepPrefix) + nameOf(bundle, link))
      return index;
  return std::nullopt;
}

std::optional<CloudId> findCloud(const proto::Bundle &bundle, std::string_view name) {
  auto found = std::ranges::find(bundle.clouds(), name, &proto::Cloud::name);
  return found == bundle.clouds().end() ? std::nullopt
                                        : std::optional(CloudId(found - bundle.clouds().begin()));
}

TensorSpec toSpec(const proto::TensorType &type) {
  return {static_cast<DType>(type.dtype()), {type.shape().begin(), type.shape().end()}};
}

proto::TensorType toProto(const TensorSpec &spec) {
  proto::TensorType type;
  type.set_dtype(static_cast<proto::DType>(spec.dtype));
  type.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
  return type;
}

Status writeBundle(const fs::path &folder, proto::Bundle bundle) {
  bundle.set_version(kBundleVersion);
  if (Status status = checkBundle(bundle); !status)
    return badInput("{}: {}", (folder / kBundleFile).string(), status.error().message);
  NEB_TRY(addChecksums(folder, bundle));
  return writeFile(folder / kBundleFile, serialize(bundle));
}

Result<proto::Bundle> readBundle(const fs::path &folder) {
  fs::path path = folder / kBundleFile;
  std::error_code ignored;
  if (!fs::exists(path, ignored))
    return badInput("{}: has no {}; name one cloud's folder of those that `nebula compile` wrote",
                    folder.string(), kBundleFile);
  NEB_ASSIGN(std::string bytes, readFile(path, kMaxBundleBytes));
  proto::Bundle bundle;
  if (!bundle.ParseFromString(bytes) || bundle.version() == 0)
    return damaged(path);
  if (bundle.version() < kOldestBundleVersion || bundle.version() > kBundleVersion)
    return badInput("{}: has bundle version {}, and this neb-run reads versions {} to {}; use one "
                    "release of Nebula to compile and to run",
                    path.string(), bundle.version(), kOldestBundleVersion, kBundleVersion);
  NEB_TRY(verifyChecksums(folder, bundle));
  if (Status status = checkBundle(bundle); !status)
    return badInput("{}: {}", path.string(), status.error().message);
  return bundle;
}

} // namespace neb
