// The instructions of Hopper's that the merged kernels need, beside those of gpu/sm90/.
#pragma once

#include "gpu/sm90/tensor_map.h"

namespace miconv::merged {

#define MICONV_BY_TYPE(instruction, ...)       \
  if constexpr (std::is_same_v<T, BFloat16>) { \
    instruction("bf16", __VA_ARGS__);          \
  } else {                                     \
    instruction("f16", __VA_ARGS__);           \
  }

// As in gpu/sm90/wgmma.h, the sums start at operand %2.
#define MICONV_PRODUCT(type, n) \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" MICONV_NAMES_##n "}, "

// The first slice of a product of 64 columns. It replaces the sums, so their registers are free until then.
template <class T>
MICONV_INLINE void start_product(float* sums, uint64_t a, uint64_t b) {
#define MICONV_NEW_4(i) "=f"(sums[i]), "=f"(sums[i + 1]), "=f"(sums[i + 2]), "=f"(sums[i + 3])
#define MICONV_NEW_16(i) MICONV_NEW_4(i), MICONV_NEW_4(i + 4), MICONV_NEW_4(i + 8), MICONV_NEW_4(i + 12)
#define MICONV_START(type, n)                                   \
  asm volatile(MICONV_PRODUCT(type, n) "%0, %1, 0, 1, 1, 0, 0;" \
               : "+l"(a), "+l"(b), MICONV_NEW_16(0), MICONV_NEW_16(16))
  MICONV_BY_TYPE(MICONV_START, 64);
}

// A lies in registers, as the sums of 16 columns do.
#define MICONV_HELD(type, n, last_three)                                       \
  asm volatile(MICONV_PRODUCT(type, n) "{%1, " last_three "}, %0, 1, 1, 1, 0;" \
               : "+l"(b), "+r"(a[0]), MICONV_SUMS_##n                          \
               : "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define MICONV_MULTIPLY_HELD(n, last_three)                                                                \
  template <class T>                                                                                       \
  MICONV_INLINE void multiply_held(std::integral_constant<int, n>, float* sums, uint32_t* a, uint64_t b) { \
    MICONV_BY_TYPE(MICONV_HELD, n, last_three)                                                             \
  }

#define MICONV_NAMES_80 MICONV_NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41"
#define MICONV_NAMES_112 MICONV_NAMES_96 ",%50,%51,%52,%53,%54,%55,%56,%57"
#define MICONV_SUMS_80 MICONV_SUMS_64, MICONV_FOUR(32), MICONV_FOUR(36)
#define MICONV_SUMS_112 MICONV_SUMS_96, MICONV_FOUR(48), MICONV_FOUR(52)

MICONV_MULTIPLY_HELD(32, "%18, %19, %20");
MICONV_MULTIPLY_HELD(48, "%26, %27, %28");
MICONV_MULTIPLY_HELD(64, "%34, %35, %36");
MICONV_MULTIPLY_HELD(80, "%42, %43, %44");
MICONV_MULTIPLY_HELD(96, "%50, %51, %52");
MICONV_MULTIPLY_HELD(112, "%58, %59, %60");
MICONV_MULTIPLY_HELD(128, "%66, %67, %68");
MICONV_MULTIPLY_HELD(192, "%98, %99, %100");
MICONV_MULTIPLY_HELD(256, "%130, %131, %132");

// A K-major operand made of blocks of 8 rows by 16 bytes. These bytes lead to the next along K and along N.
MICONV_INLINE uint64_t unswizzled_descriptor(uint32_t address, uint32_t depth_bytes, uint32_t group_bytes) {
  return (address % (1 << 18) / 16 | depth_bytes / 16 << 16) | uint64_t(group_bytes / 16) << 32;
}

// Keeps the compiler from reading sums before the wait for them.
template <int kCount>
MICONV_INLINE void settle(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

MICONV_INLINE void prefetch_bytes(const void* first, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
}

// The products of two pairs, each rounded.
template <class T>
MICONV_INLINE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
#define MICONV_MULTIPLY(type, ...) asm("mul.rn." type "x2 %0, %0, %1;" : "+r"(a) : __VA_ARGS__)
  MICONV_BY_TYPE(MICONV_MULTIPLY, "r"(b))
  return a;
}

// These three keep a NaN.
template <class T>
MICONV_INLINE uint32_t larger_pairs(uint32_t a, uint32_t b) {
#define MICONV_EXTREME(type, which) asm(which ".NaN." type "x2 %0, %0, %1;" : "+r"(a) : "r"(b))
  MICONV_BY_TYPE(MICONV_EXTREME, "max");
  return a;
}

template <class T>
MICONV_INLINE uint32_t smaller_pairs(uint32_t a, uint32_t b) {
  MICONV_BY_TYPE(MICONV_EXTREME, "min");
  return a;
}

template <class T>
MICONV_INLINE uint32_t rectified_pair(float low, float high) {
  uint32_t word;
#define MICONV_RECTIFY(type, ...) asm("cvt.rn.relu." type "x2.f32 %0, %1, %2;" : "=r"(word) : __VA_ARGS__)
  MICONV_BY_TYPE(MICONV_RECTIFY, "f"(high), "f"(low));
  return word;
}

}  // namespace miconv::merged
