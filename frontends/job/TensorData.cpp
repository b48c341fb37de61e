#include "frontends/job/TensorData.h"

#include "support/Elements.h"
#include "support/Random.h"
#include "support/Safetensors.h"
#include "support/Sha256.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace neb::job {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

/// Mapped pages are dropped after this many bytes, so that memory does not grow with the files.
constexpr size_t kPieceBytes = size_t{8} << 20;

int64_t rowsOf(const SafetensorsFile &file) { return file.tensors().begin()->second.spec.shape[0]; }

/// Unsigned integers are prepared as a signed type that holds them.
TensorSpec preparedSpec(const TensorView &tensor) {
  if (!tensor.isUnsigned)
    return tensor.spec;
  return {tensor.spec.dtype == DType::I16 ? DType::I32 : DType::I64, tensor.spec.shape};
}

/// Some of `tensor`'s bytes in its prepared type. The format is little-endian.
std::span<const std::byte> preparedBytes(const TensorView &tensor, std::span<const std::byte> bytes,
                                         std::vector<std::byte> &buffer) {
  size_t from = byteWidth(tensor.spec.dtype), to = byteWidth(preparedSpec(tensor).dtype);
  if (from == to)
    return bytes;
  buffer.assign(bytes.size() / from * to, std::byte{0});
  for (size_t index = 0; index < bytes.size() / from; ++index)
    std::memcpy(&buffer[index * to], &bytes[index * from], from);
  return buffer;
}

Status checkRows(const SafetensorsFile &file) {
  if (file.tensors().empty())
    return badInput("{}: holds no tensors", file.path().string());
  const auto &[firstName, first] = *file.tensors().begin();
  for (const auto &[name, tensor] : file.tensors()) {
    if (tensor.spec.shape.empty() || tensor.bytes.empty())
      return badInput("{}: tensor \"{}\" is {}, but each tensor needs a first axis with one entry "
                      "for each row, and some values",
                      file.path().string(), name, describe(tensor.spec));
    if (tensor.spec.shape[0] != first.spec.shape[0])
      return badInput("{}: tensor \"{}\" has {} rows, but \"{}\" has {}; each needs one entry for "
                      "each row",
                      file.path().string(), name, tensor.spec.shape[0], firstName,
                      first.spec.shape[0]);
    if (name.starts_with(kLengthsPrefix) &&
        (isFloat(tensor.spec.dtype) || tensor.spec.shape.size() != 1))
      return badInput("{}: tensor \"{}\" is {}, but lengths are one integer for each row",
                      file.path().string(), name, describe(tensor.spec));
  }
  return {};
}

/// Checks that `file` has every tensor of `other`, with rows of the same type.
Status checkJoinable(const SafetensorsFile &file, const SafetensorsFile &other) {
  for (const auto &[name, expected] : other.tensors()) {
    const TensorView *tensor = file.find(name);
    TensorSpec spec = preparedSpec(expected);
    spec.shape[0] = rowsOf(file);
    if (!tensor || preparedSpec(*tensor) != spec)
      return badInput("{}: tensor \"{}\" is {}, but in {} it is {}; the files of a split may "
                      "differ only in their number of rows",
                      file.path().string(), name,
                      tensor ? describe(preparedSpec(*tensor)) : "missing", other.path().string(),
                      describe(preparedSpec(expected)));
  }
  return {};
}

/// Some of the rows of one or more files, in order.
struct RowSet {
  std::vector<SafetensorsFile> files;
  /// Whether each row of the files belongs to the set.
  std::vector<bool> taken;

  int64_t rows() const { return std::ranges::count(taken, true); }

  /// Gives `visit` the bytes of a tensor's rows, some neighbouring rows at a time.
  template <typename Visitor>
  Status forEachRun(const std::string &name, const Visitor &visit) const {
    auto isTaken = taken.begin();
    std::vector<std::byte> buffer;
    for (const SafetensorsFile &file : files) {
      const TensorView &tensor = *file.find(name);
      std::span<const std::byte> bytes = tensor.bytes;
      size_t rows = rowsOf(file);
      size_t rowBytes = bytes.size() / rows;
      size_t pieceRows = kPieceBytes / rowBytes + 1;
      for (size_t first = 0, end = 0; first < rows; first = end) {
        size_t pieceEnd = std::min(rows, (first / pieceRows + 1) * pieceRows);
        while (end < pieceEnd && isTaken[end] == isTaken[first])
          ++end;
        std::span<const std::byte> run = bytes.subspan(first * rowBytes, (end - first) * rowBytes);
        if (isTaken[first])
          NEB_TRY(visit(preparedBytes(tensor, run, buffer)));
        if (end == pieceEnd)
          file.evict();
      }
      isTaken += rows;
    }
    return {};
  }
};

