// Regroups a wave's sums, through shared memory, into patches that suit a store: four neighbouring rows by
// eight columns for each lane. The columns come in runs as long as a copy, which neighbouring lanes continue.
#pragma once

#include "gpu/common/pack.h"
#include "gpu/mma/tile.h"

namespace miconv::mma {

template <class Tile>
struct Patches {
  static constexpr int kRun = Tile::kRun, kAcross = Tile::kWaveN / kPatchColumns;
  static constexpr int kDown = kWaveLanes / kAcross, kRows = kDown * kPatchRows;  // of a wave, at a time
  static constexpr int kCount = Tile::kWaveM / kRows;
  static constexpr int kPitch = kPatch + 4;  // the padding spreads the lanes over the banks
  static constexpr int kWaveBytes = kWaveLanes * kPitch * sizeof(float);
  // Some waves have room in a vacant stage, and the others after the ring.
  static constexpr int kInStage = std::min(Tile::kStageBytes / kWaveBytes, Tile::kWaves);
  static constexpr int kEnd = Tile::kRingBytes + (Tile::kWaves - kInStage) * kWaveBytes;
  static_assert(kRows % kSide == 0 && kCount > 0);

  char *shared, *vacant_stage;

  // In the tile: a lane's first column, and how far its j-th lies from that.
  static MICONV_INLINE int first_column() {
    return Tile::wave_column(Tile::wave()) + lane() % kAcross * kRun;
  }
  static MICONV_INLINE int column(uint32_t j) { return j / kRun * (kAcross * kRun) + j % kRun; }

  MICONV_INLINE float* of_wave(int wave) const {
    const bool in_stage = kInStage == Tile::kWaves || wave < kInStage;
    char* first = in_stage ? vacant_stage : shared + (Tile::kRingBytes - kInStage * kWaveBytes);
    return reinterpret_cast<float*>(first + wave * kWaveBytes);
  }

  // A wave's row and column, as an index into its patches. The indices of separate bits add.
  static MICONV_INLINE uint32_t index(uint32_t row, uint32_t column) {
    return (row / kPatchRows * kAcross + column / kRun % kAcross) * kPitch +
           row % kPatchRows * kPatchColumns + column / (kRun * kAcross) * kRun + column % kRun;
  }

  // Calls visit(its first row in the tile, its values, the place that they have left) for each patch of this
  // lane, in a rolled loop.
  template <class Visit>
  MICONV_INLINE void for_each(const typename Tile::Sums& sums, Visit visit) const {
    float* own = of_wave(Tile::wave());
    put(sums, 0, own);
#pragma unroll 1
    for (int patch = 0; patch < kCount; ++patch) {
#pragma unroll
      for (int later = 1; later < kCount; ++later)
        if (patch == later) sync_wave(), put(sums, later, own);
      float values[kPatch], *place = own + lane() * kPitch;
#pragma unroll
      for (int i = 0; i < kPatch; i += 4) {
        const auto four = Pack<float, 4>::of(place + i);
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i + j] = four.at[j];
      }
      visit(Tile::wave_row(Tile::wave()) + patch * kRows + lane() / kAcross * kPatchRows, values, place);
    }
  }

 private:
  static MICONV_INLINE void put(const typename Tile::Sums& sums, int patch, float* own) {
    constexpr int kAdjacent = Square::kAdjacent < kRun ? Square::kAdjacent : kRun;
    own += index(Square::lane_row(lane()), Square::lane_column(lane()));
#pragma unroll
    for (int m = 0; m < kRows / kSide; ++m) {
#pragma unroll
      for (int n = 0; n < Tile::kSquaresN; ++n) {
#pragma unroll
        for (int i = 0; i < Square::kCount; i += kAdjacent) {
          Pack<float, kAdjacent> some;
#pragma unroll
          for (int j = 0; j < kAdjacent; ++j) some.at[j] = sums[patch * kRows / kSide + m][n].values[i + j];
          Pack<float, kAdjacent>::of(own + index(m * kSide + Square::row(i), n * kSide + Square::column(i))) =
              some;
        }
      }
    }
    sync_wave();
  }
};

// Rounds values[0], values[kStep] and so on into kCount adjacent and aligned elements.
template <int kCount, int kStep, class T>
MICONV_INLINE void store_run(bool wanted, T* to, const float* values) {
  Pack<uint32_t, kCount * sizeof(T) / 4> words;
#pragma unroll
  for (int i = 0; i < int(sizeof words / 4); ++i) {
    if constexpr (sizeof(T) == 2) {
      words.at[i] = pack_pair<T>(values[2 * i * kStep], values[(2 * i + 1) * kStep]);
    } else {
      words.at[i] = bit_cast<uint32_t>(values[i * kStep]);
    }
  }
  store_if(wanted, to, words);
}

template <class T, int kCount>
struct LoadedRun {
  static constexpr int kPerWord = 4 / sizeof(T);
  using Words = Pack<uint32_t, kCount / kPerWord>;
  Words words;

  MICONV_INLINE void load(bool wanted, const T* from) {
    words = {};
    if (wanted) words = *reinterpret_cast<const Words*>(from);
  }
  MICONV_INLINE float operator[](int i) const { return unpack<T>(words.at[i / kPerWord], i % kPerWord); }
};

}  // namespace miconv::mma
