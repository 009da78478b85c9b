// The instructions of AMD's CDNA 2 and 3 that the implicit GEMM is built on.
#pragma once

#include "common/element.h"

namespace miconv::mma::cdna {

// Orders the accesses to shared memory among a wave's lanes.
MICONV_INLINE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Both as one aligned access. A load that might be from shared memory would hold up those that are.
template <int kCount>
MICONV_INLINE void load_global(uint32_t (&words)[kCount], const void* from) {
  using Words = uint32_t __attribute__((ext_vector_type(kCount)));
  const Words loaded = *(const Words __attribute__((address_space(1)))*)from;
#pragma unroll
  for (int i = 0; i < kCount; ++i) words[i] = loaded[i];
}

template <int kCount>
MICONV_INLINE void store_shared(void* to, const uint32_t (&words)[kCount]) {
  using Words = uint32_t __attribute__((ext_vector_type(kCount)));
  Words all;
#pragma unroll
  for (int i = 0; i < kCount; ++i) all[i] = words[i];
  *static_cast<Words*>(to) = all;
}

// D += A B, of 16 x 16. The depth is 16 with four 16-bit elements in each lane, and 4 with one float.
template <class T, class Bits>
MICONV_INLINE void mfma(float (&d)[4], Bits a, Bits b) {
  using Floats = float __attribute__((ext_vector_type(4)));
  using Halves = _Float16 __attribute__((ext_vector_type(4)));
  using Shorts = short __attribute__((ext_vector_type(4)));
  Floats sums = {d[0], d[1], d[2], d[3]};
  if constexpr (std::is_same_v<T, BFloat16>) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Shorts, a),
                                                     __builtin_bit_cast(Shorts, b), sums, 0, 0, 0);
  } else if constexpr (std::is_same_v<T, Half>) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b),
                                                 sums, 0, 0, 0);
  } else {
    sums = __builtin_amdgcn_mfma_f32_16x16x4f32(__builtin_bit_cast(float, a), __builtin_bit_cast(float, b),
                                                sums, 0, 0, 0);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] = sums[i];
}

}  // namespace miconv::mma::cdna
