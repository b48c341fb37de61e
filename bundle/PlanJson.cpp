#include "bundle/Plan.h"

#include <nlohmann/json.hpp>

namespace neb::bundle {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kPlanVersion = 1;

template <typename T>
Json orNull(const std::optional<T> &value) {
  return value ? Json(*value) : Json();
}

/// Defined last, so that it sees every `describe`.
template <typename T>
Json listOf(const std::vector<T> &values);

Json merged(Json first, const Json &second) {
  first.update(second);
  return first;
}

Json describe(const job::Bucket &bucket) {
  return {{"rows", bucket.rows}, {"lengths", bucket.axes}, {"share", bucket.share}};
}

Json describe(const Plan::Rows &rows) {
  return {{"batch_size", rows.batchSize},
          {"micro_batches", rows.microBatches},
          {"buckets", listOf(rows.buckets)}};
}

Json describe(const Plan::Segment &segment) {
  return {{"cloud", segment.device}, {"first_weight", orNull(segment.firstWeight)}};
}

Json describe(const Plan::Device &device) {
  return {{"memory_bytes", device.memoryBytes},
          {"searched_memory_bytes", device.searchedMemoryBytes},
          {"compiled_memory_bytes", orNull(device.compiledMemoryBytes)},
          {"busy_seconds_per_step", device.busySeconds},
          {"in_flight", device.inFlight},
          {"recomputes", device.recomputes}};
}

Json describe(const Plan::Variables &variables) {
  return {{"values", variables.values}, {"names", variables.names}};
}

Json describe(const Plan::Delivery &delivery) {
  return {{"sent_bytes", delivery.sentBytes},
          {"send_seconds", orNull(delivery.sendSeconds)},
          {"downloaded_bytes", delivery.downloadedBytes},
          {"download_seconds", delivery.downloadSeconds()},
          {"stored_bytes", delivery.storedBytes}};
}

Json describe(const Plan::Received &tensor) {
  return {{"from", tensor.from},   {"phase", tensor.phase},     {"type", tensor.type},
          {"bytes", tensor.bytes}, {"reveals", tensor.reveals}, {"what", tensor.what}};
}

Json describe(const Plan::Exposure &exposure) {
  return {{"data", orNull(exposure.data)},
          {"from", exposure.forms},
          {"is_shared", exposure.isShared},
          {"is_trusted", exposure.isTrusted}};
}

Json describe(const Plan::Cloud &cloud) {
  constexpr std::array kAccess{"none", "shared", "owner"};
  Json json = merged({{"name", cloud.name},
                      {"device", cloud.backend},
                      {"threads", orNull(cloud.threads)},
                      {"replicas", cloud.replicas},
                      {"speed", cloud.speed},
                      {"data", kAccess[static_cast<size_t>(cloud.access)]},
                      {"devices", listOf(cloud.devices)},
                      {"host_work", cloud.hostWork},
                      {"attention", cloud.attention},
                      {"trained", describe(cloud.trained)},
                      {"frozen", describe(cloud.frozen)},
                      {"buffers", describe(cloud.buffers)},
                      {"weights", describe(cloud.delivery)},
                      {"receives", listOf(cloud.receives)},
                      {"learns", listOf(cloud.learns)},
                      {"mirror_to", orNull(cloud.mirrorTo)},
                      {"checkpoint_bytes", cloud.checkpointBytes}},
                     describe(cloud.utmost()));
  if (cloud.site)
    json["site"] = *cloud.site;
  if (cloud.trainRows)
    json.update(merged({{"train_rows", *cloud.trainRows}}, describe(cloud.rows)));
  return json;
}

Json describe(const Plan::Codecs &codecs) {
  return {
      {"from_step", codecs.fromStep}, {"forward", codecs.forward}, {"backward", codecs.backward}};
}

Json describe(const Plan::Link &link) {
  return {{"between", link.between},
          {"bandwidth", orNull(link.bandwidth)},
          {"rtt", orNull(link.rtt)},
          {"forward", link.codecs.forward},
          {"backward", link.codecs.backward},
          {"phases", listOf(link.phases)},
          {"adapts", link.adapts},
          {"bytes_per_step", link.bytesPerStep}};
}

Json describe(const Plan::Model &model) {
  return merged({{"name", model.name},
                 {"cloud", model.cloud},
                 {"data", orNull(model.data)},
                 {"from", model.from},
                 {"has_loss", model.hasLoss},
                 {"gets_gradient", model.getsGradient}},
                describe(model.rows));
}

Json describe(const Plan::Alternative &other) {
  return {{"changes", other.changes},
          {"to", other.to},
          {"predicted_seconds_per_step", other.secondsPerStep},
          {"missing_memory_bytes", other.missingMemoryBytes},
          {"drawback", other.drawback},
          {"wire_bytes_per_step", orNull(other.wireBytesPerStep)}};
}

template <typename T>
Json listOf(const std::vector<T> &values) {
  Json list = Json::array();
  for (const T &value : values)
    list.push_back(describe(value));
  return list;
}

} // namespace

Plan::Device Plan::Cloud::utmost() const {
  Device most;
  for (const Device &device : devices)
    most = {std::max(most.memoryBytes, device.memoryBytes),
            std::max(most.searchedMemoryBytes, device.searchedMemoryBytes),
            std::max(most.compiledMemoryBytes, device.compiledMemoryBytes),
            std::max(most.busySeconds, device.busySeconds),
            std::max(most.inFlight, device.inFlight),
            most.recomputes || device.recomputes};
  return most;
}

int64_t Plan::wireBytesPerStep() const {
  int64_t bytes = 0;
  for (const Link &link : links)
    bytes += link.bytesPerStep[0] + link.bytesPerStep[1];
  return bytes;
}

double Plan::secondsForLastMirror() const {
  double most = 0;
  for (const Cloud &cloud : clouds)
    for (const Link &link : links)
      if (cloud.mirrorTo && link.bandwidth &&
          std::ranges::is_permutation(link.between, std::array{cloud.name, *cloud.mirrorTo}))
        most = std::max(most, 8.0 * cloud.checkpointBytes / *link.bandwidth + link.rtt.value_or(0));
  return most;
}

std::string printJson(const Plan &plan) {
  Json json = merged({{"version", kPlanVersion},
                      {"steps", plan.steps},
                      {"train_rows", plan.trainRows},
                      {"eval_rows", plan.evalRows},
                      {"schedule", plan.schedule},
                      {"route", listOf(plan.route)},
                      {"clouds", listOf(plan.clouds)},
                      {"links", listOf(plan.links)},
                      {"wire_bytes_per_step", plan.wireBytesPerStep()},
                      {"predicted_seconds_per_step", plan.secondsPerStep},
                      {"predicted_seconds_per_evaluation", plan.secondsPerEvaluation},
                      {"alternatives", listOf(plan.alternatives)},
                      {"missing_trust", plan.missingTrust},
                      {"notes", plan.notes},
                      {"summary", printSummary(plan)}},
                     describe(plan.rows));
  if (plan.syncEvery)
    json.update({{"strategy", "data"},
                 {"sync_every", *plan.syncEvery},
                 {"fragments", plan.fragments},
                 {"sync_delay", plan.syncDelay}});
  if (!plan.models.empty())
    json["models"] = listOf(plan.models);
  // A compiled plan's steps, evaluations and mirrors may change after it is written.
  if (plan.planHash.empty())
    json["predicted_seconds"] = plan.secondsInAll();
  else
    json.update(
        {{"plan_hash", plan.planHash}, {"job_hash", plan.jobHash}, {"job", Json::parse(plan.job)}});
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

} // namespace neb::bundle
