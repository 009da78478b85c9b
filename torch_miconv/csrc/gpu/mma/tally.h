// The moments of what a tile stores. Its patches go back to shared memory, and each lane reads down a column
// or two. Eight columns to a lane would take more registers than there are to spare.
#pragma once

#include "common/moments.h"
#include "gpu/mma/patch.h"

namespace miconv::mma {

template <class Tile>
class Tally {
  using P = Patches<Tile>;
  // The columns of a lane, and the lanes of a column.
  static constexpr int kColumns = ceil_div(Tile::kWaveN, kWaveLanes),
                       kSharers = ceil_div(kWaveLanes, Tile::kWaveN);
  static constexpr int kRows = P::kRows / kSharers;

 public:
  // A pixel of -1 stands for none. The patch's padding takes a weight of 0 or 1 for each row.
  MICONV_INLINE void add(const float (&values)[kPatch], const int (&pixels)[kPatchRows], float* place) {
#pragma unroll
    for (int v = 0; v < kPatch; ++v) place[v] = widen(narrow<typename Tile::T>(values[v]));
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) place[kPatch + i] = pixels[i] >= 0;
    sync_wave();
    const float* rows = place - lane() * P::kPitch + P::index(lane() / Tile::kWaveN * kRows, 0);
    const float* first = rows + P::index(0, lane() % Tile::kWaveN);
    float count = 0, pivots[kColumns], sums[kColumns] = {}, squares[kColumns] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float weight = rows[P::index(row - row % kPatchRows, 0) + kPatch + row % kPatchRows];
      count += weight;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const float value = first[P::index(row, j * kWaveLanes)];
        if (row == 0) pivots[j] = weight > 0 ? value : 0;
        const float deviation = weight > 0 ? value - pivots[j] : 0;
        sums[j] += deviation, squares[j] += deviation * deviation;
      }
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      moments_[j] = moments_[j] + Moments<float>::around(pivots[j], count, sums[j], squares[j]);
    sync_wave();
  }

  // Calls visit(a column of the tile, its moments), each in one thread.
  template <class Visit>
  MICONV_INLINE void total(const P& patches, Visit visit) const {
    const auto of_wave = [&](int wave) MICONV_LAMBDA {
      return reinterpret_cast<Moments<float>*>(patches.of_wave(wave));
    };
#pragma unroll
    for (int j = 0; j < kColumns; ++j) of_wave(Tile::wave())[j * kWaveLanes + lane()] = moments_[j];
    __syncthreads();
    Tile::template share_out<Tile::kN>([&](uint32_t column) MICONV_LAMBDA {
      Moments<float> all = {};
#pragma unroll
      for (int part = 0; part < Tile::kWavesM * kSharers; ++part) {
        const int wave = part / kSharers * Tile::kWavesN + column / Tile::kWaveN;
        all = all + of_wave(wave)[part % kSharers * Tile::kWaveN + column % Tile::kWaveN];
      }
      visit(int(column), all);
    });
  }

 private:
  Moments<float> moments_[kColumns] = {};
};

}  // namespace miconv::mma
