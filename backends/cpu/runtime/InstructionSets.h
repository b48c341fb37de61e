// The inner loops of `multiplyByPanels`, compiled for each instruction set.
#pragma once

#include "backends/cpu/runtime/Decode.h"
#include "backends/cpu/runtime/Integers.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace neb::cpu::panels {

/// An instruction set's vectors, its widest tile, and its loops over floats.
#define NEB_FLOATS(Name, lanes, width, ...)                                                        \
  struct Name {                                                                                    \
    static constexpr int64_t kLanes = (lanes), kWidth = (width);                                   \
    static constexpr int kRows = kTileRows;                                                        \
    static constexpr bool kHasIntegers = false, kTradesProducts = false;                           \
    [[__VA_ARGS__]] static void block(Factor a, int64_t rows, int64_t depth, float *target) {      \
      packMatrix(a, rows, depth, target, kBlockPitch);                                             \
    }                                                                                              \
    [[__VA_ARGS__]] static void strip(Factor b, int64_t depth, int64_t columns, float *target) {   \
      packStrip<kWidth>(b, depth, columns, target);                                                \
    }                                                                                              \
    [[__VA_ARGS__]] static Factor decode(const Product &p, float *target) {                        \
      return decodeMatrix(p.b, p.k, p.n, p.a.isBf16(), target);                                    \
    }                                                                                              \
    template <int Rows, int Vectors>                                                               \
    [[__VA_ARGS__]] static void tile(const Tile &tile) {                                           \
      multiplyTile<kLanes, kWidth, Rows, Vectors>(tile);                                           \
    }                                                                                              \
  }

/// Its loops over integers. `sum` is `sums` plus the products of the pairs in `a` and `b`.
#define NEB_INTEGERS(Name, Floats, trades, sum, ...)                                               \
  struct Name : Floats { /* NOLINT(bugprone-macro-parentheses) */                                  \
    static constexpr int kRows = (trades) ? 4 : kTileRows;                                         \
    static constexpr bool kHasIntegers = true, kTradesProducts = (trades);                         \
    using Words = Vector<int32_t, kLanes>;                                                         \
    [[__VA_ARGS__]] static void addPairs(Words &sums, const Words &a, const Words &b) {            \
      sums = (sum);                                                                                \
    }                                                                                              \
    [[__VA_ARGS__]] static void round(const Product &p, float *target, float *scales) {            \
      roundBlock(p.a, p.m, p.k, p.keepsSums, target, scales);                                      \
    }                                                                                              \
    [[gnu::flatten, __VA_ARGS__]] static void rowExcess(const float *block, int64_t rows,          \
                                                        int64_t words, int32_t *excess) {          \
      findRowExcess<Name>(block, rows, words, excess);                                             \
    }                                                                                              \
    [[gnu::flatten, __VA_ARGS__]] static void columnExcess(const float *strip, int64_t words,      \
                                                           int32_t *excess) {                      \
      findColumnExcess<Name>(strip, words, excess);                                                \
    }                                                                                              \
    [[__VA_ARGS__]] static Factor recode(const Product &p, float *target, float *scales) {         \
      return p.b.encoding == Encoding::Packed8 ? recodeMatrix<8>(p.b, p.k, p.n, target, scales)    \
                                               : recodeMatrix<4>(p.b, p.k, p.n, target, scales);   \
    }                                                                                              \
    template <int Rows, int Vectors>                                                               \
    [[gnu::flatten, __VA_ARGS__]] static void tile(const Tile &tile) {                             \
      multiplyIntegerTile<Name, Rows, Vectors>(tile);                                              \
    }                                                                                              \
  }

NEB_FLOATS(Baseline, 4, 8, gnu::noinline);

#if defined(__x86_64__)
NEB_FLOATS(Avx2, 8, 16, gnu::target("avx2,fma"));
NEB_FLOATS(Avx512, 16, 64, gnu::target("avx512f,fma"));

/// A plain sum the compiler would regroup, or move between registers, of which none is spare.
[[gnu::target("avx2")]] inline __m256i addInPlace(__m256i sums, __m256i terms) {
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(terms));
  return sums;
}

// NOLINTBEGIN(portability-simd-intrinsics)
NEB_INTEGERS(BaselineIntegers, Baseline, false,
             sums + Words(_mm_madd_epi16(__m128i(a), __m128i(b))), gnu::target("sse2"));
NEB_INTEGERS(Avx2Integers, Avx2, true,
             Words(addInPlace(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b)))),
             gnu::target("avx2,fma"));
NEB_INTEGERS(Avx2Vnni, Avx2, false,
             Words(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b))),
             gnu::target("avx2,fma,avxvnni"));
NEB_INTEGERS(Avx512Integers, Avx512, false, sums + Words(_mm512_madd_epi16(__m512i(a), __m512i(b))),
             gnu::target("avx512f,avx512bw,fma"));
NEB_INTEGERS(Avx512Vnni, Avx512, false,
             Words(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b))),
             gnu::target("avx512f,avx512bw,avx512vnni,fma"));
// NOLINTEND(portability-simd-intrinsics)
#else
NEB_INTEGERS(BaselineIntegers, Baseline, false,
             sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16), gnu::hot);
#endif

} // namespace neb::cpu::panels
