// The parts of the CUDA driver, cuBLAS, cuDNN and NCCL that Nebula calls. They are declared here so
// that every build can run GPUs, with or without the toolkit; a test holds them to NVIDIA's
// headers.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>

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
using Dnn = struct OpaqueDnn *;
using Descriptor = void *; ///< Of cuDNN.
using Communicator = struct OpaqueCommunicator *;
struct UniqueId {
  char bytes[128];
};
/// How `ncclConfig_t` starts. NCCL reads `size` bytes, and has defaults for the rest.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
  int cgaClusterSize = INT_MIN; ///< Unset.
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
  X(kOnlyFullSums, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, 16)

#define NEB_NCCL_CONSTANTS(X)                                                                      \
  X(kNcclInvalidUsage, ncclInvalidUsage, 5)                                                        \
  X(kNcclInProgress, ncclInProgress, 7)                                                            \
  X(kNcclBytes, ncclUint8, 1)                                                                      \
  X(kNcclF32, ncclFloat32, 7)                                                                      \
  X(kNcclSum, ncclSum, 0)

/// Types, functions, the types of attributes, and then each kind of descriptor with its attributes.
#define NEB_CUDNN_CONSTANTS(X)                                                                     \
  X(kF32, CUDNN_DATA_FLOAT, 0)                                                                     \
  X(kI32, CUDNN_DATA_INT32, 4)                                                                     \
  X(kBf16, CUDNN_DATA_BFLOAT16, 9)                                                                 \
  X(kBool, CUDNN_DATA_BOOLEAN, 11)                                                                 \
  X(kAdd, CUDNN_POINTWISE_ADD, 0)                                                                  \
  X(kSub, CUDNN_POINTWISE_SUB, 9)                                                                  \
  X(kMul, CUDNN_POINTWISE_MUL, 1)                                                                  \
  X(kDiv, CUDNN_POINTWISE_DIV, 6)                                                                  \
  X(kExp, CUDNN_POINTWISE_EXP, 13)                                                                 \
  X(kLog, CUDNN_POINTWISE_LOG, 15)                                                                 \
  X(kTanh, CUDNN_POINTWISE_TANH_FWD, 101)                                                          \
  X(kGreater, CUDNN_POINTWISE_CMP_GT, 302)                                                         \
  X(kAtLeast, CUDNN_POINTWISE_CMP_GE, 303)                                                         \
  X(kIndex, CUDNN_POINTWISE_GEN_INDEX, 501)                                                        \
  X(kSelect, CUDNN_POINTWISE_BINARY_SELECT, 601)                                                   \
  X(kSum, CUDNN_REDUCE_TENSOR_ADD, 0)                                                              \
  X(kMax, CUDNN_REDUCE_TENSOR_MAX, 3)                                                              \
  X(kUsualHeuristics, CUDNN_HEUR_MODE_A, 3)                                                        \
  X(kNondeterministic, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, 4)                                   \
  X(kAsHandle, CUDNN_TYPE_HANDLE, 0)                                                               \
  X(kAsType, CUDNN_TYPE_DATA_TYPE, 1)                                                              \
  X(kAsBool, CUDNN_TYPE_BOOLEAN, 2)                                                                \
  X(kAsInteger, CUDNN_TYPE_INT64, 3)                                                               \
  X(kAsPointer, CUDNN_TYPE_VOID_PTR, 6)                                                            \
  X(kAsHeuristics, CUDNN_TYPE_HEUR_MODE, 8)                                                        \
  X(kAsNote, CUDNN_TYPE_NUMERICAL_NOTE, 11)                                                        \
  X(kAsFunction, CUDNN_TYPE_POINTWISE_MODE, 14)                                                    \
  X(kAsDescriptor, CUDNN_TYPE_BACKEND_DESCRIPTOR, 15)                                              \
  X(kAsReduction, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, 18)                                          \
  X(kAsText, CUDNN_TYPE_CHAR, 24)                                                                  \
  X(kTensor, CUDNN_BACKEND_TENSOR_DESCRIPTOR, 17)                                                  \
  X(kTensorAlignment, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 900)                                       \
  X(kTensorType, CUDNN_ATTR_TENSOR_DATA_TYPE, 901)                                                 \
  X(kTensorShape, CUDNN_ATTR_TENSOR_DIMENSIONS, 902)                                               \
  X(kTensorStrides, CUDNN_ATTR_TENSOR_STRIDES, 903)                                                \
  X(kTensorId, CUDNN_ATTR_TENSOR_UNIQUE_ID, 906)                                                   \
  X(kTensorIsVirtual, CUDNN_ATTR_TENSOR_IS_VIRTUAL, 907)                                           \
  X(kTensorIsByValue, CUDNN_ATTR_TENSOR_IS_BY_VALUE, 908)                                          \
  X(kFunction, CUDNN_BACKEND_POINTWISE_DESCRIPTOR, 0)                                              \
  X(kFunctionMode, CUDNN_ATTR_POINTWISE_MODE, 0)                                                   \
  X(kFunctionType, CUDNN_ATTR_POINTWISE_MATH_PREC, 1)                                              \
  X(kFunctionAxis, CUDNN_ATTR_POINTWISE_AXIS, 9)                                                   \
  X(kMapOp, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, 13)                                      \
  X(kMapOpFunction, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, 750)                             \
  X(kMapOpFirst, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, 751)                                        \
  X(kMapOpSecond, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, 752)                                       \
  X(kMapOpThird, CUDNN_ATTR_OPERATION_POINTWISE_TDESC, 758)                                        \
  X(kMapOpResult, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, 753)                                       \
  X(kProduct, CUDNN_BACKEND_MATMUL_DESCRIPTOR, 18)                                                 \
  X(kProductType, CUDNN_ATTR_MATMUL_COMP_TYPE, 1500)                                               \
  X(kProductOp, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, 19)                                     \
  X(kProductOpProduct, CUDNN_ATTR_OPERATION_MATMUL_DESC, 1523)                                     \
  X(kProductOpLhs, CUDNN_ATTR_OPERATION_MATMUL_ADESC, 1520)                                        \
  X(kProductOpRhs, CUDNN_ATTR_OPERATION_MATMUL_BDESC, 1521)                                        \
  X(kProductOpResult, CUDNN_ATTR_OPERATION_MATMUL_CDESC, 1522)                                     \
  X(kReduction, CUDNN_BACKEND_REDUCTION_DESCRIPTOR, 21)                                            \
  X(kReductionKind, CUDNN_ATTR_REDUCTION_OPERATOR, 1600)                                           \
  X(kReductionType, CUDNN_ATTR_REDUCTION_COMP_TYPE, 1601)                                          \
  X(kReduceOp, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, 22)                                   \
  X(kReduceOpReduction, CUDNN_ATTR_OPERATION_REDUCTION_DESC, 1612)                                 \
  X(kReduceOpInput, CUDNN_ATTR_OPERATION_REDUCTION_XDESC, 1610)                                    \
  X(kReduceOpResult, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, 1611)                                   \
  X(kViewOp, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, 31)                                       \
  X(kViewOpInput, CUDNN_ATTR_OPERATION_RESHAPE_XDESC, 2200)                                        \
  X(kViewOpResult, CUDNN_ATTR_OPERATION_RESHAPE_YDESC, 2201)                                       \
  X(kGraph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, 15)                                           \
  X(kGraphHandle, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, 800)                                           \
  X(kGraphOps, CUDNN_ATTR_OPERATIONGRAPH_OPS, 801)                                                 \
  X(kCard, CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, 38)                                                \
  X(kCardJson, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, 2702)                                    \
  X(kAdvice, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, 4)                                               \
  X(kAdviceMode, CUDNN_ATTR_ENGINEHEUR_MODE, 200)                                                  \
  X(kAdviceGraph, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, 201)                                      \
  X(kAdviceCard, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, 204)                                            \
  X(kAdviceConfigs, CUDNN_ATTR_ENGINEHEUR_RESULTS, 202)                                            \
  X(kConfig, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 3)                                                \
  X(kConfigEngine, CUDNN_ATTR_ENGINECFG_ENGINE, 300)                                               \
  X(kEngine, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 2)                                                   \
  X(kEngineNotes, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, 1303)                                          \
  X(kPlan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, 5)                                             \
  X(kPlanHandle, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, 400)                                            \
  X(kPlanCard, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, 407)                                          \
  X(kPlanConfig, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, 401)                                     \
  X(kPlanWorkspaceBytes, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 402)                            \
  X(kCall, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, 16)                                              \
  X(kCallIds, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, 1000)                                            \
  X(kCallAddresses, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, 1001)                                   \
  X(kCallWorkspace, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, 1003)

