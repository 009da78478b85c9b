// The vector type that CPU kernels are written over: a GCC vector as wide as the unit's instruction set.
// Arithmetic, comparisons, `?:` and lane indexing are the compiler's; this file adds memory access.
#pragma once

#include <algorithm>
#include <utility>

#include "common/element.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace miconv {

// MICONV_STAND_IN gives any processor AVX-512's sizes and AMX's tiles, in plain C++, to test their logic.
#if defined(__AVX512F__) || defined(MICONV_STAND_IN)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

template <class S, int lanes>
struct VectorOf {
  typedef S type __attribute__((vector_size(lanes * sizeof(S))));
};

// A vector of the sums of element type T, and its length.
template <class T>
constexpr int kLanesOf = kVectorBytes / sizeof(Accumulator<T>);
template <class T>
using Vector = typename VectorOf<Accumulator<T>, kLanesOf<T>>::type;

constexpr int kLanes = kLanesOf<float>;
using Floats = Vector<float>;
using Integers = VectorOf<int32_t, kLanes>::type;
using Words = VectorOf<uint32_t, kLanes>::type;
using HalfWords = VectorOf<uint16_t, kLanes>::type;

// Subtracting zero, unlike adding it, keeps every value and so costs nothing.
MICONV_INLINE Floats broadcast(float x) { return x - Floats{}; }
MICONV_INLINE Vector<double> broadcast(double x) { return x - Vector<double>{}; }

// a * b + c, in one instruction where there is one.
MICONV_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && !defined(MICONV_STAND_IN)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Keeps the compiler from loading a value again, or from putting off its arithmetic, until it is used.
MICONV_INLINE void in_register([[maybe_unused]] Floats& v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
}

// The elements of one Vector<T> as they lie in memory.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, HalfWords, Vector<T>>;

template <class T>
MICONV_INLINE Vector<T> widen_lanes(Stored<T> stored) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512F__)
    return Floats(Words(_mm512_cvtepu16_epi32(__m256i(stored))) << 16);
#elif defined(__AVX2__)
    return Floats(Words(_mm256_cvtepu16_epi32(__m128i(stored))) << 16);
#else
    return Floats(__builtin_convertvector(stored, Words) << 16);
#endif
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(__m256i(stored));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(stored));
#else
    Floats wide;
    for (int i = 0; i < kLanes; ++i) wide[i] = widen(Half{stored[i]});
    return wide;
#endif
  } else {
    return stored;
  }
}

// Rounds to nearest, ties to even.
template <class T>
MICONV_INLINE Stored<T> narrow_lanes(Vector<T> v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512BF16__)
    return HalfWords(_mm512_cvtneps_pbh(v));  // like the dot product, it flushes subnormals to zero
#else
    const Words bits = Words(v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(v != v ? Words{} + 0x7fc0 : rounded, HalfWords);
#endif
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    return HalfWords(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return HalfWords(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
    HalfWords halves;
    for (int i = 0; i < kLanes; ++i) halves[i] = to_half(v[i]).bits;
    return halves;
#endif
  } else {
    return v;
  }
}

// Loads and stores need no alignment. Those with a count touch only the first `count` elements, from none
// to a whole vector; the lanes that such a load leaves are zero.
template <class T>
MICONV_INLINE Vector<T> load(const T* from) {
  Stored<T> stored;
  memcpy(&stored, from, sizeof stored);
  return widen_lanes<T>(stored);
}

template <class T>
MICONV_INLINE void store(T* to, Vector<T> v) {
  // Stored as a vector, not as bytes, so that the compiler knows that it overwrites no pointer or size.
  typedef Stored<T> Unaligned __attribute__((aligned(1)));
  if constexpr (sizeof(T) == 2) {
    const Stored<T> stored = narrow_lanes<T>(v);
    memcpy(to, &stored, sizeof stored);
  } else {
    *reinterpret_cast<Unaligned*>(to) = v;
  }
}

// The lane numbers 0, 1, 2, ...
template <int... lane>
constexpr Integers lane_numbers(std::integer_sequence<int, lane...>) {
  return Integers{lane...};
}
constexpr Integers kLaneNumbers = lane_numbers(std::make_integer_sequence<int, kLanes>{});

template <class T>
MICONV_INLINE Vector<T> load(const T* from, int count) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) return widen_lanes<T>(HalfWords(_mm256_maskz_loadu_epi16(mask, from)));
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask, from);
#else
  if (count == kLanesOf<T>) return load(from);
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(kLaneNumbers < count));
#endif
  Stored<T> stored{};
  memcpy(&stored, from, count * sizeof(T));
  return widen_lanes<T>(stored);
#endif
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// In pieces, since AMD's cores take long over a masked store.
MICONV_INLINE void store_pieces(float* to, Floats v, int count) {
  __m128 part = _mm256_castps256_ps128(v);
  if (count & 4) _mm_storeu_ps(to, part), part = _mm256_extractf128_ps(v, 1), to += 4;
  if (count & 2) _mm_storeu_si64(to, __m128i(part)), part = _mm_movehl_ps(part, part), to += 2;
  if (count & 1) _mm_storeu_si32(to, __m128i(part));
}

__attribute__((noinline)) inline void store_part(float* to, Floats v, int count) {
  store_pieces(to, v, count);
}
#endif

template <class T>
MICONV_INLINE void store(T* to, Vector<T> v, int count) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, mask, __m256i(narrow_lanes<T>(v)));
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask, v);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, mask, v);
#else
  if (count == kLanesOf<T>) return store(to, v);
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return store_part(to, v, count);
#endif
  const Stored<T> stored = narrow_lanes<T>(v);
  memcpy(to, &stored, count * sizeof(T));
#endif
}

// For a loop that stores only parts of vectors, which is worth the longer code.
template <class T>
MICONV_INLINE void store_ragged(T* to, Vector<T> v, int count) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return store_pieces(to, v, count);
#endif
  store(to, v, count);
}

// The sum of a vector's lanes, taken pairwise.
template <class V>
MICONV_INLINE auto sum_lanes(V v) {
  constexpr int half = sizeof v / sizeof v[0] / 2;
  if constexpr (half == 1) {
    return v[0] + v[1];
  } else {
    typename VectorOf<std::decay_t<decltype(v[0])>, half>::type halves[2];
    memcpy(halves, &v, sizeof v);
    return sum_lanes(halves[0] + halves[1]);
  }
}

}  // namespace miconv
