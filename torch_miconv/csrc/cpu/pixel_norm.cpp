// Norms over the channels on the CPU, for one element type. A team is one thread, with a run of pixels.
#include "cpu/pixel_norm.h"

#include "cpu/access.h"
#include "cpu/pages.h"
#include "cpu/simd_math.h"

namespace miconv {
namespace {

using Access = CpuAccess<MICONV_ELEMENT>;
using S = Access::S;
using Wide = Access::Vector;
constexpr int kWidth = Access::kLanes;
constexpr int64_t kGrainElements = 32768, kAheadElements = 1024;

struct Team {
  int64_t pixel;
  int channels;
  const Wide *gains, *shifts;
  S* partials;

  template <class Visit>
  MICONV_INLINE void each(Visit visit) const {
    for (int index = 0; index * kWidth < channels; ++index)
      visit(Access::Spot{pixel * channels + index * kWidth, lanes(index), kAheadElements, pixel}, index);
  }

  MICONV_INLINE S sum(Wide v) const {
    for (int half = kWidth / 2; half; half /= 2)
      for (int i = 0; i < half; ++i) v[i] += v[i + half];
    return v[0];
  }

  MICONV_INLINE Wide gain(int index) const { return gains[index]; }
  MICONV_INLINE Wide shift(int index) const { return shifts[index]; }

  MICONV_INLINE void add(int field, int index, Wide v) const {
    S* at = partials + field * channels + index * kWidth;
    store(at, load(at, lanes(index)) + v, lanes(index));
  }

  MICONV_INLINE int lanes(int index) const { return std::min(kWidth, channels - index * kWidth); }
};

Step pixel_norm(const Arguments& arguments) {
  return [bind = PixelNorm<Access>::prepare(arguments), x = arguments.view("x"),
          teams = arguments.integer("teams"), partials = arguments.view("partials")](const Call& call) {
    const PixelNorm<Access> norm{bind(call)};
    const int channels = int(x.size[1]);
    const int64_t pixels = x.numel() / channels;
    if (norm.result && !norm.result.gap)
      prefer_huge_pages(norm.result.data, x.numel() * sizeof *norm.result.data);
    std::vector<Wide> gains(ceil_div(channels, kWidth)), shifts(gains.size());
    for (int c = 0; c < channels; ++c) {
      const Affine<S> line = norm.constants(c);
      gains[c / kWidth][c % kWidth] = line.scale, shifts[c / kWidth][c % kWidth] = line.shift;
    }
    call.parallel_for(teams, ceil_div(kGrainElements * teams, x.numel()),
                      [&, norm](int64_t begin, int64_t end) {
                        for (int64_t index = begin; index < end; ++index) {
                          S* row = norm.dy ? partials.data<S>(call) + 2 * index * channels : nullptr;
                          if (row) std::fill_n(row, 2 * channels, S(0));
                          for (int64_t pixel = pixels * index / teams, stop = pixels * (index + 1) / teams;
                               pixel < stop; ++pixel) {
                            const Team team{pixel, channels, gains.data(), shifts.data(), row};
                            row ? norm.backward(team) : norm.forward(team);
                          }
                        }
                      });
  };
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { kernels["pixel_norm"] = miconv::pixel_norm; }
