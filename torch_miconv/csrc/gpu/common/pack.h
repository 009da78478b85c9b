// A few elements that move as one aligned access.
#pragma once

#include "common/element.h"

namespace miconv {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];

  static MICONV_INLINE const Pack& of(const T* first) { return *reinterpret_cast<const Pack*>(first); }
  static MICONV_INLINE Pack& of(T* first) { return *reinterpret_cast<Pack*>(first); }
};

// Stores a Pack or a vector type in global memory. Left to itself, nvcc may split it into narrow stores.
template <class V>
MICONV_INLINE void store_if(bool wanted, void* to, const V& value) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof(V) == 16) {
    const uint4 v = bit_cast<uint4>(value);
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                     int(wanted)),
                 "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
    return;
  } else if constexpr (sizeof(V) == 8) {
    const uint2 v = bit_cast<uint2>(value);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int(wanted)),
        "l"(to), "r"(v.x), "r"(v.y));
    return;
  } else if constexpr (sizeof(V) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int(wanted)),
                 "l"(to), "r"(bit_cast<uint32_t>(value)));
    return;
  } else if constexpr (sizeof(V) == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int(wanted)),
                 "l"(to), "h"(bit_cast<uint16_t>(value)));
    return;
  }
#endif
  if (wanted) *static_cast<V*>(to) = value;
}

// Element i of a 32-bit word.
template <class T>
MICONV_INLINE float unpack(uint32_t word, int i) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<float>(i ? word & 0xffff0000 : word << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    return widen(Half{uint16_t(word >> 16 * i)});
  } else {
    return bit_cast<float>(word);
  }
}

// The tensor cores would only truncate it.
MICONV_INLINE uint32_t rounded_to_tf32(float value) {
  uint32_t word = bit_cast<uint32_t>(value);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
#endif
  return word;
}

// Two values, rounded to a 16-bit type, as one word.
template <class T>
MICONV_INLINE uint32_t pack_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  return narrow<T>(low).bits | uint32_t(narrow<T>(high).bits) << 16;
#endif
}

}  // namespace miconv
