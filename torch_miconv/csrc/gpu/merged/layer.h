// What the merged GPU kernels do to a layer's sums.
#pragma once

#include "common/merged_layer.h"
#include "gpu/common/fields.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"
#include "gpu/common/silu.h"

namespace miconv::merged {

#if defined(MICONV_ACTIVATION)
// The unit's activation, of values that have been multiplied by kGain. It leaves zero as it is.
struct Activator {
  static constexpr Activation kMode = Activation::MICONV_ACTIVATION;
  static constexpr float kGain = kMode == Activation::silu ? 0.5f : 1;
  float ceiling;  // of a clipped ReLU, which also stands for the plain one

  MICONV_INLINE float operator()(float x) const {
    return kMode == Activation::silu ? silu_of_twice(x) : Activate<kMode, float>{ceiling}(x);
  }

  // Two results, rounded, as one word. Rounding keeps their order, so clipping may follow it.
  MICONV_INLINE uint32_t pair(float low, float high) const {
#if defined(__CUDA_ARCH__)
    if constexpr (kMode == Activation::clipped_relu) {
      uint32_t word = pack_pair<T>(ceiling, ceiling);
#define MICONV_CLIP(type)                                                                \
  asm("{ .reg .b32 w; cvt.rn.relu." type ".f32 w, %1, %2; min.NaN." type " %0, w, %0; }" \
      : "+r"(word)                                                                       \
      : "f"(high), "f"(low))
      if constexpr (std::is_same_v<T, Half>) {
        MICONV_CLIP("f16x2");
      } else {
        MICONV_CLIP("bf16x2");
      }
#undef MICONV_CLIP
      return word;
    }
#endif
    return pack_pair<T>((*this)(low), (*this)(high));
  }
};
#endif

// The affine maps of two neighbouring channels.
using AffinePair = Pack<Affine<float>, 2>;

}  // namespace miconv::merged
