// Depthwise convolutions fed by Hopper's TMA, for one element type and one of the two kernels.
#if MICONV_BACKWARD_WEIGHTS
#include "gpu/sm90/strips/weight_gradient.h"
#else
#include "gpu/sm90/strips/gather.h"
#endif

MICONV_KERNELS(kernels) {
  using namespace miconv::strips;
#define VARIANT(side, stride, channels, columns, threads) \
  kernels["strips_" #side "_" #stride "_" #columns] =     \
      prepare<StripShape<side, stride, channels, columns, threads>>;
#include "gpu/sm90/depthwise_sm90.def"
}
