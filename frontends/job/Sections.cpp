// The [model], [data] and [train] tables.
#include "frontends/job/Sections.h"

#include "frontends/job/Tasks.h"
#include "support/Names.h"

#include <fmt/format.h>

#include <cstdlib>

namespace neb::job {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOutputPrefix = "output:";

/// `loss` is a value of `model.loss`, or empty for none.
void adoptLoss(const std::string &loss, Model &model) {
  if (loss.starts_with(kOutputPrefix)) {
    model.loss = Loss::GraphOutput;
    model.lossOutput = loss.substr(kOutputPrefix.size());
  } else if (loss != "cross_entropy") {
    model.loss = loss == "mse" ? Loss::MeanSquaredError : Loss::None;
  }
}

void adoptTask(const Json &declaration, Model &model) {
  adoptLoss(declaration.value("loss", ""), model);
  model.targetsOutput = declaration.value("targets", "");
  model.shiftsLabels = declaration.value("shifts_labels", false);
  model.keepsLogits = declaration.value("keeps_logits", false);
  model.scores = declaration.value("scores", std::vector<std::string>());
  model.classifiesRows = declaration.value("classifies_rows", false);
  model.takesDropout = declaration.value("dropout", true);
}

void readObjective(Table &table, Model &model) {
  std::vector<std::string> tasks;
  for (const auto &[name, declaration] : declaredTasks().items())
    tasks.push_back(name);
  std::string anyTask = fmt::format("one of {}", fmt::join(tasks, ", "));
  model.task = table.text("task").value_or("");
  bool hasTask = declaredTasks().contains(model.task);
  if (!hasTask && !model.task.empty())
    table.reject("task", anyTask, suggestNearest(model.task, tasks));
  std::optional<std::string> loss = table.text("loss");
  model.targetsOutput = table.text("targets").value_or("");
  if (!model.targetsOutput.empty() && !loss.value_or("").starts_with(kOutputPrefix))
    table.fail("targets", "model.targets counts the targets of loss = \"output:NAME\"; remove it");
  if (hasTask && loss) {
    table.fail("loss", "model.task already sets the loss; give either task or loss");
  } else if (hasTask) {
    adoptTask(declaredTasks()[model.task], model);
    if (model.loss == Loss::None && !model.member)
      table.fail("task", "this task has no loss; add a [[model]] that takes its outputs");
  } else if (model.onnxFile.empty()) {
    table.fail(
        loss ? "loss" : "task",
        fmt::format("a Hugging Face model needs model.task, {}; model.loss is for .onnx files",
                    anyTask));
  } else if (!loss && model.member) {
    model.loss = Loss::None;
  } else if (!loss) {
    table.fail("loss", "say what to minimise: model.loss is \"cross_entropy\", \"mse\" or "
                       "\"output:NAME\"");
  } else if ((loss->starts_with(kOutputPrefix) && *loss != kOutputPrefix) ||
             table.choice("loss", {"cross_entropy", "mse", "output:NAME"})) {
    adoptLoss(*loss, model);
  }
}

Lora readLora(Table table) {
  Lora lora;
  lora.rank = table.integerOr("rank", 8, 1, 1 << 16);
  lora.alpha = table.numberOr("alpha", 8, kPositive);
  lora.dropout = table.numberOr("dropout", 0, kBelowOne);
  lora.targets = table.texts("targets");
  lora.alsoTrain = table.texts("also_train");
  return lora;
}

LowRankSplit readLowRankSplit(Table table) {
  if (!table.has("block"))
    table.fail("block", "say where to split, as in low_rank_split = { block = 11, rank = 8 }");
  return {table.integer("block", 1).value_or(0), table.integerOr("rank", 8, 1, 1 << 16)};
}

/// Labels are text, but one that is a number may be written without quotes.
void readLabelValues(Table &table, std::string_view name) {
  const Json *value = table.raw(name);
  if (!value)
    return;
  Json texts = Json::array();
  for (const Json &item : value->is_array() ? *value : Json::array({*value})) {
    if (!item.is_string() && !item.is_number_integer())
      return table.reject(name, "a list of labels, such as [-1] or [\"-\"]");
    texts.push_back(item.is_string() ? item : Json(item.dump()));
  }
  table.record(name, texts);
}

/// The keys that say how text becomes tensors. Python picks their defaults by task and tokenizer.
void checkTextKeys(Table &table, const Data &data) {
  if (table.texts("text").size() > 2)
    table.reject("text", "one column, or two for a pair");
  table.text("label");
  table.texts("label_names");
  table.integer("max_length", 2);
  table.integer("max_target_length", 2);
  table.raw("stride"); // A task's key, but every stored job's hash has it in this place.
  table.text("prefix");
  table.number("mask_probability", kFraction);
  table.text("encoding");
  table.text("source_language");
  table.text("target_language");
  table.flag("skip_broken_rows", false);
  readLabelValues(table, "unlabelled");
  for (std::string_view name : {"text", "label_names", "skip_broken_rows"})
    if (!table.has(name))
      table.record(name, nullptr);
  if (!data.isTensors())
    return;
  std::vector<std::string> names{"text",
                                 "label",
                                 "max_length",
                                 "max_target_length",
                                 "prefix",
                                 "mask_probability",
                                 "encoding",
                                 "source_language",
                                 "target_language",
                                 "skip_broken_rows",
                                 "unlabelled",
                                 "mix"};
  for (const auto &[name, key] : taskKeys("data"))
    names.push_back(name);
  for (const std::string &name : names)
    if (table.has(name))
      table.fail(name, fmt::format("{} is for text, but data.train holds tensors; remove it",
                                   table.keyOf(name)));
}

void readBuckets(Table &table, Data &data) {
  const Json *value = table.raw("buckets");
  if (!value || *value == "auto")
    table.record("buckets", "auto");
  else if (value->is_array())
    data.bucketLengths = table.integers("buckets", 1);
  else if (value->is_number_integer())
    data.bucketCount = table.integer("buckets", 1, 64);
  else
    table.reject("buckets", "\"auto\", a number of buckets or a list of lengths");
}

/// The runtime parses these itself, so that a job file and `neb-run --set` take the same values.
RunSettings readSettings(Table &table) {
  RunSettings settings{.learningRate = 5e-5, .evalAtStart = true};
  for (const std::string &key : runSettingKeys()) {
    const Json *value = table.raw(key);
    if (!value)
      continue;
    std::string text = value->is_string() ? value->get<std::string>() : value->dump();
    if (Status set = setRunSetting(settings, key, text); !set)
      table.fail(key, set.error().message);
  }
  for (const auto &[key, text] : settingsAsText(settings))
    table.record(key, Json::accept(text) ? Json::parse(text) : Json(text));
  return settings;
}

void readEpochs(Table &table, Training &train) {
  train.epochs = table.number("epochs", kPositive);
  if (table.has("steps") && train.epochs)
    table.fail("epochs", "give either train.steps or train.epochs, not both");
  if (table.has("steps"))
    return;
  train.epochs = table.numberOr("epochs", 1, kPositive);
  table.record("steps", nullptr);
}

void readBatching(Table &table, Training &train) {
  train.batchSize = table.integerOr("batch_size", 32, 1, 1 << 24);
  const Json *count = table.raw("micro_batches");
  if (!count || *count == "auto")
    table.record("micro_batches", "auto");
  else if (count->is_number_integer() && *count >= 1 && *count <= train.batchSize)
    train.microBatches = count->get<int64_t>();
  else
    table.reject(
        "micro_batches",
        fmt::format("\"auto\" or a whole number from 1 to batch_size ({})", train.batchSize));
}

} // namespace

