// Copies a dense tensor into another element type.
#include "common/epilogue.h"
#include "gpu/common/runtime.h"

namespace miconv {
namespace {

constexpr int kThreads = 256, kPerThread = 4;

template <class T>
struct Cast {
  ChannelVector source;
  T* result;
  int64_t count;
};

template <class T>
__global__ void __launch_bounds__(kThreads) cast_elements(const Cast<T> job) {
  const int64_t first = int64_t(blockIdx.x) * kThreads * kPerThread + threadIdx.x;
  Accumulator<T> values[kPerThread];
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    values[i] = job.source.at(std::min(first + i * kThreads, job.count - 1), Accumulator<T>(0));
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    if (first + i * kThreads < job.count) job.result[first + i * kThreads] = narrow<T>(values[i]);
}

Step cast(const Arguments& arguments) {
  const View source = arguments.view("source"), result = arguments.view("result");
  const Grid grid{dim3(unsigned(ceil_div(result.numel(), kThreads * kPerThread))), dim3(kThreads)};
  return with_element(result.dtype, [&](auto element) -> Step {
    using T = decltype(element);
    return [=](const Call& call) {
      launch(call, cast_elements<T>, grid,
             {{source.data(call), source.dtype}, result.data<T>(call), result.numel()});
    };
  });
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { kernels["cast"] = miconv::cast; }
