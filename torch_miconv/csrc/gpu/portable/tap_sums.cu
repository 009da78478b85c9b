// Sums over a window that slides along a filter's taps, in reverse order. See chain/folding.py.
#include "gpu/common/divisor.h"
#include "gpu/common/runtime.h"

namespace miconv {
namespace {

constexpr int kThreads = 256;

// The result is contiguous. Along each axis its tap i sums `step` of the source's, from `last` - i on.
template <class T>
struct TapSums {
  const T* source;
  T* result;
  int64_t stride[5];
  Divisor channels, taps[3];
  int source_taps[3], step[3], last[3], count;
};

template <class T>
__global__ void __launch_bounds__(kThreads) sum_taps(const TapSums<T> job) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  int rest = index, begin[3], end[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const int first = job.last[axis] - job.taps[axis].peel(rest);
    begin[axis] = max(first, 0), end[axis] = min(first + job.step[axis], job.source_taps[axis]);
  }
  const int channel = job.channels.peel(rest);
  await_previous_kernel();
  if (index >= job.count) return;
  const T* filter = job.source + rest * job.stride[0] + channel * job.stride[1];
  Accumulator<T> sum = 0;
#pragma unroll 1
  for (int d = begin[0]; d < end[0]; ++d)
#pragma unroll 1
    for (int h = begin[1]; h < end[1]; ++h)
#pragma unroll 1
      for (int w = begin[2]; w < end[2]; ++w)
        sum += widen(filter[d * job.stride[2] + h * job.stride[3] + w * job.stride[4]]);
  job.result[index] = narrow<T>(sum);
}

Step tap_sums(const Arguments& arguments) {
  const View source = arguments.view("source"), result = arguments.view("result");
  return with_element(result.dtype, [&](auto element) -> Step {
    using T = decltype(element);
    TapSums<T> prepared{};
    std::copy_n(source.stride, 5, prepared.stride);
    prepared.channels = Divisor(result.size[1]), prepared.count = int(result.numel());
    for (int axis = 0; axis < 3; ++axis) {
      prepared.taps[axis] = Divisor(result.size[2 + axis]);
      prepared.source_taps[axis] = int(source.size[2 + axis]);
      prepared.step[axis] = int(arguments.list("steps")[axis]);
      prepared.last[axis] = int(std::min(source.size[2 + axis], result.size[2 + axis])) - 1;
    }
    return [=](const Call& call) {
      TapSums<T> job = prepared;
      job.source = source.data<T>(call), job.result = result.data<T>(call);
      launch(call, sum_taps<T>, {dim3(ceil_div(job.count, kThreads)), dim3(kThreads)}, job);
    };
  });
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { kernels["tap_sums"] = miconv::tap_sums; }
