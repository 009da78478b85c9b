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
    return sum(total);
  }
  MICONV_INLINE S sum(S total) const {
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

// Where a thread has at most kMostHeld vectors of a pixel, each is read once and held in registers.
constexpr int kMostHeld = 4;  // as in passes/pixel_norm.py

template <class T, int lanes>
struct HeldAccess : GpuAccess<T, lanes> {
  struct Spot {
    int64_t vector;
    uint4 held;

    MICONV_INLINE operator int64_t() const { return vector; }
  };

  static MICONV_INLINE uint4 fetch(const T*, const Spot& spot) { return spot.held; }
};

template <class Access, int kHeld>
struct HoldingTeam : Team<Access> {
  uint4 held[kHeld];

  // Calls visit(a vector's place in `held`, its index in the pixel).
  template <class Visit>
  MICONV_INLINE void each_slot(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (const int index = this->rank + i * this->size; this->active && index < this->vectors)
        visit(i, index);
  }

  MICONV_INLINE void load(const typename Access::Element* x) {
    each_slot([&](int i, int index) { held[i] = reinterpret_cast<const uint4*>(x)[this->first + index]; });
  }

  template <class Visit>
  MICONV_INLINE void each(Visit visit) const {
    each_slot([&](int i, int index) { visit({this->first + index, held[i]}, index); });
  }
};

// PixelNorm::backward for a held pixel. The partials stay in registers too, and a thread block has one row.
template <class Access, int kHeld>
struct HeldBackward {
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Holder = HoldingTeam<Access, kHeld>;
  Vector sums[2][kHeld] = {};

  MICONV_INLINE void take(const PixelNorm<Access>& norm, const Holder& x, const Holder& dy) {
    const auto w = norm.whitening(x);
    const auto white_of = [&](int i) { return (Access::widen(x.held[i]) - w.mean) * w.inverse; };
    S level = 0, slope = 0;
    Vector scaled[kHeld];
    x.each_slot([&](int i, int index) {
      const Vector t = Access::map(norm.epilogue.activation, Gradient<false>{},
                                   white_of(i) * x.gain(index) + x.shift(index), Access::widen(dy.held[i]));
      const Vector white = white_of(i);
      sums[0][i] = sums[0][i] + t, sums[1][i] = sums[1][i] + t * white;
      scaled[i] = t * x.gain(index);
#pragma unroll
      for (int lane = 0; lane < Access::kLanes; ++lane)
        level += scaled[i][lane], slope += scaled[i][lane] * white[lane];
    });
    if (!norm.result) return;
    const Vector levels = Access::splat(norm.kind == PixelKind::layer ? x.sum(level) * norm.each : 0),
                 slopes = Access::splat(x.sum(slope) * w.share);
    x.each_slot([&](int i, int index) {
      Access::put(norm.result, x.first + index, (scaled[i] - levels - slopes * white_of(i)) * w.inverse);
    });
  }

  // The teams add their sums in a fixed order: by shuffles within 32 threads, and then those in turn.
  MICONV_INLINE void finish(Holder team, S* shared, S* row) {
#pragma unroll 1
    for (int mask = team.size; mask < 32; mask *= 2)
#pragma unroll
      for (int i = 0; i < 2 * kHeld * Access::kLanes; ++i) {
        S& value = sums[i % 2][i / 2 % kHeld].values[i / 2 / kHeld];
        value += shuffle_xor(value, mask);
      }
    team.partials = shared;
#pragma unroll 1
    for (int turn = 0; turn < kThreads / 32; ++turn) {
      __syncthreads();
      team.active = threadIdx.x - turn * 32 < team.size;
      team.each_slot([&](int i, int index) {
        for (int field = 0; field < 2; ++field)
          team.partial(field, index) = turn ? team.partial(field, index) + sums[field][i] : sums[field][i];
      });
    }
    __syncthreads();
    for (int i = threadIdx.x; i < 2 * team.vectors * Access::kLanes; i += kThreads) row[i] = shared[i];
  }
};

template <class Access>
struct Job {
  PixelNorm<Access> norm;
  int64_t pixels;
  int team_size, vectors;
  typename Access::S* partials;
};

constexpr int least_blocks(bool backward, int held) {
  return !held || !kMaySpill ? 1 : backward ? kMostHeld / held : 3;
}

// With kHeld at zero, each sweep reads the pixel again.
template <class Access, bool kBackward, int kHeld>
__global__ void __launch_bounds__(kThreads, least_blocks(kBackward, kHeld))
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

  HoldingTeam<Access, kHeld + !kHeld> next_x{team}, next_dy{team};
  const auto load = [&](int64_t pixel) {
    move_to(next_x, pixel), next_x.load(job.norm.x);
    if constexpr (kBackward) move_to(next_dy, pixel), next_dy.load(job.norm.dy);
  };
  if constexpr (kHeld > 0) load(first);
  for (int c = threadIdx.x; c < channels; c += kThreads) {
    const Affine<S> line = job.norm.constants(c);
    const int at = team.place(0, c / Access::kLanes, c % Access::kLanes);
    table[at] = line.scale, table[channels + at] = line.shift;
  }
  __syncthreads();
  if constexpr (kBackward && !kHeld) {
    team.partials = job.partials + 2 * (first + own) * channels;
    team.each([&](int64_t, int index) { team.partial(0, index) = team.partial(1, index) = {}; });
  }
  [[maybe_unused]] HeldBackward<Access, kHeld + !kHeld> backward;
  const int64_t step = int64_t(gridDim.x) * per_block;
  for (int64_t pixel = first; pixel < job.pixels; pixel += step) {
    if constexpr (kHeld > 0) {
      const auto x = next_x, dy = next_dy;
      load(pixel + step);
      kBackward ? backward.take(job.norm, x, dy) : job.norm.forward(x);
    } else {
      move_to(team, pixel);
      kBackward ? job.norm.backward(team) : job.norm.forward(team);
    }
  }
  if constexpr (kBackward && kHeld > 0)
    backward.finish(next_x, table, job.partials + int64_t(blockIdx.x) * 2 * channels);
}

