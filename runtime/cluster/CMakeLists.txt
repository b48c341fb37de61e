neb_library(NebCluster SOURCES MpiCluster.cpp MpiCollectives.cpp Rank.cpp Watchdog.cpp
  LINK NebEngine NebEventLoop ${CMAKE_DL_LIBS})
target_compile_definitions(NebCluster PRIVATE NEBULA_VERSION="${PROJECT_VERSION}")

# Only Open MPI's header is needed here. The library is loaded when a bundle asks for it.
find_path(OPEN_MPI_INCLUDE_DIR mpi.h PATH_SUFFIXES openmpi openmpi-${CMAKE_SYSTEM_PROCESSOR})
if(OPEN_MPI_INCLUDE_DIR)
  target_include_directories(NebCluster SYSTEM PRIVATE ${OPEN_MPI_INCLUDE_DIR})
  target_sources(NebCluster PRIVATE OpenMpi.cpp)
else()
  message(STATUS "Open MPI's mpi.h was not found: neb-run will refuse devices and replicas")
  target_sources(NebCluster PRIVATE NoMpi.cpp)
endif()
