// Batch norm and activations on a GPU, for one element type.
#include "common/norm.h"
#include "gpu/common/channel_walk.h"
#if defined(MICONV_RICH)
#include "gpu/common/sample_walk.h"
#endif

namespace miconv {
namespace {

// The same passes with one tensor fewer to read, which leaves registers for more loads of the others.
template <class Access>
struct NormalizeAlone : NormalizePass<Access> {
  using Base = NormalizePass<Access>;
  static constexpr int kStreams = Base::kStreams - 1;

  MICONV_INLINE typename Base::Loaded load(typename Access::Spot spot) const {
    return {Access::fetch(this->x, spot)};
  }
};

template <class Access>
struct GradientAlone : ActivationGradientPass<Access> {
  using Base = ActivationGradientPass<Access>;
  static constexpr int kStreams = Base::kStreams - 1;

  MICONV_INLINE typename Base::Loaded load(typename Access::Spot spot) const {
    return {Access::fetch(this->dy, spot),
            Access::fetch_any(this->x, spot),
            {},
            this->mask ? this->mask[spot] : 0u};
  }
};

using T = MICONV_ELEMENT;

Step normalize(const Arguments& arguments) {
  return arguments.has("residual") ? GpuWalk::pass<NormalizePass, T>(arguments)
                                   : GpuWalk::pass<NormalizeAlone, T>(arguments);
}

Step activation_gradient(const Arguments& arguments) {
  return arguments.has("y") || arguments.has("input") || arguments.has("residual")
             ? GpuWalk::pass<ActivationGradientPass, T>(arguments)
             : GpuWalk::pass<GradientAlone, T>(arguments);
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  add_norm_kernels<GpuWalk, MICONV_ELEMENT>(kernels);
  kernels["normalize"] = normalize;
  kernels["activation_gradient"] = activation_gradient;
#if defined(MICONV_RICH)
  add_rich_kernels<GpuWalk, GpuSampleWalk, MICONV_ELEMENT>(kernels);
#endif
}
