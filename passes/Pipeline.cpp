#include "passes/Pipeline.h"

#include "passes/Passes.h"
#include "passes/inputs/Passes.h"
#include "passes/rewrite/Passes.h"
#include "passes/simplify/Passes.h"

#include <mlir/Transforms/Passes.h>

namespace neb {

#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

/// Leaves the graphs that the planner must see.
static void buildPreparation(mlir::OpPassManager &passes) {
  // First, while each index still stands as the model's author wrote it. An input's limit spares
  // its lookups a check in every step.
  passes.addPass(createBoundInputsPass());
  passes.addPass(createCheckIndicesPass());
  // Rewrites and gradient rules look for whole layers, which exporters write as loose ops.
  buildSimplifyPipeline(passes);
  buildRewritePipeline(passes);
  passes.addPass(createAttachLossPass());
  // Again for the loss's labels, and before new masks hide which inputs reach which tables.
  passes.addPass(createBoundInputsPass());
  passes.addPass(createDrawMasksPass());
  // The loss has dropped the outputs that nobody reads, and the cuts must see the work that is
  // left.
  passes.addPass(createHoistSlicesPass());
  passes.addPass(createSplitDevicesPass());
}

void buildBatchingPipeline(mlir::OpPassManager &passes) {
  buildPreparation(passes);
  passes.addPass(createChooseMicroBatchesPass());
}

void buildPipeline(mlir::OpPassManager &passes) {
  buildPreparation(passes);

  // Only the forward pass is placed. Gradients then follow their ops and reverse their transfers,
  // so saved activations never cross a link.
  passes.addPass(createPlanPass());
  passes.addPass(createPlacePass());
  passes.addPass(createInsertTransfersPass());
  // After placement, so that no cut falls between two chunks.
  passes.addPass(createChunkLogitsPass());
  passes.addPass(createDifferentiatePass());
  passes.addPass(createRecomputePass());
  passes.addPass(createAddUpdatePass());
  // Gradient rules know only f32, and the products within codecs must keep it.
  passes.addPass(createLowerPrecisionPass());

  // After differentiation, so that gradients pass straight through codecs and take their own.
  passes.addPass(createCompressPass());

  // Until now a rewrite could have merged ops of different clouds. Stages are isolated.
  passes.addPass(createOutlineStagesPass());
  passes.addPass(mlir::createCSEPass());
  passes.addPass(createSchedulePass());

  // Last, so that it checks what will run and trusts no pass.
  passes.addPass(createVerifyPlacementPass());
}

void registerPasses() {
  registerSimplifyPasses();
  registerInputPasses();
  registerRewritePasses();
  registerTrainingPasses();
  mlir::registerCSEPass();
  mlir::PassPipelineRegistration<>("neb-pipeline", "Turns a job's forward graphs into stages",
                                   buildPipeline);
}

} // namespace neb
