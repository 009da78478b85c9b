// The passes that apply a norm, a residual and an activation, and those that take their gradients.
// t is the gradient at the activation's input.
#pragma once

#include "common/channel_pass.h"

namespace miconv {

// The derivative of an activation, given its output. fused/stages.py lists the modes that have one.
template <Activation mode, class S, class V>
MICONV_INLINE V derivative_from_output(const Activate<mode, S>& f, V y) {
  using A = Activation;
  const V zero{}, one = zero + S(1);
  if constexpr (mode == A::logistic) {
    return y * (one - y);
  } else if constexpr (mode == A::tanh) {
    return f.alpha * (f.beta - y * y / f.beta);
  } else if constexpr (mode == A::softrelu) {
    return -Math<V>::expm1(-y);
  } else if constexpr (mode == A::elu) {
    return y > zero ? one : y + f.alpha;
  } else if constexpr (mode == A::clamp) {
    return y <= zero + f.alpha ? zero : y >= zero + f.beta ? zero : one;
  } else if constexpr (mode == A::hardsigmoid) {
    return y <= zero ? zero : y >= one ? zero : zero + S(1. / 6);
  } else if constexpr (mode == A::clipped_relu || mode == A::leaky_relu) {
    return f.derivative(y);
  } else {
    return one;
  }
}

// What Access::map applies to each lane. Both take the same arguments, so that one map serves them.
struct Value {
  template <class F, class V>
  MICONV_INLINE V operator()(const F& f, V x, V) const {
    return f(x);
  }
};

template <bool from_output>
struct Gradient {
  template <class F, class V>
  MICONV_INLINE V operator()(const F& f, V at, V dy) const {
    // As in PyTorch, a flat stretch stops even an infinite gradient.
    if constexpr (F::kMode == Activation::relu) {
      return at <= V{} ? V{} : dy;
    } else {
      const V slope = from_output ? derivative_from_output(f, at) : f.derivative(at);
      return slope == V{} ? V{} : slope * dy;
    }
  }
};

// y from x and the residual, and perhaps a bit for each value that a ReLU lets through.
template <class Access>
struct NormalizePass {
  using T = typename Access::Element;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Spot = typename Access::Spot;
  using Tally = NoTally;
  static constexpr int kConstants = 3, kStreams = 2;
  struct Loaded {
    typename Access::Raw x, residual;
  };

  Norm<S> norm;
  const T* x;
  T* y;
  uint8_t* mask;

  MICONV_INLINE Constants<S, 3> constants(int64_t channel) const { return norm.line(channel); }

  MICONV_INLINE Loaded load(Spot spot) const {
    return {Access::fetch(x, spot), Access::fetch_any(static_cast<const T*>(norm.residual), spot)};
  }

  MICONV_INLINE void visit(Spot spot, const Loaded& in, const Constants<Vector, 3>& line, Tally&) const {
    const auto& [offset, gain, shift] = line.values;
    const Vector residual_scale = Access::splat(norm.residual_scale);
    Vector v = (Access::widen(in.x) * Access::splat(norm.conv_scale) + offset) * gain + shift;
    if (norm.residual && !norm.add_after) v = v + residual_scale * Access::widen(in.residual);
    if constexpr (Access::kMasks) {
      if (mask) mask[spot] = Access::open_lanes(v);
    }
    v = Access::map(norm.activation, Value{}, v, v);
    if (norm.add_after) v = v + residual_scale * Access::widen(in.residual);
    Access::put(y, spot, v);
  }

  static auto prepare(const Arguments& arguments) {
    return [norm = NormArguments(arguments), x = arguments.view("x"), y = arguments.view("y"),
            mask = arguments.view("mask")](const Call& call) {
      return NormalizePass{norm.bind<S>(call), x.data<T>(call), y.data<T>(call), mask.data<uint8_t>(call)};
    };
  }
};

// Takes dy back through the activation, by way of its mask, its output, its input, or x and the residual.
// It sums t and t times the centered x. It may store t, and the gradient of x that
// follows where the statistics are constants.
template <class Access>
struct ActivationGradientPass {
  using T = typename Access::Element;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Spot = typename Access::Spot;
  using Tally = SumTally<Access, 2>;
  static constexpr int kConstants = 3, kStreams = 3;
  struct Loaded {
    typename Access::Raw dy, x, side;
    uint32_t mask;
  };

  Norm<S> norm;
  const T *dy, *x, *side;
  const uint8_t* mask;
  T *t, *dx;
  enum class Side { residual, input, output } side_is;

  MICONV_INLINE Constants<S, 3> constants(int64_t channel) const { return norm.line(channel); }

