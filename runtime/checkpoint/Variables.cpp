#include "runtime/checkpoint/Variables.h"

#include "runtime/format/Fetched.h"
#include "support/Elements.h"
#include "support/Slices.h"

#include <algorithm>
#include <cassert>

namespace neb {
namespace {

/// Tensors move in pieces, so that no second copy of the model is ever resident.
constexpr size_t kPieceBytes = size_t{1} << 20;
/// Evicting walks a file's whole mapping, so it waits for this much to have been read.
constexpr size_t kMostResidentBytes = size_t{16} << 20;

} // namespace

Variables::Variables(const proto::Bundle &bundle, std::vector<Device *> devices)
    : bundle(bundle), layout(bundle), devices(std::move(devices)), totalBytes(layout.devices) {
  std::vector<bool> isSliced(bundle.variables_size()), isUsedWhole(bundle.variables_size());
  for (const proto::Graph &graph : bundle.graphs())
    for (const proto::Stage &stage : graph.stages())
      for (uint32_t variable : stage.variables())
        (stage.sliced() ? isSliced : isUsedWhole)[variable] = true;

  for (size_t index = 0; const proto::Variable &variable : bundle.variables()) {
    TensorSpec spec = toSpec(variable.type());
    Place place{variable.device(), totalBytes[variable.device()], spec.bytes()};
    if (isSliced[index]) {
      place.sliceBytes = std::max(variable.slice_elements(),
                                  sliceElements(spec.elements(), int64_t(layout.replicas))) *
                         byteWidth(spec.dtype);
      place.isSharded = !isUsedWhole[index];
      place.bytes = place.sliceBytes * (place.isSharded ? 1 : layout.replicas);
    }
    totalBytes[place.device] += alignTensor(place.bytes);
    places.push_back(place);
    ++index;
  }
  for (size_t &bytes : totalBytes)
    bytes = std::max(bytes, kTensorAlignment);
}

Status Variables::reset() {
  memory.clear();
  for (size_t rank = 0; rank < layout.ranks(); ++rank) {
    NEB_ASSIGN(memory.emplace_back(), devices[rank]->allocate(totalBytes[layout.deviceOf(rank)]));
  }
  return {};
}

Status Variables::clearDispensable() {
  std::vector<std::byte> zeros(kPieceBytes);
  for (int index = 0; index < bundle.variables_size(); ++index) {
    const proto::Variable &variable = bundle.variables(index);
    size_t bytes = variable.is_dispensable() ? toSpec(variable.type()).bytes() : 0;
    for (size_t done = 0, count = 0; done < bytes; done += count) {
      count = pieceAt(index, done, bytes);
      NEB_TRY(store(index, done, std::span(zeros).first(count)));
    }
  }
  return {};
}

DeviceRange Variables::range(size_t variable, size_t replica) const {
  assert(memory.size() == layout.ranks() && replica < layout.replicas);
  const Place &place = places[variable];
  return {memory[layout.rankOf(replica, place.device)]->address() + place.offset, place.bytes};
}

DeviceAddress Variables::slice(size_t variable, size_t replica) const {
  const Place &place = places[variable];
  return range(variable, replica).start + (place.isSharded ? 0 : replica * place.sliceBytes);
}

size_t Variables::bytesOf(Kind kind, size_t rank) const {
  size_t bytes = 0;
  for (int index = 0; const Place &place : places)
    if (bundle.variables(index++).kind() == kind && place.device == layout.deviceOf(rank))
      bytes += place.bytes;
  return bytes;
}

size_t Variables::pieceAt(size_t variable, size_t offset, size_t bytes) const {
  size_t count = std::min(kPieceBytes, bytes - offset), slice = places[variable].sliceBytes;
  return isSharded(variable) ? std::min(count, slice - offset % slice) : count;
}

Status Variables::store(size_t variable, size_t offset, std::span<const std::byte> piece) {
  if (size_t bytes = places[variable].sliceBytes; isSharded(variable))
    return deviceOf(variable, offset / bytes)
        .upload(piece, slice(variable, offset / bytes) + offset % bytes);
  for (size_t replica = 0; replica < layout.replicas; ++replica)
    NEB_TRY(deviceOf(variable, replica).upload(piece, range(variable, replica).start + offset));
  return {};
}

Status Variables::fetch(size_t variable, size_t offset, std::span<std::byte> piece) const {
  size_t replica = isSharded(variable) ? offset / places[variable].sliceBytes : 0;
  offset -= replica * places[variable].sliceBytes;
  return deviceOf(variable, replica).download(range(variable, replica).start + offset, piece);
}

Status Variables::fill(size_t variable, const TensorView &tensor,
                       const std::function<void()> &evict, size_t &residentBytes) {
  TensorSpec spec = toSpec(bundle.variables(int(variable)).type());
  size_t width = byteWidth(spec.dtype), storedWidth = byteWidth(tensor.spec.dtype);
  std::vector<std::byte> rounded;
  for (size_t done = 0, count = 0; done < spec.bytes(); done += count) {
    count = pieceAt(variable, done, spec.bytes());
    std::span piece = tensor.bytes.subspan(done / width * storedWidth, count / width * storedWidth);
    if (spec.dtype != tensor.spec.dtype) {
      rounded.resize(count);
      convertElements(tensor.spec.dtype, piece, spec.dtype, rounded);
      piece = rounded;
    }
    NEB_TRY(store(variable, done, piece));
    residentBytes += piece.size();
    if (residentBytes >= kMostResidentBytes) {
      evict();
      residentBytes = 0;
    }
  }
  return {};
}

Status Variables::load(Kind kind, const std::filesystem::path &path,
                       const std::filesystem::path &fetched) {
  NEB_ASSIGN(SafetensorsFile file, SafetensorsFile::open(path));
  std::map<std::string_view, const proto::Source *> sources;
  for (const proto::Variable &variable : bundle.variables())
    if (variable.has_source() && !fetched.empty())
      sources[variable.name()] = &variable.source();
  size_t residentBytes = 0;
  for (int index = 0; index < bundle.variables_size(); ++index) {
    const proto::Variable &variable = bundle.variables(index);
    bool isRounded = variable.kind() == proto::Variable::ROUNDED_WEIGHT;
    if ((isRounded ? proto::Variable::WEIGHT : variable.kind()) != kind)
      continue;
    const std::string &name = isRounded ? variable.of() : variable.name();
    TensorSpec spec = toSpec(variable.type());
    if (isRounded)
      spec.dtype = DType::F32;
    std::optional<FetchedTensor> own;
    if (sources.contains(name)) {
      NEB_ASSIGN(own, openFetched(fetched, *sources.at(name)));
    }
    const TensorView *tensor = own ? &own->view : file.find(name);
    if (tensor && !fetched.empty() && isFloat(spec.dtype) && isFloat(tensor->spec.dtype))
      spec.dtype = tensor->spec.dtype;
    if (!tensor || tensor->spec != spec)
      return badInput("{}: tensor \"{}\" should be {} and is {}", path.string(), name,
                      describe(spec), tensor ? describe(tensor->spec) : "missing");
    NEB_TRY(fill(index, *tensor, [&] { own ? own->file.evict() : file.evict(); }, residentBytes));
  }
  return {};
}

Result<SafetensorsWriter> Variables::write(Kind kind, const std::filesystem::path &path,
                                           const Inspector &inspect) const {
  std::vector<NamedSpec> tensors;
  std::vector<size_t> indices;
  for (int index = 0; index < bundle.variables_size(); ++index) {
    const proto::Variable &variable = bundle.variables(index);
    if (variable.kind() != kind)
      continue;
    tensors.push_back({variable.name(), toSpec(variable.type())});
    indices.push_back(index);
  }

  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(path, tensors));
  std::vector<std::byte> piece;
  for (size_t i = 0; i < tensors.size(); ++i) {
    size_t bytes = tensors[i].spec.bytes();
    for (size_t done = 0; done < bytes; done += piece.size()) {
      piece.resize(pieceAt(indices[i], done, bytes));
      NEB_TRY(fetch(indices[i], done, piece));
      if (inspect)
        NEB_TRY(inspect(bundle.variables(int(indices[i])), piece));
      NEB_TRY(writer.append(piece));
    }
  }
  return writer;
}

} // namespace neb
