// The [plan] table.
#include "frontends/job/Sections.h"

namespace neb::job {

void readPlanning(Table table, const std::filesystem::path &folder, Job &job) {
  Planning &plan = job.plan;
  plan.schedule = table.choiceOrFirst<Schedule>("schedule", {"auto", "blocking", "gpipe", "1f1b"});
  plan.inFlight = table.integer("in_flight", 1, 1 << 16);
  if (table.raw("recompute"))
    plan.recompute = table.flag("recompute", false);
  table.text("measured");
}

} // namespace neb::job
