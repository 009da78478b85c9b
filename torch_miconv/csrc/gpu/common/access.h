// How code that is shared with the CPU reads, writes and maps a vector on a GPU. See cpu/access.h.
#pragma once

#include "common/activation.h"
#include "common/gapped.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"

namespace miconv {

struct Value;

constexpr int kAccessBytes = 16;  // as GPU_ACCESS_BYTES in channel_walk.py

template <class S, int count>
struct Lanes {
  S values[count];

  MICONV_INLINE S operator[](int i) const { return values[i]; }

#define MICONV_LANEWISE(op)                                                         \
  MICONV_INLINE Lanes operator op(Lanes other) const {                              \
    for (int i = 0; i < count; ++i) other.values[i] = values[i] op other.values[i]; \
    return other;                                                                   \
  }
  MICONV_LANEWISE(+) MICONV_LANEWISE(-) MICONV_LANEWISE(*)
#undef MICONV_LANEWISE
};

// Any struct of scalars of type S, from the lane whose index differs by `mask`.
template <class S, class Item>
MICONV_INLINE Item shuffle_whole(Item item, int mask) {
  auto scalars = bit_cast<Lanes<S, sizeof(Item) / sizeof(S)>>(item);
#pragma unroll
  for (S& value : scalars.values) value = shuffle_xor(value, mask);
  return bit_cast<Item>(scalars);
}

// Over a team of `size` neighbouring threads, a power of two, or over 32 of a larger one.
template <class S, class Item>
MICONV_INLINE Item team_total(Item item, int size) {
#pragma unroll
  for (int mask = 16; mask; mask /= 2)
    if (mask < size) item = item + shuffle_whole<S>(item, mask);
  return item;
}

// Accesses of kAccessBytes, or of one element where the shape allows no more.
template <class T, int lanes>
struct GpuAccess {
  using Element = T;
  using S = Accumulator<T>;
  using Vector = Lanes<S, lanes>;
  using Raw = std::conditional_t<lanes == 1, T, uint4>;
  using Spot = int64_t;  // counts vectors. A mask has a byte for each.
  static constexpr int kLanes = lanes;
  static constexpr bool kMasks = lanes > 1;

  template <class Tiling>
  static MICONV_INLINE Spot spot(int64_t vector, const Tiling&) {
    return vector;
  }

  static MICONV_INLINE Raw fetch(const T* from, Spot spot) {
    return reinterpret_cast<const Raw*>(from)[spot];
  }
  static MICONV_INLINE Raw fetch_any(const T* from, Spot spot) { return from ? fetch(from, spot) : Raw{}; }
  static MICONV_INLINE Vector within(Spot, Vector v) { return v; }

  static MICONV_INLINE Vector widen(Raw raw) {
    if constexpr (kPairs) {
      const auto words = bit_cast<Lanes<uint32_t, lanes / 2>>(raw);
      return generate([&](int i) { return unpack<T>(words[i / 2], i % 2); });
    } else {
      const auto elements = bit_cast<Lanes<T, lanes>>(raw);
      return generate([&](int i) { return miconv::widen(elements[i]); });
    }
  }

  static MICONV_INLINE Raw narrowed(Vector v) {
    if constexpr (kPairs) {
      Lanes<uint32_t, lanes / 2> words;
      for (int i = 0; i < lanes / 2; ++i) words.values[i] = pack_pair<T>(v[2 * i], v[2 * i + 1]);
      return bit_cast<Raw>(words);
    } else {
      Lanes<T, lanes> elements;
      for (int i = 0; i < lanes; ++i) elements.values[i] = narrow<T>(v[i]);
      return bit_cast<Raw>(elements);
    }
  }

  static MICONV_INLINE void put(T* to, Spot spot, Vector v) {
    reinterpret_cast<Raw*>(to)[spot] = narrowed(v);
  }

  static MICONV_INLINE Vector splat(S value) {
    return generate([&](int) { return value; });
  }

  // A bit for each lane whose gradient passes a ReLU.
  static MICONV_INLINE uint8_t open_lanes(Vector v) {
    uint32_t bits = 0;
    for (int i = 0; i < lanes; ++i) bits |= v[i] <= 0 ? 0 : 1 << i;
    return uint8_t(bits);
  }

