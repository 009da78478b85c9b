// Toom-Cook's F(m, r), which gives m results of a filter of r taps for n = m + r - 1 multiplications:
//
//   y = At [(G w) * (Bt d)]
//
// The matrices are worked out at compile time from the points of interpolation. Those are pairs ±a, infinity,
// and zero if n is even. In that order they are the positions of a transformed line.
#pragma once

#include <array>

#include "cpu/matrix.h"

namespace miconv {

template <int count>
using Line = std::array<Floats, count>;

// The line get(0), get(1), ...
template <int count, class Get>
MICONV_INLINE Line<count> line_of(Get get) {
  Line<count> line;
#pragma GCC unroll 10
  for (int i = 0; i < count; ++i) line[i] = get(i);
  return line;
}

template <int results, int filter_taps>
struct Rule {
  static constexpr int m = results, r = filter_taps, n = m + r - 1, u = n;  // u counts the distinct weights

  static MICONV_INLINE Line<n> bt(const Line<n>& d) {
    Line<n> to;
    for_each_pair([&](auto j) MICONV_LAMBDA {
      const Floats low = through<j>(d, kZero), high = through<j>(d, kZero + 1);
      to[2 * j] = high + point(j) * low;
      to[2 * j + 1] = high - point(j) * low;
    });
    if constexpr (kZero) to[n - 2] = through<kPairs>(d, 0);
    to[n - 1] = through<kPairs>(d, kZero);
    return to;
  }

  static MICONV_INLINE Line<n> g(const Line<r>& w) {
    Line<n> to;
    for_each_pair([&](auto j) MICONV_LAMBDA {
      Floats parts[2];
      each<r>([&](auto i) MICONV_LAMBDA {
        constexpr float factor = float(power(point(j), i) / lagrange(j));
        parts[i % 2] = i < 2 ? factor * w[i] : parts[i % 2] + factor * w[i];
      });
      to[2 * j] = parts[0] + parts[1];
      to[2 * j + 1] = kZero ? parts[0] - parts[1] : parts[1] - parts[0];
    });
    if constexpr (kZero) to[n - 2] = w[0] * float(1 / vanishing(kPairs)[0]);
    to[n - 1] = w[r - 1];
    return to;
  }

  static MICONV_INLINE Line<m> at(const Line<n>& p) {
    Line<m> to;
    to[m - 1] = p[n - 1];
    if constexpr (kZero) to[0] = p[n - 2];
    for_each_pair([&](auto j) MICONV_LAMBDA {
      const Floats parts[2] = {p[2 * j] + p[2 * j + 1], p[2 * j] - p[2 * j + 1]};
      each<m>([&](auto i) MICONV_LAMBDA {
        constexpr float factor = float(power(point(j), i));
        const bool begun = j > 0 || i == m - 1 || (kZero && i == 0);
        to[i] = begun ? to[i] + factor * parts[i % 2] : factor * parts[i % 2];
      });
    });
    return to;
  }

 private:
  static constexpr int kPairs = (n - 1) / 2, kZero = n % 2 == 0;

  // Among the multiples of 1/16, these about minimise the growth of independent rounding errors.
  static constexpr float point(int pair) {
    constexpr float kPoints[9][3] = {
        {}, {}, {}, {}, {1}, {0.4375f, 1.3125f}, {0.625f, 1.5f}, {0.3125f, 0.875f, 1.8125f}, {1, 0.5f, 2}};
    static_assert(n == 1 || kPoints[n][0] > 0);
    return kPoints[n][pair];
  }

  static constexpr double power(double x, int exponent) { return exponent ? x * power(x, exponent - 1) : 1; }

  // The coefficients of the polynomial in x² that vanishes at every pair but `skipped`, lowest first.
  static constexpr std::array<double, 4> vanishing(int skipped) {
    std::array<double, 4> c{1};
    for (int j = 0; j < kPairs; ++j) {
      for (int i = 3; i >= 0 && j != skipped; --i) c[i] = (i ? c[i - 1] : 0) - power(point(j), 2) * c[i];
    }
    return c;
  }

  // The product of a point's distances from the other finite ones.
  static constexpr double lagrange(int pair) {
    double product = 2 * power(point(pair), 1 + kZero);
    for (int j = 0; j < kPairs; ++j) product *= j == pair ? 1 : power(point(pair), 2) - power(point(j), 2);
    return product;
  }

