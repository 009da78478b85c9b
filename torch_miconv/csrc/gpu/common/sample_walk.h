// Runs the finishing pass of common/finish.h on a GPU. channel_walk.py plans the walk.
//
// A block is a task, and a thread keeps to one column. The blocks of a tile take its rows in turn.
#pragma once

#include "common/finish.h"
#include "gpu/common/channel_walk.h"

namespace miconv {

// A vector moves as one access where it is whole and aligned, and otherwise by elements.
template <class T, int lanes = kAccessBytes / sizeof(T)>
struct GpuSliceAccess : GpuAccess<T, lanes> {
  using Spot = Site;
  using Vector = Lanes<Accumulator<T>, lanes>;

  static MICONV_INLINE uint4 fetch_any(const Slice<T>& from, const Site& site) {
    if (!from.data) return {};
    const T* first = from.at(site);
    if (is_one_access(first, from, site)) return *reinterpret_cast<const uint4*>(first);
    Lanes<T, lanes> elements{};
#pragma unroll
    for (int i = 0; i < lanes; ++i, first += from.lane_stride)
      if (i < site.lanes) elements.values[i] = *first;
    return bit_cast<uint4>(elements);
  }

  static MICONV_INLINE void put(const Slice<T>& to, const Site& site, Vector v) {
    T* first = to.at(site);
    if (is_one_access(first, to, site)) return GpuAccess<T, lanes>::put(first, 0, v);
#pragma unroll
    for (int i = 0; i < lanes; ++i, first += to.lane_stride)
      if (i < site.lanes) *first = narrow<T>(v[i]);
  }

  static MICONV_INLINE Vector within(const Site& site, Vector v) {
    return GpuAccess<T, lanes>::keep_lanes((1u << site.lanes) - 1, v);
  }

  static MICONV_INLINE Vector rounded(Vector v) {
#pragma unroll
    for (auto& value : v.values) value = widen(narrow<T>(value));
    return v;
  }

 private:
  static MICONV_INLINE bool is_one_access(const T* first, const Slice<T>& tensor, const Site& site) {
    return tensor.lane_stride == 1 && site.lanes == lanes &&
           reinterpret_cast<uintptr_t>(first) % kAccessBytes == 0;
  }
};

template <class Pass, class S>
struct FinishPassJob {
  Pass pass;
  SampleTiling tiling;
  S* moments;
};

template <class Pass, class Access>
__global__ void __launch_bounds__(kWalkThreads, kMaySpill ? 2 : 1)
    finish_pass_kernel(const FinishPassJob<Pass, typename Access::S> job) {
  using S = typename Access::S;
  constexpr int lanes = Access::kLanes, depth = 2;
  const Pass& pass = job.pass;
  const SampleTiling& tiling = job.tiling;
  // Neighbouring threads take neighbouring vectors.
  const int thread = threadIdx.x, tile_rows = kWalkThreads / tiling.tile_columns;
  const int x = tiling.planes ? thread / tile_rows : thread % tiling.tile_columns,
            y = tiling.planes ? thread % tile_rows : thread / tiling.tile_columns;
  const bool in_tile = x < tiling.tile_columns && y < tile_rows;
  const int moments_row = blockIdx.x / tiling.tiles, sample = moments_row / tiling.chunks;
  const int width = tiling.planes ? 1 : lanes, tile_channels = tiling.tile_columns * width;
  const int64_t first = int64_t(blockIdx.x % tiling.tiles) * tile_channels, channel = first + x * width;
  // Besides, the first threads each see to one channel: its constants, and its moments.
  const bool owns_channel = thread < tile_channels && first + thread < tiling.channels;
  await_previous_kernel();

  __shared__ S table[Pass::kConstants][kWalkThreads];
  const auto scalars =
      owns_channel ? pass.norm.constants(first + thread, sample) : Constants<S, Pass::kConstants>{};
  for (int i = 0; i < Pass::kConstants; ++i) table[i][thread] = scalars.values[i];
  __syncthreads();

  typename Pass::Tally tally{};
  if (in_tile && channel < tiling.channels) {
    Constants<typename Access::Vector, Pass::kConstants> constants;
#pragma unroll
    for (int i = 0; i < Pass::kConstants * lanes; ++i)
      constants.values[i / lanes].values[i % lanes] =
          table[i / lanes][tiling.planes ? x : x * lanes + i % lanes];
    const int64_t step = int64_t(tiling.chunks) * tile_rows;
#pragma unroll 1
    for (int64_t row = int64_t(moments_row % tiling.chunks) * tile_rows + y; row < tiling.rows;
         row += depth * step) {
      typename Pass::Loaded loaded[depth] = {};
#pragma unroll
      for (int i = 0; i < depth; ++i)
        if (row + i * step < tiling.rows)
          loaded[i] = pass.load(tiling.site(sample, channel, row + i * step, lanes));
#pragma unroll
      for (int i = 0; i < depth; ++i)
        if (row + i * step < tiling.rows)
          pass.visit(tiling.site(sample, channel, row + i * step, lanes), loaded[i], constants, tally);
    }
  }

  if constexpr (kTallies<Pass>) {
    // The items are [the tile's pixels][its channels], so no empty one comes before one that is not.
    __shared__ BlockItems<typename Pass::Tally::Partial, lanes> items;
#pragma unroll
    for (int lane = 0; lane < lanes; ++lane)
      if (in_tile)
        items[tiling.planes ? (y * lanes + lane) * tile_channels + x : y * tile_channels + x * lanes + lane] =
            tally.lane(lane);
    items.add_rows(tile_rows * (lanes / width), tile_channels);
    if (owns_channel) write_partial(items[thread], job.moments, moments_row, first + thread, tiling.channels);
  }
}

struct GpuSampleWalk {
  template <class T, bool kMoments>
  static Step pass(const Arguments& arguments) {
    using Access = GpuSliceAccess<T>;
    using Pass = FinishPass<Access, kMoments>;
    using S = typename Access::S;
    return [bind = Pass::prepare(arguments), tiling = SampleTiling(arguments),
            moments = arguments.view("moments")](const Call& call) {
      launch(call, finish_pass_kernel<Pass, Access>, {dim3(unsigned(tiling.tasks())), dim3(kWalkThreads)},
             FinishPassJob<Pass, S>{bind(call), tiling, moments.data<S>(call)});
    };
  }
};

}  // namespace miconv
