// Turns squares of a channels-first row, which TMA has left in shared memory, into lines of channels.
#pragma once

#include "gpu/sm90/tensor_map.h"

namespace miconv::sm90::halo {

constexpr int kTurningWarps = 3;  // those beside the one that feeds

// The turning warps transpose so many swizzled squares in place. A square has kSide x kSide blocks of 16 x 16
// values. A warp takes four blocks at a time, among which each one's mirror image lies.
template <int kSide>
MICONV_INLINE void turn_squares(uint32_t first, int count) {
  constexpr int kLine = 32 * kSide, kRowBytes = 16 * kLine, kSquareBytes = kSide * kRowBytes;
  const auto place = [](unsigned line, unsigned half) {
    return line * kLine + (half ^ line * kLine / 128 % (2 * kSide)) * 16;
  };
  unsigned lane;  // read afresh, or each size's addresses would be kept in registers that these warps lack
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  const uint32_t read = first + place(lane % 16, lane / 16);
  const uint32_t written = first + place(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll 1
  for (int four = threadIdx.x / 32 % 4 - 1; 4 * four < count * kSide * kSide; four += kTurningWarps) {
    const auto each_block = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int square = kSide == 1 ? 4 * four + i : kSide == 2 ? four : four >> 2, row = i % kSide;
        const int column = kSide == 1 ? 0 : kSide == 2 ? i / 2 : i ^ (four & 3);
        if (kSide > 1 || square < count) visit(i, square * kSquareBytes, row, column);
      }
    };
    uint4 blocks[4];
    each_block([&](int i, int square, int row, int column) {
      blocks[i] = load_matrices_transposed(((read + square) ^ 32 * column) + row * kRowBytes);
    });
    __syncwarp();
    each_block([&](int i, int square, int row, int column) {
      store_matrices(((written + square) ^ 32 * row) + column * kRowBytes, blocks[i]);
    });
  }
}

}  // namespace miconv::sm90::halo
