// Included ahead of every source in a build for an AMD card.
#pragma once

#include <hip/hip_runtime.h>

// CUDA reads the second bound as blocks to a multiprocessor. HIP reads it as waves to a SIMD unit, which
// leaves the kernels a third or a half of the registers that they were written for.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
