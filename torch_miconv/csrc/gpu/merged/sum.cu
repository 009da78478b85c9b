// Two 1 x 1 layers, each at any stride, of which one is the other's residual, on Hopper.
//
// A thread block is one warpgroup, with tiles of 128 pixels by 128 results. It multiplies for the first
// layer, keeps that result rounded in registers, and multiplies for the second. Two blocks share a
// multiprocessor, so that one multiplies while the other stores. Each refills its own ring, on into its next
// tile.
#include "gpu/merged/chained.h"
#include "gpu/merged/octets.h"

namespace miconv::merged {
namespace {

using namespace sm90;
constexpr int kTile = 128, kMostStages = 6;  // as in solvers/merged/sum.py
constexpr int kOperandBytes = kTile * kLineBytes, kStageBytes = 2 * kOperandBytes;

struct SumLayout {
  Divisor column_tiles;
  int pixels, made, tiles, stages, steps[2];
};

struct SumJob {
  CUtensorMap source_maps[2], weight_maps[2];
  PixelReader readers[2];
  Positions positions;
  SumLayout layout;
  Epilogue<float> epilogues[2];
  T* result;
  float floor, ceiling;
};

__global__ void __launch_bounds__(kTile, 2) pointwise_sum(const __grid_constant__ SumJob job) {
  extern __shared__ __align__(128) char shared[];
  __shared__ uint64_t barriers[kMostStages];
  __shared__ AffinePair tables[2][kTile / 2];
  const SumLayout& layout = job.layout;
  const uint32_t base = (uint32_t(__cvta_generic_to_shared(shared)) + 1023) & ~1023u;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  const auto landed = [&](int stage) {
    return Barrier{uint32_t(__cvta_generic_to_shared(barriers + stage))};
  };
  int ahead_tile = blockIdx.x, ahead_step = 0, ahead_stage = 0;
  const auto refill = [&]() MICONV_LAMBDA {
    if (warp == 0 && ahead_tile < layout.tiles && elect_one()) {
      int row_tile = ahead_tile;
      const int column = layout.column_tiles.peel(row_tile) * kTile, layer = ahead_step >= layout.steps[0];
      const int channel = (ahead_step - layer * layout.steps[0]) * 64;
      const uint32_t to = base + ahead_stage * kStageBytes;
      const PixelReader& reader = job.readers[layer];
      landed(ahead_stage).arrive_expecting(kStageBytes);
      PixelReader::load(reader.kind, job.source_maps[layer], to, landed(ahead_stage), channel,
                        reader.corner(job.positions[row_tile * kTile]), {0, 0, 0});
      load_box(job.weight_maps[layer], to + kOperandBytes, landed(ahead_stage), channel, column, 0, 0);
    }
    __syncwarp();
    if (++ahead_step == layout.steps[0] + layout.steps[1]) ahead_step = 0, ahead_tile += gridDim.x;
    if (++ahead_stage == layout.stages) ahead_stage = 0;
  };

  if (threadIdx.x < kMostStages) landed(threadIdx.x).initialise(1), publish_shared();
  if (threadIdx.x < 2) prefetch(job.source_maps[threadIdx.x]), prefetch(job.weight_maps[threadIdx.x]);
  __syncthreads();
  await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < layout.stages; ++stage) refill();

  int stage = 0, parity = 0, tabled = -1;
  float sums[2][kTile / 2];
  const auto multiply = [&](int steps) MICONV_LAMBDA {
#pragma unroll
    for (int i = 0; i < kTile; ++i) sums[i % 2][i / 2] = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint64_t a = matrix_descriptor(base + stage * kStageBytes, 16),
                     b = advanced(a, kOperandBytes / 16);
      landed(stage).wait(parity);
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < 8; ++i)
        wgmma<T, false, false>(std::integral_constant<int, kTile>(), sums[i % 2],
                               advanced(a, i % 2 * kOperandBytes / 32 + i / 2 * 2), advanced(b, i / 2 * 2));
      wgmma_commit();
      wgmma_wait<1>();
      if (step) __syncthreads(), refill();
      if (++stage == layout.stages) stage = 0, parity ^= 1;
    }
    wgmma_wait<0>();
    settle(sums[0]), settle(sums[1]);
    __syncthreads();
    refill();
  };
  // Calls visit(a row among the lane's four, a group of 32 results, the layer's four pairs there).
  const auto each_octet = [&](int layer, auto visit) MICONV_LAMBDA {
#pragma unroll
    for (int group = 0; group < kTile / 32; ++group) {
      AffinePair affine[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) affine[i] = tables[layer][16 * group + 4 * i + lane % 4];
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        float values[4][2];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i / 2][i % 2] =
              affine[i / 2].at[i % 2](sums[row / 2][16 * group + i / 2 * 4 + row % 2 * 2 + i % 2]);
        visit(row, group, values);
      }
    }
  };

