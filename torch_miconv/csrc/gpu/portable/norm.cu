// Batch norm and activations on a GPU, for one element type.
#include "common/norm.h"
#include "gpu/common/channel_walk.h"
#if defined(MICONV_RICH)
#include "gpu/common/sample_walk.h"
#endif

MICONV_KERNELS(kernels) {
  using namespace miconv;
  add_norm_kernels<GpuWalk, MICONV_ELEMENT>(kernels);
  kernels["normalize_into_slice"] = GpuWalk::pitched_pass<NormalizePass, MICONV_ELEMENT>;
#if defined(MICONV_RICH)
  add_rich_kernels<GpuWalk, GpuSampleWalk, MICONV_ELEMENT>(kernels);
#endif
}
