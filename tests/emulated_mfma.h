// Stands in for csrc/gpu/mma/mfma.h on an NVIDIA card, where two warps play one wave. See test_mfma.py.
//
// The layout is the one that AMD documents for V_MFMA_F32_16X16X16 and V_MFMA_F32_16X16X4_F32.
// With n elements of an operand in each lane:
//   A[i][k] is element k % n of lane i + 16 (k / n)
//   B[k][j] is element k % n of lane j + 16 (k / n)
//   D[i][j] is register i % 4 of lane j + 16 (i / 4)
#pragma once

#include "gpu/common/pack.h"

namespace miconv::mma::cdna {

MICONV_INLINE void wave_barrier() {
  asm volatile("barrier.sync %0, 64;" ::"r"(1 + threadIdx.x / 64) : "memory");
}

template <int kCount>
MICONV_INLINE void load_global(uint32_t (&words)[kCount], const void* from) {
  const auto loaded = Pack<uint32_t, kCount>::of(static_cast<const uint32_t*>(from));
  memcpy(words, loaded.at, sizeof words);
}

template <int kCount>
MICONV_INLINE void store_shared(void* to, const uint32_t (&words)[kCount]) {
  Pack<uint32_t, kCount> all;
  memcpy(all.at, words, sizeof words);
  Pack<uint32_t, kCount>::of(static_cast<uint32_t*>(to)) = all;
}

// This lane's part of A B. Out of line, because a kernel has hundreds of these.
template <class T, class Bits>
static MICONV_OUTLINE float4 emulated_product(Bits own_a, Bits own_b) {
  constexpr int n = sizeof(Bits) / sizeof(T);
  __shared__ Bits a[4][64], b[4][64];
  const int wave = threadIdx.x / 64, lane = threadIdx.x % 64;
  a[wave][lane] = own_a, b[wave][lane] = own_b;
  wave_barrier();
  const auto element = [](const Bits* lanes, int line, int k) {
    return widen(reinterpret_cast<const T*>(&lanes[line + 16 * (k / n)])[k % n]);
  };
  float d[4] = {};
  for (int r = 0; r < 4; ++r) {
    const int i = lane / 16 * 4 + r, j = lane % 16;
    for (int k = 0; k < 4 * n; ++k) d[r] += element(a[wave], i, k) * element(b[wave], j, k);
  }
  wave_barrier();
  return {d[0], d[1], d[2], d[3]};
}

template <class T, class Bits>
MICONV_INLINE void mfma(float (&d)[4], Bits a, Bits b) {
  const float4 product = emulated_product<T>(a, b);
  d[0] += product.x, d[1] += product.y, d[2] += product.z, d[3] += product.w;
}

}  // namespace miconv::mma::cdna