  MICONV_INLINE Loaded load(Spot spot) const {
    Loaded in{Access::fetch(dy, spot), Access::fetch_any(x, spot), Access::fetch_any(side, spot), 0};
    if constexpr (Access::kMasks) {
      if (mask) in.mask = mask[spot];
    }
    return in;
  }

  MICONV_INLINE void visit(Spot spot, const Loaded& in, const Constants<Vector, 3>& line,
                           Tally& tally) const {
    const auto& [offset, gain, shift] = line.values;
    const Vector conv_scale = Access::splat(norm.conv_scale),
                 centered = Access::widen(in.x) * conv_scale + offset;
    Vector v = Access::widen(in.dy);
    if (mask) {
      if constexpr (Access::kMasks) v = Access::keep_lanes(in.mask, v);
    } else if (side_is == Side::output) {
      v = Access::map(norm.activation, Gradient<true>{}, Access::widen(in.side), v);
    } else {
      Vector at = centered * gain + shift;
      if (side) {
        const Vector given = Access::widen(in.side);
        at = side_is == Side::input ? given : at + Access::splat(norm.residual_scale) * given;
      }
      v = Access::map(norm.activation, Gradient<false>{}, at, v);
    }
    v = Access::within(spot, v);
    tally.values[0] = tally.values[0] + v;
    tally.values[1] = tally.values[1] + v * centered;
    if (t) Access::put(t, spot, v);
    if (dx) Access::put(dx, spot, v * gain * conv_scale);
  }

  static auto prepare(const Arguments& arguments) {
    const Side side_is = arguments.has("y")       ? Side::output
                         : arguments.has("input") ? Side::input
                                                  : Side::residual;
    const char* side = side_is == Side::output ? "y" : side_is == Side::input ? "input" : "residual";
    return [norm = NormArguments(arguments), dy = arguments.view("dy"), x = arguments.view("x"),
            side = arguments.view(side), mask = arguments.view("mask"), t = arguments.view("t"),
            dx = arguments.view("dx"), side_is](const Call& call) {
      return ActivationGradientPass{
          norm.bind<S>(call),       dy.data<T>(call), x.data<T>(call),  side.data<T>(call),
          mask.data<uint8_t>(call), t.data<T>(call),  dx.data<T>(call), side_is};
    };
  }
};

// The gradient of x through a training norm. Where t was stored, it comes as dy with no activation.
template <class Access>
struct InputGradientPass {
  using T = typename Access::Element;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Spot = typename Access::Spot;
  using Tally = NoTally;
  static constexpr int kConstants = 5, kStreams = 2;
  struct Loaded {
    typename Access::Raw dy, x;
  };

  Norm<S> norm;
  const S* corrections;  // from FinishSums
  int64_t channels;
  const T *dy, *x;
  T* dx;

  MICONV_INLINE Constants<S, 5> constants(int64_t channel) const {
    const S level = corrections[channel], slope = corrections[channels + channel];
    const Constants<S, 3> line = norm.line(channel);
    return {{line.values[0], line.values[1], line.values[2], level, slope}};
  }

  MICONV_INLINE Loaded load(Spot spot) const { return {Access::fetch(dy, spot), Access::fetch(x, spot)}; }

  MICONV_INLINE void visit(Spot spot, const Loaded& in, const Constants<Vector, 5>& constants, Tally&) const {
    const auto& [offset, gain, shift, level, slope] = constants.values;
    const Vector conv_scale = Access::splat(norm.conv_scale),
                 centered = Access::widen(in.x) * conv_scale + offset;
    const Vector t =
        Access::map(norm.activation, Gradient<false>{}, centered * gain + shift, Access::widen(in.dy));
    Access::put(dx, spot, (t - level - slope * centered) * gain * conv_scale);
  }

  static auto prepare(const Arguments& arguments) {
    return [norm = NormArguments(arguments), corrections = arguments.view("corrections"),
            dy = arguments.view("dy"), x = arguments.view("x"), dx = arguments.view("dx")](const Call& call) {
      return InputGradientPass{norm.bind<S>(call), corrections.data<S>(call), corrections.size[1],
                               dy.data<T>(call),   x.data<T>(call),           dx.data<T>(call)};
    };
  }
};

template <class Walk, class T>
void add_norm_kernels(Kernels& kernels) {
  kernels["normalize"] = Walk::template pass<NormalizePass, T>;
  kernels["activation_gradient"] = Walk::template pass<ActivationGradientPass, T>;
  kernels["input_gradient"] = Walk::template pass<InputGradientPass, T>;
}

}  // namespace miconv
