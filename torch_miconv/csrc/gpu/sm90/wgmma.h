// Hopper's warpgroup matrix instruction: sums[64 x N] += A[64 x K] B[K x N], with K spanning 32 bytes.
#pragma once

#include "common/element.h"

namespace miconv::sm90 {

// An operand in shared memory is made of 128-byte lines under the 128-byte swizzle. In a K-major operand a
// line runs along K. In an MN-major one it runs along M or N, and `block_bytes` leads to the next 64 of
// those. The swizzle is a function of the address alone, so an operand may start at any line.
constexpr int kLineBytes = 128;

// Lines may also be 64 or 32 bytes long, under those swizzles, and `group_bytes` leads from eight lines to
// the next eight.
MICONV_INLINE uint64_t matrix_descriptor(uint32_t address, uint32_t block_bytes,
                                         uint32_t group_bytes = 8 * kLineBytes, int line_bytes = kLineBytes) {
  const uint32_t swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : 3;
  return (address % (1 << 18) / 16 | block_bytes / 16 << 16) | uint64_t(group_bytes / 16 | swizzle << 30)
                                                                   << 32;
}

// The same operand, that many times 16 bytes further on.
MICONV_INLINE uint64_t advanced(uint64_t descriptor, uint32_t sixteens) {
  return descriptor >> 32 << 32 | uint32_t(uint32_t(descriptor) + sixteens);
}

MICONV_INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MICONV_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
MICONV_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Operands %0 and %1 are the descriptors, and the sums follow.
#define MICONV_NAMES_8 "%2,%3,%4,%5"
#define MICONV_NAMES_16 MICONV_NAMES_8 ",%6,%7,%8,%9"
#define MICONV_NAMES_32 MICONV_NAMES_16 ",%10,%11,%12,%13,%14,%15,%16,%17"
#define MICONV_NAMES_48 MICONV_NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25"
#define MICONV_NAMES_64 MICONV_NAMES_48 ",%26,%27,%28,%29,%30,%31,%32,%33"
#define MICONV_NAMES_96 MICONV_NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"
#define MICONV_NAMES_128 MICONV_NAMES_96 ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define MICONV_NAMES_192                                             \
  MICONV_NAMES_128                                                   \
  ","                                                                \
  "%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81," \
  "%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"
#define MICONV_NAMES_256                                                           \
  MICONV_NAMES_192                                                                 \
  ","                                                                              \
  "%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113," \
  "%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"
#define MICONV_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MICONV_SIXTEEN(i) MICONV_FOUR(i), MICONV_FOUR(i + 4), MICONV_FOUR(i + 8), MICONV_FOUR(i + 12)
#define MICONV_SUMS_8 MICONV_FOUR(0)
#define MICONV_SUMS_16 MICONV_SUMS_8, MICONV_FOUR(4)
#define MICONV_SUMS_32 MICONV_SIXTEEN(0)
#define MICONV_SUMS_48 MICONV_SUMS_32, MICONV_FOUR(16), MICONV_FOUR(20)
#define MICONV_SUMS_64 MICONV_SUMS_32, MICONV_SIXTEEN(16)
#define MICONV_SUMS_96 MICONV_SUMS_64, MICONV_SIXTEEN(32)
#define MICONV_SUMS_128 MICONV_SUMS_96, MICONV_SIXTEEN(48)
#define MICONV_SUMS_192 MICONV_SUMS_128, MICONV_SIXTEEN(64), MICONV_SIXTEEN(80)
#define MICONV_SUMS_256 MICONV_SUMS_192, MICONV_SIXTEEN(96), MICONV_SIXTEEN(112)

#define MICONV_WGMMA_AS(n, types, majors)                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" MICONV_NAMES_##n \
               "}, %0, %1, 1, 1, 1" majors ";"                                    \
               : "+l"(a), "+l"(b), MICONV_SUMS_##n                                \
               : "n"(int(kAMnMajor)), "n"(int(kBMnMajor)))

#define MICONV_WGMMA(n, majors)                                                                   \
  template <class T, bool kAMnMajor, bool kBMnMajor>                                              \
  MICONV_INLINE void wgmma(std::integral_constant<int, n>, float* sums, uint64_t a, uint64_t b) { \
    if constexpr (std::is_same_v<T, BFloat16>) {                                                  \
      MICONV_WGMMA_AS(n, "k16.f32.bf16.bf16", majors);                                            \
    } else if constexpr (std::is_same_v<T, Half>) {                                               \
      MICONV_WGMMA_AS(n, "k16.f32.f16.f16", majors);                                              \
    } else {                                                                                      \
      static_assert(!kAMnMajor && !kBMnMajor, "TF32 operands are K-major");                       \
      MICONV_WGMMA_AS(n, "k8.f32.tf32.tf32", "");                                                 \
    }                                                                                             \
  }

// In sums[i], lane l of warp w holds
// row 16 w + l / 4 + 8 (i / 2 % 2) and column 8 (i / 4) + 2 (l % 4) + i % 2.
MICONV_WGMMA(8, ", %6, %7")
MICONV_WGMMA(16, ", %10, %11")
MICONV_WGMMA(32, ", %18, %19")
MICONV_WGMMA(48, ", %26, %27")
MICONV_WGMMA(64, ", %34, %35")
MICONV_WGMMA(96, ", %50, %51")
MICONV_WGMMA(128, ", %66, %67")
MICONV_WGMMA(192, ", %98, %99")
MICONV_WGMMA(256, ", %130, %131")

}  // namespace miconv::sm90
