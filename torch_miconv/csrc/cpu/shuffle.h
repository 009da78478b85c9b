// Moving values between the lanes of vectors.
#pragma once

#include "cpu/simd.h"

namespace miconv {

// Lane i of the result is lane from[i] of v.
MICONV_INLINE Floats permute(Floats v, Integers from) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(from), v);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(v, __m256i(from));
#else
  return Floats{v[from[0]], v[from[1]], v[from[2]], v[from[3]]};
#endif
}

// Lanes are numbered through a and then b.
template <int... from>
MICONV_INLINE Floats pick_lanes(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, from...);
#else
  return __builtin_shuffle(a, b, Integers{from...});
#endif
}

template <int... lane>
MICONV_INLINE Floats even_lanes(Floats a, Floats b, std::integer_sequence<int, lane...>) {
  return pick_lanes<2 * lane...>(a, b);
}

// Swaps the off-diagonal blocks of size `half`, then does the same inside every block, down to four lanes.
template <int half, int... lane>
MICONV_INLINE void swap_blocks(Floats (&rows)[kLanes], std::integer_sequence<int, lane...> lanes) {
  if constexpr (half >= 4) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & half) continue;
      const Floats upper = rows[i], lower = rows[i + half];
      rows[i] = pick_lanes<(lane & half ? kLanes + lane - half : lane)...>(upper, lower);
      rows[i + half] = pick_lanes<(lane & half ? kLanes + lane : lane + half)...>(upper, lower);
    }
    swap_blocks<half / 2>(rows, lanes);
  }
}

// Stores a lane of each in turn.
template <int... lane>
MICONV_INLINE void interleave(Floats a, Floats b, float* to, std::integer_sequence<int, lane...>) {
  store(to, pick_lanes<(lane % 2 * kLanes + lane / 2)...>(a, b));
  store(to + kLanes, pick_lanes<(lane % 2 * kLanes + (kLanes + lane) / 2)...>(a, b));
}

// Transposes each square of four lanes that four rows hold. Each of its shuffles is one instruction.
template <int... lane>
MICONV_INLINE void transpose_quads(Floats* rows, std::integer_sequence<int, lane...>) {
  Floats pairs[4];
#pragma GCC unroll 2
  for (int i = 0; i < 4; i += 2) {
    pairs[i] = pick_lanes<(lane % 2 * kLanes + (lane & ~3) + lane % 4 / 2)...>(rows[i], rows[i + 1]);
    pairs[i + 1] = pick_lanes<(lane % 2 * kLanes + (lane & ~3) + lane % 4 / 2 + 2)...>(rows[i], rows[i + 1]);
  }
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i) {
    rows[2 * i] = pick_lanes<(lane & 2 ? kLanes + lane - 2 : lane)...>(pairs[i], pairs[i + 2]);
    rows[2 * i + 1] = pick_lanes<(lane & 2 ? kLanes + lane : lane + 2)...>(pairs[i], pairs[i + 2]);
  }
}

// Fills `columns` with the transpose of the square whose rows are row(0), row(1), ...
template <class Row>
MICONV_INLINE void transpose(Row row, Floats* columns) {
  constexpr std::make_integer_sequence<int, kLanes> lanes{};
  Floats rows[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = row(i);
  swap_blocks<kLanes / 2>(rows, lanes);
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) transpose_quads(rows + i, lanes);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) columns[i] = rows[i];
}

}  // namespace miconv
