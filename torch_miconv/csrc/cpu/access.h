// How code that is shared with the GPU reads, writes and maps a vector on the CPU. See gpu/common/access.h.
#pragma once

#include "common/activation.h"
#include "common/gapped.h"
#include "cpu/simd.h"

namespace miconv {

template <class T>
struct CpuAccess {
  using Element = T;
  using S = Accumulator<T>;
  using Vector = miconv::Vector<T>;
  using Raw = Vector;
  static constexpr int kLanes = kLanesOf<T>;
  static constexpr bool kMasks = false;
  struct Spot {
    int64_t offset;
    int lanes;      // that lie inside the tensor
    int64_t ahead;  // from here to an element that will be read soon
    int64_t pixel;  // which matters only where there are gaps
  };

  static MICONV_INLINE Raw fetch(const T* from, Spot spot) {
    __builtin_prefetch(from + spot.offset + spot.ahead);
    return load(from + spot.offset, spot.lanes);
  }
  static MICONV_INLINE Raw fetch_any(const T* from, Spot spot) { return from ? fetch(from, spot) : Raw{}; }
  static MICONV_INLINE Raw fetch(Gapped<const T> from, Spot spot) {
    return fetch(from.data + spot.pixel * from.gap, spot);
  }
  static MICONV_INLINE Raw fetch_any(Gapped<const T> from, Spot spot) {
    return from.data ? fetch(from, spot) : Raw{};
  }
  static MICONV_INLINE Vector widen(Raw raw) { return raw; }
  static MICONV_INLINE Vector splat(S value) { return broadcast(value); }
  static MICONV_INLINE void put(T* to, Spot spot, Vector v) { store(to + spot.offset, v, spot.lanes); }
  static MICONV_INLINE void put(Gapped<T> to, Spot spot, Vector v) {
    put(to.data + spot.pixel * to.gap, spot, v);
  }

  // Zeroes the lanes that lie outside.
  static MICONV_INLINE Vector within(Spot spot, Vector v) {
    Vector numbers{};
    for (int i = 0; i < kLanes; ++i) numbers[i] = S(i);
    return numbers < S(spot.lanes) ? v : Vector{};
  }

  template <class F, class... Vectors>
  static MICONV_INLINE Vector lanewise(F f, Vectors... vectors) {
    return f(vectors...);
  }

  // The parameters are none, or each lane's alpha and beta.
  template <class Apply, class... Parameters>
  static MICONV_INLINE Vector map(const ActivationFunction<S>& activation, Apply apply, Vector a, Vector b,
                                  Parameters... parameters) {
    Vector result{};
    activation.with([&](auto f) MICONV_LAMBDA { result = apply(f.given(parameters...), a, b); });
    return result;
  }
};

}  // namespace miconv
