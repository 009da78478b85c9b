// Adds the partial sums of split tiles, always in the same order, and applies the epilogue.
#pragma once

#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"
#include "gpu/sm90/store.h"

namespace miconv::sm90 {

constexpr int kJoinThreads = 512;

template <class Gemm, class T>
struct JoinJob {
  Schedule schedule;
  Gemm gemm;
  Destination<T> to;
  Divisor octets;  // of columns, in a tile
};

// Block (x, y) takes part x of split tile y. The threads that differ only in threadIdx.y share the splits of
// four sums. Those are two columns of two rows, which a pair of lanes then trades for four of one row.
template <class Gemm, class T>
__global__ void __launch_bounds__(kJoinThreads)
    igemm_sm90_join(const __grid_constant__ JoinJob<Gemm, T> job) {
  constexpr int kLine = kLineBytes / sizeof(T);
  __shared__ float4 shares[kJoinThreads];
  const Schedule& schedule = job.schedule;
  const TilePlace place = schedule.place(schedule.whole_tiles + blockIdx.y);
  const int quad = blockIdx.x * blockDim.x + threadIdx.x, tile_quads = schedule.tile_m * schedule.tile_n / 4;
  const int lane = quad % 32, odd = lane % 2;
  int row = quad / 32;
  const int column = 8 * job.octets.peel(row) + lane % 4 / 2 * 4, in_line = column % kLine;
  row = kPatchRows * row + lane / 4 + 8 * odd;
  const int64_t row_offset = job.gemm.row_offset(place, place.m * schedule.tile_m + row);
  const Columns columns = job.gemm.columns(place, place.n * schedule.tile_n + column - in_line);
  const int count = row_offset < 0 ? 0 : columns.count - in_line;
  await_previous_kernel();

  float sums[4] = {};
  const auto add = [&](float4 part) {
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  };
  const float4* partials = job.to.partials + quad;
  if (__any_sync(~0u, count > 0)) {
#pragma unroll 8
    for (int split = threadIdx.y; split < schedule.splits; split += blockDim.y)
      add(__ldcg(partials + (split * schedule.split_tiles.value + blockIdx.y) * tile_quads));
  }
  if (blockDim.y > 1) {
    shares[threadIdx.y * blockDim.x + threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (threadIdx.y > 0) return;
    for (int y = 1; y < blockDim.y; ++y) add(shares[y * blockDim.x + threadIdx.x]);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float traded = shuffle_xor(odd ? sums[i] : sums[2 + i], 1);
    odd ? sums[i] = traded : sums[2 + i] = traded;
  }
  if (count <= 0) return;

  const Epilogue<float>& epilogue = job.to.epilogue;
  const RichParts<T, float>& tensors = job.to.tensors;
  const int channel = columns.channel + in_line;
  const auto element = [&](const Slice<T>& tensor, int i) {
    return tensor.data + row_offset * tensor.pixel_stride + columns.offset +
           (in_line + i) * job.gemm.column_stride;
  };
  const bool plain = !Gemm::kHasEpilogue || job.to.first_stage() == kResult;
  if (plain && job.to.storing == Storing::row_vectors) {
    store_if(true, element(tensors.result, 0),
             Pack<T, 4>{narrow<T>(sums[0]), narrow<T>(sums[1]), narrow<T>(sums[2]), narrow<T>(sums[3])});
    return;
  }
#pragma unroll 1
  for (int i = 0; i < min(count, 4); ++i) {
    const float sum = i == 0 ? sums[0] : i == 1 ? sums[1] : i == 2 ? sums[2] : sums[3];
    if (plain) {
      *element(tensors.result, i) = narrow<T>(sum);
      continue;
    }
    apply_epilogue(
        tensors.recipe(epilogue, [](float value) { return value; }), sum, epilogue.affine(channel + i),
        [&](bool second) { return widen(*element(second ? tensors.second_residual : tensors.residual, i)); },
        [&](float x, bool second) {
          const ActivationFunction<float> function = tensors.activation(epilogue, second);
          return kRich ? function.given(epilogue.parameters(channel + i))(x) : function(x);
        },
        [&](int stage, float x) { *element(tensors.output(stage), i) = narrow<T>(x); });
  }
}

inline Grid join_grid(const Schedule& schedule) {
  unsigned sharers = 1;
  while (sharers < kJoinThreads / 32 && sharers * 8 < unsigned(schedule.splits)) sharers *= 2;
  const unsigned quads = kJoinThreads / sharers;
  return {dim3(schedule.tile_m * schedule.tile_n / 4 / quads, schedule.split_tiles.value),
          dim3(quads, sharers)};
}

}  // namespace miconv::sm90
