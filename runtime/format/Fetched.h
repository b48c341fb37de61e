// The weights that a bundle names in place of holding them, and the folder that they are fetched
// to. That has a file for each tensor: its bytes, and then their SHA-256 as text. The file's name
// follows from its contents, so any number of bundles can share the folder.
#pragma once

#include "runtime/format/Bundle.pb.h"
#include "support/Safetensors.h"
#include "support/WeightSource.h"

namespace neb {

/// In a bundle, unless `neb-run` is told another.
constexpr const char *kFetchedFolder = "fetched";

proto::Source toProto(const WeightSource &source, int packedBits);
WeightSource fromProto(const proto::Source &source);

/// What its file holds: the source's own values, or those packed.
TensorSpec fetchedSpec(const proto::Source &source);
size_t fetchedFileBytes(const proto::Source &source);
std::string fetchedName(const proto::Source &source);

struct FetchedTensor {
  MappedFile file;
  TensorView view;
};

/// Checks the file's size, but not its digest.
Result<FetchedTensor> openFetched(const std::filesystem::path &folder, const proto::Source &source);

/// Whether the file is there, and undamaged.
bool isFetched(const std::filesystem::path &folder, const proto::Source &source);

/// `read` gives its sink the values in the source's own type.
Status writeFetched(const std::filesystem::path &folder, const proto::Variable &variable,
                    const std::function<Status(const ByteSink &)> &read);

} // namespace neb
