// Max pooling on the CPU: the threads share out the rows that are written.
#include "common/pool.h"

#include "cpu/access.h"

namespace miconv {
namespace {

constexpr int64_t kGrainElements = 8192, kAheadElements = 512;

struct RowWalk {
  template <template <class, int> class JobOver, class T, int window>
  static Step over(const PoolArguments& pool) {
    using Access = CpuAccess<T>;
    using Job = JobOver<Access, window>;
    const View& written = Job::kWritesPooled ? pool.pooled : pool.image;
    return [pool, height = int(written.size[3]), width = int(written.size[4])](const Call& call) {
      const int channels = pool.shape.channels;
      const int64_t grain = ceil_div(kGrainElements, width * channels);
      call.parallel_for(pool.shape.batch * height, grain, [&](int begin, int end) {
        const Job job{pool.bind<T>(call)};
        for (int row = begin; row < end; ++row)
          for (int column = 0; column < width; ++column)
            for (int first = 0; first < channels; first += Access::kLanes)
              job(row / height, row % height, column, [=](int64_t pixel) {
                return typename Access::Spot{pixel * channels + first,
                                             std::min(Access::kLanes, channels - first), kAheadElements};
              });
      });
    };
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["max_pool"] = pool_step<RowWalk, MaxPool>;
  kernels["max_pool_gradient"] = pool_step<RowWalk, MaxPoolGradient>;
}
