#include "backends/cuda/runtime/DnnGraph.h"

#include <algorithm>
#include <bit>

namespace neb::cuda {

using namespace api::dnn;
using api::Descriptor;
using Tensor = DnnGraph::Tensor;

void DnnGraph::note(int result) {
  if (result == 0 || !status)
    return;
  std::array<char, 1024> detail{};
  target.dnn.cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  status = systemFailure("{} ({})", target.dnn.cudnnGetErrorString(result), detail.data());
}

Descriptor DnnGraph::create(int kind) {
  Descriptor created = nullptr;
  note(target.dnn.cudnnBackendCreateDescriptor(kind, &created));
  descriptors.emplace_back(created, target.dnn.cudnnBackendDestroyDescriptor);
  return created;
}

Descriptor DnnGraph::describe(int kind, const std::vector<Attribute> &attributes) {
  Descriptor described = create(kind);
  for (auto [name, type, values, count] : attributes)
    if (status)
      note(target.dnn.cudnnBackendSetAttribute(described, name, type, int64_t(count), values));
  if (status)
    note(target.dnn.cudnnBackendFinalize(described));
  return described;
}

Tensor DnnGraph::addTensor(int type, Sizes shape, Sizes strides, bool isVirtual, bool isByValue) {
  constexpr int64_t kAlignment = 16;
  ++lastId;
  return {describe(kTensor, {{kTensorType, kAsType, &type},
                             {kTensorShape, kAsInteger, shape.data(), shape.size()},
                             {kTensorStrides, kAsInteger, strides.data(), strides.size()},
                             {kTensorId, kAsInteger, &lastId},
                             {api::dnn::kTensorAlignment, kAsInteger, &kAlignment},
                             {kTensorIsVirtual, kAsBool, &isVirtual},
                             {kTensorIsByValue, kAsBool, &isByValue}}),
          type, shape, strides};
}

Tensor DnnGraph::given(int type, Sizes shape, Sizes strides) {
  givenIds.push_back(lastId + 1);
  return addTensor(type, shape, strides, /*isVirtual=*/false, /*isByValue=*/false);
}

Tensor DnnGraph::inner(int type, Sizes shape) {
  Sizes dense = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
  return addTensor(type, shape, dense, /*isVirtual=*/true, /*isByValue=*/false);
}

Tensor DnnGraph::addNumber(int type, uint32_t bits) {
  numberIds.push_back(lastId + 1);
  numbers.push_back(bits);
  return addTensor(type, {1, 1, 1, 1}, {1, 1, 1, 1}, /*isVirtual=*/false, /*isByValue=*/true);
}

Tensor DnnGraph::number(float value) { return addNumber(kF32, std::bit_cast<uint32_t>(value)); }
Tensor DnnGraph::integer(int32_t value) { return addNumber(kI32, std::bit_cast<uint32_t>(value)); }

void DnnGraph::addMap(Descriptor function, std::initializer_list<Tensor> operands,
                      const Tensor &result) {
  constexpr int kNames[] = {kMapOpFirst, kMapOpSecond, kMapOpThird};
  std::vector<Attribute> attributes = {{kMapOpFunction, kAsDescriptor, &function},
                                       {kMapOpResult, kAsDescriptor, &result.descriptor}};
  for (const int *name = kNames; const Tensor &operand : operands)
    attributes.push_back({*name++, kAsDescriptor, &operand.descriptor});
  ops.push_back(describe(kMapOp, attributes));
}

Tensor DnnGraph::map(int function, std::initializer_list<Tensor> operands,
                     std::optional<Tensor> result) {
  Sizes shape = {};
  for (const Tensor &operand : operands)
    std::ranges::transform(shape, operand.shape, shape.begin(), std::ranges::max);
  Tensor written = result ? *result : inner(kF32, shape);
  int arithmetic = written.type == kBf16 ? kF32 : written.type;
  addMap(describe(kFunction,
                  {{kFunctionMode, kAsFunction, &function}, {kFunctionType, kAsType, &arithmetic}}),
         operands, written);
  return written;
}

Tensor DnnGraph::indexAlong(int64_t axis, const Tensor &like) {
  Tensor index = inner(kI32, like.shape);
  addMap(describe(kFunction, {{kFunctionMode, kAsFunction, &kIndex},
                              {kFunctionType, kAsType, &kF32},
                              {kFunctionAxis, kAsInteger, &axis}}),
         {like}, index);
  return index;
}

Tensor DnnGraph::multiply(const Tensor &lhs, const Tensor &rhs, std::optional<Tensor> result) {
  Tensor written =
      result ? *result : inner(kF32, {lhs.shape[0], lhs.shape[1], lhs.shape[2], rhs.shape[3]});
  Descriptor product = describe(kProduct, {{kProductType, kAsType, &kF32}});
  ops.push_back(describe(kProductOp, {{kProductOpProduct, kAsDescriptor, &product},
                                      {kProductOpLhs, kAsDescriptor, &lhs.descriptor},
                                      {kProductOpRhs, kAsDescriptor, &rhs.descriptor},
                                      {kProductOpResult, kAsDescriptor, &written.descriptor}}));
  return written;
}

Tensor DnnGraph::reduce(int kind, const Tensor &input, const Tensor &result) {
  Descriptor reduction = describe(
      kReduction, {{kReductionKind, kAsReduction, &kind}, {kReductionType, kAsType, &kF32}});
  ops.push_back(describe(kReduceOp, {{kReduceOpReduction, kAsDescriptor, &reduction},
                                     {kReduceOpInput, kAsDescriptor, &input.descriptor},
                                     {kReduceOpResult, kAsDescriptor, &result.descriptor}}));
  return result;
}

Tensor DnnGraph::transposed(const Tensor &input, int type) {
  Sizes shape = input.shape, strides = input.strides;
  std::swap(shape[2], shape[3]);
  std::swap(strides[2], strides[3]);
  Tensor view = addTensor(type, shape, strides, /*isVirtual=*/true, /*isByValue=*/false);
  ops.push_back(describe(kViewOp, {{kViewOpInput, kAsDescriptor, &input.descriptor},
                                   {kViewOpResult, kAsDescriptor, &view.descriptor}}));
  return view;
}

/// The best first.
std::vector<Descriptor> DnnGraph::listConfigs(Descriptor card) {
  std::vector<Attribute> ofGraph = {{kGraphOps, kAsDescriptor, ops.data(), ops.size()}};
  if (target.handle)
    ofGraph.push_back({kGraphHandle, kAsHandle, &target.handle});
  Descriptor graph = describe(kGraph, ofGraph);
  std::vector<Attribute> ofAdvice = {{kAdviceGraph, kAsDescriptor, &graph},
                                     {kAdviceMode, kAsHeuristics, &kUsualHeuristics}};
  if (card)
    ofAdvice.push_back({kAdviceCard, kAsDescriptor, &card});
  Descriptor advice = describe(kAdvice, ofAdvice);

  std::vector<Descriptor> configs;
  auto fetch = [&] {
    int64_t count = 0;
    if (status)
      note(target.dnn.cudnnBackendGetAttribute(advice, kAdviceConfigs, kAsDescriptor,
                                               std::ssize(configs), &count,
                                               static_cast<void *>(configs.data())));
    configs.resize(count);
  };
  fetch();
  std::ranges::generate(configs, [&] { return create(kConfig); });
  fetch();
  return configs;
}

bool DnnGraph::repeatsItsBits(Descriptor config) {
  Descriptor engine = create(kEngine);
  std::array<int, 32> notes{};
  int64_t count = 0;
  auto *get = target.dnn.cudnnBackendGetAttribute;
  note(get(config, kConfigEngine, kAsDescriptor, 1, &count, static_cast<void *>(&engine)));
  note(get(engine, kEngineNotes, kAsNote, notes.size(), &count, notes.data()));
  return status && std::count(notes.begin(), notes.begin() + count, kNondeterministic) == 0;
}

Status DnnGraph::compile(uint64_t mostWorkspaceBytes) {
  const std::string &json = target.cardJson;
  Descriptor card =
      target.handle ? nullptr : describe(kCard, {{kCardJson, kAsText, json.data(), json.size()}});
  std::vector<Descriptor> configs = listConfigs(card);
  NEB_TRY(status);
  Status refusal = systemFailure("it has no kernel for this that repeats its bits");
  for (Descriptor config : configs) {
    status = {};
    if (!repeatsItsBits(config))
      continue;
    plan = describe(kPlan, {card ? Attribute{kPlanCard, kAsDescriptor, &card}
                                 : Attribute{kPlanHandle, kAsHandle, &target.handle},
                            {kPlanConfig, kAsDescriptor, &config}});
    uint64_t bytes = 0;
    if (int64_t count = 0; status)
      note(target.dnn.cudnnBackendGetAttribute(plan, kPlanWorkspaceBytes, kAsInteger, 1, &count,
                                               &bytes));
    if (status && bytes <= mostWorkspaceBytes)
      return {};
    refusal = status ? systemFailure("it wants {} bytes of workspace, and {} are planned", bytes,
                                     mostWorkspaceBytes)
                     : status;
  }
  return refusal;
}

Status DnnGraph::run(std::span<void *const> addresses, void *workspace) {
  std::vector<int64_t> ids = givenIds;
  ids.insert(ids.end(), numberIds.begin(), numberIds.end());
  std::vector<void *> all(addresses.begin(), addresses.end());
  for (uint32_t &bits : numbers)
    all.push_back(&bits);
  Descriptor call = describe(kCall, {{kCallIds, kAsInteger, ids.data(), ids.size()},
                                     {kCallAddresses, kAsPointer, all.data(), all.size()},
                                     {kCallWorkspace, kAsPointer, &workspace}});
  if (status)
    note(target.dnn.cudnnBackendExecute(target.handle, plan, call));
  descriptors.pop_back();
  return status;
}

} // namespace neb::cuda