Result<RowSet> openFiles(std::span<const fs::path> paths, const std::string &place) {
  RowSet set;
  for (const fs::path &path : paths) {
    auto atPlace = [&](const Error &error) { return blame(place, error).value(); };
    NEB_ASSIGN(SafetensorsFile file,
               SafetensorsFile::open(path, WideUnsigned::Allowed).map_error(atPlace));
    NEB_TRY(checkRows(file));
    if (!set.files.empty()) {
      NEB_TRY(checkJoinable(file, set.files[0]));
      NEB_TRY(checkJoinable(set.files[0], file));
    }
    set.taken.resize(set.taken.size() + rowsOf(file), true);
    set.files.push_back(std::move(file));
  }
  return set;
}

bool haveSameContent(const fs::path &first, const fs::path &second) {
  std::error_code error;
  if (fs::equivalent(first, second, error))
    return true;
  if (fs::file_size(first, error) != fs::file_size(second, error))
    return false;
  Result<std::string> digest = sha256OfFile(first);
  return digest && *digest == sha256OfFile(second).value_or("");
}

/// Leaves out the evaluation files and copies of them, which a pattern easily takes in. A job that
/// names no others means to score on what it trains on.
std::vector<fs::path> trainingFiles(const Data &data) {
  std::vector<fs::path> files = data.train;
  if (files.size() > 1)
    for (const fs::path &evaluated : data.eval)
      std::erase_if(files, [&](const fs::path &file) { return haveSameContent(file, evaluated); });
  return files.empty() ? data.train : files;
}

/// Moves a random share of `train` to the result. The draw ignores the job's seed, so that runs
/// with different seeds are scored on the same rows.
Result<RowSet> holdOut(RowSet &train, double fraction) {
  int64_t rows = train.rows();
  if (rows < 2)
    return badInput("{}: has one row, too few for data.eval_fraction to hold any out",
                    train.files[0].path().string());
  int64_t wanted = std::clamp<int64_t>(std::llround(fraction * rows), 1, rows - 1);
  for (int64_t row = 0; row < rows; ++row) {
    bool held = deriveKey(0, row) % (rows - row) < wanted;
    train.taken[row] = !held;
    wanted -= held;
  }
  RowSet eval = train;
  eval.taken.flip();
  return eval;
}

template <typename T, typename Visitor>
void forEachValue(std::span<const std::byte> bytes, const Visitor &visit) {
  for (size_t offset = 0; offset < bytes.size(); offset += sizeof(T)) {
    T value;
    std::memcpy(&value, &bytes[offset], sizeof(T));
    visit(value);
  }
}

template <typename Visitor>
void forEachInteger(DType dtype, std::span<const std::byte> bytes, const Visitor &visit) {
  switch (dtype) {
  case DType::I64:
    return forEachValue<int64_t>(bytes, visit);
  case DType::I32:
    return forEachValue<int32_t>(bytes, visit);
  case DType::I16:
    return forEachValue<int16_t>(bytes, visit);
  case DType::I8:
    return forEachValue<int8_t>(bytes, visit);
  default:
    return forEachValue<uint8_t>(bytes, visit);
  }
}

Status summarizeIntegers(const RowSet &set, const std::string &name, Split &split) {
  TensorSummary &tensor = split.tensors[name];
  Histogram *lengths = name.starts_with(kLengthsPrefix)
                           ? &split.lengths[name.substr(kLengthsPrefix.size())]
                           : nullptr;
  bool isLabels = name == kLabelsInput;
  NEB_TRY(set.forEachRun(name, [&](std::span<const std::byte> bytes) -> Status {
    forEachInteger(tensor.spec.dtype, bytes, [&](int64_t value) {
      if (isLabels && value == kIgnoredLabel)
        return;
      tensor.min = std::min(tensor.min.value_or(value), value);
      tensor.max = std::max(tensor.max.value_or(value), value);
      if (lengths)
        ++(*lengths)[value];
    });
    return {};
  }));
  auto isUnsigned = [&](const SafetensorsFile &file) { return file.find(name)->isUnsigned; };
  if (std::ranges::all_of(set.files, isUnsigned) && tensor.min.value_or(0) < 0)
    return badInput("{}: tensor \"{}\" holds a number of 2^63 or more; store it as a signed type",
                    split.origin, name);
  if (lengths && *tensor.min < 0)
    return badInput("{}: tensor \"{}\" holds the negative length {}", split.origin, name,
                    *tensor.min);
  return {};
}

