neb_library(NebFixtures SOURCES Fixtures.cpp LINK NebSupport)

# The toy jobs serve the runtime's unit tests and the fuzzers too.
neb_library(NebToyJob SOURCES HashDevice.cpp Oracle.cpp Simulator.cpp ToyGraphs.cpp ToyJob.cpp
  LINK NebFixtures NebEngine NebNet GTest::gtest)
target_compile_options(NebToyJob PRIVATE -O1)

neb_test(SimTests
  SOURCES CarryOverTest.cpp DivergenceTest.cpp EngineTest.cpp FaultTest.cpp PredictionTest.cpp
          SitesTest.cpp SourcesTest.cpp
  LINK NebSimulation NebToyJob)
