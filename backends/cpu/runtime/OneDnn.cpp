#include "backends/cpu/runtime/OneDnn.h"

#include <dlfcn.h>
#include <oneapi/dnnl/dnnl.hpp>

#include <algorithm>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

namespace neb::cpu {
namespace {

/// Keeps oneDNN from starting threads beside ours. The setting belongs to the calling thread, and
/// is looked up by name because it must reach whichever OpenMP runtime oneDNN was built with.
void holdOpenMpToThisThread() {
  thread_local bool held = false;
  if (std::exchange(held, true))
    return;
  if (void *setThreads = dlsym(RTLD_DEFAULT, "omp_set_num_threads"))
    reinterpret_cast<void (*)(int)>(setThreads)(1);
}

/// How BLAS describes a row-major operand.
struct Storage {
  char transpose;
  int64_t leadingDimension;
  auto operator<=>(const Storage &) const = default;
};

/// The stride of an axis of size one means nothing, but oneDNN still checks it.
Storage storageOf(Factor matrix, int64_t rows, int64_t columns) {
  if (matrix.columnStride == 1 || columns == 1)
    return {'N', rows == 1 ? columns : matrix.rowStride};
  return {'T', std::max(matrix.columnStride, rows)};
}

/// All of a product but its addresses and its scale.
struct Form {
  explicit Form(const Product &p)
      : m(p.m), n(p.n), k(p.k), a(storageOf(p.a, m, k)), b(storageOf(p.b, k, n)),
        c(storageOf(p.c, m, n)), isBf16(p.a.isBf16()), adds(p.adds) {}
  auto operator<=>(const Form &) const = default;

  int64_t m, n, k;
  Storage a, b, c;
  bool isBf16, adds;
};

dnnl::memory::desc describe(int64_t rows, int64_t columns, Storage storage, bool isBf16) {
  using Type = dnnl::memory::data_type;
  dnnl::memory::dims strides = {storage.leadingDimension, 1};
  if (storage.transpose == 'T')
    std::swap(strides[0], strides[1]);
  return {{rows, columns}, isBf16 ? Type::bf16 : Type::f32, strides};
}

dnnl::matmul::primitive_desc plan(const Form &form, const dnnl::engine &engine) {
  dnnl::primitive_attr options;
  options.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (form.adds) {
    dnnl::post_ops after;
    after.append_sum();
    options.set_post_ops(after);
  }
  dnnl::memory::desc a = describe(form.m, form.k, form.a, form.isBf16);
  dnnl::memory::desc b = describe(form.k, form.n, form.b, form.isBf16);
  dnnl::memory::desc c = describe(form.m, form.n, form.c, /*isBf16=*/false);
#if DNNL_VERSION_MAJOR >= 3
  return {engine, a, b, c, options};
#else
  return {dnnl::matmul::desc(a, b, c), options, engine};
#endif
}

struct Primitive {
  dnnl::matmul matmul;
  std::unordered_map<int, dnnl::memory> arguments;
};

} // namespace

// `dnnl_sgemm` matches the matmul primitive on transformer shapes, and takes sizes at run time.
bool multiplyByOneDnn(const Product &p) {
  holdOpenMpToThisThread();
  Form form(p);
  return dnnl_sgemm(form.a.transpose, form.b.transpose, p.m, p.n, p.k, p.alpha,
                    reinterpret_cast<const float *>(p.a.data), form.a.leadingDimension,
                    reinterpret_cast<const float *>(p.b.data), form.b.leadingDimension,
                    p.adds ? 1 : 0, p.c.data, form.c.leadingDimension) == dnnl_success;
}

bool hasBf16Instructions() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

struct Primitives::State {
  std::optional<Primitive> create(const Form &form) try {
    dnnl::matmul::primitive_desc planned = plan(form, engine);
    if (std::string_view(planned.impl_info_str()).starts_with("ref"))
      return std::nullopt;
    if (!scratch || scratch.get_desc().get_size() < planned.scratchpad_desc().get_size())
      scratch = dnnl::memory(planned.scratchpad_desc(), engine);
    auto unbound = [&](const dnnl::memory::desc &layout) {
      return dnnl::memory(layout, engine, DNNL_MEMORY_NONE);
    };
    return Primitive{dnnl::matmul(planned),
                     {{DNNL_ARG_SRC, unbound(planned.src_desc())},
                      {DNNL_ARG_WEIGHTS, unbound(planned.weights_desc())},
                      {DNNL_ARG_DST, unbound(planned.dst_desc())},
                      {DNNL_ARG_SCRATCHPAD, unbound(planned.scratchpad_desc())}}};
  } catch (const dnnl::error &) {
    return std::nullopt;
  }

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  dnnl::memory scratch; ///< As large as any of the primitives needs.
  std::map<Form, std::optional<Primitive>> known;
};

Primitives::Primitives() = default;
Primitives::~Primitives() = default;

bool Primitives::multiply(const Product &product) {
  holdOpenMpToThisThread();
  if (!state)
    state = std::make_unique<State>();
  auto [entry, isNew] = state->known.try_emplace(Form(product));
  std::optional<Primitive> &primitive = entry->second;
  if (isNew)
    primitive = state->create(entry->first);
  if (!primitive)
    return false;
  auto bind = [&](int argument, const void *data) {
    primitive->arguments.at(argument).set_data_handle(const_cast<void *>(data));
  };
  bind(DNNL_ARG_SRC, product.a.data);
  bind(DNNL_ARG_WEIGHTS, product.b.data);
  bind(DNNL_ARG_DST, product.c.data);
  bind(DNNL_ARG_SCRATCHPAD, state->scratch.get_data_handle());
  primitive->matmul.execute(state->stream, primitive->arguments);
  state->stream.wait();
  return true;
}

} // namespace neb::cpu
