// A double of cuBLAS, after the sections of its manual on cublasGemmEx and
// cublasGemmStridedBatchedEx. Matrices are column-major.
#include "test/cuda/double/Arithmetic.h"
#include "test/cuda/double/Card.h"

#include <cstring>

namespace neb::fake {

using namespace cuda::api;

namespace {

constexpr int kInvalidValue = 7, kNotSupported = 15;

struct Handle {
  Stream stream = nullptr;
  Pointer workspace = 0;
  size_t workspaceBytes = 0;
};

size_t widthOf(int type) { return type == kRealF64 ? 8 : type == kRealF32 ? 4 : 2; }

/// op(X) of the manual, which has `rows` and `columns`.
struct Matrices {
  const void *start;
  int type;
  int operation;
  int rows, columns, leading;
  long long stride;

  bool isValid() const {
    return (operation == kPlain || operation == kTransposed) && rows >= 0 && columns >= 0 &&
           leading >= std::max(1, operation == kPlain ? rows : columns) && stride >= 0 &&
           reinterpret_cast<Pointer>(start) % widthOf(type) == 0;
  }

  Pointer addressOf(int batch, int64_t row, int64_t column) const {
    int64_t offset = operation == kPlain ? row + column * leading : column + row * leading;
    return reinterpret_cast<Pointer>(start) + (batch * stride + offset) * widthOf(type);
  }

  /// Row by row.
  std::vector<double> read(int batch, bool asTf32) const {
    std::vector<double> values;
    for (int row = 0; row < rows; ++row)
      for (int column = 0; column < columns; ++column) {
        uint64_t bits = 0;
        std::memcpy(&bits, card().memory.at(addressOf(batch, row, column), widthOf(type)),
                    widthOf(type));
        auto single = std::bit_cast<float>(uint32_t(type == kRealBf16 ? bits << 16 : bits));
        values.push_back(type == kRealF64 ? std::bit_cast<double>(bits)
                         : asTf32         ? roundToTf32(single)
                                          : single);
      }
    return values;
  }

  void write(int batch, int row, int column, double value) const {
    auto single = std::bit_cast<uint32_t>(static_cast<float>(value));
    single = type == kRealBf16 ? roundToBf16(static_cast<float>(value)) : single;
    std::memcpy(card().memory.at(addressOf(batch, row, column), widthOf(type)),
                type == kRealF64 ? static_cast<void *>(&value) : &single, widthOf(type));
  }
};

struct Product {
  Matrices a, b, c;
  int batches;
  int compute;
  double alpha = 0, beta = 0;

  /// The rows of the manual's table that the double has.
  bool isSupported() const {
    if (a.type == kRealBf16 && b.type == kRealBf16 && c.type == kRealBf16)
      return compute == kComputeF32;
    if (a.type != b.type || c.type != (compute == kComputeF64 ? kRealF64 : kRealF32))
      return false;
    if (compute == kComputeF32)
      return a.type == kRealF32 || a.type == kRealBf16;
    return (compute == kComputeTf32 || compute == kComputeF64) && a.type == c.type;
  }

  /// The card computes all elements at once, so no result may lie on another or on an operand.
  void checkOverlap() const {
    RaceDetector races(false);
    for (int batch = 0; batch < batches; ++batch)
      for (const Matrices *matrices : {&a, &b, &c})
        for (int row = 0; row < matrices->rows; ++row)
          for (int column = 0; column < matrices->columns; ++column)
            if (Pointer address = matrices->addressOf(batch, row, column); matrices == &c)
              races.write(address, 1, {static_cast<uint32_t>(batch) + 1});
            else
              races.read(address, 1, {0});
  }