/// Leaves `..` alone, since it means something else after a symbolic link.
fs::path resolvePath(const fs::path &folder, const std::string &text) {
  const char *home = std::getenv("HOME");
  fs::path joined =
      text.starts_with("~/") && home ? fs::path(home) / text.substr(2) : folder / text;
  fs::path resolved;
  for (const fs::path &part : joined)
    if (part != "." && !part.empty())
      resolved /= part;
  return resolved;
}

bool isPlainName(std::string_view name) {
  auto isPlain = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '-'; };
  return !name.empty() && name.size() <= 64 && name[0] != '-' && std::ranges::all_of(name, isPlain);
}

Optimizer readOptimizer(Table &table, Optimizer optimizer) {
  const std::vector<std::string_view> names{"adamw", "sgd", "adamw8bit"};
  if (std::optional<size_t> kind = table.choice("optimizer", names))
    optimizer.kind = Optimizer::Kind(*kind);
  bool isSgd = optimizer.kind == Optimizer::Kind::Sgd;
  table.record("optimizer", names[static_cast<size_t>(optimizer.kind)]);
  optimizer.weightDecay = table.numberOr("weight_decay", optimizer.weightDecay, kNonNegative);
  optimizer.decaysBiasesAndNorms =
      table.flag("decay_biases_and_norms", optimizer.decaysBiasesAndNorms);
  optimizer.momentum = table.numberOr("momentum", isSgd ? optimizer.momentum : 0, kBelowOne);
  optimizer.epsilon = table.numberOr("eps", optimizer.epsilon, kPositive);

  Json betas = {optimizer.beta1, optimizer.beta2};
  auto isBeta = [](const Json &beta) { return beta.is_number() && kBelowOne.contains(beta); };
  if (const Json *given = table.raw("betas")) {
    if (given->is_array() && given->size() == 2 && std::ranges::all_of(*given, isBeta))
      betas = *given;
    else
      table.reject("betas", "two numbers of at least 0 and below 1");
  }
  table.record("betas", betas);
  optimizer.beta1 = betas[0];
  optimizer.beta2 = betas[1];

  if (!isSgd && optimizer.momentum != 0)
    table.fail("momentum", fmt::format("{} is for optimizer = \"sgd\"; adamw takes betas",
                                       table.keyOf("momentum")));
  for (std::string_view name : {"betas", "eps"})
    if (isSgd && table.has(name))
      table.fail(name,
                 fmt::format("{} is for optimizer = \"adamw\"; remove it", table.keyOf(name)));
  return optimizer;
}

