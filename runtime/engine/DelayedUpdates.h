// The updates that run beside training, from the step that starts them to the one that they end
// with.
//
// Until its end, such an update only reads variables, and nothing changes those. So a checkpoint
// needs nothing of it: a new attempt starts it again, and it sends the same once more.
#pragma once

#include "runtime/engine/MergeGate.h"

namespace neb {

class DelayedUpdates {
public:
  /// Starts those that were under way when `step` was saved.
  DelayedUpdates(const LocalCloud &cloud, int64_t step);

  /// Starts the updates of `step`, once its other ones have run, and lets those end that are due.
  /// Returns whether they all have. It may be asked again for the same step.
  Result<bool> reach(int64_t step);

  Status deliver(CloudId peer, proto::Tensors message);
  /// The schedulers of those that are under way.
  std::vector<Scheduler *> running();
  /// Lets each speak at the gate. Returns the sites that hold up those which end with `step`.
  std::set<CloudId> poll(MergeGate &gate, int64_t step) const;
  /// The clouds that owe one that is due a tensor.
  std::set<CloudId> awaited() const;
  size_t poolBytes(size_t rank) const;

private:
  struct Update {
    Scheduler scheduler;
    int64_t startStep = 0;  ///< Of its last run.
    bool isPending = false; ///< It is to start as soon as the variables are loaded.
  };

  int64_t endOf(uint32_t graph, int64_t startStep) const;

  const LocalCloud &cloud;
  std::map<uint32_t, Update> updates; ///< By graph.
};

} // namespace neb