  static MICONV_INLINE Vector keep_lanes(uint32_t bits, Vector v) {
    return generate([&](int i) { return bits & 1 << i ? v[i] : S(0); });
  }

  template <class F, class... Vectors>
  static MICONV_INLINE Vector lanewise(F f, Vectors... vectors) {
    Vector v;
#pragma unroll
    for (int i = 0; i < lanes; ++i) v.values[i] = f(vectors[i]...);
    return v;
  }

  // The commonest activations are inline. One copy of the others serves the whole unrolled loop.
  // The parameters are none, or each lane's alpha and beta.
  template <class Apply, class... Parameters>
  static MICONV_INLINE Vector map(const ActivationFunction<S>& f, Apply, Vector a, Vector b,
                                  const Parameters&... parameters) {
    using A = Activation;
    constexpr A kThird = sizeof...(parameters) ? A::leaky_relu : A::clipped_relu;
    if (f.mode == A::identity) return each<Apply>(Activate<A::identity, S>{}, a, b);
    if (f.mode == A::relu) return each<Apply>(Activate<A::relu, S>{}, a, b);
    if (f.mode == kThird) return each<Apply>(Activate<kThird, S>{f.alpha}, a, b, parameters...);
    if constexpr (kRoughMath) {
      if (!sizeof...(parameters) && f.mode == A::leaky_relu)
        return each<Apply>(Activate<A::leaky_relu, S>{f.alpha}, a, b, parameters...);
      constexpr A kFourth = sizeof...(parameters) ? A::snake : A::silu;
      if (f.mode == kFourth && (kFourth == A::silu || std::is_same_v<Apply, Value>))
        return each<Apply>(Activate<kFourth, S>{}, a, b, parameters...);
    }
    return map_any<Apply>(f, a, b, parameters...);
  }

 private:
  static constexpr bool kPairs = lanes > 1 && sizeof(T) == 2;

  template <class Make>
  static MICONV_INLINE Vector generate(Make make) {
    Vector v;
#pragma unroll
    for (int i = 0; i < lanes; ++i) v.values[i] = make(i);
    return v;
  }

  template <class Apply, class F, class... Parameters>
  static MICONV_INLINE Vector each(F f, Vector a, Vector b, const Parameters&... parameters) {
#pragma unroll
    for (int i = 0; i < lanes; ++i) a.values[i] = Apply{}(f.given(parameters[i]...), a[i], b[i]);
    return a;
  }

  template <class Apply, class... Parameters>
  static MICONV_OUTLINE Vector map_any(ActivationFunction<S> activation, Vector a, Vector b,
                                       Parameters... parameters) {
    activation.with([&](auto f) { a = each<Apply>(f, a, b, parameters...); });
    return a;
  }
};

// For a walk by pixels of whole vectors, where a tensor has gaps. Only one that is written may be unaligned.
template <class T, int lanes>
struct GpuGappedAccess : GpuAccess<T, lanes> {
  using Dense = GpuAccess<T, lanes>;
  using Dense::put;
  struct Spot {
    int vector, pixel;

    MICONV_INLINE operator int64_t() const { return vector; }
  };

  template <class Tiling>
  static MICONV_INLINE Spot spot(int64_t vector, const Tiling& tiling) {
    int pixel = int(vector);
    tiling.pixel_vectors.peel(pixel);
    return {int(vector), pixel};
  }

  static MICONV_INLINE uint4 fetch(Gapped<const T> from, Spot spot) {
    return Dense::fetch(from.data + int64_t(spot.pixel) * from.gap, spot);
  }
  static MICONV_INLINE uint4 fetch_any(Gapped<const T> from, Spot spot) {
    return from.data ? fetch(from, spot) : uint4{};
  }

  static MICONV_INLINE void put(Gapped<T> image, Spot spot, typename Dense::Vector v) {
    T* to = image.data + int64_t(spot.pixel) * image.gap + int64_t(spot.vector) * lanes;
    if (reinterpret_cast<uintptr_t>(to) % kAccessBytes == 0) return Dense::put(to, 0, v);
    for (int i = 0; i < lanes; ++i) to[i] = narrow<T>(v[i]);
  }
};

}  // namespace miconv
