// A thread block's tile: how its waves share it, and its ring of stages in shared memory.
#pragma once

#include "gpu/common/runtime.h"
#if defined(__HIP__) || defined(MICONV_EMULATED_MFMA)
#include "gpu/mma/amd.h"
#else
#include "gpu/mma/nvidia.h"
#endif

namespace miconv::mma {

constexpr int kPatchRows = 4, kPatchColumns = 8, kPatch = kPatchRows * kPatchColumns;  // see patch.h

// `value` from another lane in a group of 32, whatever the wave size.
MICONV_INLINE uint32_t shuffle_from(uint32_t value, int lane) {
#if defined(__HIP__)
  return __shfl(value, lane, 32);
#else
  return __shfl_sync(0xffffffff, value, lane);
#endif
}

// The numbers come from a row of igemm_mma.def.
template <class Element, bool kTransposedA, bool kTransposedB, int kRows, int kColumns, int kWarpsM,
          int kWarpsN, int kLineBytes, int kRingStages, int kBytesPerCopy, int kBlocksPerCore>
struct Tile {
  using T = Element;
  static constexpr int kM = kRows, kN = kColumns, kBlocks = kBlocksPerCore;
  static constexpr int kCopyBytes = kBytesPerCopy, kRun = kCopyBytes / sizeof(T);

  // Waves of 64 lanes are fewer where a lane would have less than a patch, or a block over 256 threads.
  static constexpr int kWaves =
      std::min({kWarpsM * kWarpsN, kM * kN / (kPatch * kWaveLanes), 256 / kWaveLanes});
  static constexpr int kWavesN = std::min(kWarpsN, kWaves), kWavesM = kWaves / kWavesN;
  static constexpr int kWaveM = kM / kWavesM, kWaveN = kN / kWavesN, kThreads = kWaves * kWaveLanes;
  static constexpr int kSquaresM = kWaveM / kSide, kSquaresN = kWaveN / kSide;
  using Sums = Square[kSquaresM][kSquaresN];

  static constexpr int kDepthBytes = kLineBytes, kDepth = kDepthBytes / sizeof(T), kStages = kRingStages;
  using PanelA = Panel<T, kM, kDepthBytes, kTransposedA>;
  using PanelB = Panel<T, kN, kDepthBytes, kTransposedB>;
  using ShareA = Share<PanelA, kThreads, kCopyBytes>;
  using ShareB = Share<PanelB, kThreads, kCopyBytes>;
  static constexpr int kStageBytes = PanelA::kBytes + PanelB::kBytes, kRingBytes = kStages * kStageBytes;

  // Calls visit(i) in thread i, for each i below kCount. A loop whose length differed between the threads
  // would
  // make the compiler doubt that they go on together, and keep all that they have in common in their
  // registers.
  template <int kCount, class Visit>
  static MICONV_INLINE void share_out(Visit visit) {
#pragma unroll
    for (int first = 0; first < kCount; first += kThreads)
      if (first + kThreads <= kCount || first + threadIdx.x < kCount) visit(int(first + threadIdx.x));
    sync_wave();
  }

  static MICONV_INLINE uint32_t wave() { return threadIdx.x / kWaveLanes; }
  static MICONV_INLINE uint32_t wave_row(uint32_t wave) { return wave / kWavesN * kWaveM; }
  static MICONV_INLINE uint32_t wave_column(uint32_t wave) { return wave % kWavesN * kWaveN; }
};

}  // namespace miconv::mma
