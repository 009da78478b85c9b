// Max pooling on a GPU: a thread for each vector that is written.
#include "common/pool.h"
#include "gpu/common/access.h"
#include "gpu/common/divisor.h"

namespace miconv {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
// One instruction compares two 16-bit values as they lie.
template <class T>
struct Maximum<GpuAccess<T, 8>> {
  uint4 best;

  MICONV_INLINE void add(uint4 v) {
    best = {larger(best.x, v.x), larger(best.y, v.y), larger(best.z, v.z), larger(best.w, v.w)};
  }
  MICONV_INLINE auto values() const { return GpuAccess<T, 8>::widen(best); }

  static MICONV_INLINE uint32_t larger(uint32_t a, uint32_t b) {
    if constexpr (std::is_same_v<T, Half>) {
      asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }
};
#endif

namespace {

constexpr int kThreads = 256;

template <class T>
struct Parameters {
  PoolTensors<T> tensors;
  Divisor vectors, width, height;
  int count;
};

template <class Job, class T>
__global__ void __launch_bounds__(kThreads) max_pool_kernel(const Parameters<T> given) {
  await_previous_kernel();
  int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= given.count) return;
  const int vector = given.vectors.peel(index), column = given.width.peel(index),
            row = given.height.peel(index);
  const Job job(given.tensors.shape, index, row, column);
  job(given.tensors, [&](int pixel, unsigned pitch) {
    return int(pixel * (pitch * unsigned(sizeof(T)) / kAccessBytes)) + vector;
  });
}

struct VectorWalk {
  template <template <class, int> class JobOver, class T, int window>
  static Step over(const PoolArguments& pool) {
    using Access = GpuAccess<T, kAccessBytes / sizeof(T)>;
    using Job = JobOver<Access, window>;
    const View& written = Job::kWritesPooled ? pool.pooled : pool.image;
    const Divisor vectors(written.size[1] / Access::kLanes), width(written.size[4]), height(written.size[3]);
    const int count = int(written.numel() / Access::kLanes);
    return [=](const Call& call) {
      launch(call, max_pool_kernel<Job, T>, {dim3(ceil_div(count, kThreads)), dim3(kThreads)},
             Parameters<T>{pool.bind<T>(call), vectors, width, height, count});
    };
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { miconv::add_pool_kernels<miconv::VectorWalk>(kernels); }
