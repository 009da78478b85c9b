// Channels-last. A team of neighbouring threads holds a pixel in registers, kHeld elements to a thread, and
// loads the next while it works. In backward the sums for the gain and the shift stay in registers too.
#pragma once

#include "gpu/portable/pixel_norm/lines.h"

namespace miconv::pixel_norm {

// As in passes/pixel_norm.py.
constexpr int kFewHeld = 16, kMostHeld = 24;
constexpr int most_threads(int held) { return held == kFewHeld ? 512 : 384; }

template <class T>
struct RowsJob {
  PixelProblem<T> problem;
  int64_t pixels;
  int channels, team_bits;
  Accumulator<T>* partials;  // a row for each block
  int rounds;                // of a block, in each of which its teams take the next pixels
};

// A thread's part of a pixel, as vectors. If a pixel is `kWhole` vectors, they move as such.
template <class T, int kHeld, bool kWhole>
struct Part {
  using S = Accumulator<T>;
  static constexpr int kLanes = kAccessBytes / sizeof(T), kSlots = kHeld / kLanes;
  static constexpr int kPiece = kAccessBytes / sizeof(S);
  using Access = GpuAccess<T, kLanes>;
  using Vector = typename Access::Vector;
  int rank, bits, channels;

  MICONV_INLINE int channel(int slot, int lane) const {
    return kWhole ? ((slot << bits) + rank) * kLanes + lane : ((slot * kLanes + lane) << bits) + rank;
  }
  MICONV_INLINE bool has(int slot, int lane) const { return channel(slot, kWhole ? 0 : lane) < channels; }

  MICONV_INLINE uint4 fetch(const T* pixel, bool active, int slot) const {
    if constexpr (kWhole) {
      return active && has(slot, 0) ? Access::fetch(pixel + channel(slot, 0), 0) : uint4{};
    } else {
      Lanes<T, kLanes> elements{};
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        if (active && has(slot, lane)) elements.values[lane] = pixel[channel(slot, lane)];
      return bit_cast<uint4>(elements);
    }
  }

  MICONV_INLINE void put(T* pixel, bool active, int slot, Vector v) const {
    if constexpr (kWhole) {
      store_if(active && has(slot, 0), pixel + channel(slot, 0), Access::narrowed(v));
    } else {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        if (active && has(slot, lane)) pixel[channel(slot, lane)] = narrow<T>(v[lane]);
    }
  }

  // A table in shared memory is [2, a thread's pieces, team], so that neighbours read neighbouring banks.
  MICONV_INLINE int place(int row, int element, int own_rank) const {
    return (((row * kHeld + element) / kPiece << bits) + own_rank) * kPiece + element % kPiece;
  }
  MICONV_INLINE int place_of(int row, unsigned channel) const {
    const unsigned index = kWhole ? channel / kLanes : channel, turn = index >> bits;
    return place(row, kWhole ? turn * kLanes + channel % kLanes : turn, index - (turn << bits));
  }
  MICONV_INLINE Vector read(const S* table, int row, int slot) const {
    Vector v;
#pragma unroll
    for (int lane = 0; lane < kLanes; lane += kPiece) {
      const Pack<S, kPiece> piece = Pack<S, kPiece>::of(table + place(row, slot * kLanes + lane, rank));
      for (int i = 0; i < kPiece; ++i) v.values[lane + i] = piece.at[i];
    }
    return v;
  }
};

// Sums over a team. Those of more than 32 threads meet in shared memory, in two places by turns.
template <class S>
struct TeamSum {
  int size, turn = 0;

