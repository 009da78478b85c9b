// A layer's vectors as one scale and one shift, for a merged kernel that would have too many inputs. And a
// pass's, for a prologue.
#include "common/channel_pass.h"
#include "gpu/common/channel_map.h"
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

struct MapsJob {
  Norm<float> norm;
  ChannelMap* maps;
  int channels, count;
};

__global__ void __launch_bounds__(kThreads) fold_maps(const MapsJob job) {
  await_previous_kernel();
  if (const int index = blockIdx.x * kThreads + threadIdx.x; index < job.count) {
    const int channel = index % job.channels;
    const auto constants = job.norm.constants(channel, index / job.channels);
    const float* own = constants.values;
    const Activation mode = job.norm.activation.mode;
    const float gain = mode == Activation::silu ? 0.5f : 1;
    job.maps[index] = {
        CenteredAffine<float>{job.norm.conv_scale, own[0], gain * own[1], gain * own[2]}.folded(),
        mode == Activation::leaky_relu ? job.norm.parameters(channel).alpha : 1};
  }
}

Step prepare_maps(const Arguments& arguments) {
  const NormArguments norm(arguments);
  const View maps = arguments.view("maps");
  const int channels = int(maps.size[1]), count = int(maps.size[0]) * channels;
  return [=](const Call& call) {
    launch(call, fold_maps, {dim3(ceil_div(count, kThreads)), dim3(kThreads)},
           MapsJob{norm.bind<float>(call), maps.data<ChannelMap>(call), channels, count});
  };
}

}  // namespace
}  // namespace miconv::merged

MICONV_KERNELS(kernels) {
  kernels["fold"] = miconv::merged::prepare;
  kernels["fold_maps"] = miconv::merged::prepare_maps;
}