  // That polynomial, with d[first + i] in place of x^i.
  template <int skipped>
  static MICONV_INLINE Floats through(const Line<n>& d, int first) {
    constexpr int degree = kPairs - (skipped < kPairs);
    Floats sum = d[first + 2 * degree];
    each<degree>([&](auto i) MICONV_LAMBDA {
      constexpr float factor = float(vanishing(skipped)[i]);
      sum += factor * d[first + 2 * i];
    });
    return sum;
  }

  template <class Visit, int... i>
  static MICONV_INLINE void each(Visit visit, std::integer_sequence<int, i...>) {
    (visit(std::integral_constant<int, i>{}), ...);
  }
  template <int count, class Visit>
  static MICONV_INLINE void each(Visit visit) {
    each(visit, std::make_integer_sequence<int, count>{});
  }
  template <class Visit>
  static MICONV_INLINE void for_each_pair(Visit visit) {
    each<kPairs>(visit);
  }
};

// A filter of three or four taps with a stride of 2, as the sum of one over the even pixels and one over the
// odd ones. A single odd tap needs no transform, and the last weight serves all its positions.
template <int results, int filter_taps>
struct HalvedRule {
  static constexpr int m = results, r = filter_taps, n = 2 * m + r - 2, u = r == 3 ? m + 2 : n;
  using Half = Rule<m, 2>;

  static MICONV_INLINE Line<n> bt(const Line<n>& d) {
    const Line<Half::n> even = Half::bt(part<Half::n, 2>(d, 0));
    if constexpr (r == 3) return joined(even, part<m, 2>(d, 1));
    if constexpr (r == 4) return joined(even, Half::bt(part<Half::n, 2>(d, 1)));
  }

  static MICONV_INLINE Line<u> g(const Line<r>& w) {
    if constexpr (r == 3) return joined(Half::g({w[0], w[2]}), Line<1>{w[1]});
    if constexpr (r == 4) return joined(Half::g({w[0], w[2]}), Half::g({w[1], w[3]}));
  }

  static MICONV_INLINE Line<m> at(const Line<n>& p) {
    const Line<Half::n> even = part<Half::n, 1>(p, 0);
    if constexpr (r == 3) return plus(Half::at(even), p);
    if constexpr (r == 4) return Half::at(plus(even, p));
  }

 private:
  template <int count, int step, class From>
  static MICONV_INLINE Line<count> part(const From& line, int first) {
    return line_of<count>([&](int i) MICONV_LAMBDA { return line[first + i * step]; });
  }

  template <size_t count>
  static MICONV_INLINE Line<Half::n + count> joined(const Line<Half::n>& even,
                                                    const std::array<Floats, count>& odd) {
    return line_of<Half::n + count>([&](int i)
                                        MICONV_LAMBDA { return i < Half::n ? even[i] : odd[i - Half::n]; });
  }

  // Adds the odd pixels' products.
  static MICONV_INLINE Line<n - Half::n> plus(const Line<n - Half::n>& even, const Line<n>& p) {
    return line_of<n - Half::n>([&](int i) MICONV_LAMBDA { return even[i] + p[Half::n + i]; });
  }
};

template <int m, int r, int stride>
using RuleOf = std::conditional_t<stride == 1, Rule<m, r>, HalvedRule<m, r>>;

template <size_t count>
MICONV_INLINE void store_line(float* to, int64_t stride, const std::array<Floats, count>& line) {
#pragma GCC unroll 10
  for (size_t i = 0; i < count; ++i, to += stride) {
    asm("" : "+r"(to));  // one running address takes fewer registers than a multiple for each entry
    store(to, line[i]);
  }
}

template <int count>
MICONV_INLINE Line<count> load_line(const float* from, int64_t stride) {
  return line_of<count>([&](int) MICONV_LAMBDA {
    asm("" : "+r"(from));
    return load(std::exchange(from, from + stride));
  });
}

// Tiles that lie at `offsets` from some origin, each a grid of vectors. All is in floats.
struct TilePlaces {
  const int64_t* offsets;
  int64_t count, outer_stride, inner_stride;
};

// The transforms of two rules at once. Position i * Inner::n + j is the outer rule's i and the inner one's j.
template <class Outer, class Inner>
struct PlaneRule {
  // Tile t's go to to + t * kLanes.
  static void patches(const float* from, const TilePlaces& tiles, float* to, int64_t position_stride) {
    const auto [offsets, count, outer, inner] = tiles;
    for (int64_t t = 0; t < count; ++t, to += kLanes) {
      Line<Inner::n> rows[Outer::n];
#pragma GCC unroll 10
      for (int i = 0; i < Outer::n; ++i)
        rows[i] = Inner::bt(load_line<Inner::n>(from + offsets[t] + i * outer, inner));
      store_columns<Outer::bt>(rows, to, position_stride);
    }
  }

