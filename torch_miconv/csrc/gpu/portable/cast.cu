// Copies dense tensors into another element type.
#include "common/epilogue.h"
#include "gpu/common/runtime.h"

namespace miconv {
namespace {

constexpr int kThreads = 256, kPerThread = 8, kMostTensors = kWorkspaceSlot - kFirstOutputSlot;

template <class T>
struct Cast {
  struct Part {
    ChannelVector source;
    T* result;
    int64_t count, first_block;
  } parts[kMostTensors];  // from the last to the first
};

template <class T>
__global__ void __launch_bounds__(kThreads) cast_elements(const Cast<T> job) {
  typename Cast<T>::Part part = job.parts[0];
#pragma unroll
  for (int i = 1; i < kMostTensors; ++i)
    if (part.first_block > blockIdx.x) part = job.parts[i];
  const int64_t first = (blockIdx.x - part.first_block) * kThreads * kPerThread + threadIdx.x;
  ChannelVector::Pending values[kPerThread];
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    values[i] = part.source.request(std::min(first + i * kThreads, part.count - 1), 0);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    if (first + i * kThreads < part.count)
      part.result[first + i * kThreads] = narrow<T>(part.source.receive(values[i], Accumulator<T>(0)));
}

Step cast(const Arguments& arguments) {
  std::vector<std::pair<View, View>> views;
  for (int i = 0; i < arguments.integer("tensors"); ++i)
    views.emplace_back(arguments.view("source_" + std::to_string(i)),
                       arguments.view("result_" + std::to_string(i)));
  return with_element(views[0].second.dtype, [&](auto element) -> Step {
    using T = decltype(element);
    return [=](const Call& call) {
      Cast<T> job{};
      int64_t blocks = 0;
      size_t at = views.size();
      for (const auto& [source, result] : views) {
        job.parts[--at] = {
            {source.data(call), source.dtype}, result.template data<T>(call), result.numel(), blocks};
        blocks += ceil_div(result.numel(), kThreads * kPerThread);
      }
      launch(call, cast_elements<T>, {dim3(unsigned(blocks)), dim3(kThreads)}, job);
    };
  });
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { kernels["cast"] = miconv::cast; }
