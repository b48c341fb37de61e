#include "frontends/job/Tasks.h"

#include <toml++/toml.h>

#include <functional>
#include <sstream>

namespace neb::job {

void TaskKey::check(Table &table, std::string_view name) const {
  const Json &type = form["type"];
  if (type == "integer")
    table.integer(name, form.value("least", int64_t{0}), form.value("most", Table::kLargestCount));
  else if (type == "number")
    table.number(name, {.least = form.value("above", form.value("least", 0.0)),
                        .most = form.value("most", Interval().most),
                        .excludesLeast = form.contains("above")});
  else if (type == "text" && form.value("may_be_empty", false) && table.has(name) &&
           *table.raw(name) == "")
    table.record(name, "");
  else if (type == "text")
    table.text(name);
  else if (type == "flag" && table.has(name))
    table.flag(name, false);
  else
    table.raw(name);
}

const Json &declaredTasks() {
  static const Json tasks = [] {
    std::stringstream text;
    text << toml::json_formatter(toml::parse(
#include "frontends/job/Tasks.inc"
        ));
    return Json::parse(text);
  }();
  return tasks;
}

std::map<std::string, TaskKey> taskKeys(std::string_view section) {
  std::map<std::string, TaskKey> keys;
  for (const auto &[task, declaration] : declaredTasks().items())
    if (declaration.contains(section))
      for (const auto &[name, form] : declaration[section].items()) {
        keys[name].tasks.push_back(task);
        keys[name].form = form;
      }
  return keys;
}

void readTaskKeys(Table &table, std::string_view section, std::span<const Model> models) {
  for (const auto &[name, key] : taskKeys(section))
    if (table.has(name) || std::ranges::any_of(models, std::bind_front(&TaskKey::isFor, &key)))
      key.check(table, name);
}

} // namespace neb::job
