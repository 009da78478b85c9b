// The passes that apply a norm, a residual and an activation, and those that take their gradients.
// t is the gradient at the activation's input.
#pragma once

#include "common/channel_pass.h"

namespace miconv {

// The derivative of an activation, given its output. chain/ops/activation.py lists the modes that have one.
template <Activation mode, class S, class P, class V>
MICONV_INLINE V derivative_from_output(const Activate<mode, S, P>& f, V y) {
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

// What Access::map applies to each lane. All take the same arguments, so that one map serves them.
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

struct AlphaGradient {
  template <class F, class V>
  MICONV_INLINE V operator()(const F& f, V at, V dy) const {
    return f.alpha_gradient(at, dy);
  }
};

struct BetaGradient {
  template <class F, class V>
  MICONV_INLINE V operator()(const F& f, V at, V dy) const {
    return f.beta_gradient(at, dy);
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
  static constexpr int kConstants = kNormConstants, kStreams = 2 + kRich;
  struct Loaded {
    typename Access::Raw x, residual;
  };

  Norm<S> norm;
  Gapped<const T> x, residual;
  Gapped<T> y;
  uint8_t* mask;

  MICONV_INLINE auto constants(int64_t channel, int64_t sample) const {
    return norm.constants(channel, sample);
  }

  MICONV_INLINE Loaded load(Spot spot) const {
    return {Access::fetch(x, spot), Access::fetch_any(residual, spot)};
  }

  MICONV_INLINE void visit(Spot spot, const Loaded& in, const Constants<Vector, kConstants>& constants,
                           Tally&) const {
    const Recipe<Vector> recipe{kActivation, true, norm.residual != nullptr, norm.add_after,
                                Access::splat(norm.residual_scale)};
    apply_epilogue(
        recipe, Access::widen(in.x), affine_of<Access>(norm, constants),
        [&](bool) MICONV_LAMBDA { return Access::widen(in.residual); },
        [&](Vector v, bool) MICONV_LAMBDA {
          if constexpr (Access::kMasks) {
            if (mask) mask[spot] = Access::open_lanes(v);
          }
          return map_activation<Access>(norm.activation, Value{}, v, v, constants);
        },
        [&](int, Vector v) MICONV_LAMBDA { Access::put(y, spot, v); });
  }

  static auto prepare(const Arguments& arguments) {
    return [norm = NormArguments(arguments), x = arguments.view("x"), residual = arguments.view("residual"),
            y = arguments.view("result"), mask = arguments.view("mask")](const Call& call) {
      return NormalizePass{norm.bind<S>(call), Gapped<const T>::of(x, call),
                           Gapped<const T>::of(residual, call), Gapped<T>::of(y, call),
                           mask.data<uint8_t>(call)};
    };
  }
};

// Takes dy back through the activation, by way of its mask, its output, its input, or x and the residual.
// It sums t, t times the centered x and, in a rich unit, the gradients of alpha and beta. It may store t, and
// the gradient of x that follows where the statistics are constants.
template <class Access>
struct ActivationGradientPass {
  using T = typename Access::Element;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Spot = typename Access::Spot;
  using Tally = SumTally<Access, 2 + 2 * kRich>;
  static constexpr int kConstants = kNormConstants, kStreams = 3 + 2 * kRich;
  struct Loaded {
    typename Access::Raw dy, x, side;
    uint32_t mask;
  };

  Norm<S> norm;
  Gapped<const T> dy, x, side;
  const uint8_t* mask;
  T *t, *dx;
  enum class Side { residual, input, output } side_is;

  MICONV_INLINE auto constants(int64_t channel, int64_t sample) const {
    return norm.constants(channel, sample);
  }

  MICONV_INLINE Loaded load(Spot spot) const {
    Loaded in{Access::fetch(dy, spot), Access::fetch_any(x, spot), Access::fetch_any(side, spot), 0};
    if constexpr (Access::kMasks) {
      if (mask) in.mask = mask[spot];
    }
    return in;
  }

  MICONV_INLINE void visit(Spot spot, const Loaded& in, const Constants<Vector, kConstants>& constants,
                           Tally& tally) const {
    const CenteredAffine<Vector> affine = affine_of<Access>(norm, constants);
    const Vector centered = affine.centered(Access::widen(in.x));
    Vector v = Access::widen(in.dy);
    if (mask) {
      if constexpr (Access::kMasks) v = Access::keep_lanes(in.mask, v);
    } else if (side_is == Side::output) {
      v = map_activation<Access>(norm.activation, Gradient<true>{}, Access::widen(in.side), v, constants);
    } else {
      Vector at = affine(Access::widen(in.x));
      if (side) {
        const Vector given = Access::widen(in.side);
        at = side_is == Side::input ? given : plus_residual(at, Access::splat(norm.residual_scale), given);
      }
      if constexpr (kRich) {
        const Vector share = map_activation<Access>(norm.activation, AlphaGradient{}, at, v, constants);
        tally.values[2] = tally.values[2] + Access::within(spot, share);
        if (norm.activation.mode == Activation::snake) {
          const Vector other = map_activation<Access>(norm.activation, BetaGradient{}, at, v, constants);
          tally.values[3] = tally.values[3] + Access::within(spot, other);
        }
      }
      v = map_activation<Access>(norm.activation, Gradient<false>{}, at, v, constants);
    }
    v = Access::within(spot, v);
    tally.values[0] = tally.values[0] + v;
    tally.values[1] = tally.values[1] + v * centered;
    if (t) Access::put(t, spot, v);
    if (dx) Access::put(dx, spot, v * affine.gain * affine.conv_scale);
  }

  static auto prepare(const Arguments& arguments) {
    const Side side_is = arguments.has("y")       ? Side::output
                         : arguments.has("input") ? Side::input
                                                  : Side::residual;
    const char* side = side_is == Side::output ? "y" : side_is == Side::input ? "input" : "residual";
    return [norm = NormArguments(arguments), dy = arguments.view("dy"), x = arguments.view("x"),
            side = arguments.view(side), mask = arguments.view("mask"), t = arguments.view("t"),
            dx = arguments.view("dx"), side_is](const Call& call) {
      const auto read = [&](const View& view) { return Gapped<const T>::of(view, call); };
      return ActivationGradientPass{norm.bind<S>(call),       read(dy),        read(x),          read(side),
                                    mask.data<uint8_t>(call), t.data<T>(call), dx.data<T>(call), side_is};
    };
  }
};

// The gradient of x through a norm by its own statistics. Where t was stored, it comes as dy with no
// activation. With kJoins it adds the gradient that x has from its other readers.
template <class Access, bool kJoins>
struct InputGradient {
  using T = typename Access::Element;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Spot = typename Access::Spot;
  using Tally = NoTally;
  static constexpr int kConstants = kNormConstants + 2, kStreams = 2 + 2 * kRich + kJoins;
  struct Loaded {
    typename Access::Raw dy, x, joining;
  };

  Norm<S> norm;
  const S* corrections;  // [samples, 2, channels], from a finisher
  int64_t channels;
  Gapped<const T> dy, x, joining;
  T* dx;

  MICONV_INLINE auto constants(int64_t channel, int64_t sample) const {
    const S* own = corrections + 2 * sample * channels + channel;
    const S level = own[0], slope = own[channels];
    auto found = norm.template constants<kConstants>(channel, sample);
    found.values[kConstants - 2] = level, found.values[kConstants - 1] = slope;
    return found;
  }

  MICONV_INLINE Loaded load(Spot spot) const {
    return {Access::fetch(dy, spot), Access::fetch(x, spot),
            kJoins ? Access::fetch(joining, spot) : typename Access::Raw{}};
  }

  MICONV_INLINE void visit(Spot spot, const Loaded& in, const Constants<Vector, kConstants>& constants,
                           Tally&) const {
    const CenteredAffine<Vector> affine = affine_of<Access>(norm, constants);
    const Vector &level = constants.values[kConstants - 2], &slope = constants.values[kConstants - 1];
    const Vector given = Access::widen(in.x);
    const Vector t = map_activation<Access>(norm.activation, Gradient<false>{}, affine(given),
                                            Access::widen(in.dy), constants);
    const Vector own = (t * affine.gain - level - slope * affine.centered(given)) * affine.conv_scale;
    Access::put(dx, spot, kJoins ? own + Access::widen(in.joining) : own);
  }

  static auto prepare(const Arguments& arguments) {
    return [norm = NormArguments(arguments), corrections = arguments.view("corrections"),
            dy = arguments.view("dy"), x = arguments.view("x"), joining = arguments.view("joining"),
            dx = arguments.view("dx")](const Call& call) {
      const auto read = [&](const View& view) { return Gapped<const T>::of(view, call); };
      return InputGradient{
          norm.bind<S>(call), corrections.data<S>(call), corrections.size[4], read(dy), read(x),
          read(joining),      dx.data<T>(call)};
    };
  }
};

template <class Access>
using InputGradientPass = InputGradient<Access, false>;
template <class Access>
using JoinedInputGradientPass = InputGradient<Access, true>;

template <class Walk, class T>
void add_norm_kernels(Kernels& kernels) {
  kernels["normalize"] = Walk::template pass<NormalizePass, T>;
  kernels["activation_gradient"] = Walk::template pass<ActivationGradientPass, T>;
  kernels["input_gradient"] = Walk::template pass<InputGradientPass, T>;
  if constexpr (!kRich) kernels["joined_input_gradient"] = Walk::template pass<JoinedInputGradientPass, T>;
}

}  // namespace miconv
