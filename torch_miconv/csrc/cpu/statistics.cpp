// Per-channel moments and sums on the CPU.
#include "common/sample_statistics.h"
#include "cpu/channel_walk.h"

MICONV_KERNELS(kernels) {
  miconv::add_statistics_kernels<miconv::CpuWalk>(kernels);
  miconv::add_sample_kernels<miconv::CpuWalk>(kernels);
}
