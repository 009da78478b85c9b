// An implicit GEMM on the matrix units of NVIDIA's cards from sm_80 on, and of AMD's CDNA 2 and 3.
//
// Tiles may be split along the sum. A second launch then adds their parts, always in the same order.
#include "gpu/mma/gather.h"
#include "gpu/mma/pipeline.h"
#include "gpu/mma/quads.h"
#include "gpu/mma/schedule.h"
#include "gpu/mma/weight_gradient.h"

#if defined(__HIP__) && !defined(__grid_constant__)
#define __grid_constant__
#endif

namespace miconv::mma {
namespace {

constexpr int kJoinThreads = 256;

// A kernel's only argument. To index it at run time, AMD's compiler would copy it into each lane's memory.
template <class Argument>
MICONV_INLINE const Argument& in_place(const Argument& argument) {
#if defined(__HIP_DEVICE_COMPILE__)
  return *(const Argument*)__builtin_amdgcn_kernarg_segment_ptr();
#else
  return argument;
#endif
}

template <class Gemm>
struct Job {
  Gemm gemm;
  Schedule<Gemm> schedule;
  Quad* partials;

  static constexpr int kQuads = Gemm::Tile::kM * Gemm::Tile::kN / 4;
  MICONV_INLINE Quad* part(int split, int tile) const {
    return partials + int64_t(split * schedule.split_tiles.value + tile - schedule.whole_tiles) * kQuads;
  }
};

template <class Gemm>
__global__ void __launch_bounds__(Gemm::Tile::kThreads, Gemm::Tile::kBlocks)
    igemm_mma(const __grid_constant__ Job<Gemm> argument) {
  const Job<Gemm>& job = in_place(argument);
  using Tile = typename Gemm::Tile;
  extern __shared__ Quad dynamic_shared[];
  char* shared = reinterpret_cast<char*>(dynamic_shared);
  const Schedule<Gemm>& schedule = job.schedule;
  Feed<Gemm> feed(job.gemm, schedule, shared);
  await_previous_kernel();
  Pipeline<Tile, Feed<Gemm>> pipeline(feed, shared);
  int number = blockIdx.x, tabled = -1;
#pragma unroll 1
  do {
    const Task<Gemm> ahead = schedule.task(job.gemm, number);
    if (!ahead.is_part) job.gemm.prepare_store(ahead.place, shared, tabled);
    typename Tile::Sums sums = {};
    if (Gemm::kPersistent && schedule.joins) {
      Quads<Tile>::add(sums, job.part(0, ahead.tile), job.kQuads * schedule.split_tiles.value,
                       schedule.splits.value);
    } else {
      pipeline.multiply(sums, ahead.steps);
    }

    // blockIdx.y is 0. It makes the compiler work the task out again, and not hold it in registers till here.
    const Task<Gemm> task = schedule.task(job.gemm, number + blockIdx.y);
    if (task.is_part) {
      Quads<Tile>::store(sums, job.part(task.split, task.tile));
    } else {
      job.gemm.store(task.place, sums, {shared, pipeline.vacant_stage()});
    }
  } while (Gemm::kPersistent && (number += gridDim.x) < schedule.tasks);
}

// A weight gradient has few tiles in many parts, so its second launch is finer: the threads that differ only
// in threadIdx.y share the parts of four sums.
template <class Gemm>
__global__ void __launch_bounds__(kJoinThreads) igemm_mma_join(const Job<Gemm> job) {
  using Tile = typename Gemm::Tile;
  __shared__ Quad shares[kJoinThreads];
  const uint32_t number = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t tile = job.schedule.whole_tiles + number / job.kQuads, index = number % job.kQuads;
  Quad total = {};
  const auto add = [&](Quad quad) MICONV_LAMBDA {
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] += quad.at[i];
  };
  await_previous_kernel();
#pragma unroll 8
  for (int split = threadIdx.y; split < job.schedule.splits.value; split += blockDim.y)
    add(job.part(split, tile)[index]);
  shares[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0) return;
  for (int y = 1; y < int(blockDim.y); ++y) add(shares[y * blockDim.x + threadIdx.x]);

