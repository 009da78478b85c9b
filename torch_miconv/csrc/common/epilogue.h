// What a kernel does to its sums before it stores them. problem/epilogue.py gives the formula, and
// apply_epilogue is the only code for it: a kernel supplies its loads and stores.
#pragma once

#include "common/activation.h"
#include "common/kernel.h"

namespace miconv {

// Only a unit that is built with MICONV_RICH pays, in registers and shared memory, for an alpha and a beta
// per channel.
#if defined(MICONV_RICH)
constexpr bool kRich = true;
#else
constexpr bool kRich = false;
#endif

// One value per channel, or per sample and channel, of any element type.
struct ChannelVector {
  const void* data;
  DType dtype;
  int sample_stride;

  // A value that may still be on its way. Converting it would wait for the load.
  struct Pending {
    int64_t index;
    float single;
    uint16_t half;
  };

  MICONV_INLINE Pending request(int64_t channel, int64_t sample) const {
    Pending value{sample * sample_stride + channel, 0, 0};
    if (data && dtype == DType::float32) value.single = static_cast<const float*>(data)[value.index];
    if (data && dtype >= DType::float16) value.half = static_cast<const uint16_t*>(data)[value.index];
    return value;
  }

  template <class S>
  MICONV_INLINE S receive(Pending value, S absent) const {
    if (!data) return absent;
    if (dtype == DType::float64) return S(static_cast<const double*>(data)[value.index]);
    if (dtype == DType::float32) return value.single;
    return dtype == DType::float16 ? widen(Half{value.half}) : widen(BFloat16{value.half});
  }

  template <class S>
  MICONV_INLINE S at(int64_t channel, S absent, int64_t sample = 0) const {
    return receive(request(channel, sample), absent);
  }
};

inline ChannelVector channel_vector(const View& view, const Call& call) {
  return {view.data(call), view.dtype, int(view.stride[0])};
}

// The convolution's scale, the bias and the norm, as one multiply-add.
template <class V>
struct Affine {
  V scale, shift;

  MICONV_INLINE V operator()(V x) const { return Math<V>::multiply_add(x, scale, shift); }
};

// The same map, with the mean taken off before the gain goes on. That keeps the digits of a small deviation
// from a large mean.
template <class V>
struct CenteredAffine {
  V conv_scale, offset, gain, shift;

  MICONV_INLINE V centered(V x) const { return Affine<V>{conv_scale, offset}(x); }
  MICONV_INLINE V operator()(V x) const { return Affine<V>{gain, shift}(centered(x)); }
  MICONV_INLINE Affine<V> folded() const { return {conv_scale * gain, offset * gain + shift}; }
};

template <class V>
MICONV_INLINE V plus_residual(V x, V scale, V residual) {
  return Math<V>::multiply_add(scale, residual, x);
}

// Where the values are on their way: as they came, at the activation, past it, or past the second one.
enum Stage : int { kBareSums, kActivation, kResult, kSecondResult };

// Which parts of the formula apply. What a kernel fills with constants is compiled away.
template <class V>
struct Recipe {
  static constexpr bool kSeconds = false;  // see RichRecipe
  int first_stage;                         // kBareSums if they are kept, kResult if there is nothing to do
  bool has_affine, adds, add_after;
  V residual_scale;
};

// The arithmetic of one stage.
template <class R, class Fragment>
MICONV_INLINE void advance_epilogue(const R& recipe, Fragment& fragment, int stage) {
  if (stage == kActivation && recipe.has_affine)
    fragment.with_affine([](auto& x, const auto& affine) MICONV_LAMBDA { x = affine(x); });
  const auto adding = [](const auto& scale) MICONV_LAMBDA {
    return [scale](auto& x, auto residual) MICONV_LAMBDA { x = plus_residual(x, scale, residual); };
  };
  if (recipe.adds && stage == (recipe.add_after ? kResult : kActivation))
    fragment.with_residual(adding(recipe.residual_scale));
  if constexpr (R::kSeconds) {
    if (recipe.adds_second && stage == (recipe.second_after ? kResult : kActivation))
      fragment.with_residual(adding(recipe.second_scale), /*second=*/true);
  }
  if (stage == kActivation) fragment.activate();
}

// Unrolled over a large fragment, an addition or a store is much code. In a loop, two stages share it.
enum class Sharing { nothing, addition, addition_and_store };

// A fragment is any number of sums, held as scalars or as vectors:
//   with_affine(visit)    calls visit(value, the affine map of its channel) for each value
//   with_residual(visit)  calls visit(value, the residual at its place) for each value
//   activate()            passes each value through the activation
//   store(stage)          stores the values into the tensor of that stage
template <Sharing sharing = Sharing::nothing, class R, class Fragment>
MICONV_INLINE void apply_epilogue(const R& recipe, Fragment&& fragment) {
  if constexpr (sharing == Sharing::addition_and_store) {
    MICONV_ROLLED
    for (int stage = recipe.first_stage; stage <= kResult; ++stage) {
      advance_epilogue(recipe, fragment, stage);
      if (stage != kActivation) fragment.store(stage);
    }
  } else {
    if (recipe.first_stage != kResult) {
      if (recipe.first_stage == kBareSums) fragment.store(kBareSums);
      if constexpr (sharing == Sharing::addition) {
        MICONV_ROLLED
        for (int stage = kActivation; stage <= kActivation + recipe.add_after; ++stage)
          advance_epilogue(recipe, fragment, stage);
      } else {
        advance_epilogue(recipe, fragment, kActivation);
        advance_epilogue(recipe, fragment, kResult);
      }
    }
    fragment.store(kResult);
  }
  if constexpr (R::kSeconds) {
    if (recipe.has_second_result) fragment.activate(/*second=*/true), fragment.store(kSecondResult);
  }
}

template <class V, class Map, class Load, class Activator, class Store>
struct ValueFragment {
  V value;
  const Map& affine;
  Load& load_residual;
  Activator& activator;
  Store& put;

