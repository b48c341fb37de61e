#include "runtime/selftest/Cases.h"

#include "support/Elements.h"

#include <algorithm>
#include <cmath>

namespace neb::selftest {
namespace {

using Bytes = std::vector<std::byte>;

constexpr const char *kVersionKey = "nebula_cases";
constexpr const char *kVersion = "1";

/// A tensor's name in the file is `<case>.<role>.<position>`.
constexpr std::pair<const char *, std::vector<TensorView> Case::*> kRoles[] = {
    {"argument", &Case::arguments},
    {"variable", &Case::variables},
    {"result", &Case::expectedResults},
    {"next", &Case::expectedVariables}};

/// What a result holds before the stage runs: a huge float, and no boolean.
constexpr std::byte kUnwritten{0x7b};
constexpr std::byte kGuard{0xff};

template <typename Wide>
std::vector<Wide> widen(DType from, std::span<const std::byte> bytes, DType to) {
  std::vector<Wide> values(bytes.size() / byteWidth(from));
  // As a Bool, any byte but zero would pass for true.
  convertElements(from == DType::Bool ? DType::U8 : from, bytes, to,
                  std::as_writable_bytes(std::span(values)));
  return values;
}

template <typename Wide, typename IsClose>
Status findMismatch(const std::vector<Wide> &got, const std::vector<Wide> &wanted,
                    IsClose isClose) {
  auto [first, second] = std::ranges::mismatch(got, wanted, isClose);
  if (first == got.end())
    return {};
  return systemFailure("element {} is {}, not {}", first - got.begin(), *first, *second);
}

Status compare(std::span<const std::byte> actual, const TensorView &expected, double tolerance) {
  DType dtype = expected.spec.dtype;
  if (!isFloat(dtype))
    return findMismatch(widen<int64_t>(dtype, actual, DType::I64),
                        widen<int64_t>(dtype, expected.bytes, DType::I64), std::equal_to());
  std::vector<double> values = widen<double>(dtype, expected.bytes, DType::F64);
  double squares = 0;
  for (double value : values)
    squares += std::isfinite(value) ? value * value : 0;
  double typical = std::min(1.0, std::sqrt(squares / values.size()));
  return findMismatch(
      widen<double>(dtype, actual, DType::F64), values, [&](double got, double wanted) {
        return std::isnan(wanted) ? std::isnan(got)
               : std::isinf(wanted)
                   ? got == wanted
                   : std::abs(got - wanted) <= tolerance * (std::abs(wanted) + typical);
      });
}

/// Runs a stage with a guard on both sides of each tensor, and returns all tensors afterwards in
/// the order of its bindings.
Result<std::vector<Bytes>> execute(Device &device, size_t entry, const Case &test) {
  std::vector<std::unique_ptr<Allocation>> allocations;
  std::vector<DeviceAddress> addresses;
  std::vector<Bytes> images;
  for (const auto *tensors : {&test.arguments, &test.expectedResults, &test.variables}) {
    for (const TensorView &tensor : *tensors) {
      Bytes &image = images.emplace_back(tensor.bytes.size() + 2 * kTensorAlignment, kGuard);
      if (tensors == &test.expectedResults)
        std::fill_n(image.begin() + kTensorAlignment, tensor.bytes.size(), kUnwritten);
      else
        std::ranges::copy(tensor.bytes, image.begin() + kTensorAlignment);
      NEB_ASSIGN(allocations.emplace_back(), device.allocate(image.size()));
      NEB_TRY(device.upload(image, allocations.back()->address()));
      addresses.push_back(allocations.back()->address() + kTensorAlignment);
    }
  }
  std::span<const DeviceAddress> all = addresses;
  size_t arguments = test.arguments.size(), results = test.expectedResults.size();
  NEB_TRY(device.run(entry, {all.first(arguments), all.subspan(arguments, results),
                             all.subspan(arguments + results)}));
  for (size_t index = 0; index < images.size(); ++index) {
    Bytes &image = images[index];
    NEB_TRY(device.download(allocations[index]->address(), image));
    auto start = image.begin() + kTensorAlignment, end = image.end() - kTensorAlignment;
    if (std::count(image.begin(), start, kGuard) + std::count(end, image.end(), kGuard) !=
        2 * kTensorAlignment)
      return systemFailure("the stage wrote outside its tensor {}", index);
    image = Bytes(start, end);
  }
  return images;
}

} // namespace

Status writeCases(const std::filesystem::path &path, std::span<const Case> cases) {
  TensorMetadata metadata = {{kVersionKey, kVersion}};
  std::vector<NamedSpec> specs;
  std::vector<std::span<const std::byte>> contents;
  for (size_t entry = 0; entry < cases.size(); ++entry) {
    metadata[std::to_string(entry)] = cases[entry].name;
    for (auto [role, member] : kRoles) {
      for (size_t position = 0; const TensorView &tensor : cases[entry].*member) {
        specs.push_back({fmt::format("{}.{}.{}", entry, role, position++), tensor.spec});
        contents.push_back(tensor.bytes);
      }
    }
  }
  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(path, specs, metadata));
  for (std::span<const std::byte> bytes : contents)
    NEB_TRY(writer.append(bytes));
  return writer.commit();
}

Result<std::vector<Case>> readCases(const SafetensorsFile &file) {
  const TensorMetadata &metadata = file.metadata();
  if (!metadata.contains(kVersionKey) || metadata.at(kVersionKey) != kVersion)
    return badInput("{} holds no cases of this release; write the self-test again",
                    file.path().string());
  std::vector<Case> cases;
  for (size_t entry = 0; metadata.contains(std::to_string(entry)); ++entry) {
    Case &test = cases.emplace_back(Case{metadata.at(std::to_string(entry))});
    for (auto [role, member] : kRoles)
      while (const TensorView *tensor =
                 file.find(fmt::format("{}.{}.{}", entry, role, (test.*member).size())))
        (test.*member).push_back(*tensor);
    if (!std::ranges::equal(test.variables, test.expectedVariables, {}, &TensorView::spec,
                            &TensorView::spec))
      return badInput("{} is damaged in case {}", file.path().string(), test.name);
  }
  return cases;
}

Status runCase(Device &device, size_t entry, const Case &test, double tolerance) {
  NEB_ASSIGN(std::vector<Bytes> actual, execute(device, entry, test));
  auto next = actual.begin();
  auto check = [&](const char *role, std::span<const TensorView> tensors, double most) -> Status {
    for (size_t position = 0; position < tensors.size(); ++position)
      if (Status same = compare(*next++, tensors[position], most); !same)
        return systemFailure("in {} {}, {}, {}", role, position, describe(tensors[position].spec),
                             same.error().message);
    return {};
  };
  NEB_TRY(check("argument", test.arguments, 0));
  NEB_TRY(check("result", test.expectedResults, tolerance));
  NEB_TRY(check("variable", test.expectedVariables, tolerance));
  NEB_ASSIGN(std::vector<Bytes> again, execute(device, entry, test));
  if (again != actual)
    return systemFailure("a second run gave other bits");
  return {};
}

} // namespace neb::selftest
