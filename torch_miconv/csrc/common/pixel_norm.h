// A norm over the channels of each channels-last pixel, with its activation, and their gradients.
//
// A team of threads takes one pixel at a time. Its first sweep brings the pixel into the nearest cache, where
// the others find it. cpu/pixel_norm.cpp and gpu/portable/pixel_norm.cu supply the team:
//   each(visit)                calls visit(spot, index) for this thread's vectors of the pixel
//   sum(vector)                over all lanes of all threads
//   gain(index), shift(index)  from constants(channel)
//   add(field, index, vector)  to the team's row of partials
#pragma once

#include "common/norm.h"

namespace miconv {

// As KINDS in passes/pixel_norm.py.
enum class PixelKind : int { layer, rms, unit };

template <class Access>
struct PixelNorm {
  using T = typename Access::Element;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Spot = typename Access::Spot;

  Epilogue<S> epilogue;
  PixelKind kind;
  S each;  // one over the number of channels
  const T *x, *dy;
  T* result;  // y, or with dy the gradient of x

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
    const S total = team.sum(squares), eps = epilogue.eps;
    if (kind != PixelKind::unit) return {mean, Access::splat(1 / std::sqrt(total * each + eps)), each};
    const S length = std::sqrt(total);
    return {mean, Access::splat(1 / (length < eps ? eps : length)), S(length < eps ? 0 : 1)};
  }

  template <class Team>
  MICONV_INLINE void forward(const Team& team) const {
    const Whitening w = whitening(team);
    team.each([&](Spot spot, int index) MICONV_LAMBDA {
      const Vector v = (read(x, spot) - w.mean) * w.inverse * team.gain(index) + team.shift(index);
      Access::put(result, spot, Access::map(epilogue.activation, Value{}, v, v));
    });
  }

  // The partials are the sums of t and of t times the normalised value, as FinishSums takes them.
  template <class Team>
  MICONV_INLINE void backward(const Team& team) const {
    const Whitening w = whitening(team);
    Vector level{}, slope{};
    MICONV_ROLLED
    for (int sweep = 0; sweep < 1 + (result != nullptr); ++sweep) {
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

  static auto prepare(const Arguments& arguments) {
    return [epilogue = EpilogueArguments(arguments), kind = PixelKind(arguments.integer("kind")),
            x = arguments.view("x"), dy = arguments.view("dy"),
            result = arguments.view("result")](const Call& call) {
      return PixelNorm{epilogue.bind<S>(call), kind, S(1) / S(x.size[1]), x.data<T>(call), dy.data<T>(call),
                       result.data<T>(call)};
    };
  }

 private:
  static MICONV_INLINE Vector read(const T* from, Spot spot) {
    return Access::widen(Access::fetch(from, spot));
  }
};

}  // namespace miconv
