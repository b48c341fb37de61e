#include "runtime/format/Fetched.h"

#include "runtime/format/BundleFile.h"
#include "support/Packed.h"
#include "support/Sha256.h"

namespace neb {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestBytes = 64;

} // namespace

proto::Source toProto(const WeightSource &source, int packedBits) {
  proto::Source result;
  *result.mutable_type() = toProto(source.spec);
  result.set_packed_bits(packedBits);
  if (const ShardExtent *extent = source.extent()) {
    proto::Source::Extent &own = *result.mutable_extent();
    own.set_file(extent->shard.name);
    own.set_file_bytes(extent->shard.bytes);
    own.set_file_sha256(extent->shard.sha256);
    own.set_repository(extent->shard.repository);
    own.set_commit(extent->shard.commit);
    own.set_offset(extent->offset);
    own.set_sha256(extent->sha256);
    return result;
  }
  const Draw &draw = std::get<Draw>(source.place);
  proto::Source::Draw &own = *result.mutable_draw();
  own.set_is_normal(draw.isNormal);
  own.mutable_parameters()->Add(draw.parameters.begin(), draw.parameters.end());
  own.mutable_generator()->Add(draw.generator.begin(), draw.generator.end());
  if (draw.zeroRow)
    own.set_zero_row(*draw.zeroRow);
  return result;
}

WeightSource fromProto(const proto::Source &source) {
  if (source.has_extent()) {
    const proto::Source::Extent &own = source.extent();
    Shard shard{own.file(), own.file_bytes(), own.file_sha256(), own.repository(), own.commit()};
    return {toSpec(source.type()), ShardExtent{shard, own.offset(), own.sha256()}};
  }
  const proto::Source::Draw &own = source.draw();
  Draw draw{own.is_normal(), {own.parameters().begin(), own.parameters().end()}};
  if (size_t(own.generator_size()) == draw.generator.size())
    std::ranges::copy(own.generator(), draw.generator.begin());
  if (own.has_zero_row())
    draw.zeroRow = own.zero_row();
  return {toSpec(source.type()), draw};
}

TensorSpec fetchedSpec(const proto::Source &source) {
  TensorSpec spec = toSpec(source.type());
  return source.packed_bits() ? packedSpec(spec, int(source.packed_bits())) : spec;
}

size_t fetchedFileBytes(const proto::Source &source) {
  return fetchedSpec(source).bytes() + kDigestBytes;
}

std::string fetchedName(const proto::Source &source) {
  return sha256(fmt::format("{}in {} bits", fromProto(source).identity(), source.packed_bits()))
      .substr(0, 32);
}

Result<FetchedTensor> openFetched(const fs::path &folder, const proto::Source &source) {
  fs::path path = folder / fetchedName(source);
  NEB_ASSIGN(MappedFile file, MappedFile::open(path));
  if (file.bytes().size() != fetchedFileBytes(source))
    return systemFailure("{}: has changed since it was fetched; start again", path.string());
  TensorSpec spec = fetchedSpec(source);
  return FetchedTensor{file, {spec, file.bytes().first(spec.bytes())}};
}

bool isFetched(const fs::path &folder, const proto::Source &source) {
  Result<FetchedTensor> tensor = openFetched(folder, source);
  Sha256 digest;
  auto absorb = [&](std::span<const std::byte> piece) -> Status {
    digest.update(piece);
    return {};
  };
  return tensor && streamTensor(folder / fetchedName(source), 0, tensor->view.spec, absorb) &&
         digest.finish() == asText(tensor->file.bytes().last(kDigestBytes));
}

Status writeFetched(const fs::path &folder, const proto::Variable &variable,
                    const std::function<Status(const ByteSink &)> &read) {
  const proto::Source &source = variable.source();
  NEB_ASSIGN(AtomicFile file, AtomicFile::create(folder / fetchedName(source)));
  Sha256 digest;
  ByteSink append = [&](std::span<const std::byte> piece) {
    digest.update(piece);
    return file.append(piece);
  };
  int bits = int(source.packed_bits());
  NEB_TRY(
      read(bits ? packInto(toSpec(source.type()).dtype, bits, variable.name(), append) : append));
  NEB_TRY(file.append(asBytes(digest.finish())));
  return file.commit();
}

} // namespace neb
