find_package(tomlplusplus REQUIRED)

# The tasks' declarations become one string, so that the compiler reads a job without Python.
file(GLOB declarations CONFIGURE_DEPENDS ../python/nebula/tasks/*.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${declarations})
foreach(declaration IN LISTS declarations)
  file(READ ${declaration} text)
  string(APPEND tasks "${text}\n")
endforeach()
file(CONFIGURE OUTPUT Tasks.inc CONTENT "R\"toml(@tasks@)toml\"\n" @ONLY)

set(readers Adapter.cpp DataParallel.cpp Document.cpp Ensemble.cpp IdleKeys.cpp Job.cpp KeepBest.cpp
  LeaveOut.cpp Manifest.cpp Planning.cpp Sections.cpp Sources.cpp Table.cpp Tasks.cpp Topology.cpp)
neb_library(NebJob SOURCES ${readers} Batching.cpp DataChecks.cpp Parts.cpp TensorData.cpp
  LINK NebSettings NebTraits tomlplusplus::tomlplusplus)
# The readers take no time to run, and their JSON templates take long to optimise.
set_source_files_properties(${readers} PROPERTIES COMPILE_OPTIONS -O0)

neb_library(NebJobModule MLIR SOURCES JobBuilder.cpp JobModule.cpp Joining.cpp LINK NebJob NebIR)
