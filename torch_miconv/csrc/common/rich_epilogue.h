// The tensors of an epilogue that has everything: a second residual, a second result, and strides of their
// own for all of them. The naive solver and the finishing pass take these.
#pragma once

#include "common/epilogue.h"

namespace miconv {

// Where a vector starts, and how many of its lanes exist. Pixels are numbered through all spatial axes.
struct Site {
  int64_t sample, channel, pixel;
  int lanes = 1;
};

// A tensor whose pixels are evenly spaced, as they are in a slice along the channels or the first spatial
// axis.
template <class T>
struct Slice {
  T* data;
  int64_t sample_stride, channel_stride, pixel_stride, lane_stride;

  // In `planes`, a vector's lanes lie along the pixels, and otherwise along the channels.
  static Slice of(const View& view, const Call& call, bool planes) {
    const int64_t pixel_stride = view.stride[view.size[4] > 1 ? 4 : view.size[3] > 1 ? 3 : 2];
    return {view.data<T>(call), view.stride[0], view.stride[1], pixel_stride,
            planes ? pixel_stride : view.stride[1]};
  }

  MICONV_INLINE T* at(const Site& site) const {
    return data + site.sample * sample_stride + site.channel * channel_stride + site.pixel * pixel_stride;
  }
};

template <class V>
struct RichRecipe : Recipe<V> {
  static constexpr bool kSeconds = true;
  bool adds_second, second_after, has_second_result;
  V second_scale;
};

// What goes with an Epilogue<S>.
template <class T, class S>
struct RichParts {
  Slice<T> sums, result, second_result, residual, second_residual;
  bool second_after;
  S second_scale;
  Activation second_activation;

  // splat(scalar) makes a value of the kernel's type.
  template <class Splat>
  MICONV_INLINE auto recipe(const Epilogue<S>& epilogue, Splat splat) const {
    const Recipe<S> plain = epilogue.recipe();
    return RichRecipe<decltype(splat(second_scale))>{
        {plain.first_stage, plain.has_affine, plain.adds, plain.add_after, splat(plain.residual_scale)},
        second_residual.data != nullptr,
        second_after,
        second_result.data != nullptr,
        splat(second_scale)};
  }

  MICONV_INLINE const Slice<T>& output(int stage) const {
    return stage == kBareSums ? sums : stage == kResult ? result : second_result;
  }

  MICONV_INLINE ActivationFunction<S> activation(const Epilogue<S>& epilogue, bool second) const {
    ActivationFunction<S> function = epilogue.activation;
    if (second) function.mode = second_activation;
    return function;
  }
};

struct RichArguments {
  View sums, result, second_result, residual, second_residual;
  bool planes, second_after;
  int64_t second_scale_bits;  // of a double
  Activation second_activation;

  explicit RichArguments(const Arguments& arguments)
      : sums(arguments.view("sums")),
        result(arguments.view("result")),
        second_result(arguments.view("second_result")),
        residual(arguments.view("residual")),
        second_residual(arguments.view("second_residual")),
        planes(arguments.integer_or_zero("planes")),
        second_after(arguments.integer_or_zero("second_add_after")),
        second_scale_bits(arguments.integer_or_zero("second_scale_bits")),
        second_activation(Activation(arguments.integer_or_zero("second_activation"))) {}

  template <class T, class S>
  RichParts<T, S> bind(const Call& call) const {
    const auto slice = [&](const View& view) { return Slice<T>::of(view, call, planes); };
    double second_scale;
    std::memcpy(&second_scale, &second_scale_bits, sizeof second_scale);
    return {slice(sums),  slice(result),   slice(second_result), slice(residual), slice(second_residual),
            second_after, S(second_scale), second_activation};
  }
};

}  // namespace miconv
