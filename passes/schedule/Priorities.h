// The order in which each kind of schedule takes a device's ready stages.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// What other devices wait for goes first, and weight gradients last, so that they fill the waits.
/// Within a phase, the stage with fewer of the `count` after it goes first, to free its memory.
inline int64_t priorityOf(ScheduleKind kind, Phase phase, int64_t stagesAfter, int64_t count) {
  int64_t urgency = 0;
  if (phase == Phase::Forward || phase == Phase::Evaluation)
    urgency = kind == ScheduleKind::GPipe ? 0 : 2;
  else if (phase == Phase::InputGradient)
    urgency = 1;
  else if (phase == Phase::WeightGradient)
    urgency = kind == ScheduleKind::Auto ? 3 : 1;
  return urgency * count + stagesAfter;
}

/// Waiting keeps activations alive, which a device that recomputes cannot afford.
inline bool defersWeightGradients(ScheduleKind kind, bool recomputes) {
  return kind == ScheduleKind::Auto && !recomputes;
}

/// GPipe starts no backward pass until all forward passes have run.
inline bool yields(ScheduleKind kind, Phase phase) {
  return kind == ScheduleKind::GPipe &&
         (phase == Phase::InputGradient || phase == Phase::WeightGradient);
}

} // namespace neb
