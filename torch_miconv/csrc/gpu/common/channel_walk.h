// Runs the passes and finishers of common/channel_pass.h on a GPU. channel_walk.py plans the walk, which goes
// by columns or, in plane_walk.h, by planes.
//
// A thread keeps to one column of vectors, so its constants and tallies stay in registers. A block is a tile
// of columns by rows. Blocks take rows in turn, so that together they sweep through memory in order, or
// where there are many blocks each takes a `span` of rows.
#pragma once

#include "gpu/common/plane_walk.h"

namespace miconv {

// Shared memory with `lanes` consecutive items for each thread, spread so that no two meet in a bank.
template <class Item, int lanes>
struct BlockItems {
  Item items[lanes][kWalkThreads + 32 / lanes];

  MICONV_INLINE Item& operator[](unsigned index) { return items[index % lanes][index / lanes]; }

  // Takes the items as [rows][width] and adds the rows up into the first, always in the same order.
  MICONV_INLINE void add_rows(int rows, int width) {
    __syncthreads();
    while (rows > 1) {
      const int kept = (rows + 1) / 2;
#pragma unroll 1
      for (int i = threadIdx.x; i < (rows - kept) * width; i += kWalkThreads)
        (*this)[i] = (*this)[i] + (*this)[kept * width + i];
      rows = kept;
      __syncthreads();
    }
  }
};

// Each sample is a matrix of vectors.
struct Tiling {
  int64_t columns, rows, row_step, adjacent, channels;
  int samples, tile_columns, tile_rows, tiles, chunks, span;
  bool backwards;
  Divisor pixel_vectors;  // for GpuGappedAccess
};

template <class Pass, class S>
struct PassJob {
  Pass pass;
  Tiling tiling;
  int64_t step;  // between a thread's successive vectors
  S* partials;
};

// Two blocks fit a multiprocessor.
template <class Pass, class Access>
__global__ void __launch_bounds__(kWalkThreads, 2)
    channel_pass_kernel(const PassJob<Pass, typename Access::S> job) {
  using S = typename Access::S;
  constexpr int lanes = Access::kLanes;
  const Pass& pass = job.pass;
  const Tiling& tiling = job.tiling;
  const int thread = threadIdx.x, x = thread % tiling.tile_columns, y = thread / tiling.tile_columns;
  const unsigned task = blockIdx.x / tiling.tiles, chunk = task % tiling.chunks, turn = task / tiling.chunks;
  const int64_t sample = tiling.backwards ? tiling.samples - 1 - turn : turn;
  const int64_t first = int64_t(blockIdx.x % tiling.tiles) * tiling.tile_columns;
  const int64_t row = int64_t(chunk) * (tiling.span ? tiling.span : tiling.tile_rows) + y;
  const bool active = y < tiling.tile_rows && first + x < tiling.columns && row < tiling.rows;
  const int64_t start = sample * tiling.rows + (tiling.backwards ? tiling.rows - 1 - row : row);
  // Besides, the first threads each see to one lane of one column: its constants, and its partial.
  const int tile_lanes = tiling.tile_columns * lanes;
  const int64_t own_lane = first * lanes + thread;
  const bool owns_lane = thread < tile_lanes && own_lane < tiling.columns * lanes;
  const int64_t own_channel = own_lane / tiling.adjacent % tiling.channels;
  const int64_t rows = tiling.span ? min(tiling.rows - row, int64_t(tiling.span - y)) : tiling.rows - row;
  const int count = active ? int((rows + tiling.row_step - 1) / tiling.row_step) : 0;
  await_previous_kernel();

  const auto spot_of = [&](int64_t vector) { return Access::spot(vector, tiling); };
  Stream<Pass> stream(pass, start * tiling.columns + first + x, job.step, count, spot_of);

  Constants<typename Access::Vector, Pass::kConstants> constants{};
  if constexpr (Pass::kConstants > 0) {
    __shared__ S table[Pass::kConstants][kWalkThreads];
    if (owns_lane) {
      const auto scalars = pass.constants(own_channel, sample);
      for (int i = 0; i < Pass::kConstants; ++i) table[i][thread] = scalars.values[i];
    }
    __syncthreads();
    for (int i = 0; i < Pass::kConstants; ++i)
      for (int lane = 0; lane < lanes; ++lane) constants.values[i].values[lane] = table[i][x * lanes + lane];
  }

  typename Pass::Tally tally{};
  stream.drain(pass, constants, tally, spot_of);

  if constexpr (kTallies<Pass>) {
    if (!job.partials) return;
    __shared__ BlockItems<typename Pass::Tally::Partial, lanes> items;
#pragma unroll
    for (int lane = 0; lane < lanes; ++lane) items[thread * lanes + lane] = tally.lane(lane);
    items.add_rows(tiling.tile_rows, tile_lanes);
    const int64_t partial_row = sample * tiling.chunks + chunk;
    if (owns_lane) write_partial(items[thread], job.partials, partial_row, own_lane, tiling.columns * lanes);
  }
}

template <class Finisher>
struct FinishJob {
  Finisher finisher;
  Divisor per_row;
  int sharers;  // threads per channel, a power of two
};

// The block's threads are one of `blocks` parts of their channels' sharers. join(totals) adds those up.
template <int depth, class Finisher, class Join>
MICONV_INLINE void finish_channels(const FinishJob<Finisher>& job, int blocks, Join join) {
  const Finisher& finisher = job.finisher;
  const auto& layout = finisher.layout;
  const int width = kWalkThreads / job.sharers, sharers = blocks * job.sharers;
  const int sharer = blockIdx.x % blocks * job.sharers + threadIdx.x / width;
  const int64_t channel = int64_t(blockIdx.x / blocks) * width + threadIdx.x % width;
  const int items = int(layout.rows * layout.per_row);
  await_previous_kernel();

  __shared__ BlockItems<typename Finisher::Total, 1> totals;
  typename Finisher::Total total{};
  typename Finisher::Context context{};
  if (channel < layout.channels) {
    context = finisher.context(channel);
    if (items == 1) total = finisher.read(layout.at(channel, 0, 0), context);
    for (int first = sharer; items > 1 && first < items; first += depth * sharers) {
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        // Reading an item again in place of one past the end keeps branches from between the loads.
        const int wanted = first + i * sharers;
        int row = wanted < items ? wanted : first;
        const int item = job.per_row.peel(row);
        const auto sum = total + finisher.read(layout.at(channel, row, item), context);
        if (wanted < items) total = sum;
      }
    }
  }
  totals[threadIdx.x] = total;
  totals.add_rows(job.sharers, width);
  join(totals, width);
  if (sharer == 0 && channel < layout.channels) finisher.write(channel, totals[threadIdx.x], context);
}

