#include "passes/Pipeline.h"

#include "passes/Passes.h"

#include "passes/simplify/Passes.h"

#include <mlir/Transforms/Passes.h>

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_LOWERPARTSPASS
#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

namespace {

/// Leaves the graphs that the planner must see.
void buildPreparation(OpPassManager &passes) {
  // First, while each index still stands as the model's author wrote it. An input's limit spares
  // its lookups a check in every step.
  passes.addPass(createBoundInputsPass());
  passes.addPass(createCheckIndicesPass());
  // Rewrites and gradient rules look for whole layers, which exporters write as loose ops.
  buildSimplifyPipeline(passes);
  // The split first, so that LoRA leaves the new factors to train in full. Both before dropout is
  // taken out of the evaluation graphs, since LoRA adds some.
  passes.addPass(createLowRankSplitPass());
  passes.addPass(createLoraPass());
  passes.addPass(createAttachLossPass());
  // Again for the loss's labels, and before new masks hide which inputs reach which tables.
  passes.addPass(createBoundInputsPass());
  passes.addPass(createDrawMasksPass());
  // The loss has dropped the outputs that nobody reads, and the cuts must see the work and the
  // memory that are left.
  passes.addPass(createHoistSlicesPass());
  passes.addPass(createChooseStoragePass());
}

void buildPartPipeline(OpPassManager &passes) {
  buildPreparation(passes);
  // Only the forward pass is placed. Gradients then follow their ops and reverse their transfers,
  // so saved activations never cross a link.
  passes.addPass(createPlanPass());
  passes.addPass(createPlacePass());
  passes.addPass(createInsertTransfersPass());
  // After placement, so that no cut falls between two chunks.
  passes.addPass(createChunkLogitsPass());
  passes.addPass(createDifferentiatePass());
  passes.addPass(createSaveSoftmaxPass());
  passes.addPass(createRecomputePass());
  passes.addPass(createAddUpdatePass());
  // Gradient rules know only f32, and the products within codecs must keep it.
  passes.addPass(createLowerPrecisionPass());
  // After differentiation, so that gradients pass straight through codecs and take their own.
  passes.addPass(createCompressPass());
  // A survey must compute just what its graph does, so it is a copy of the finished one.
  passes.addPass(createAddSurveysPass());
  // Until now a rewrite could have merged ops of different devices. Stages are isolated.
  passes.addPass(createOutlineStagesPass());
  passes.addPass(createCSEPass());
  passes.addPass(createSchedulePass());
}

struct LowerParts : impl::LowerPartsPassBase<LowerParts> {
  LowerParts() { buildPartPipeline(passes); }

  void getDependentDialects(DialectRegistry &registry) const override {
    passes.getDependentDialects(registry);
  }

  void runOnOperation() override {
    SmallVector<ModuleOp> parts(getOperation().getOps<ModuleOp>());
    if (parts.empty())
      parts.push_back(getOperation());
    for (ModuleOp part : parts)
      if (failed(runPipeline(passes, part)))
        return signalPassFailure();
  }

  OpPassManager passes{ModuleOp::getOperationName()};
};

} // namespace

void buildBatchingPipeline(OpPassManager &passes) {
  buildPreparation(passes);
  passes.addPass(createChooseMicroBatchesPass());
}

void buildPipeline(OpPassManager &passes) {
  passes.addPass(createLowerPartsPass());
  passes.addPass(createLinkPartsPass());
  passes.addPass(createExchangeUpdatesPass());
  // What follows depends on a cloud's hardware, and changes nothing that another cloud or a
  // checkpoint sees. So a run may go on with other replicas.
  passes.addPass(createDigestPass());
  passes.addPass(createSplitBackwardPass());
  passes.addPass(createSliceUpdatePass());
  passes.addPass(createFitToDevicesPass());
  // Last, so that it checks what will run and trusts no pass.
  passes.addPass(createVerifyPlacementPass());
}

void registerPasses() {
  registerSimplifyPasses();

  registerTrainingPasses();
  registerCSEPass();
  PassPipelineRegistration<>("neb-pipeline", "Turns a job's forward graphs into stages",
                             buildPipeline);
}

} // namespace neb
