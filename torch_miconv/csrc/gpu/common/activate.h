// Applies a run-time activation to values held in registers.
#pragma once

#include "common/activation.h"

namespace miconv {

// Calls visit on each kBatch of the values in a rolled loop. Registers have no run-time index, so the values
// shift past its body.
template <int kBatch, class S, int kCount, class Visit>
MICONV_INLINE void in_batches(S (&values)[kCount], Visit visit) {
  static_assert(kCount % kBatch == 0);
#pragma unroll 1
  for (int done = 0; done < kCount; done += kBatch) {
    S batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = values[i];
    visit(batch);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = i + kBatch < kCount ? values[i + kBatch] : batch[i % kBatch];
  }
}

template <class Function, class S, int kCount>
MICONV_INLINE void map_all(Function function, S (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = function(values[i]);
}

// The commoner and cheaper a mode is, the further it is unrolled. Unrolled in full, the modes would make up
// most of a kernel's code and of its compile time.
template <class S, int kCount>
MICONV_INLINE void activate_all(const ActivationFunction<S>& function, S (&values)[kCount]) {
  using A = Activation;
  if (function.mode == A::identity) return;
  if (function.mode == A::relu) return map_all(Activate<A::relu, S>{}, values);
  if (function.mode == A::clipped_relu) return map_all(Activate<A::clipped_relu, S>{function.alpha}, values);
  constexpr int kBatch = kCount > 64 ? 32 : kCount > 32 ? kCount / 2 : kCount;
  in_batches<kBatch>(values, [&](auto& batch) {
    if (function.mode == A::silu) return map_all(Activate<A::silu, S>{}, batch);
    if (function.mode == A::hardswish) return map_all(Activate<A::hardswish, S>{}, batch);
    in_batches<kBatch % 4 ? 2 : 4>(
        batch, [&](auto& few) { function.with([&](auto activate) { map_all(activate, few); }); });
  });
}

}  // namespace miconv
