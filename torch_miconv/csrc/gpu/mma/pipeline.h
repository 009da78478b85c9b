// The main loop. Its copies run a few steps ahead of its products, and on into the thread block's next tile.
#pragma once

#include "gpu/mma/tile.h"

namespace miconv::mma {

// A feed says where a thread's copies come from. next() moves it a step on, and tells whether there is such a
// step. After enter(), a(i) and b(i) are that step's Sources. With kSharesTable, a barrier must stand between
// next() and enter().
template <class Tile, class Feed>
class Pipeline {
  using A = typename Tile::ShareA;
  using B = typename Tile::ShareB;
  using FragmentA = Fragment<typename Tile::PanelA, false>;
  using FragmentB = Fragment<typename Tile::PanelB, true>;
  static constexpr int kCopies = A::kCount + B::kCount, kSlices = Tile::kDepthBytes / kSliceBytes;

  struct Slice {
    FragmentA a[Tile::kSquaresM];
    FragmentB b[Tile::kSquaresN];
  };

 public:
  // Starts to fill all stages but the last.
  MICONV_INLINE Pipeline(Feed& feed, char* ring) : feed_(feed), ring_(ring) {
#pragma unroll 1
    for (vacant_ = 0; vacant_ < kLastStage; vacant_ += Tile::kStageBytes) {
      if (feed.next()) {
        if (Feed::kSharesTable) __syncthreads();
        feed.enter();
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) start_copies(true, slice);
        finish_copies(true);
      }
      close_copies();
    }
  }

  // Each slice is multiplied while the next is read, so the last of a step covers the barrier of the next.
  MICONV_INLINE void multiply(typename Tile::Sums& sums, int steps) {
    const uint32_t origin_a = held(FragmentA::origin(Tile::wave_row(Tile::wave()))),
                   origin_b = held(FragmentB::origin(Tile::wave_column(Tile::wave()))) + Tile::PanelA::kBytes;
    first_a_ = held(A::first()), first_b_ = held(B::first());
    Slice slices[2];
    int step = 0;
#pragma unroll 1
    do {
      const bool more = feed_.next();
      const uint32_t full = vacant_ == kLastStage ? 0 : vacant_ + Tile::kStageBytes;
      await_copies<Tile::kStages - 2>();
      __syncthreads();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        read(slices[slice % 2], origin_a + full, origin_b + full, slice * Tile::kDepth / kSlices);
        if (slice == 0) feed_.enter();
        start_copies(more, slice);
        if (slice > 0 || step > 0) add_products(sums, slices[1 - slice % 2]);
      }
      finish_copies(more);
      close_copies();
      vacant_ = full;
    } while (++step < steps);
    add_products(sums, slices[1]);
  }

  // From a barrier after `multiply` until the next `multiply`, nothing else uses this stage.
  MICONV_INLINE char* vacant_stage() const { return ring_ + vacant_; }

 private:
  static constexpr int kLastStage = Tile::kRingBytes - Tile::kStageBytes;

  // Hides where a value came from. The compiler would otherwise work it out again in each step.
  static MICONV_INLINE uint32_t held(uint32_t value) { return shuffle_from(value, threadIdx.x % 32); }

  MICONV_INLINE char* place(int i) const {
    return ring_ + (i < A::kCount ? A::place(first_a_ + vacant_, i)
                                  : B::place(first_b_ + vacant_, i - A::kCount) + Tile::PanelA::kBytes);
  }
  static MICONV_INLINE bool has(int i) { return i < A::kCount ? A::has_any() : B::has_any(); }

  // The first slice's products cover the work on the addresses. Copies through registers cannot wait for
  // that.
  MICONV_INLINE void start_copies(bool wanted, int slice) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (slice == (kAsynchronousCopies ? 1 + i * (kSlices - 1) / kCopies : 0))
        transfers_[i].start(wanted && has(i), place(i), i < A::kCount ? feed_.a(i) : feed_.b(i - A::kCount));
    }
  }

  MICONV_INLINE void finish_copies(bool wanted) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) transfers_[i].finish(wanted && has(i), place(i));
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

  Feed& feed_;
  char* const ring_;
  uint32_t first_a_ = A::first(), first_b_ = B::first();
  uint32_t vacant_;  // the offset of the stage to fill next
  Transfer<Tile::kCopyBytes> transfers_[kCopies];
};

}  // namespace miconv::mma
