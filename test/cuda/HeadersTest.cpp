// Holds Nebula's declarations of CUDA's interfaces to NVIDIA's own headers.
#include "backends/cuda/runtime/Api.h"

#include <string_view>
#include <type_traits>

// These rename functions by macros, so they must come after Api.h.
#include <cublas_v2.h>
#include <cuda.h>
#if __has_include(<cudnn_graph.h>)
#include <cudnn_graph.h>
#endif
#if __has_include(<nccl.h>)
#include <nccl.h>
#endif

namespace neb::cuda::api {
namespace {

/// Our name for one of NVIDIA's types.
template <typename T>
struct Ours : std::type_identity<T> {};
template <typename T>
  requires(std::is_enum_v<T> && sizeof(T) == sizeof(int))
struct Ours<T> : std::type_identity<int> {};
template <typename T>
using OurName = typename Ours<T>::type;
template <typename T>
struct Ours<T *> : std::type_identity<OurName<T> *> {};
template <typename Result, typename... Arguments>
struct Ours<Result(Arguments...)> : std::type_identity<OurName<Result>(OurName<Arguments>...)> {};

#define NEB_SAME_TYPE(theirs, ours)                                                                \
  template <>                                                                                      \
  struct Ours<theirs> : std::type_identity<ours> {};                                               \
  static_assert(sizeof(theirs) == sizeof(ours) && alignof(theirs) == alignof(ours))
// NOLINTBEGIN(bugprone-sizeof-expression)
NEB_SAME_TYPE(CUcontext, Context);
NEB_SAME_TYPE(CUstream, Stream);
NEB_SAME_TYPE(CUevent, Event);
NEB_SAME_TYPE(CUmodule, Module);
NEB_SAME_TYPE(CUfunction, Function);
NEB_SAME_TYPE(CUgraph, Graph);
NEB_SAME_TYPE(CUgraphExec, GraphExec);
NEB_SAME_TYPE(cublasHandle_t, Blas);
#ifdef NCCL_MAJOR
NEB_SAME_TYPE(ncclComm_t, Communicator);
NEB_SAME_TYPE(ncclUniqueId, UniqueId);
template <>
struct Ours<ncclConfig_t> : std::type_identity<NcclConfig> {};
constexpr ncclConfig_t kTheirConfig = NCCL_CONFIG_INITIALIZER;
static_assert(kTheirConfig.magic == NcclConfig().magic &&
              kTheirConfig.cgaClusterSize == NcclConfig().cgaClusterSize &&
              offsetof(ncclConfig_t, blocking) == offsetof(NcclConfig, blocking) &&
              offsetof(ncclConfig_t, minCTAs) == sizeof(NcclConfig));
#endif
#ifdef CUDNN_MAJOR
NEB_SAME_TYPE(cudnnHandle_t, Dnn);
#endif
// NOLINTEND(bugprone-sizeof-expression)

// For C++, the header overloads the products with an older form. These bind to the library's own.
// NOLINTBEGIN(readability-identifier-naming)
[[maybe_unused]] constexpr cublasStatus_t (&cublasGemmEx)(
    cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void *, const void *,
    cudaDataType, int, const void *, cudaDataType, int, const void *, void *, cudaDataType, int,
    cublasComputeType_t, cublasGemmAlgo_t) = ::cublasGemmEx;
[[maybe_unused]] constexpr cublasStatus_t (&cublasGemmStridedBatchedEx)(
    cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void *, const void *,
    cudaDataType, int, long long, const void *, cudaDataType, int, long long, const void *, void *,
    cudaDataType, int, long long, int, cublasComputeType_t,
    cublasGemmAlgo_t) = ::cublasGemmStridedBatchedEx;
// NOLINTEND(readability-identifier-naming)

#define NEB_TEXT(expanded) #expanded
#define NEB_TEXT_OF(name) NEB_TEXT(name)
#define NEB_CHECK_FUNCTION(name, suffix, ...)                                                      \
  static_assert(std::string_view(NEB_TEXT_OF(name)) == #name #suffix);                             \
  static_assert(std::is_same_v<OurName<std::remove_reference_t<decltype(name)>>, __VA_ARGS__>);
NEB_DRIVER_FUNCTIONS(NEB_CHECK_FUNCTION)
NEB_BLAS_FUNCTIONS(NEB_CHECK_FUNCTION)
#define NEB_CHECK_CONSTANT(name, theirs, value) static_assert((value) == static_cast<int>(theirs));
NEB_CUDA_CONSTANTS(NEB_CHECK_CONSTANT)
#ifdef NCCL_MAJOR
NEB_NCCL_FUNCTIONS(NEB_CHECK_FUNCTION)
NEB_NCCL_CONSTANTS(NEB_CHECK_CONSTANT)
#endif
#ifdef CUDNN_MAJOR
NEB_CUDNN_FUNCTIONS(NEB_CHECK_FUNCTION)
// cuDNN 9 marks its handle's attributes as old, and its own front end still sets them.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
NEB_CUDNN_CONSTANTS(NEB_CHECK_CONSTANT)
#endif

} // namespace
} // namespace neb::cuda::api
