// The naive solver on a GPU: a thread for each element of the result, or 32 for each of a weight gradient.
#include "common/naive.h"
#include "gpu/common/runtime.h"

namespace miconv {
namespace {

constexpr int kThreads = 256;

template <Direction direction>
constexpr int kLanes = direction == Direction::backward_weights ? 32 : 1;

template <class T, Direction direction>
__global__ void __launch_bounds__(kThreads, 1) naive_kernel(const Naive<T, direction> job) {
  await_previous_kernel();
  constexpr int lanes = kLanes<direction>, per_block = kThreads / lanes;
  const int64_t *size = job.result.size, count = size[0] * size[1] * size[2] * size[3] * size[4];
  const int lane = threadIdx.x % lanes;
  for (int64_t index = int64_t(blockIdx.x) * per_block + threadIdx.x / lanes; index < count;
       index += int64_t(gridDim.x) * per_block) {
    double sum = job.sum(index, lane, lanes);
    for (int mask = lanes / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
    if (lane == 0) job.store(index, sum);
  }
}

template <Direction direction>
Step naive(const Arguments& arguments) {
  return with_element(arguments.view("result").dtype, [&](auto element) -> Step {
    using T = decltype(element);
    return [prepared = Naive<T, direction>(arguments), epilogue = EpilogueArguments(arguments),
            parts = RichArguments(arguments)](const Call& call) {
      launch(call, naive_kernel<T, direction>,
             grid_for(prepared.result.numel() * kLanes<direction>, kThreads),
             prepared.bind(call, epilogue, parts));
    };
  });
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["naive_forward"] = naive<Direction::forward>;
  kernels["naive_backward_data"] = naive<Direction::backward_data>;
  kernels["naive_backward_weights"] = naive<Direction::backward_weights>;
}
