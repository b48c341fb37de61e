#include "bundle/Plan.h"

#include "passes/plan/Alternatives.h"
#include "support/Names.h"

#include <fmt/format.h>

namespace neb::bundle {
namespace {

using Texts = std::vector<std::string>;

constexpr size_t kMostListed = 4;

std::string textOf(const Json &value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string count(const Json &number, std::string_view noun, std::string_view plural = "s") {
  return fmt::format("{} {}{}", textOf(number), noun, number == 1 ? "" : plural);
}

std::string roundCount(double number) {
  if (number >= 1e9)
    return fmt::format("{:.1f} billion", number / 1e9);
  return number < 1e6 ? fmt::format("{:.0f}", number) : fmt::format("{:.1f} million", number / 1e6);
}

std::string abridge(Texts texts) {
  if (size_t size = texts.size(); size > kMostListed) {
    texts.resize(kMostListed - 1);
    return fmt::format("{} and {} more", fmt::join(texts, ", "), size - texts.size());
  }
  return fmt::to_string(fmt::join(texts, ", "));
}

std::string line(std::string_view label, const std::string &text) {
  return fmt::format("  {:<10} {}\n", label, text);
}

bool isDataParallel(const Json &plan) { return plan.contains("sync_every"); }

std::string printExchange(const Json &plan) {
  return plan["sync_every"] == 1
             ? "gradients every step"
             : fmt::format("weight changes every {} steps", textOf(plan["sync_every"]));
}

std::string printBuckets(const Json &plan) {
  Texts shapes;
  for (const Json &bucket : plan["buckets"]) {
    std::string &shape = shapes.emplace_back(textOf(bucket["rows"]));
    for (const Json &length : bucket["lengths"])
      shape += "x" + textOf(length);
  }
  return line("buckets", fmt::to_string(fmt::join(shapes, ", ")));
}

std::string printModel(const Json &model) {
  Texts inputs = model["from"];
  if (!model["data"].is_null())
    inputs.push_back("the data " + textOf(model["data"]));
  std::string_view role = model["has_loss"]        ? "has a loss"
                          : model["gets_gradient"] ? "gets its gradient from the next model"
                                                   : "trains nothing, so no gradient comes back";
  return fmt::format("Model {} (in {}; {})\n", textOf(model["name"]), textOf(model["cloud"]),
                     role) +
         line("takes", fmt::to_string(fmt::join(inputs, ", "))) +
         line("rows", fmt::format("{} a step in {}", textOf(model["batch_size"]),
                                  count(model["micro_batches"], "micro-batch", "es"))) +
         printBuckets(model);
}

std::string printTraining(const Json &plan) {
  std::string head =
      "Training\n" +
      line("steps", fmt::format("{} of {}, out of {}; {} to evaluate on", textOf(plan["steps"]),
                                count(plan["batch_size"], "row"), textOf(plan["train_rows"]),
                                textOf(plan["eval_rows"])));
  if (isDataParallel(plan))
    return head + line("strategy", "data: each cloud trains the whole model, and they exchange " +
                                       printExchange(plan));
  if (plan.contains("models"))
    return head;
  Texts segments;
  for (const Json &segment : plan["route"]) {
    // Only the further devices of a cloud have a dot in their names.
    if (textOf(segment["cloud"]).find('.') != std::string::npos)
      continue;
    std::string &text = segments.emplace_back(textOf(segment["cloud"]));
    if (!segment["first_weight"].is_null())
      text += fmt::format(" (from {})", textOf(segment["first_weight"]));
  }
  return head +
         line("schedule", fmt::format("{}, with {} a step", textOf(plan["schedule"]),
                                      count(plan["micro_batches"], "micro-batch", "es"))) +
         printBuckets(plan) + line("route", fmt::to_string(fmt::join(segments, " -> ")));
}

std::string printVariables(std::string_view label, const Json &variables) {
  if (variables["names"].empty())
    return "";
  return line(label, fmt::format("{} values: {}", roundCount(variables["values"]),
                                 abridge(variables["names"])));
}

/// What a received tensor is. Empty for evaluation's, which repeat the forward pass's.
std::string nameReceived(const Json &tensor) {
  const std::map<std::string, std::string> nouns{{"forward", "activations"},
                                                 {"input_gradient", "gradients"},
                                                 {"weight_gradient", "weight gradients"}};
  if (tensor["phase"] == "evaluation")
    return "";
  if (!tensor["reveals"].empty())
    return fmt::to_string(fmt::join(tensor["reveals"].get<Texts>(), ", "));
  auto noun = nouns.find(tensor["phase"]);
  if (noun != nouns.end())
    return noun->second;
  return textOf(tensor["type"]).ends_with("[]") ? "sums for the update" : "updates";
}

std::string printReceived(const Json &received) {
  Json groups = Json::object();
  for (const Json &tensor : received)
    if (std::string what = nameReceived(tensor); !what.empty())
      groups[fmt::format("{} from {}", what, textOf(tensor["from"]))].push_back(tensor["type"]);
  std::string text;
  for (const auto &[what, types] : groups.items())
    text += line(text.empty() ? "receives" : "", fmt::format("{}: {}", what, abridge(types)));
  return text;
}

/// What a cloud could do with what it gets of one data set, to follow "it".
std::string sayWhatIsLearned(const Json &exposure) {
  std::string data = exposure["data"].is_null()
                         ? "the data"
                         : fmt::format("the data \"{}\"", textOf(exposure["data"]));
  if (exposure["is_shared"])
    return fmt::format("may be sent the rows of {} as they are", data);
  return fmt::format("could rebuild the text and labels of {} from the {} that it receives", data,
                     listInWords(exposure["from"].get<Texts>()));
}

std::string printLearned(const Json &cloud) {
  std::string text;
  for (const Json &exposure : cloud["learns"])
    text += line(text.empty() ? "learns" : "", "it " + sayWhatIsLearned(exposure));
  return text.empty() && cloud["data"] != "owner"
             ? line("learns", "only the rows' count and lengths")
             : text;
}

std::string printMissingTrust(const Json &plan) {
  if (plan["missing_trust"].empty())
    return "";
  return fmt::format("Before this job can be compiled for real clouds, it needs data.trust.\n{}\n",
                     fmt::join(plan["missing_trust"].get<Texts>(), "\n"));
}

std::string printHostWork(const Json &kinds) {
  std::string text;
  for (const Json &kind : kinds)
    text += line(text.empty() ? "on host" : "", textOf(kind));
  return text;
}

std::string printHardware(const Json &cloud) {
  Texts parts{textOf(cloud["device"])};
  if (cloud["device"] == "cpu")
    parts.push_back(cloud["threads"].is_null() ? "every core" : count(cloud["threads"], "thread"));
  if (cloud["devices"].size() > 1)
    parts.push_back(count(cloud["devices"].size(), "device"));
  if (cloud["replicas"] > 1)
    parts.push_back(count(cloud["replicas"], "replica"));
  parts.push_back(fmt::format("speed {:.2f}", cloud["speed"].get<double>()));
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string printCloud(const Json &cloud, double stepSeconds, bool hasSeveralSets) {
  const std::map<std::string, std::string> rights{
      {"owner", "owns the data"}, {"shared", "may hold the data"}, {"none", "has no data file"}};
  double busy = cloud["busy_seconds_per_step"];
  std::string rows;
  if (cloud.contains("batch_size"))
    rows = line("rows", fmt::format("{} a step in {}, out of {}", textOf(cloud["batch_size"]),
                                    count(cloud["micro_batches"], "micro-batch", "es"),
                                    textOf(cloud["train_rows"]))) +
           printBuckets(cloud);
  return fmt::format("Cloud {} ({}; {})\n", textOf(cloud["name"]), printHardware(cloud),
                     hasSeveralSets && cloud["data"] == "owner" ? "owns a data set"
                                                                : rights.at(cloud["data"])) +
         rows + printVariables("trains", cloud["trained"]) +
         printVariables("frozen", cloud["frozen"]) + printVariables("buffers", cloud["buffers"]) +
         printReceived(cloud["receives"]) + printLearned(cloud) +
         printHostWork(cloud["host_work"]) +
         (cloud["mirror_to"].is_null() ? ""
                                       : line("mirrors", "its weights and optimizer state to " +
                                                             textOf(cloud["mirror_to"]))) +
         line("keeps",
              fmt::format("up to {} in flight{}", count(cloud["in_flight"], "micro-batch", "es"),
                          cloud["recomputes"] ? ", and recomputes their activations" : "")) +
         line("predicted", fmt::format("{} of memory{}, idle {:.0f}% of the time",
                                       formatBytes(cloud["memory_bytes"]),
                                       cloud["devices"].size() > 1 ? " on its fullest device" : "",
                                       std::max(0.0, 100 * (1 - busy / stepSeconds))));
}

/// Of each kind of change, those that come nearest to the plan.
std::string printAlternatives(const Json &plan) {
  constexpr size_t kMostShown = 5;
  auto secondsOf = [](const Json &entry) -> double { return entry["predicted_seconds_per_step"]; };
  Json kinds = Json::object();
  for (const Json &other : plan["alternatives"])
    kinds[textOf(other["changes"])].push_back(other);
  std::string text;
  for (const auto &[kind, entries] : kinds.items()) {
    std::vector<Json> others = entries;
    std::ranges::stable_sort(others, {}, secondsOf);
    others.resize(std::min(others.size(), kMostShown));
    for (const Json &other : others) {
      int64_t missing = other["missing_memory_bytes"];
      text += fmt::format("  {:<14} {:>8} {:>+6.0f}%  {}{}\n", &other == others.data() ? kind : "",
                          formatSeconds(Seconds(secondsOf(other))),
                          100 * (secondsOf(other) / secondsOf(plan) - 1), textOf(other["to"]),
                          missing > 0 ? fmt::format(" (lacks {})", formatBytes(missing)) : "");
    }
  }
  return text.empty() ? "" : "Alternatives, with their predicted steps\n" + text;
}

/// Says so if the job would run faster without some of its clouds.
std::string printAdvice(const Json &plan) {
  const char *kSeconds = "predicted_seconds_per_step";
  const Json *best = &plan;
  for (const Json &other : plan["alternatives"])
    if (other["changes"] == plan::kFewerClouds.str() && other["missing_memory_bytes"] == 0 &&
        other[kSeconds] < (*best)[kSeconds])
      best = &other;
  if (best == &plan)
    return "";
  return fmt::format("Fewer clouds would be faster, if their memory allows: {} is predicted to "
                     "take {} a step, not {}.\n",
                     textOf((*best)["to"]), formatSeconds(Seconds((*best)[kSeconds].get<double>())),
                     formatSeconds(Seconds(plan[kSeconds].get<double>())));
}

std::string printLink(const Json &link) {
  Texts ends = link["between"];
  Texts speed;
  if (!link["bandwidth"].is_null())
    speed.push_back(formatBandwidth({link["bandwidth"]}));
  if (!link["rtt"].is_null())
    speed.push_back(formatSeconds(Seconds(link["rtt"].get<double>())) + " round trip");
  if (speed.empty())
    speed.emplace_back("unslowed");
  std::string later;
  for (const Json &phase : link["phases"])
    later += line("", fmt::format("from step {}: {} forward, {} backward (not in the predictions)",
                                  textOf(phase["from_step"]), textOf(phase["forward"]),
                                  textOf(phase["backward"])));
  return fmt::format("Link {} - {} ({})\n", ends[0], ends[1], fmt::join(speed, ", ")) +
         line("codecs", fmt::format("{} forward, {} backward", textOf(link["forward"]),
                                    textOf(link["backward"]))) +
         later +
         line("each step", fmt::format("{} to {}, {} to {}", formatBytes(link["bytes_per_step"][0]),
                                       ends[1], formatBytes(link["bytes_per_step"][1]), ends[0]));
}

} // namespace

std::string printSummary(const Json &plan) {
  std::string text;
  for (const Json &cloud : plan["clouds"]) {
    Texts seen;
    for (const Json &tensor : cloud["receives"])
      if (std::string what = nameReceived(tensor); !what.empty() && !llvm::is_contained(seen, what))
        seen.push_back(what);
    double trained = cloud["trained"]["values"];
    double frozen = cloud["frozen"]["values"];
    text +=
        fmt::format("Cloud {} trains {}{} parameters", textOf(cloud["name"]), roundCount(trained),
                    frozen > 0 ? " of its " + roundCount(trained + frozen) : "");
    if (cloud["data"] == "owner" && plan.contains("models"))
      text += seen.empty()
                  ? " on its own data"
                  : fmt::format(" on its own data, and receives {}", fmt::join(seen, ", "));
    else if (cloud["data"] == "owner")
      text += isDataParallel(plan) ? " on its own data, and exchanges " + printExchange(plan)
                                   : " and holds the data";
    else if (!seen.empty())
      text += fmt::format(" and receives {}", fmt::join(seen, ", "));
    if (!cloud["mirror_to"].is_null())
      text += fmt::format("; {} keeps a copy of its checkpoints", textOf(cloud["mirror_to"]));
    text += ".\n";
    for (const Json &exposure : cloud["learns"])
      text += fmt::format("Cloud {} {}.\n", textOf(cloud["name"]), sayWhatIsLearned(exposure));
  }
  for (const Json &link : plan["links"]) {
    const Json &bytes = link["bytes_per_step"];
    text += fmt::format(
        "Link {} - {} carries about {} a step; its codecs are {} forward and {} backward.\n",
        textOf(link["between"][0]), textOf(link["between"][1]),
        formatBytes(bytes[0].get<double>() + bytes[1].get<double>()), textOf(link["forward"]),
        textOf(link["backward"]));
  }
  return text + printAdvice(plan) + printMissingTrust(plan);
}

std::string printText(const Json &plan) {
  double seconds = plan["predicted_seconds_per_step"];
  Texts parts{printTraining(plan)};
  for (const Json &model : plan.value("models", Json::array()))
    parts.push_back(printModel(model));
  for (const Json &cloud : plan["clouds"])
    parts.push_back(printCloud(cloud, seconds, isDataParallel(plan) || plan.contains("models")));
  for (const Json &link : plan["links"])
    parts.push_back(printLink(link));
  if (std::string alternatives = printAlternatives(plan); !alternatives.empty())
    parts.push_back(alternatives);
  if (std::string missing = printMissingTrust(plan); !missing.empty())
    parts.push_back(missing);
  parts.push_back(printAdvice(plan) +
                  fmt::format("Predicted: {} a step, {} in all\n", formatSeconds(Seconds(seconds)),
                              formatSeconds(Seconds(seconds * plan["steps"].get<double>()))));
  return fmt::to_string(fmt::join(parts, "\n"));
}

} // namespace neb::bundle