template <class Access, bool kBackward, int kHeld>
Step pixel_norm(const Arguments& arguments) {
  using S = typename Access::S;
  const View x = arguments.view("x");
  const int team_size = int(arguments.integer("team_size")), channels = int(x.size[1]);
  const Grid grid{dim3(unsigned(arguments.integer("teams") * team_size / kThreads)), dim3(kThreads),
                  2 * channels * sizeof(S)};
  return [=, bind = PixelNorm<Access>::prepare(arguments),
          partials = arguments.view("partials")](const Call& call) {
    launch(call, pixel_norm_kernel<Access, kBackward, kHeld>, grid,
           Job<Access>{bind(call), x.numel() / channels, team_size, channels / Access::kLanes,
                       partials.data<S>(call)});
  };
}

template <bool kBackward>
Step in_direction(const Arguments& arguments) {
  using T = MICONV_ELEMENT;
  constexpr int kLanes = kAccessBytes / sizeof(T);
  const int64_t held = arguments.integer("held");
  if constexpr (kBackward)
    if (held == kMostHeld / 2) return pixel_norm<HeldAccess<T, kLanes>, true, kMostHeld / 2>(arguments);
  if (held) return pixel_norm<HeldAccess<T, kLanes>, kBackward, kMostHeld>(arguments);
  return arguments.integer("lanes") == 1 ? pixel_norm<GpuAccess<T, 1>, kBackward, 0>(arguments)
                                         : pixel_norm<GpuAccess<T, kLanes>, kBackward, 0>(arguments);
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  kernels["pixel_norm"] = [](const miconv::Arguments& arguments) {
    return arguments.has("dy") ? miconv::in_direction<true>(arguments)
                               : miconv::in_direction<false>(arguments);
  };
}
