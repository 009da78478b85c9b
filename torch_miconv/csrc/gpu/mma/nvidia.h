// Fragments and copies on NVIDIA's cards. amd.h has the same names.
#pragma once

#include "gpu/common/pack.h"
#include "gpu/mma/panel.h"
#include "gpu/mma/ptx.h"

namespace miconv::mma {

constexpr int kWaveLanes = 32;
constexpr bool kAsynchronousCopies = true;

MICONV_INLINE uint32_t lane() { return threadIdx.x % kWaveLanes; }
MICONV_INLINE void sync_wave() { __syncwarp(); }
MICONV_INLINE void prefetch(const void* address) { ptx::prefetch(address); }

// A copy into shared memory. It is there after start, finish, close_copies and await_copies, in that order.
template <int kBytes>
struct Transfer {
  MICONV_INLINE void start(bool wanted, char* to, Source from) {
    ptx::cp_async<kBytes>(wanted, to, from.address, from.inside);
  }
  MICONV_INLINE void finish(bool, char*) const {}
};

MICONV_INLINE void close_copies() { ptx::commit_group(); }

// Waits for all of this thread's closed sets of copies but the latest few.
template <int kLatest>
MICONV_INLINE void await_copies() {
  ptx::wait_group<kLatest>();
}

// A lane's part of kSide lines by one slice of the panel P. Each word is from one quarter of that. The
// instruction wants the first operand's quarters line by line, and the second's depth by depth.
template <class P, bool kSecond>
struct Fragment {
  static constexpr bool kByWords = P::kTransposed && P::kSize == 4;  // ldmatrix transposes only 16 bits
  uint32_t words[4];

  // Where in the panel this lane reads, for a fragment at `line`.
  static MICONV_INLINE uint32_t origin(uint32_t line) {
    if (kByWords) return P::at(0, line + lane() / 4, lane() % 4);
    const uint32_t quarter = lane() / 8, row = lane() % 8;
    return P::at(0, line + line_of(quarter) + (P::kTransposed ? 0 : row),
                 depth_of(quarter) + (P::kTransposed ? row : 0));
  }

  MICONV_INLINE void load(const char* shared, uint32_t offset) {
    if constexpr (kByWords) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = *reinterpret_cast<const uint32_t*>(shared + P::at(offset, line_of(i), depth_of(i)));
    } else {
      ptx::ldmatrix<P::kTransposed>(words, shared + offset);
    }
  }

  // Once, before its products. They would cut off a float's low bits, which biases the sums.
  MICONV_INLINE void round() {
#pragma unroll
    for (int i = 0; i < 4 && P::kSize == 4; ++i) words[i] = rounded_to_tf32(bit_cast<float>(words[i]));
  }

 private:
  static MICONV_INLINE uint32_t line_of(uint32_t quarter) {
    return (kSecond ? quarter / 2 : quarter % 2) * 8;
  }
  static MICONV_INLINE uint32_t depth_of(uint32_t quarter) {
    return (kSecond ? quarter % 2 : quarter / 2) * (16 / P::kSize);
  }
};

// A lane's part of kSide x kSide sums. Value i lies at the lane's row and column plus those of i.
struct Square {
  static constexpr int kCount = 8, kAdjacent = 2;
  float values[kCount];

  static MICONV_INLINE uint32_t lane_row(uint32_t lane) { return lane / 4; }
  static MICONV_INLINE uint32_t lane_column(uint32_t lane) { return lane % 4 * 2; }
  static MICONV_INLINE uint32_t row(uint32_t i) { return i / 2 % 2 * 8; }
  static MICONV_INLINE uint32_t column(uint32_t i) { return i / 4 * 8 + i % 2; }

  template <class T, class A, class B>
  MICONV_INLINE void add_product(const A& a, const B& b) {
    ptx::mma<T>(values, a.words, b.words);
    ptx::mma<T>(values + 4, a.words, b.words + 2);
  }
};

}  // namespace miconv::mma