  template <class Visit>
  MICONV_INLINE void with_affine(Visit visit) {
    visit(value, affine);
  }
  template <class Visit>
  MICONV_INLINE void with_residual(Visit visit, bool second = false) {
    visit(value, load_residual(second));
  }
  MICONV_INLINE void activate(bool second = false) { value = activator(value, second); }
  MICONV_INLINE void store(int stage) { put(stage, value); }
};

// For one scalar or one vector, given load_residual(second), activator(value, second) and store(stage,
// value).
template <class R, class V, class Map, class Load, class Activator, class Store>
MICONV_INLINE void apply_epilogue(const R& recipe, V value, const Map& affine, Load load_residual,
                                  Activator activator, Store store) {
  apply_epilogue(
      recipe, ValueFragment<V, Map, Load, Activator, Store>{value, affine, load_residual, activator, store});
}

// The epilogue of one run, computed in S.
template <class S>
struct Epilogue {
  ChannelVector bias, scale, shift, mean, variance;
  const void* residual;  // laid out as the result, or null
  void* sums;            // likewise; receives the bare sums
  bool add_after;
  S conv_scale, residual_scale, eps;
  ActivationFunction<S> activation;
  ChannelVector alpha, beta;
  S gain = 1, offset = 0;

  // Whether affine() is anything but the identity.
  constexpr bool has_affine() const {
    return bias.data || scale.data || shift.data || mean.data || variance.data || conv_scale != 1 ||
           gain != 1 || offset != 0;
  }

  MICONV_INLINE bool is_identity() const {
    return !has_affine() && !residual && !sums && activation.mode == Activation::identity;
  }

  MICONV_INLINE int first_stage() const { return sums ? kBareSums : is_identity() ? kResult : kActivation; }

  // For a kernel that has an affine map at hand even where it is the identity.
  MICONV_INLINE Recipe<S> recipe(bool identity = false) const {
    return {identity ? kResult
            : sums   ? kBareSums
                     : kActivation,
            true, residual != nullptr, add_after, residual_scale};
  }

  MICONV_INLINE CenteredAffine<S> centered_affine(int64_t channel, int64_t sample = 0) const {
    // All loads start together. A small layer's kernel waits for this before its first product.
    const auto b = bias.request(channel, sample), m = mean.request(channel, sample),
               t = shift.request(channel, sample), s = scale.request(channel, sample),
               v = variance.request(channel, sample);
    S slope = scale.receive(s, S(1)) * gain;
    if (variance.data) slope /= std::sqrt(variance.receive(v, S(1)) + eps);
    return {conv_scale, bias.receive(b, S(0)) - mean.receive(m, S(0)), slope,
            shift.receive(t, S(0)) * gain + offset};
  }

  MICONV_INLINE Affine<S> affine(int64_t channel) const { return centered_affine(channel).folded(); }

  MICONV_INLINE ActivationParameters<S> parameters(int64_t channel) const {
    return {alpha.at(channel, activation.alpha), beta.at(channel, activation.beta)};
  }

  // The whole epilogue for one element.
  template <class T>
  MICONV_INLINE void store(T* result, int64_t offset, int64_t channel, S sum) const {
    apply_epilogue(
        recipe(), sum, affine(channel),
        [&](bool) { return S(widen(static_cast<const T*>(residual)[offset])); },
        [&](S x, bool) { return kRich ? activation.given(parameters(channel))(x) : activation(x); },
        [&](int stage, S x) { (stage == kResult ? result : static_cast<T*>(sums))[offset] = narrow<T>(x); });
  }
};

// The epilogue of a prepared step.
struct EpilogueArguments {
  View bias, scale, shift, mean, variance, alpha, beta, residual, sums;
  bool add_after;
  bool scaled;   // whether conv_scale is in the values already
  bool no_gain;  // whether the gain and the offset are another step's to apply
  Activation activation;

  explicit EpilogueArguments(const Arguments& arguments)
      : bias(arguments.view("bias")),
        scale(arguments.view("scale")),
        shift(arguments.view("shift")),
        mean(arguments.view("mean")),
        variance(arguments.view("variance")),
        alpha(arguments.view("alpha")),
        beta(arguments.view("beta")),
        residual(arguments.view("residual")),
        sums(arguments.view("sums")),
        add_after(arguments.integer_or_zero("add_after")),
        scaled(arguments.integer_or_zero("scaled")),
        no_gain(arguments.integer_or_zero("no_gain")),
        activation(Activation(arguments.integer_or_zero("activation"))) {}

  template <class S>
  Epilogue<S> bind(const Call& call) const {
    const auto vector = [&](const View& view) { return channel_vector(view, call); };
    // In the order of Scalars in problem/epilogue.py.
    const auto scalar = [&](int index) { return S(call.scalars[index]); };
    return {vector(bias),
            vector(scale),
            vector(shift),
            vector(mean),
            vector(variance),
            residual.data(call),
            sums.data(call),
            add_after,
            scaled ? 1 : scalar(0),
            scalar(1),
            scalar(2),
            {activation, scalar(3), scalar(4), scalar(5)},
            vector(alpha),
            vector(beta),
            no_gain ? 1 : scalar(6),
            no_gain ? 0 : scalar(7)};
  }
};

}  // namespace miconv
