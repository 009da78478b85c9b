// The elementary functions on vectors, which let common/activation.h take a Vector<float> or Vector<double>.
#pragma once

#include "common/activation.h"
#include "cpu/simd.h"

namespace miconv {

// Keeps a NaN. The x86 instructions do so for their second operand, and the compiler does not find them
// itself.
MICONV_INLINE Floats clamp_lanes(Floats v, float low, float high) {
#if defined(__AVX512F__)
  return _mm512_min_ps(broadcast(high), _mm512_max_ps(broadcast(low), v));
#elif defined(__AVX2__)
  return _mm256_min_ps(broadcast(high), _mm256_max_ps(broadcast(low), v));
#else
  return Activate<Activation::clamp, float>{low, high, 0}(v);
#endif
}

// Vectors that take each step of a long formula in turn. The core then finds enough to do while one waits.
template <int n>
struct Several {
  Floats values[n];

  MICONV_INLINE Floats operator[](int i) const { return values[i]; }

  template <class Value>
  static MICONV_INLINE Several of(Value value) {
    return of(value, std::make_integer_sequence<int, n>{});
  }

 private:
  template <class Value, int... i>
  static MICONV_INLINE Several of(Value value, std::integer_sequence<int, i...>) {
    return {{now(value(i))...}};
  }

  static MICONV_INLINE Floats now(Floats v) {
    if constexpr (n > 1) in_register(v);
    return v;
  }
};

// The C library's functions, one lane at a time.
template <class V>
struct LaneMath {
  using S = std::decay_t<decltype(V{}[0])>;

  static MICONV_INLINE V multiply_add(V a, V b, V c) { return a * b + c; }
  static V exp(V x) { return each(x, std::exp); }
  static V expm1(V x) { return each(x, std::expm1); }
  static V log1p(V x) { return each(x, std::log1p); }
  static V tanh(V x) { return each(x, std::tanh); }
  static V logistic(V x) { return each(x, Math<S>::logistic); }
  static V normal_cdf(V x) { return each(x, Math<S>::normal_cdf); }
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

  static MICONV_INLINE Floats logistic(Floats x) { return logistic(Several<1>{x})[0]; }
  static MICONV_INLINE Floats normal_cdf(Floats x) { return normal_cdf(Several<1>{x})[0]; }

  // Within 2e-7 of its value, plus 1.4e-8 |x| for the rounding of log2(e). It is 0 below -88.
  template <int n>
  static MICONV_INLINE Several<n> logistic(const Several<n>& given) {
    using Each = Several<n>;
    const Floats slope = broadcast(-kLog2E);
    const Each x = Each::of([&](int i) MICONV_LAMBDA { return clamp_lanes(given[i], -88.8f, 80.f); });
    const Each shifted =
        Each::of([&](int i) MICONV_LAMBDA { return multiply_add(x[i], slope, broadcast(kBiasedRounder)); });
    const Each power = exp2_of_rest(Each::of(
        [&](int i) MICONV_LAMBDA { return multiply_add(x[i], slope, kBiasedRounder - shifted[i]); }));
    return Each::of([&](int i) MICONV_LAMBDA {
      return 1.f / multiply_add(power[i], Floats(Words(shifted[i]) << 23), broadcast(1.f));
    });
  }

  // Within 1.5e-7. The polynomial is a minimax fit to the tail's logarithm, and falls without end.
  template <int n>
  static MICONV_INLINE Several<n> normal_cdf(const Several<n>& x) {
    using Each = Several<n>;
    const Each fit =
        polynomial(Each::of([&](int i) MICONV_LAMBDA { return Floats(Words(x[i]) & 0x7fffffff); }), -1.f,
                   -1.15110779f, -0.459177941f, -0.0526075698f, 0.00724836253f, -0.000294057711f,
                   -0.000115638009f, 2.35330062e-05f, -1.43933278e-06f);
    const Each log = Each::of([&](int i) MICONV_LAMBDA { return clamp_lanes(fit[i], -127.f, 0.f); });
    const Each shifted = Each::of([&](int i) MICONV_LAMBDA { return log[i] + kBiasedRounder; });
    const Each power =
        exp2_of_rest(Each::of([&](int i) MICONV_LAMBDA { return log[i] + (kBiasedRounder - shifted[i]); }));
    return Each::of([&](int i) MICONV_LAMBDA {
      const Floats tail = power[i] * Floats(Words(shifted[i]) << 23);
      return x[i] < 0.f ? tail : 1.f - tail;
    });
  }

 private:
  static constexpr float kLog2E = 1.44269504f;
  // Adding it leaves the exponent field of the nearest power of two in the low bits.
  static constexpr float kBiasedRounder = 0x1.8p23f + 127;

  // A minimax fit to 2^r for |r| <= 1/2.
  template <int n>
  static MICONV_INLINE Several<n> exp2_of_rest(const Several<n>& r) {
    return polynomial(r, 1.f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151672f, 0.00132647390f);
  }

  // The coefficients start with the constant one.
  template <int n, class... Rest>
  static MICONV_INLINE Several<n> polynomial(const Several<n>& x, float first, float second, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return Several<n>::of(
          [&](int i) MICONV_LAMBDA { return multiply_add(broadcast(second), x[i], broadcast(first)); });
    } else {
      const Several<n> inner = polynomial(x, second, rest...);
      return Several<n>::of([&](int i)
                                MICONV_LAMBDA { return multiply_add(inner[i], x[i], broadcast(first)); });
    }
  }

  template <class... Coefficients>
  static MICONV_INLINE Floats polynomial(Floats x, Coefficients... coefficients) {
    return polynomial(Several<1>{x}, coefficients...)[0];
  }

  static MICONV_INLINE Floats power_of_two(Integers n) { return Floats((Words(n) + 127) << 23); }

  // Splits x, raised to `lowest`, as n ln 2 + r with |r| <= ln 2 / 2, and returns e^r - 1.
  static MICONV_INLINE Floats reduced_expm1(Floats x, float lowest, Integers& n) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    constexpr float kLn2High = 0x1.63p-1f, kLn2Low = float(0.6931471805599453 - kLn2High);
    x = x < lowest ? broadcast(lowest) : x;
    x = x > 88.8f ? broadcast(88.8f) : x;
    const Floats shifted = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
    const Floats whole = shifted - kRounder, r = x - whole * kLn2High - whole * kLn2Low;
    n = Integers(Words(shifted) - bit_cast<uint32_t>(kRounder));
    return multiply_add(r * r, polynomial(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040),
                        r);
  }
};

// The activations that are worth taking several vectors at a time.
constexpr bool has_long_gate(Activation mode) { return mode == Activation::silu || mode == Activation::gelu; }

template <Activation mode, int n>
MICONV_INLINE Several<n> times_gate(const Several<n>& x) {
  static_assert(has_long_gate(mode));
  const Several<n> gate = mode == Activation::silu ? Math<Floats>::logistic(x) : Math<Floats>::normal_cdf(x);
  return Several<n>::of([&](int i) MICONV_LAMBDA { return x[i] * gate[i]; });
}

}  // namespace miconv
