// The instructions of sm_80 and later that the implicit GEMM is built on.
#pragma once

#include "common/element.h"

namespace miconv::mma::ptx {

MICONV_INLINE uint32_t in_shared(const void* address) { return uint32_t(__cvta_generic_to_shared(address)); }

// Only copies of 16 bytes can bypass the first-level cache.
template <int kBytes>
MICONV_INLINE void cp_async(bool wanted, void* to, const void* from, bool inside) {
#define MICONV_COPY(cache)                                                                        \
  asm volatile(                                                                                   \
      "{ .reg .pred p, zeros; setp.ne.b32 p, %0, 0; setp.eq.b32 zeros, %4, 0;"                    \
      "@p cp.async." cache ".shared.global.L2::128B [%1], [%2], %3, zeros; }" ::"r"(int(wanted)), \
      "r"(in_shared(to)), "l"(from), "n"(kBytes), "r"(int(inside)))
  if constexpr (kBytes == 16) {
    MICONV_COPY("cg");
  } else {
    MICONV_COPY("ca");
  }
#undef MICONV_COPY
}

MICONV_INLINE void commit_group() { asm volatile("cp.async.commit_group;"); }

template <int kPending>
MICONV_INLINE void wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

MICONV_INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <bool kTransposed>
MICONV_INLINE void ldmatrix(uint32_t (&words)[4], const void* row) {
#define MICONV_LOAD(order)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
               : "r"(in_shared(row)))
  if constexpr (kTransposed) {
    MICONV_LOAD(".trans");
  } else {
    MICONV_LOAD("");
  }
#undef MICONV_LOAD
}

// Adds a product of 16 x 8 to four sums in each lane.
template <class T>
MICONV_INLINE void mma(float* sums, const uint32_t* a, const uint32_t* b) {
#define MICONV_MMA(shape, type)                                                       \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, BFloat16>) {
    MICONV_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<T, Half>) {
    MICONV_MMA("m16n8k16", "f16");
  } else {
    MICONV_MMA("m16n8k8", "tf32");
  }
#undef MICONV_MMA
}

}  // namespace miconv::mma::ptx
