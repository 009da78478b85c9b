// How a GEMM is cut into tiles and shared among the thread blocks, and how a tile's operands are buffered.
#pragma once

#include "common/kernel.h"
#include "gpu/common/tally_rows.h"
#include "gpu/sm90/shared.h"

namespace miconv::sm90 {

// With three taps a step, the pixels are loaded once, with this many more lines, and each tap of a filter
// row reads them from another line on. That takes two thirds of the traffic off L2.
constexpr int kHaloLines = 8;

// Two warpgroups multiply, or three for 192 rows. As one team they share each tile's rows. As two they take
// tiles in turn, so that one stores while the other multiplies.
template <class Element, int kRows, int kColumns, int kTeamCount, int kTapsPerStep, bool kIsBanded>
struct Tile {
  using T = Element;
  static constexpr int kM = kRows, kN = kColumns, kTeams = kTeamCount, kTaps = kTapsPerStep;
  // B is zero but for 16 x 16 blocks on its diagonal, so each slice of K reaches only 16 columns.
  static constexpr bool kBanded = kIsBanded;
  static constexpr int kLine = kLineBytes / sizeof(T);  // elements in a line, and a step's depth
  static constexpr int kBlockBytes = kLine * kLineBytes;
  static constexpr int kWarpgroups = kM == 192 ? 3 : 2, kConsumerThreads = 128 * kWarpgroups;
  static constexpr int kThreads = 128 + kConsumerThreads, kTeamThreads = kConsumerThreads / kTeams;
  static constexpr int kRowBlocks = kM * kTeams / (64 * kWarpgroups);  // of 64 rows, per warpgroup
  static constexpr int kColumnBlocks = kN / kLine;
  static_assert(kRowBlocks * kN <= 256, "the sums must leave registers for the epilogue");
  using Sums = float[kRowBlocks * kN / 2];
};

struct TilePlace {
  int n, group, m, phase, sample;  // n and m count tiles. Unless samples are kept apart, the batch is one.
};

// Some consecutive steps of one tile.
struct Work {
  TilePlace place;
  int first_step, steps;
  int partial;  // where its sums go in the workspace, or -1 if it is the whole tile
};

// Block b takes items b, b + blocks and so on. The first items are whole tiles. The tiles left over, which
// would not fill the GPU, are each split into `splits` items, whose sums a second kernel adds in order.
// If all tiles are split and each block has one item, a tile's blocks may form a cluster and add them
// instead.
struct Schedule {
  int tile_m, tile_n, whole_tiles, splits, items;
  Divisor n_tiles, groups, m_tiles, phases, split_tiles, split_divisor;
  TallyRows tally_rows;  // of one set of columns, whose teams are the workers
  bool clustered;
  bool down_first;  // L2 merges the requests of neighbouring blocks, so those should share the larger operand

  explicit Schedule(const Arguments& arguments)
      : tile_m(int(arguments.integer("tile_m"))),
        tile_n(int(arguments.integer("tile_n"))),
        whole_tiles(int(arguments.integer("whole_tiles"))),
        splits(int(arguments.integer("splits"))),
        items(int(whole_tiles + splits * arguments.integer("split_tiles"))),
        n_tiles(arguments.integer("n_tiles")),
        groups(arguments.integer("groups")),
        m_tiles(arguments.integer("m_tiles")),
        phases(arguments.integer("phases")),
        split_tiles(std::max<int64_t>(arguments.integer("split_tiles"), 1)),
        split_divisor(splits),
        tally_rows(arguments),
        clustered(arguments.integer("clustered")),
        down_first(arguments.integer("down_first")) {}

  MICONV_INLINE TilePlace place(int tile) const {
    TilePlace place;
    if (down_first) place.m = m_tiles.peel(tile);
    place.n = n_tiles.peel(tile);
    place.group = groups.peel(tile);
    if (!down_first) place.m = m_tiles.peel(tile);
    place.phase = phases.peel(tile);
    place.sample = tile;
    return place;
  }

  MICONV_INLINE int row_of_moments(int tile) const {
    return tally_rows.after(groups.quotient(n_tiles.quotient(tile)));
  }

  template <class Gemm>
  MICONV_INLINE Work work(const Gemm& gemm, int item) const {
    if (item < whole_tiles) {
      const TilePlace at = place(item);
      return {at, 0, gemm.steps(at), -1};
    }
    int part = item - whole_tiles, tile = item;
    if (clustered) {
      part = split_divisor.peel(tile);
    } else {
      tile = whole_tiles + split_tiles.peel(part);
    }
    const TilePlace at = place(tile);
    const int steps = gemm.steps(at), share = split_divisor.quotient(steps + splits - 1),
              first = min(part * share, steps);
    return {at, first, min(share, steps - first), clustered ? -1 : item - whole_tiles};
  }
};

// A line's worth of a tile's columns, in the result.
struct Columns {
  int64_t offset;
  int count;  // how many of them exist; may be negative, or more than a line
  int channel;
};

// A stage holds one step's A and then its B. Where every tile of a thread block has the same B, and all of it
// fits, B is resident instead: the first tile loads it behind the stages, and it stays.
struct RingPlan {
  Divisor stages;
  int stage_bytes, a_bytes, b_bytes;
  bool resident;
};

// A thread's place in the ring of stages.
struct Ring {
  const RingPlan& plan;
  uint32_t base, barriers;
  int index = 0, lap = 0;

  MICONV_INLINE uint32_t a() const { return base + index * plan.stage_bytes; }
  MICONV_INLINE uint32_t b(int step) const {
    return plan.resident ? base + plan.stages.value * plan.stage_bytes + step * plan.b_bytes
                         : a() + plan.a_bytes;
  }
  MICONV_INLINE bool loads_b(int item) const { return !plan.resident || item == blockIdx.x; }

  MICONV_INLINE Barrier empty() const { return {barriers + 24 * index}; }
  MICONV_INLINE Barrier landed() const { return {barriers + 24 * index + 8}; }
  MICONV_INLINE Barrier transposed() const { return {barriers + 24 * index + 16}; }

  MICONV_INLINE void advance() {
    if (++index == plan.stages.value) index = 0, lap ^= 1;
  }
  MICONV_INLINE void skip(int steps) {
    steps += index;
    index = plan.stages.peel(steps);
    lap ^= steps % 2;
  }
};

}  // namespace miconv::sm90
