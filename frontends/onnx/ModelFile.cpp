#include "frontends/onnx/ModelFile.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/LEB128.h>
#include <llvm/Support/MemoryBuffer.h>

namespace neb::onnx_import {
namespace fs = std::filesystem;
namespace {

using Bytes = std::span<const uint8_t>;

/// A serialised message, taken apart into the payloads of one field and everything else.
struct SplitMessage {
  std::vector<Bytes> payloads;
  std::string rest;
};

std::optional<uint64_t> takeVarint(Bytes &bytes) {
  unsigned length = 0;
  const char *error = nullptr;
  // LLVM would go on shifting past the ten bytes that a varint can have.
  const uint8_t *end = bytes.data() + std::min<size_t>(bytes.size(), 10);
  uint64_t value = llvm::decodeULEB128(bytes.data(), &length, end, &error);
  if (error)
    return std::nullopt;
  bytes = bytes.subspan(length);
  return value;
}

/// Protobuf's parser copies every field, so the path to the weights is walked by hand.
std::optional<SplitMessage> splitField(Bytes bytes, uint64_t field) {
  enum WireType { Varint = 0, Fixed64 = 1, Delimited = 2, Fixed32 = 5 };
  SplitMessage split;
  while (!bytes.empty()) {
    const uint8_t *start = bytes.data();
    std::optional<uint64_t> tag = takeVarint(bytes);
    if (!tag)
      return std::nullopt;
    uint64_t wireType = *tag % 8;
    std::optional<uint64_t> length;
    if (wireType == Varint && takeVarint(bytes))
      length = 0;
    else if (wireType == Fixed64 || wireType == Fixed32)
      length = wireType == Fixed64 ? 8 : 4;
    else if (wireType == Delimited)
      length = takeVarint(bytes);
    if (!length || *length > bytes.size())
      return std::nullopt;
    if (wireType == Delimited && *tag / 8 == field)
      split.payloads.push_back(bytes.first(*length));
    else
      split.rest.append(start, bytes.data() + *length);
    bytes = bytes.subspan(*length);
  }
  return split;
}

bool isInside(const fs::path &file, const fs::path &folder) {
  fs::path relative = file.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

} // namespace

Result<ModelFile> ModelFile::read(const fs::path &path) {
  auto buffer = llvm::MemoryBuffer::getFile(path.string(), /*IsText=*/false,
                                            /*RequiresNullTerminator=*/false);
  if (!buffer)
    return badInput("{}: cannot read the model: {}", path.string(), buffer.getError().message());
  llvm::StringRef contents = (*buffer)->getBuffer();
  if (contents.starts_with("version https://git-lfs"))
    return badInput("{}: this is a Git LFS pointer, not a model; run `git lfs pull`",
                    path.string());

  ModelFile file;
  file.filePath = path;
  if (!file.parse({contents.bytes_begin(), contents.size()}) || !file.model().has_graph())
    return badInput(
        "{}: this is not an ONNX model, or it is cut short; export or download it again",
        path.string());
  return file;
}

bool ModelFile::parse(Bytes bytes) {
  auto model = splitField(bytes, onnx::ModelProto::kGraphFieldNumber);
  if (!model || model->payloads.size() != 1 || !message->ParseFromString(model->rest))
    return false;
  auto graph = splitField(model->payloads.front(), onnx::GraphProto::kInitializerFieldNumber);
  if (!graph || !message->mutable_graph()->ParseFromString(graph->rest))
    return false;
  for (Bytes initializer : graph->payloads) {
    auto split = splitField(initializer, onnx::TensorProto::kRawDataFieldNumber);
    onnx::TensorProto *tensor = message->mutable_graph()->add_initializer();
    if (!split || !tensor->ParseFromString(split->rest))
      return false;
    if (split->payloads.empty() || split->payloads.back().empty())
      continue;
    Bytes raw = split->payloads.back();
    leftInFile[tensor] = {filePath, static_cast<uint64_t>(raw.data() - bytes.data()), raw.size()};
  }
  return true;
}

Result<fs::path> ModelFile::resolveExternal(const std::string &location) const {
  fs::path relative = location;
  if (relative.empty() || relative.is_absolute() || llvm::is_contained(relative, "..") ||
      location.find('\0') != std::string::npos)
    return badInput("its external data \"{}\" is not inside the model's folder; save the model "
                    "with its data beside it",
                    location);

  std::error_code error;
  fs::path folder = fs::absolute(filePath, error).parent_path();
  fs::path target = fs::canonical(folder / relative, error);
  if (error)
    return badInput("cannot read its external data {}: {}; keep that file beside the model",
                    (folder / relative).string(), error.message());
  // The hub's cache links the model and its data into one folder of blobs.
  if (!isInside(target, fs::canonical(folder, error)) &&
      !isInside(target, fs::canonical(filePath, error).parent_path()))
    return badInput("its external data \"{}\" links to {}, outside the model's folder; copy that "
                    "file beside the model",
                    location, target.string());
  return target;
}

Result<std::optional<FileRange>> ModelFile::locate(const onnx::TensorProto &tensor) const {
  if (tensor.data_location() != onnx::TensorProto::EXTERNAL) {
    auto found = leftInFile.find(&tensor);
    return found == leftInFile.end() ? std::nullopt : std::optional(found->second);
  }

  std::map<std::string, std::string> entries;
  for (const onnx::StringStringEntryProto &entry : tensor.external_data())
    entries[entry.key()] = entry.value();
  FileRange range;
  NEB_ASSIGN(range.file, resolveExternal(entries["location"]));
  for (auto [key, value] : {std::pair("offset", &range.offset), {"length", &range.bytes}})
    if (entries.contains(key) && llvm::StringRef(entries[key]).getAsInteger(10, *value))
      return badInput("its external data's {} \"{}\" is not a number of bytes", key, entries[key]);

  std::error_code error;
  uint64_t size = fs::file_size(range.file, error);
  if (error)
    return badInput("cannot read its external data {}: {}", range.file.string(), error.message());
  if (range.offset > size || range.bytes > size - range.offset)
    return badInput("its external data {} is cut short at {} bytes; export or download it again",
                    range.file.string(), size);
  if (!entries.contains("length"))
    range.bytes = size - range.offset;
  return range;
}

} // namespace neb::onnx_import
