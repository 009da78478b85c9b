// The four element types, and conversions between them and the type that sums are kept in.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

// MICONV_INLINE marks arithmetic that CPU and GPU kernels share, and MICONV_LAMBDA a lambda within it.
// MICONV_OUTLINE marks a function whose code stands once, and MICONV_ROLLED such a loop.
#if defined(__CUDACC__) || defined(__HIP__)
#define MICONV_INLINE __device__ __forceinline__
#define MICONV_OUTLINE __device__ __attribute__((noinline))
#define MICONV_ROLLED _Pragma("unroll 1")
#else
#define MICONV_INLINE inline __attribute__((always_inline))
#define MICONV_OUTLINE __attribute__((noinline))
#define MICONV_ROLLED
#endif
#define MICONV_LAMBDA __attribute__((always_inline))

namespace miconv {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// In the order of FLOAT_DTYPES in problem/__init__.py.
enum class DType : int { float32, float64, float16, bfloat16 };

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
MICONV_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

MICONV_INLINE float widen(float x) { return x; }
MICONV_INLINE double widen(double x) { return x; }
MICONV_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }

MICONV_INLINE float widen(Half x) {
#if defined(__CUDA_ARCH__)
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#elif defined(__HIP__)
  return bit_cast<_Float16>(x.bits);
#else
  const uint32_t magnitude = x.bits & 0x7fff;
  const uint32_t exponent_gap = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const float wide =
      magnitude < 0x400 ? magnitude * 0x1p-24f : bit_cast<float>((magnitude << 13) + (exponent_gap << 23));
  return x.bits & 0x8000 ? -wide : wide;
#endif
}

MICONV_INLINE Half to_half(float x) {
#if defined(__CUDA_ARCH__)
  Half half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
  return half;
#elif defined(__HIP__)
  return {bit_cast<uint16_t>(_Float16(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x) & 0x7fffffff, sign = bit_cast<uint32_t>(x) >> 31 << 15;
  const float magnitude = bit_cast<float>(bits);
  if (!(magnitude < 65520.f)) return {uint16_t(sign | (x != x ? 0x7e00 : 0x7c00))};
  // Beside 0.5 a float's last place is 2^-24, so the addition itself rounds to a subnormal half.
  if (magnitude < 0x1p-14f) return {uint16_t(sign | (bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff))};
  return {uint16_t(sign | (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13)};
#endif
}

MICONV_INLINE BFloat16 to_bfloat16(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  BFloat16 half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
  return half;
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {uint16_t(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

// Rounds to nearest, ties to even.
template <class T, class A>
MICONV_INLINE T narrow(A x) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(float(x));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(float(x));
  } else {
    return T(x);
  }
}

// Calls visit(T{}) with the element type of `dtype`. For host code.
template <class Visit>
auto with_element(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::float64:
      return visit(double{});
    case DType::float16:
      return visit(Half{});
    case DType::bfloat16:
      return visit(BFloat16{});
    default:
      return visit(float{});
  }
}

}  // namespace miconv