#pragma unroll 1
  for (int tile = blockIdx.x; tile < layout.tiles; tile += gridDim.x) {
    int row_tile = tile;
    const int column = layout.column_tiles.peel(row_tile) * kTile;
    if (column != tabled) {
      const int channel = min(column + int(threadIdx.x), layout.made - 1);
      const Affine<float> first = job.epilogues[0].affine(channel), second = job.epilogues[1].affine(channel);
      __syncthreads();
      tables[0][threadIdx.x / 2].at[threadIdx.x % 2] = first;
      tables[1][threadIdx.x / 2].at[threadIdx.x % 2] = second;
      tabled = column;
    }
    Words held[4][kTile / 32];
    multiply(layout.steps[0]);
    each_octet(0, [&](int row, int group, const auto& values) MICONV_LAMBDA {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        held[row][group].at[i] = pack_pair<T>(values[i][0], values[i][1]);
        asm volatile("" : "+r"(held[row][group].at[i]));  // now, while the sums are still these
      }
    });
    multiply(layout.steps[1]);
    const uint32_t floor = pack_pair<T>(job.floor, job.floor),
                   ceiling = pack_pair<T>(job.ceiling, job.ceiling);
    each_octet(1, [&](int row, int group, const auto& values) MICONV_LAMBDA {
      Words words = held[row][group];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto sum = [&](int e) {
          return plus_residual(values[i][e], job.epilogues[1].residual_scale, unpack<T>(words.at[i], e));
        };
        words.at[i] = smaller_pairs<T>(larger_pairs<T>(pack_pair<T>(sum(0), sum(1)), floor), ceiling);
      }
      const int pixel = row_tile * kTile + row / 2 * 64 + 16 * warp + row % 2 * 8 + lane / 4;
      Octet(pixel, pixel < layout.pixels, column + 32 * group, layout.made)
          .store(job.result, transposed(words));
    });
  }
}

Step prepare(const Arguments& arguments) {
  SumLayout layout;
  read_divisors(arguments, "column_tiles", &layout.column_tiles);
  MICONV_READ(pixels), MICONV_READ(made), MICONV_READ(tiles), MICONV_READ(stages), MICONV_READ(steps);
  const LayerArguments layers[] = {{arguments, "first_"}, {arguments, "second_"}};
  const TensorMapRecipe sources[] = {{arguments, "first_source"}, {arguments, "second_source"}},
                        weights[] = {{arguments, "first_map"}, {arguments, "second_map"}};
  const SumJob plan{
      {}, {}, {{arguments, "first_source"}, {arguments, "second_source"}}, Positions(arguments), layout};
  const View result = arguments.view("result");
  const Grid grid{dim3(unsigned(arguments.integer("thread_blocks"))), dim3(kTile),
                  size_t(layout.stages * kStageBytes + 1024)};
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    const DeviceScope scope(call);
    SumJob job = plan;
    for (int i = 0; i < 2; ++i) {
      sources[i].encode(call, job.source_maps[i]), weights[i].encode(call, job.weight_maps[i]);
      job.epilogues[i] = layers[i].epilogue(call);
    }
    const ActivationFunction<float> last = job.epilogues[1].activation;
    const bool clips = last.mode != Activation::identity;
    job.result = result.data<T>(call), job.floor = clips ? 0 : -INFINITY,
    job.ceiling = clips ? last.alpha : INFINITY;
    permit.obtain(call, pointwise_sum, kMostStages * kStageBytes + 1024);
    launch(call, pointwise_sum, grid, job);
  };
}

}  // namespace
}  // namespace miconv::merged

MICONV_KERNELS(kernels) { kernels["sum"] = miconv::merged::prepare; }
