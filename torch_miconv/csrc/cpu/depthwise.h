// Convolutions whose groups are so narrow that a vector holds one or more of them whole.
//
// Each lane multiplies its own weight by a channel of its own group. With one channel per group that channel
// is in the same lane of the source's vector; otherwise a permutation brings it there. Taps that are adjacent
// in the slab form a piece, along which each source vector is loaded once and used by every tap.
#pragma once

#include "cpu/window.h"

namespace miconv {

// How the groups lie in a vector of columns and in the matching vector of the source.
struct LaneGroups {
  int64_t channels, columns;  // per group
  int source_lanes;
  bool mixed;        // whether the permutation is needed
  Integers first{};  // for each lane, the source lane of its group's first channel

  LaneGroups(int64_t channels, int64_t columns, int lanes)
      : channels(channels),
        columns(columns),
        source_lanes(int(lanes / columns * channels)),
        mixed(channels * columns > 1) {
    for (int lane = 0; lane < lanes; ++lane) first[lane] = int(lane / columns * channels);
  }

  int64_t source_channels(int64_t column_count) const { return column_count / columns * channels; }
};

struct Piece {
  int64_t offset;  // in the slab, in floats
  int64_t slot;    // of its first tap
};

// Pieces of one length, and the kernel for them.
template <class Kernel>
struct Pass {
  Kernel kernel;
  std::vector<Piece> pieces;
};

// Cuts taps, given by their pixel in the slab, into pieces. There is always at least one pass.
// Family<taps, step, tile, mixed>::run is the kernel.
template <template <int, int, int, bool> class Family>
auto passes_for(const std::vector<int64_t>& taps, int64_t first_slot, int64_t cell_step, int64_t tile,
                bool mixed) {
  std::vector<Pass<decltype(&Family<1, 0, 8, false>::run)>> passes;
  std::vector<bool> taken(taps.size());
  const auto cut = [&](size_t length, int step, auto kernel) {
    std::vector<Piece> pieces;
    for (size_t first = 0; (!step || step == cell_step) && first + length <= taps.size(); ++first) {
      size_t run = 0;
      while (run < length && !taken[first + run] && taps[first + run] == taps[first] + int64_t(run)) ++run;
      if (run < length) continue;
      std::fill_n(taken.begin() + first, length, true);
      pieces.push_back({taps[first] * kLanes, first_slot + int64_t(first)});
    }
    if (!pieces.empty() || (!step && passes.empty())) passes.push_back({kernel, pieces});
  };
#define VARIANT(length, step)                                                                        \
  cut(length, step,                                                                                  \
      tile == 7 ? (mixed ? Family<length, step, 7, true>::run : Family<length, step, 7, false>::run) \
                : (mixed ? Family<length, step, 8, true>::run : Family<length, step, 8, false>::run));
#include "cpu/depthwise_pieces.inc"
#undef VARIANT
  return passes;
}

// Calls use(cell, tap, source vector) for every pair of one of `tile` cells and one of a piece's taps.
template <int taps, int step, int tile, bool mixed, class Use>
MICONV_INLINE void slide(const float* source, int64_t cell_floats, Integers lanes, Use use) {
  constexpr int spacing = step ? step : 1;
#pragma GCC unroll 32
  for (int i = 0; i < (tile - 1) * spacing + taps; ++i) {
    Floats v = load(source + i * (step ? kLanes : cell_floats));
    if constexpr (mixed) v = permute(v, lanes);
    in_register(v);
#pragma GCC unroll 8
    for (int tap = 0; tap < taps; ++tap) {
      if (i >= tap && (i - tap) % spacing == 0 && (i - tap) / spacing < tile)
        use((i - tap) / spacing, tap, v);
    }
  }
}

}  // namespace miconv
