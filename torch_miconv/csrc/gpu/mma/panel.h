// One step of one operand in shared memory, and each thread's share of the copies that fill it.
#pragma once

#include "common/element.h"

namespace miconv::mma {

constexpr int kSide = 16;        // of the square that a wave multiplies at a time
constexpr int kSliceBytes = 32;  // the depth of that product

// A line is a row of the tile for the first operand, and a column for the second. The panel keeps the order
// of global memory: it is [line][depth], or else transposed. Pieces of 16 bytes are swizzled over the banks.
template <class T, int kLines, int kDepthBytes, bool kIsTransposed>
struct Panel {
  static constexpr bool kTransposed = kIsTransposed;
  static constexpr int kSize = sizeof(T);
  static constexpr int kRows = kTransposed ? kDepthBytes / kSize : kLines;
  static constexpr int kPitch = kTransposed ? kLines * kSize : kDepthBytes, kBytes = kRows * kPitch;

  // An offset, some rows and bytes further on. Those may share no bit with its own row and byte.
  static MICONV_INLINE uint32_t moved(uint32_t offset, uint32_t rows, uint32_t bytes) {
    const uint32_t swizzle = kTransposed && kSize == 4 ? rows % 4 * 32
                             : kPitch >= 128           ? rows % 8 * 16
                                                       : rows / 2 % 4 * 16;
    return (offset ^ (swizzle ^ bytes % 128)) + bytes / 128 * 128 + rows * kPitch;
  }

  // Likewise by lines and elements of depth.
  static MICONV_INLINE uint32_t at(uint32_t offset, uint32_t lines, uint32_t depth) {
    return kTransposed ? moved(offset, depth, lines * kSize) : moved(offset, lines, depth * kSize);
  }
};

// A thread makes kCount copies, all in one column. In a transposed panel their rows are neighbours.
template <class P, int kThreads, int kCopyBytes>
struct Share {
  static constexpr int kAcross = P::kPitch / kCopyBytes, kDown = kThreads / kAcross;
  static constexpr int kCount = P::kRows > kDown ? P::kRows / kDown : 1;
  static constexpr int kRowStep = P::kTransposed ? 1 : kDown;
  static_assert(kDown > 0);

  static MICONV_INLINE int column() { return threadIdx.x % kAcross; }
  static MICONV_INLINE int row() { return threadIdx.x / kAcross * (P::kTransposed ? kCount : 1) % P::kRows; }
  static MICONV_INLINE bool has_any() { return kDown <= P::kRows || threadIdx.x < kAcross * P::kRows; }
  static MICONV_INLINE uint32_t first() { return P::moved(0, row(), column() * kCopyBytes); }
  static MICONV_INLINE uint32_t place(uint32_t first, int copy) {
    return P::moved(first, copy * kRowStep, 0);
  }
};

// Where a copy comes from. One that is not inside its tensor brings zeros, and reads nothing.
struct Source {
  const char* address;
  bool inside;
};

}  // namespace miconv::mma
