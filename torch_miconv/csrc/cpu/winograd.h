// Winograd's minimal filtering F(m×m, 3×3) on vectors of channels. With n = m + 2, an n×n patch d of the
// source and a filter g give the m×m results
//
//   y = At [(G g Gt) * (Bt d B)] A,    and the weight gradient is    Gt [(A y At) * (Bt d B)] G.
//
// Summed over channels or over tiles, each of the n×n elementwise products is one matrix product.
#pragma once

#include "cpu/gemm.h"
#include "cpu/window.h"

namespace miconv {

// Each function is one matrix, applied along one axis.
template <int m>
struct Transforms;

// Interpolates at 0, 1, -1 and infinity.
template <>
struct Transforms<2> {
  using V = Floats;
  static MICONV_INLINE std::array<V, 4> bt(const std::array<V, 4>& d) {
    return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]};
  }
  static MICONV_INLINE std::array<V, 4> g(const std::array<V, 3>& w) {
    const V even = (w[0] + w[2]) * 0.5f, odd = w[1] * 0.5f;
    return {w[0], even + odd, even - odd, w[2]};
  }
  static MICONV_INLINE std::array<V, 3> gt(const std::array<V, 4>& p) {
    const V even = (p[1] + p[2]) * 0.5f;
    return {p[0] + even, (p[1] - p[2]) * 0.5f, even + p[3]};
  }
  static MICONV_INLINE std::array<V, 2> at(const std::array<V, 4>& p) {
    return {p[0] + p[1] + p[2], p[1] - p[2] + p[3]};
  }
  static MICONV_INLINE std::array<V, 4> a(const std::array<V, 2>& y) {
    return {y[0], y[0] + y[1], y[0] - y[1], y[1]};
  }
};

// Interpolates at 0, ±u, ±v and infinity. These u and v are exact in binary, and lose about half as much to
// rounding as the customary 1 and 2.
template <>
struct Transforms<4> {
  using V = Floats;
  static constexpr float u = 0.625f, v = 1.5f, uu = u * u, vv = v * v;
  // The Lagrange weights of the points 0, ±u and ±v.
  static constexpr float k0 = 1 / (uu * vv), ku = 1 / (2 * uu * (uu - vv)), kv = 1 / (2 * vv * (vv - uu));

  static MICONV_INLINE std::array<V, 6> bt(const std::array<V, 6>& d) {
    const V even_u = d[4] - vv * d[2], odd_u = d[3] - vv * d[1], even_v = d[4] - uu * d[2],
            odd_v = d[3] - uu * d[1];
    return {even_u - uu * (d[2] - vv * d[0]),
            even_u + u * odd_u,
            even_u - u * odd_u,
            even_v + v * odd_v,
            even_v - v * odd_v,
            d[5] - vv * d[3] - uu * odd_u};
  }
  static MICONV_INLINE std::array<V, 6> g(const std::array<V, 3>& w) {
    const V even_u = ku * w[0] + ku * uu * w[2], even_v = kv * w[0] + kv * vv * w[2];
    return {k0 * w[0],
            even_u + ku * u * w[1],
            even_u - ku * u * w[1],
            even_v + kv * v * w[1],
            even_v - kv * v * w[1],
            w[2]};
  }
  static MICONV_INLINE std::array<V, 3> gt(const std::array<V, 6>& p) {
    const V even_u = p[1] + p[2], even_v = p[3] + p[4];
    return {k0 * p[0] + ku * even_u + kv * even_v, ku * u * (p[1] - p[2]) + kv * v * (p[3] - p[4]),
            p[5] + ku * uu * even_u + kv * vv * even_v};
  }
  static MICONV_INLINE std::array<V, 4> at(const std::array<V, 6>& p) {
    const V even_u = p[1] + p[2], odd_u = p[1] - p[2], even_v = p[3] + p[4], odd_v = p[3] - p[4];
    return {p[0] + even_u + even_v, u * odd_u + v * odd_v, uu * even_u + vv * even_v,
            p[5] + uu * u * odd_u + vv * v * odd_v};
  }
  static MICONV_INLINE std::array<V, 6> a(const std::array<V, 4>& y) {
    const V even_u = y[0] + uu * y[2], odd_u = y[1] + uu * y[3], even_v = y[0] + vv * y[2],
            odd_v = y[1] + vv * y[3];
    return {y[0], even_u + u * odd_u, even_u - u * odd_u, even_v + v * odd_v, even_v - v * odd_v, y[3]};
  }
};

// A square of vectors in memory. Strides are in floats.
template <class Float>
struct VectorSquare {
  Float* data;
  int64_t row_stride, column_stride;

