#include "passes/analysis/Trust.h"

#include "ir/Locations.h"
#include "support/Names.h"

#include <fmt/format.h>
#include <llvm/ADT/SmallBitVector.h>

using namespace mlir;

namespace neb {
namespace {

Exposure::Form formOf(TransferOp transfer) {
  switch (transfer.getInput().getDefiningOp<StageOp>().getPhase()) {
  case Phase::Forward:
  case Phase::Evaluation:
    return Exposure::Form::Activations;
  case Phase::InputGradient:
  case Phase::WeightGradient:
    return Exposure::Form::Gradients;
  case Phase::Norm:
  case Phase::Update:
    return Exposure::Form::Updates;
  }
  llvm_unreachable("unknown phase");
}

/// A bit for each data set.
using Sources = llvm::SmallBitVector;

/// Takes all that a stage puts out or stores to be made from all that it takes or reads.
class Tracer {
public:
  explicit Tracer(ModuleOp module) : symbols(module), dataSets(module.getOps<DataSetOp>()) {
    // A variable carries data from one graph to another, and from one step to the next.
    do {
      hasGrown = false;
      for (GraphOp graph : module.getOps<GraphOp>())
        trace(graph);
    } while (hasGrown);
    for (MirrorOp mirror : module.getOps<MirrorOp>())
      expose(computedIn[mirror.getCloud().str()], mirror.getKeeper().str(),
             Exposure::Form::Checkpoints);
  }

  std::vector<Exposure> exposures() const {
    std::vector<Exposure> list;
    list.reserve(forms.size());
    for (const auto &[key, received] : forms)
      list.push_back({dataSets[key.first], key.second, received});
    return list;
  }

private:
  void trace(GraphOp graph) {
    DenseMap<Value, Sources> values;
    for (Operation &op : *graph.getBody()) {
      Sources sources(dataSets.size());
      for (Value operand : op.getOperands())
        sources |= values[operand];
      if (auto input = dyn_cast<InputOp>(op); input && input.getRole() != InputRole::Setting)
        sources.set(std::min<size_t>(graph.getData() + input.getPaired(), dataSets.size() - 1));
      else if (auto stage = dyn_cast<StageOp>(op))
        trace(stage, sources);
      else if (auto transfer = dyn_cast<TransferOp>(op))
        expose(sources, transfer, cloudOf(transfer.getTarget()));
      for (Value result : op.getResults())
        values[result] = sources;
    }
  }

  void trace(StageOp stage, Sources &sources) {
    for (ReadOp read : stage.getOps<ReadOp>())
      sources |= variables[read.getVariableAttr()];
    for (Operation &op : *stage.getBody()) {
      if (!isa<WriteOp, AccumulateOp>(op))
        continue;
      Sources &stored = variables[accessedVariable(&op)];
      hasGrown |= sources.test(stored);
      stored |= sources;
    }
    computedIn[cloudOf(stage.getDevice())] |= sources;
  }

  void expose(const Sources &sources, TransferOp transfer, const std::string &cloud) {
    if (cloudOf(transfer.getSource()) != cloud)
      expose(sources, cloud, formOf(transfer));
  }

  void expose(const Sources &sources, const std::string &cloud, Exposure::Form form) {
    for (size_t index : sources.set_bits())
      if (dataSets[index].getOwner() != cloud)
        forms[{index, cloud}].insert(form);
  }

  std::string cloudOf(StringRef device) const {
    return symbols.lookup<DeviceOp>(device).getCloudName().str();
  }

  SymbolTable symbols;
  SmallVector<DataSetOp> dataSets;
  DenseMap<Attribute, Sources> variables;
  std::map<std::string, Sources> computedIn;
  std::map<std::pair<size_t, std::string>, std::set<Exposure::Form>> forms;
  bool hasGrown = false;
};

std::vector<std::string> quoteEach(ArrayRef<std::string> names) {
  std::vector<std::string> quoted;
  quoted.reserve(names.size());
  for (const std::string &name : names)
    quoted.push_back(fmt::format("\"{}\"", name));
  return quoted;
}

} // namespace

StringRef nameOf(Exposure::Form form) {
  constexpr std::array kNames{"activations", "gradients", "updates", "checkpoints"};
  return kNames[static_cast<size_t>(form)];
}

std::vector<Exposure> findExposures(ModuleOp module) {
  return findOp<DataSetOp>(module) ? Tracer(module).exposures() : std::vector<Exposure>();
}

std::vector<std::string> describeMissingTrust(ModuleOp module, ArrayRef<Exposure> exposures) {
  std::vector<std::string> messages;
  for (DataSetOp data : module.getOps<DataSetOp>()) {
    std::vector<std::string> strangers;
    std::set<Exposure::Form> forms;
    for (const Exposure &exposure : exposures) {
      if (exposure.data != data || data.allows(exposure.cloud))
        continue;
      strangers.push_back(exposure.cloud);
      forms.insert(exposure.forms.begin(), exposure.forms.end());
    }
    if (strangers.empty())
      continue;
    std::vector<std::string> received;
    received.reserve(forms.size());
    for (Exposure::Form form : forms)
      received.push_back(nameOf(form).str());
    auto needed = llvm::to_vector_of<std::string>(data.getTrust().getAsValueRange<StringAttr>());
    llvm::append_range(needed, strangers);
    bool isOne = strangers.size() == 1;
    messages.push_back(fmt::format(
        "{}cloud{} {} would receive {} made from {}, and could rebuild its rows from them. If you "
        "trust {} with that data, put this line in {}:\n  trust = [{}]",
        describePlace(data.getLoc()), isOne ? "" : "s", listInWords(quoteEach(strangers)),
        listInWords(received),
        data.getName().empty() ? "the data" : fmt::format("the data \"{}\"", data.getName().str()),
        isOne ? "it" : "them",
        llvm::hasSingleElement(module.getOps<DataSetOp>()) ? "[data]" : "its [[data]]",
        fmt::join(quoteEach(needed), ", ")));
  }
  return messages;
}

} // namespace neb
