// Applies a run-time activation to values held in registers.
#pragma once

#include "common/activation.h"

namespace miconv {

// The cheapest modes are unrolled. The rest go round a short loop, which shifts the values past its body:
// unrolled for every mode, they would make up most of a kernel's code and of its compile time.
template <class S, int kCount>
MICONV_INLINE void activate_all(const ActivationFunction<S>& function, S (&values)[kCount]) {
  constexpr int kBatch = kCount < 4 ? kCount : 4;
  static_assert(kCount % kBatch == 0);
  const auto unrolled = [&](auto activate) {
#pragma unroll
    for (S& value : values) value = activate(value);
  };
  if (function.mode == Activation::identity) return;
  if (function.mode == Activation::relu) return unrolled(Activate<Activation::relu, S>{});
  if (function.mode == Activation::clipped_relu)
    return unrolled(Activate<Activation::clipped_relu, S>{function.alpha});
  if (function.mode == Activation::silu) return unrolled(Activate<Activation::silu, S>{});
#pragma unroll 1
  for (int done = 0; done < kCount; done += kBatch) {
    S batch[kBatch];
    function.with([&](auto activate) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = activate(values[i]);
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = i + kBatch < kCount ? values[i + kBatch] : batch[i % kBatch];
  }
}

}  // namespace miconv
