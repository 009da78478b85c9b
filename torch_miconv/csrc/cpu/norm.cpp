// Batch norm and activations on the CPU, for one element type.
#include "common/norm.h"

#include "cpu/channel_walk.h"
#include "cpu/simd_math.h"

MICONV_KERNELS(kernels) {
  using namespace miconv;
  add_norm_kernels<CpuWalk, MICONV_ELEMENT>(kernels);
}