  void run() const {
    checkOverlap();
    for (int batch = 0; batch < batches; ++batch) {
      std::vector<double> left = a.read(batch, compute == kComputeTf32);
      std::vector<double> right = b.read(batch, compute == kComputeTf32);
      std::vector<double> old = c.read(batch, false);
      for (int row = 0; row < c.rows; ++row)
        for (int column = 0; column < c.columns; ++column) {
          double sum = 0;
          for (int k = 0; k < a.columns; ++k) {
            sum += left[row * a.columns + k] * right[k * c.columns + column];
            sum = compute == kComputeF64 ? sum : static_cast<float>(sum);
          }
          // "If beta==0, C does not have to be a valid input."
          c.write(batch, row, column,
                  alpha * sum + (beta == 0 ? 0 : beta * old[row * c.columns + column]));
        }
    }
  }
};

} // namespace

// NOLINTBEGIN(readability-identifier-naming)
NEB_BLAS_FUNCTIONS(NEB_EXPORT)
extern "C" {

const char *cublasGetStatusString(int status) {
  return status == kInvalidValue ? "an unsupported value or parameter was passed to the function"
                                 : "the requested functionality is not supported";
}

int cublasCreate_v2(Blas *handle) {
  auto lock = enter();
  return *handle = create<Blas>(Handle()), 0;
}

int cublasDestroy_v2(Blas handle) { return enter(), destroy(handle); }

/// It "unconditionally resets the cuBLAS library workspace back to the default workspace pool".
int cublasSetStream_v2(Blas handle, Stream stream) {
  auto lock = enter();
  return *share<Handle>(handle) = {stream}, 0;
}

int cublasSetWorkspace_v2(Blas handle, void *workspace, size_t bytes) {
  auto lock = enter();
  auto start = reinterpret_cast<Pointer>(workspace);
  if (start % 256 != 0)
    return kInvalidValue;
  card().memory.at(start, bytes);
  return *share<Handle>(handle) = {share<Handle>(handle)->stream, start, bytes}, 0;
}

int cublasSetMathMode(Blas, int mode) { return mode == kOnlyFullSums ? 0 : kInvalidValue; }

int cublasGemmStridedBatchedEx(Blas blas, int formOfA, int formOfB, int m, int n, int k,
                               const void *alpha, const void *a, int typeOfA, int lda,
                               long long strideOfA, const void *b, int typeOfB, int ldb,
                               long long strideOfB, const void *beta, void *c, int typeOfC, int ldc,
                               long long strideOfC, int batches, int compute, int algorithm) {
  auto lock = enter();
  Product product = {{a, typeOfA, formOfA, m, k, lda, strideOfA},
                     {b, typeOfB, formOfB, k, n, ldb, strideOfB},
                     {c, typeOfC, kPlain, m, n, ldc, strideOfC},
                     batches,
                     compute};
  if (!product.a.isValid() || !product.b.isValid() || !product.c.isValid() || batches < 0)
    return kInvalidValue;
  if (!product.isSupported() || algorithm != kAnyAlgorithm)
    return kNotSupported;
  for (auto [factor, source] : {std::pair(&product.alpha, alpha), {&product.beta, beta}})
    *factor = compute == kComputeF64 ? *static_cast<const double *>(source)
                                     : *static_cast<const float *>(source);
  Handle handle = *share<Handle>(blas);
  require(handle.workspace != 0, "cuBLAS repeats its bits and keeps out of a graph's way only with "
                                 "a workspace of its own");
  ++card().counts[compute == kComputeTf32  ? "tf32_products"
                  : typeOfA == kRealBf16   ? "bf16_products"
                  : compute == kComputeF64 ? "fp64_products"
                                           : "fp32_products"];
  share<Queue>(handle.stream)->add([product, handle] {
    // The library may leave anything in its workspace.
    std::memset(card().memory.at(handle.workspace, 1024), 0xff, 1024);
    product.run();
  });
  return 0;
}

int cublasGemmEx(Blas blas, int formOfA, int formOfB, int m, int n, int k, const void *alpha,
                 const void *a, int typeOfA, int lda, const void *b, int typeOfB, int ldb,
                 const void *beta, void *c, int typeOfC, int ldc, int compute, int algorithm) {
  return cublasGemmStridedBatchedEx(blas, formOfA, formOfB, m, n, k, alpha, a, typeOfA, lda, 0, b,
                                    typeOfB, ldb, 0, beta, c, typeOfC, ldc, 0, 1, compute,
                                    algorithm);
}
}
// NOLINTEND(readability-identifier-naming)

} // namespace neb::fake
