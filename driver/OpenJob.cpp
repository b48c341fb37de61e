#include "driver/OpenJob.h"

#include "driver/ThisMachine.h"
#include "frontends/job/Parts.h"
#include "frontends/job/TensorData.h"

#include <fmt/format.h>

namespace neb {
namespace {

namespace fs = std::filesystem;

/// For each model, the value that an option of the form [NAME=]VALUE gives it, or nothing.
Result<std::vector<std::string>> byModel(const job::Job &job, std::string_view option,
                                         std::span<const std::string> given) {
  std::vector<std::string> values(job.models.size());
  for (const std::string &text : given) {
    auto [name, value] = llvm::StringRef(text).split('=');
    if (!job.isEnsemble())
      values[0] = text;
    else if (const job::Model *model = job.findModel(name); model && !value.empty())
      values[model->member->position] = value.str();
    else
      return badInput("{} {}: the job has several models; write NAME=FILE with the name of one",
                      option, text);
  }
  return values;
}

/// Two models that say what their ids mean must say the same.
Status checkDenotations(const job::Job &job, const OpenModels &models) {
  for (auto [spec, model] : llvm::zip(job.models, models)) {
    for (const std::string &name :
         spec.member ? spec.member->sources : std::vector<std::string>()) {
      const std::vector<OnnxPort> &outputs =
          models[job.findModel(name)->member->position]->outputs();
      for (const OnnxPort &input : model->inputs()) {
        auto output =
            std::ranges::find(outputs, spec.member->outputFor(input.name), &OnnxPort::name);
        if (output != outputs.end() && !input.denotation.empty() && !output->denotation.empty() &&
            input.denotation != output->denotation)
          return badInput("{}: model \"{}\" reads \"{}\" as {}, but \"{}\" writes it as {}; models "
                          "that exchange token ids need one vocabulary",
                          job.where(spec.keyOf("from")), spec.member->name, input.name,
                          input.denotation, name, output->denotation);
      }
    }
  }
  return {};
}

Result<std::vector<fs::path>> findDataFolders(const job::Job &job, const JobOptions &options) {
  bool isOne = job.dataSets.size() == 1;
  if (!isOne && !options.dataFolder.empty())
    return badInput("--data: the job has several data sets; give each its folder with --set "
                    "data.NAME.prepared=DATA");
  std::vector<fs::path> folders;
  for (auto [index, data] : llvm::enumerate(job.dataSets)) {
    folders.push_back(options.dataFolder.empty() ? data.prepared : options.dataFolder);
    if (folders.back().empty() && !data.isTensors())
      return badInput("{}: data.train is not .safetensors, so it must be prepared first; run "
                      "`nebula compile`, or give the output of `nebula prepare` {}",
                      job::withDataSet(job, index).where("data.train"),
                      isOne ? "with --data" : "in this data set's key prepared");
  }
  return folders;
}

/// The export has them under the names of their variables, and they say what `lora` adapts.
Result<std::shared_ptr<const SafetensorsFile>> openAdapter(job::Lora &lora,
                                                           const fs::path &exported) {
  NEB_ASSIGN(SafetensorsFile file,
             SafetensorsFile::open(exported.parent_path() / "adapter.safetensors"));
  for (const auto &[name, tensor] : file.tensors())
    if (std::string weight = name.substr(0, name.rfind('.'));
        !llvm::is_contained(lora.targets, weight))
      lora.targets.push_back(weight);
  return std::make_shared<const SafetensorsFile>(std::move(file));
}

} // namespace

Result<OpenModels> openModels(const job::Job &job, const JobOptions &options) {
  NEB_ASSIGN(auto exports, byModel(job, "--onnx", options.onnxFiles));
  NEB_ASSIGN(auto folders, byModel(job, "--checkpoint", options.checkpoints));
  NEB_ASSIGN(auto hubModels, byModel(job, "--hub", options.hubModels));
  OpenModels models;
  for (auto [spec, exported, folder, hub] : llvm::zip(job.models, exports, folders, hubModels)) {
    fs::path file = exported.empty() ? spec.onnxFile : fs::path(exported);
    auto [repository, commit] = llvm::StringRef(hub).rsplit('@');
    std::string place = job.where(spec.keyOf("source"));
    if (file.empty())
      return badInput("{}: model.source is a Hugging Face model, which must be exported first; run "
                      "`nebula compile`, or give its export with --onnx",
                      place);
    Result<OnnxModel> model = OnnxModel::open(file, {folder, repository.str(), commit.str()});
    if (!model)
      return job::blame(place, model.error());
    models.push_back(std::make_shared<OnnxModel>(std::move(*model)));
  }
  NEB_TRY(checkDenotations(job, models));
  return models;
}

Result<OpenJob> OpenJob::open(const JobOptions &options, const fs::path &output) {
  NEB_ASSIGN(job::Job job, job::readJob(options.file, options.overrides));
  job.isRehearsal = options.isRehearsal;
  NEB_ASSIGN(OpenModels models, openModels(job, options));
  NEB_ASSIGN(std::vector<fs::path> dataFolders, findDataFolders(job, options));
  assumeSpeeds(job, options.earlierPlan.empty() && !output.empty() ? output / "plan.json"
                                                                   : options.earlierPlan);
  std::shared_ptr<const SafetensorsFile> adapter;
  if (std::optional<job::Lora> &lora = job.models[0].lora; lora && lora->continuesAdapter) {
    NEB_ASSIGN(adapter, openAdapter(*lora, options.onnxFiles[0]));
  }
  return OpenJob{std::move(job), std::move(models), std::move(dataFolders), options.fetchesWeights,
                 adapter};
}

OpenJob OpenJob::select(job::Job part) const {
  OpenJob selected{.job = std::move(part), .fetchesWeights = fetchesWeights, .adapter = adapter};
  for (const job::Model &model : selected.job.models)
    selected.models.push_back(models[model.member ? model.member->position : 0]);
  for (const job::Data &data : selected.job.dataSets)
    selected.dataFolders.push_back(dataFolders[job.findData(data.name) - job.dataSets.data()]);
  return selected;
}

std::vector<fs::path> OpenJob::files() const {
  std::vector<fs::path> paths;
  if (adapter)
    paths.push_back(adapter->path());
  for (const auto &model : models)
    llvm::append_range(paths, model->files());
  for (auto [data, folder] : llvm::zip(job.dataSets, dataFolders)) {
    if (folder.empty()) {
      llvm::append_range(paths, llvm::concat<const fs::path>(data.train, data.eval));
      continue;
    }
    paths.push_back(folder / job::kManifestFile);
    if (Result<job::Manifest> manifest = job::readManifest(folder))
      for (const job::Split *split : manifest->splits())
        paths.push_back(folder / split->file);
  }
  return paths;
}

Result<job::Manifest> OpenJob::describeData(size_t index) const {
  if (dataFolders[index].empty())
    return job::describeTensors(job::withDataSet(job, index));
  NEB_ASSIGN(job::Manifest manifest, job::readManifest(dataFolders[index]));
  // The folder may be a cache, so an error names the user's own file first.
  auto blame = [](job::Split &split, std::span<const fs::path> files) {
    if (!files.empty())
      split.origin = fmt::format("{}, prepared as {}", files[0].string(), split.origin);
  };
  blame(manifest.train, job.dataSets[index].train);
  if (manifest.eval)
    blame(*manifest.eval, job.dataSets[index].eval);
  return manifest;
}

bundle::ModelValues OpenJob::values() const {
  auto modelOf = [whole = *this](llvm::StringRef scope) {
    const job::Model *model = whole.job.findModel(scope);
    return whole.models[model ? model->member->position : 0];
  };
  return {[=](llvm::StringRef scope, llvm::StringRef name) -> const WeightSource * {
            const OnnxVariable *variable = modelOf(scope)->findVariable(name);
            return variable && variable->source ? &*variable->source : nullptr;
          },
          [=](llvm::StringRef scope, llvm::StringRef name, const ByteSink &sink) {
            return modelOf(scope)->streamVariable(name.str(), sink);
          },
          adapter};
}

} // namespace neb
