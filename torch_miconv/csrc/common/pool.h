// Max pooling of channels-last images by square windows, a vector of channels at a time. The image and the
// pooled one may be slices of channels.
//
// `taps` is like a dense pooled image, in the same element type. It tells which of its window's positions,
// counted row by row, each maximum came from.
#pragma once

#include "common/kernel.h"

namespace miconv {

constexpr int kPoolStride = 2;

struct PoolShape {
  int batch, channels, height, width, pooled_height, pooled_width, window, padding;
  int image_pitch, pooled_pitch;  // elements from pixel to pixel
};

template <class T>
struct PoolTensors {
  PoolShape shape;
  T *image, *pooled, *taps;  // forward, `taps` may be null
};

// As in PyTorch, the first of equal values wins, and so does a NaN.
struct IfLarger {
  template <class V>
  MICONV_INLINE V operator()(V v, V best, V then, V otherwise) const {
    return ((v > best) | (v != v)) ? then : otherwise;
  }
};

// A job is made for one pixel of the image that it writes, and then run on each vector of that pixel.
// `spot(pixel, pitch)` gives the place of the vector's channels in any pixel of either image.
template <class Access, int window>
class MaxPool {
 public:
  static constexpr bool kWritesPooled = true;

  MICONV_INLINE MaxPool(const PoolShape& s, int n, int p, int q)
      : written_((n * s.pooled_height + p) * s.pooled_width + q) {
    const int top = p * kPoolStride - s.padding, left = q * kPoolStride - s.padding;
    // A position in the padding reads its neighbour again, which changes nothing and needs no branch.
    const auto inside = [](int at, int size) { return at < 0 ? 0 : at < size ? at : size - 1; };
    for (int i = 0; i < kTaps; ++i) {
      const int h = inside(top + i / window, s.height), w = inside(left + i % window, s.width);
      pixels_[i] = (n * s.height + h) * s.width + w;
      taps_[i] = (h - top) * window + w - left;
    }
  }

  template <class Locate>
  MICONV_INLINE void operator()(const PoolTensors<typename Access::Element>& tensors, Locate spot) const {
    typename Access::Raw values[kTaps];
    for (int i = 0; i < kTaps; ++i)
      values[i] = Access::fetch(tensors.image, spot(pixels_[i], tensors.shape.image_pitch));
    auto best = Access::widen(values[0]), tap = Access::splat(taps_[0]);
    for (int i = 1; i < kTaps; ++i) {
      const auto v = Access::widen(values[i]);
      tap = Access::lanewise(IfLarger{}, v, best, Access::splat(taps_[i]), tap);
      best = Access::lanewise(IfLarger{}, v, best, v, best);
    }
    Access::put(tensors.pooled, spot(written_, tensors.shape.pooled_pitch), best);
    if (tensors.taps) Access::put(tensors.taps, spot(written_, tensors.shape.channels), tap);
  }

 private:
  static constexpr int kTaps = window * window;
  int written_, pixels_[kTaps];
  typename Access::S taps_[kTaps];
};

// Of each lane. A device may have a quicker one for some accesses.
template <class Access>
struct Maximum {
  typename Access::Vector best;

  MICONV_INLINE Maximum(typename Access::Raw first) : best(Access::widen(first)) {}
  MICONV_INLINE void add(typename Access::Raw raw) {
    const auto v = Access::widen(raw);
    best = Access::lanewise(IfLarger{}, v, best, v, best);
  }
  MICONV_INLINE auto values() const { return best; }
};

// Any window at stride 1, with no taps.
template <class Access, int>
class SlidingMaxPool {
 public:
  static constexpr bool kWritesPooled = true;

