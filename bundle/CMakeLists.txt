# The plan takes no time to print, and its JSON templates take long to optimise.
neb_library(NebPlan SOURCES PlanJson.cpp PlanText.cpp LINK NebJob)
target_compile_options(NebPlan PRIVATE -O0)

neb_library(NebBundle MLIR
  SOURCES Bundle.cpp CloudProgram.cpp Keyring.cpp OutputFolder.cpp Weights.cpp
  LINK NebFormat NebIR NebPlan NebSvd)
