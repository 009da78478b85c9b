// The narrower forms of ldmatrix and mma.sync, beside those of gpu/mma/ptx.h.
#pragma once

#include "gpu/mma/ptx.h"

namespace miconv::merged {

// 1, 2 or 4 matrices of 8 x 8. Lane l gives the address of row l % 8 of matrix l / 8.
template <int kCount>
MICONV_INLINE void load_matrices(uint32_t* words, const void* row) {
  const uint32_t address = mma::ptx::in_shared(row);
  if constexpr (kCount == 1) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(words[0]) : "r"(address));
  } else if constexpr (kCount == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address));
  } else {
    mma::ptx::ldmatrix<false>(*reinterpret_cast<uint32_t (*)[4]>(words), row);
  }
}

// As mma::ptx::mma, over 8 terms.
template <class T>
MICONV_INLINE void multiply_half_slice(float* sums, const uint32_t* a, uint32_t b) {
#define MICONV_MMA(type)                                                    \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type        \
               ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"   \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (std::is_same_v<T, BFloat16>) {
    MICONV_MMA("bf16");
  } else {
    MICONV_MMA("f16");
  }
#undef MICONV_MMA
}

}  // namespace miconv::merged
