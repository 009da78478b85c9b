// The naive solver's arithmetic: one element of the result, straight from the definition.
#pragma once

#include "common/rich_epilogue.h"

namespace miconv {

enum class Direction { forward, backward_data, backward_weights };

static MICONV_OUTLINE double activated(ActivationFunction<double> activation, double x) {
  return activation(x);
}

template <class T, Direction direction>
struct Naive {
  Geometry g;
  View first, second, result;
  const T *a, *b;    // the operands' elements
  int64_t order[5];  // the strides of a dense result, by which its elements are numbered
  Epilogue<double> epilogue;
  RichParts<T, double> parts;

  explicit Naive(const Arguments& arguments)
      : g(arguments.geometry()),
        first(arguments.view("first")),
        second(arguments.view("second")),
        result(arguments.view("result")) {
    std::copy_n(arguments.list("order").begin(), 5, order);
  }

  Naive bind(const Call& call, const EpilogueArguments& epilogue_arguments,
             const RichArguments& rich_arguments) const {
    Naive bound = *this;
    bound.a = first.data<T>(call);
    bound.b = second.data<T>(call);
    bound.parts = rich_arguments.bind<T, double>(call);
    bound.epilogue = epilogue_arguments.bind<double>(call);
    return bound;
  }

  MICONV_INLINE int64_t coordinate(int64_t index, int axis) const {
    return result.size[axis] == 1 ? 0 : index / order[axis] % result.size[axis];
  }

  // Share `lane` of `lanes` of the sum for element `index`. Only the weight gradient is shared out.
  MICONV_INLINE double sum(int64_t index, int lane = 0, int lanes = 1) const {
    const int64_t at[5] = {coordinate(index, 0), coordinate(index, 1), coordinate(index, 2),
                           coordinate(index, 3), coordinate(index, 4)};
    if constexpr (direction == Direction::backward_weights) {
      return over_pixels(at, lane, lanes);
    } else {
      return over_taps(at);
    }
  }

  MICONV_INLINE void store(int64_t index, double sum) const {
    const int64_t row = coordinate(index, 2) * result.size[3] + coordinate(index, 3);
    const Site site{coordinate(index, 0), coordinate(index, 1), row * result.size[4] + coordinate(index, 4)};
    if constexpr (direction == Direction::backward_weights) {
      *parts.result.at(site) = narrow<T>(sum);
    } else {
      apply_epilogue(
          parts.recipe(epilogue, [](double value) { return value; }), sum,
          epilogue.centered_affine(site.channel, site.sample),
          [&](bool second) {
            return double(widen(*(second ? parts.second_residual : parts.residual).at(site)));
          },
          [&](double x, bool second) {
            return activated(parts.activation(epilogue, second).given(epilogue.parameters(site.channel)), x);
          },
          [&](int stage, double x) { *parts.output(stage).at(site) = narrow<T>(x); });
    }
  }

 private:
  // The first operand's position that `tap` joins to the result's `position`, or -1 if there is none.
  MICONV_INLINE int64_t source(int axis, int64_t position, int64_t tap) const {
    if constexpr (direction == Direction::backward_data) {
      const int64_t scaled = position + g.pad_low[axis] - tap * g.dilation[axis];
      const int64_t p = scaled / g.stride[axis];
      return scaled >= 0 && scaled % g.stride[axis] == 0 && p < g.output[axis] ? p : -1;
    } else {
      const int64_t h = position * g.stride[axis] - g.pad_low[axis] + tap * g.dilation[axis];
      return h >= 0 && h < g.input[axis] ? h : -1;
    }
  }

  MICONV_INLINE double over_taps(const int64_t (&at)[5]) const {
    constexpr bool forward = direction == Direction::forward;
    const int64_t made = (forward ? g.k : g.c) / g.groups, summed = (forward ? g.c : g.k) / g.groups;
    const int64_t group = at[1] / made, *as = first.stride, *ws = second.stride;
    const int64_t image = at[0] * as[0] + group * summed * as[1];
    const int64_t filter = forward ? at[1] * ws[0] : group * summed * ws[0] + at[1] % made * ws[1];
    const int64_t filter_step = ws[forward ? 1 : 0];
    double total = 0;
    for (int64_t t = 0; t < g.filter[0]; ++t) {
      const int64_t d = source(0, at[2], t);
      for (int64_t r = 0; d >= 0 && r < g.filter[1]; ++r) {
        const int64_t h = source(1, at[3], r);
        for (int64_t s = 0; h >= 0 && s < g.filter[2]; ++s) {
          const int64_t w = source(2, at[4], s);
          if (w < 0) continue;
          const int64_t pixel = image + d * as[2] + h * as[3] + w * as[4];
          const int64_t tap = filter + t * ws[2] + r * ws[3] + s * ws[4];
          for (int64_t c = 0; c < summed; ++c)
            total += double(widen(a[pixel + c * as[1]])) * widen(b[tap + c * filter_step]);
        }
      }
    }
    return total;
  }

  MICONV_INLINE double over_pixels(const int64_t (&at)[5], int lane, int lanes) const {
    const int64_t *xs = first.stride, *ys = second.stride;
    const int64_t c = at[0] / (g.k / g.groups) * (g.c / g.groups) + at[1];
    double total = 0;
    for (int64_t row = lane; row < g.n * g.output[0] * g.output[1]; row += lanes) {
      const int64_t p = row % g.output[1], o = row / g.output[1] % g.output[0];
      const int64_t n = row / g.output[1] / g.output[0], d = source(0, o, at[2]), h = source(1, p, at[3]);
      if (d < 0 || h < 0) continue;
      const int64_t x_row = n * xs[0] + c * xs[1] + d * xs[2] + h * xs[3];
      const int64_t y_row = n * ys[0] + at[0] * ys[1] + o * ys[2] + p * ys[3];
      for (int64_t q = 0; q < g.output[2]; ++q) {
        const int64_t w = source(2, q, at[4]);
        if (w >= 0) total += double(widen(a[x_row + w * xs[4]])) * widen(b[y_row + q * ys[4]]);
      }
    }
    return total;
  }
};

}  // namespace miconv
