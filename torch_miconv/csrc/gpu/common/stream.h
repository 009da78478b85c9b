// One thread's evenly spaced vectors in a pass of common/channel_pass.h.
#pragma once

#include "common/channel_pass.h"
#include "gpu/common/access.h"

namespace miconv {

constexpr int kWalkThreads = 256;  // as in channel_walk.py

// It keeps about kLoads loads in flight. The first start as it is made, ahead of the pass's constants.
// spot_of(vector) gives the pass's Spot.
template <class Pass, int kLoads = 8>
class Stream {
 public:
  template <class SpotOf>
  MICONV_INLINE Stream(const Pass& pass, int64_t first, int64_t step, int count, SpotOf spot_of)
      : at_(first), step_(step), left_(count) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) loaded_[i] = load(pass, i, spot_of);
  }

  template <class Constants, class SpotOf>
  MICONV_INLINE void drain(const Pass& pass, const Constants& constants, typename Pass::Tally& tally,
                           SpotOf spot_of) {
    for (; left_ > 0; left_ -= kDepth, at_ += kDepth * step_) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        if (i < left_) pass.visit(spot_of(at_ + i * step_), loaded_[i], constants, tally);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) loaded_[i] = load(pass, kDepth + i, spot_of);
    }
  }

 private:
  using Loaded = typename Pass::Loaded;
  static constexpr int kDepth = (kLoads + kMaySpill * (Pass::kStreams - 1)) / Pass::kStreams;

  template <class SpotOf>
  MICONV_INLINE Loaded load(const Pass& pass, int ahead, SpotOf spot_of) const {
    return ahead < left_ ? pass.load(spot_of(at_ + ahead * step_)) : Loaded{};
  }

  int64_t at_, step_;
  int left_;
  Loaded loaded_[kDepth];
};

}  // namespace miconv
