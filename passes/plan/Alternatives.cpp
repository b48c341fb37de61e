#include "passes/plan/Alternatives.h"

#include <cmath>

using namespace mlir;

namespace neb::plan {

std::vector<Alternative> readAlternatives(ScheduleOp schedule) {
  std::vector<Alternative> alternatives;
  auto list = schedule->getAttrOfType<ArrayAttr>(kAlternativesAttr);
  for (Attribute attribute : list ? list.getValue() : ArrayRef<Attribute>()) {
    auto entry = dyn_cast<DictionaryAttr>(attribute);
    if (!entry)
      continue;
    auto topic = entry.getAs<StringAttr>("topic"), choice = entry.getAs<StringAttr>("choice");
    auto slowdown = entry.getAs<FloatAttr>("slowdown"), missing = entry.getAs<FloatAttr>("missing");
    if (topic && choice && slowdown && missing)
      alternatives.push_back(
          {topic.str(), choice.str(), slowdown.getValueAsDouble(), missing.getValueAsDouble()});
  }
  return alternatives;
}

void addAlternatives(ScheduleOp schedule, ArrayRef<Alternative> alternatives) {
  std::vector<Alternative> all = readAlternatives(schedule);
  llvm::copy_if(alternatives, std::back_inserter(all),
                [](const Alternative &other) { return std::isfinite(other.slowdown); });
  mlir::Builder attributes(schedule);
  auto describe = [&](const Alternative &alternative) -> Attribute {
    return attributes.getDictionaryAttr({
        {"topic", attributes.getStringAttr(alternative.topic)},
        {"choice", attributes.getStringAttr(alternative.choice)},
        {"slowdown", attributes.getF64FloatAttr(alternative.slowdown)},
        {"missing", attributes.getF64FloatAttr(alternative.missingBytes)},
    });
  };
  if (!all.empty())
    schedule->setAttr(kAlternativesAttr,
                      attributes.getArrayAttr(llvm::map_to_vector(all, describe)));
}

} // namespace neb::plan
