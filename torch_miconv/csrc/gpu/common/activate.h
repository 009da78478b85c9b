// Applies a run-time activation to values held in registers.
#pragma once

#include "common/epilogue.h"

namespace miconv {

// Calls visit(batch, its first index) on each kBatch of the values in a rolled loop. Registers have no
// run-time index, so the values shift past its body.
template <int kBatch, class S, int kCount, class Visit>
MICONV_INLINE void in_batches(S (&values)[kCount], Visit visit) {
  static_assert(kCount % kBatch == 0);
#pragma unroll 1
  for (int done = 0; done < kCount; done += kBatch) {
    S batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = values[i];
    visit(batch, done);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = i + kBatch < kCount ? values[i + kBatch] : batch[i % kBatch];
  }
}

// The commoner and cheaper a mode is, the further it is unrolled. Unrolled in full, the modes would make up
// most of a kernel's code and of its compile time.
//
// A rich unit calls parameters_of(index) for the ActivationParameters of a value. The index may be known
// only at run time.
template <class S, int kCount, class ParametersOf>
MICONV_INLINE void activate_all(const ActivationFunction<S>& function, S (&values)[kCount],
                                ParametersOf parameters_of) {
  using A = Activation;
  const auto map = [&](auto activate, auto& some, int first = 0) MICONV_LAMBDA {
#pragma unroll
    for (int i = 0; i < int(sizeof some / sizeof(S)); ++i) {
      if constexpr (kRich) {
        const ActivationParameters<S> own = parameters_of(first + i);
        some[i] = activate.given(own.alpha, own.beta)(some[i]);
      } else {
        some[i] = activate(some[i]);
      }
    }
  };
  if (function.mode == A::identity) return;
  if (function.mode == A::relu) return map(Activate<A::relu, S>{}, values);
  if (function.mode == A::clipped_relu) return map(Activate<A::clipped_relu, S>{function.alpha}, values);
  if (function.mode == A::leaky_relu) return map(Activate<A::leaky_relu, S>{function.alpha}, values);
  if constexpr (kRoughMath) {
    if (function.mode == A::silu) return map(Activate<A::silu, S>{}, values);
    if constexpr (kRich) {
      if (function.mode == A::snake) return map(Activate<A::snake, S>{}, values);
    }
    if constexpr (!kRich || kCount <= 64) {
      if (function.mode == A::gelu) return map(Activate<A::gelu, S>{}, values);
    }
  }
  constexpr int kBatch = kCount > 64 && kCount % 32 == 0 ? 32 : kCount > 32 ? kCount / 2 : kCount;
  in_batches<kBatch>(values, [&](auto& batch, int first) {
    if constexpr (!kRich || kCount <= 64) {
      if (!kRoughMath && function.mode == A::silu) return map(Activate<A::silu, S>{}, batch);
      if (function.mode == A::hardswish) return map(Activate<A::hardswish, S>{}, batch);
    }
    in_batches<kBatch % 4 ? 2 : 4>(batch, [&](auto& few, int within) {
      function.with([&](auto activate) { map(activate, few, first + within); });
    });
  });
}

}  // namespace miconv
