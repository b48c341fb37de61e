#include "driver/ChooseBatching.h"

#include "passes/Pipeline.h"
#include "passes/analysis/Rows.h"
#include "passes/plan/Terms.h"

#include <mlir/IR/Verifier.h>

using namespace mlir;

namespace neb {
namespace {

void offer(ModuleOp module, const job::Batching &batching) {
  SmallVector<double> tokens, shares;
  for (const job::Bucket &bucket : batching.buckets) {
    tokens.push_back(
        plan::countTokens(bucket.rows, llvm::to_vector(llvm::make_second_range(bucket.axes))));
    shares.push_back(bucket.share);
  }
  auto ops = OpBuilder::atBlockEnd(module.getBody());
  BatchingOp::create(ops, module.getLoc(), batching.microBatches, tokens, shares);
}

/// Hugging Face's models treat their rows apart, and their losses are ours.
bool hasOwnGraph(const job::Job &job) {
  return llvm::any_of(job.models, [](const job::Model &model) { return !model.onnxFile.empty(); });
}

RowUse analyze(const job::Job &job, GraphOp graph) {
  Value loss;
  if (job.model().needsExactRows())
    loss = graph.findOutput(job.model().lossOutput).getValue();
  return analyzeRows(graph, loss && sizeOf(loss) == 1 ? loss : Value());
}

std::optional<std::string> explain(const RowUse &use) {
  if (use.fault == RowUse::Fault::None)
    return std::nullopt;
  auto node = use.culprit->getLoc()->findInstanceOf<NameLoc>();
  return fmt::format("{}{}",
                     use.fault == RowUse::Fault::MixesRows
                         ? "the model does not treat its rows independently"
                         : "the model's loss is not one mean over rows or targets",
                     node ? fmt::format(" (see node \"{}\")", node.getName().str()) : "");
}

/// Imports `bucket` for a whole batch and for other rows, if the model takes those.
Result<std::optional<std::string>> findWhyWhole(MLIRContext &context, const job::Job &job,
                                                const job::ModelSource &model,
                                                const job::Manifest &data, job::Bucket bucket) {
  bool isFixed =
      llvm::any_of(model.inputs, [](const auto &input) { return input.shape[0].size.has_value(); });
  auto import = [&](int64_t rows) {
    bucket.rows = rows;
    return job::buildModule(context, job, model, &data, {rows, 1, {bucket}});
  };
  int64_t rows = isFixed ? bucket.rows : std::min(job.train.batchSize, data.train.rows);
  if (rows == 1 || !hasOwnGraph(job))
    return std::nullopt;
  NEB_ASSIGN(OwningOpRef<ModuleOp> whole, import(rows));
  RowUse use = analyze(job, findOp<GraphOp>(*whole));
  if (isFixed || use.fault != RowUse::Fault::None)
    return explain(use);

  Result<OwningOpRef<ModuleOp>> other = import(rows == 2 ? 3 : 2);
  RowUse otherUse = other ? analyze(job, findOp<GraphOp>(**other)) : RowUse();
  if (otherUse.fault != RowUse::Fault::None)
    return explain(otherUse);
  if (!other || !use.computesAlike(otherUse))
    return "the model computes with the number of its rows, other than to take a mean";
  return std::nullopt;
}

} // namespace

std::optional<std::string> explainWholeBatch(const job::Job &job, GraphOp graph) {
  return hasOwnGraph(job) && graph.getRows() > 1 ? explain(analyze(job, graph)) : std::nullopt;
}

Result<ChosenBatching> chooseBatching(MLIRContext &context, Diagnostics &diagnostics,
                                      const job::Job &job, const job::ModelSource &model,
                                      const job::Manifest &data) {
  NEB_ASSIGN(std::vector<job::Batching> batchings,
             job::listBatchings(job, model.inputs, data, model.microBatchFactor));
  NEB_ASSIGN(std::optional<std::string> why,
             findWhyWhole(context, job, model, data, batchings.back().buckets.back()));
  if (why) {
    NEB_ASSIGN(job::Batching whole, job::keepBatchWhole(job, model.inputs, data, *why));
    if (!job.train.microBatches)
      diagnostics.warn(*why + ", so each batch runs whole, as one micro-batch; that takes more "
                              "memory, and the clouds of a pipeline wait for each other");
    return ChosenBatching{whole};
  }
  if (batchings.size() == 1)
    return ChosenBatching{batchings.front()};

  job::Batching sample = batchings.back();
  sample.buckets = {sample.buckets.back()};
  NEB_ASSIGN(OwningOpRef<ModuleOp> module, job::buildModule(context, job, model, &data, sample));
  NEB_TRY(diagnostics.check(verify(*module)));
  for (const job::Batching &batching : batchings)
    offer(*module, batching);
  PassManager passes(&context);
  passes.enableVerifier(false);
  buildBatchingPipeline(passes);
  NEB_TRY(diagnostics.check(passes.run(*module)));
  int64_t chosen = findOp<ScheduleOp>(*module).getMicroBatches();
  return ChosenBatching{*std::ranges::find(batchings, chosen, &job::Batching::microBatches),
                        std::move(module)};
}

} // namespace neb