/// Infinities pass, since a mask may hold them.
Status checkNumbers(const RowSet &set, const std::string &name, const Split &split) {
  const TensorSpec &spec = split.tensors.at(name).spec;
  std::vector<float> values;
  int64_t before = 0;
  return set.forEachRun(name, [&](std::span<const std::byte> bytes) -> Status {
    values.resize(bytes.size() / byteWidth(spec.dtype));
    convertElements(spec.dtype, bytes, DType::F32, std::as_writable_bytes(std::span(values)));
    auto found = std::ranges::find_if(values, [](float value) { return std::isnan(value); });
    before += found - values.begin();
    if (found == values.end())
      return {};
    return badInput("{}: tensor \"{}\" holds NaN in row {} of the split, counted from 0",
                    split.origin, name, before / rowSpec(spec).elements());
  });
}

Status writeRows(const RowSet &set, const Split &split, const fs::path &path) {
  std::vector<NamedSpec> specs;
  specs.reserve(split.tensors.size());
  for (const auto &[name, tensor] : split.tensors)
    specs.push_back({name, tensor.spec});
  NEB_ASSIGN(SafetensorsWriter writer,
             SafetensorsWriter::create(path, specs, {}, FileAccess::OwnerOnly));
  for (const NamedSpec &spec : specs)
    NEB_TRY(set.forEachRun(spec.name,
                           [&](std::span<const std::byte> bytes) { return writer.append(bytes); }));
  return writer.commit();
}

/// Writes the rows too, unless `folder` is empty.
Result<Split> makeSplit(const RowSet &set, std::string_view name, const fs::path &folder) {
  Split split{.origin = set.files[0].path().string(),
              .file = fmt::format("{}.safetensors", name),
              .rows = set.rows()};
  if (set.files.size() > 1)
    split.origin += fmt::format(" (with {} more)", set.files.size() - 1);
  for (const auto &[key, view] : set.files[0].tensors()) {
    TensorSpec &spec = split.tensors[key].spec = preparedSpec(view);
    spec.shape[0] = split.rows;
    NEB_TRY(isFloat(spec.dtype) ? checkNumbers(set, key, split)
                                : summarizeIntegers(set, key, split));
  }
  if (!folder.empty()) {
    NEB_TRY(createFolder(folder));
    NEB_TRY(writeRows(set, split, folder / split.file));
    NEB_ASSIGN(split.sha256, sha256OfFile(folder / split.file));
  }
  return split;
}

/// Only what an earlier preparation wrote may be replaced, and never the job's own files.
Status checkReplaceable(const Data &data, const fs::path &folder) {
  std::error_code error;
  bool isPrepared = readManifest(folder).has_value();
  for (std::string_view name : {kManifestFile, "train.safetensors"sv, "eval.safetensors"sv}) {
    auto isThis = [&](const fs::path &file) { return fs::equivalent(file, folder / name, error); };
    if (fs::exists(folder / name, error) &&
        (!isPrepared || std::ranges::any_of(data.train, isThis) ||
         std::ranges::any_of(data.eval, isThis)))
      return badInput("{}: preparing the data would overwrite this file; choose another --out",
                      (folder / name).string());
  }
  return {};
}

Result<Manifest> makeManifest(const Job &job, const fs::path &folder) {
  const Data &data = job.data();
  NEB_ASSIGN(RowSet train, openFiles(trainingFiles(data), job.where("data.train")));
  NEB_ASSIGN(RowSet eval, data.evalFraction ? holdOut(train, *data.evalFraction)
                                            : openFiles(data.eval, job.where("data.eval")));
  Manifest manifest;
  NEB_ASSIGN(manifest.train, makeSplit(train, "train", folder));
  if (!eval.files.empty()) {
    NEB_ASSIGN(manifest.eval, makeSplit(eval, "eval", folder));
  }
  return manifest;
}

} // namespace

Result<Manifest> describeTensors(const Job &job) { return makeManifest(job, {}); }

Result<Manifest> prepareTensors(const Job &job, const fs::path &folder) {
  NEB_TRY(checkReplaceable(job.data(), folder));
  NEB_ASSIGN(Manifest manifest, makeManifest(job, folder));
  NEB_TRY(writeFile(folder / kManifestFile, printManifest(manifest), FileAccess::OwnerOnly));
  return manifest;
}

} // namespace neb::job
