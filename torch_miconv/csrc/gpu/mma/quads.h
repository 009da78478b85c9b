// The parts of a split tile in the workspace, where its sums lie in the order of the registers.
#pragma once

#include "gpu/common/pack.h"
#include "gpu/mma/tile.h"

namespace miconv::mma {

using Quad = Pack<float, 4>;

// A part holds each thread's first four sums, then each thread's next four, and so on.
template <class Tile>
struct Quads {
  static constexpr int kPerSquare = Square::kCount / 4,
                       kCount = Tile::kSquaresM * Tile::kSquaresN * kPerSquare;

  static MICONV_INLINE float* of(typename Tile::Sums& sums, int i) {
    return sums[i / kPerSquare / Tile::kSquaresN][i / kPerSquare % Tile::kSquaresN].values +
           i % kPerSquare * 4;
  }

  static MICONV_INLINE void store(typename Tile::Sums& sums, Quad* part) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float* four = of(sums, i);
      store_if(true, part + threadIdx.x + i * Tile::kThreads, Quad{four[0], four[1], four[2], four[3]});
    }
  }

  // Only so many loads are on their way at once as there are registers for.
  static MICONV_INLINE void add(typename Tile::Sums& sums, const Quad* first_part, int64_t spacing,
                                int parts) {
    constexpr int kAtOnce = 8;
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce) {
      const Quad* own = first_part + threadIdx.x;
#pragma unroll 1
      for (int part = 0; part < parts; ++part, own += spacing) {
#pragma unroll
        for (int i = first; i < first + kAtOnce; ++i) {
          const Quad quad = own[i * Tile::kThreads];
#pragma unroll
          for (int j = 0; j < 4; ++j) of(sums, i)[j] += quad.at[j];
        }
      }
    }
  }
};

}  // namespace miconv::mma
