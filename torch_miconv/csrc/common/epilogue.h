// What a kernel does to its sums before it stores them. epilogue.py gives the formula.
#pragma once

#include "common/activation.h"
#include "common/kernel.h"

namespace miconv {

// One value per channel, of any element type.
struct ChannelVector {
  const void* data;
  DType dtype;

  template <class S>
  MICONV_INLINE S at(int64_t channel, S absent) const {
    if (!data) return absent;
    switch (dtype) {
      case DType::float64:
        return S(static_cast<const double*>(data)[channel]);
      case DType::float16:
        return widen(static_cast<const Half*>(data)[channel]);
      case DType::bfloat16:
        return widen(static_cast<const BFloat16*>(data)[channel]);
      default:
        return static_cast<const float*>(data)[channel];
    }
  }
};

template <class S>
struct Affine {
  S scale, shift;
};

// The epilogue of one run, computed in S.
template <class S>
struct Epilogue {
  ChannelVector bias, scale, shift, mean, variance;
  const void* residual;  // laid out as the result, or null
  void* sums;            // likewise; receives the bare sums
  bool add_after;
  S conv_scale, residual_scale, eps;
  ActivationFunction<S> activation;

  // Whether affine() is anything but the identity.
  constexpr bool has_affine() const {
    return bias.data || scale.data || shift.data || mean.data || variance.data || conv_scale != 1;
  }

  MICONV_INLINE bool is_identity() const {
    return !has_affine() && !residual && !sums && activation.mode == Activation::identity;
  }

  // The convolution's scale, the bias and the norm, folded into one multiply-add.
  MICONV_INLINE Affine<S> affine(int64_t channel) const {
    S gain = scale.at(channel, S(1));
    if (variance.data) gain /= std::sqrt(variance.at(channel, S(1)) + eps);
    return {conv_scale * gain,
            (bias.at(channel, S(0)) - mean.at(channel, S(0))) * gain + shift.at(channel, S(0))};
  }

  // The whole epilogue for one element. Fast kernels do the same on many elements at a time.
  template <class T>
  MICONV_INLINE void store(T* result, int64_t offset, int64_t channel, S sum) const {
    if (sums) static_cast<T*>(sums)[offset] = narrow<T>(sum);
    const Affine<S> line = affine(channel);
    const S added = residual ? residual_scale * widen(static_cast<const T*>(residual)[offset]) : S(0);
    S value = sum * line.scale + line.shift + (add_after ? S(0) : added);
    activation.with([&](auto activate) { value = activate(value); });
    result[offset] = narrow<T>(value + (add_after ? added : S(0)));
  }
};

// The epilogue of a prepared step.
struct EpilogueArguments {
  View bias, scale, shift, mean, variance, residual, sums;
  bool add_after;
  Activation activation;

  explicit EpilogueArguments(const Arguments& arguments)
      : bias(arguments.view("bias")),
        scale(arguments.view("scale")),
        shift(arguments.view("shift")),
        mean(arguments.view("mean")),
        variance(arguments.view("variance")),
        residual(arguments.view("residual")),
        sums(arguments.view("sums")),
        add_after(arguments.has("add_after") && arguments.integer("add_after")),
        activation(Activation(arguments.has("activation") ? arguments.integer("activation") : 0)) {}

  template <class S>
  Epilogue<S> bind(const Call& call) const {
    const auto vector = [&](const View& view) { return ChannelVector{view.data(call), view.dtype}; };
    const auto scalar = [&](int index) { return S(call.scalars[index]); };  // as in Scalars of epilogue.py
    return {vector(bias),    vector(scale),    vector(shift),
            vector(mean),    vector(variance), residual.data(call),
            sums.data(call), add_after,        scalar(0),
            scalar(1),       scalar(2),        {activation, scalar(3), scalar(4), scalar(5)}};
  }
};

}  // namespace miconv
