// The haloed-tile kernels for one element type: the weight gradient, or the other directions with or without
// moments.
#if MICONV_BACKWARD_WEIGHTS
#include "gpu/sm90/halo/weight_gradient.h"
#else
#include "gpu/sm90/halo/gather.h"
#endif

namespace miconv::sm90::halo {
namespace {

template <bool kBackwardWeights, int kN, int kBlocks, int kPlanes, bool kTakesMoments>
void add_variant(Kernels& kernels, const std::string& name) {
#if MICONV_BACKWARD_WEIGHTS
  if constexpr (kBackwardWeights) kernels["halo_" + name] = prepare_weight_gradient<kN>;
#else
  if constexpr (!kBackwardWeights && (kTakesMoments || !MICONV_MOMENTS)) {
    kernels["halo_pack_" + name] = prepare_pack<kN, kPlanes>;
    kernels["halo_" + name] = prepare_gather<HaloShape<kN, kBlocks, kPlanes>, MICONV_MOMENTS>;
  }
#endif
}

}  // namespace
}  // namespace miconv::sm90::halo

MICONV_KERNELS(kernels) {
#define VARIANT(backward_weights, n, blocks, planes, moments)                            \
  miconv::sm90::halo::add_variant<backward_weights, n, blocks, planes, moments>(kernels, \
                                                                                #n "_" #blocks "_" #planes);
#include "gpu/sm90/halo.def"
}
