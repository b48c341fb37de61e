#include "support/Safetensors.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cassert>
#include <cstring>

namespace neb {
namespace {

using Json = nlohmann::json;

/// In the order of `DType`.
constexpr std::array<std::string_view, 10> kDTypeNames = {"BOOL", "U8",  "I8",   "I16", "I32",
                                                          "I64",  "F16", "BF16", "F32", "F64"};
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kMaxHeaderBytes = 100'000'000; // The format's own limit.
constexpr const char *kMetadataKey = "__metadata__";

std::optional<std::vector<int64_t>> readSizes(const Json &entry, const char *key) {
  auto list = entry.find(key);
  if (list == entry.end() || !list->is_array())
    return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json &size : *list) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0)
      return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

Result<TensorView> readEntry(const Json &entry, std::span<const std::byte> data,
                             WideUnsigned wide) {
  auto shape = readSizes(entry, "shape");
  auto offsets = readSizes(entry, "data_offsets");
  auto type = entry.find("dtype");
  if (!shape || !offsets || offsets->size() != 2 || type == entry.end() || !type->is_string())
    return badInput("lacks a valid dtype, shape or data_offsets");
  auto name = type->get<std::string>();
  bool isUnsigned = wide == WideUnsigned::Allowed && name.starts_with('U') && name != "U8";
  std::optional<DType> dtype = parseDType(isUnsigned ? "I" + name.substr(1) : name);
  if (!dtype)
    return badInput("has type {}; store it as one of {}", name, fmt::join(kDTypeNames, ", "));

  TensorSpec spec{*dtype, std::move(*shape)};
  size_t begin = offsets->front(), end = offsets->back();
  if (begin > end || checkedBytes(spec) != end - begin)
    return badInput("is {}, which does not fill bytes {} to {}", describe(spec), begin, end);
  if (end > data.size())
    return badInput("ends {} bytes past the end of the file; was the file cut short?",
                    end - data.size());
  return TensorView{std::move(spec), data.subspan(begin, end - begin), isUnsigned};
}

} // namespace

std::string_view dtypeName(DType dtype) { return kDTypeNames[static_cast<size_t>(dtype)]; }

std::optional<DType> parseDType(std::string_view name) {
  const auto *found = std::ranges::find(kDTypeNames, name);
  if (found == kDTypeNames.end())
    return std::nullopt;
  return static_cast<DType>(found - kDTypeNames.begin());
}

std::string describe(const TensorSpec &spec) {
  return fmt::format("{}[{}]", dtypeName(spec.dtype), fmt::join(spec.shape, ", "));
}

std::optional<size_t> checkedBytes(const TensorSpec &spec) {
  // Empty dimensions are left out of the product, so that no part of a shape overflows either.
  auto bytes = static_cast<int64_t>(byteWidth(spec.dtype));
  for (int64_t size : spec.shape)
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes))
      return std::nullopt;
  return spec.bytes();
}

Result<SafetensorsFile> SafetensorsFile::open(const std::filesystem::path &path,
                                              WideUnsigned wide) {
  SafetensorsFile result;
  result.filePath = path;
  NEB_ASSIGN(result.file, MappedFile::open(path));
  if (Status status = result.readHeader(wide); !status)
    return badInput("{}: {}", path.string(), status.error().message);
  return result;
}

Status SafetensorsFile::readHeader(WideUnsigned wide) {
  std::span bytes = file.bytes();
  if (bytes.size() < kLengthBytes)
    return badInput("is not a safetensors file: it has only {} bytes", bytes.size());
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > std::min(kMaxHeaderBytes, bytes.size() - kLengthBytes))
    return badInput("is not a safetensors file, or was cut short: its header claims {} bytes",
                    length);
  Json header = Json::parse(asText(bytes.subspan(kLengthBytes, length)), nullptr, false);
  if (!header.is_object())
    return badInput("is not a safetensors file: its header is not a JSON object");

  for (const auto &[name, entry] : header.items()) {
    if (name == kMetadataKey) {
      for (const auto &[key, value] : entry.items())
        if (value.is_string())
          notes[key] = value.get<std::string>();
      continue;
    }
    Result<TensorView> view = readEntry(entry, bytes.subspan(kLengthBytes + length), wide);
    if (!view)
      return badInput("tensor \"{}\" {}", name, view.error().message);
    views.emplace(name, std::move(*view));
  }
  return {};
}

const TensorView *SafetensorsFile::find(std::string_view name) const {
  auto found = views.find(name);
  return found == views.end() ? nullptr : &found->second;
}

Result<SafetensorsWriter> SafetensorsWriter::create(const std::filesystem::path &path,
                                                    std::span<const NamedSpec> tensors,
                                                    const TensorMetadata &metadata,
                                                    FileAccess access) {
  Json header = Json::object();
  if (!metadata.empty())
    header[kMetadataKey] = metadata;
  std::vector<size_t> bounds = {0};
  for (const auto &[name, spec] : tensors) {
    if (header.contains(name))
      return badInput("{}: two tensors are named \"{}\"", path.string(), name);
    size_t begin = bounds.back();
    bounds.push_back(begin + spec.bytes());
    header[name] = {{"dtype", dtypeName(spec.dtype)},
                    {"shape", spec.shape},
                    {"data_offsets", {begin, bounds.back()}}};
  }

  // Trailing spaces start the data on a cache line.
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.append(-(kLengthBytes + text.size()) % 64, ' ');
  uint64_t length = text.size();
  for (size_t &bound : bounds)
    bound += kLengthBytes + length;

  NEB_ASSIGN(AtomicFile file, AtomicFile::create(path, access));
  NEB_TRY(file.append(std::as_bytes(std::span(&length, 1))));
  NEB_TRY(file.append(asBytes(text)));
  return SafetensorsWriter(std::move(file), std::move(bounds));
}

Status SafetensorsWriter::append(std::span<const std::byte> bytes) {
  appended += bytes.size();
  return file.append(bytes);
}

Status SafetensorsWriter::writeAt(size_t tensor, size_t byteOffset,
                                  std::span<const std::byte> bytes) {
  assert(bounds[tensor] + byteOffset + bytes.size() <= bounds[tensor + 1]);
  return file.writeAt(bounds[tensor] + byteOffset, bytes);
}

Status SafetensorsWriter::commit() {
  size_t declared = bounds.back() - bounds.front();
  if (appended != 0 && appended != declared)
    return systemFailure("a safetensors file declares {} bytes and was given {}", declared,
                         appended);
  NEB_TRY(file.resize(bounds.back()));
  return file.commit();
}

} // namespace neb
