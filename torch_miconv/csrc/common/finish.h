// The finishing pass: the whole rich epilogue over a tensor, and the moments of what it stores. It completes
// a solver whose own store cannot. cpu/sample_walk.h and gpu/common/sample_walk.h run it, sample by sample.
#pragma once

#include "common/norm.h"
#include "common/rich_epilogue.h"
#include "common/statistics.h"

namespace miconv {

// A sample is [rows, columns] of vectors. In `planes` a column is a channel and a row is a vector of pixels;
// otherwise a row is a pixel. A task takes one tile of the columns and one chunk of the rows, and leaves a
// row of moments for its channels.
struct SampleTiling {
  int64_t samples, channels, pixels, rows;
  int tile_columns, tiles, chunks;
  bool planes;

  explicit SampleTiling(const Arguments& arguments)
      : rows(arguments.integer("rows")),
        tile_columns(int(arguments.integer("tile_columns"))),
        tiles(int(arguments.integer("tiles"))),
        chunks(int(arguments.integer("chunks"))),
        planes(arguments.integer("planes")) {
    const View x = arguments.view("x");
    samples = x.size[0], channels = x.size[1], pixels = x.size[2] * x.size[3] * x.size[4];
  }

  int64_t tasks() const { return samples * chunks * tiles; }

  // The row and the channel must exist.
  MICONV_INLINE Site site(int64_t sample, int64_t channel, int64_t row, int lanes) const {
    const int64_t pixel = planes ? row * lanes : row, left = planes ? pixels - pixel : channels - channel;
    return {sample, channel, pixel, left < lanes ? int(left) : lanes};
  }
};

template <class Access, bool kMoments>
struct FinishPass {
  using T = typename Access::Element;
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Tally = std::conditional_t<kMoments, MomentsTally<Access>, NoTally>;
  static constexpr int kConstants = kNormConstants;
  struct Loaded {
    typename Access::Raw x, residual, second_residual;
  };

  Norm<S> norm;
  RichParts<T, S> parts;
  Slice<T> x;
  uint8_t* mask;  // as in NormalizePass, for channels-last pixels of whole vectors
  int64_t channels, pixels;

  MICONV_INLINE Loaded load(const Site& site) const {
    return {Access::fetch_any(x, site), Access::fetch_any(parts.residual, site),
            Access::fetch_any(parts.second_residual, site)};
  }

  MICONV_INLINE void visit(const Site& site, const Loaded& in, const Constants<Vector, kConstants>& constants,
                           Tally& tally) const {
    apply_epilogue(
        parts.recipe(norm, [](S value) MICONV_LAMBDA { return Access::splat(value); }), Access::widen(in.x),
        affine_of<Access>(norm, constants),
        [&](bool second) MICONV_LAMBDA { return Access::widen(second ? in.second_residual : in.residual); },
        [&](Vector v, bool second) MICONV_LAMBDA {
          if constexpr (Access::kMasks) {
            if (mask && !second)
              mask[((site.sample * pixels + site.pixel) * channels + site.channel) / Access::kLanes] =
                  Access::open_lanes(v);
          }
          return map_activation<Access>(parts.activation(norm, second), Value{}, v, v, constants);
        },
        [&](int stage, Vector v) MICONV_LAMBDA {
          if (parts.output(stage).data) Access::put(parts.output(stage), site, v);
          if constexpr (kMoments) {
            if (stage == kResult) tally.add(site, Access::rounded(v));
          }
        });
  }

  static auto prepare(const Arguments& arguments) {
    return [norm = NormArguments(arguments), parts = RichArguments(arguments), x = arguments.view("x"),
            mask = arguments.view("mask"), tiling = SampleTiling(arguments)](const Call& call) {
      return FinishPass{
          norm.bind<S>(call),       parts.bind<T, S>(call), Slice<T>::of(x, call, tiling.planes),
          mask.data<uint8_t>(call), tiling.channels,        tiling.pixels};
    };
  }
};

// What a rich unit has beside the kernels of norm.h. Its activation_gradient leaves two more sums, for alpha
// and beta.
template <class Walk, class SampleWalk, class T>
void add_rich_kernels(Kernels& kernels) {
  kernels["finish"] = [](const Arguments& arguments) {
    return arguments.has("moments") ? SampleWalk::template pass<T, true>(arguments)
                                    : SampleWalk::template pass<T, false>(arguments);
  };
  kernels["finish_sums"] = Walk::template finisher<FinishSums<Accumulator<T>, 4>>;
}

}  // namespace miconv
