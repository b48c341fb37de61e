#include "runtime/checkpoint/Variables.h"

#include "runtime/format/BundleFile.h"

#include <algorithm>

namespace neb {
namespace {

/// Tensors move in pieces, so that no second copy of the model is ever resident.
constexpr size_t kPieceBytes = size_t{1} << 20;

} // namespace

Variables::Variables(const proto::Bundle &bundle, Device &device) : bundle(bundle), device(device) {
  for (const proto::Variable &variable : bundle.variables()) {
    offsets.push_back(totalBytes);
    totalBytes += alignTensor(toSpec(variable.type()).bytes());
  }
}

Status Variables::reset() {
  memory.reset();
  NEB_ASSIGN(memory, device.allocate(std::max(totalBytes, kTensorAlignment)));
  return {};
}

Status Variables::load(Kind kind, const std::filesystem::path &path) {
  NEB_ASSIGN(SafetensorsFile file, SafetensorsFile::open(path));
  for (int index = 0; index < bundle.variables_size(); ++index) {
    const proto::Variable &variable = bundle.variables(index);
    if (variable.kind() != kind)
      continue;
    const TensorView *tensor = file.find(variable.name());
    if (!tensor || tensor->spec != toSpec(variable.type()))
      return badInput("{}: tensor \"{}\" should be {} and is {}", path.string(), variable.name(),
                      describe(toSpec(variable.type())),
                      tensor ? describe(tensor->spec) : "missing");
    for (size_t done = 0; done < tensor->bytes.size(); done += kPieceBytes) {
      size_t count = std::min(kPieceBytes, tensor->bytes.size() - done);
      NEB_TRY(device.upload(tensor->bytes.subspan(done, count), address(index) + done));
      file.evict();
    }
  }
  return {};
}

Result<SafetensorsWriter> Variables::write(Kind kind, const std::filesystem::path &path) const {
  std::vector<NamedSpec> tensors;
  std::vector<DeviceAddress> addresses;
  for (int index = 0; index < bundle.variables_size(); ++index) {
    const proto::Variable &variable = bundle.variables(index);
    if (variable.kind() != kind)
      continue;
    tensors.push_back({variable.name(), toSpec(variable.type())});
    addresses.push_back(address(index));
  }

  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(path, tensors));
  std::vector<std::byte> piece;
  for (size_t i = 0; i < tensors.size(); ++i) {
    size_t bytes = tensors[i].spec.bytes();
    for (size_t done = 0; done < bytes; done += kPieceBytes) {
      piece.resize(std::min(kPieceBytes, bytes - done));
      NEB_TRY(device.download(addresses[i] + done, piece));
      NEB_TRY(writer.append(piece));
    }
  }
  return writer;
}

} // namespace neb
