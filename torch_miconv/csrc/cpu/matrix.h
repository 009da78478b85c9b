// Reading a matrix with any strides as vectors, and the forms in which the inner loops take their operands.
#pragma once

#include "common/activation.h"
#include "common/kernel.h"
#include "cpu/shuffle.h"

namespace miconv {

using Element = MICONV_ELEMENT;

// With the bfloat16 dot product, each 32-bit lane holds two terms of a sum. Otherwise it holds one float.
#if defined(__AVX512BF16__) || defined(MICONV_AMX)
constexpr int kTermsPerLane = 2;
#else
constexpr int kTermsPerLane = 1;
#endif

// A product takes this many terms of a sum at once, so packed ones are padded with zeros to a multiple.
#if defined(MICONV_AMX)
constexpr int kTermsAtOnce = 32;
#else
constexpr int kTermsAtOnce = kTermsPerLane;
#endif

#if defined(__AVX512BF16__)
MICONV_INLINE Floats dot_add(Floats a, Floats b, Floats c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}
#else
MICONV_INLINE Floats dot_add(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
#endif

// Stores term `index` of a sum into its lanes. An even term comes first, and clears its partner.
MICONV_INLINE void store_term(float* to, Floats v, int64_t index) {
  if constexpr (kTermsPerLane == 2) v = Floats(index & 1 ? Words(v) | Words(load(to)) : Words(v) >> 16);
  store(to, v);
}

// Room for `vectors` vectors, in floats. An odd count spreads planes of this size over the cache's sets.
constexpr int64_t plane_floats(int64_t vectors) { return (vectors | 1) * kLanes; }

MICONV_INLINE int lanes_of(int64_t remaining, int lanes = kLanes) {
  return int(std::min<int64_t>(remaining, lanes));
}

// Calls visit(first) for each whole vector of a row, and visit(first, lanes) for the rest.
template <class Visit>
MICONV_INLINE void along_row(int64_t length, Visit visit) {
  int64_t first = 0;
  for (; first + kLanes <= length; first += kLanes) visit(first);
  if (first < length) visit(first, int(length - first));
}

struct Matrix {
  const Element* data;
  int64_t rows, row_stride, columns, column_stride;
};

// Reads `count` adjacent elements from each of `lines` lines; vector i of the result holds every i-th.
__attribute__((noinline)) inline void load_transposed(const Element* from, int lines, int64_t line_stride,
                                                      int count, Floats* to) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Loading half vectors saves the shuffles across halves, and the second half may not be needed.
  for (int first = 0; sizeof(Element) == 4 && lines == kLanes; first += 4) {
    if (first >= count) return;
    const auto quads = [&](auto read) MICONV_LAMBDA {
      const float* line = reinterpret_cast<const float*>(from) + first;
      Floats rows[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i, line += line_stride)
        rows[i] = _mm256_set_m128(read(line + 4 * line_stride), read(line));
      transpose_quads(rows, std::make_integer_sequence<int, kLanes>{});
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) to[first + i] = rows[i];
    };
    const __m128i mask = _mm256_castsi256_si128(__m256i(kLaneNumbers < count - first));
    count - first < 4 ? quads([=](const float* at) { return _mm_maskload_ps(at, mask); })
                      : quads([](const float* at) { return _mm_loadu_ps(at); });
  }
#elif defined(__AVX512F__)
  // For a few elements, gathering quarters of a vector spares the shuffles across those.
  for (int first = 0; sizeof(Element) == 4 && count <= 8 && lines == kLanes; first += 4) {
    if (first >= count) return;
    const __mmask8 mask = (1u << lanes_of(count - first, 4)) - 1;
    const float* line = reinterpret_cast<const float*>(from) + first;
    const auto read = [&](int i) MICONV_LAMBDA { return _mm_maskz_loadu_ps(mask, line + i * line_stride); };
    Floats rows[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i, line += line_stride)
      rows[i] = _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_set_m128(read(4), read(0))),
                                   _mm256_set_m128(read(12), read(8)), 1);
    transpose_quads(rows, std::make_integer_sequence<int, kLanes>{});
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to[first + i] = rows[i];
  }
#endif
  if (lines == kLanes) return transpose([&](int i) { return load(from + i * line_stride, count); }, to);
  transpose([&](int i) { return i < lines ? load(from + i * line_stride, count) : Floats{}; }, to);
}

// Calls put(row, vector, values), where each vector holds `lanes` columns and then zeros. Rows ascend
// for each vector.
template <class Put>
MICONV_INLINE void read_matrix(const Matrix m, int lanes, Put put) {
  constexpr int kLargestTransposedStride = 4;
  if (m.column_stride == 1 || m.columns == 1) {
    const int64_t whole = lanes == kLanes ? m.columns / kLanes : 0;
    for (int64_t row = 0; whole && row < m.rows; ++row) {
      const Element* from = m.data + row * m.row_stride;
      for (int64_t v = 0; v < whole; ++v) put(row, v, load(from + v * kLanes));
    }
    for (int64_t v = whole; v * lanes < m.columns; ++v) {  // each with one mask for all its rows
      const int count = lanes_of(m.columns - v * lanes, lanes);
      const Element* from = m.data + v * lanes;
      for (int64_t row = 0; row < m.rows; ++row, from += m.row_stride) put(row, v, load(from, count));
    }
    return;
  }
  for (int64_t v = 0; v * lanes < m.columns; ++v) {
    const Element* from = m.data + v * lanes * m.column_stride;
    const int columns = lanes_of(m.columns - v * lanes, lanes);
    if (m.row_stride > 0 && m.row_stride <= kLargestTransposedStride) {
      const int step = int(m.row_stride), per_square = step == 1 ? kLanes : (kLanes - 1) / step + 1;
      for (int64_t row = 0; row < m.rows; row += per_square) {
        const int rows = lanes_of(m.rows - row, per_square);
        Floats square[kLanes];
        load_transposed(from + row * step, columns, m.column_stride, (rows - 1) * step + 1, square);
        for (int i = 0; i < rows; ++i) put(row + i, v, square[i * step]);
      }
    } else {
      for (int64_t row = 0; row < m.rows; ++row) {
        Element gathered[kLanes] = {};
        for (int i = 0; i < columns; ++i) gathered[i] = from[row * m.row_stride + i * m.column_stride];
        put(row, v, load(gathered));
      }
    }
  }
}

}  // namespace miconv
