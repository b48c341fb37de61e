#include "tools/neb-compile/OpenJob.h"

#include "frontends/job/DataChecks.h"
#include "frontends/job/JobModule.h"
#include "frontends/job/TensorData.h"
#include "passes/rewrite/Attributes.h"
#include "tools/neb-compile/ChooseBatching.h"
#include "tools/neb-compile/ThisMachine.h"

#include <fmt/format.h>
#include <mlir/IR/Verifier.h>

using namespace mlir;

namespace neb {
namespace {

namespace fs = std::filesystem;

void declareVariables(const OnnxModel &model, ModuleOp module) {
  model.declareVariables(module);
  SymbolTable symbols(module);
  for (const OnnxVariable &variable : model.variables())
    if (variable.isFresh)
      symbols.lookup(variable.name)->setAttr(kFreshAttr, UnitAttr::get(module.getContext()));
}

job::ModelSource describeModel(const OnnxModel &model, bool dropout) {
  job::ModelSource source;
  for (const OnnxPort &port : model.inputs()) {
    source.inputs.push_back({port.name, port.dtype});
    for (const OnnxAxis &axis : port.shape)
      source.inputs.back().shape.push_back({axis.size, axis.symbol});
  }
  for (const OnnxPort &port : model.outputs())
    source.outputs.push_back(port.name);
  source.declareVariables = [&model](ModuleOp module) { declareVariables(model, module); };
  source.importGraph = [&model, dropout](ModuleOp module, StringRef name,
                                         const std::map<std::string, int64_t> &axisSizes,
                                         const std::string &output) {
    return model.importGraph(module, name,
                             {.axisSizes = axisSizes, .dropout = dropout, .outputs = {output}});
  };
  return source;
}

/// Exporters merge weights that are equal, and fresh biases and norms always are. Matrices are
/// seldom equal by chance, so where the job does not say, any such matrix is taken as a real tie.
void settleSharedInitializers(const job::Job &job, OnnxModel &model, Diagnostics &diagnostics) {
  const std::vector<SharedInitializer> &shared = model.sharedInitializers();
  if (shared.empty())
    return;
  bool splits = llvm::none_of(model.variables(), [&](const OnnxVariable &variable) {
    return variable.spec.shape.size() > 1 &&
           std::ranges::count(shared, variable.name, &SharedInitializer::name) > 0;
  });
  if (job.model.sharedInitializers) {
    splits = job.model.sharedInitializers == job::SharedInitializers::Split;
  } else {
    std::vector<std::string> groups;
    for (const SharedInitializer &weight : llvm::ArrayRef(shared).take_front(3))
      groups.push_back(weight.name + " = " + weight.aliases.front() +
                       (weight.aliases.size() > 1 ? " = ..." : ""));
    diagnostics.warn(fmt::format(
        "the model stores some weights once under several names ({}{}), as exporters do both for "
        "tied weights and for equal ones; they train {}, unless model.shared_initializers = \"{}\"",
        fmt::join(groups, ", "), shared.size() > groups.size() ? ", ..." : "",
        splits ? "separately" : "as one", splits ? "tie" : "split"));
  }
  if (splits)
    model.splitSharedInitializers();
}

bool hasDropout(ModuleOp module) {
  return llvm::any_of(module.getOps<GraphOp>(), [](GraphOp graph) {
    InputOp keys = graph.findInput(kRowKeysInput);
    return keys && !keys->use_empty();
  });
}

} // namespace

Result<OnnxModel> openModel(const job::Job &job, const JobOptions &options) {
  fs::path onnxFile = options.onnxFile.empty() ? job.model.onnxFile : options.onnxFile;
  if (onnxFile.empty())
    return badInput("{}: model.source is a Hugging Face model, which must be exported first; run "
                    "`nebula compile`, or give its export with --onnx",
                    job.where("model.source"));
  Result<OnnxModel> model = OnnxModel::open(onnxFile);
  if (!model)
    return job::blame(job.where("model.source"), model.error());
  return model;
}

Result<OpenJob> OpenJob::open(const JobOptions &options, const fs::path &output) {
  NEB_ASSIGN(job::Job job, job::readJob(options.file, options.overrides));
  NEB_ASSIGN(OnnxModel model, openModel(job, options));
  fs::path dataFolder = options.dataFolder.empty() ? job.data.prepared : options.dataFolder;
  if (dataFolder.empty() && !job.data.isTensors())
    return badInput("{}: data.train is not .safetensors, so it must be prepared first; run "
                    "`nebula compile`, or give the output of `nebula prepare` with --data",
                    job.where("data.train"));
  assumeSpeeds(job, options.earlierPlan.empty() && !output.empty() ? output / "plan.json"
                                                                   : options.earlierPlan);
  return OpenJob{std::move(job), std::move(model), dataFolder};
}

std::vector<fs::path> OpenJob::files() const {
  std::vector<fs::path> paths = model.files();
  if (dataFolder.empty()) {
    llvm::append_range(paths, llvm::concat<const fs::path>(job.data.train, job.data.eval));
    return paths;
  }
  paths.push_back(dataFolder / job::kManifestFile);
  if (Result<job::Manifest> manifest = job::readManifest(dataFolder))
    for (const job::Split *split : manifest->splits())
      paths.push_back(dataFolder / split->file);
  return paths;
}

Result<job::Manifest> OpenJob::describeData() const {
  if (dataFolder.empty())
    return job::describeTensors(job);
  NEB_ASSIGN(job::Manifest manifest, job::readManifest(dataFolder));
  // The folder may be a cache, so an error names the user's own file first.
  auto blame = [](job::Split &split, std::span<const fs::path> files) {
    if (!files.empty())
      split.origin = fmt::format("{}, prepared as {}", files[0].string(), split.origin);
  };
  blame(manifest.train, job.data.train);
  if (manifest.eval)
    blame(*manifest.eval, job.data.eval);
  return manifest;
}

Result<ImportedJob> OpenJob::import(MLIRContext &context, Diagnostics &diagnostics,
                                    const job::Manifest &data) {
  settleSharedInitializers(job, model, diagnostics);
  job::ModelSource source = describeModel(model, job.train.dropout);
  NEB_TRY(job::checkShapes(source.inputs, data));
  ImportedJob imported;
  NEB_ASSIGN(ChosenBatching choice, chooseBatching(context, diagnostics, job, source, data));
  imported.batching = choice.batching;
  NEB_ASSIGN(imported.module, job::buildModule(context, job, source, data, imported.batching));
  NEB_TRY(diagnostics.check(verify(*imported.module)));
  plan::addAlternatives(findOp<ScheduleOp>(*imported.module), choice.alternatives);
  if (job.train.dropout && !job.model.onnxFile.empty() && !hasDropout(*imported.module))
    diagnostics.warn("the model has no dropout in training mode, so it trains without; "
                     "train.dropout = false says that this is meant");
  return imported;
}

} // namespace neb
