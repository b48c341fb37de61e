// plan.json. Each `fields` lists a part's keys once, for both writing and reading.

#include "bundle/Plan.h"

#include <nlohmann/json.hpp>

namespace neb::bundle {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kPlanVersion = 1;

/// Moves values to or from one JSON object.
struct Fields {
  Json &json;
  bool isReading;

  template <typename T>
  void operator()(const char *key, T &value) {
    move(isReading ? json.at(key) : json[key], value);
  }

  /// Whether keys that only some plans have, such as `key`, are there.
  bool has(const char *key, bool isSet) const { return isReading ? json.contains(key) : isSet; }

  template <typename T>
  void ifSet(const char *key, std::optional<T> &value) {
    if (has(key, value.has_value()))
      (*this)(key, value);
  }

  /// A value that follows from the others.
  void derived(const char *key, const Json &value) {
    if (!isReading)
      json[key] = value;
  }

private:
  template <typename T>
  void move(Json &node, T &value);

  template <typename T>
  void move(Json &node, std::optional<T> &value) {
    if (isReading ? !node.is_null() : value.has_value())
      move(node, isReading ? value.emplace() : *value);
  }

  template <typename T>
  void move(Json &node, std::vector<T> &values) {
    if (isReading)
      values.resize(node.size());
    else
      node = Json::array();
    for (size_t index = 0; index < values.size(); ++index)
      move(node[index], values[index]);
  }

  void move(Json &node, Plan::Access &access) {
    constexpr std::array<std::string_view, 3> kNames{"none", "shared", "owner"};
    if (isReading)
      access = Plan::Access(std::ranges::find(kNames, node.get<std::string>()) - kNames.begin());
    else
      node = kNames[static_cast<size_t>(access)];
  }
};

void fields(Fields &field, job::Bucket &bucket) {
  field("rows", bucket.rows);
  field("lengths", bucket.axes);
  field("share", bucket.share);
}

void fields(Fields &field, Plan::Rows &rows) {
  field("batch_size", rows.batchSize);
  field("micro_batches", rows.microBatches);
  field("buckets", rows.buckets);
}

void fields(Fields &field, Plan::Segment &segment) {
  field("cloud", segment.device);
  field("first_weight", segment.firstWeight);
}

void fields(Fields &field, Plan::Device &device) {
  field("memory_bytes", device.memoryBytes);
  field("searched_memory_bytes", device.searchedMemoryBytes);
  field.ifSet("compiled_memory_bytes", device.compiledMemoryBytes);
  field("busy_seconds_per_step", device.busySeconds);
  field("in_flight", device.inFlight);
  field("recomputes", device.recomputes);
}

void fields(Fields &field, Plan::Variables &variables) {
  field("values", variables.values);
  field("names", variables.names);
}

void fields(Fields &field, Plan::Received &tensor) {
  field("from", tensor.from);
  field("phase", tensor.phase);
  field("type", tensor.type);
  field("bytes", tensor.bytes);
  field("reveals", tensor.reveals);
  field("what", tensor.what);
}

void fields(Fields &field, Plan::Exposure &exposure) {
  field("data", exposure.data);
  field("from", exposure.forms);
  field("is_shared", exposure.isShared);
  field("is_trusted", exposure.isTrusted);
}

void fields(Fields &field, Plan::Cloud &cloud) {
  field("name", cloud.name);
  field("device", cloud.backend);
  field("is_host", cloud.isHost);
  field("threads", cloud.threads);
  field("replicas", cloud.replicas);
  field("speed", cloud.speed);
  field("data", cloud.access);
  Plan::Device utmost = cloud.utmost();
  fields(field, utmost);
  field("devices", cloud.devices);
  field("host_work", cloud.hostWork);
  field("trained", cloud.trained);
  field("frozen", cloud.frozen);
  field("buffers", cloud.buffers);
  field("receives", cloud.receives);
  field("learns", cloud.learns);
  field("mirror_to", cloud.mirrorTo);
  field.ifSet("train_rows", cloud.trainRows);
  if (cloud.trainRows)
    fields(field, cloud.rows);
}

void fields(Fields &field, Plan::Codecs &codecs) {
  if (field.has("from_step", codecs.fromStep > 0))
    field("from_step", codecs.fromStep);
  field("forward", codecs.forward);
  field("backward", codecs.backward);
}

void fields(Fields &field, Plan::Link &link) {
  field("between", link.between);
  field("bandwidth", link.bandwidth);
  field("rtt", link.rtt);
  fields(field, link.codecs);
  field("phases", link.phases);
  field("bytes_per_step", link.bytesPerStep);
}

void fields(Fields &field, Plan::Model &model) {
  field("name", model.name);
  field("cloud", model.cloud);
  field("data", model.data);
  field("from", model.from);
  field("has_loss", model.hasLoss);
  field("gets_gradient", model.getsGradient);
  fields(field, model.rows);
}

void fields(Fields &field, Plan::Alternative &other) {
  field("changes", other.changes);
  field("to", other.to);
  field("predicted_seconds_per_step", other.secondsPerStep);
  field("missing_memory_bytes", other.missingMemoryBytes);
  field("drawback", other.drawback);
  field("drops_clouds", other.dropsClouds);
  field.ifSet("wire_bytes_per_step", other.wireBytesPerStep);
}

void fields(Fields &field, Plan &plan) {
  field.derived("version", kPlanVersion);
  field("steps", plan.steps);
  field("train_rows", plan.trainRows);
  field("eval_rows", plan.evalRows);
  fields(field, plan.rows);
  field("schedule", plan.schedule);
  field.ifSet("sync_every", plan.syncEvery);
  if (plan.syncEvery)
    field.derived("strategy", "data");
  field("route", plan.route);
  if (field.has("models", !plan.models.empty()))
    field("models", plan.models);
  field("clouds", plan.clouds);
  field("links", plan.links);
  field.derived("wire_bytes_per_step", plan.wireBytesPerStep());
  field("predicted_seconds_per_step", plan.secondsPerStep);
  field("alternatives", plan.alternatives);
  field("missing_trust", plan.missingTrust);
  field("notes", plan.notes);
  field.derived("summary", printSummary(plan));
  field.ifSet("plan_hash", plan.planHash);
  field.ifSet("job_hash", plan.jobHash);
  if (field.isReading && field.json.contains("job"))
    plan.job = field.json["job"].dump();
  else if (plan.job)
    field.derived("job", Json::parse(*plan.job));
}

template <typename T>
void Fields::move(Json &node, T &value) {
  if constexpr (Fields inner{node, isReading}; requires { fields(inner, value); })
    fields(inner, value);
  else if (isReading)
    node.get_to(value);
  else
    node = value;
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

void Plan::update(const job::Job &current) {
  steps = current.train.settingsFor(trainRows).steps;
  for (size_t id = 0; id < clouds.size(); ++id) {
    std::optional<job::CloudId> mirror = current.clouds[id].mirror;
    clouds[id].mirrorTo = mirror ? std::optional(current.clouds[*mirror].name) : std::nullopt;
  }
}

std::string printJson(const Plan &plan) {
  Json json;
  Plan copy = plan;
  Fields writer{json, /*isReading=*/false};
  fields(writer, copy);
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::optional<Plan> parsePlan(const std::string &text) {
  try {
    Json json = Json::parse(text);
    Plan plan;
    Fields reader{json, /*isReading=*/true};
    fields(reader, plan);
    return plan;
  } catch (const Json::exception &) {
    return std::nullopt;
  }
}

} // namespace neb::bundle
