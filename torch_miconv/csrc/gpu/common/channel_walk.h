// Runs the passes and finishers of common/channel_pass.h on a GPU. channel_walk.py plans the walk.
//
// A thread keeps to one column of vectors, so its constants and tallies stay in registers. A block is a tile
// of columns by rows. Blocks take rows in turn, so that together they sweep through memory in order.
#pragma once

#include "common/channel_pass.h"
#include "gpu/common/access.h"
#include "gpu/common/divisor.h"

namespace miconv {

constexpr int kWalkThreads = 256;  // as in channel_walk.py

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

// Within a sample, row r of a column lies at origin + column column_stride + r / run run_stride + r % run.
// These count vectors.
struct Tiling {
  int64_t columns, rows, run, origin, column_stride, run_stride, sample_stride, adjacent, channels;
  int tile_columns, tile_rows, tiles, chunks;
  int64_t pitch;  // with the next, for GpuPitchedAccess
  Divisor pixel_vectors;
};

// Steps through one thread's rows with no division.
class Cursor {
 public:
  int left;

  MICONV_INLINE Cursor(const Tiling& tiling, int64_t sample, int64_t column, int64_t row, bool active) {
    const int64_t step = int64_t(tiling.chunks) * tiling.tile_rows;
    left = active && row < tiling.rows ? int((tiling.rows - row + step - 1) / step) : 0;
    place_ = row % tiling.run;
    spot_ = tiling.origin + sample * tiling.sample_stride + column * tiling.column_stride +
            row / tiling.run * tiling.run_stride + place_;
  }

  MICONV_INLINE int64_t next(const Tiling& tiling, int64_t place_step, int64_t spot_step) {
    const int64_t spot = spot_;
    place_ += place_step, spot_ += spot_step;
    if (place_ >= tiling.run) place_ -= tiling.run, spot_ += tiling.run_stride - tiling.run;
    return spot;
  }

 private:
  int64_t spot_, place_;  // the latter within the run
};

template <class Pass, class S>
struct PassJob {
  Pass pass;
  Tiling tiling;
  int64_t place_step, spot_step;  // between a thread's successive rows
  S* partials;
};

// Two blocks fit a multiprocessor, and each thread has about eight loads in flight.
template <class Pass, class Access>
__global__ void __launch_bounds__(kWalkThreads, 2)
    channel_pass_kernel(const PassJob<Pass, typename Access::S> job) {
  using S = typename Access::S;
  constexpr int lanes = Access::kLanes, depth = (kMaySpill ? 7 + Pass::kStreams : 8) / Pass::kStreams;
  const Pass& pass = job.pass;
  const Tiling& tiling = job.tiling;
  const int thread = threadIdx.x, x = thread % tiling.tile_columns, y = thread / tiling.tile_columns;
  const unsigned partial_row = blockIdx.x / tiling.tiles;
  const int64_t sample = partial_row / tiling.chunks, chunk = partial_row % tiling.chunks;
  const int64_t first = int64_t(blockIdx.x % tiling.tiles) * tiling.tile_columns;
  Cursor cursor(tiling, sample, first + x, chunk * tiling.tile_rows + y,
                y < tiling.tile_rows && first + x < tiling.columns);
  // Besides, the first threads each see to one lane of one column: its constants, and its partial.
  const int tile_lanes = tiling.tile_columns * lanes;
  const int64_t own_lane = first * lanes + thread;
  const bool owns_lane = thread < tile_lanes && own_lane < tiling.columns * lanes;
  const int64_t own_channel = own_lane / tiling.adjacent % tiling.channels;
  await_previous_kernel();

  int64_t spots[depth];
  typename Pass::Loaded loaded[depth];
  const auto load = [&] {
#pragma unroll
    for (int i = 0; i < depth; ++i) {
      spots[i] = cursor.next(tiling, job.place_step, job.spot_step);
      loaded[i] = i < cursor.left ? pass.load(Access::spot(spots[i], tiling)) : typename Pass::Loaded{};
    }
  };
  load();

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
  while (cursor.left > 0) {
#pragma unroll
    for (int i = 0; i < depth; ++i)
      if (i < cursor.left) pass.visit(Access::spot(spots[i], tiling), loaded[i], constants, tally);
    cursor.left -= depth;
    load();
  }

  if constexpr (kTallies<Pass>) {
    if (!job.partials) return;
    __shared__ BlockItems<typename Pass::Tally::Partial, lanes> items;
#pragma unroll
    for (int lane = 0; lane < lanes; ++lane) items[thread * lanes + lane] = tally.lane(lane);
    items.add_rows(tiling.tile_rows, tile_lanes);
    if (owns_lane) write_partial(items[thread], job.partials, partial_row, own_lane, tiling.columns * lanes);
  }
}

template <class Finisher>
struct FinishJob {
  Finisher finisher;
  Divisor per_row;
  int sharers;  // threads per channel, a power of two
};

template <class Finisher>
__global__ void __launch_bounds__(kWalkThreads, 2) channel_finish_kernel(const FinishJob<Finisher> job) {
  constexpr int depth = 4;
  const Finisher& finisher = job.finisher;
  const auto& layout = finisher.layout;
  const int width = kWalkThreads / job.sharers, sharer = threadIdx.x / width;
  const int64_t channel = int64_t(blockIdx.x) * width + threadIdx.x % width;
  const int items = int(layout.rows * layout.per_row);
  await_previous_kernel();

  __shared__ BlockItems<typename Finisher::Total, 1> totals;
  typename Finisher::Total total{};
  typename Finisher::Context context{};
  if (channel < layout.channels) {
    context = finisher.context(channel);
    for (int first = sharer; first < items; first += depth * job.sharers) {
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        // Reading an item again in place of one past the end keeps branches from between the loads.
        const int wanted = first + i * job.sharers;
        int row = wanted < items ? wanted : first;
        const int item = job.per_row.peel(row);
        const auto sum = total + finisher.read(layout.at(channel, row, item), context);
        if (wanted < items) total = sum;
      }
    }
  }
  totals[threadIdx.x] = total;
  totals.add_rows(job.sharers, width);
  if (sharer == 0 && channel < layout.channels) finisher.write(channel, totals[threadIdx.x], context);
}

