// Runs a pass of common/channel_pass.h over the planes of a contiguous tensor. channel_walk.py plans the
// walk.
//
// A team of up to 32 threads takes one piece of one plane, and leaves one partial. The aligned vectors within
// the piece move whole, and the elements at its two ends singly.
#pragma once

#include "common/statistics.h"
#include "gpu/common/divisor.h"
#include "gpu/common/stream.h"

namespace miconv {

// One thread's tallies, of its vectors and of its single elements, as one partial.
template <class Access, class Single, int count>
MICONV_INLINE auto merged(const SumTally<Access, count>& tally, const SumTally<Single, count>& ends) {
  auto total = ends.lane(0);
#pragma unroll
  for (int lane = 0; lane < Access::kLanes; ++lane) total = total + tally.lane(lane);
  return total;
}

template <class Access, class Single>
MICONV_INLINE auto merged(const MomentsTally<Access>& tally, const MomentsTally<Single>& ends) {
  using S = typename Access::S;
  const S anchor = tally.count[0] > 0 ? tally.first[0] : ends.first[0];
  S count = 0, sum = 0, squares = 0;
  const auto add = [&](const auto& from, int lane) {
    const S gap = from.first[lane] - anchor, moved = from.sum[lane] + from.count[0] * gap;
    count += from.count[0], sum += moved, squares += from.squares[lane] + gap * (from.sum[lane] + moved);
  };
#pragma unroll
  for (int lane = 0; lane < Access::kLanes; ++lane) add(tally, lane);
  add(ends, 0);
  return AnchoredMoments<S>{anchor, Moments<S>::around(0, count, sum, squares)};
}

struct PlaneTiling {
  int64_t inner;
  int piece, tasks, team_bits;
  Divisor pieces, channels;
  bool apart, backwards;
};

template <class Pass, class EndPass, class S>
struct PlaneJob {
  Pass pass;
  EndPass end_pass;
  PlaneTiling tiling;
  S* partials;
};

// Blocks to a multiprocessor. A team's work is short, so more threads gain more than more loads for each.
template <class Access>
constexpr bool kRoomForThree = kMaySpill && !kRich && sizeof(typename Access::Element) == 2;

template <class Pass, class EndPass, class Access>
__global__ void __launch_bounds__(kWalkThreads, kRoomForThree<Access> ? 3 : 2)
    plane_pass_kernel(const PlaneJob<Pass, EndPass, typename Access::S> job) {
  using S = typename Access::S;
  constexpr int lanes = Access::kLanes;
  const PlaneTiling& tiling = job.tiling;
  const int size = 1 << tiling.team_bits, rank = threadIdx.x & (size - 1);
  const int block = tiling.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int task = block * (kWalkThreads >> tiling.team_bits) + (threadIdx.x >> tiling.team_bits);
  const bool active = task < tiling.tasks;  // an idle team still takes part in its warp's shuffles
  int plane = active ? task : 0;
  const int piece = tiling.pieces.peel(plane);
  int sample = plane;
  const int channel = tiling.channels.peel(sample);
  const int64_t offset = int64_t(piece) * tiling.piece, begin = plane * tiling.inner + offset;
  const int count = !active                                ? 0
                    : tiling.inner - offset < tiling.piece ? int(tiling.inner - offset)
                                                           : tiling.piece;
  const int head = min(count, int(-begin & (lanes - 1))), vectors = unsigned(count - head) / lanes;
  await_previous_kernel();

  const auto spot_of = [](int64_t vector) { return vector; };
  Stream<Pass, kRoomForThree<Access> && Pass::kStreams != 1 ? 6 : 8> stream(
      job.pass, uint64_t(begin + head) / lanes + rank, size, (vectors + size - 1 - rank) >> tiling.team_bits,
      spot_of);
  const auto scalars = job.pass.constants(channel, tiling.apart ? sample : 0);
  Constants<typename Access::Vector, Pass::kConstants> constants{};
  Constants<Lanes<S, 1>, Pass::kConstants> end_constants{};
  for (int i = 0; i < Pass::kConstants; ++i)
    constants.values[i] = Access::splat(scalars.values[i]), end_constants.values[i] = {scalars.values[i]};

  typename Pass::Tally tally{};
  stream.drain(job.pass, constants, tally, spot_of);
  typename EndPass::Tally end_tally{};
#pragma unroll 1
  for (int i = rank; i < count - vectors * lanes; i += size) {
    const int64_t spot = begin + (i < head ? i : i + vectors * lanes);
    job.end_pass.visit(spot, job.end_pass.load(spot), end_constants, end_tally);
  }

  if constexpr (kTallies<Pass>) {
    if (!job.partials) return;
    // The threads that met nothing are a team's last, so its first thread adds in the order that moments
    // need.
    const auto total = team_total<S>(merged(tally, end_tally), size);
    const int64_t row = int64_t(sample) * tiling.pieces.value + piece;
    if (active && rank == 0) write_partial(total, job.partials, row, channel, tiling.channels.value);
  }
}

template <template <class> class PassOver, class T>
Step plane_pass(const Arguments& arguments) {
  using Access = GpuAccess<T, kAccessBytes / sizeof(T)>;
  using Pass = PassOver<Access>;
  using EndPass = PassOver<GpuAccess<T, 1>>;
  using S = typename Access::S;
  const auto small = [&](const char* name) { return int(arguments.integer(name)); };
  const PlaneTiling tiling{arguments.integer("inner"),
                           small("piece"),
                           small("planes") * small("pieces"),
                           __builtin_ctz(small("team_size")),
                           Divisor(small("pieces")),
                           Divisor(small("channels")),
                           small("samples") > 1,
                           small("backwards") != 0};
  const Grid grid{dim3(ceil_div(tiling.tasks, kWalkThreads >> tiling.team_bits)), dim3(kWalkThreads)};
  return [=, bind = Pass::prepare(arguments), bind_ends = EndPass::prepare(arguments),
          partials = arguments.view("partials")](const Call& call) {
    launch(call, plane_pass_kernel<Pass, EndPass, Access>, grid,
           PlaneJob<Pass, EndPass, S>{Pass{bind(call)}, EndPass{bind_ends(call)}, tiling,
                                      partials.data<S>(call)});
  };
}

}  // namespace miconv
