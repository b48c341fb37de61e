find_package(tomlplusplus REQUIRED)

neb_library(NebJob SOURCES Document.cpp Job.cpp Sections.cpp Table.cpp Topology.cpp
  LINK NebSupport tomlplusplus::tomlplusplus)
# Reading a job takes no time, and optimising its JSON templates takes long.
target_compile_options(NebJob PRIVATE -O0)
