// Max pooling of channels-last images by square windows at stride 2, a vector of channels at a time.
//
// `taps` is laid out as the pooled image, in the same element type. It tells which of its window's positions,
// counted row by row, each maximum came from.
#pragma once

#include "common/kernel.h"

namespace miconv {

constexpr int kPoolStride = 2;

struct PoolShape {
  int batch, channels, height, width, pooled_height, pooled_width, padding;
};

template <class T>
struct PoolTensors {
  PoolShape shape;
  T *image, *pooled, *taps;  // forward, `taps` may be null
};

// `spot(pixel)` gives the place of the caller's channels in a pixel of either image.
template <class Access, int window>
struct MaxPool : PoolTensors<typename Access::Element> {
  using Vector = typename Access::Vector;
  static constexpr bool kWritesPooled = true;

  template <class Locate>
  MICONV_INLINE void operator()(int n, int p, int q, Locate spot) const {
    const PoolShape& s = this->shape;
    const int top = p * kPoolStride - s.padding, left = q * kPoolStride - s.padding;
    // A position in the padding reads its neighbour again, which changes nothing and needs no branch.
    const auto inside = [](int at, int size) { return at < 0 ? 0 : at < size ? at : size - 1; };
    typename Access::Raw values[window * window];
    int taps[window * window];
    for (int i = 0; i < window * window; ++i) {
      const int h = inside(top + i / window, s.height), w = inside(left + i % window, s.width);
      values[i] = Access::fetch(this->image, spot((n * s.height + h) * s.width + w));
      taps[i] = (h - top) * window + w - left;
    }
    // As in PyTorch, the first of equal values wins, and so does a NaN.
    const auto pick = [](auto v, auto best, auto then, auto otherwise) {
      return ((v > best) | (v != v)) ? then : otherwise;
    };
    Vector best = Access::widen(values[0]), tap = Access::splat(taps[0]);
    for (int i = 1; i < window * window; ++i) {
      const Vector v = Access::widen(values[i]);
      tap = Access::lanewise(pick, v, best, Access::splat(taps[i]), tap);
      best = Access::lanewise(pick, v, best, v, best);
    }
    const auto out = spot((n * s.pooled_height + p) * s.pooled_width + q);
    Access::put(this->pooled, out, best);
    if (this->taps) Access::put(this->taps, out, tap);
  }
};

// Each pixel gathers from the windows that hold it, so nothing is added in a varying order.
template <class Access, int window>
struct MaxPoolGradient : PoolTensors<typename Access::Element> {
  using Vector = typename Access::Vector;
  static constexpr bool kWritesPooled = false;

  template <class Locate>
  MICONV_INLINE void operator()(int n, int h, int w, Locate spot) const {
    constexpr int reach = (window + kPoolStride - 1) / kPoolStride;
    const PoolShape& s = this->shape;
    const unsigned row = h + s.padding, column = w + s.padding;
    typename Access::Raw gradients[reach * reach]{}, chosen[reach * reach]{};
    int taps[reach * reach];
    for (int i = 0; i < reach * reach; ++i) {
      const int p = row / kPoolStride - i / reach, q = column / kPoolStride - i % reach;
      const int r = row - p * kPoolStride, t = column - q * kPoolStride;
      const bool held =
          r < window && t < window && p >= 0 && q >= 0 && p < s.pooled_height && q < s.pooled_width;
      taps[i] = held ? r * window + t : -1;
      if (!held) continue;
      const auto at = spot((n * s.pooled_height + p) * s.pooled_width + q);
      gradients[i] = Access::fetch(this->pooled, at), chosen[i] = Access::fetch(this->taps, at);
    }
    const auto gather = [](auto sum, auto gradient, auto a, auto b) { return a == b ? sum + gradient : sum; };
    Vector sum = Access::splat(0);
    for (int i = 0; i < reach * reach; ++i) {
      if (taps[i] < 0) continue;
      sum = Access::lanewise(gather, sum, Access::widen(gradients[i]), Access::widen(chosen[i]),
                             Access::splat(taps[i]));
    }
    Access::put(this->image, spot((n * s.height + h) * s.width + w), sum);
  }
};

struct PoolArguments {
  View image, pooled, taps;
  PoolShape shape;

  explicit PoolArguments(const Arguments& arguments)
      : image(arguments.view("image")),
        pooled(arguments.view("pooled")),
        taps(arguments.view("taps")),
        shape{int(image.size[0]),
              int(image.size[1]),
              int(image.size[3]),
              int(image.size[4]),
              int(pooled.size[3]),
              int(pooled.size[4]),
              int(arguments.integer("padding"))} {}

  template <class T>
  PoolTensors<T> bind(const Call& call) const {
    return {shape, image.data<T>(call), pooled.data<T>(call), taps.data<T>(call)};
  }
};

// Walk::over<Job, T, window>(arguments) is the device's way to run a job on every pixel that it writes.
template <class Walk, template <class, int> class Job>
Step pool_step(const Arguments& arguments) {
  const PoolArguments pool(arguments);
  return with_element(pool.image.dtype, [&](auto element) {
    using T = decltype(element);
    return arguments.integer("window") == 2 ? Walk::template over<Job, T, 2>(pool)
                                            : Walk::template over<Job, T, 3>(pool);
  });
}

}  // namespace miconv
