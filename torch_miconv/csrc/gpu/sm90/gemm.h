// The persistent Hopper GEMM. `Gemm` (Gather or WeightGradient) says what its rows, columns and steps are.
//
// One warp or four feed a ring of stages through TMA, and two or three warpgroups multiply and store. Each
// role waits for the previous kernel on its own, the loaders only once they have their first addresses. The
// tensor cores take TF32 only K-major, so there three more warps transpose an MN-major operand in its stage.
#pragma once

#include "gpu/sm90/cluster.h"
#include "gpu/sm90/store.h"
#include "gpu/sm90/tensor_map.h"

namespace miconv::sm90 {

constexpr int kTransposerWarps = 3;

template <class Gemm, class T>
struct Job {
  CUtensorMap a_map, b_map, result_map;
  Schedule schedule;
  RingPlan ring;
  Gemm gemm;
  Destination<T> to;
};

// Shared memory holds the ring, then the store's buffers, then the barriers.
constexpr int kMaxStages = 12;
template <class Gemm, class Tile>
constexpr int kRingBytes =
    std::min(192, 227 - ceil_div(TileStore<Gemm, Tile>::kSharedBytes + 24 * kMaxStages, 1024)) * 1024;
template <class Gemm, class Tile>
constexpr int kBarriersAt = kRingBytes<Gemm, Tile> + TileStore<Gemm, Tile>::kSharedBytes;
template <class Gemm, class Tile>
constexpr int kSharedBytes = kBarriersAt<Gemm, Tile> + 24 * kMaxStages;

// `resident_steps` is how many steps of B stay resident: all of a tile's, or none.
inline RingPlan plan_ring(int bytes, int a_bytes, int b_bytes, int resident_steps) {
  const int stage_bytes = a_bytes + (resident_steps ? 0 : b_bytes);
  const int stages = std::min(kMaxStages, (bytes - resident_steps * b_bytes) / stage_bytes);
  if (stages < 2 || a_bytes % 1024 || b_bytes % 1024) throw std::logic_error("the ring does not fit");
  return {Divisor(stages), stage_bytes, a_bytes, b_bytes, resident_steps > 0};
}

template <class Gemm, class Tile>
MICONV_INLINE void transpose_stages(const Job<Gemm, float>& job, Ring ring, int warp) {
  const int a_bytes = job.gemm.a_mn_major ? ring.plan.a_bytes : 0;
  for (int item = blockIdx.x; item < job.schedule.items; item += gridDim.x) {
    const int steps = job.schedule.work(job.gemm, item).steps;
    const int bytes = a_bytes + (job.gemm.b_mn_major && ring.loads_b(item) ? ring.plan.b_bytes : 0);
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.landed().wait(ring.lap);
#pragma unroll 1
      for (int at = warp * Tile::kBlockBytes; at < bytes; at += kTransposerWarps * Tile::kBlockBytes)
        transpose_block(at < a_bytes ? ring.a() + at : ring.b(step) + at - a_bytes, threadIdx.x % 32);
      publish_shared();
      __syncwarp();
      if (threadIdx.x % 32 == 0) ring.transposed().arrive();
    }
  }
}

// Two teams multiply in turn, as named barriers 1 and 2 let them.
template <class Tile>
struct Turn {
  int team;

  MICONV_INLINE void await() const {
    if (Tile::kTeams == 2) sync_threads(1 + team, Tile::kConsumerThreads);
  }
  MICONV_INLINE void pass() const {
    if (Tile::kTeams == 2) signal_threads(2 - team, Tile::kConsumerThreads);
  }
};

template <class Tile, bool kAMnMajor, bool kBMnMajor, class Gemm>
MICONV_INLINE void multiply(const Gemm& gemm, const Work& work, Ring& ring, int first_row, bool transposed,
                            typename Tile::Sums& sums, Turn<Tile> turn) {
  constexpr bool kBanded = Tile::kBanded;
  // A slice is 32 bytes of K: along a K-major line, or across 16 MN-major lines.
  constexpr int kASlice = kAMnMajor ? 16 * kLineBytes : 32,
                kBSlice = (kBMnMajor || kBanded) * 16 * kLineBytes + (!kBMnMajor || kBanded) * 32;
  const int b_tap_bytes = ring.plan.b_bytes / Gemm::template kProductsPerStep<Tile>;
  const bool releases = threadIdx.x % 32 == 0;
  // A short step ends before the next can be issued. The weight gradient's small tiles have stages to spare.
  constexpr int kInFlight = !Gemm::kHasEpilogue && Tile::kM * Tile::kN < 128 * 128 ? 2 : 1;
  Barrier in_use[kInFlight] = {};
  int step = 0;
  const auto steps_until = [&](int end, auto slices) {
#pragma unroll 1
    for (; step < end; ++step, ring.advance()) {
      const uint64_t a = matrix_descriptor(ring.a() + first_row * kLineBytes, Tile::kBlockBytes);
      const uint64_t b = matrix_descriptor(ring.b(step), gemm.template b_block_bytes<Tile>());
      (transposed ? ring.transposed() : ring.landed()).wait(ring.lap);
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < slices(); ++slice)
#pragma unroll
        for (int tap = 0; tap < Gemm::template kProductsPerStep<Tile>; ++tap)
#pragma unroll
          for (int m = 0; m < Tile::kRowBlocks; ++m) {
            const int a_bytes =
                (Tile::kTaps > 1 ? gemm.a_shift_bytes(tap) : 0) + m * 64 * kLineBytes + slice * kASlice;
            const int b_bytes = tap * b_tap_bytes + slice * kBSlice;
            wgmma<typename Tile::T, kAMnMajor, kBMnMajor>(
                std::integral_constant<int, kBanded ? 16 : Tile::kN>(),
                sums + m * Tile::kN / 2 + kBanded * 8 * slice, a + uint32_t(a_bytes) / 16,
                b + uint32_t(b_bytes) / 16);
          }
      wgmma_commit();
      if (step + 1 == work.steps) turn.pass();
      wgmma_wait<kInFlight>();
      if (step >= kInFlight && releases) in_use[kInFlight - 1].arrive();
      in_use[kInFlight - 1] = in_use[0];
      in_use[0] = ring.empty();
    }
  };
  const int full_steps = min(work.steps, gemm.first_half_step(work.place) - work.first_step);
  turn.await();
  steps_until(full_steps, std::integral_constant<int, 4>());
  if constexpr (Gemm::kHasEpilogue) steps_until(work.steps, std::integral_constant<int, 2>());
  if (work.steps == 0) turn.pass();
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < kInFlight; ++i)
    if (work.steps > i && releases) in_use[i].arrive();
}

