neb_library(NebMachine SOURCES Contents.cpp Hardware.cpp LINK NebBackends NebHostSpeed NebProbe)
# They take no time to run, and their JSON templates take long to optimise.
target_compile_options(NebMachine PRIVATE -O0)
