// Per-channel moments and sums on a GPU.
#include "common/sample_statistics.h"
#include "gpu/common/channel_walk.h"

MICONV_KERNELS(kernels) {
  miconv::add_statistics_kernels<miconv::GpuWalk>(kernels);
  miconv::add_sample_kernels<miconv::GpuWalk>(kernels);
}