template <class Finisher>
__global__ void __launch_bounds__(kWalkThreads, 2) channel_finish_kernel(const FinishJob<Finisher> job) {
  finish_channels<4>(job, 1, [](auto&, int) {});
}

#if defined(MICONV_OVERLAPPED_LAUNCH)
// With many rows of partials a block would have few channels, and read a few bytes of each line. From Hopper
// on, a cluster of blocks shares the rows instead.
constexpr int kClusterBlocks = 8, kClusterChannels = 8, kItemsForCluster = 512;

template <class Finisher>
__global__ void __launch_bounds__(kWalkThreads, 2) __cluster_dims__(kClusterBlocks)
    cluster_finish_kernel(const FinishJob<Finisher> job) {
  finish_channels<6>(job, kClusterBlocks, [](auto& totals, int width) {
    const int rank = blockIdx.x % kClusterBlocks;
    // Once all have added their rows up, the first block's later items are free for the others' totals.
    __cluster_barrier_arrive(), __cluster_barrier_wait();
    if (rank && threadIdx.x < width)
      *static_cast<typename Finisher::Total*>(
          __cluster_map_shared_rank(&totals[rank * width + threadIdx.x], 0)) = totals[threadIdx.x];
    __cluster_barrier_arrive(), __cluster_barrier_wait();
    if (rank == 0) totals.add_rows(kClusterBlocks, width);
  });
}
#endif

class GpuWalk {
 public:
  template <template <class> class Pass, class T>
  static Step pass(const Arguments& arguments) {
    if (arguments.has("team_size")) return plane_pass<Pass, T>(arguments);
    if (arguments.has("gapped"))
      return pass_with<Pass, GpuGappedAccess<T, kAccessBytes / sizeof(T)>>(arguments);
    return arguments.integer("lanes") == 1
               ? pass_with<Pass, GpuAccess<T, 1>>(arguments)
               : pass_with<Pass, GpuAccess<T, kAccessBytes / sizeof(T)>>(arguments);
  }

  template <class Finisher>
  static Step finisher(const Arguments& arguments) {
    const decltype(Finisher::layout) layout(arguments);
    int sharers = 1;
    while (sharers < kWalkThreads && sharers * kItemsPerSharer < layout.rows * layout.per_row) sharers *= 2;
    auto kernel = channel_finish_kernel<Finisher>;
    int64_t blocks = ceil_div(layout.channels, kWalkThreads / sharers);
#if defined(MICONV_OVERLAPPED_LAUNCH)
    if (layout.rows * layout.per_row > kItemsForCluster) {
      kernel = cluster_finish_kernel<Finisher>, sharers = kWalkThreads / kClusterChannels;
      blocks = ceil_div(layout.channels, kClusterChannels) * kClusterBlocks;
    }
#endif
    return [=, bind = Finisher::prepare(arguments), per_row = Divisor(layout.per_row)](const Call& call) {
      launch(call, kernel, {dim3(unsigned(blocks)), dim3(kWalkThreads)},
             FinishJob<Finisher>{bind(call), per_row, sharers});
    };
  }

 private:
  static constexpr int kItemsPerSharer = 4;

  template <template <class> class PassOver, class Access>
  static Step pass_with(const Arguments& arguments) {
    using Pass = PassOver<Access>;
    using S = typename Access::S;
    const auto wide = [&](const char* name) { return arguments.integer(name); };
    const auto small = [&](const char* name) { return int(arguments.integer(name)); };
    const Tiling tiling{
        wide("columns"),         wide("rows"),       wide("tile_rows") * (wide("span") ? 1 : wide("chunks")),
        wide("adjacent"),        wide("channels"),   small("samples"),
        small("tile_columns"),   small("tile_rows"), small("tiles"),
        small("chunks"),         small("span"),      small("backwards") != 0,
        Divisor(wide("columns"))};
    const int64_t step = tiling.columns * tiling.row_step * (tiling.backwards ? -1 : 1);
    const Grid grid{dim3(unsigned(wide("samples") * tiling.tiles * tiling.chunks)), dim3(kWalkThreads)};
    return [=, bind = Pass::prepare(arguments), partials = arguments.view("partials")](const Call& call) {
      launch(call, channel_pass_kernel<Pass, Access>, grid,
             PassJob<Pass, S>{Pass{bind(call)}, tiling, step, partials.data<S>(call)});
    };
  }
};

}  // namespace miconv
