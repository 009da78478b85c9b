// A patch is what one warp stores at a time: 16 rows of one line of columns. It passes through shared
// memory, which turns the tensor cores' layout into whole sectors of the result.
#pragma once

#include "gpu/sm90/schedule.h"

namespace miconv::sm90 {

constexpr int kPatchRows = 16, kPatchBytes = kPatchRows * kLineBytes;

// What the result's layout allows. As Storing in sm90_gemm.py.
enum class Storing : int {
  row_vectors,     // 16 bytes of a row at a time
  row_elements,    // columns are adjacent, but unaligned
  column_vectors,  // four rows are adjacent and aligned
  column_elements
};

template <class T>
struct Patch {
  static constexpr int kLine = kLineBytes / sizeof(T), kValues = kLine / 2, kVector = 16 / sizeof(T);
  using Values = float[kValues];  // a lane's share, in the order of wgmma's sums

  uint32_t address;
  int lane;
  int64_t own_row;  // the offset of row lane % 16, or -1
  Columns columns;
  int64_t column_stride;
  Storing storing;

  MICONV_INLINE void write(const Values& values) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 2) {
        const float* v = values + 8 * i;
        store_matrices(matrix_row(i),
                       {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])});
      } else {
        pair(i, 0) = {values[4 * i], values[4 * i + 1]};
        pair(i, 1) = {values[4 * i + 2], values[4 * i + 3]};
      }
    }
    __syncwarp();
  }

  // The lane's share, still packed.
  MICONV_INLINE void read(uint4 (&words)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 2) {
        words[i] = load_matrices(matrix_row(i));
      } else {
        const float2 top = pair(i, 0), bottom = pair(i, 1);
        words[i] = bit_cast<uint4>(float4{top.x, top.y, bottom.x, bottom.y});
      }
    }
    __syncwarp();
  }

  // Element i of a packed word.
  static MICONV_INLINE float unpack(uint32_t word, int i) {
    if constexpr (sizeof(T) == 2) {
      return widen(T{uint16_t(word >> 16 * i)});
    } else {
      return bit_cast<float>(word);
    }
  }

  MICONV_INLINE void copy_to(T* result) const {
    if (storing == Storing::row_vectors) {
      uint4 vectors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        vectors[i] = shared_at<uint4>(swizzled(address, 4 * i + lane / 8, lane % 8 * 16));
      for_each_vector(
          [&](int i, uint32_t, int64_t offset) { *reinterpret_cast<uint4*>(result + offset) = vectors[i]; });
    } else if (sizeof(T) == 4 && storing == Storing::column_vectors) {
      const int64_t row = row_offset(lane % 4 * 4);
#pragma unroll
      for (int column = lane / 4, i = 0; i < 4; ++i, column += 8) {
        const auto at = [&](int line) {
          return shared_at<uint32_t>(swizzled(address, lane % 4 * 4 + line, 4 * column));
        };
        const uint4 words = {at(0), at(1), at(2), at(3)};
        if (row >= 0 && column < columns.count)
          *reinterpret_cast<uint4*>(result + row + column * column_stride) = words;
      }
    } else if (storing == Storing::column_vectors) {
      // The matrices' rows are picked so that, transposed, they give lane l rows 4 (l % 4) to 4 (l % 4) + 3.
      const int64_t row = row_offset(lane % 4 * 4);
      const int line = lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 words = load_matrices_transposed(swizzled(address, line, 32 * i + lane / 16 * 16));
        const int column = 16 * i + lane / 4;
        T* to = result + row + column * column_stride;
        if (row >= 0 && column < columns.count) *reinterpret_cast<uint2*>(to) = {words.x, words.y};
        if (row >= 0 && column + 8 < columns.count)
          *reinterpret_cast<uint2*>(to + 8 * column_stride) = {words.z, words.w};
      }
    } else {
      move_elements([&](uint32_t at, int64_t) { return shared_at<T>(at); },
                    [&](uint32_t, int64_t offset, T value) { result[offset] = value; });
    }
    __syncwarp();
  }

  // Starts filling the patch from a tensor laid out as the result.
  MICONV_INLINE void request(const T* tensor) const {
    if (storing == Storing::row_vectors) {
      for_each_vector([&](int, uint32_t at, int64_t offset) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(at), "l"(tensor + offset) : "memory");
      });
    } else {
      move_elements([&](uint32_t, int64_t offset) { return tensor[offset]; },
                    [&](uint32_t at, int64_t, T value) { shared_at<T>(at) = value; });
    }
  }
  static MICONV_INLINE void await_request() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
  }

 private:
  static MICONV_INLINE uint32_t pack(float low, float high) {
    uint32_t word;
    if constexpr (std::is_same_v<T, Half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    }
    return word;
  }

  MICONV_INLINE uint32_t matrix_row(int i) const {
    return swizzled(address, lane % 16, 32 * i + lane / 16 * 16);
  }
  MICONV_INLINE float2& pair(int i, int half) const {
    return shared_at<float2>(swizzled(address, lane / 4 + 8 * half, 32 * i + lane % 4 * 8));
  }

  // The offset of the patch's first column in a row, or a negative number.
  MICONV_INLINE int64_t row_offset(int row) const {
    return __shfl_sync(~0u, own_row < 0 ? own_row : own_row + columns.offset, row);
  }

  template <class Visit>
  MICONV_INLINE void for_each_vector(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + lane / 8, column = lane % 8 * kVector;
      const int64_t offset = row_offset(row);
      if (offset >= 0 && column < columns.count)
        visit(i, swizzled(address, row, lane % 8 * 16), offset + column);
    }
  }

  // Moves single elements, with the lanes along whichever axis is adjacent in the result.
  template <class Get, class Put>
  MICONV_INLINE void move_elements(Get get, Put put) const {
    constexpr int kBatch = 4;
    const bool along_rows = storing == Storing::row_elements;
#pragma unroll 1
    for (int first = 0; first < kValues; first += kBatch) {
      uint32_t at[kBatch];
      int64_t offset[kBatch];
      T value[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = 32 * (first + i) + lane;
        const int row = along_rows ? index / kLine : lane % kPatchRows,
                  column = along_rows ? index % kLine : index / kPatchRows;
        const int64_t start = row_offset(row);
        at[i] = swizzled(address, row, column * sizeof(T));
        offset[i] = start >= 0 && column < columns.count ? start + column * column_stride : -1;
        if (offset[i] >= 0) value[i] = get(at[i], offset[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (offset[i] >= 0) put(at[i], offset[i], value[i]);
    }
  }
};

}  // namespace miconv::sm90