void readModel(Table &table, const fs::path &folder, Model &model) {
  if (!table.has("source"))
    table.fail("source", "the job needs model.source: a hub name, a Hugging Face folder or an "
                         ".onnx file");
  if (fs::path path = readSource(table, "source", folder); path.extension() == ".onnx")
    model.onnxFile = path;
  readObjective(table, model);
  readSource(table, "tokenizer", folder);
  table.raw("adapter_width"); // A task's key, but every stored job's hash has it in this place.
  readTaskKeys(table, "model", {&model, 1});

  if (table.text("revision") && !model.onnxFile.empty())
    table.fail("revision", "model.revision is for hub models, not .onnx files; remove it");
  model.startsAtRandom = table.choiceOrFirst<bool>("init", {"pretrained", "random"});
  if (model.startsAtRandom && !model.onnxFile.empty())
    table.fail("init", "an .onnx file does not say how to draw its weights; export an untrained "
                       "model and remove model.init");

  model.freeze = table.texts("freeze");
  if (table.raw("lora"))
    model.lora = readLora(table.table("lora"));
  if (std::optional<Lora> adapter = readAdapter(table, folder, model))
    model.lora = adapter;
  if (table.texts("special_tokens").empty())
    table.record("special_tokens", nullptr);
  else if (!model.onnxFile.empty() || model.member)
    table.fail("special_tokens", "model.special_tokens is for a job of one Hugging Face model");
  if (std::optional<size_t> choice = table.choice("quantize", {"int8", "int4"}))
    model.quantizedBits = *choice == 0 ? 8 : 4;
  if (std::optional<size_t> choice = table.choice("shared_initializers", {"tie", "split"}))
    model.sharedInitializers = SharedInitializers(*choice);
  if (table.raw("low_rank_split"))
    model.lowRankSplit = readLowRankSplit(table.table("low_rank_split"));
}

Data readData(Table table, const fs::path &folder, const Job &job) {
  Data data;
  data.name = table.text("name").value_or("");
  if (data.name.find_first_of(".=") != std::string::npos)
    table.reject("name", "without . or =, so that --set can name it");
  else if (job.isEnsemble() && !isPlainName(data.name) && table.has("name"))
    table.reject("name", "made of letters, digits, _ and -");
  data.weight = table.number("weight", {.least = 1e-6, .most = 1e6}).value_or(1);
  if (table.has("weight") && !job.isEnsemble())
    table.fail("weight", "data.weight mixes the streams of several [[model]]; remove it");
  readRowSources(table, folder, data);
  checkTextKeys(table, data);
  readTaskKeys(table, "data", job.models);
  readBuckets(table, data);

  // A model's data lies in that model's cloud.
  CloudId usual = 0;
  for (const Model &model : job.models)
    if (model.member && model.member->data == data.name && !data.name.empty())
      usual = model.member->cloud;
  std::string usualName = job.clouds.empty() ? "" : job.clouds[usual].name;
  data.holders = {table.textOr("cloud", usualName)};
  data.owner = resolveCloud(table, "cloud", data.holders[0], job);
  for (const std::string &name : table.texts("share_with")) {
    data.sharedWith.push_back(resolveCloud(table, "share_with", name, job));
    data.holders.push_back(name);
  }
  data.trusted = table.texts("trust");
  for (const std::string &name : data.trusted)
    resolveCloud(table, "trust", name, job);
  return data;
}

Training readTraining(Table table) {
  Training train;
  train.settings = readSettings(table);
  readEpochs(table, train);
  readBatching(table, train);
  train.optimizer = readOptimizer(table, {});
  train.precision = table.choiceOrFirst<Precision>("precision", {"fp32", "tf32", "bf16", "int8"});
  train.dropout = table.flag("dropout", true);
  train.shuffle = table.flag("shuffle", true);
  train.seed = table.integerOr("seed", 0, 0, std::numeric_limits<int64_t>::max());
  train.dataParallel = readStrategy(table);
  return train;
}

} // namespace neb::job
