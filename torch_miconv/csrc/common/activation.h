// Each activation and its derivatives, written once for scalars and SIMD vectors, CPU and GPU.
// Every comparison is arranged so that a NaN takes the branch that returns it.
#pragma once

#include <cmath>

#include "common/element.h"

namespace miconv {

// In the order of ACTIVATIONS in problem/epilogue.py.
// clang-format off
#define MICONV_ACTIVATIONS(X)                                                                          \
  X(identity) X(logistic) X(tanh) X(relu) X(softrelu) X(abs) X(power) X(clipped_relu) X(leaky_relu)    \
  X(elu) X(clamp) X(silu) X(gelu) X(gelu_tanh) X(hardswish) X(hardsigmoid) X(mish) X(snake)
// clang-format on

#define MICONV_ENUMERATOR(name) name,
enum class Activation : int { MICONV_ACTIVATIONS(MICONV_ENUMERATOR) };
#undef MICONV_ENUMERATOR

// The elementary functions of V. A vector type specialises this.
template <class V>
struct Math {
  static MICONV_INLINE V multiply_add(V a, V b, V c) { return a * b + c; }
  static MICONV_INLINE V exp(V x) { return std::exp(x); }
  static MICONV_INLINE V expm1(V x) { return std::expm1(x); }
  static MICONV_INLINE V log1p(V x) { return std::log1p(x); }
  static MICONV_INLINE V tanh(V x) { return std::tanh(x); }
  static MICONV_INLINE V logistic(V x) { return 1 / (1 + std::exp(-x)); }
  static MICONV_INLINE V normal_cdf(V x) { return V(0.5) + V(0.5) * std::erf(x * V(0.7071067811865476)); }
  static MICONV_INLINE V pow(V x, V exponent) { return std::pow(x, exponent); }
};

// For results of 16 bits, the tanh and the sine that an NVIDIA GPU has as single instructions are exact
// enough.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750 && defined(MICONV_ELEMENT)
#define MICONV_ROUGH_MATH 1
constexpr bool kRoughMath = sizeof(MICONV_ELEMENT) == 2;
#else
constexpr bool kRoughMath = false;
#endif

// Those that may differ from channel to channel.
template <class P>
struct alignas(2 * sizeof(P)) ActivationParameters {
  P alpha, beta;
};

// S is float or double. V is S, or a GCC vector of S. P is S or V.
template <Activation mode, class S, class P = S>
struct Activate {
  using A = Activation;
  static constexpr A kMode = mode;
  static constexpr bool kHasParameters = mode == A::tanh || mode == A::power || mode == A::clipped_relu ||
                                         mode == A::leaky_relu || mode == A::elu || mode == A::clamp ||
                                         mode == A::snake;
  static constexpr S kInverseSqrtTwoPi = 0.3989422804014327;
  static constexpr S kGeluSlope = 1.5957691216057308, kGeluCubic = 0.044715;  // 2 sqrt(2 / pi)
  static constexpr S kPowerFloor = 1e-6;
  P alpha, beta;
  S gamma;

  // The same activation, with a channel's parameters if there are any.
  MICONV_INLINE Activate given() const { return *this; }
  template <class Q>
  MICONV_INLINE Activate<mode, S, Q> given(Q own_alpha, Q own_beta) const {
    return {own_alpha, own_beta, gamma};
  }

  template <class V>
  MICONV_INLINE V operator()(V x) const {
    using M = Math<V>;
    const V zero{};
    if constexpr (mode == A::logistic) {
      return sigmoid(x);
    } else if constexpr (mode == A::tanh) {
      return beta * M::tanh(alpha * x);
    } else if constexpr (mode == A::relu) {
      return at_least(x, S(0));
    } else if constexpr (mode == A::softrelu) {
      return (x < zero ? zero : x) + M::log1p(M::exp(x < zero ? x : -x));
    } else if constexpr (mode == A::abs) {
      return x < zero ? -x : x;
    } else if constexpr (mode == A::power) {
      const V base = alpha + beta * x;
      return base <= zero + kPowerFloor ? zero : M::pow(base, zero + gamma);
    } else if constexpr (mode == A::clipped_relu) {
      return clamp(x, S(0), alpha);
    } else if constexpr (mode == A::leaky_relu) {
      return x > zero ? x : alpha * x;
    } else if constexpr (mode == A::elu) {
      return x > zero ? x : alpha * M::expm1(x);
    } else if constexpr (mode == A::clamp) {
      return clamp(x, alpha, beta);
    } else if constexpr (mode == A::hardsigmoid) {
      return clamp(x * S(1. / 6) + S(0.5), S(0), S(1));
    } else if constexpr (mode == A::snake) {
      return x + beta * squared_sine(alpha * x);
    } else if constexpr (mode == A::identity) {
      return x;
    } else {
      return x * gate(x);
    }
  }

