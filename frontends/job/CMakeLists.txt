find_package(tomlplusplus REQUIRED)

set(readers DataParallel.cpp Document.cpp Ensemble.cpp IdleKeys.cpp Job.cpp Manifest.cpp Planning.cpp
  Sections.cpp Table.cpp Topology.cpp)
neb_library(NebJob SOURCES ${readers} Batching.cpp DataChecks.cpp Parts.cpp TensorData.cpp
  LINK NebSettings tomlplusplus::tomlplusplus)
# The readers take no time to run, and their JSON templates take long to optimise.
set_source_files_properties(${readers} PROPERTIES COMPILE_OPTIONS -O0)

neb_library(NebJobModule MLIR SOURCES JobModule.cpp Joining.cpp LINK NebJob NebIR)
