// A patch is what one warp stores at a time: 16 rows of one line of columns. It passes through shared
// memory, which turns the tensor cores' layout into whole sectors of the result.
#pragma once

#include "gpu/common/pack.h"
#include "gpu/sm90/schedule.h"
#include "gpu/sm90/tensor_map.h"

namespace miconv::sm90 {

constexpr int kPatchRows = 16, kPatchBytes = kPatchRows * kLineBytes;

// What the result's layout allows. As Storing in gemm.py.
enum class Storing : int {
  row_vectors,     // 16 bytes of a row at a time
  row_elements,    // columns are adjacent, but unaligned
  column_vectors,  // four rows are adjacent and aligned
  column_elements
};

// Where a patch's rows lie, in units of a tensor's pitch. A negative offset means that the row does not
// exist.
struct PatchRows {
  int64_t own;         // row lane % 16
  int64_t vectors[4];  // the rows of the lane's vectors

  PatchRows() = default;
  MICONV_INLINE PatchRows(int64_t own_row, Storing storing, int lane) : own(own_row) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      vectors[i] = __shfl_sync(~0u, own, storing == Storing::row_vectors ? 4 * i + lane / 8 : lane % 4 * 4);
  }
};

template <class T>
struct Rounding {
  MICONV_INLINE uint32_t operator()(float low, float high) const { return pack_pair<T>(low, high); }
};

// ReLU with a ceiling, at a quarter of its cost on floats. Rounding keeps order, so it may come first.
template <class T>
struct RectifiedRounding {
  uint32_t ceilings;

  explicit MICONV_INLINE RectifiedRounding(float ceiling) : ceilings(pack_pair<T>(ceiling, ceiling)) {}

  MICONV_INLINE uint32_t operator()(float low, float high) const {
    uint32_t word;
    if constexpr (std::is_same_v<T, Half>) {
      asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
      asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(word) : "r"(ceilings));
    } else {
      asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
      asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(ceilings));
    }
    return word;
  }
};

template <class T>
struct Patch {
  static constexpr int kLine = kLineBytes / sizeof(T), kVector = 16 / sizeof(T), kPerWord = 4 / sizeof(T);
  static constexpr int kValues = kLine / 2;  // a lane's share, in the order of wgmma's sums

  uint32_t address;
  int lane;
  const PatchRows& rows;
  Columns columns;
  int64_t column_stride;
  Storing storing;

