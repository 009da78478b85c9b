// What the haloed-tile kernels share: four warpgroups that multiply, and a ring of stages that a warp feeds.
#pragma once

#include "gpu/common/fields.h"
#include "gpu/sm90/halo/turning.h"

namespace miconv::sm90::halo {

using T = MICONV_ELEMENT;
constexpr int kGroups = 4, kUserThreads = 128 * kGroups, kHaloThreads = kUserThreads + 128;
constexpr int kMostSharedBytes = 227 * 1024;
constexpr int kUsersBarrier = 1 + kGroups;

// A prologue takes registers from the warps that multiply, so it has units of its own.
#if defined(MICONV_PROLOGUE)
constexpr bool kHasPrologue = true;
#else
constexpr bool kHasPrologue = false;
#endif

MICONV_INLINE uint32_t shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return uint32_t(__cvta_generic_to_shared(shared_memory));
}

MICONV_INLINE void sync_users() { sync_threads(kUsersBarrier, kUserThreads); }

// Keeps the compiler's own use of the sums clear of the asynchronous one.
template <int kBlocks, int kCount>
MICONV_INLINE void pin_sums(float (&sums)[kBlocks][kCount]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kCount; ++i) asm volatile("" : "+f"(sums[i / kCount][i % kCount])::"memory");
}

// Drops each block's first kDone sums, and appends as many zeros.
template <int kDone, int kBlocks, int kCount>
MICONV_INLINE void shift_sums(float (&sums)[kBlocks][kCount]) {
#pragma unroll
  for (int m = 0; m < kBlocks; ++m)
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      asm volatile("mov.f32 %0, %1;"
                   : "=f"(sums[m][i])
                   : "f"(i + kDone < kCount ? sums[m][(i + kDone) % kCount] : 0)
                   : "memory");
}

// The pixels of one plane that a stage holds, each as one swizzled line. TMA's boxes are at most 256 pixels
// wide, so a long row comes in several.
//
// A channels-first row comes as squares whose lines run along the pixels. Each is then transposed in place.
struct PixelBoxes {
  int count, bytes, advance, squares = 0;

  PixelBoxes(const Arguments& arguments, const std::string& name) {
    read_into(arguments, name + "_boxes", *this);
  }

  MICONV_INLINE void load(const CUtensorMap& map, uint32_t to, Barrier landed, int channel, int w, int h,
                          int d, int n) const {
#pragma unroll 1
    for (int box = 0; box < count; ++box, w += advance)
      load_box(map, to + box * bytes, landed, squares ? w : channel, squares ? channel : w, h, d, n);
  }

  MICONV_INLINE void turn(uint32_t first) const {
    if (!squares) return;
    if (advance == 16) return turn_squares<1>(first, count);
    if (advance == 32) return turn_squares<2>(first, count);
    turn_squares<4>(first, count);
  }
};

// The stages lie at the start of shared memory. Each has two barriers, and one more barrier follows those.
// Where stages have squares to turn or a prologue, each has a third, after all these.
struct StagePlan {
  int stages, stage_bytes, barriers_at, turns = 0;

  explicit StagePlan(const Arguments& arguments) { read_into(arguments, "ring", *this); }
};

struct StageRing {
  const StagePlan& plan;
  int index = 0, lap = 0;

  MICONV_INLINE uint32_t stage() const { return shared_base() + index * plan.stage_bytes; }
  MICONV_INLINE Barrier landed() const { return {shared_base() + plan.barriers_at + 16 * index}; }
  MICONV_INLINE Barrier empty() const { return {landed().address + 8}; }
  MICONV_INLINE Barrier spare() const { return StageRing{plan, plan.stages}.landed(); }
  // The one that TMA signals.
  MICONV_INLINE Barrier loaded() const {
    return plan.turns ? Barrier{spare().address + 16 + 8 * index} : landed();
  }
  MICONV_INLINE void advance() {
    if (++index == plan.stages) index = 0, lap ^= 1;
  }
  MICONV_INLINE void release() {
    if (threadIdx.x % 32 == 0) empty().arrive();
    advance();
  }
};

// One warp's part in handing the ring's next stage from TMA on to its users, after turn(its address).
template <class Turn>
MICONV_INLINE void turn_stage(StageRing& ring, Turn turn) {
  ring.loaded().wait(ring.lap);
  turn(ring.stage());
  publish_shared();
  __syncwarp();
  if (threadIdx.x % 32 == 0) ring.landed().arrive();
  ring.advance();
}

template <class Turn>
MICONV_INLINE void turn_stages(const StagePlan& plan, int count, Turn turn) {
#pragma unroll 1
  for (StageRing ring{plan}; count > 0; --count) turn_stage(ring, turn);
}

// A kernel's whole body. One thread calls feed(), the warpgroups call use(their number), and the turning
// warps call turn() if the plan has work for them.
template <class Feed, class Use, class Turn = std::nullptr_t>
MICONV_INLINE void in_roles(const StagePlan& plan, Feed feed, Use use, Turn turn = nullptr) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x <= plan.stages) {
    const StageRing own{plan, int(threadIdx.x)};
    const bool turns = plan.turns && own.index < plan.stages;
    const int handing = kHasPrologue ? kUserThreads / 32 : kTurningWarps;
    own.landed().initialise(turns ? handing : 1), own.empty().initialise(kUserThreads / 32);
    if (turns) own.loaded().initialise(1);
    publish_shared();
  }
  __syncthreads();
  await_previous_kernel();
  if (warp >= 4 * kGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp == 4 * kGroups && elect_one()) feed();
    if constexpr (!std::is_null_pointer_v<Turn> && !kHasPrologue)
      if (warp > 4 * kGroups && plan.turns) turn();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    use(warp / 4);
  }
}

}  // namespace miconv::sm90::halo