  MICONV_INLINE SlidingMaxPool(const PoolShape& s, int n, int p, int q)
      : written_((n * s.pooled_height + p) * s.pooled_width + q) {
    const int top = p < s.padding ? 0 : p - s.padding, left = q < s.padding ? 0 : q - s.padding;
    const int bottom = p - s.padding + s.window, right = q - s.padding + s.window;
    first_ = (n * s.height + top) * s.width + left;
    rows_ = (bottom < s.height ? bottom : s.height) - top;
    columns_ = (right < s.width ? right : s.width) - left;
  }

  template <class Locate>
  MICONV_INLINE void operator()(const PoolTensors<typename Access::Element>& tensors, Locate spot) const {
    const PoolShape& s = tensors.shape;
    Maximum<Access> best{Access::fetch(tensors.image, spot(first_, s.image_pitch))};
    for (int h = 0; h < rows_; ++h)
      for (int w = 0; w < columns_; ++w)
        best.add(Access::fetch(tensors.image, spot(first_ + h * s.width + w, s.image_pitch)));
    Access::put(tensors.pooled, spot(written_, s.pooled_pitch), best.values());
  }

 private:
  int written_, first_, rows_, columns_;
};

// Each pixel gathers from the windows that hold it, so nothing is added in a varying order.
template <class Access, int window>
class MaxPoolGradient {
 public:
  static constexpr bool kWritesPooled = false;

  MICONV_INLINE MaxPoolGradient(const PoolShape& s, int n, int h, int w)
      : written_((n * s.height + h) * s.width + w) {
    const unsigned row = h + s.padding, column = w + s.padding;
    for (int i = 0; i < kWindows; ++i) {
      const int p = row / kPoolStride - i / kReach, q = column / kPoolStride - i % kReach;
      const int r = row - p * kPoolStride, t = column - q * kPoolStride;
      const bool exists = p >= 0 && q >= 0 && p < s.pooled_height && q < s.pooled_width;
      pixels_[i] = exists && r < window && t < window ? (n * s.pooled_height + p) * s.pooled_width + q : -1;
      taps_[i] = r * window + t;
    }
  }

  template <class Locate>
  MICONV_INLINE void operator()(const PoolTensors<typename Access::Element>& tensors, Locate spot) const {
    typename Access::Raw gradients[kWindows], chosen[kWindows];
    for (int i = 0; i < kWindows; ++i) {
      const typename Access::Raw none{};
      gradients[i] =
          pixels_[i] < 0 ? none : Access::fetch(tensors.pooled, spot(pixels_[i], tensors.shape.pooled_pitch));
      chosen[i] =
          pixels_[i] < 0 ? none : Access::fetch(tensors.taps, spot(pixels_[i], tensors.shape.channels));
    }
    const auto gather = [](auto sum, auto gradient, auto a, auto b) { return a == b ? sum + gradient : sum; };
    auto sum = Access::splat(0);
    for (int i = 0; i < kWindows; ++i) {
      if (pixels_[i] < 0) continue;
      sum = Access::lanewise(gather, sum, Access::widen(gradients[i]), Access::widen(chosen[i]),
                             Access::splat(taps_[i]));
    }
    Access::put(tensors.image, spot(written_, tensors.shape.image_pitch), sum);
  }

 private:
  static constexpr int kReach = (window + kPoolStride - 1) / kPoolStride, kWindows = kReach * kReach;
  int written_, pixels_[kWindows];  // the latter are negative where no window is
  typename Access::S taps_[kWindows];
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
              int(arguments.integer("window")),
              int(arguments.integer("padding")),
              int(image.stride[4]),
              int(pooled.stride[4])} {}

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

template <class Walk>
void add_pool_kernels(Kernels& kernels) {
  kernels["max_pool"] = pool_step<Walk, MaxPool>;
  kernels["max_pool_gradient"] = pool_step<Walk, MaxPoolGradient>;
  kernels["max_pool_sliding"] = [](const Arguments& arguments) {
    const PoolArguments pool(arguments);
    return with_element(pool.image.dtype, [&](auto element) {
      return Walk::template over<SlidingMaxPool, decltype(element), 0>(pool);
    });
  };
}

}  // namespace miconv