  // The derivative at input x. At a kink it has PyTorch's value.
  template <class V>
  MICONV_INLINE V derivative(V x) const {
    using M = Math<V>;
    const V zero{}, one = zero + S(1);
    if constexpr (mode == A::identity) {
      return one;
    } else if constexpr (mode == A::logistic) {
      return sigmoid(x) * sigmoid(-x);
    } else if constexpr (mode == A::tanh) {
      const V t = M::tanh(alpha * x);
      return alpha * beta * (one - t * t);
    } else if constexpr (mode == A::relu) {
      return x <= zero ? zero : one;
    } else if constexpr (mode == A::softrelu) {
      return sigmoid(x);
    } else if constexpr (mode == A::abs) {
      return x > zero ? one : x < zero ? -one : zero;
    } else if constexpr (mode == A::power) {
      const V base = alpha + beta * x;
      return base <= zero + kPowerFloor ? zero : beta * gamma * M::pow(base, zero + (gamma - 1));
    } else if constexpr (mode == A::clipped_relu) {
      return x <= zero ? zero : x >= zero + alpha ? zero : one;
    } else if constexpr (mode == A::leaky_relu) {
      return x > zero ? one : zero + alpha;
    } else if constexpr (mode == A::elu) {
      return x > zero ? one : alpha * M::exp(x);
    } else if constexpr (mode == A::clamp) {
      return x < zero + alpha ? zero : x > zero + beta ? zero : one;
    } else if constexpr (mode == A::hardsigmoid) {
      return x <= zero - S(3) ? zero : x >= zero + S(3) ? zero : zero + S(1. / 6);
    } else if constexpr (mode == A::hardswish) {
      return x <= zero - S(3) ? zero : x >= zero + S(3) ? one : x * S(1. / 3) + S(0.5);
    } else if constexpr (mode == A::snake) {
      return one + alpha * beta * sine_of_twice(alpha * x);
    } else {
      const V g = gate(x);
      if constexpr (mode == A::silu) {
        return g + x * g * (one - g);
      } else if constexpr (mode == A::gelu) {
        return g + x * kInverseSqrtTwoPi * M::exp(S(-0.5) * x * x);
      } else if constexpr (mode == A::gelu_tanh) {
        const V bell = x * g * (one - g) * kGeluSlope;
        return g + bell + bell * x * x * (3 * kGeluCubic);
      } else {
        return g + x * (one - g * g) * sigmoid(x);
      }
    }
  }

  // What input x and the gradient dy of its output add to the gradient of alpha.
  template <class V>
  MICONV_INLINE V alpha_gradient(V x, V dy) const {
    using M = Math<V>;
    const V zero{};
    if constexpr (mode == A::leaky_relu) {
      return x > zero ? zero : x * dy;
    } else if constexpr (mode == A::elu) {
      return x > zero ? zero : M::expm1(x) * dy;
    } else if constexpr (mode == A::tanh) {
      const V t = M::tanh(alpha * x);
      return beta * x * (S(1) - t * t) * dy;
    } else if constexpr (mode == A::power) {
      const V base = alpha + beta * x;
      return base <= zero + kPowerFloor ? zero : gamma * M::pow(base, zero + (gamma - 1)) * dy;
    } else if constexpr (mode == A::clipped_relu) {
      return at_least(x, S(0)) >= zero + alpha ? dy : zero;
    } else if constexpr (mode == A::clamp) {
      return zero + alpha > zero + beta ? zero : x < zero + alpha ? dy : zero;
    } else if constexpr (mode == A::snake) {
      return beta * x * sine_of_twice(alpha * x) * dy;
    } else {
      return zero;
    }
  }

  // Likewise for beta, which only Snake learns.
  template <class V>
  MICONV_INLINE V beta_gradient(V x, V dy) const {
    if constexpr (mode == A::snake) {
      return squared_sine(alpha * x) * dy;
    } else {
      return V{};
    }
  }

 private:
  static constexpr S kHalfPi = 1.5707963267948966;

  // u less the nearest multiple of pi, as accurate as u itself. The second round serves arguments so large
  // that the first cannot round them, and the clamp those whose last place is wider than a period.
  template <class V>
  static MICONV_INLINE V within_period(V u) {
    constexpr S kRounder = sizeof(S) == 4 ? 0x1.8p23 : 0x1.8p52;
    for (int round = 0; round < 2; ++round) {
      const V whole = (u * S(0.3183098861837907) + kRounder) - kRounder;
      u = (u - whole * S(3.140625)) - whole * S(9.67653589793238462643e-4);
    }
    return clamp(u, S(-1.6), S(1.6));
  }

