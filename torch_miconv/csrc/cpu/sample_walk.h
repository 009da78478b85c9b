// Runs the finishing pass of common/finish.h on the CPU. channel_walk.py plans the walk.
#pragma once

#include "common/finish.h"
#include "cpu/access.h"
#include "cpu/pages.h"

namespace miconv {

template <class T>
struct CpuSliceAccess : CpuAccess<T> {
  using Spot = Site;
  using Vector = miconv::Vector<T>;

  static MICONV_INLINE Vector fetch_any(const Slice<T>& from, const Site& site) {
    if (!from.data) return Vector{};
    const T* first = from.at(site);
    return from.lane_stride == 1 ? load(first, site.lanes) : gather(first, from.lane_stride, site.lanes);
  }

  static MICONV_INLINE void put(const Slice<T>& to, const Site& site, Vector v) {
    to.lane_stride == 1 ? store(to.at(site), v, site.lanes)
                        : scatter(to.at(site), to.lane_stride, site.lanes, v);
  }

  static MICONV_INLINE Vector within(const Site& site, Vector v) {
    return CpuAccess<T>::within({0, site.lanes, 0}, v);
  }

  static MICONV_INLINE Vector rounded(Vector v) { return widen_lanes<T>(narrow_lanes<T>(v)); }

 private:
  static MICONV_OUTLINE Vector gather(const T* first, int64_t stride, int lanes) {
    Vector v{};
    for (int i = 0; i < lanes; ++i) v[i] = widen(first[i * stride]);
    return v;
  }

  static MICONV_OUTLINE void scatter(T* first, int64_t stride, int lanes, Vector v) {
    for (int i = 0; i < lanes; ++i) first[i * stride] = narrow<T>(v[i]);
  }
};

class CpuSampleWalk {
 public:
  template <class T, bool kMoments>
  static Step pass(const Arguments& arguments) {
    using Access = CpuSliceAccess<T>;
    std::vector<View> written;
    for (const char* name : {"result", "second_result"}) {
      if (const View view = arguments.view(name); view.slot >= kFirstOutputSlot) written.push_back(view);
    }
    return
        [written, tiling = SampleTiling(arguments), bind = FinishPass<Access, kMoments>::prepare(arguments),
         moments = arguments.view("moments")](const Call& call) {
          for (const View& view : written) prefer_huge_pages(view.data(call), view.numel() * sizeof(T));
          const int64_t grain =
              ceil_div(kGrainElements * tiling.chunks * tiling.tiles, tiling.channels * tiling.pixels);
          call.parallel_for(tiling.tasks(), grain, [&, pass = bind(call)](int64_t begin, int64_t end) {
            for (int64_t task = begin; task < end; ++task)
              run<Access>(pass, tiling, task, moments.data<typename Access::S>(call));
          });
        };
  }

 private:
  static constexpr int64_t kGrainElements = 32768;
  static constexpr int kTileVectors = 64;  // as _CPU_PIECE_VECTORS in channel_walk.py

  template <class Access, class Pass>
  static void run(const Pass pass, const SampleTiling tiling, int64_t task, typename Access::S* moments) {
    constexpr int lanes = Access::kLanes;
    const int64_t moments_row = task / tiling.tiles, sample = moments_row / tiling.chunks,
                  chunk = moments_row % tiling.chunks;
    const int width = tiling.planes ? 1 : lanes;  // of a column, in channels
    const int64_t first = task % tiling.tiles * tiling.tile_columns * width;
    const int channels = int(std::min<int64_t>(tiling.tile_columns * width, tiling.channels - first));
    const int columns = ceil_div(channels, width);
    Constants<typename Access::Vector, Pass::kConstants> table[kTileVectors];
    typename Pass::Tally tallies[kTileVectors];
    std::fill_n(tallies, columns, typename Pass::Tally{});
    for (int c = 0; c < channels; ++c) {
      const auto scalars = pass.norm.constants(first + c, sample);
      for (int i = 0; i < Pass::kConstants; ++i) {
        auto& vector = table[c / width].values[i];
        if (c % width == 0) vector = Access::splat(scalars.values[i]);
        vector[c % width] = scalars.values[i];
      }
    }
    const int64_t stop = tiling.rows * (chunk + 1) / tiling.chunks;
    for (int64_t row = tiling.rows * chunk / tiling.chunks; row < stop; ++row) {
      for (int column = 0; column < columns; ++column) {
        const Site site = tiling.site(sample, first + column * width, row, lanes);
        pass.visit(site, pass.load(site), table[column], tallies[column]);
      }
    }
    if constexpr (kTallies<Pass>) {
      for (int c = 0; c < channels; ++c) {
        auto total = tallies[c / width].lane(c % width);
        for (int lane = 1; tiling.planes && lane < lanes; ++lane) total = total + tallies[c].lane(lane);
        write_partial(total, moments, moments_row, first + c, tiling.channels);
      }
    }
  }
};

}  // namespace miconv