  // For a 16-bit type, round(low, high) makes a word of two values.
  template <class Round>
  MICONV_INLINE void write(const float* values, Round round) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 2) {
        const float* v = values + 8 * i;
        store_matrices(matrix_row(i),
                       {round(v[0], v[1]), round(v[2], v[3]), round(v[4], v[5]), round(v[6], v[7])});
      } else {
        pair(i, 0) = {values[4 * i], values[4 * i + 1]};
        pair(i, 1) = {values[4 * i + 2], values[4 * i + 3]};
      }
    }
    __syncwarp();
  }

  // Calls visit(value, the patch's element at its place) for each of the values.
  template <class Visit>
  MICONV_INLINE void read(float* values, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint4 quad;
      if constexpr (sizeof(T) == 2) {
        quad = load_matrices(matrix_row(i));
      } else {
        const float2 top = pair(i, 0), bottom = pair(i, 1);
        quad = bit_cast<uint4>(float4{top.x, top.y, bottom.x, bottom.y});
      }
      const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int j = 0; j < kVector; ++j)
        visit(values[kVector * i + j], unpack<T>(words[j / kPerWord], j % kPerWord));
    }
    __syncwarp();
  }

  // The lane's own word of each row.
  MICONV_INLINE void read_column(uint32_t (&words)[kPatchRows]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 four = load_matrices(vector_address(i));
      words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
    }
  }

  // Starts a store by TMA, which leaves out what lies beyond the tile's sample and group.
  MICONV_INLINE void send(const CUtensorMap& map, int column, int row, const TilePlace& place) const {
    publish_shared();
    __syncwarp();
    if (elect_one())
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];\n"
          "cp.async.bulk.commit_group;" ::"l"(&map),
          "r"(address), "r"(column), "r"(row), "r"(place.sample), "r"(place.group)
          : "memory");
  }

  MICONV_INLINE void copy_to(T* result, int pitch) const {
    result += columns.offset;
    if (storing == Storing::row_vectors) {
      uint4 vectors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) vectors[i] = shared_at<uint4>(vector_address(i));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_if(has_vector(i), result + lane % 8 * kVector + rows.vectors[i] * pitch, vectors[i]);
    } else if (storing == Storing::column_vectors) {
      copy_columns(result + rows.vectors[0] + lane / 4 * column_stride,
                   rows.vectors[0] < 0 ? 0 : columns.count - lane / 4);
    } else {
      move_elements<true>(result, address, rows.own * pitch, columns.count, column_stride, storing);
    }
  }

  // Starts filling the patch from a tensor that is laid out as the result, but for its pitch.
  MICONV_INLINE void request(const T* tensor, int pitch) const {
    tensor += columns.offset;
    if (storing == Storing::row_vectors) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (has_vector(i))
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(vector_address(i)),
                       "l"(tensor + lane % 8 * kVector + rows.vectors[i] * pitch)
                       : "memory");
    } else {
      move_elements<false>(const_cast<T*>(tensor), address, rows.own * pitch, columns.count, column_stride,
                           storing);
    }
  }
  static MICONV_INLINE void await_requests() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
  }

 private:
  MICONV_INLINE uint32_t matrix_row(int i) const {
    return swizzled(address, lane % 16, 32 * i + lane / 16 * 16);
  }
  MICONV_INLINE float2& pair(int i, int half) const {
    return shared_at<float2>(swizzled(address, lane / 4 + 8 * half, 32 * i + lane % 4 * 8));
  }
  MICONV_INLINE uint32_t vector_address(int i) const {
    return swizzled(address, 4 * i + lane / 8, lane % 8 * 16);
  }
  MICONV_INLINE bool has_vector(int i) const {
    return rows.vectors[i] >= 0 && lane % 8 * kVector < columns.count;
  }

  // Lane l stores rows 4 (l % 4) to 4 (l % 4) + 3 of every eighth column from l / 4 on.
  MICONV_INLINE void copy_columns(T* to, int count) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 2) {
        const int line = lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;  // transposed, these give those rows
        const uint4 words = load_matrices_transposed(swizzled(address, line, 32 * i + lane / 16 * 16));
        store_if(16 * i < count, to + 16 * i * column_stride, uint2{words.x, words.y});
        store_if(16 * i + 8 < count, to + (16 * i + 8) * column_stride, uint2{words.z, words.w});
      } else {
        const auto at = [&](int line) {
          return shared_at<float>(swizzled(address, lane % 4 * 4 + line, 32 * i + lane / 4 * 4));
        };
        const float4 column = {at(0), at(1), at(2), at(3)};
        store_if(8 * i < count, to + 8 * i * column_stride, column);
      }
    }
  }

  // Moves single elements, with the lanes along whichever axis is adjacent in the tensor.
  template <bool kToTensor>
  static __device__ __noinline__ void move_elements(T* tensor, uint32_t address, int64_t own_row, int count,
                                                    int64_t column_stride, Storing storing) {
    constexpr int kBatch = 4;
    const int lane = threadIdx.x % 32;
    const auto move = [&](auto locate) {
      uint32_t at[kBatch];
      T *element[kBatch], values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        int row, column;
        const int64_t start = locate(i, row, column);
        at[i] = swizzled(address, row, column * sizeof(T));
        element[i] = start >= 0 && column < count ? tensor + start + column * column_stride : nullptr;
        if (element[i]) values[i] = kToTensor ? shared_at<T>(at[i]) : *element[i];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (element[i]) (kToTensor ? *element[i] : shared_at<T>(at[i])) = values[i];
    };
    if (storing == Storing::row_elements) {
#pragma unroll 1
      for (int first = 0; first < kPatchRows; first += kBatch / kPerWord)
        move([&](int i, int& row, int& column) {
          row = first + i / kPerWord, column = lane + i % kPerWord * 32;
          return __shfl_sync(~0u, own_row, row);
        });
    } else {
#pragma unroll 1
      for (int first = 0; first < min(count, kLine); first += 2 * kBatch)
        move([&](int i, int& row, int& column) {
          row = lane % kPatchRows, column = first + lane / kPatchRows * kBatch + i;
          return own_row;
        });
    }
  }
};

}  // namespace miconv::sm90
