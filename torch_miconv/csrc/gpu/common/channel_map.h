// What a prologue does to one channel of one sample. gpu/merged/fold.cu writes them, as [samples, channels].
#pragma once

#include "common/epilogue.h"

namespace miconv {

struct alignas(16) ChannelMap {
  Affine<float> affine;  // halved before a SiLU
  float slope;           // of a leaky ReLU, which stands for no activation too
};

}  // namespace miconv
