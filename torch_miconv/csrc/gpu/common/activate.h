// Applies a run-time activation to values held in registers.
#pragma once

#include "common/epilogue.h"

namespace miconv {

// Has the compiler work the value out here, and forget how it did.
template <class V>
MICONV_INLINE void keep_in_register(V& value) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<V, int>) asm("" : "+r"(value));
  if constexpr (std::is_same_v<V, float>) asm("" : "+f"(value));
#endif
}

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
// A rich unit calls parameters_of(index) for the ActivationParameters of a value, unless they are known to be
// `uniform`. The index may be known only at run time.
template <class S, int kCount, class ParametersOf>
MICONV_INLINE void activate_all(const ActivationFunction<S>& function, S (&values)[kCount],
                                ParametersOf parameters_of, bool uniform = !kRich) {
  using A = Activation;
  const auto map = [&](auto activate, auto& some) MICONV_LAMBDA {
#pragma unroll
    for (S& value : some) value = activate(value);
  };
  const auto map_own = [&](auto activate, auto& some, auto index_of) MICONV_LAMBDA {
    if constexpr (kRich && decltype(activate)::kHasParameters) {
#pragma unroll
      for (int i = 0; i < int(sizeof some / sizeof(S)); ++i) {
        const ActivationParameters<S> own = parameters_of(index_of(i));
        some[i] = activate.given(own.alpha, own.beta)(some[i]);
      }
    } else {
      map(activate, some);
    }
  };
  const auto itself = [](int index) MICONV_LAMBDA { return index; };
  constexpr bool kRoomy = !kRich || kCount <= 64;
  if (function.mode == A::identity) return;
  if (function.mode == A::relu) return map(Activate<A::relu, S>{}, values);
  if (kRoughMath && function.mode == A::silu) return map(Activate<A::silu, S>{}, values);
  if (function.mode == A::leaky_relu) {
    if (!kRich || uniform) return map(Activate<A::leaky_relu, S>{function.alpha}, values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      S slope = parameters_of(i).alpha;
      keep_in_register(slope);  // or its load waits for the comparison
      values[i] = Activate<A::leaky_relu, S>{slope}(values[i]);
    }
    return;
  }
  if (kRoomy && uniform && function.mode == A::clipped_relu)
    return map(Activate<A::clipped_relu, S>{function.alpha}, values);
  if (kRoughMath && kRich && function.mode == A::snake)
    return map_own(Activate<A::snake, S>{}, values, itself);
  if (kRoughMath && kRoomy && function.mode == A::gelu) return map(Activate<A::gelu, S>{}, values);
  constexpr int kBatch = kCount > 64 && kCount % 32 == 0 ? 32 : kCount > 32 ? kCount / 2 : kCount;
  in_batches<kBatch>(values, [&](auto& batch, int first) {
    if (kRoomy && !kRoughMath && function.mode == A::silu) return map(Activate<A::silu, S>{}, batch);
    if (kRoomy && function.mode == A::hardswish) return map(Activate<A::hardswish, S>{}, batch);
    in_batches<kBatch % 4 ? 2 : 4>(batch, [&](auto& few, int within) {
      // nvcc 13.0 has simplified arithmetic on this sum wrongly, so it is not shown what the sum is.
      const auto index_of = [&](int index) MICONV_LAMBDA {
        keep_in_register(index += first + within);
        return index;
      };
      function.with([&](auto activate) { map_own(activate, few, index_of); });
    });
  });
}

}  // namespace miconv
