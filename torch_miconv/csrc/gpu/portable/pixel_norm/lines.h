// The gain and the shift of each channel.
#pragma once

#include "common/pixel_norm.h"
#include "gpu/common/access.h"

namespace miconv::pixel_norm {

// A block calls put(channel, its Affine) for `count` channels. Those past the tensor's get zeros.
template <class S, class Put>
MICONV_INLINE void each_line(const Epilogue<S>& epilogue, int channels, int count, Put put) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * blockDim.x) {
    ChannelVector::Pending scales[kBatch], shifts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int channel = min(first + i * int(blockDim.x), channels - 1);
      scales[i] = epilogue.scale.request(channel, 0), shifts[i] = epilogue.shift.request(channel, 0);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int channel = first + i * blockDim.x;
      if (channel >= count) break;
      const Affine<S> line{epilogue.conv_scale * epilogue.scale.receive(scales[i], S(1)) * epilogue.gain,
                           epilogue.shift.receive(shifts[i], S(0)) * epilogue.gain + epilogue.offset};
      put(channel, channel < channels ? line : Affine<S>{});
    }
  }
}

}  // namespace miconv::pixel_norm
