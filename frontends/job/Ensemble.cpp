// Several [[model]] tables: their keys, and the rules by which they are joined.
#include "frontends/job/Sections.h"
#include "support/Names.h"

namespace neb::job {
namespace {

namespace fs = std::filesystem;

std::map<std::string, std::string> readRenames(Table &table) {
  const Json *value = table.raw("inputs");
  if (value && value->is_object() && std::ranges::all_of(*value, &Json::is_string))
    return value->get<std::map<std::string, std::string>>();
  if (value)
    table.reject("inputs", "a table such as { my_input = \"their_output\" }");
  table.record("inputs", Json::object());
  return {};
}

Member readMember(Table &table, const Job &job) {
  Member member{.name = table.text("name").value_or(""), .position = job.models.size()};
  if (!table.has("name"))
    table.fail("name", "each of several [[model]] needs a name");
  else if (!isPlainName(member.name) || member.name == "neb")
    table.reject("name", "made of letters, digits, _ and -, and other than \"neb\"");
  else if (job.findModel(member.name))
    table.fail("name", fmt::format("two models are named \"{}\"; rename one", member.name));

  if (!table.has("cloud") && job.clouds.size() > 1)
    table.fail("cloud", fmt::format("say in which cloud model \"{}\" runs", member.name));
  std::string only = job.clouds.empty() ? "" : job.clouds[0].name;
  member.cloud = resolveCloud(table, "cloud", table.textOr("cloud", only), job);
  member.data = table.text("data").value_or("");
  member.renames = readRenames(table);

  std::vector<std::string> earlier;
  earlier.reserve(job.models.size());
  for (const Model &model : job.models)
    earlier.push_back(model.member->name);
  for (const std::string &name : table.texts("from")) {
    if (!job.findModel(name))
      table.fail("from", fmt::format("no model \"{}\" is listed before \"{}\"{}", name, member.name,
                                     suggestNearest(name, earlier)));
    else if (std::ranges::count(member.sources, name) == 0)
      member.sources.push_back(name);
  }
  if (!table.has("from") && table.has("inputs"))
    table.fail("inputs", "model.inputs names outputs of the models in model.from; add that key");
  return member;
}

Model readOneOfSeveral(Table table, const fs::path &folder, const Job &job) {
  Model model{.member = readMember(table, job)};
  readModel(table, folder, model);
  if (table.has("low_rank_split"))
    table.fail("low_rank_split", "model.low_rank_split narrows a cut between clouds, and each of "
                                 "several models lies in one cloud; remove it");
  Table train = table.table("train");
  model.optimizer = readOptimizer(train, job.train.optimizer);
  model.optimizer.rateFactor = train.numberOr("learning_rate_factor", 1, kNonNegative);
  return model;
}

Model readOnly(Table table, const fs::path &folder, const Job &job) {
  Model model{.optimizer = job.train.optimizer};
  table.text("name");
  readModel(table, folder, model);
  return model;
}

class EnsembleChecker {
public:
  EnsembleChecker(Table &root, const Job &job) : root(root), job(job) {}

  void run() {
    if (job.train.dataParallel)
      root.fail("train.strategy", "strategy = \"data\" is for a job of one model; remove it");
    if (root.has("partition"))
      root.fail("partition", "each [[model]] names its cloud; remove [partition]");
    for (const Model &model : job.models) {
      checkData(model);
      checkConsumers(model);
      for (const std::string &name : model.member->sources)
        checkFeed(*job.findModel(name), model);
    }
    for (size_t index = 0; index < job.dataSets.size(); ++index)
      checkUsed(index);
    for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
      checkCloud(cloud);
    if (size_t streams = job.model().member->sources.size();
        std::cmp_less(job.train.batchSize, streams))
      root.fail("train.batch_size", fmt::format("train.batch_size counts the rows of all streams, "
                                                "so it must be at least {}",
                                                streams));
  }

private:
  template <typename... Args>
  void fail(const Model &model, std::string_view key, fmt::format_string<Args...> fault,
            Args &&...args) {
    root.fail(model.keyOf(key), fmt::format("model \"{}\" {}", model.member->name,
                                            fmt::format(fault, std::forward<Args>(args)...)));
  }

  const std::string &cloudOf(const Model &model) const {
    return job.clouds[model.member->cloud].name;
  }

  bool streamsToLast(const Model &model) const {
    return model.loss != Loss::None &&
           std::ranges::count(job.model().member->sources, model.member->name) > 0;
  }

  void checkData(const Model &model) {
    const Member &member = *model.member;
    if (member.data.empty()) {
      if (member.sources.empty())
        fail(model, "data", "needs data = \"NAME\" for a [[data]], or from = \"NAME\" for a model");
      return;
    }
    const Data *data = job.findData(member.data);
    if (!data)
      fail(model, "data", "names the data \"{}\", but no [[data]] has that name", member.data);
    else if (data->owner != member.cloud)
      fail(model, "cloud", "runs in cloud \"{}\", but its data lies in \"{}\"; put both in one",
           cloudOf(model), job.clouds[data->owner].name);
  }

