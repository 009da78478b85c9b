// Batch norm and activations on a GPU, for one element type.
#include "common/norm.h"
#include "gpu/common/channel_walk.h"

MICONV_KERNELS(kernels) {
  using namespace miconv;
  add_norm_kernels<GpuWalk, MICONV_ELEMENT>(kernels);
}
