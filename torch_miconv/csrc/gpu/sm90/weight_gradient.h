// Backward-weights as a GEMM: rows are y's channels, columns are x's channels under each filter tap, and
// each step sums over one line's count of pixels.
//
// Columns come in blocks of one line of channels under one tap. With a halo a tile is one filter row: its
// three blocks are the same pixels in shared memory, each starting some lines after the last.
#pragma once

#include "gpu/sm90/schedule.h"
#include "gpu/sm90/tensor_map.h"

namespace miconv::sm90 {

struct WeightGradient {
  static constexpr bool kHasEpilogue = false;
  template <class Tile>
  static constexpr int kABytes = Tile::kM * kLineBytes;
  template <class Tile>
  static constexpr int kProductsPerStep = 1;
  // A warp issues its lanes' loads one by one, more slowly than they land. In TF32 the others transpose.
  template <class Tile>
  static constexpr int kLoaders = sizeof(typename Tile::T) == 2 ? 4 : 1;

  Positions positions;
  PixelReader y, x;
  Divisor line, taps_per_step, lines, filter[3];  // `lines` is how many a group's c takes
  int k, c, taps, step_count, dilation[3];        // channels are per group
  int64_t row_stride, column_stride, tap_stride;
  bool a_mn_major, b_mn_major;

  WeightGradient(const Arguments& arguments, int line_elements)
      : positions(arguments),
        y(arguments, "a"),
        x(arguments, "b"),
        line(line_elements),
        taps_per_step(arguments.integer("taps")),
        step_count(int(arguments.integer("steps"))),
        tap_stride(arguments.integer("tap_stride")),
        a_mn_major(y.kind != PixelReader::planes),
        b_mn_major(a_mn_major) {
    const View w = arguments.view("frame");
    k = int(w.size[0] / arguments.integer("groups"));
    c = int(w.size[1]);
    lines = Divisor(ceil_div(c, line_elements));
    taps = int(w.size[2] * w.size[3] * w.size[4]);
    row_stride = w.stride[0];
    column_stride = w.stride[1];
    for (int i = 0; i < 3; ++i)
      filter[i] = Divisor(w.size[2 + i]), dilation[i] = int(arguments.list("dilation")[i]);
  }

  MICONV_INLINE int steps(const TilePlace&) const { return step_count; }
  MICONV_INLINE int first_half_step(const TilePlace&) const { return step_count; }
  MICONV_INLINE int a_shift_bytes(int) const { return 0; }
  template <class Tile>
  MICONV_INLINE int b_block_bytes() const {
    return Tile::kTaps > 1 ? dilation[2] * kLineBytes : Tile::kBlockBytes;
  }

  template <class Tile>
  __host__ __device__ int b_bytes() const {
    return (Tile::kTaps > 1 ? Tile::kLine + kHaloLines : Tile::kN) * kLineBytes;
  }

  template <class Tile>
  MICONV_INLINE void load(const CUtensorMap& a_map, const CUtensorMap& b_map, const Schedule& schedule,
                          Ring ring, int warp) const {
    const int index = threadIdx.x % 32 * kLoaders<Tile> + warp;
    x.with_kind([&](auto kind) {
      for (int item = blockIdx.x; item < schedule.items; item += gridDim.x)
        load_work<Tile, kind()>(a_map, b_map, schedule.work(*this, item), item, index, ring);
    });
  }

  // Each lane loads the block of its `index`, A's first. Blocks past the edge stay unloaded: they reach only
  // sums that are never stored.
  template <class Tile, PixelReader::Kind kKind>
  MICONV_INLINE void load_work(const CUtensorMap& a_map, const CUtensorMap& b_map, const Work& work, int item,
                               int index, Ring& ring) const {
    constexpr int kABlocks = Tile::kM / Tile::kLine, kBBlocks = Tile::kColumnBlocks / Tile::kTaps;
    const TilePlace& place = work.place;
    const int row = place.m * Tile::kM + index * Tile::kLine;
    TapBlock block = block_at(place.n * Tile::kN + max(index - kABlocks, 0) * Tile::kLine);
    const bool of_y = index < kABlocks && row < k,
               of_x = index >= kABlocks && index < kABlocks + kBBlocks && block.tap < taps;
    const int bytes = __reduce_add_sync(~0u, of_y   ? Tile::kBlockBytes
                                             : of_x ? b_bytes<Tile>() / kBBlocks
                                                    : 0);
    const int channel = of_y ? place.group * k + row : place.group * c + block.channel;
    int distance[3];
#pragma unroll
    for (int i = 2; i >= 0; --i) distance[i] = of_y ? 0 : filter[i].peel(block.tap) * dilation[i];
    if (item == blockIdx.x) await_previous_kernel();
    for (int step = work.first_step; step < work.first_step + work.steps; ++step, ring.advance()) {
      const Position position = positions[step * Tile::kLine];
      const uint32_t to = ring.a() + index * Tile::kBlockBytes;
      ring.empty().wait(ring.lap ^ 1);
      if (threadIdx.x % 32 == 0) ring.landed().arrive_expecting(bytes);
      __syncwarp();
      if (of_y && y.kind == PixelReader::rows) {  // the usual case, without a jump through a table
        y.load(PixelReader::rows, a_map, to, ring.landed(), channel, position, distance);
      } else if (of_y) {
        y.load(y.kind, a_map, to, ring.landed(), channel, position, distance);
      }
      if (of_x) x.load(kKind, b_map, to, ring.landed(), channel, x.corner(position), distance);
    }
  }

  MICONV_INLINE int64_t row_offset(const TilePlace& place, int row) const {
    return row < k ? (place.group * k + row) * row_stride : -1;
  }

  MICONV_INLINE Columns columns(const TilePlace&, int column) const {
    const TapBlock block = block_at(column);
    return {block.tap * tap_stride + block.channel * column_stride, block.tap < taps ? c - block.channel : 0,
            0};
  }

 private:
  struct TapBlock {
    int tap, channel;
  };

  MICONV_INLINE TapBlock block_at(int column) const {
    int index = line.quotient(column);
    const int tap_in_step = taps_per_step.peel(index), channel = lines.peel(index) * line.value;
    return {index * taps_per_step.value + tap_in_step, channel};
  }
};

}  // namespace miconv::sm90
