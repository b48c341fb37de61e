// An ONNX file's Protobuf message, with the weights' bytes left on disk.
#pragma once

#include "support/Error.h"

#include <llvm/Support/JSON.h>
#include <onnx/onnx_pb.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>

namespace neb::onnx_import {

/// Where a tensor's raw bytes lie.
struct FileRange {
  std::filesystem::path file;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

class ModelFile {
public:
  static Result<ModelFile> read(const std::filesystem::path &path);

  const std::filesystem::path &path() const { return filePath; }
  const onnx::ModelProto &model() const { return *message; }
  const onnx::GraphProto &graph() const { return message->graph(); }

  /// The bytes of `tensor`, which belongs to this model, unless the message itself holds them.
  /// External data is checked to lie in the model's folder, but is not opened.
  Result<std::optional<FileRange>> locate(const onnx::TensorProto &tensor) const;

private:
  bool parse(std::span<const uint8_t> bytes);
  Result<std::filesystem::path> resolveExternal(const std::string &location) const;

  std::filesystem::path filePath;
  std::unique_ptr<onnx::ModelProto> message = std::make_unique<onnx::ModelProto>();
  std::map<const onnx::TensorProto *, FileRange> leftInFile;
};

/// The JSON that the model has under `key`, if any.
template <typename T>
Result<std::optional<T>> readMetadata(const ModelFile &file, const char *key) {
  for (const onnx::StringStringEntryProto &entry : file.model().metadata_props()) {
    if (entry.key() != key)
      continue;
    llvm::Expected<T> value = llvm::json::parse<T>(entry.value());
    if (!value)
      return badInput("the metadata {} is malformed: {}", key, toString(value.takeError()));
    return std::move(*value);
  }
  return std::nullopt;
}

} // namespace neb::onnx_import
