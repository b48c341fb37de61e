#include "machine/Contents.h"

#include "runtime/checkpoint/JsonFile.h"
#include "support/Safetensors.h"
#include "support/Sha256.h"

#include <algorithm>
#include <set>

namespace neb::machine {
namespace {

namespace fs = std::filesystem;

/// A copy that breaks off loses at most this much.
constexpr size_t kMostPieceBytes = size_t{16} << 20;

/// The offsets at which the file's tensors start, if it has any. They fill it to its end.
std::set<size_t> findTensors(const fs::path &path, size_t fileBytes) {
  std::set<size_t> starts;
  if (path.extension() != ".safetensors")
    return starts;
  Result<SafetensorsFile> file = SafetensorsFile::open(path, WideUnsigned::Allowed);
  if (!file)
    return starts;
  const std::byte *end = nullptr;
  for (const auto &[name, tensor] : file->tensors())
    end = std::max(end, std::to_address(tensor.bytes.end()), std::less());
  for (const auto &[name, tensor] : file->tensors())
    starts.insert(fileBytes - std::min(fileBytes, size_t(end - tensor.bytes.data())));
  return starts;
}

Result<Json> listPieces(const fs::path &path) {
  NEB_ASSIGN(MappedFile file, MappedFile::open(path));
  std::set<size_t> ends = findTensors(path, file.bytes().size());
  ends.insert(file.bytes().size());
  Json pieces = Json::array();
  size_t offset = 0;
  for (size_t end : ends)
    while (offset < end) {
      size_t bytes = std::min(end - offset, kMostPieceBytes);
      pieces.push_back({bytes, sha256(asText(file.bytes().subspan(offset, bytes)))});
      offset += bytes;
      file.evict();
    }
  return pieces;
}

} // namespace

Result<std::string> listContents(std::span<const fs::path> paths) {
  Json contents = Json::object();
  std::error_code missing;
  for (const fs::path &path : paths) {
    std::set<fs::path> entries(fs::recursive_directory_iterator(path, missing), {});
    entries.insert(path);
    for (const fs::path &entry : entries)
      if (fs::is_regular_file(entry, missing)) {
        NEB_ASSIGN(contents[entry.string()], listPieces(entry));
      }
  }
  return contents.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

} // namespace neb::machine
