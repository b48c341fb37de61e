# The toy jobs serve the runtime's unit tests too.
neb_library(NebToyJob SOURCES HashDevice.cpp Oracle.cpp Simulator.cpp ToyJob.cpp
  LINK NebEngine NebNet GTest::gtest)
target_compile_options(NebToyJob PRIVATE -O1)

neb_test(SimTests SOURCES EngineTest.cpp FaultTest.cpp LINK NebToyJob)
