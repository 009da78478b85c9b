// Per-channel moments and sums on a GPU.
#include "common/sample_statistics.h"
#include "gpu/common/channel_walk.h"

namespace miconv {
namespace {

template <class Finisher>
struct GroupJob {
  Finisher finisher;
  int team_bits;
};

// A team of neighbouring threads shares a group's channels, to read them and to write them.
template <class Finisher>
__global__ void __launch_bounds__(kWalkThreads, kMaySpill ? 4 : 2)
    group_finish_kernel(const GroupJob<Finisher> job) {
  const Finisher& finisher = job.finisher;
  const GroupLayout& layout = finisher.layout;
  const int size = 1 << job.team_bits, rank = threadIdx.x & (size - 1);
  const int64_t wanted = (int64_t(blockIdx.x) * kWalkThreads + threadIdx.x) >> job.team_bits;
  const int64_t group = wanted < layout.channels ? wanted : 0, rows = group == wanted ? layout.rows : 0;
  const GroupLayout::Place first = layout.at(group, 0, 0);
  await_previous_kernel();

  const auto context = finisher.context(group);
  typename Finisher::Total total{};
#pragma unroll 1
  for (int64_t row = rank; row < rows; row += size)
    total = total + finisher.read({first.channel + row, first.sample}, context);
  total = team_total<double>(total, size);
  if (size > 32) {
    __shared__ typename Finisher::Total totals[kWalkThreads / 32];
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = total;
    __syncthreads();
    total = {};
    for (int i = 0; i < size / 32; ++i) total = total + totals[(threadIdx.x - rank) / 32 + i];
  }
#pragma unroll 1
  for (int64_t row = rank; row < rows; row += size)
    finisher.write_row({first.channel + row, first.sample}, total, context);
}

struct GpuGroupWalk {
  template <class Finisher>
  static Step finisher(const Arguments& arguments) {
    const GroupLayout layout(arguments);
    int bits = 0;
    while (1 << bits < std::min<int64_t>(layout.rows, kWalkThreads)) ++bits;
    const Grid grid{dim3(unsigned(ceil_div(layout.channels, kWalkThreads >> bits))), dim3(kWalkThreads)};
    return [bind = Finisher::prepare(arguments), bits, grid](const Call& call) {
      launch(call, group_finish_kernel<Finisher>, grid, GroupJob<Finisher>{bind(call), bits});
    };
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  miconv::add_statistics_kernels<miconv::GpuWalk>(kernels);
  miconv::add_sample_kernels<miconv::GpuWalk, miconv::GpuGroupWalk>(kernels);
}
