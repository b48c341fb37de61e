#include "bundle/Plan.h"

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

std::string printTraining(const Json &plan) {
  Texts shapes;
  for (const Json &bucket : plan["buckets"]) {
    std::string &shape = shapes.emplace_back(textOf(bucket["rows"]));
    for (const Json &length : bucket["lengths"])
      shape += "x" + textOf(length);
  }
  Texts segments;
  for (const Json &segment : plan["route"]) {
    std::string &text = segments.emplace_back(textOf(segment["cloud"]));
    if (!segment["first_weight"].is_null())
      text += fmt::format(" (from {})", textOf(segment["first_weight"]));
  }
  return "Training\n" +
         line("steps", fmt::format("{} of {}, out of {}; {} to evaluate on", textOf(plan["steps"]),
                                   count(plan["batch_size"], "row"), textOf(plan["train_rows"]),
                                   textOf(plan["eval_rows"]))) +
         line("schedule", fmt::format("{} a step, up to {} in flight",
                                      count(plan["micro_batches"], "micro-batch", "es"),
                                      textOf(plan["in_flight"]))) +
         line("buckets", fmt::to_string(fmt::join(shapes, ", "))) +
         line("route", fmt::to_string(fmt::join(segments, " -> ")));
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
  return noun == nouns.end() ? "sums for the update" : noun->second;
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

std::string printCloud(const Json &cloud, double stepSeconds) {
  const std::map<std::string, std::string> rights{
      {"owner", "owns the data"}, {"shared", "may hold the data"}, {"none", "holds no raw data"}};
  double busy = cloud["busy_seconds_per_step"];
  return fmt::format("Cloud {} ({}, {}, {})\n", textOf(cloud["name"]), textOf(cloud["device"]),
                     cloud["threads"].is_null() ? "every core" : count(cloud["threads"], "thread"),
                     rights.at(cloud["data"])) +
         printVariables("trains", cloud["trained"]) + printVariables("frozen", cloud["frozen"]) +
         printVariables("buffers", cloud["buffers"]) + printReceived(cloud["receives"]) +
         (cloud["mirror_to"].is_null() ? ""
                                       : line("mirrors", "its weights and optimizer state to " +
                                                             textOf(cloud["mirror_to"]))) +
         line("predicted", fmt::format("{} of memory, idle {:.0f}% of the time",
                                       formatBytes(cloud["memory_bytes"]),
                                       std::max(0.0, 100 * (1 - busy / stepSeconds))));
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
  return fmt::format("Link {} - {} ({})\n", ends[0], ends[1], fmt::join(speed, ", ")) +
         line("codecs", fmt::format("{} forward, {} backward", textOf(link["forward"]),
                                    textOf(link["backward"]))) +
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
    if (cloud["data"] == "owner")
      text += " and holds the data";
    else if (!seen.empty())
      text += fmt::format(" and receives {}", fmt::join(seen, ", "));
    if (!cloud["mirror_to"].is_null())
      text += fmt::format("; {} keeps a copy of its checkpoints", textOf(cloud["mirror_to"]));
    text += ".\n";
  }
  for (const Json &link : plan["links"]) {
    const Json &bytes = link["bytes_per_step"];
    text += fmt::format(
        "Link {} - {} carries about {} a step; its codecs are {} forward and {} backward.\n",
        textOf(link["between"][0]), textOf(link["between"][1]),
        formatBytes(bytes[0].get<double>() + bytes[1].get<double>()), textOf(link["forward"]),
        textOf(link["backward"]));
  }
  return text;
}

std::string printText(const Json &plan) {
  double seconds = plan["predicted_seconds_per_step"];
  Texts parts{printTraining(plan)};
  for (const Json &cloud : plan["clouds"])
    parts.push_back(printCloud(cloud, seconds));
  for (const Json &link : plan["links"])
    parts.push_back(printLink(link));
  parts.push_back(fmt::format("Predicted: {} a step, {} in all\n", formatSeconds(Seconds(seconds)),
                              formatSeconds(Seconds(seconds * plan["steps"].get<double>()))));
  return fmt::to_string(fmt::join(parts, "\n"));
}

} // namespace neb::bundle
