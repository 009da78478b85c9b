// The naive solver on the CPU: the elements of the result, shared among the threads.
#include "common/naive.h"

namespace miconv {
namespace {

constexpr int64_t kGrainElements = 64;

template <Direction direction>
Step naive(const Arguments& arguments) {
  return with_element(arguments.view("result").dtype, [&](auto element) -> Step {
    return [prepared = Naive<decltype(element), direction>(arguments),
            epilogue = EpilogueArguments(arguments), parts = RichArguments(arguments)](const Call& call) {
      const auto job = prepared.bind(call, epilogue, parts);
      call.parallel_for(job.result.numel(), kGrainElements, [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) job.store(index, job.sum(index));
      });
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
