// Per-channel moments and sums on a GPU.
#include "common/statistics.h"
#include "gpu/common/channel_walk.h"

MICONV_KERNELS(kernels) { miconv::add_statistics_kernels<miconv::GpuWalk>(kernels); }
