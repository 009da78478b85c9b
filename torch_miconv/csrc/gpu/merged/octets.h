// Moving a row of `wgmma`'s sums to or from a matrix in memory, 16 bytes to a lane.
#pragma once

#include "gpu/merged/layer.h"

namespace miconv::merged {

using Words = Pack<uint32_t, 4>;

// Between the two channels that a lane has of each of four octets, and one whole octet. It is its own
// inverse.
MICONV_INLINE Words transposed(Words words) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const bool upper = threadIdx.x & bit;
      const uint32_t other = shuffle_xor(upper ? words.at[i] : words.at[i + bit], bit);
      words.at[i] = upper ? other : words.at[i], words.at[i + bit] = upper ? words.at[i + bit] : other;
    }
  return words;
}

// A lane's octet, among 32 channels of one row of a matrix.
struct Octet {
  int index;
  bool exists;

  MICONV_INLINE Octet(int row, bool has_row, int first_channel, int channels)
      : index(row * (channels >> 3) + (first_channel >> 3) + threadIdx.x % 4),
        exists(has_row && first_channel + int(threadIdx.x % 4 * 8) < channels) {}

  MICONV_INLINE Words load(const void* matrix) const {
    Words words{};
    if (exists && matrix) words = static_cast<const Words*>(matrix)[index];
    return words;
  }
  MICONV_INLINE void store(T* matrix, Words words) const {
    store_if(exists, reinterpret_cast<Words*>(matrix) + index, words);
  }
};

}  // namespace miconv::merged