  const uint32_t thread = index % Tile::kThreads, wave = thread / kWaveLanes, lane = thread % kWaveLanes;
  const uint32_t first = index / Tile::kThreads * 4, square = first / Square::kCount;
  const uint32_t row = Tile::wave_row(wave) + square / Tile::kSquaresN * kSide + Square::lane_row(lane);
  const uint32_t column =
      Tile::wave_column(wave) + square % Tile::kSquaresN * kSide + Square::lane_column(lane);
  const auto place = job.gemm.place(tile);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t value = first % Square::kCount + i;
    job.gemm.store_one(place, row + Square::row(value), column + Square::column(value), total.at[i]);
  }
}

template <class Gemm>
Step prepare(const Arguments& arguments) {
  static_assert(Gemm::kSharedBytes <= (kAsynchronousCopies ? 99 : 64) * 1024);
  const auto number = [&](const char* name) { return int(arguments.integer(name)); };
  const int whole_tiles = number("whole_tiles"), split_tiles = number("split_tiles"),
            splits = number("splits");
  const Schedule<Gemm> schedule{whole_tiles + split_tiles * splits, whole_tiles,
                                Divisor(std::max(split_tiles, 1)), Divisor(splits), false};
  return [=, bind = Gemm::prepare(arguments), partials = arguments.view("partials"),
          blocks = number("blocks"), permit = SharedMemoryPermit()](const Call& call) {
    Job<Gemm> job{bind(call), schedule, partials.data<Quad>(call)};
    const auto launch_tasks = [&](int count) {
      launch(call, igemm_mma<Gemm>, {dim3(count), dim3(Gemm::Tile::kThreads), Gemm::kSharedBytes}, job);
    };
    if (Gemm::kSharedBytes > 48 * 1024) permit.obtain(call, igemm_mma<Gemm>, Gemm::kSharedBytes);
    launch_tasks(blocks);
    if (!split_tiles) return;
    job.schedule.joins = true, job.schedule.tasks = split_tiles;
    if constexpr (Gemm::kPersistent) {
      launch_tasks(split_tiles);
    } else {
      int sharers = 1;
      while (sharers < 16 && sharers * 8 < splits) sharers *= 2;
      const int width = kJoinThreads / sharers;
      launch(call, igemm_mma_join<Gemm>, {dim3(split_tiles * (job.kQuads / width)), dim3(width, sharers)},
             job);
    }
  };
}

// MICONV_DIRECTION counts forward, backward-data and backward-weights. The last turns each tile on its side.
template <int kM, int kN, int kLine, int kCopy, int kWarpsM, int kWarpsN, int kStages, int kBlocks>
Step prepare_variant(const Arguments& arguments) {
  using T = MICONV_ELEMENT;
  // Copies that pass through registers fill only one stage ahead, and AMD's cards have 64 KiB.
  constexpr int kDepth = kAsynchronousCopies ? kLine : 64, kRing = kAsynchronousCopies ? kStages : 2;
#if MICONV_DIRECTION == 2
  using Gemm = WeightGradient<Tile<T, true, true, kN, kM, kWarpsN, kWarpsM, kDepth, kRing, kCopy, kBlocks>>;
#else
  using Gemm =
      Gather<Tile<T, false, MICONV_DIRECTION == 1, kM, kN, kWarpsM, kWarpsN, kDepth, kRing, kCopy, kBlocks>>;
#endif
  return prepare<Gemm>(arguments);
}

}  // namespace
}  // namespace miconv::mma

MICONV_KERNELS(kernels) {
  using namespace miconv::mma;
#define VARIANT(m, n, line, copy, ...) \
  kernels["igemm_mma_" #m "x" #n "_" #line "_" #copy] = prepare_variant<m, n, line, copy, __VA_ARGS__>;
#include "gpu/mma/igemm_mma.def"
}
