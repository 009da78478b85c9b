// The matrix product of two operands that were laid out for it. Unlike gemm.h's, its rows need no register
// each, so a narrow tile can be taller.
//
//   C[i][j] (+)= sum over s of A[s / kLanes][i][s % kLanes] * B[s][j]
#pragma once

#include "cpu/gemm.h"

namespace miconv {

constexpr int kStepsAtOnce = 4;

struct PackedProduct {
  const float* a;
  int64_t a_plane, depth;  // the depth is a multiple of kStepsAtOnce
  const float* b;
  float* c;
  int64_t c_pitch;
  bool accumulate;
  Sweep near, far;  // over the next product's operand, and over the tensors
};

MICONV_INLINE void sweep_steps(Sweep& sweep) {
#pragma GCC unroll 4
  for (int i = 0; i < kStepsAtOnce; ++i) prefetch(sweep.address + i * sweep.step);
  sweep.address += kStepsAtOnce * sweep.step;
}

template <int rows, int vectors>
void multiply_packed(PackedProduct& p) {
  Floats sums[rows][vectors];
#pragma GCC unroll 16
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) sums[i][j] = Floats{};
  }
  const float *plane = p.a, *b = p.b;
  Sweep near = p.near, far = p.far;
  for (int64_t left = p.depth; left > 0; left -= kLanes, plane += p.a_plane) {
    for (const float *a = plane, *end = a + lanes_of(left); a != end; a += kStepsAtOnce) {
      sweep_steps(near);
      if (far.step) sweep_steps(far);
#pragma GCC unroll 4
      for (int step = 0; step < kStepsAtOnce; ++step, b += vectors * kLanes) {
        Floats columns[vectors];
#pragma GCC unroll 4
        for (int j = 0; j < vectors; ++j) columns[j] = load(b + j * kLanes);
#pragma GCC unroll 16
        for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
          for (int j = 0; j < vectors; ++j)
            sums[i][j] = multiply_add(broadcast(a[i * kLanes + step]), columns[j], sums[i][j]);
        }
      }
    }
  }
  p.near = near;
  const bool accumulate = p.accumulate;
  const int64_t pitch = p.c_pitch;
  float* to = p.c;
#pragma GCC unroll 16
  for (int i = 0; i < rows; ++i, to += pitch) {
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j)
      store(to + j * kLanes, accumulate ? sums[i][j] + load(to + j * kLanes) : sums[i][j]);
  }
}

// The register tiles of one width. As _register_rows in solvers/cpu/toom_cook.py.
class PackedTiles {
 public:
  PackedTiles(int64_t vectors, int64_t rows) {
    if (vectors == 1) choose<1>();
    if (vectors == 2) choose<2>();
    if (vectors == 3) choose<3>();
    if constexpr (kVectorRegisters == 32)
      if (vectors == 4) choose<4>();
    if (!kernels_) throw std::logic_error("no register tile has that width");
    count = ceil_div(rows, most_rows_), height_ = rows / count, taller_ = rows % count;
  }

  int64_t count;

  // Calls before() ahead of each tile. Moves p.a and p.c past the rows.
  template <class Before>
  MICONV_INLINE void multiply(PackedProduct& p, Before before) const {
    for (int64_t tile = 0; tile < count; ++tile) {
      const int64_t height = height_ + (tile < taller_);
      before();
      kernels_[height - 1](p);
      p.a += height * kLanes;
      p.c += height * p.c_pitch;
    }
  }

 private:
  using Kernel = void (*)(PackedProduct&);
  // NEON also has a register for each row of A.
  static constexpr int kSums = kVectorRegisters == 32 && kLanes == 4 ? 20 : kVectorRegisters * 3 / 4;

  template <int vectors>
  void choose() {
    choose<vectors>(std::make_integer_sequence<int, std::min(12, kSums / vectors)>{});
  }

  template <int vectors, int... row>
  void choose(std::integer_sequence<int, row...>) {
    static constexpr Kernel kKernels[] = {multiply_packed<row + 1, vectors>...};
    kernels_ = kKernels;
    most_rows_ = sizeof...(row);
  }

  const Kernel* kernels_ = nullptr;
  int64_t most_rows_ = 0, height_, taller_;
};

}  // namespace miconv
