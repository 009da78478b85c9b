// The one matrix product under igemm, pointwise and winograd:
//
//   C[i][j] (+)= sum over s of A(rows[i] + steps[s]) * B[j / kLanes][s][j % kLanes]
//
// A is read through two tables of byte offsets, so a row may be a pixel and a step a tap and a channel, or
// the other way round. Each product starts from zero and is added to C at the end, which blocks long sums.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/schedule.h"

namespace miconv {

constexpr int kUnrolledSteps = kVectorBytes == 32 ? 4 : 1;  // AVX2's short steps feel the loop's own cost

struct Product {
  const void* a;
  const int64_t *rows, *steps;
  int64_t depth;
  const float* b;
  int64_t b_plane;
  float* c;
  int64_t c_pitch;
  bool accumulate;
  int64_t b_step = kLanes;
  Sweep sweep{reinterpret_cast<uintptr_t>(this), 0};

  template <int rows, int vectors>
  MICONV_INLINE void finish(const Floats (&sums)[rows][vectors]) const {
    float* to = c;
#pragma GCC unroll 16
    for (int i = 0; i < rows; ++i, to += c_pitch) {
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) store(to + j * kLanes, sums[i][j]);
    }
  }
};

// P is Product, or a subclass that finishes the sums in its own way.
template <class P, int rows, int vectors>
void multiply_tile(P& p) {
  const char* a[rows];
  Floats sums[rows][vectors];
#pragma GCC unroll 16
  for (int i = 0; i < rows; ++i) {
    a[i] = static_cast<const char*>(p.a) + p.rows[i];
    asm("" : "+r"(a[i]));  // or the compiler takes the sum apart again, and runs out of registers
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) sums[i][j] = Floats{};
  }
  const float* b = p.b;
  Sweep sweep = p.sweep;
#pragma GCC unroll kUnrolledSteps
  for (const int64_t *step = p.steps, *end = step + p.depth; step != end; ++step, b += p.b_step) {
    Floats columns[vectors];
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) columns[j] = load(b + j * p.b_plane);
    prefetch(sweep.address);
    sweep.address += sweep.step;
#pragma GCC unroll 16
    for (int i = 0; i < rows; ++i) {
      float term;
      memcpy(&term, a[i] + *step, sizeof term);
      const Floats terms = kTermsPerLane == 1 ? broadcast(term) : Floats(Words{} + bit_cast<uint32_t>(term));
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) sums[i][j] = dot_add(terms, columns[j], sums[i][j]);
    }
  }
  p.sweep.address = sweep.address;
  if (p.accumulate) {
#pragma GCC unroll 16
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) sums[i][j] += load(p.c + i * p.c_pitch + j * kLanes);
    }
  }
  p.finish(sums);
}

// The tiles of one width, by their number of rows.
template <class P = Product>
class Tiles {
 public:
  explicit Tiles(int64_t vectors) {
#define VARIANT(registers, lanes, width, rows)                                \
  if constexpr (registers == kVectorRegisters && (!lanes || lanes == kLanes)) \
    if (vectors == width) choose<width>(std::make_integer_sequence<int, rows>{});
#include "cpu/gemm_tiles.inc"
#undef VARIANT
    if (!kernels_) throw std::logic_error("no register tile has that width");
  }

  int64_t count(int64_t rows) const { return ceil_div(rows, most_rows_); }

  // Cuts rows into tiles of nearly equal height, and calls visit(first row, rows) for each.
  template <class Visit>
  MICONV_INLINE void for_each(int64_t rows, Visit visit) const {
    for_each_part(rows, most_rows_, visit);
  }

  MICONV_INLINE void multiply_one(P& p, int64_t rows) const { kernels_[rows - 1](p); }

  // Calls before() ahead of each tile. Leaves p as it was, but for its prefetch address.
  template <class Before>
  void multiply(P& p, int64_t rows, Before before) const {
    const int64_t* table = p.rows;
    float* c = p.c;
    for_each(rows, [&](int64_t first, int64_t height) {
      before();
      p.rows = table + first;
      p.c = c + first * p.c_pitch;
      multiply_one(p, height);
    });
    p.rows = table;
    p.c = c;
  }

 private:
  using Kernel = void (*)(P&);

  template <int vectors, int... row>
  void choose(std::integer_sequence<int, row...>) {
    static constexpr Kernel kKernels[] = {multiply_tile<P, row + 1, vectors>...};
    kernels_ = kKernels;
    most_rows_ = sizeof...(row);
  }

  const Kernel* kernels_ = nullptr;
  int64_t most_rows_ = 0;
};

}  // namespace miconv
