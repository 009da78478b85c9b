// The persistent Hopper GEMM. `Gemm` (Gather or WeightGradient) says what its rows, columns and steps are.
//
// One warp feeds a ring of stages through the copy engine, and two warpgroups multiply and store. The tensor
// cores take TF32 only K-major, so there three more warps transpose an MN-major operand in its stage.
#pragma once

#include "gpu/sm90/store.h"
#include "gpu/sm90/tensor_map.h"

namespace miconv::sm90 {

constexpr int kThreads = 128 + kConsumerThreads, kSharedLimitBytes = 227 * 1024, kTransposerWarps = 3;

template <class Gemm, class T>
struct Job {
  CUtensorMap a_map, b_map;
  Schedule schedule;
  Gemm gemm;
  Destination<T> to;
};

// Shared memory holds the stages, then the store's buffers, then the barriers.
template <class Gemm, class Tile>
struct SharedPlan {
  static constexpr int kMaxStages = 12, kBarrierBytes = 24 * kMaxStages;
  static constexpr int kABytes = Gemm::template kABytes<Tile>,
                       kStageBytes = kABytes + Gemm::template kBBytes<Tile>;
  static constexpr int kStoreBytes = TileStore<Gemm, Tile>::kSharedBytes;
  static constexpr int kStages =
      std::min(kMaxStages, (kSharedLimitBytes - kStoreBytes - kBarrierBytes) / kStageBytes);
  static constexpr int kStoreAt = kStages * kStageBytes, kBarriersAt = kStoreAt + kStoreBytes;
  static constexpr int kBytes = kBarriersAt + kBarrierBytes;
  static_assert(kStages >= 3 && kABytes % 1024 == 0 && kStageBytes % 1024 == 0);
  using Ring = sm90::Ring<kStages, kStageBytes>;
};

template <class Gemm, class Tile, class Ring>
MICONV_INLINE void transpose_stages(const Job<Gemm, float>& job, Ring ring, int warp) {
  using Plan = SharedPlan<Gemm, Tile>;
  const int begin = job.gemm.a_mn_major ? 0 : Plan::kABytes,
            end = job.gemm.b_mn_major ? Plan::kStageBytes : Plan::kABytes;
  for (int item = blockIdx.x; item < job.schedule.items; item += gridDim.x)
    for (int steps = job.schedule.work(job.gemm, item).steps; steps > 0; --steps, ring.advance()) {
      ring.landed().wait(ring.lap);
#pragma unroll 1
      for (int at = begin + warp * Tile::kBlockBytes; at < end; at += kTransposerWarps * Tile::kBlockBytes)
        transpose_block(ring.stage() + at, threadIdx.x % 32);
      publish_shared();
      __syncwarp();
      if (threadIdx.x % 32 == 0) ring.transposed().arrive();
    }
}

template <class Tile, class Visit>
MICONV_INLINE void for_each_sum(typename Tile::Sums& sums, Visit visit) {
#pragma unroll
  for (int m = 0; m < Tile::kRowBlocks; ++m)
#pragma unroll
    for (int i = 0; i < Tile::kN / 2; ++i) visit(sums[m][i]);
}

// Multiplies the work's steps. `started` runs once the last is under way.
template <class Tile, bool kAMnMajor, bool kBMnMajor, class Gemm, class Ring, class Started>
MICONV_INLINE void multiply(const Gemm& gemm, const Work& work, Ring& ring, int first_row, bool transposed,
                            typename Tile::Sums& sums, Started started) {
  // A slice is 32 bytes of K: along a K-major line, or across 16 MN-major lines.
  constexpr int kASlice = kAMnMajor ? 16 * kLineBytes : 32, kBSlice = kBMnMajor ? 16 * kLineBytes : 32;
  const bool releases = threadIdx.x % 32 == 0;
  Barrier in_use{};
  int step = 0;
  const auto steps_until = [&](int end, auto slices) {
#pragma unroll 1
    for (; step < end; ++step, ring.advance()) {
      const uint64_t a = matrix_descriptor(ring.stage() + first_row * kLineBytes, Tile::kBlockBytes);
      const uint64_t b =
          matrix_descriptor(ring.stage() + Gemm::template kABytes<Tile>, gemm.template b_block_bytes<Tile>());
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
            const int b_bytes = tap * Tile::kN * kLineBytes + slice * kBSlice;
            wgmma<typename Tile::T, kAMnMajor, kBMnMajor>(sums[m], a + uint32_t(a_bytes) / 16,
                                                          b + b_bytes / 16);
          }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0 && releases) in_use.arrive();
      in_use = ring.empty();
    }
  };
  steps_until(min(work.steps, gemm.first_half_step(work.place) - work.first_step),
              std::integral_constant<int, 4>());
  if constexpr (Gemm::kHasEpilogue) steps_until(work.steps, std::integral_constant<int, 2>());
  started();
  wgmma_wait<0>();
  if (work.steps > 0 && releases) in_use.arrive();
}

