// Convolutions with one input channel to a group, for one element type and one of the two kernels.
#if MICONV_BACKWARD_WEIGHTS
#include "gpu/portable/depthwise/weight_gradient.h"
#else
#include "gpu/portable/depthwise/gather.h"
#endif

namespace miconv::depthwise {
namespace {

template <class Shape>
void add_variant(Kernels& kernels, const char* name) {
  if constexpr (sizeof(S) == 4 || Shape::kTaps == 1) kernels[name] = prepare<Shape>;
}

}  // namespace
}  // namespace miconv::depthwise

MICONV_KERNELS(kernels) {
  using namespace miconv::depthwise;
#define VARIANT(taps, step, filter_rows, height, width)          \
  add_variant<Shape<taps, step, filter_rows, height, width, 1>>( \
      kernels, "depthwise_" #taps "_" #step "_" #height "_1");   \
  add_variant<Shape<taps, step, filter_rows, height, width, 2>>( \
      kernels, "depthwise_" #taps "_" #step "_" #height "_2");
#include "gpu/portable/depthwise.def"
}
