// Max pooling on the CPU: the threads share out the rows that are written.
#include "common/pool.h"

#include "cpu/access.h"
#include "cpu/pages.h"

namespace miconv {
namespace {

constexpr int64_t kGrainElements = 8192, kAheadElements = 512;

struct RowWalk {
  template <template <class, int> class JobOver, class T, int window>
  static Step over(const PoolArguments& pool) {
    using Access = CpuAccess<T>;
    using Job = JobOver<Access, window>;
    const View& written = Job::kWritesPooled ? pool.pooled : pool.image;
    return [pool, written, height = int(written.size[3]), width = int(written.size[4])](const Call& call) {
      prefer_huge_pages(written.data(call), written.numel() * sizeof(T));
      const int64_t grain = ceil_div(kGrainElements, width * pool.shape.channels);
      call.parallel_for(pool.shape.batch * height, grain, [=, &call](int begin, int end) {
        const PoolTensors<T> tensors = pool.bind<T>(call);
        const int channels = tensors.shape.channels;
        for (int row = begin; row < end; ++row) {
          for (int n = row / height, h = row % height, w = 0; w < width; ++w) {
            const Job job(tensors.shape, n, h, w);
            for (int first = 0; first < channels; first += Access::kLanes) {
              const int lanes = std::min(Access::kLanes, channels - first);
              job(tensors, [=](int64_t pixel, int pitch) {
                return typename Access::Spot{pixel * pitch + first, lanes, kAheadElements};
              });
            }
          }
        }
      });
    };
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { miconv::add_pool_kernels<miconv::RowWalk>(kernels); }
