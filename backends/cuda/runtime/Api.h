// The parts of the CUDA driver, cuBLAS and NCCL that Nebula calls. They are declared here so that
// every build can run GPUs, with or without the toolkit; a test holds them to NVIDIA's headers.
#pragma once

#include <cstddef>

namespace neb::cuda::api {

using Pointer = unsigned long long; ///< In the device's memory.
using Context = struct OpaqueContext *;
using Stream = struct OpaqueStream *;
using Event = struct OpaqueEvent *;
using Module = struct OpaqueModule *;
using Function = struct OpaqueFunction *;
using Graph = struct OpaqueGraph *;
using GraphExec = struct OpaqueGraphExec *;
using Blas = struct OpaqueBlas *;
using Communicator = struct OpaqueCommunicator *;
struct UniqueId {
  char bytes[128];
};

/// Each has our name, NVIDIA's, and its value.
#define NEB_CUDA_CONSTANTS(X)                                                                      \
  X(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                                                     \
  X(kStubLibrary, CUDA_ERROR_STUB_LIBRARY, 34)                                                     \
  X(kNoDevice, CUDA_ERROR_NO_DEVICE, 100)                                                          \
  X(kNotReady, CUDA_ERROR_NOT_READY, 600)                                                          \
  X(kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                            \
  X(kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                            \
  X(kNonBlocking, CU_STREAM_NON_BLOCKING, 1)                                                       \
  X(kWithoutTiming, CU_EVENT_DISABLE_TIMING, 2)                                                    \
  X(kErrorLog, CU_JIT_ERROR_LOG_BUFFER, 5)                                                         \
  X(kErrorLogBytes, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, 6)                                         \
  X(kMostSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                          \
  X(kCaptureThisThread, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                                    \
  X(kBlasOutOfMemory, CUBLAS_STATUS_ALLOC_FAILED, 3)                                               \
  X(kPlain, CUBLAS_OP_N, 0)                                                                        \
  X(kTransposed, CUBLAS_OP_T, 1)                                                                   \
  X(kRealF32, CUDA_R_32F, 0)                                                                       \
  X(kRealF64, CUDA_R_64F, 1)                                                                       \
  X(kRealBf16, CUDA_R_16BF, 14)                                                                    \
  X(kComputeF32, CUBLAS_COMPUTE_32F, 68)                                                           \
  X(kComputeF64, CUBLAS_COMPUTE_64F, 70)                                                           \
  X(kComputeTf32, CUBLAS_COMPUTE_32F_FAST_TF32, 77)                                                \
  X(kAnyAlgorithm, CUBLAS_GEMM_DEFAULT, -1)                                                        \
  X(kNcclBytes, ncclUint8, 1)                                                                      \
  X(kNcclF32, ncclFloat32, 7)                                                                      \
  X(kNcclSum, ncclSum, 0)

#define NEB_DEFINE_CONSTANT(name, theirs, value) constexpr int name = value;
NEB_CUDA_CONSTANTS(NEB_DEFINE_CONSTANT)
#undef NEB_DEFINE_CONSTANT

/// Each has its name, the suffix of its symbol, and its type. An `int` result is zero for success.
#define NEB_DRIVER_FUNCTIONS(X)                                                                    \
  X(cuInit, , int(unsigned))                                                                       \
  X(cuGetErrorName, , int(int, const char **))                                                     \
  X(cuGetErrorString, , int(int, const char **))                                                   \
  X(cuDriverGetVersion, , int(int *))                                                              \
  X(cuDeviceGetCount, , int(int *))                                                                \
  X(cuDeviceGet, , int(int *, int))                                                                \
  X(cuDeviceGetName, , int(char *, int, int))                                                      \
  X(cuDeviceGetAttribute, , int(int *, int, int))                                                  \
  X(cuDevicePrimaryCtxRetain, , int(Context *, int))                                               \
  X(cuDevicePrimaryCtxRelease, _v2, int(int))                                                      \
  X(cuCtxSetCurrent, , int(Context))                                                               \
  X(cuMemGetInfo, _v2, int(size_t *, size_t *))                                                    \
  X(cuMemAlloc, _v2, int(Pointer *, size_t))                                                       \
  X(cuMemFree, _v2, int(Pointer))                                                                  \
  X(cuMemHostAlloc, , int(void **, size_t, unsigned))                                              \
  X(cuMemFreeHost, , int(void *))                                                                  \
  X(cuMemsetD8Async, , int(Pointer, unsigned char, size_t, Stream))                                \
  X(cuMemcpyHtoDAsync, _v2, int(Pointer, const void *, size_t, Stream))                            \
  X(cuMemcpyDtoHAsync, _v2, int(void *, Pointer, size_t, Stream))                                  \
  X(cuStreamCreate, , int(Stream *, unsigned))                                                     \
  X(cuStreamDestroy, _v2, int(Stream))                                                             \
  X(cuStreamQuery, , int(Stream))                                                                  \
  X(cuStreamSynchronize, , int(Stream))                                                            \
  X(cuStreamWaitEvent, , int(Stream, Event, unsigned))                                             \
  X(cuStreamBeginCapture, _v2, int(Stream, int))                                                   \
  X(cuStreamEndCapture, , int(Stream, Graph *))                                                    \
  X(cuEventCreate, , int(Event *, unsigned))                                                       \
  X(cuEventDestroy, _v2, int(Event))                                                               \
  X(cuEventRecord, , int(Event, Stream))                                                           \
  X(cuEventSynchronize, , int(Event))                                                              \
  X(cuModuleLoadDataEx, , int(Module *, const void *, unsigned, int *, void **))                   \
  X(cuModuleUnload, , int(Module))                                                                 \
  X(cuModuleGetFunction, , int(Function *, Module, const char *))                                  \
  X(cuFuncSetAttribute, , int(Function, int, int))                                                 \
  X(cuLaunchKernel, ,                                                                              \
    int(Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,    \
        void **, void **))                                                                         \
  X(cuGraphInstantiateWithFlags, , int(GraphExec *, Graph, unsigned long long))                    \
  X(cuGraphLaunch, , int(GraphExec, Stream))                                                       \
  X(cuGraphDestroy, , int(Graph))                                                                  \
  X(cuGraphExecDestroy, , int(GraphExec))

#define NEB_BLAS_FUNCTIONS(X)                                                                      \
  X(cublasGetStatusString, , const char *(int))                                                    \
  X(cublasCreate, _v2, int(Blas *))                                                                \
  X(cublasDestroy, _v2, int(Blas))                                                                 \
  X(cublasSetStream, _v2, int(Blas, Stream))                                                       \
  X(cublasSetWorkspace, _v2, int(Blas, void *, size_t))                                            \
  X(cublasGemmEx, ,                                                                                \
    int(Blas, int, int, int, int, int, const void *, const void *, int, int, const void *, int,    \
        int, const void *, void *, int, int, int, int))                                            \
  X(cublasGemmStridedBatchedEx, ,                                                                  \
    int(Blas, int, int, int, int, int, const void *, const void *, int, int, long long,            \
        const void *, int, int, long long, const void *, void *, int, int, long long, int, int,    \
        int))

#define NEB_NCCL_FUNCTIONS(X)                                                                      \
  X(ncclGetErrorString, , const char *(int))                                                       \
  X(ncclGetLastError, , const char *(Communicator))                                                \
  X(ncclGetUniqueId, , int(UniqueId *))                                                            \
  X(ncclCommInitRank, , int(Communicator *, int, UniqueId, int))                                   \
  X(ncclCommAbort, , int(Communicator))                                                            \
  X(ncclCommGetAsyncError, , int(Communicator, int *))                                             \
  X(ncclGroupStart, , int())                                                                       \
  X(ncclGroupEnd, , int())                                                                         \
  X(ncclAllReduce, , int(const void *, void *, size_t, int, int, Communicator, Stream))            \
  X(ncclAllGather, , int(const void *, void *, size_t, int, Communicator, Stream))

template <typename Signature>
using PointerTo = Signature *;

#define NEB_DECLARE_MEMBER(name, suffix, ...) PointerTo<__VA_ARGS__> name = nullptr;
struct DriverFunctions {
  NEB_DRIVER_FUNCTIONS(NEB_DECLARE_MEMBER)
};
struct BlasFunctions {
  NEB_BLAS_FUNCTIONS(NEB_DECLARE_MEMBER)
};
struct NcclFunctions {
  NEB_NCCL_FUNCTIONS(NEB_DECLARE_MEMBER)
};
#undef NEB_DECLARE_MEMBER

} // namespace neb::cuda::api
