// A warp's 16 rows of the hidden tensor, a chunk of 64 channels at a time. The residual arrives in a ring of
// patches in shared memory, and the chunk takes its place there on its way out. Memory sees whole lines.
#pragma once

#include "gpu/merged/layer.h"
#include "gpu/mma/ptx.h"
#include "gpu/sm90/shared.h"

namespace miconv::merged {

struct PatchLayout {
  int rows, channels, chunks, row_step;  // the last leads from a tile to the thread block's next
  int slots;                             // of each warp's ring: 1 or 2, or none if nothing comes or goes
};

class Patches {
 public:
  static constexpr int kBytes = 16 * sm90::kLineBytes;

  MICONV_INLINE Patches(uint32_t first, int row) : first_(first), coming_row_(row) {}

  // Asks for the next chunk that is not yet on its way, into the present patch, and moves on to the next.
  MICONV_INLINE void turn(const PatchLayout& layout, const T* residual) {
    if (residual) {
      const int row = coming_row_ + lane() / 8, octet = 8 * coming_chunk_ + lane() % 8;
      const int rows = 8 * octet < layout.channels ? layout.rows - row : 0;
      const uint4* from =
          reinterpret_cast<const uint4*>(residual) + int64_t(row) * (layout.channels >> 3) + octet;
#pragma unroll
      for (int i = 0; i < 4; ++i, from += layout.channels >> 1)
        mma::ptx::cp_async<16>(true, &piece(i), from, 4 * i < rows);
      mma::ptx::commit_group();
      if (++coming_chunk_ == layout.chunks) coming_chunk_ = 0, coming_row_ += layout.row_step;
    }
    if (++slot_ >= layout.slots) slot_ = 0;
  }

  MICONV_INLINE void await(const PatchLayout& layout) const {
    if (layout.slots == 2) mma::ptx::wait_group<1>();
    if (layout.slots == 1) mma::ptx::wait_group<0>();
    __syncwarp();
  }

  // For `load_matrices` and `store_matrices`: 16 channels, in the order of `wgmma`'s operand.
  MICONV_INLINE uint32_t slice(int index) const {
    return sm90::swizzled(first_ + slot_ * kBytes, lane() % 16, 32 * index + lane() / 16 * 16);
  }

  // A lane has rows lane / 8 + 4 i of the patch, and `wanted` a bit for each.
  MICONV_INLINE void send(const PatchLayout& layout, T* matrix, int first_row, int chunk, int wanted) const {
    const int octet = 8 * chunk + lane() % 8;
    uint4* to =
        reinterpret_cast<uint4*>(matrix) + int64_t(first_row + lane() / 8) * (layout.channels >> 3) + octet;
    wanted = 8 * octet < layout.channels ? wanted : 0;
    __syncwarp();
    const uint4 pieces[] = {piece(0), piece(1), piece(2), piece(3)};
#pragma unroll
    for (int i = 0; i < 4; ++i, to += layout.channels >> 1) store_if(wanted >> i & 1, to, pieces[i]);
    asm volatile("" ::: "memory");  // the patch may now be overwritten
  }

 private:
  static MICONV_INLINE unsigned lane() { return threadIdx.x % 32; }

  MICONV_INLINE uint4& piece(int i) const {
    return sm90::shared_at<uint4>(
        sm90::swizzled(first_ + slot_ * kBytes, lane() / 8 + 4 * i, lane() % 8 * 16));
  }

  uint32_t first_;
  int slot_ = 0, coming_row_, coming_chunk_ = 0;
};

}  // namespace miconv::merged
