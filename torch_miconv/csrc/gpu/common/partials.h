// Adds partial sums, each laid out as the result, always in the same order, and applies the epilogue.
#pragma once

#include "common/epilogue.h"
#include "gpu/common/runtime.h"

namespace miconv {

constexpr int kPartialsThreads = 256;

template <class T>
struct PartialSums {
  const Accumulator<T>* partials;
  T* result;
  int64_t elements, channels, channel_stride;
  int count;
  Epilogue<Accumulator<T>> epilogue;
};

// The threads that differ only in threadIdx.y share one element's partial sums.
template <class T>
__global__ void __launch_bounds__(kPartialsThreads) add_partials(const PartialSums<T> job) {
  __shared__ Accumulator<T> shares[kPartialsThreads];
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  await_previous_kernel();
  Accumulator<T> sum = 0;
  if (index < job.elements) {
#pragma unroll 4
    for (int part = threadIdx.y; part < job.count; part += blockDim.y)
      sum += job.partials[part * job.elements + index];
  }
  shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || index >= job.elements) return;
  for (int y = 1; y < blockDim.y; ++y) sum += shares[y * blockDim.x + threadIdx.x];
  if (job.epilogue.is_identity()) {
    job.result[index] = narrow<T>(sum);
  } else {
    job.epilogue.store(job.result, index, index / job.channel_stride % job.channels, sum);
  }
}

// `partials` is [count, elements of the result].
template <class T>
void launch_add_partials(const Call& call, const View& partials, const View& result,
                         const EpilogueArguments& epilogue) {
  using S = Accumulator<T>;
  const int count = int(partials.size[0]);
  int sharers = 1;
  while (sharers < 16 && sharers * 8 < count) sharers *= 2;
  const int width = kPartialsThreads / sharers;
  launch(call, add_partials<T>, {dim3(unsigned(ceil_div(result.numel(), width))), dim3(width, sharers)},
         {partials.data<S>(call), result.data<T>(call), result.numel(), result.size[1], result.stride[1],
          count, epilogue.bind<S>(call)});
}

}  // namespace miconv
