#include "runtime/net/Hello.h"

#include "runtime/format/Versions.h"
#include "runtime/net/Rehearsal.h"

namespace neb {

proto::Hello helloOf(const proto::Bundle &bundle, const RunSettings &settings) {
  proto::Hello hello;
  hello.set_version(kWireVersion);
  hello.set_cloud(bundle.clouds(int(bundle.cloud())).name());
  hello.set_plan_hash(bundle.plan_hash());
  if (bundle.is_confined())
    hello.set_confined_to(identifyLoopback());
  for (const auto &[key, text] : settingsAsText(settings))
    if (key != "peer_timeout" && key != "keep_checkpoints") // Each cloud's own affair.
      (*hello.mutable_settings())[key] = text;
  for (int cloud = 0; cloud < bundle.clouds_size(); ++cloud)
    if (bundle.clouds(cloud).has_mirror())
      (*hello.mutable_mirrors())[cloud] = bundle.clouds(cloud).mirror();
  return hello;
}

std::optional<std::string> findMismatch(const proto::Hello &ours, const proto::Hello &theirs) {
  if (theirs.version() != ours.version())
    return fmt::format("it speaks protocol version {} and this cloud version {}; run one release "
                       "of neb-run in all clouds",
                       theirs.version(), ours.version());
  if (theirs.probing() != ours.probing())
    return fmt::format("it is {} and this cloud is not; probe all clouds, and train afterwards",
                       theirs.probing() ? "probing" : "training");
  if (theirs.plan_hash() != ours.plan_hash())
    return fmt::format("its bundle has plan {:.12} and this cloud's {:.12}; give all clouds "
                       "bundles compiled from the same job, model and data",
                       theirs.plan_hash(), ours.plan_hash());
  if (theirs.confined_to() != ours.confined_to())
    return "a rehearsal's bundles run only with each other on one machine; for real clouds, "
           "compile the job with `nebula compile`, which shows the data.trust that it needs";
  if (theirs.run() != 0 && ours.run() != 0 && theirs.run() != ours.run())
    return "its run folder belongs to another run of this job; give each cloud its own earlier "
           "--out, or all clouds new ones";
  auto mirrorsIn = [](const proto::Hello &hello) {
    return std::map<uint32_t, uint32_t>(hello.mirrors().begin(), hello.mirrors().end());
  };
  if (mirrorsIn(theirs) != mirrorsIn(ours))
    return "its bundle has other mirrors; give all clouds bundles compiled from the same job";
  for (const std::string &key : runSettingKeys()) {
    auto textIn = [&](const proto::Hello &hello) {
      return hello.settings().contains(key) ? hello.settings().at(key) : "unset";
    };
    if (textIn(theirs) != textIn(ours))
      return fmt::format("train.{} is {} there and {} here; give all clouds the same --set", key,
                         textIn(theirs), textIn(ours));
  }
  return std::nullopt;
}

} // namespace neb
