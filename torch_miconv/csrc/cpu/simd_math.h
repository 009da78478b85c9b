// The elementary functions on vectors, which let common/activation.h take a Vector<float> or Vector<double>.
#pragma once

#include "common/activation.h"
#include "cpu/simd.h"

namespace miconv {

// The C library's functions, one lane at a time.
template <class V>
struct LaneMath {
  using S = std::decay_t<decltype(V{}[0])>;

  static MICONV_INLINE V multiply_add(V a, V b, V c) { return a * b + c; }
  static V exp(V x) { return each(x, std::exp); }
  static V expm1(V x) { return each(x, std::expm1); }
  static V log1p(V x) { return each(x, std::log1p); }
  static V tanh(V x) { return each(x, std::tanh); }
  static V erf(V x) { return each(x, std::erf); }
  static __attribute__((noinline)) V pow(V x, V exponent) {
    for (int i = 0; i < kLanesOf<S>; ++i) x[i] = std::pow(x[i], exponent[i]);
    return x;
  }

 private:
  static __attribute__((noinline)) V each(V x, S (*function)(S)) {
    for (int i = 0; i < kLanesOf<S>; ++i) x[i] = function(x[i]);
    return x;
  }
};

template <>
struct Math<Vector<double>> : LaneMath<Vector<double>> {};

// Good to a few units in the last place. Every comparison lets a NaN through.
template <>
struct Math<Floats> : LaneMath<Floats> {
  static MICONV_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return miconv::multiply_add(a, b, c);
  }

  static MICONV_INLINE Floats exp(Floats x) {
    Integers n;
    const Floats rest = reduced_expm1(x, -104.f, n);
    // Two factors, because 2^n itself may overflow or be subnormal.
    return (rest + 1.f) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
  }

  static MICONV_INLINE Floats expm1(Floats x) {
    Integers n;
    const Floats rest = reduced_expm1(x, -20.f, n), half_scale = power_of_two(n - 1);
    return n > 24 ? (rest + 1.f) * half_scale * 2.f : multiply_add(half_scale, rest, half_scale - 0.5f) * 2.f;
  }

  static MICONV_INLINE Floats log1p(Floats x) {
    // 1 + x = 2^n m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
    const Floats u = x + 1.f;
    const Integers n = Integers(Words(u) - bit_cast<uint32_t>(0.70710678f)) >> 23;
    const Floats m = Floats(Words(u) - (Words(n) << 23)), s = (m - 1.f) / (m + 1.f);
    const Floats rounding = (x - (u - 1.f)) / u;  // what forming u lost
    const Floats log = multiply_add(s, polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9), rounding) +
                       __builtin_convertvector(n, Floats) * 0.69314718f;
    return u > 0.f ? (u < INFINITY ? log : u) : u == 0.f ? broadcast(-INFINITY) : broadcast(NAN);
  }

  static MICONV_INLINE Floats tanh(Floats x) {
    const Floats e = expm1(x > 10.f ? broadcast(20.f) : x + x);
    return e / (e + 2.f);
  }

  static MICONV_INLINE Floats erf(Floats x) {
    // The Taylor series near zero; beyond it, formula 7.1.26 of Abramowitz and Stegun.
    const Floats size = x < 0.f ? -x : x, square = x * x, t = 1.f / (1.f + 0.3275911f * size);
    const Floats series = polynomial(square, 1.f, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216, -1.f / 1320);
    const Floats tail = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
    const Floats far = 1.f - t * tail * exp(-square);
    return size < 0.5f ? 1.12837917f * x * series : x < 0.f ? -far : far;
  }

 private:
  // The coefficients start with the constant one.
  template <class... Rest>
  static MICONV_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return broadcast(first);
    } else {
      return multiply_add(polynomial(x, rest...), x, broadcast(first));
    }
  }

  static MICONV_INLINE Floats power_of_two(Integers n) { return Floats((Words(n) + 127) << 23); }

  // Splits x, raised to `lowest`, as n ln 2 + r with |r| <= ln 2 / 2, and returns e^r - 1.
  static MICONV_INLINE Floats reduced_expm1(Floats x, float lowest, Integers& n) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    constexpr float kLn2High = 0x1.63p-1f, kLn2Low = float(0.6931471805599453 - kLn2High);
    x = x < lowest ? broadcast(lowest) : x;
    x = x > 88.8f ? broadcast(88.8f) : x;
    const Floats shifted = multiply_add(x, broadcast(1.44269504f), broadcast(kRounder));
    const Floats whole = shifted - kRounder, r = x - whole * kLn2High - whole * kLn2Low;
    n = Integers(Words(shifted) - bit_cast<uint32_t>(kRounder));
    return multiply_add(r * r, polynomial(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040),
                        r);
  }
};

}  // namespace miconv
