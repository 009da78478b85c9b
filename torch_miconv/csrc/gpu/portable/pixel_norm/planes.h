// Contiguous tensors. A block copies all channels of a run of pixels into shared memory, works on them there,
// and copies the result out. A vector's lanes are pixels, and a thread keeps to one column of vectors.
#pragma once

#include "gpu/common/divisor.h"
#include "gpu/portable/pixel_norm/lines.h"

namespace miconv::pixel_norm {

// As in passes/pixel_norm.py, which also counts the shared memory.
constexpr int kTileThreads = 256;

template <class T>
struct PlanesJob {
  PixelProblem<T> problem;
  Divisor inner;  // the pixels of a sample
  int pixels, channels, column_bits;
  int rounds;                // the tiles of a block
  int chunk_bits;            // a chunk is the pixels that move as one access. None spans two samples.
  Accumulator<T>* partials;  // a row for each 32 columns of each block
};

// A thread's part in moving a tile: the same chunk of every so many channels.
template <class T>
class Mover {
 public:
  MICONV_INLINE Mover(const PlanesJob<T>& job, int first_pixel, int width_bits)
      : chunk_bits_(job.chunk_bits) {
    const int bits = width_bits - job.chunk_bits;
    int sample = first_pixel + ((threadIdx.x & ((1 << bits) - 1)) << job.chunk_bits);
    inside_ = sample < job.pixels, chunks_ = job.channels << bits;
    const int pixel = job.inner.peel(sample);
    first_ = inside_ ? (int64_t(sample) * job.channels + (threadIdx.x >> bits)) * job.inner.value + pixel : 0;
    step_ = inside_ ? int64_t(kTileThreads >> bits) * job.inner.value : 0;
  }

  // Past the last pixel it brings zeros. `await` completes it.
  MICONV_INLINE void bring(T* tile, const T* from) const {
    with_chunk([&](auto zeros) {
      using Chunk = decltype(zeros);
      Chunk* to = reinterpret_cast<Chunk*>(tile);
      const T* source = from + first_;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
      if constexpr (sizeof(Chunk) >= 4) {
#pragma unroll 1
        for (int at = threadIdx.x; at < chunks_; at += kTileThreads, source += step_) {
          const uint32_t address = uint32_t(__cvta_generic_to_shared(to + at)),
                         bytes = inside_ * sizeof(Chunk);
          if constexpr (sizeof(Chunk) == 16) {
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                         "r"(bytes));
          } else {
            asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(source),
                         "r"(bytes), "n"(sizeof(Chunk)));
          }
        }
        return;
      }
#endif
      constexpr int kBatch = sizeof(Chunk) > 4 ? 4 : 16;
#pragma unroll 1
      for (int at = threadIdx.x; at < chunks_; at += kBatch * kTileThreads) {
        Chunk batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i, source += step_)
          batch[i] =
              inside_ && at + i * kTileThreads < chunks_ ? *reinterpret_cast<const Chunk*>(source) : zeros;
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          if (at + i * kTileThreads < chunks_) to[at + i * kTileThreads] = batch[i];
      }
    });
  }

  static MICONV_INLINE void await() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
  }

  MICONV_INLINE void send(T* to, const T* tile) const {
    if (!inside_) return;
    with_chunk([&](auto zeros) {
      using Chunk = decltype(zeros);
      T* target = to + first_;
#pragma unroll 4
      for (int at = threadIdx.x; at < chunks_; at += kTileThreads, target += step_)
        store_if(true, target, Chunk(reinterpret_cast<const Chunk*>(tile)[at]));
    });
  }

 private:
  template <class Visit>
  MICONV_INLINE void with_chunk(Visit visit) const {
    const int bytes = sizeof(T) << chunk_bits_;
    if (bytes == 16) return visit(uint4{});
    if (bytes == 8) return visit(uint2{});
    if constexpr (sizeof(T) <= 4)
      if (bytes == 4) return visit(uint32_t{});
    if constexpr (sizeof(T) == 2) visit(uint16_t{});
  }

  int64_t first_, step_;
  int chunk_bits_, chunks_;
  bool inside_;
};