  // The filter is `taps` planes of a vector for each channel, row after row; any further taps are zero.
  static void weights(const float* from, int64_t taps, int64_t channels, float* to, int64_t channel_stride,
                      int64_t position_stride) {
    const int64_t tap_stride = channels * kLanes;
    for (int64_t c = 0; c < channels; ++c, from += kLanes, to += channel_stride) {
      Line<Inner::u> rows[Outer::r];
#pragma GCC unroll 10
      for (int i = 0; i < Outer::r; ++i) {
        rows[i] = Inner::g(line_of<Inner::r>([&](int j) MICONV_LAMBDA {
          return i * Inner::r + j < taps ? load(from + (i * Inner::r + j) * tap_stride) : Floats{};
        }));
      }
      store_columns<Outer::g>(rows, to, position_stride);
    }
  }

  // Each tile has `vectors` adjacent vectors, `pitch` floats after those of the tile before.
  static void results(const float* from, int64_t pitch, int64_t position_stride, int64_t vectors, float* to,
                      const TilePlaces& tiles) {
    const auto [offsets, count, outer, inner] = tiles;
    for (int64_t t = 0; t < count; ++t, from += pitch) {
      for (int64_t lane = 0; lane < vectors * kLanes; lane += kLanes) {
        Line<Inner::m> rows[Outer::n];
#pragma GCC unroll 10
        for (int i = 0; i < Outer::n; ++i)
          rows[i] =
              Inner::at(load_line<Inner::n>(from + lane + i * Inner::n * position_stride, position_stride));
#pragma GCC unroll 10
        for (int j = 0; j < Inner::m; ++j)
          store_line(to + offsets[t] + lane + j * inner, outer, Outer::at(column(rows, j)));
      }
    }
  }

 private:
  template <class Row, int count>
  static MICONV_INLINE Line<count> column(const Row (&rows)[count], int j) {
    return line_of<count>([&](int i) MICONV_LAMBDA { return rows[i][j]; });
  }

  template <auto matrix, size_t width, int count>
  static MICONV_INLINE void store_columns(const std::array<Floats, width> (&rows)[count], float* to,
                                          int64_t stride) {
#pragma GCC unroll 10
    for (size_t j = 0; j < width; ++j) store_line(to + j * stride, width * stride, matrix(column(rows, j)));
  }
};

// The transforms of a rule along the depth, on rows of vectors.
template <class Depth>
struct DepthRule {
  static void patches(const float* const* rows, const int64_t* steps, int64_t pixels, float* to,
                      int64_t position_stride) {
    for (int64_t w = 0; w < pixels; ++w, to += kLanes) {
      store_line(
          to, position_stride,
          Depth::bt(line_of<Depth::n>([&](int i) MICONV_LAMBDA { return load(rows[i] + w * steps[i]); })));
    }
  }

  // One position of the transform of three runs of `floats` floats that follow one another.
  static void weights(const float* from, int64_t floats, int position, float* to) {
    const auto factor = [&](int tap) {
      return Depth::g(line_of<3>([&](int i) { return broadcast(float(i == tap)); }))[position];
    };
    const Floats a = factor(0), b = factor(1), c = factor(2);
    for (int64_t i = 0; i < floats; i += kLanes)
      store(to + i, a * load(from + i) + b * load(from + floats + i) + c * load(from + 2 * floats + i));
  }

  static void results(const float* from, int64_t position_stride, int64_t floats, float* to,
                      int64_t depth_stride) {
    for (int64_t i = 0; i < floats; i += kLanes)
      store_line(to + i, depth_stride, Depth::at(load_line<Depth::n>(from + i, position_stride)));
  }
};

}  // namespace miconv
