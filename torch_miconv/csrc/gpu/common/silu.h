// SiLU in two instructions, for a result of 16 bits whose affine map can take a factor of a half.
#pragma once

#include "common/activation.h"

namespace miconv {

MICONV_INLINE float silu_of_twice(float half) {
#if defined(__CUDA_ARCH__)
  float t;
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(half));
  return fmaf(half, t, half);
#else
  return Activate<Activation::silu, float>{}(2 * half);
#endif
}

}  // namespace miconv