class GpuWalk {
 public:
  template <template <class> class Pass, class T>
  static Step pass(const Arguments& arguments) {
    return arguments.integer("lanes") == 1
               ? pass_with<Pass, GpuAccess<T, 1>>(arguments)
               : pass_with<Pass, GpuAccess<T, kAccessBytes / sizeof(T)>>(arguments);
  }

  // Into a slice of a channels-last tensor. A pixel is whole vectors.
  template <template <class> class Pass, class T>
  static Step pitched_pass(const Arguments& arguments) {
    return pass_with<Pass, GpuPitchedAccess<T, kAccessBytes / sizeof(T)>>(arguments);
  }

  template <class Finisher>
  static Step finisher(const Arguments& arguments) {
    const decltype(Finisher::layout) layout(arguments);
    int sharers = 1;
    while (sharers < kWalkThreads && sharers * kItemsPerSharer < layout.rows * layout.per_row) sharers *= 2;
    const Grid grid{dim3(unsigned(ceil_div(layout.channels, kWalkThreads / sharers))), dim3(kWalkThreads)};
    return [bind = Finisher::prepare(arguments), per_row = Divisor(layout.per_row), sharers,
            grid](const Call& call) {
      launch(call, channel_finish_kernel<Finisher>, grid, FinishJob<Finisher>{bind(call), per_row, sharers});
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
    const Tiling tiling{wide("columns"),
                        wide("rows"),
                        wide("run"),
                        wide("origin"),
                        wide("column_stride"),
                        wide("run_stride"),
                        wide("sample_stride"),
                        wide("adjacent"),
                        wide("channels"),
                        small("tile_columns"),
                        small("tile_rows"),
                        small("tiles"),
                        small("chunks"),
                        arguments.integer_or_zero("pitch"),
                        Divisor(wide("columns"))};
    const int64_t step = int64_t(tiling.chunks) * tiling.tile_rows, place_step = step % tiling.run;
    const int64_t spot_step = step / tiling.run * tiling.run_stride + place_step;
    const Grid grid{dim3(unsigned(wide("samples") * tiling.tiles * tiling.chunks)), dim3(kWalkThreads)};
    return [=, bind = Pass::prepare(arguments), partials = arguments.view("partials")](const Call& call) {
      launch(call, channel_pass_kernel<Pass, Access>, grid,
             PassJob<Pass, S>{Pass{bind(call)}, tiling, place_step, spot_step, partials.data<S>(call)});
    };
  }
};

}  // namespace miconv
