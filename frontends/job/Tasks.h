// The tasks that a job can name, as the files frontends/python/nebula/tasks/*.toml declare them.
// The build embeds those files, and frontends/python/nebula/declarations.py describes their keys.
#pragma once

#include "frontends/job/Job.h"
#include "frontends/job/Table.h"

namespace neb::job {

/// A key of [model] or [data] that only some tasks have.
struct TaskKey {
  std::vector<std::string> tasks;
  /// Its type and range, on which those tasks agree.
  Json form;

  bool isFor(const Model &model) const { return std::ranges::count(tasks, model.task) > 0; }
  void check(Table &table, std::string_view name) const;
};

/// Each task's declaration, by its name.
const Json &declaredTasks();

/// `section` is "model" or "data".
std::map<std::string, TaskKey> taskKeys(std::string_view section);

/// Reads the keys that the tasks of `models` have, and those of other tasks that `table` gives.
/// No other is recorded, so that a new task changes the hash of no stored job.
void readTaskKeys(Table &table, std::string_view section, std::span<const Model> models);

} // namespace neb::job