  template <int count>
  MICONV_INLINE Sums<S, count> operator()(Sums<S, count> own) {
    own = team_total<S>(own, size);
    if (size <= 32) return own;
    __shared__ Sums<S, count> totals[2][most_threads(kFewHeld) / 32];
    turn ^= 1;
    if (threadIdx.x % 32 == 0) totals[turn][threadIdx.x / 32] = own;
    __syncthreads();
    const Sums<S, count>* first = totals[turn] + (threadIdx.x & -size) / 32;
    return size == 64 ? first[0] + first[1] : (first[0] + first[1]) + (first[2] + first[3]);
  }
};

// The teams add their sums in a fixed order: by shuffles within 32 threads, and then those in turn.
template <class Own, class Vector, class S>
MICONV_INLINE void store_sums(const Own& part, Vector (&sums)[2][Own::kSlots], S* table, S* row) {
  constexpr int kHeld = Own::kSlots * Own::kLanes;
  const auto sum = [&](int i) -> S& {
    return sums[i / kHeld][i % kHeld / Own::kLanes].values[i % Own::kLanes];
  };
  const unsigned size = 1 << part.bits;
#pragma unroll 1
  for (int mask = size; mask < 32; mask *= 2)
#pragma unroll
    for (int i = 0; i < 2 * kHeld; ++i) sum(i) += shuffle_xor(sum(i), mask);
#pragma unroll 1
  for (unsigned first = 0; first < blockDim.x; first += size < 32 ? 32 : size) {
    __syncthreads();
    if (threadIdx.x - first >= size) continue;
#pragma unroll
    for (int i = 0; i < 2 * kHeld; i += Own::kPiece) {
      auto& shared = Pack<S, Own::kPiece>::of(table + part.place(0, i, part.rank));
      auto piece = first ? shared : Pack<S, Own::kPiece>{};
      for (int j = 0; j < Own::kPiece; ++j) piece.at[j] += sum(i + j);
      shared = piece;
    }
  }
  __syncthreads();
  for (int c = threadIdx.x; c < part.channels; c += blockDim.x)
    row[c] = table[part.place_of(0, c)], row[part.channels + c] = table[part.place_of(1, c)];
}

template <class T, int kHeld, bool kWhole, bool kBackward>
__global__ void __launch_bounds__(kWhole ? most_threads(kHeld) : 128,
                                  kMaySpill && sizeof(T) == 2 && kWhole && !kBackward ? 2 : 1)
    pixel_norm_kernel(const RowsJob<T> job) {
  using Own = Part<T, kHeld, kWhole>;
  using S = typename Own::S;
  using Access = typename Own::Access;
  using Vector = typename Own::Vector;
  constexpr int slots = Own::kSlots, lanes = Own::kLanes;
  extern __shared__ float4 shared[];
  S* table = reinterpret_cast<S*>(shared);
  const PixelProblem<T>& problem = job.problem;
  const ActivationFunction<S>& activation = problem.epilogue.activation;
  const bool centers = problem.kind == PixelKind::layer;
  TeamSum<S> team_sum{1 << job.team_bits};
  const Own part{int(threadIdx.x) & (team_sum.size - 1), job.team_bits, job.channels};
  // These count pixels. An idle team still takes part in the sums.
  const int step = blockDim.x >> job.team_bits, own = threadIdx.x >> job.team_bits;
  const int64_t first = int64_t(blockIdx.x) * job.rounds * step;
  const int count = int(min(job.pixels - first, int64_t(job.rounds) * step));
  const auto pixel = [&](auto image, int at) {
    return image.data + (first + at) * (job.channels + image.gap);
  };
  await_previous_kernel();

  uint4 next_x[slots], next_dy[slots];
  const auto load = [&](int at) {
#pragma unroll
    for (int i = 0; i < slots; ++i) {
      next_x[i] = part.fetch(pixel(problem.x, at), at < count, i);
      if constexpr (kBackward) next_dy[i] = part.fetch(pixel(problem.dy, at), at < count, i);
    }
  };
  load(own);
  each_line(problem.epilogue, job.channels, kHeld << job.team_bits, [&](int channel, Affine<S> line) {
    table[part.place_of(0, channel)] = line.scale, table[part.place_of(1, channel)] = line.shift;
  });
  __syncthreads();

  Vector sums[2][slots] = {};
#pragma unroll 1
  for (int round = 0; round < count; round += step) {
    const int at = round + own;
    const bool active = at < count;
    Vector v[slots];
    uint4 dy[slots];
#pragma unroll
    for (int i = 0; i < slots; ++i) v[i] = Access::widen(next_x[i]), dy[i] = kBackward ? next_dy[i] : uint4{};
    load(at + step);

    // Two chains of additions, so that each waits less for the one before.
    const auto total = [&](auto add) {
      S halves[2] = {};
#pragma unroll
      for (int i = 0; i < kHeld; ++i) add(halves[i % 2], v[i / lanes][i % lanes]);
      return team_sum(Sums<S, 1>{{halves[0] + halves[1]}}).values[0];
    };
    if (centers) {
      const S mean = total([](S& sum, S value) { sum += value; }) * problem.each;
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        v[i / lanes].values[i % lanes] -= part.has(i / lanes, i % lanes) ? mean : 0;
    }
    const auto scaling = problem.scaling(total([](S& sum, S value) { sum += value * value; }));
    const Vector inverse = Access::splat(active ? scaling.inverse : 0);

    Vector scaled[slots];
    Sums<S, 2> along{};
#pragma unroll
    for (int i = 0; i < slots; ++i) {
      const Vector white = v[i] = v[i] * inverse, gain = part.read(table, 0, i);
      if constexpr (kBackward) {
        Vector t = Access::widen(dy[i]);
        if (activation.mode != Activation::identity)
          t = Access::map(activation, Gradient<false>{}, white * gain + part.read(table, 1, i), t);
        sums[0][i] = sums[0][i] + t, sums[1][i] = sums[1][i] + t * white;
        scaled[i] = t * gain;
#pragma unroll
        for (int lane = 0; lane < lanes; ++lane)
          along.values[0] += scaled[i][lane], along.values[1] += scaled[i][lane] * white[lane];
      } else {
        const Vector line = white * gain + part.read(table, 1, i);
        part.put(pixel(problem.result, at), active, i, Access::map(activation, Value{}, line, line));
      }
    }
    if (kBackward && problem.result) {
      along = team_sum(along);
      const Vector level = Access::splat(centers ? along.values[0] * problem.each * inverse[0] : 0),
                   slope = Access::splat(along.values[1] * scaling.share * inverse[0]);
#pragma unroll
      for (int i = 0; i < slots; ++i)
        part.put(pixel(problem.result, at), active, i, scaled[i] * inverse - (slope * v[i] + level));
    }
  }
  if constexpr (kBackward)
    store_sums(part, sums, table, job.partials + int64_t(blockIdx.x) * 2 * job.channels);
}

template <class T, bool kBackward>
Step over_rows(const Arguments& arguments) {
  using S = Accumulator<T>;
  const View x = arguments.view("x");
  const int channels = int(x.size[1]), held = int(arguments.integer("held"));
  const int bits = __builtin_ctz(unsigned(arguments.integer("team_size")));
  const auto kernel = channels * sizeof(T) % kAccessBytes ? pixel_norm_kernel<T, kMostHeld, false, kBackward>
                      : held == kMostHeld                 ? pixel_norm_kernel<T, kMostHeld, true, kBackward>
                                                          : pixel_norm_kernel<T, kFewHeld, true, kBackward>;
  const Grid grid{dim3(unsigned(arguments.integer("blocks"))), dim3(unsigned(arguments.integer("threads"))),
                  2 * sizeof(S) * held << bits};
  const int rounds = int(arguments.integer("rounds"));
  return [=, bind = PixelProblem<T>::prepare(arguments), partials = arguments.view("partials"),
          permit = SharedMemoryPermit()](const Call& call) {
    if (sizeof(S) == 8) permit.obtain(call, kernel, 2 * sizeof(S) * kMostHeld * 128);
    launch(call, kernel, grid,
           RowsJob<T>{bind(call), x.numel() / channels, channels, bits, partials.data<S>(call), rounds});
  };
}

}  // namespace miconv::pixel_norm
