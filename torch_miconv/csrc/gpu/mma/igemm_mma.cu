// An implicit GEMM on the matrix units of NVIDIA's cards from sm_80 on, and of AMD's CDNA 2 and 3.
//
// A thread block takes one tile. The last tiles may each be split along the sum. Their parts go to the
// workspace as they lie in the registers, and a second launch adds them, always in the same order.
#include "gpu/mma/gather.h"
#include "gpu/mma/weight_gradient.h"

#if defined(__HIP__) && !defined(__grid_constant__)
#define __grid_constant__
#endif

namespace miconv::mma {
namespace {

using Quad = Pack<float, 4>;
constexpr int kJoinThreads = 256;

struct Task {
  int tile, split;
  bool is_part;
};

template <class Gemm>
struct Job {
  Gemm gemm;
  int whole_tiles;
  Divisor split_tiles, splits;
  Quad* partials;
  bool joins;  // whether this is the second launch

  static constexpr int kQuads = Gemm::Tile::kM * Gemm::Tile::kN / 4;
  MICONV_INLINE Quad* part(int split, int tile) const {
    return partials + int64_t(split * split_tiles.value + tile - whole_tiles) * kQuads;
  }

  MICONV_INLINE Task task(int block) const {
    if (joins || block < whole_tiles) return {joins ? whole_tiles + block : block, 0, false};
    int split = block - whole_tiles;
    const int tile = whole_tiles + split_tiles.peel(split);
    return {tile, split, true};
  }
};

// Calls visit(four sums, their index in a part) for all of this thread's.
template <class Tile, class Visit>
MICONV_INLINE void for_each_quad(typename Tile::Sums& sums, Visit visit) {
  constexpr int kPerSquare = Square::kCount / 4;
#pragma unroll
  for (int i = 0; i < Tile::kSquaresM * Tile::kSquaresN * kPerSquare; ++i) {
    Square& square = sums[i / kPerSquare / Tile::kSquaresN][i / kPerSquare % Tile::kSquaresN];
    visit(square.values + i % kPerSquare * 4, i * Tile::kThreads + threadIdx.x);
  }
}

template <class Gemm>
__global__ void __launch_bounds__(Gemm::Tile::kThreads, Gemm::Tile::kBlocks)
    igemm_mma(const __grid_constant__ Job<Gemm> job) {
  using Tile = typename Gemm::Tile;
  extern __shared__ Quad dynamic_shared[];
  char* shared = reinterpret_cast<char*>(dynamic_shared);
  typename Tile::Sums sums = {};
  {
    const Task task = job.task(blockIdx.x);
    const auto place = job.gemm.place(task.tile);
    typename Gemm::Loader loader(job.gemm, place, shared);
    const int steps = job.joins ? 0 : loader.steps();
    const int share = task.is_part ? job.splits.quotient(steps + job.splits.value - 1) : steps;
    loader.start_at(task.split * share);
    await_previous_kernel();
    Pipeline<Tile, typename Gemm::Loader> pipeline(loader, shared, min(share, steps - task.split * share));
    if (!task.is_part) job.gemm.prepare_store(place, shared);
    pipeline.multiply(sums);
  }

  // blockIdx.y is 0. It makes the compiler work the task out again, and not hold it in registers till here.
  const Task task = job.task(blockIdx.x + blockIdx.y);
  if (task.is_part) {
    Quad* part = job.part(task.split, task.tile);
    return for_each_quad<Tile>(sums, [&](const float* four, int index) MICONV_LAMBDA {
      store_if(true, part + index, Quad{four[0], four[1], four[2], four[3]});
    });
  }
#pragma unroll 1
  for (int split = 0; Gemm::kJoinsByTiles && job.joins && split < job.splits.value; ++split) {
    const Quad* part = job.part(split, task.tile);
    for_each_quad<Tile>(sums, [&](float* four, int index) MICONV_LAMBDA {
      const Quad quad = part[index];
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] += quad.at[i];
    });
  }
  __syncthreads();
  job.gemm.store(job.gemm.place(task.tile), sums, shared);
}

// A weight gradient has few tiles in many parts, so its second launch is finer: the threads that differ only
// in threadIdx.y share the parts of four sums.
template <class Gemm>
__global__ void __launch_bounds__(kJoinThreads) igemm_mma_join(const Job<Gemm> job) {
  using Tile = typename Gemm::Tile;
  __shared__ Quad shares[kJoinThreads];
  const uint32_t number = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t tile = job.whole_tiles + number / job.kQuads, index = number % job.kQuads;
  Quad total = {};
  const auto add = [&](Quad quad) MICONV_LAMBDA {
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] += quad.at[i];
  };
  await_previous_kernel();
#pragma unroll 8
  for (int split = threadIdx.y; split < job.splits.value; split += blockDim.y)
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
  const int whole_tiles = int(arguments.integer("whole_tiles")),
            split_tiles = int(arguments.integer("split_tiles"));
  const int splits = int(arguments.integer("splits"));
  return [=, bind = Gemm::prepare(arguments), partials = arguments.view("partials"),
          digit = Divisor(std::max(split_tiles, 1)), parts = Divisor(splits),
          permit = SharedMemoryPermit()](const Call& call) {
    Job<Gemm> job{bind(call), whole_tiles, digit, parts, partials.data<Quad>(call), false};
    const auto launch_tiles = [&](int blocks) {
      launch(call, igemm_mma<Gemm>, {dim3(blocks), dim3(Gemm::Tile::kThreads), Gemm::kSharedBytes}, job);
    };
    if (Gemm::kSharedBytes > 48 * 1024) permit.obtain(call, igemm_mma<Gemm>, Gemm::kSharedBytes);
    launch_tiles(whole_tiles + split_tiles * splits);
    if (!split_tiles) return;
    job.joins = true;
    if constexpr (Gemm::kJoinsByTiles) {
      launch_tiles(split_tiles);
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
template <int kM, int kN, int kWarpsM, int kWarpsN, int... kRest>
Step prepare_variant(const Arguments& arguments) {
  using T = MICONV_ELEMENT;
#if MICONV_DIRECTION == 2
  return prepare<WeightGradient<Tile<T, true, true, kN, kM, kWarpsN, kWarpsM, kRest...>>>(arguments);
#else
  return prepare<Gather<Tile<T, false, MICONV_DIRECTION == 1, kM, kN, kWarpsM, kWarpsN, kRest...>>>(
      arguments);
#endif
}

}  // namespace
}  // namespace miconv::mma

MICONV_KERNELS(kernels) {
  using namespace miconv::mma;
#define VARIANT(m, n, line, copy, warps_m, warps_n, stages, blocks) \
  kernels["igemm_mma_" #m "x" #n "_" #line "_" #copy] =             \
      prepare_variant<m, n, warps_m, warps_n, line, stages, copy, blocks>;
#include "gpu/mma/igemm_mma.def"
}
