// model.adapter: a PEFT adapter, whose own settings take the place of model.lora.
#include "frontends/job/Sections.h"
#include "support/Files.h"

#include <cmath>

namespace neb::job {
namespace {

/// Settings of PEFT that change what a layer computes, or give layers ranks of their own.
constexpr std::array kVariants = {
    "use_dora",          "rank_pattern",      "alpha_pattern",
    "lora_bias",         "target_parameters", "trainable_token_indices",
    "layer_replication", "use_qalora",        "alora_invocation_tokens"};

Result<Lora> parseAdapter(const Json &config) {
  if (!config.is_object() || !config.contains("peft_type"))
    return badInput("is not a file that PEFT wrote");
  if (config["peft_type"] != "LORA")
    return badInput("is of the kind {}, and only LORA can be trained on",
                    config["peft_type"].dump());
  for (const char *key : kVariants)
    if (Json value = config.value(key, Json()); !value.empty() && value != false)
      return badInput("has {} = {}, and only plain LoRA can be trained on; merge it with "
                      "`merge_and_unload`, and give the result as model.source",
                      key, value.dump());
  Json rank = config.value("r", Json()), alpha = config.value("lora_alpha", Json()),
       dropout = config.value("lora_dropout", Json(0));
  if (!rank.is_number_integer() || rank < 1 || rank > 1 << 16 || !alpha.is_number() || alpha <= 0 ||
      !dropout.is_number() || !kBelowOne.contains(dropout))
    return badInput("needs a valid r, lora_alpha and lora_dropout");
  // Rank-stabilised LoRA divides by the rank's root.
  double factor = config.value("use_rslora", Json()) == true ? std::sqrt(rank.get<double>()) : 1;
  return Lora{.rank = rank,
              .alpha = alpha.get<double>() * factor,
              .dropout = dropout,
              .continuesAdapter = true};
}

} // namespace

std::optional<Lora> readAdapter(Table &table, const std::filesystem::path &folder,
                                const Model &model) {
  std::optional<std::string> name = table.text("adapter");
  if (!name)
    return std::nullopt;
  std::filesystem::path path = resolvePath(folder, *name), file = path / "adapter_config.json";
  table.record("adapter", path.string());
  if (table.has("lora"))
    table.fail("lora", "the adapter has its own rank, alpha and targets; remove model.lora");
  if (!model.onnxFile.empty() || model.startsAtRandom || model.member)
    table.fail("adapter", "model.adapter is for a job of one pretrained Hugging Face model");
  Result<std::string> text = readFile(file, 1 << 24);
  if (!text) {
    table.fail("adapter", text.error().message + "; name a folder that PEFT or Nebula wrote");
    return std::nullopt;
  }
  Result<Lora> lora = parseAdapter(Json::parse(*text, nullptr, false));
  if (!lora) {
    table.fail("adapter", fmt::format("{}: {}", file.string(), lora.error().message));
    return std::nullopt;
  }
  table.record("lora", {{"rank", lora->rank},
                        {"alpha", lora->alpha},
                        {"dropout", lora->dropout},
                        {"targets", Json::array()},
                        {"also_train", Json::array()}});
  return *lora;
}

} // namespace neb::job
