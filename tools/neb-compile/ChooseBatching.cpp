#include "tools/neb-compile/ChooseBatching.h"

#include "passes/Pipeline.h"

#include <mlir/IR/Verifier.h>

using namespace mlir;

namespace neb {
namespace {

Attribute describe(mlir::Builder attributes, const job::Batching &batching) {
  SmallVector<double> tokens, shares;
  for (const job::Bucket &bucket : batching.buckets) {
    tokens.push_back(
        plan::countTokens(bucket.rows, llvm::to_vector(llvm::make_second_range(bucket.axes))));
    shares.push_back(bucket.share);
  }
  return attributes.getDictionaryAttr({
      {"micro_batches", attributes.getI64IntegerAttr(batching.microBatches)},
      {"tokens", attributes.getDenseF64ArrayAttr(tokens)},
      {"shares", attributes.getDenseF64ArrayAttr(shares)},
  });
}

} // namespace

Result<ChosenBatching> chooseBatching(MLIRContext &context, Diagnostics &diagnostics,
                                      const job::Job &job, const job::ModelSource &model,
                                      const job::Manifest &data) {
  NEB_ASSIGN(std::vector<job::Batching> batchings, job::listBatchings(job, model.inputs, data));
  if (batchings.size() == 1)
    return ChosenBatching{batchings.front()};

  job::Batching sample = batchings.back();
  sample.buckets = {sample.buckets.back()};
  NEB_ASSIGN(OwningOpRef<ModuleOp> module, job::buildModule(context, job, model, &data, sample));
  NEB_TRY(diagnostics.check(verify(*module)));
  auto schedule = findOp<ScheduleOp>(*module);
  mlir::Builder attributes(&context);
  schedule->setAttr(plan::kBatchingsAttr, attributes.getArrayAttr(llvm::map_to_vector(
                                              batchings, std::bind_front(describe, attributes))));
  PassManager passes(&context);
  passes.enableVerifier(false);
  buildBatchingPipeline(passes);
  NEB_TRY(diagnostics.check(passes.run(*module)));
  return ChosenBatching{
      *std::ranges::find(batchings, schedule.getMicroBatches(), &job::Batching::microBatches),
      plan::readAlternatives(schedule)};
}

} // namespace neb
