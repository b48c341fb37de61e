#include "passes/analysis/Trust.h"

#include "passes/replicate/Attributes.h"
#include "support/Names.h"

#include <fmt/format.h>
#include <llvm/ADT/SmallBitVector.h>

using namespace mlir;

namespace neb {
namespace {

constexpr StringLiteral kDataSetsAttr = "neb.data_sets";
constexpr StringLiteral kMirrorsAttr = "neb.mirrors";
constexpr StringLiteral kRehearsalAttr = "neb.rehearsal";

std::string textIn(DictionaryAttr entry, StringRef key) {
  auto text = entry.getAs<StringAttr>(key);
  return text ? text.str() : "";
}

std::vector<std::string> textsIn(DictionaryAttr entry, StringRef key) {
  std::vector<std::string> texts;
  if (auto list = entry.getAs<ArrayAttr>(key))
    for (StringRef text : list.getAsValueRange<StringAttr>())
      texts.push_back(text.str());
  return texts;
}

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
  Tracer(ModuleOp module, const TrustPolicy &policy) : symbols(module), policy(policy) {
    // A variable carries data from one graph to another, and from one step to the next.
    do {
      hasGrown = false;
      for (GraphOp graph : module.getOps<GraphOp>())
        trace(graph);
    } while (hasGrown);
    for (const auto &[cloud, keeper] : policy.mirrors)
      expose(computedIn[cloud], keeper, Exposure::Form::Checkpoints);
  }

  std::vector<Exposure> exposures() const {
    std::vector<Exposure> list;
    list.reserve(forms.size());
    for (const auto &[key, received] : forms)
      list.push_back({key.first, key.second, received});
    return list;
  }

private:
  void trace(GraphOp graph) {
    DenseMap<Value, Sources> values;
    for (Operation &op : *graph.getBody()) {
      Sources sources(policy.dataSets.size());
      for (Value operand : op.getOperands())
        sources |= values[operand];
      if (auto input = dyn_cast<InputOp>(op); input && input.getRole() != InputRole::Setting)
        sources.set(dataSetOf(input, graph));
      else if (auto stage = dyn_cast<StageOp>(op))
        trace(stage, sources);
      else if (auto transfer = dyn_cast<TransferOp>(op))
        expose(sources, transfer, siteOf(transfer.getTarget()));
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
    computedIn[siteOf(stage.getCloud())] |= sources;
  }

  /// The inputs of a paired data set are named `<data>/<tensor>`.
  size_t dataSetOf(InputOp input, GraphOp graph) const {
    auto own = graph->getAttrOfType<IntegerAttr>(kDataAttr);
    size_t first = own ? own.getInt() : 0;
    for (size_t index = first + 1; index < policy.dataSets.size(); ++index)
      if (input.getName().starts_with(policy.dataSets[index].name + "/"))
        return index;
    return first;
  }

  void expose(const Sources &sources, TransferOp transfer, const std::string &cloud) {
    if (siteOf(transfer.getSource()) != cloud)
      expose(sources, cloud, formOf(transfer));
  }

  void expose(const Sources &sources, const std::string &cloud, Exposure::Form form) {
    for (size_t index : sources.set_bits())
      if (policy.dataSets[index].owner != cloud)
        forms[{index, cloud}].insert(form);
  }

  std::string siteOf(StringRef device) const {
    return symbols.lookup<CloudOp>(device).getSiteName().str();
  }

  SymbolTable symbols;
  const TrustPolicy &policy;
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

bool DataTrust::allows(StringRef cloud) const {
  return cloud == owner || llvm::is_contained(sharedWith, cloud) ||
         llvm::is_contained(trusted, cloud);
}

void TrustPolicy::attachTo(ModuleOp module) const {
  mlir::Builder make(module);
  auto listOf = [&](ArrayRef<std::string> names) {
    return make.getStrArrayAttr(SmallVector<StringRef>(names.begin(), names.end()));
  };
  SmallVector<Attribute> entries;
  for (const DataTrust &data : dataSets)
    entries.push_back(make.getDictionaryAttr({{"name", make.getStringAttr(data.name)},
                                              {"owner", make.getStringAttr(data.owner)},
                                              {"share_with", listOf(data.sharedWith)},
                                              {"trust", listOf(data.trusted)},
                                              {"place", make.getStringAttr(data.place)}}));
  NamedAttrList keepers;
  for (const auto &[cloud, keeper] : mirrors)
    keepers.set(cloud, make.getStringAttr(keeper));
  module->setAttr(kDataSetsAttr, make.getArrayAttr(entries));
  module->setAttr(kMirrorsAttr, keepers.getDictionary(module.getContext()));
  if (isRehearsal)
    module->setAttr(kRehearsalAttr, make.getUnitAttr());
}

TrustPolicy TrustPolicy::of(ModuleOp module) {
  TrustPolicy policy{.isRehearsal = module->hasAttr(kRehearsalAttr)};
  if (auto entries = module->getAttrOfType<ArrayAttr>(kDataSetsAttr))
    for (auto entry : entries.getAsRange<DictionaryAttr>())
      policy.dataSets.push_back({textIn(entry, "name"), textIn(entry, "owner"),
                                 textsIn(entry, "share_with"), textsIn(entry, "trust"),
                                 textIn(entry, "place")});
  if (auto keepers = module->getAttrOfType<DictionaryAttr>(kMirrorsAttr))
    for (NamedAttribute keeper : keepers)
      policy.mirrors[keeper.getName().str()] = textIn(keepers, keeper.getName());
  return policy;
}

StringRef nameOf(Exposure::Form form) {
  constexpr std::array kNames{"activations", "gradients", "updates", "checkpoints"};
  return kNames[static_cast<size_t>(form)];
}

std::vector<Exposure> findExposures(ModuleOp module, const TrustPolicy &policy) {
  return policy.dataSets.empty() ? std::vector<Exposure>() : Tracer(module, policy).exposures();
}

std::vector<std::string> describeMissingTrust(ArrayRef<Exposure> exposures,
                                              const TrustPolicy &policy) {
  std::vector<std::string> messages;
  for (auto [index, data] : llvm::enumerate(policy.dataSets)) {
    std::vector<std::string> strangers;
    std::set<Exposure::Form> forms;
    for (const Exposure &exposure : exposures) {
      if (exposure.data != index || data.allows(exposure.cloud))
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
    std::vector<std::string> needed = data.trusted;
    llvm::append_range(needed, strangers);
    bool isOne = strangers.size() == 1;
    messages.push_back(fmt::format(
        "{}: cloud{} {} would receive {} made from {}, and could rebuild its rows from them. If "
        "you "
        "trust {} with that data, put this line in {}:\n  trust = [{}]",
        data.place, isOne ? "" : "s", listInWords(quoteEach(strangers)), listInWords(received),
        data.name.empty() ? "the data" : fmt::format("the data \"{}\"", data.name),
        isOne ? "it" : "them", policy.dataSets.size() > 1 ? "its [[data]]" : "[data]",
        fmt::join(quoteEach(needed), ", ")));
  }
  return messages;
}

} // namespace neb
