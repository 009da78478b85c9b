// Shared memory by 32-bit address: its barriers, and access to swizzled lines.
#pragma once

#include "gpu/sm90/wgmma.h"

namespace miconv::sm90 {

struct Barrier {
  uint32_t address;

  MICONV_INLINE void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  MICONV_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  MICONV_INLINE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  MICONV_INLINE void wait(int parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

MICONV_INLINE void sync_threads(int id, int count) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(count) : "memory");
}
MICONV_INLINE void signal_threads(int id, int count) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(count) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and the tensor cores.
MICONV_INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane. Unlike a test of the lane number, it lets the compiler keep to uniform registers.
MICONV_INLINE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// The address of a byte of a line, in a tile that starts at a multiple of eight lines.
MICONV_INLINE uint32_t swizzled(uint32_t tile, int line, int byte) {
  return tile + line * kLineBytes + (byte ^ line % 8 * 16);
}

template <class V>
MICONV_INLINE V& shared_at(uint32_t address) {
  return *static_cast<V*>(__cvta_shared_to_generic(address));
}

// Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
MICONV_INLINE void store_matrices(uint32_t row, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}
MICONV_INLINE uint4 load_matrices(uint32_t row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}
MICONV_INLINE uint4 load_matrices_transposed(uint32_t row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}

// One warp transposes 32 lines of 32 floats in place, as 4 x 4 squares. Each quarter of the warp takes the
// squares on one XOR diagonal, which keeps both its reads and its writes free of bank conflicts.
MICONV_INLINE void transpose_block(uint32_t block, int lane) {
  const int column = lane % 8;
  uint4 square[2][4];
#pragma unroll
  for (int half = 0; half < 2; ++half)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      square[half][i] =
          shared_at<uint4>(swizzled(block, 4 * (column ^ (4 * half + lane / 8)) + i, 16 * column));
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4* s = square[half];
    const int byte = 16 * (column ^ (4 * half + lane / 8));
    shared_at<uint4>(swizzled(block, 4 * column + 0, byte)) = {s[0].x, s[1].x, s[2].x, s[3].x};
    shared_at<uint4>(swizzled(block, 4 * column + 1, byte)) = {s[0].y, s[1].y, s[2].y, s[3].y};
    shared_at<uint4>(swizzled(block, 4 * column + 2, byte)) = {s[0].z, s[1].z, s[2].z, s[3].z};
    shared_at<uint4>(swizzled(block, 4 * column + 3, byte)) = {s[0].w, s[1].w, s[2].w, s[3].w};
  }
}

}  // namespace miconv::sm90
