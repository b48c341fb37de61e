#include "frontends/onnx/Sources.h"

#include "frontends/onnx/StoredTensor.h"

#include <llvm/Support/JSON.h>

namespace neb::onnx_import {
namespace {

namespace json = llvm::json;

constexpr const char *kSourcesKey = "nebula.sources";

/// What the metadata says of one initializer.
struct Entry {
  std::variant<ShardExtent, Draw> place;
};

bool fromJSON(const json::Value &value, Entry &entry, json::Path path) {
  json::ObjectMapper object(value, path);
  if (object && value.getAsObject()->get("file")) {
    ShardExtent &extent = entry.place.emplace<ShardExtent>();
    return object.map("file", extent.shard.name) && object.map("file_bytes", extent.shard.bytes) &&
           object.map("file_sha256", extent.shard.sha256) && object.map("offset", extent.offset);
  }
  Draw &draw = entry.place.emplace<Draw>();
  std::vector<uint64_t> generator;
  if (!object || !object.map("is_normal", draw.isNormal) ||
      !object.map("parameters", draw.parameters) || !object.map("generator", generator) ||
      !object.map("zero_row", draw.zeroRow))
    return false;
  generator.resize(draw.generator.size());
  llvm::copy(generator, draw.generator.begin());
  return true;
}

} // namespace

Result<llvm::StringMap<WeightSource>> readSources(const ModelFile &file,
                                                  const CheckpointPlace &checkpoint) {
  using Entries = std::map<std::string, Entry>;
  NEB_ASSIGN(std::optional<Entries> entries, readMetadata<Entries>(file, kSourcesKey));
  llvm::StringMap<WeightSource> sources;
  for (const onnx::TensorProto &proto : file.graph().initializer()) {
    if (!entries || !entries->contains(proto.name()))
      continue;
    NEB_ASSIGN(DType dtype, importDType(proto.data_type()));
    WeightSource source{{dtype, {proto.dims().begin(), proto.dims().end()}},
                        entries->at(proto.name()).place};
    if (auto *extent = std::get_if<ShardExtent>(&source.place)) {
      extent->shard.folder = checkpoint.folder;
      extent->shard.repository = checkpoint.repository;
      extent->shard.commit = checkpoint.commit;
    }
    if (!source.isValid())
      return badInput("the metadata {} names no possible source for \"{}\"", kSourcesKey,
                      proto.name());
    sources.try_emplace(proto.name(), std::move(source));
  }
  return sources;
}

} // namespace neb::onnx_import
