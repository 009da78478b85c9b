// Norms over the channels on a GPU, for one element type. A team is up to 32 neighbouring threads, and teams
// take pixels in turn.
#include "common/pixel_norm.h"
#include "gpu/common/access.h"
#include "gpu/common/pack.h"

namespace miconv {
namespace {

constexpr int kThreads = 256;  // as in passes/pixel_norm.py

template <class Access>
struct Team {
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  static constexpr int kPiece = Access::kLanes == 1 ? 1 : kAccessBytes / sizeof(S);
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
#pragma unroll
    for (int mask = 16; mask; mask /= 2)
      if (mask < size) total += shuffle_xor(total, mask);
    return total;
  }

  // The table is [2, a vector's pieces, vectors], so that neighbouring threads read neighbouring banks.
  MICONV_INLINE int place(int row, int index, int lane) const {
    return ((row * Access::kLanes + lane) / kPiece * vectors + index) * kPiece + lane % kPiece;
  }
  MICONV_INLINE Vector constant(int row, int index) const {
    Vector v;
#pragma unroll
    for (int lane = 0; lane < Access::kLanes; lane += kPiece) {
      const Pack<S, kPiece> piece = Pack<S, kPiece>::of(table + place(row, index, lane));
      for (int i = 0; i < kPiece; ++i) v.values[lane + i] = piece.at[i];
    }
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

// In a forward pass over pixels of at most kHeld vectors a thread, each is read once and held in registers.
constexpr int kHeld = 4;  // as in passes/pixel_norm.py

template <class T, int lanes>
struct HeldAccess : GpuAccess<T, lanes> {
  struct Spot {
    int64_t vector;
    uint4 held;

    MICONV_INLINE operator int64_t() const { return vector; }
  };

  static MICONV_INLINE uint4 fetch(const T*, const Spot& spot) { return spot.held; }
};

template <class Access>
struct HoldingTeam : Team<Access> {
  uint4 held[kHeld];

  MICONV_INLINE void load(const typename Access::Element* x) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (const int index = this->rank + i * this->size; this->active && index < this->vectors)
        held[i] = reinterpret_cast<const uint4*>(x)[this->first + index];
  }

  template <class Visit>
  MICONV_INLINE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (const int index = this->rank + i * this->size; this->active && index < this->vectors)
        visit({this->first + index, held[i]}, index);
  }
};

template <class Access>
struct Job {
  PixelNorm<Access> norm;
  int64_t pixels;
  int team_size, vectors;
  typename Access::S* partials;
};

enum class Mode { forward, holding, backward };

template <class Access, Mode mode>
__global__ void __launch_bounds__(kThreads, mode == Mode::holding && kMaySpill ? 3 : 1)
    pixel_norm_kernel(const Job<Access> job) {
  using S = typename Access::S;
  extern __shared__ float4 shared[];
  S* table = reinterpret_cast<S*>(shared);
  const int channels = job.vectors * Access::kLanes, per_block = kThreads / job.team_size;
  const int own = threadIdx.x / job.team_size;
  const int64_t first = int64_t(blockIdx.x) * per_block;
  Team<Access> team{0, int(threadIdx.x) % job.team_size, job.team_size, job.vectors, true, table, nullptr};
  const auto move_to = [&](Team<Access>& it, int64_t pixel) {
    it.first = (pixel + own) * job.vectors, it.active = pixel + own < job.pixels;
  };
  await_previous_kernel();

  HoldingTeam<Access> next{team};
  if constexpr (mode == Mode::holding) move_to(next, first), next.load(job.norm.x);
  for (int c = threadIdx.x; c < channels; c += kThreads) {
    const Affine<S> line = job.norm.constants(c);
    const int at = team.place(0, c / Access::kLanes, c % Access::kLanes);
    table[at] = line.scale, table[channels + at] = line.shift;
  }
  __syncthreads();
  if constexpr (mode == Mode::backward) {
    team.partials = job.partials + 2 * (first + own) * channels;
    team.each([&](int64_t, int index) { team.partial(0, index) = team.partial(1, index) = {}; });
  }
  const int64_t step = int64_t(gridDim.x) * per_block;
  for (int64_t pixel = first; pixel < job.pixels; pixel += step) {
    move_to(team, pixel);
    if constexpr (mode == Mode::backward) {
      job.norm.backward(team);
    } else if constexpr (mode == Mode::forward) {
      job.norm.forward(team);
    } else {
      const HoldingTeam<Access> now = next;
      move_to(next, pixel + step), next.load(job.norm.x);
      job.norm.forward(now);
    }
  }
}

template <class Access, Mode mode>
Step pixel_norm(const Arguments& arguments) {
  using S = typename Access::S;
  const View x = arguments.view("x");
  const int team_size = int(arguments.integer("team_size")), channels = int(x.size[1]);
  const Grid grid{dim3(unsigned(arguments.integer("teams") * team_size / kThreads)), dim3(kThreads),
                  2 * channels * sizeof(S)};
  return [=, bind = PixelNorm<Access>::prepare(arguments),
          partials = arguments.view("partials")](const Call& call) {
    launch(call, pixel_norm_kernel<Access, mode>, grid,
           Job<Access>{bind(call), x.numel() / channels, team_size, channels / Access::kLanes,
                       partials.data<S>(call)});
  };
}

template <int lanes>
Step in_either_direction(const Arguments& arguments) {
  using Access = GpuAccess<MICONV_ELEMENT, lanes>;
  return arguments.has("dy") ? pixel_norm<Access, Mode::backward>(arguments)
                             : pixel_norm<Access, Mode::forward>(arguments);
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["pixel_norm"] = [](const Arguments& arguments) {
    constexpr int kLanes = kAccessBytes / sizeof(MICONV_ELEMENT);
    if (arguments.integer("holds"))
      return pixel_norm<HeldAccess<MICONV_ELEMENT, kLanes>, Mode::holding>(arguments);
    return arguments.integer("lanes") == 1 ? in_either_direction<1>(arguments)
                                           : in_either_direction<kLanes>(arguments);
  };
}
