// A thread block's tile, and the loop that multiplies it through a ring of stages in shared memory.
#pragma once

#include "gpu/common/runtime.h"
#if defined(__HIP__) || defined(MICONV_EMULATED_MFMA)
#include "gpu/mma/amd.h"
#else
#include "gpu/mma/nvidia.h"
#endif

namespace miconv::mma {

constexpr int kPatchRows = 4, kPatchColumns = 8, kPatch = kPatchRows * kPatchColumns;  // see patch.h

// The numbers are a row of igemm_mma.def.
template <class Element, bool kTransposedA, bool kTransposedB, int kRows, int kColumns, int kWarpsM,
          int kWarpsN, int kLineBytes, int kMostStages, int kBytesPerCopy, int kBlocksPerCore>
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

  // Copies that pass through registers fill only one stage ahead, and AMD's cards have 64 KiB.
  static constexpr int kDepthBytes = kAsynchronousCopies ? kLineBytes : 64, kDepth = kDepthBytes / sizeof(T);
  static constexpr int kStages = kAsynchronousCopies ? kMostStages : 2;
  using PanelA = Panel<T, kM, kDepthBytes, kTransposedA>;
  using PanelB = Panel<T, kN, kDepthBytes, kTransposedB>;
  using ShareA = Share<PanelA, kThreads, kCopyBytes>;
  using ShareB = Share<PanelB, kThreads, kCopyBytes>;
  static constexpr int kStageBytes = PanelA::kBytes + PanelB::kBytes, kRingBytes = kStages * kStageBytes;

  static MICONV_INLINE uint32_t wave() { return threadIdx.x / kWaveLanes; }
  static MICONV_INLINE uint32_t wave_row(uint32_t wave) { return wave / kWavesN * kWaveM; }
  static MICONV_INLINE uint32_t wave_column(uint32_t wave) { return wave % kWavesN * kWaveN; }
};

// A loader says where a thread's copies come from: after enter(step), a(i) and b(i) are their Sources. With
// kSharesTable, a barrier must stand between the two.
template <class Tile, class Loader>
class Pipeline {
  using A = typename Tile::ShareA;
  using B = typename Tile::ShareB;
  using FragmentA = Fragment<typename Tile::PanelA, false>;
  using FragmentB = Fragment<typename Tile::PanelB, true>;
  static constexpr int kCopies = A::kCount + B::kCount, kSlices = Tile::kDepthBytes / kSliceBytes;
  // The slices that a step's copies are spread over. With two stages they are needed at once.
  static constexpr int kCopySlices = Tile::kStages == 2 ? kSlices / 2 : kSlices;

  struct Slice {
    FragmentA a[Tile::kSquaresM];
    FragmentB b[Tile::kSquaresN];
  };

 public:
  // Starts to fill all stages but the last.
  MICONV_INLINE Pipeline(Loader& loader, char* ring, int steps)
      : loader_(loader), ring_(ring), steps_(steps) {
#pragma unroll 1
    for (int step = 0; step < Tile::kStages - 1; ++step) {
      if (step < steps) {
        loader.enter(step);
        if (Loader::kSharesTable) __syncthreads();
        start_copies(true, step * Tile::kStageBytes, 0, kCopies);
        finish_copies(true, step * Tile::kStageBytes);
      }
      close_copies();
    }
    loader.enter(Tile::kStages - 1);
  }

  // Each slice is multiplied while the next is read, so the last of a step covers the barrier of the next.
  MICONV_INLINE void multiply(typename Tile::Sums& sums) {
    const uint32_t origin_a = FragmentA::origin(Tile::wave_row(Tile::wave())),
                   origin_b = FragmentB::origin(Tile::wave_column(Tile::wave())) + Tile::PanelA::kBytes;
    uint32_t full = 0, vacant = Tile::kRingBytes - Tile::kStageBytes;
    Slice slices[2] = {};
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const bool more = step + Tile::kStages - 1 < steps_;
      await_copies<Tile::kStages - 2>();
      __syncthreads();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        read(slices[slice % 2], origin_a + full, origin_b + full, slice * Tile::kDepth / kSlices);
        if (slice < kCopySlices)
          start_copies(more, vacant, slice * kCopies / kCopySlices, (slice + 1) * kCopies / kCopySlices);
        if (slice == kSlices - 1) loader_.enter(step + Tile::kStages);
        if (slice > 0 || step > 0) add_products(sums, slices[1 - slice % 2]);
      }
      finish_copies(more, vacant);
      close_copies();
      vacant = full;
      full = full + Tile::kStageBytes == Tile::kRingBytes ? 0 : full + Tile::kStageBytes;
    }
    add_products(sums, slices[1]);
  }

 private:
  MICONV_INLINE char* place(uint32_t stage, int i) const {
    return ring_ + (i < A::kCount ? A::place(A::first() + stage, i)
                                  : B::place(B::first() + stage, i - A::kCount) + Tile::PanelA::kBytes);
  }
  static MICONV_INLINE bool has(int i) { return i < A::kCount ? A::has_any() : B::has_any(); }

  MICONV_INLINE void start_copies(bool wanted, uint32_t stage, int begin, int end) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i >= begin && i < end)
        transfers_[i].start(wanted && has(i), place(stage, i),
                            i < A::kCount ? loader_.a(i) : loader_.b(i - A::kCount));
    }
  }

  MICONV_INLINE void finish_copies(bool wanted, uint32_t stage) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) transfers_[i].finish(wanted && has(i), place(stage, i));
  }

  MICONV_INLINE void read(Slice& slice, uint32_t a, uint32_t b, int depth) const {
#pragma unroll
    for (int i = 0; i < Tile::kSquaresM; ++i) slice.a[i].load(ring_, Tile::PanelA::at(a, i * kSide, depth));
#pragma unroll
    for (int j = 0; j < Tile::kSquaresN; ++j) slice.b[j].load(ring_, Tile::PanelB::at(b, j * kSide, depth));
  }

  static MICONV_INLINE void add_products(typename Tile::Sums& sums, Slice slice) {
#pragma unroll
    for (auto& b : slice.b) b.round();
#pragma unroll
    for (int i = 0; i < Tile::kSquaresM; ++i) {
      slice.a[i].round();
#pragma unroll
      for (int j = 0; j < Tile::kSquaresN; ++j)
        sums[i][j].template add_product<typename Tile::T>(slice.a[i], slice.b[j]);
    }
  }

  Loader& loader_;
  char* const ring_;
  const int steps_;
  Transfer<Tile::kCopyBytes> transfers_[kCopies];
};

}  // namespace miconv::mma
