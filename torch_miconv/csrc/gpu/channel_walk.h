// Runs the passes and finishers of common/channel_pass.h on a GPU. fused/tiling.py plans the walk.
//
// A thread keeps to one column of vectors, so its constants and tallies stay in registers. A block is a tile
// of columns by rows. Blocks take rows in turn, so that together they sweep through memory in order.
#pragma once

#include "common/channel_pass.h"
#include "gpu/runtime.h"

namespace miconv {

constexpr int kWalkThreads = 256, kAccessBytes = 16;  // as in fused/tiling.py

template <class S, int count>
struct Lanes {
  S values[count];

  MICONV_INLINE S operator[](int i) const { return values[i]; }

#define MICONV_LANEWISE(op)                                                         \
  MICONV_INLINE Lanes operator op(Lanes other) const {                              \
    for (int i = 0; i < count; ++i) other.values[i] = values[i] op other.values[i]; \
    return other;                                                                   \
  }
  MICONV_LANEWISE(+) MICONV_LANEWISE(-) MICONV_LANEWISE(*)
#undef MICONV_LANEWISE
};

// Accesses of kAccessBytes, or of one element where the shape allows no more.
template <class T, int lanes>
struct GpuAccess {
  using Element = T;
  using S = Accumulator<T>;
  using Vector = Lanes<S, lanes>;
  using Raw = std::conditional_t<lanes == 1, T, uint4>;
  using Spot = int64_t;  // counts vectors. A mask has a byte for each.
  static constexpr int kLanes = lanes;
  static constexpr bool kMasks = lanes > 1;

  static MICONV_INLINE Raw fetch(const T* from, Spot spot) {
    return reinterpret_cast<const Raw*>(from)[spot];
  }
  static MICONV_INLINE Raw fetch_any(const T* from, Spot spot) { return from ? fetch(from, spot) : Raw{}; }
  static MICONV_INLINE Vector within(Spot, Vector v) { return v; }

  static MICONV_INLINE Vector widen(Raw raw) {
    const auto elements = bit_cast<Lanes<T, lanes>>(raw);
    return generate([&](int i) { return miconv::widen(elements[i]); });
  }

  static MICONV_INLINE void put(T* to, Spot spot, Vector v) {
    Lanes<T, lanes> elements;
    for (int i = 0; i < lanes; ++i) elements.values[i] = narrow<T>(v[i]);
    reinterpret_cast<Raw*>(to)[spot] = bit_cast<Raw>(elements);
  }

  static MICONV_INLINE Vector splat(S value) {
    return generate([&](int) { return value; });
  }

  // A bit for each lane whose gradient passes a ReLU.
  static MICONV_INLINE uint8_t open_lanes(Vector v) {
    uint32_t bits = 0;
    for (int i = 0; i < lanes; ++i) bits |= v[i] <= 0 ? 0 : 1 << i;
    return uint8_t(bits);
  }

  static MICONV_INLINE Vector keep_lanes(uint32_t bits, Vector v) {
    return generate([&](int i) { return bits & 1 << i ? v[i] : S(0); });
  }

  // The commonest activations are inline. One copy of the others serves the whole unrolled loop.
  template <class Apply>
  static MICONV_INLINE Vector map(const ActivationFunction<S>& f, Apply, Vector a, Vector b) {
    using A = Activation;
    if (f.mode == A::identity) return each<Apply>(Activate<A::identity, S>{}, a, b);
    if (f.mode == A::relu) return each<Apply>(Activate<A::relu, S>{}, a, b);
    if (f.mode == A::clipped_relu) return each<Apply>(Activate<A::clipped_relu, S>{f.alpha}, a, b);
    return map_any<Apply>(f, a, b);
  }

 private:
  template <class Make>
  static MICONV_INLINE Vector generate(Make make) {
    Vector v;
#pragma unroll
    for (int i = 0; i < lanes; ++i) v.values[i] = make(i);
    return v;
  }

  template <class Apply, class F>
  static MICONV_INLINE Vector each(F f, Vector a, Vector b) {
    return generate([&](int i) { return Apply{}(f, a[i], b[i]); });
  }

  template <class Apply>
  static __device__ __attribute__((noinline)) Vector map_any(ActivationFunction<S> activation, Vector a,
                                                             Vector b) {
    activation.with([&](auto f) { a = each<Apply>(f, a, b); });
    return a;
  }
};

// Adds up the rows of items[rows][width] into its first row, always in the same order.
template <class Item>
MICONV_INLINE void add_rows(Item* items, int rows, int width) {
  __syncthreads();
  while (rows > 1) {
    const int kept = (rows + 1) / 2;
    for (int i = threadIdx.x; i < (rows - kept) * width; i += kWalkThreads)
      items[i] = items[i] + items[kept * width + i];
    rows = kept;
    __syncthreads();
  }
}

// Row r of a column lies at origin + column column_stride + r / run run_stride + r % run, in vectors.
struct Tiling {
  int64_t columns, rows, run, origin, column_stride, run_stride, adjacent, channels;
  int tile_columns, tile_rows, tiles, chunks;
};

// Steps through one thread's rows with no division.
class Cursor {
 public:
  int left;