  // Taylor's series, for |r| up to a quarter turn.
  template <class V>
  static MICONV_INLINE V sine(V r) {
    return r * series<1>(r * r);
  }

  template <int power, class V>
  static MICONV_INLINE V series(V square) {
    constexpr S kTerm = [] {
      double term = 1;
      for (int i = 3; i <= power; i += 2) term /= -i * (i - 1);
      return S(term);
    }();
    if constexpr (power == (sizeof(S) == 4 ? 11 : 21)) {
      return V{} + kTerm;
    } else {
      return Math<V>::multiply_add(series<power + 2>(square), square, V{} + kTerm);
    }
  }

  template <class V>
  static MICONV_INLINE V squared_sine(V u) {
#if defined(MICONV_ROUGH_MATH)
    if constexpr (kRoughMath) {
      const float whole = __fadd_rn(fmaf(u, 0.318309886f, 0x1.8p23f), -0x1.8p23f);
      const float s = __sinf(fmaf(whole, -3.14159265f, u));
      return s * s;
    }
#endif
    const V s = sine(within_period(u));
    return s * s;
  }

  template <class V>
  static MICONV_INLINE V sine_of_twice(V u) {
    const V r = within_period(u);
    return S(2) * sine(r) * sine(kHalfPi - (r < V{} ? -r : r));
  }

  template <class V>
  static MICONV_INLINE V sigmoid(V x) {
#if defined(__CUDA_ARCH__)
    // Within 1e-6 of the exact value, and cheap enough to leave a pass bound by memory.
    if constexpr (std::is_same_v<V, float>) return __fdividef(1, 1 + __expf(-x));
#endif
    return Math<V>::logistic(x);
  }

  template <class V, class Low>
  static MICONV_INLINE V at_least(V x, Low low) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<V, float>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
      return x;
    }
#endif
    return x < V{} + low ? V{} + low : x;
  }

  template <class V, class Low, class High>
  static MICONV_INLINE V clamp(V x, Low low, High high) {
    x = at_least(x, low);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<V, float>) {
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
      return x;
    }
#endif
    return x > V{} + high ? V{} + high : x;
  }

  // silu, both gelus, hardswish and mish are x times a gate that rises from 0 to 1.
  template <class V>
  static MICONV_INLINE V gate(V x) {
#if defined(MICONV_ROUGH_MATH)
    if constexpr (kRoughMath && (mode == A::silu || mode == A::gelu || mode == A::gelu_tanh)) {
      float slope = 0.5f, t;
      if (mode == A::gelu_tanh) slope = fmaf(x * x, kGeluSlope * kGeluCubic / 2, kGeluSlope / 2);
      if (mode == A::gelu) {  // fitted, to within 3e-5 of the activation
        const float square = fminf(x * x, 50);
        slope = fmaf(fmaf(square, -3.51516789e-4f, 0.0370056460f), square, 0.797507884f);
      }
      asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(x * slope));
      return fmaf(t, 0.5f, 0.5f);
    }
#endif
    if constexpr (mode == A::silu) {
      return sigmoid(x);
    } else if constexpr (mode == A::gelu) {
      return Math<V>::normal_cdf(x);
    } else if constexpr (mode == A::gelu_tanh) {
      return sigmoid(kGeluSlope * x * (S(1) + kGeluCubic * x * x));  // (1 + tanh(u)) / 2 = sigmoid(2u)
    } else if constexpr (mode == A::hardswish) {
      return Activate<A::hardsigmoid, S>{}(x);
    } else {
      // tanh(log(1 + e)) = n / (n + 2) with n = e (e + 2). Past x = 20 it is 1 in either precision.
      const V e = Math<V>::exp(x > V{} + S(20) ? V{} + S(20) : x), n = e * (e + S(2));
      return n / (n + S(2));
    }
  }
};

template <class S>
struct ActivationFunction {
  Activation mode;
  S alpha, beta, gamma;

  // Calls visit(Activate<mode, S>), so that the switch stands outside the caller's loop.
  template <class Visit>
  MICONV_INLINE void with(Visit visit) const {
    switch (mode) {
#define MICONV_CASE(name) \
  case Activation::name:  \
    return visit(Activate<Activation::name, S>{alpha, beta, gamma});
      MICONV_ACTIVATIONS(MICONV_CASE)
#undef MICONV_CASE
    }
  }

  MICONV_INLINE S operator()(S x) const {
    with([&](auto activate) { x = activate(x); });
    return x;
  }

  MICONV_INLINE ActivationFunction given(ActivationParameters<S> own) const {
    return {mode, own.alpha, own.beta, gamma};
  }
};

}  // namespace miconv
