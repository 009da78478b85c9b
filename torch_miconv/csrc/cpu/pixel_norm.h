// The formulas of common/pixel_norm.h for one channels-last pixel on the CPU.
//
// The first sweep brings the pixel into the nearest cache, where the others find it. pixel_norm.cpp supplies
// the team:
//   each(visit)                calls visit(spot, index) for the pixel's vectors
//   sum(vector)                over all lanes
//   gain(index), shift(index)  from constants(channel)
//   add(field, index, vector)  to the team's row of partials
#pragma once

#include "common/pixel_norm.h"

namespace miconv {

template <class Access>
struct PixelNorm : PixelProblem<typename Access::Element> {
  using T = typename Access::Element;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Spot = typename Access::Spot;
  using Base = PixelProblem<T>;
  using Base::epilogue, Base::kind, Base::each, Base::x, Base::dy, Base::result;

  MICONV_INLINE Affine<S> constants(int64_t channel) const { return epilogue.affine(channel); }

  // From x to its normalised value. `share` weighs the part of a gradient that lies along that value.
  struct Whitening {
    Vector mean, inverse;
    S share;
  };

  template <class Team>
  MICONV_INLINE Whitening whitening(const Team& team) const {
    Vector mean{}, squares{};
    if (kind == PixelKind::layer) {
      team.each([&](Spot spot, int) MICONV_LAMBDA { mean = mean + Access::within(spot, read(x, spot)); });
      mean = Access::splat(team.sum(mean) * each);
    }
    team.each([&](Spot spot, int) MICONV_LAMBDA {
      const Vector deviation = Access::within(spot, read(x, spot) - mean);
      squares = squares + deviation * deviation;
    });
    const auto found = this->scaling(team.sum(squares));
    return {mean, Access::splat(found.inverse), found.share};
  }

  template <class Team>
  MICONV_INLINE void forward(const Team& team) const {
    const Whitening w = whitening(team);
    team.each([&](Spot spot, int index) MICONV_LAMBDA {
      const Vector v = (read(x, spot) - w.mean) * w.inverse * team.gain(index) + team.shift(index);
      Access::put(result, spot, Access::map(epilogue.activation, Value{}, v, v));
    });
  }

  template <class Team>
  MICONV_INLINE void backward(const Team& team) const {
    const Whitening w = whitening(team);
    Vector level{}, slope{};
    for (int sweep = 0; sweep < 1 + (result.data != nullptr); ++sweep) {
      team.each([&](Spot spot, int index) MICONV_LAMBDA {
        const Vector white = Access::within(spot, (read(x, spot) - w.mean) * w.inverse),
                     gain = team.gain(index);
        const Vector t = Access::within(spot, Access::map(epilogue.activation, Gradient<false>{},
                                                          white * gain + team.shift(index), read(dy, spot)));
        if (sweep) return Access::put(result, spot, (t * gain - level - slope * white) * w.inverse);
        team.add(0, index, t), team.add(1, index, t * white);
        level = level + t * gain, slope = slope + t * gain * white;
      });
      if (sweep) break;
      level = Access::splat(kind == PixelKind::layer ? team.sum(level) * each : 0);
      slope = Access::splat(team.sum(slope) * w.share);
    }
  }

 private:
  static MICONV_INLINE Vector read(Gapped<const T> from, Spot spot) {
    return Access::widen(Access::fetch(from, spot));
  }
};

}  // namespace miconv
