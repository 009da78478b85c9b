// One of the layers that a merged kernel computes. solvers/merged/base.py writes what is read here.
#pragma once

#include "common/epilogue.h"
#include "gpu/common/fields.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"

namespace miconv::merged {

using T = MICONV_ELEMENT;

// Its arguments have a prefix. A call has room for one layer's scalars only, so they are among these too.
class LayerArguments {
 public:
  LayerArguments(const Arguments& all, const std::string& prefix)
      : epilogue_(Arguments(own(all, prefix))), weights_(all.view(prefix + "weights")) {
    if (all.has(prefix + "scalars")) read_into<int64_t>(all, prefix + "scalars", scalars_);
  }

  const T* weights(const Call& call) const { return weights_.data<T>(call); }

  Epilogue<float> epilogue(Call call) const {
    std::memcpy(call.scalars, scalars_, sizeof scalars_);
    return epilogue_.bind<float>(call);
  }

 private:
  static Arguments::Values own(const Arguments& all, const std::string& prefix) {
    Arguments::Values values;
    for (const char* name : {"bias", "scale", "shift", "mean", "variance", "residual", "activation"})
      if (all.has(prefix + name)) values[name] = all.list(prefix + name);
    return values;
  }

  EpilogueArguments epilogue_;
  View weights_;
  int64_t scalars_[kMaxScalars] = {};
};

#if defined(MICONV_ACTIVATION)
// The unit's activation, of values that have been multiplied by kGain. It leaves zero as it is.
struct Activator {
  static constexpr Activation kMode = Activation::MICONV_ACTIVATION;
  static constexpr float kGain = kMode == Activation::silu ? 0.5f : 1;
  float ceiling;  // of a clipped ReLU, which also stands for the plain one

  MICONV_INLINE float operator()(float x) const {
    if constexpr (kMode == Activation::silu) {
#if defined(__CUDA_ARCH__)
      float t;
      asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(x));
      return fmaf(x, t, x);
#endif
      return Activate<kMode, float>{}(2 * x);
    }
    return Activate<kMode, float>{ceiling}(x);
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