  void checkConsumers(const Model &model) {
    auto consumers = std::ranges::count_if(job.models, [&](const Model &other) {
      return std::ranges::count(other.member->sources, model.member->name) > 0;
    });
    if (&model == &job.model() && model.loss == Loss::None)
      fail(model, "loss", "is the last, so it needs a loss");
    else if (&model != &job.model() && consumers != 1)
      fail(model, "name", "must be in the from of exactly one later model, but is in {}",
           consumers);
  }

  void checkFeed(const Model &source, const Model &model) {
    const std::string &name = source.member->name;
    if (source.member->cloud != model.member->cloud &&
        !job.findLink(source.member->cloud, model.member->cloud))
      fail(model, "from", "is fed by \"{}\"; add a [[link]] with between = [\"{}\", \"{}\"]", name,
           cloudOf(source), cloudOf(model));
    if (source.loss == Loss::None) {
      if (model.member->sources.size() > 1)
        fail(model, "from", "has several sources, which take turns, so \"{}\" needs a loss", name);
      return;
    }
    if (&model != &job.model())
      fail(model, "from", "takes a stream from \"{}\", which has a loss, so it must be the last",
           name);
    if (!model.member->data.empty())
      fail(model, "data", "takes a stream from \"{}\", which has a loss, so it can have no data",
           name);
    checkShared(source, model.member->cloud);
  }

  /// What a stream carries has no gradient to pass it off as an activation: it counts as data.
  void checkShared(const Model &source, CloudId reader) {
    const Data *data = source.member->data.empty() ? nullptr : job.findData(source.member->data);
    if (data && data->owner != reader && std::ranges::count(data->sharedWith, reader) == 0)
      root.fail(keyOf(*data, "share_with"),
                fmt::format("cloud \"{0}\" could read the data \"{1}\" from the stream that it "
                            "takes, as token ids are text; allow that with share_with = [\"{0}\"]",
                            job.clouds[reader].name, data->name));
    for (const std::string &name : source.member->sources)
      checkShared(*job.findModel(name), reader);
  }

  std::string keyOf(const Data &data, std::string_view name) const {
    return root.raw("data") && root.raw("data")->is_array()
               ? fmt::format("data.{}.{}", &data - job.dataSets.data(), name)
               : fmt::format("data.{}", name);
  }

  void checkUsed(size_t index) {
    const Data &data = job.dataSets[index];
    auto takes = [&](const Model &model) { return model.member->data == data.name; };
    if (data.name.empty())
      return root.fail(keyOf(data, "name"), "with several [[model]], each data set needs a name");
    if (auto users = std::ranges::count_if(job.models, takes); users != 1)
      return root.fail(keyOf(data, "name"),
                       fmt::format("exactly one [[model]] must have data = \"{}\", but {} do",
                                   data.name, users));
    if (data.weight != 1 && !std::ranges::find_if(job.models, takes)->member->sources.empty())
      root.fail(keyOf(data, "weight"), "this data set is paired with an earlier one, whose weight "
                                       "counts for both; remove this");
  }

  void checkCloud(CloudId id) {
    const Cloud &cloud = job.clouds[id];
    auto isHere = [&](const Model &model) { return model.member->cloud == id; };
    if (std::ranges::none_of(job.models, isHere))
      root.fail(fmt::format("cloud.{}", id),
                fmt::format("no model runs in cloud \"{}\"; remove it", cloud.name));
    if (!cloud.awayAfter)
      return;
    auto refuse = [&](std::string_view why) {
      root.fail(fmt::format("cloud.{}.away_after", id),
                fmt::format("training cannot go on without cloud \"{}\": {}", cloud.name, why));
    };
    for (const Model &model : job.models)
      if (isHere(model) && (!streamsToLast(model) || !model.member->sources.empty()))
        refuse(fmt::format("model \"{}\" does more than stream from its data", model.member->name));
    if (std::ranges::all_of(job.model().member->sources,
                            [&](const std::string &name) { return isHere(*job.findModel(name)); }))
      refuse("no other cloud has a stream");
    auto endsHere = [&](const Link &link) { return link.first == id || link.second == id; };
    if (std::ranges::count_if(job.links, endsHere) > 1)
      refuse("it has several links");
    if (cloud.mirror || std::ranges::count(job.clouds, id, &Cloud::mirror) > 0)
      refuse("it has or keeps a mirror");
  }

  Table &root;
  const Job &job;
};

} // namespace

void readModels(Table &root, const fs::path &folder, Job &job) {
  const Json *value = root.raw("model");
  size_t count = value && value->is_array() ? root.entries("model") : 0;
  if (count <= 1)
    job.models.push_back(
        readOnly(count == 1 ? root.entry("model", 0) : root.table("model"), folder, job));
  while (job.models.size() < count)
    job.models.push_back(readOneOfSeveral(root.entry("model", job.models.size()), folder, job));
}

void checkEnsemble(Table &root, const Job &job) {
  if (job.isEnsemble() && !job.clouds.empty())
    EnsembleChecker(root, job).run();
}

} // namespace neb::job
