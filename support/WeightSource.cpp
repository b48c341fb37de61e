#include "support/WeightSource.h"

#include "support/Elements.h"
#include "support/Packed.h"
#include "support/Safetensors.h"
#include "support/Sha256.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>

namespace neb {
namespace {

namespace fs = std::filesystem;

/// It becomes part of a path and of a URL.
bool isPlainPath(std::string_view text) {
  fs::path path = text;
  return !path.is_absolute() && std::ranges::count(path, "..") == 0 &&
         text.find('\0') == std::string_view::npos;
}

bool isDigest(std::string_view text) {
  return text.size() == 64 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

} // namespace

bool Shard::isAtHand() const {
  std::error_code ignored;
  return !folder.empty() && fs::exists(file(), ignored);
}

bool WeightSource::isValid() const {
  std::optional<size_t> bytes = checkedBytes(spec);
  if (!bytes || !isFloat(spec.dtype))
    return false;
  if (!extent())
    return spec.dtype == DType::F32 && spec.shape.size() >= 2 && spec.shape[0] > 0 &&
           std::get<Draw>(place).isValid();
  const auto &[shard, offset, sha256] = *extent();
  return !shard.name.empty() && isPlainPath(shard.name) && isPlainPath(shard.repository) &&
         isPlainPath(shard.commit) && isDigest(shard.sha256) &&
         (sha256.empty() || isDigest(sha256)) && offset <= shard.bytes &&
         *bytes <= shard.bytes - offset;
}

std::string WeightSource::identity() const {
  if (extent())
    return fmt::format("{} at {} of {}\n", describe(spec), extent()->offset,
                       extent()->shard.sha256);
  const Draw &draw = std::get<Draw>(place);
  return fmt::format("{} {} {:a} from {} without row {}\n", describe(spec),
                     draw.isNormal ? "normal" : "uniform", fmt::join(draw.parameters, " "),
                     fmt::join(draw.generator, " "), draw.zeroRow.value_or(-1));
}

Status SourceReader::check(const Shard &shard) {
  if (checked.contains(shard.file()))
    return {};
  if (!shard.isAtHand())
    return badInput("{}: this file of the model's weights is missing; download or copy it there",
                    shard.file().string());
  NEB_ASSIGN(std::string digest, sha256OfFile(shard.file()));
  if (digest != shard.sha256)
    return badInput("{}: is damaged, or is of another model: its SHA-256 is {}, not {}; delete it, "
                    "and download or copy it again",
                    shard.file().string(), digest, shard.sha256);
  checked.insert(shard.file());
  return {};
}

Status SourceReader::stream(const WeightSource &source, const ByteSink &sink) {
  const ShardExtent *extent = source.extent();
  if (!extent)
    return streamDraw(std::get<Draw>(source.place), source.spec.shape[0],
                      source.spec.elements() / source.spec.shape[0], sink);
  NEB_TRY(check(extent->shard));
  return streamTensor(extent->shard.file(), extent->offset, source.spec, sink);
}

Status streamTensor(const fs::path &file, uint64_t offset, const TensorSpec &spec,
                    const ByteSink &sink) {
  std::ifstream stream(file, std::ios::binary);
  stream.seekg(std::streamoff(offset));
  std::vector<char> piece;
  for (int64_t done = 0; done < spec.elements(); done += kPieceElements) {
    piece.resize(std::min(spec.elements() - done, kPieceElements) * byteWidth(spec.dtype));
    if (!stream.read(piece.data(), std::ssize(piece)))
      return badInput("cannot read its values from {}", file.string());
    NEB_TRY(sink(std::as_bytes(std::span(piece))));
  }
  return {};
}

ByteSink convertInto(DType from, DType to, ByteSink sink) {
  if (from == to)
    return sink;
  return [from, to, sink = std::move(sink),
          converted = std::vector<std::byte>()](std::span<const std::byte> piece) mutable {
    converted.resize(piece.size() / byteWidth(from) * byteWidth(to));
    convertElements(from, piece, to, converted);
    return sink(converted);
  };
}

ByteSink packInto(DType from, int bits, std::string name, ByteSink sink) {
  return [from, bits, name = std::move(name), sink = std::move(sink), values = std::vector<float>(),
          packed = std::vector<std::byte>()](std::span<const std::byte> piece) mutable -> Status {
    values.resize(piece.size() / byteWidth(from));
    convertElements(from, piece, DType::F32, std::as_writable_bytes(std::span(values)));
    packed.resize(packedBytes(std::ssize(values), bits));
    if (!packBlocks(values, bits, packed))
      return badInput("the model's weight {} is not finite, so model.quantize cannot store it",
                      name);
    return sink(packed);
  };
}

} // namespace neb
