#include "bundle/Plan.h"
#include "support/Names.h"

#include <fmt/format.h>

#include <algorithm>

namespace neb::bundle {
namespace {

using Texts = std::vector<std::string>;

constexpr size_t kMostListed = 4;

std::string count(int64_t number, std::string_view noun, std::string_view plural = "s") {
  return fmt::format("{} {}{}", number, noun, number == 1 ? "" : plural);
}

std::string countMicroBatches(int64_t number) { return count(number, "micro-batch", "es"); }

std::string roundCount(double number) {
  if (number >= 1e9)
    return fmt::format("{:.1f} billion", number / 1e9);
  return number < 1e6 ? fmt::format("{:.0f}", number) : fmt::format("{:.1f} million", number / 1e6);
}

std::string join(const Texts &texts, std::string_view separator = ", ") {
  return fmt::to_string(fmt::join(texts, separator));
}

std::string abridge(Texts texts) {
  size_t size = texts.size();
  if (size <= kMostListed)
    return join(texts);
  texts.resize(kMostListed - 1);
  return fmt::format("{} and {} more", join(texts), size - texts.size());
}

/// Only the first line shows the label.
std::string lines(std::string_view label, const Texts &texts) {
  std::string all;
  for (const std::string &text : texts)
    all += fmt::format("  {:<10} {}\n", all.empty() ? label : "", text);
  return all;
}

std::string line(std::string_view label, const std::string &text) { return lines(label, {text}); }

std::string printExchange(const Plan &plan) {
  if (plan.syncEvery == 1)
    return "gradients every step";
  return fmt::format("weight changes every {} steps{}{}", *plan.syncEvery,
                     plan.fragments > 1 ? ", in " + count(plan.fragments, "fragment") : "",
                     plan.syncDelay > 0 ? ", merged " + count(plan.syncDelay, "step") + " later"
                                        : "");
}

std::string printBuckets(const Plan::Rows &rows) {
  Texts shapes;
  for (const job::Bucket &bucket : rows.buckets) {
    std::string &shape = shapes.emplace_back(std::to_string(bucket.rows));
    for (const auto &[axis, length] : bucket.axes)
      shape += fmt::format("x{}", length);
  }
  return line("buckets", join(shapes));
}

std::string printRows(const Plan::Rows &rows, const std::string &more = "") {
  return line("rows", fmt::format("{} a step in {}{}", rows.batchSize,
                                  countMicroBatches(rows.microBatches), more)) +
         printBuckets(rows);
}

std::string printModel(const Plan::Model &model) {
  Texts inputs = model.from;
  if (model.data)
    inputs.push_back("the data " + *model.data);
  std::string_view role = model.hasLoss        ? "has a loss"
                          : model.getsGradient ? "gets its gradient from the next model"
                                               : "trains nothing, so no gradient comes back";
  return fmt::format("Model {} (in {}; {})\n", model.name, model.cloud, role) +
         line("takes", join(inputs)) + printRows(model.rows);
}

std::string printTraining(const Plan &plan) {
  std::string head =
      "Training\n" +
      line("steps", fmt::format("{} of {}, out of {}; {} to evaluate on", plan.steps,
                                count(plan.rows.batchSize, "row"), plan.trainRows, plan.evalRows));
  if (plan.syncEvery)
    return head + line("strategy", "data: each site trains the whole model, and they exchange " +
                                       printExchange(plan));
  if (!plan.models.empty())
    return head;
  Texts segments;
  for (const auto &[device, firstWeight] : plan.route)
    if (std::ranges::count(plan.clouds, device, &Plan::Cloud::name) > 0)
      segments.push_back(firstWeight ? fmt::format("{} (from {})", device, *firstWeight) : device);
  return head +
         line("schedule", fmt::format("{}, with {} a step", plan.schedule,
                                      countMicroBatches(plan.rows.microBatches))) +
         printBuckets(plan.rows) + line("route", join(segments, " -> "));
}

std::string printVariables(std::string_view label, const Plan::Variables &variables) {
  if (variables.names.empty())
    return "";
  return line(label,
              fmt::format("{} values: {}", roundCount(variables.values), abridge(variables.names)));
}

std::string printDelivery(const Plan::Delivery &delivery) {
  constexpr int64_t kWorthFetching = 20'000'000;
  Texts parts{fmt::format("stores {} on its disk", formatBytes(delivery.storedBytes)),
              fmt::format("is sent {} in its bundle", formatBytes(delivery.sentBytes))};
  if (delivery.sendSeconds)
    parts.back() += fmt::format(", which takes {}", formatSeconds(Seconds(*delivery.sendSeconds)));
  if (delivery.fetchableBytes >= kWorthFetching)
    parts.back() += fmt::format("; with --fetch-weights, only {}",
                                formatBytes(delivery.sentBytes - delivery.fetchableBytes));
  if (delivery.downloadedBytes > 0)
    parts.push_back(fmt::format("downloads {}, which takes {} at {}",
                                formatBytes(delivery.downloadedBytes),
                                formatSeconds(Seconds(delivery.downloadSeconds())),
                                formatBandwidth(Plan::Delivery::kAssumedDownload)));
  return lines("weights", parts);
}

/// Each kind of tensor that a cloud receives, with or without its sender, and their bytes.
std::vector<std::pair<std::string, int64_t>> groupReceived(const Plan::Cloud &cloud,
                                                           bool bySender) {
  std::vector<std::pair<std::string, int64_t>> groups;
  for (const Plan::Received &tensor : cloud.receives) {
    if (tensor.what.empty())
      continue;
    std::string name = bySender ? fmt::format("{} from {}", tensor.what, tensor.from) : tensor.what;
    auto group =
        std::ranges::find_if(groups, [&](const auto &known) { return known.first == name; });
    (group == groups.end() ? groups.emplace_back(name, 0) : *group).second += tensor.bytes;
  }
  return groups;
}

/// What a cloud could do with what it gets of one data set, to follow "it".
std::string sayWhatIsLearned(const Plan::Exposure &exposure) {
  std::string data = exposure.data ? fmt::format("the data \"{}\"", *exposure.data) : "the data";
  if (exposure.isShared)
    return fmt::format("may be sent the rows of {} as they are", data);
  return fmt::format("could rebuild the text and labels of {} from the {} that it receives", data,
                     listInWords(exposure.forms));
}

std::string printMissingTrust(const Plan &plan) {
  if (plan.missingTrust.empty())
    return "";
  return fmt::format("Before this job can be compiled for real clouds, it needs data.trust.\n{}\n",
                     join(plan.missingTrust, "\n"));
}

std::string printHardware(const Plan::Cloud &cloud) {
  Texts parts{cloud.backend};
  if (cloud.isHost)
    parts.push_back(cloud.threads ? count(*cloud.threads, "thread") : "every core");
  if (cloud.devices.size() > 1)
    parts.push_back(count(std::ssize(cloud.devices), "device"));
  if (cloud.replicas > 1)
    parts.push_back(count(cloud.replicas, "replica"));
  parts.push_back(fmt::format("speed {:.2f}", cloud.speed));
  return join(parts);
}

std::string printCloud(const Plan &plan, const Plan::Cloud &cloud) {
  const std::array rights{"has no data file", "may hold the data",
                          plan.syncEvery || !plan.models.empty() ? "owns a data set"
                                                                 : "owns the data"};
  Texts received, learned;
  for (const auto &[what, bytes] : groupReceived(cloud, /*bySender=*/true))
    received.push_back(fmt::format("{}: up to {} at a time", what, formatBytes(bytes)));
  for (const Plan::Exposure &exposure : cloud.learns)
    learned.push_back("it " + sayWhatIsLearned(exposure));
  if (learned.empty() && cloud.access != Plan::Access::Owner)
    learned.emplace_back("only the rows' count and lengths");
  Plan::Device utmost = cloud.utmost();
  return fmt::format("Cloud {} ({}; {})\n", cloud.name, printHardware(cloud),
                     rights[static_cast<size_t>(cloud.access)]) +
         (cloud.trainRows ? printRows(cloud.rows, fmt::format(", out of {}", *cloud.trainRows))
                          : "") +
         (cloud.site ? line("site", *cloud.site) : "") + printVariables("trains", cloud.trained) +
         printVariables("frozen", cloud.frozen) + printVariables("buffers", cloud.buffers) +
         printDelivery(cloud.delivery) + lines("receives", received) + lines("learns", learned) +
         lines("on host", cloud.hostWork) + lines("attention", cloud.attention) +
         (cloud.mirrorTo
              ? line("mirrors", fmt::format("its weights and optimizer state, {}, to {}",
                                            formatBytes(cloud.checkpointBytes), *cloud.mirrorTo))
              : "") +
         line("keeps", fmt::format("up to {} in flight{}", countMicroBatches(utmost.inFlight),
                                   utmost.recomputes ? ", and recomputes their activations" : "")) +
         line("predicted",
              fmt::format("{} of memory{}, idle {:.0f}% of the time",
                          formatBytes(utmost.memoryBytes),
                          cloud.devices.size() > 1 ? " on its fullest device" : "",
                          std::max(0.0, 100 * (1 - utmost.busySeconds / plan.secondsPerStep))));
}

/// Of each kind of change, the fastest few.
std::string printAlternatives(const Plan &plan) {
  constexpr size_t kMostShown = 5;
  Texts kinds;
  for (const Plan::Alternative &other : plan.alternatives)
    if (std::ranges::count(kinds, other.changes) == 0)
      kinds.push_back(other.changes);
  std::string text;
  for (const std::string &kind : kinds) {
    std::vector<Plan::Alternative> others = plan.alternatives;
    std::erase_if(others, [&](const Plan::Alternative &other) { return other.changes != kind; });
    std::ranges::stable_sort(others, {}, &Plan::Alternative::secondsPerStep);
    others.resize(std::min(others.size(), kMostShown));
    for (const Plan::Alternative &other : others) {
      std::string remark = other.missingMemoryBytes > 0
                               ? "lacks " + formatBytes(other.missingMemoryBytes)
                               : other.drawback;
      text += fmt::format("  {:<14} {:>8} {:>+6.0f}%  {}{}\n", &other == others.data() ? kind : "",
                          formatSeconds(Seconds(other.secondsPerStep)),
                          100 * (other.secondsPerStep / plan.secondsPerStep - 1), other.to,
                          remark.empty() ? "" : fmt::format(" ({})", remark));
    }
  }
  return text.empty() ? "" : "Alternatives, with their predicted steps\n" + text;
}

/// Says so if the job would run faster without some of its clouds.
std::string printAdvice(const Plan &plan) {
  const Plan::Alternative *best = nullptr;
  for (const Plan::Alternative &other : plan.alternatives)
    if (other.dropsClouds && other.missingMemoryBytes == 0 &&
        other.secondsPerStep < (best ? best->secondsPerStep : plan.secondsPerStep))
      best = &other;
  if (!best)
    return "";
  return fmt::format("Fewer clouds would be faster, if their memory allows: {} is predicted to "
                     "take {} a step, not {}.\n",
                     best->to, formatSeconds(Seconds(best->secondsPerStep)),
                     formatSeconds(Seconds(plan.secondsPerStep)));
}

std::string printPrediction(const Plan &plan) {
  Texts shares;
  if (double seconds = plan.evaluations * plan.secondsPerEvaluation; seconds > 0)
    shares.push_back(fmt::format("{} for {}", formatSeconds(Seconds(seconds)),
                                 count(plan.evaluations, "evaluation")));
  if (double seconds = plan.secondsForLastMirror(); seconds > 0)
    shares.push_back(formatSeconds(Seconds(seconds)) + " for mirroring the last step");
  return fmt::format("Predicted: {} a step, {} in all{}\n",
                     formatSeconds(Seconds(plan.secondsPerStep)),
                     formatSeconds(Seconds(plan.secondsInAll())),
                     shares.empty() ? "" : ", with " + join(shares, " and "));
}

std::string printLink(const Plan::Link &link) {
  const auto &[first, second] = link.between;
  Texts speed;
  if (link.bandwidth)
    speed.push_back(formatBandwidth({*link.bandwidth}));
  if (link.rtt)
    speed.push_back(formatSeconds(Seconds(*link.rtt)) + " round trip");
  Texts codecs{fmt::format("{} forward, {} backward", link.codecs.forward, link.codecs.backward)};
  if (link.adapts)
    codecs.emplace_back("at first; they then follow the speed that the run measures");
  for (const auto &[step, forward, backward] : link.phases)
    codecs.push_back(fmt::format("from step {}: {} forward, {} backward (not in the predictions)",
                                 step, forward, backward));
  return fmt::format("Link {} - {} ({})\n", first, second,
                     speed.empty() ? "unslowed" : join(speed)) +
         lines("codecs", codecs) +
         line("each step", fmt::format("{} to {}, {} to {}", formatBytes(link.bytesPerStep[0]),
                                       second, formatBytes(link.bytesPerStep[1]), first));
}

std::string summarize(const Plan &plan, const Plan::Cloud &cloud) {
  Texts seen;
  for (const auto &[what, bytes] : groupReceived(cloud, /*bySender=*/false))
    seen.push_back(what);
  std::string text = fmt::format(
      "Cloud {} trains {}{} parameters", cloud.name, roundCount(cloud.trained.values),
      cloud.frozen.values > 0 ? " of its " + roundCount(cloud.trained.values + cloud.frozen.values)
                              : "");
  if (cloud.access != Plan::Access::Owner)
    text += seen.empty() ? "" : " and receives " + join(seen);
  else if (!plan.models.empty())
    text += seen.empty() ? " on its own data" : " on its own data, and receives " + join(seen);
  else
    text += plan.syncEvery ? " on its own data, and exchanges " + printExchange(plan)
                           : " and holds the data";
  if (cloud.mirrorTo)
    text += fmt::format("; {} keeps a copy of its checkpoints", *cloud.mirrorTo);
  text += ".\n";
  for (const Plan::Exposure &exposure : cloud.learns)
    text += fmt::format("Cloud {} {}.\n", cloud.name, sayWhatIsLearned(exposure));
  return text;
}

} // namespace

std::string printSummary(const Plan &plan) {
  std::string text;
  for (const Plan::Cloud &cloud : plan.clouds)
    text += summarize(plan, cloud);
  for (const Plan::Link &link : plan.links)
    text += fmt::format(
        "Link {} - {} carries about {} a step; its codecs are {} forward and {} backward{}.\n",
        link.between[0], link.between[1], formatBytes(link.bytesPerStep[0] + link.bytesPerStep[1]),
        link.codecs.forward, link.codecs.backward,
        link.adapts ? ", until they adapt to its speed" : "");
  return text + printAdvice(plan) + printMissingTrust(plan);
}

std::string printText(const Plan &plan) {
  Texts parts{printTraining(plan)};
  for (const Plan::Model &model : plan.models)
    parts.push_back(printModel(model));
  for (const Plan::Cloud &cloud : plan.clouds)
    parts.push_back(printCloud(plan, cloud));
  for (const Plan::Link &link : plan.links)
    parts.push_back(printLink(link));
  parts.push_back(printAlternatives(plan));
  parts.push_back(printMissingTrust(plan));
  std::erase(parts, "");
  parts.push_back(printAdvice(plan) + printPrediction(plan));
  return join(parts, "\n");
}

} // namespace neb::bundle