// The sum of a vector over its column's threads. Each 32 threads add up one lane of all.
template <class S, int lanes>
MICONV_INLINE Lanes<S, lanes> over_channels(Lanes<S, lanes> v, S (*exchange)[kTileThreads], int columns) {
  constexpr int kParts = kTileThreads / 32;
#pragma unroll
  for (int lane = 0; lane < lanes; ++lane) exchange[lane][threadIdx.x] = v[lane];
  __syncthreads();
  if (threadIdx.x < 32 * lanes) {
    S *own = exchange[threadIdx.x / 32] + threadIdx.x % 32, parts[kParts];
#pragma unroll
    for (int i = 0; i < kParts; ++i) parts[i] = own[32 * i];
#pragma unroll
    for (int bit = kParts / 2; bit; bit /= 2)
#pragma unroll
      for (int i = 0; i < kParts; ++i)
        if (!(i & bit) && columns <= 32 * bit) parts[i] = parts[i + bit] = parts[i] + parts[i + bit];
#pragma unroll 1
    for (int mask = columns; mask < 32; mask *= 2) parts[0] += shuffle_xor(parts[0], mask);
#pragma unroll
    for (int i = 0; i < kParts; ++i) own[32 * i] = columns < 32 ? parts[0] : parts[i];
  }
  __syncthreads();
#pragma unroll
  for (int lane = 0; lane < lanes; ++lane) v.values[lane] = exchange[lane][threadIdx.x];
  return v;
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kTileThreads, kMaySpill && sizeof(T) == 2 ? 4 - kBackward : 2)
    planar_pixel_norm_kernel(const PlanesJob<T> job) {
  constexpr int lanes = kAccessBytes / sizeof(T);
  using Access = GpuAccess<T, lanes>;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Pair = Pack<S, 2>;
  const PixelProblem<T>& problem = job.problem;
  const ActivationFunction<S>& activation = problem.epilogue.activation;
  const int bits = job.column_bits, vectors = job.channels << bits,
            width_bits = bits + (lanes == 8 ? 3 : lanes / 2);
  const int columns = 1 << bits, sharers = min(32, columns), rows_of_sums = (columns + 31) / 32;
  const bool centers = problem.kind == PixelKind::layer;
  extern __shared__ float4 shared[];
  T *x = reinterpret_cast<T*>(shared), *dy = x + vectors * lanes;
  const auto exchange = reinterpret_cast<S(*)[kTileThreads]>(dy + kBackward * vectors * lanes);
  Pair* lines = reinterpret_cast<Pair*>(exchange + lanes);
  Pair* sums = lines + job.channels;  // [channels, rows_of_sums]
  const auto read = [](const T* tile, int at) { return Access::widen(Access::fetch(tile, at)); };
  await_previous_kernel();

#pragma unroll 1
  for (int round = 0; round < job.rounds; ++round) {
    const int first = (blockIdx.x * job.rounds + round) << width_bits;
    if (first >= job.pixels) break;
    const Mover<T> mover(job, first, width_bits);
#pragma unroll 1
    for (int i = 0; i <= kBackward; ++i) mover.bring(i ? dy : x, i ? problem.dy : problem.x);
    if (round == 0) {
      each_line(problem.epilogue, job.channels, job.channels,
                [&](int channel, Affine<S> line) { lines[channel] = {line.scale, line.shift}; });
      for (int i = threadIdx.x; kBackward && i < job.channels * rows_of_sums; i += kTileThreads) sums[i] = {};
    }
    mover.await();

    Vector mean{}, inverse{};
    if (centers) {
#pragma unroll 2
      for (int at = threadIdx.x; at < vectors; at += kTileThreads) mean = mean + read(x, at);
      mean = over_channels(mean, exchange, columns) * Access::splat(problem.each);
    }
#pragma unroll 2
    for (int at = threadIdx.x; at < vectors; at += kTileThreads) {
      const Vector deviation = read(x, at) - mean;
      inverse = inverse + deviation * deviation;
    }
    inverse = over_channels(inverse, exchange, columns);
    const int pixels = job.pixels - first - int(threadIdx.x & (columns - 1)) * lanes;
    uint32_t shares = 0;  // a bit for each lane whose share is not zero
#pragma unroll
    for (int lane = 0; lane < lanes; ++lane) {
      const auto found = problem.scaling(inverse[lane]);
      inverse.values[lane] = !kBackward || lane < pixels ? found.inverse : 0;
      shares |= (found.share != 0) << lane;
    }
    const auto white_at = [&](int at) { return (read(x, at) - mean) * inverse; };

    if constexpr (kBackward) {
      Vector along[2] = {};
#pragma unroll 1
      for (int row = 0; row < vectors; row += kTileThreads) {
        const int at = row + threadIdx.x;
        Sums<S, 2> own{};
        if (at < vectors) {
          const Pair line = lines[at >> bits];
          const Vector white = white_at(at), gain = Access::splat(line.at[0]);
          Vector t = read(dy, at);
          if (activation.mode != Activation::identity) {
            t = Access::map(activation, Gradient<false>{}, white * gain + Access::splat(line.at[1]), t);
            Access::put(dy, at, t);
          }
          const Vector weighted = t * white;
          along[0] = along[0] + t * gain, along[1] = along[1] + weighted * gain;
#pragma unroll
          for (int lane = 0; lane < lanes; ++lane) own.values[0] += t[lane], own.values[1] += weighted[lane];
        }
        own = team_total<S>(own, sharers);
        if (at < vectors && !(at & (sharers - 1))) {
          Pair& sum = sums[at >> min(bits, 5)];
          sum = {sum.at[0] + own.values[0], sum.at[1] + own.values[1]};
        }
      }
      along[0] =
          centers ? over_channels(along[0], exchange, columns) * Access::splat(problem.each) : Vector{};
      along[1] = Access::keep_lanes(shares, over_channels(along[1], exchange, columns)) *
                 Access::splat(problem.share());
#pragma unroll 2
      for (int at = threadIdx.x; at < vectors; at += kTileThreads) {
        const Vector scaled = read(dy, at) * Access::splat(lines[at >> bits].at[0]);
        Access::put(x, at, (scaled - along[0] - along[1] * white_at(at)) * inverse);
      }
    } else {
#pragma unroll 2
      for (int at = threadIdx.x; at < vectors; at += kTileThreads) {
        const Pair line = lines[at >> bits];
        const Vector v = white_at(at) * Access::splat(line.at[0]) + Access::splat(line.at[1]);
        Access::put(x, at, Access::map(activation, Value{}, v, v));
      }
    }
    // With narrower chunks a thread sends what others computed. It is the next to write there itself.
    __syncthreads();
    if (problem.result) mover.send(problem.result, x);
  }

  for (int i = threadIdx.x; kBackward && i < job.channels * rows_of_sums; i += kTileThreads) {
    const int channel = i % job.channels, row = i / job.channels;
    const Pair sum = sums[channel * rows_of_sums + row];
    write_partial(Sums<S, 2>{{sum.at[0], sum.at[1]}}, job.partials, int64_t(blockIdx.x) * rows_of_sums + row,
                  channel, job.channels);
  }
}

template <class T, bool kBackward>
Step over_planes(const Arguments& arguments) {
  const View x = arguments.view("x");
  const auto bits = [&](const char* name) { return __builtin_ctz(unsigned(arguments.integer(name))); };
  const Grid grid{dim3(unsigned(arguments.integer("blocks"))), dim3(kTileThreads),
                  size_t(arguments.integer("shared_bytes"))};
  const int pixels = int(x.numel() / x.size[1]);
  return [=, bind = PixelProblem<T>::prepare(arguments), partials = arguments.view("partials"),
          column_bits = bits("columns"), rounds = int(arguments.integer("rounds")),
          inner = Divisor(pixels / x.size[0]), chunk_bits = bits("chunk"),
          most_bytes = int(arguments.integer("most_shared_bytes")),
          permit = SharedMemoryPermit()](const Call& call) {
    permit.obtain(call, planar_pixel_norm_kernel<T, kBackward>, most_bytes);
    launch(call, planar_pixel_norm_kernel<T, kBackward>, grid,
           PlanesJob<T>{bind(call), inner, pixels, int(x.size[1]), column_bits, rounds, chunk_bits,
                        partials.data<Accumulator<T>>(call)});
  };
}

}  // namespace miconv::pixel_norm