#define NEB_DEFINE_CONSTANT(name, theirs, value) constexpr int name = value;
NEB_CUDA_CONSTANTS(NEB_DEFINE_CONSTANT)
NEB_NCCL_CONSTANTS(NEB_DEFINE_CONSTANT)
namespace dnn {
NEB_CUDNN_CONSTANTS(NEB_DEFINE_CONSTANT)
} // namespace dnn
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
  X(cublasSetMathMode, , int(Blas, int))                                                           \
  X(cublasGemmEx, ,                                                                                \
    int(Blas, int, int, int, int, int, const void *, const void *, int, int, const void *, int,    \
        int, const void *, void *, int, int, int, int))                                            \
  X(cublasGemmStridedBatchedEx, ,                                                                  \
    int(Blas, int, int, int, int, int, const void *, const void *, int, int, long long,            \
        const void *, int, int, long long, const void *, void *, int, int, long long, int, int,    \
        int))

#define NEB_CUDNN_FUNCTIONS(X)                                                                     \
  X(cudnnGetVersion, , size_t())                                                                   \
  X(cudnnGetErrorString, , const char *(int))                                                      \
  X(cudnnGetLastErrorString, , void(char *, size_t))                                               \
  X(cudnnCreate, , int(Dnn *))                                                                     \
  X(cudnnDestroy, , int(Dnn))                                                                      \
  X(cudnnSetStream, , int(Dnn, Stream))                                                            \
  X(cudnnBackendCreateDescriptor, , int(int, Descriptor *))                                        \
  X(cudnnBackendDestroyDescriptor, , int(Descriptor))                                              \
  X(cudnnBackendSetAttribute, , int(Descriptor, int, int, int64_t, const void *))                  \
  X(cudnnBackendGetAttribute, , int(Descriptor, int, int, int64_t, int64_t *, void *))             \
  X(cudnnBackendFinalize, , int(Descriptor))                                                       \
  X(cudnnBackendExecute, , int(Dnn, Descriptor, Descriptor))

#define NEB_NCCL_FUNCTIONS(X)                                                                      \
  X(ncclGetErrorString, , const char *(int))                                                       \
  X(ncclGetLastError, , const char *(Communicator))                                                \
  X(ncclGetUniqueId, , int(UniqueId *))                                                            \
  X(ncclCommInitRankConfig, , int(Communicator *, int, UniqueId, int, NcclConfig *))               \
  X(ncclCommAbort, , int(Communicator))                                                            \
  X(ncclCommGetAsyncError, , int(Communicator, int *))                                             \
  X(ncclGroupStart, , int())                                                                       \
  X(ncclGroupEnd, , int())                                                                         \
  X(ncclAllReduce, , int(const void *, void *, size_t, int, int, Communicator, Stream))            \
  X(ncclBroadcast, , int(const void *, void *, size_t, int, int, Communicator, Stream))            \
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
struct DnnFunctions {
  NEB_CUDNN_FUNCTIONS(NEB_DECLARE_MEMBER)
};
struct NcclFunctions {
  NEB_NCCL_FUNCTIONS(NEB_DECLARE_MEMBER)
};
#undef NEB_DECLARE_MEMBER

} // namespace neb::cuda::api