template <class Gemm, class Tile, class Ring>
MICONV_INLINE void consume(const Job<Gemm, typename Tile::T>& job, Ring ring, uint32_t store_buffers,
                           int warp, bool transposed) {
  const Gemm& gemm = job.gemm;
  const int team = Tile::kTeams == 2 ? warp / 4 : 0,
            first_row = Tile::kTeams == 2 ? 0 : warp / 4 * Tile::kM / 2;
  // Team t multiplies when named barrier 1 + t lets it.
  const auto pass_turn = [&] {
    if (Tile::kTeams == 2) signal_threads(2 - team, kConsumerThreads);
  };
  TileStore<Gemm, Tile> store(gemm, job.to, store_buffers, warp);
  if (team == 1) pass_turn();
  for (int item = blockIdx.x, turn = 0; item < job.schedule.items;
       item += gridDim.x, turn ^= Tile::kTeams - 1) {
    const Work work = job.schedule.work(gemm, item);
    if (turn != team) {
      ring.skip(work.steps);
      continue;
    }
    store.prepare(work);
    typename Tile::Sums sums;
    // The volatile asm keeps the compiler's own use of the sums clear of the asynchronous one.
    for_each_sum<Tile>(sums, [](float& sum) {
      asm volatile("mov.f32 %0, 0f00000000;" : "=f"(sum)::"memory");
    });
    if (Tile::kTeams == 2) sync_threads(1 + team, kConsumerThreads);
    const auto run = [&](auto a_mn_major, auto b_mn_major) {
      multiply<Tile, a_mn_major(), b_mn_major()>(gemm, work, ring, first_row, transposed, sums, pass_turn);
    };
    constexpr std::true_type yes;
    constexpr std::false_type no;
    if constexpr (sizeof(typename Tile::T) == 4) {
      run(no, no);
    } else if constexpr (!Gemm::kHasEpilogue) {
      Tile::kTaps > 1 || gemm.a_mn_major ? run(yes, yes) : run(no, no);
    } else if (Tile::kTaps == 1 && gemm.a_mn_major) {
      gemm.b_mn_major ? run(yes, yes) : run(yes, no);
    } else {
      gemm.b_mn_major ? run(no, yes) : run(no, no);
    }
    for_each_sum<Tile>(sums, [](float& sum) { asm volatile("" : "+f"(sum)::"memory"); });
    store.store(sums, work.partial);
  }
  if (Gemm::kHasEpilogue && job.to.moments) {
    const Schedule& schedule = job.schedule;
    store.store_moments(schedule.place(blockIdx.x),
                        schedule.groups.quotient(schedule.n_tiles.quotient(blockIdx.x)));
  }
}

template <class Gemm, class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    igemm_sm90(const __grid_constant__ Job<Gemm, typename Tile::T> job) {
  using Plan = SharedPlan<Gemm, Tile>;
  constexpr bool kTf32 = sizeof(typename Tile::T) == 4;
  constexpr int kFeederRegisters =
      kTf32 || !Gemm::kHasEpilogue ? 72 : 40;  // of the 168 that each thread starts with
  extern __shared__ __align__(1024) char shared_memory[];
  const uint32_t shared = __cvta_generic_to_shared(shared_memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool transposed = kTf32 && (job.gemm.a_mn_major || job.gemm.b_mn_major);
  typename Plan::Ring ring{shared, shared + Plan::kBarriersAt};

  if (threadIdx.x < Plan::kStages) {
    const typename Plan::Ring own{ring.stages, ring.barriers, int(threadIdx.x)};
    own.empty().initialise(Tile::kTeamThreads / 32);
    own.landed().initialise(1);
    own.transposed().initialise(kTransposerWarps);
    publish_shared();
  }
  if (threadIdx.x == 32) prefetch(job.a_map), prefetch(job.b_map);
  __syncthreads();
  await_previous_kernel();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFeederRegisters));
    if (warp == 0) {
      for (int item = blockIdx.x; item < job.schedule.items; item += gridDim.x)
        job.gemm.template load<Tile>(job.a_map, job.b_map, job.schedule.work(job.gemm, item), ring);
    } else if constexpr (kTf32) {
      if (transposed) transpose_stages<Gemm, Tile>(job, ring, warp - 1);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((3 * 168 - kFeederRegisters) / 2));
    consume<Gemm, Tile>(job, ring, shared + Plan::kStoreAt, warp - 4, transposed);
  }
}

}  // namespace miconv::sm90
