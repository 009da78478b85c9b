// Norms over the channels on a GPU, for one element type. A team is up to 32 neighbouring threads, and teams
// take pixels in turn.
#include "common/pixel_norm.h"
#include "gpu/common/access.h"

namespace miconv {
namespace {

constexpr int kThreads = 256;  // as in passes/pixel_norm.py

template <class Access>
struct Team {
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  int64_t first;  // the pixel's first vector
  int rank, size, vectors;
  bool active;  // an idle team still takes part in its warp's shuffles
  const S* table;
  S* partials;

  template <class Visit>
  MICONV_INLINE void each(Visit visit) const {
    for (int index = rank; active && index < vectors; index += size) visit(first + index, index);
  }

  MICONV_INLINE S sum(Vector v) const {
    S total = 0;
    for (int i = 0; i < Access::kLanes; ++i) total += v[i];
    for (int mask = size / 2; mask; mask /= 2) total += shuffle_xor(total, mask);
    return total;
  }

  // The table is [2, lanes, vectors], so that neighbouring threads read neighbouring banks.
  MICONV_INLINE Vector constant(int row, int index) const {
    Vector v;
    for (int i = 0; i < Access::kLanes; ++i)
      v.values[i] = table[(row * Access::kLanes + i) * vectors + index];
    return v;
  }
  MICONV_INLINE Vector gain(int index) const { return constant(0, index); }
  MICONV_INLINE Vector shift(int index) const { return constant(1, index); }

  MICONV_INLINE Vector& partial(int field, int index) const {
    return reinterpret_cast<Vector*>(partials)[field * vectors + index];
  }
  MICONV_INLINE void add(int field, int index, Vector v) const {
    partial(field, index) = partial(field, index) + v;
  }
};

template <class Access>
struct Job {
  PixelNorm<Access> norm;
  int64_t pixels;
  int team_size, vectors;
  typename Access::S* partials;
};

template <class Access, bool kBackward>
__global__ void __launch_bounds__(kThreads) pixel_norm_kernel(const Job<Access> job) {
  using S = typename Access::S;
  extern __shared__ double shared[];
  S* table = reinterpret_cast<S*>(shared);
  const int channels = job.vectors * Access::kLanes, per_block = kThreads / job.team_size;
  const int own = threadIdx.x / job.team_size;
  const int64_t first = int64_t(blockIdx.x) * per_block;
  await_previous_kernel();

  for (int c = threadIdx.x; c < channels; c += kThreads) {
    const Affine<S> line = job.norm.constants(c);
    const int at = c % Access::kLanes * job.vectors + c / Access::kLanes;
    table[at] = line.scale, table[channels + at] = line.shift;
  }
  __syncthreads();
  Team<Access> team{0, int(threadIdx.x) % job.team_size, job.team_size, job.vectors, true, table, nullptr};
  if constexpr (kBackward) {
    team.partials = job.partials + 2 * (first + own) * channels;
    team.each([&](int64_t, int index) { team.partial(0, index) = team.partial(1, index) = {}; });
  }
  for (int64_t pixel = first; pixel < job.pixels; pixel += int64_t(gridDim.x) * per_block) {
    team.first = (pixel + own) * job.vectors, team.active = pixel + own < job.pixels;
    if constexpr (kBackward) {
      job.norm.backward(team);
    } else {
      job.norm.forward(team);
    }
  }
}

template <int lanes>
Step pixel_norm(const Arguments& arguments) {
  using Access = GpuAccess<MICONV_ELEMENT, lanes>;
  using S = typename Access::S;
  const View x = arguments.view("x");
  const int team_size = int(arguments.integer("team_size")), channels = int(x.size[1]);
  const Grid grid{dim3(unsigned(arguments.integer("teams") * team_size / kThreads)), dim3(kThreads),
                  2 * channels * sizeof(S)};
  const auto kernel =
      arguments.has("dy") ? pixel_norm_kernel<Access, true> : pixel_norm_kernel<Access, false>;
  return [=, bind = PixelNorm<Access>::prepare(arguments),
          partials = arguments.view("partials")](const Call& call) {
    launch(
        call, kernel, grid,
        Job<Access>{bind(call), x.numel() / channels, team_size, channels / lanes, partials.data<S>(call)});
  };
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["pixel_norm"] = [](const Arguments& arguments) {
    return arguments.integer("lanes") == 1 ? pixel_norm<1>(arguments)
                                           : pixel_norm<kAccessBytes / sizeof(MICONV_ELEMENT)>(arguments);
  };
}