  MICONV_INLINE Cursor(const Tiling& tiling, int64_t column, int64_t row, bool active) {
    const int64_t step = int64_t(tiling.chunks) * tiling.tile_rows;
    left = active && row < tiling.rows ? int((tiling.rows - row + step - 1) / step) : 0;
    place_ = row % tiling.run;
    spot_ = tiling.origin + column * tiling.column_stride + row / tiling.run * tiling.run_stride + place_;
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
  constexpr int lanes = Access::kLanes, depth = (8 + Pass::kStreams - 1) / Pass::kStreams;
  const Pass& pass = job.pass;
  const Tiling& tiling = job.tiling;
  const int thread = threadIdx.x, x = thread % tiling.tile_columns, y = thread / tiling.tile_columns;
  const int64_t chunk = blockIdx.x / tiling.tiles,
                first = int64_t(blockIdx.x % tiling.tiles) * tiling.tile_columns;
  Cursor cursor(tiling, first + x, chunk * tiling.tile_rows + y,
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
      loaded[i] = i < cursor.left ? pass.load(spots[i]) : typename Pass::Loaded{};
    }
  };
  load();

  Constants<typename Access::Vector, Pass::kConstants> constants{};
  if constexpr (Pass::kConstants > 0) {
    __shared__ S table[Pass::kConstants][kWalkThreads];
    if (owns_lane) {
      const auto scalars = pass.constants(own_channel);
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
      if (i < cursor.left) pass.visit(spots[i], loaded[i], constants, tally);
    cursor.left -= depth;
    load();
  }

  if constexpr (kTallies<Pass>) {
    if (!job.partials) return;
    __shared__ typename Pass::Tally::Partial items[kWalkThreads * lanes];
#pragma unroll
    for (int lane = 0; lane < lanes; ++lane) items[thread * lanes + lane] = tally.lane(lane);
    add_rows(items, tiling.tile_rows, tile_lanes);
    if (owns_lane) write_partial(items[thread], job.partials, chunk, own_lane, tiling.columns * lanes);
  }
}

template <class Finisher>
struct FinishJob {
  Finisher finisher;
  int sharers;  // threads per channel, a power of two
};

template <class Finisher>
__global__ void __launch_bounds__(kWalkThreads) channel_finish_kernel(const FinishJob<Finisher> job) {
  constexpr int depth = 4;
  const Finisher& finisher = job.finisher;
  const PartialLayout& layout = finisher.layout;
  const int width = kWalkThreads / job.sharers, sharer = threadIdx.x / width;
  const int64_t channel = int64_t(blockIdx.x) * width + threadIdx.x % width;
  const uint32_t per_row = uint32_t(layout.per_row), items = uint32_t(layout.rows) * per_row;
  await_previous_kernel();

  __shared__ typename Finisher::Total totals[kWalkThreads];
  typename Finisher::Total total{};
  double origin = 0;
  if (channel < layout.channels) {
    origin = finisher.origin(channel);
    for (uint32_t first = sharer; first < items; first += depth * job.sharers) {
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        // Reading an item again in place of one past the end keeps branches from between the loads.
        const uint32_t wanted = first + i * job.sharers, item = wanted < items ? wanted : first;
        const auto sum = total + finisher.read(layout.at(channel, item / per_row, item % per_row), origin);
        if (wanted < items) total = sum;
      }
    }
  }
  totals[threadIdx.x] = total;
  add_rows(totals, job.sharers, width);
  if (sharer == 0 && channel < layout.channels) finisher.write(channel, totals[threadIdx.x], origin);
}

class GpuWalk {
 public:
  template <template <class> class Pass, class T>
  static Step pass(const Arguments& arguments) {
    return arguments.integer("lanes") == 1
               ? pass_with<Pass, GpuAccess<T, 1>>(arguments)
               : pass_with<Pass, GpuAccess<T, kAccessBytes / sizeof(T)>>(arguments);
  }

  template <class Finisher>
  static Step finisher(const Arguments& arguments) {
    const PartialLayout layout(arguments);
    int sharers = 1;
    while (sharers < kWalkThreads && sharers * kItemsPerSharer < layout.rows * layout.per_row) sharers *= 2;
    const Grid grid{dim3(unsigned(ceil_div(layout.channels, kWalkThreads / sharers))), dim3(kWalkThreads)};
    return [bind = Finisher::prepare(arguments), sharers, grid](const Call& call) {
      launch(call, channel_finish_kernel<Finisher>, grid, FinishJob<Finisher>{bind(call), sharers});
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
    const Tiling tiling{wide("columns"),       wide("rows"),       wide("run"),      wide("origin"),
                        wide("column_stride"), wide("run_stride"), wide("adjacent"), wide("channels"),
                        small("tile_columns"), small("tile_rows"), small("tiles"),   small("chunks")};
    const int64_t step = int64_t(tiling.chunks) * tiling.tile_rows, place_step = step % tiling.run;
    const int64_t spot_step = step / tiling.run * tiling.run_stride + place_step;
    const Grid grid{dim3(unsigned(tiling.tiles) * tiling.chunks), dim3(kWalkThreads)};
    return [=, bind = Pass::prepare(arguments), partials = arguments.view("partials")](const Call& call) {
      launch(call, channel_pass_kernel<Pass, Access>, grid,
             PassJob<Pass, S>{bind(call), tiling, place_step, spot_step, partials.data<S>(call)});
    };
  }
};

}  // namespace miconv
