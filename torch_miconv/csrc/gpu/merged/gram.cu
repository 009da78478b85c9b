// A 1 x 1 layer with a training batch norm, whose bare output is never stored.
#include "gpu/merged/gram/algebra.h"

MICONV_KERNELS(kernels) {
  using namespace miconv::gram;
  kernels["gram_products"] = products;
  kernels["gram_join"] = algebra<gram_join, false>;
  kernels["gram_moments"] = algebra<gram_moments, true>;
  kernels["gram_gradients"] = algebra<gram_gradients, true>;
  kernels["gram_feedback"] = algebra<gram_feedback, false>;
}
