// Batch norm and activations on the CPU, for one element type.
#include "common/norm.h"

#include "cpu/channel_walk.h"
#include "cpu/simd_math.h"
#if defined(MICONV_RICH)
#include "cpu/sample_walk.h"
#endif

MICONV_KERNELS(kernels) {
  using namespace miconv;
  add_norm_kernels<CpuWalk, MICONV_ELEMENT>(kernels);
#if defined(MICONV_RICH)
  add_rich_kernels<CpuWalk, CpuSampleWalk, MICONV_ELEMENT>(kernels);
#endif
}
