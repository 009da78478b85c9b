// A layer's vectors as one scale and one shift, for a merged kernel that would have too many inputs.
#include "common/epilogue.h"
#include "gpu/common/runtime.h"

namespace miconv::merged {
namespace {

constexpr int kThreads = 256;

struct FoldJob {
  Epilogue<float> epilogue;
  float *scale, *shift;
  int channels;
};

__global__ void __launch_bounds__(kThreads) fold_vectors(const FoldJob job) {
  await_previous_kernel();
  if (const int channel = blockIdx.x * kThreads + threadIdx.x; channel < job.channels) {
    const Affine<float> affine = job.epilogue.affine(channel);
    job.scale[channel] = affine.scale, job.shift[channel] = affine.shift;
  }
}

Step prepare(const Arguments& arguments) {
  const EpilogueArguments epilogue(arguments);
  const View scale = arguments.view("folded_scale"), shift = arguments.view("folded_shift");
  const int channels = int(scale.numel());
  return [=](const Call& call) {
    launch(call, fold_vectors, {dim3(ceil_div(channels, kThreads)), dim3(kThreads)},
           FoldJob{epilogue.bind<float>(call), scale.data<float>(call), shift.data<float>(call), channels});
  };
}

}  // namespace
}  // namespace miconv::merged

MICONV_KERNELS(kernels) { kernels["fold"] = miconv::merged::prepare; }
