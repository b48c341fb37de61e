# The test double takes the names of CUDA's libraries, in a folder of its own. A program
# runs on it only if its search path names that folder.
set(folder ${PROJECT_BINARY_DIR}/test/cuda-double)
file(GLOB sources CONFIGURE_DEPENDS double/*.cpp)
add_library(CudaDouble SHARED ${sources})
target_link_libraries(CudaDouble PUBLIC NebIncludes Threads::Threads)
set_target_properties(CudaDouble PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${folder})
file(MAKE_DIRECTORY ${folder})
foreach(name libcublas.so.12 libcublas.so.13 libcudnn.so.9 libnccl.so.2)
  file(CREATE_LINK libcuda.so.1 ${folder}/${name} SYMBOLIC)
endforeach()

neb_test(CudaTests MLIR SOURCES DeviceTest.cpp DoubleTest.cpp LINK NebConformance CudaDouble)
# This kind of search path goes before LD_LIBRARY_PATH, which may name the real libraries.
target_link_options(CudaTests PRIVATE LINKER:--disable-new-dtags)

find_path(CUDA_HEADERS cublas_api.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(CUDA_HEADERS)
  # It holds only static assertions, so to build it is to run it.
  neb_library(CudaHeadersTest SOURCES HeadersTest.cpp)
  target_include_directories(CudaHeadersTest SYSTEM PRIVATE ${CUDA_HEADERS})
endif()

# These let the real cuDNN compile a program's attention on a machine without a GPU.
add_executable(neb-offer-to-cudnn OfferToCudnn.cpp)
target_link_libraries(neb-offer-to-cudnn PRIVATE NebCudaRuntime)
set_target_properties(neb-offer-to-cudnn PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/bin)
add_library(CudaLoader SHARED Loader.cpp)
set_target_properties(CudaLoader PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/cuda-loader)