template <class Gemm, class Tile>
MICONV_INLINE void consume(const Job<Gemm, typename Tile::T>& job, Ring ring, uint32_t store_buffers,
                           int warp, bool transposed) {
  constexpr int kSums = sizeof(typename Tile::Sums) / sizeof(float);
  const Gemm& gemm = job.gemm;
  const int team = Tile::kTeams == 2 ? warp / 4 : 0,
            first_row = Tile::kTeams == 2 ? 0 : warp / 4 * Tile::kRowBlocks * 64;
  TileStore<Gemm, Tile> store(gemm, job.to, job.result_map, store_buffers, warp);
  if (team == 1) Turn<Tile>{team}.pass();
  for (int item = blockIdx.x, turn = 0; item < job.schedule.items;
       item += gridDim.x, turn ^= Tile::kTeams - 1) {
    const Work work = job.schedule.work(gemm, item);
    if (turn != team) {
      ring.skip(work.steps);
      continue;
    }
    const auto cluster = [&] { return ClusterJoin<Tile>(job.schedule.split_divisor, warp); };
    store.prepare(work, !job.schedule.clustered || cluster().owns_rows());
    typename Tile::Sums sums;
    // The volatile asm keeps the compiler's own use of the sums clear of the asynchronous one.
#pragma unroll
    for (int i = 0; i < kSums; ++i) asm volatile("mov.f32 %0, 0f00000000;" : "=f"(sums[i])::"memory");
    const auto run = [&](auto a_mn_major, auto b_mn_major) {
      multiply<Tile, a_mn_major(), b_mn_major()>(gemm, work, ring, first_row, transposed, sums, {team});
    };
    constexpr std::true_type yes;
    constexpr std::false_type no;
    if constexpr (sizeof(typename Tile::T) == 4) {
      run(no, no);
    } else if constexpr (!Gemm::kHasEpilogue) {
      Tile::kTaps > 1 || gemm.a_mn_major ? run(yes, yes) : run(no, no);
    } else if (Tile::kTaps == 1 && !Tile::kBanded && gemm.a_mn_major) {
      gemm.b_mn_major ? run(yes, yes) : run(yes, no);
    } else {
      gemm.b_mn_major ? run(no, yes) : run(no, no);
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) asm volatile("" : "+f"(sums[i])::"memory");
    if (job.schedule.clustered) {
      if (!cluster().owns_rows()) return cluster().send(sums, ring.base);
      cluster().receive(sums, ring.base);
    }
    store.store(sums, work.partial);
    if (Gemm::kHasEpilogue && job.to.moments)
      if (const int row = job.schedule.row_of_moments(item); row >= 0) store.store_moments(row);
  }
  store.template await_boxes<0>();
}

template <class Gemm, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    igemm_sm90(const __grid_constant__ Job<Gemm, typename Tile::T> job) {
  static_assert(kSharedBytes<Gemm, Tile> <= 227 * 1024);
  constexpr bool kTf32 = sizeof(typename Tile::T) == 4;
  constexpr int kFirstRegisters = 65536 / Tile::kThreads / 8 * 8;  // that each thread starts with
  constexpr int kFeederRegisters = kTf32 || !Gemm::kHasEpilogue ? 72 : Tile::kWarpgroups == 3 ? 56 : 40;
  constexpr int kConsumerRegisters =
      (kFirstRegisters + (kFirstRegisters - kFeederRegisters) / Tile::kWarpgroups) / 8 * 8;
  constexpr int kLoaders = Gemm::template kLoaders<Tile>;
  extern __shared__ __align__(1024) char shared_memory[];
  const uint32_t shared = __cvta_generic_to_shared(shared_memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool transposed = kTf32 && (job.gemm.a_mn_major || job.gemm.b_mn_major);
  const Ring ring{job.ring, shared, shared + kBarriersAt<Gemm, Tile>};

  if (threadIdx.x < kMaxStages) {
    const Ring own{job.ring, ring.base, ring.barriers, int(threadIdx.x)};
    own.empty().initialise(Tile::kTeamThreads / 32);
    own.landed().initialise(kLoaders);
    own.transposed().initialise(kTransposerWarps);
    publish_shared();
  }
  if (threadIdx.x == 32) prefetch(job.a_map), prefetch(job.b_map);
  if (threadIdx.x == 64 && job.to.by_boxes) prefetch(job.result_map);
  __syncthreads();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFeederRegisters));
    if (warp < kLoaders) {
      job.gemm.template load<Tile>(job.a_map, job.b_map, job.schedule, ring, warp);
    } else if constexpr (kTf32) {
      if (transposed) transpose_stages<Gemm, Tile>(job, ring, warp - 1);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    await_previous_kernel();
    consume<Gemm, Tile>(job, ring, shared + kRingBytes<Gemm, Tile>, warp - 4, transposed);
  }
}

}  // namespace miconv::sm90
