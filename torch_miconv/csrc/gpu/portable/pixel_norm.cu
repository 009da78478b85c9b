// Norms over the channels on a GPU, for one element type. passes/pixel_norm.py plans them.
#include "gpu/portable/pixel_norm/planes.h"
#include "gpu/portable/pixel_norm/rows.h"

MICONV_KERNELS(kernels) {
  using namespace miconv;
  using T = MICONV_ELEMENT;
  kernels["pixel_norm"] = [](const Arguments& arguments) {
    return arguments.has("dy") ? pixel_norm::over_rows<T, true>(arguments)
                               : pixel_norm::over_rows<T, false>(arguments);
  };
  kernels["planar_pixel_norm"] = [](const Arguments& arguments) {
    return arguments.has("dy") ? pixel_norm::over_planes<T, true>(arguments)
                               : pixel_norm::over_planes<T, false>(arguments);
  };
}
