// Per-channel moments and sums on the CPU.
#include "common/statistics.h"

#include "cpu/channel_walk.h"

MICONV_KERNELS(kernels) { miconv::add_statistics_kernels<miconv::CpuWalk>(kernels); }
