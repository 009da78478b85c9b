// Fragments and copies on AMD's cards. nvidia.h has the same names, and says what they promise.
#pragma once

#include "gpu/mma/panel.h"
#if !defined(MICONV_EMULATED_MFMA)  // a test brings its own
#include "gpu/mma/mfma.h"
#endif

namespace miconv::mma {

constexpr int kWaveLanes = 64;
constexpr bool kAsynchronousCopies = false;

MICONV_INLINE uint32_t lane() { return threadIdx.x % kWaveLanes; }
MICONV_INLINE void sync_wave() { cdna::wave_barrier(); }
MICONV_INLINE void prefetch(const void*) {}

// It waits in registers while a step is multiplied.
template <int kBytes>
struct Transfer {
  uint32_t words[kBytes / 4];

  MICONV_INLINE void start(bool wanted, char*, Source from) {
#pragma unroll
    for (uint32_t& word : words) word = 0;
    if (wanted && from.inside) cdna::load_global(words, from.address);
  }
  MICONV_INLINE void finish(bool wanted, char* to) const {
    if (wanted) cdna::store_shared(to, words);
  }
};

MICONV_INLINE void close_copies() {}
template <int kLatest>
MICONV_INLINE void await_copies() {}

// Each 16 lanes hold a quarter of the slice's depth, a line to a lane.
template <class P, bool kSecond>
struct Fragment {
  static constexpr int kCount = kSliceBytes / 4 / P::kSize;
  uint64_t bits;

  static MICONV_INLINE uint32_t origin(uint32_t line) {
    return P::at(0, line + lane() % kSide, lane() / kSide * kCount);
  }

  MICONV_INLINE void load(const char* shared, uint32_t offset) {
    if constexpr (P::kTransposed) {
      using Element = std::conditional_t<P::kSize == 2, uint16_t, uint32_t>;
      bits = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        bits |= uint64_t(*reinterpret_cast<const Element*>(shared + P::at(offset, 0, i))) << 8 * P::kSize * i;
    } else {
      bits = *reinterpret_cast<const uint64_t*>(shared + offset);
    }
  }

  MICONV_INLINE void round() {}  // floats are multiplied whole
};

// The instruction leaves four rows of one column in a lane. With the operands swapped, they are four columns.
struct Square {
  static constexpr int kCount = 4, kAdjacent = 4;
  float values[kCount];

  static MICONV_INLINE uint32_t lane_row(uint32_t lane) { return lane % kSide; }
  static MICONV_INLINE uint32_t lane_column(uint32_t lane) { return lane / kSide * 4; }
  static MICONV_INLINE uint32_t row(uint32_t) { return 0; }
  static MICONV_INLINE uint32_t column(uint32_t i) { return i; }

  template <class T, class A, class B>
  MICONV_INLINE void add_product(const A& a, const B& b) {
    if constexpr (sizeof(T) == 2) {
      cdna::mfma<T>(values, b.bits, a.bits);
    } else {  // the even depths, then the odd ones
      cdna::mfma<T>(values, uint32_t(b.bits), uint32_t(a.bits));
      cdna::mfma<T>(values, uint32_t(b.bits >> 32), uint32_t(a.bits >> 32));
    }
  }
};

}  // namespace miconv::mma