  MICONV_INLINE Float* at(int i, int j) const { return data + i * row_stride + j * column_stride; }
};

// Applies `matrix` along both axes of a square, and calls put(i, j, value) for each entry of the result.
template <int in, auto matrix, class Put>
MICONV_INLINE void transform(VectorSquare<const float> from, Put put) {
  using Line = decltype(matrix({}));
  constexpr int out = sizeof(Line) / sizeof(Floats);
  Line halfway[in];
  std::array<Floats, in> line;
#pragma GCC unroll 6
  for (int i = 0; i < in; ++i) {
#pragma GCC unroll 6
    for (int j = 0; j < in; ++j) line[j] = load(from.at(i, j));
    halfway[i] = matrix(line);
  }
#pragma GCC unroll 6
  for (int j = 0; j < out; ++j) {
#pragma GCC unroll 6
    for (int i = 0; i < in; ++i) line[i] = halfway[i][j];
    const Line result = matrix(line);
#pragma GCC unroll 6
    for (int i = 0; i < out; ++i) put(i, j, result[i]);
  }
}

// Transforms a square into a row of matrices, one per position, that are `position_stride` floats apart.
template <int in, int out, auto matrix>
__attribute__((noinline)) void scatter(VectorSquare<const float> from, float* to, int64_t position_stride) {
  transform<in, matrix>(from,
                        [&](int i, int j, Floats v) { store(to + (i * out + j) * position_stride, v); });
}

// The reverse. Returns a vector whose lanes are zero where all their results are finite, and else NaN.
template <int in, auto matrix>
__attribute__((noinline)) Floats collect(const float* from, int64_t position_stride, VectorSquare<float> to) {
  Floats totals[2] = {};
  transform<in, matrix>({from, in * position_stride, position_stride}, [&](int i, int j, Floats v) {
    store(to.at(i, j), v);
    totals[i & 1] += v;
  });
  return (totals[0] + totals[1]) * 0.f;
}

// The transforms mix a NaN or an Inf into results whose window does not hold it. Those are computed again.
MICONV_INLINE bool all_finite(Floats collected) { return sum_lanes(collected) == 0; }

// The axes whose cells are the tiles of a convolution along `axes`, and whose taps are a tile's patch.
inline Axes patch_axes(const Axes& axes, int m) {
  return {axes[0], tiled_axis(m + 2, m, axes[1].lowest()), tiled_axis(m + 2, m, axes[2].lowest())};
}

// The source's side of the products. Its channels are staged and transformed a few vectors at a time.
template <int m>
struct Patches {
  static constexpr int n = m + 2;
  static constexpr int64_t kStagedVectors = 4;
  Slab slab;
  int64_t plane, row_stride;  // of the slab, in floats
  int64_t slab_at;

  Patches(const View& source, const Axes& axes, const Box& full, Scratch& scratch)
      : slab(source, patch_axes(axes, m), full),
        plane(plane_floats(slab.pixels)),
        row_stride((slab.addressing.taps[n] - slab.addressing.taps[0]) * kLanes),
        slab_at(scratch.reserve(kStagedVectors * plane)),
        channel_stride_(source.stride[1]) {}

  // The patch of the first tile, in the first plane, under a tap along the depth.
  const float* first_patch(const float* scratch, int64_t depth_tap) const {
    return scratch + slab_at + slab.addressing.taps[depth_tap * n * n] * kLanes;
  }

  // The transform of tile i goes to place(vector, depth tap) + i * kLanes.
  template <class Place>
  void transform(const Element* source, const Box& box, int64_t channels, float* scratch,
                 int64_t position_stride, Place place) const {
    for (int64_t first = 0; first < channels; first += kStagedVectors * kLanes) {
      const int64_t count = std::min(kStagedVectors * kLanes, channels - first);
      slab.stage(source + first * channel_stride_, box, count, kLanes, scratch + slab_at, plane);
      for (int64_t v = 0; v * kLanes < count; ++v) {
        for (size_t t = 0; t < slab.addressing.taps.size() / (n * n); ++t) {
          float* to = place(first / kLanes + v, t);
          for_each_position(box.size, [&](auto... cell) {
            const float* patch = first_patch(scratch, t) + v * plane + slab.addressing.at(cell...) * kLanes;
            scatter<n, n, Transforms<m>::bt>({patch, row_stride, kLanes}, to, position_stride);
            to += kLanes;
          });
        }
      }
    }
  }

 private:
  int64_t channel_stride_;
};

}  // namespace miconv
