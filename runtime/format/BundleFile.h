// A bundle's folder, and the checked reading and writing of its bundle.pb.
#pragma once

#include "runtime/format/Bundle.pb.h"
#include "support/Error.h"
#include "support/TensorSpec.h"

#include <filesystem>
#include <optional>
#include <vector>

namespace neb {

constexpr const char *kBundleFile = "bundle.pb";
constexpr const char *kBundleWeightsFile = "weights.safetensors";
constexpr const char *kBundleProgramFolder = "program";
constexpr const char *kBundleDataFolder = "data";

/// A position in `Bundle.clouds`.
using CloudId = uint32_t;

/// The clouds that links join to the bundle's own.
std::vector<CloudId> peersOf(const proto::Bundle &bundle);

/// The link that joins two clouds, or null.
const proto::Link *findLink(const proto::Bundle &bundle, CloudId a, CloudId b);

std::string nameOf(const proto::Bundle &bundle, const proto::Link &link);
/// The index of the link that adapts, and whose codec takes this input.
std::optional<size_t> findAdaptiveLink(const proto::Bundle &bundle, std::string_view input);
std::optional<CloudId> findCloud(const proto::Bundle &bundle, std::string_view name);

TensorSpec toSpec(const proto::TensorType &type);
proto::TensorType toProto(const TensorSpec &spec);

/// Sets the version and the checksums of the weights and the program, which must be in `folder`
/// already, checks the bundle and writes bundle.pb.
Status writeBundle(const std::filesystem::path &folder, proto::Bundle bundle);

/// Reads bundle.pb, and checks it and the files that it has checksums for.
Result<proto::Bundle> readBundle(const std::filesystem::path &folder);

/// Checks every index, size and rule of Bundle.proto, so that the engine need not.
Status checkBundle(const proto::Bundle &bundle);

} // namespace neb
