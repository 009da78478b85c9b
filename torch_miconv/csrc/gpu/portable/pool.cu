// Max pooling on a GPU: a thread for each vector that is written.
#include "common/pool.h"
#include "gpu/common/access.h"
#include "gpu/common/divisor.h"

namespace miconv {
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
