// The arithmetic of an inverted residual block's layers. Hidden pixels are kept as one plane for each vector
// of channels, so the depthwise filter streams through them.
#pragma once

#include "common/merged_layer.h"
#include "cpu/gemm.h"
#include "cpu/simd_math.h"

namespace miconv::merged {

constexpr int kRun = 7;  // results of the depthwise filter in registers, as in solvers/merged/cpu_inverted.py
constexpr int kMostVectors = kVectorRegisters == 32 ? 4 : 3;

using Activator = Activate<Activation::MICONV_ACTIVATION, float>;

// The activations of some sums, whose scale is in the weights.
template <int count, class F, class Sum>
MICONV_INLINE Several<count> activated(const F f, Floats shift, Sum sum) {
  const auto x = Several<count>::of([&](int i) MICONV_LAMBDA { return sum(i) + shift; });
  if constexpr (has_long_gate(F::kMode)) return times_gate<F::kMode>(x);
  return Several<count>::of([&](int i) MICONV_LAMBDA {
    return F::kMode == Activation::clipped_relu ? clamp_lanes(x[i], 0, f.alpha) : f(x[i]);
  });
}

struct Expansion : Product {
  int64_t places;  // from a row's entry in the table to that of its result, which counts floats from c
  const Floats* shifts;
  int64_t plane;
  Activator activate;

  template <int rows, int vectors>
  MICONV_INLINE void finish(const Floats (&sums)[rows][vectors]) const {
    const Activator f = activate;
    float* to[rows];
#pragma GCC unroll 16
    for (int i = 0; i < rows; ++i) to[i] = c + this->rows[places + i];
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) {
      const auto values = activated<rows>(f, shifts[j], [&](int i) MICONV_LAMBDA { return sums[i][j]; });
      const int64_t offset = j * plane;
#pragma GCC unroll 16
      for (int i = 0; i < rows; ++i) store(to[i] + offset, values[i]);
    }
  }
};

// A layer's weights as [vectors, terms, lanes], times their channels' scales, and its shifts.
struct Packed {
  int64_t channels, terms, vectors, weights_at, shifts_at;

  Packed(Scratch& scratch, int64_t channels, int64_t terms)
      : channels(channels),
        terms(terms),
        vectors(ceil_div(channels, kLanes)),
        weights_at(scratch.reserve(vectors * terms * kLanes)),
        shifts_at(scratch.reserve(vectors * kLanes)) {}

  void fill(float* scratch, const float* weights, const Epilogue<float>& epilogue) const {
    for (int64_t first = 0; first < channels; first += kLanes) {
      const int count = lanes_of(channels - first);
      Floats scale{}, shift{};
      for (int i = 0; i < count; ++i) {
        const Affine<float> line = epilogue.affine(first + i);
        scale[i] = line.scale, shift[i] = line.shift;
      }
      store(scratch + shifts_at + first, shift);
      Floats* to = reinterpret_cast<Floats*>(scratch + weights_at + first * terms);
      for (int64_t term = 0; term < terms; term += kLanes) {
        Floats square[kLanes];
        const int length = lanes_of(terms - term);
        const auto next =
            reinterpret_cast<uintptr_t>(weights + first * terms) + (terms + term) * kVectorBytes;
        for (int64_t at = 0; at < length * kVectorBytes; at += kLineBytes) prefetch(next + at);
        load_transposed(weights + first * terms + term, count, terms, length, square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          if (i < length) to[term + i] = square[i] * scale;
      }
    }
  }

  const float* weights(const float* scratch, int64_t v) const {
    return scratch + weights_at + v * terms * kLanes;
  }
  const Floats* shifts(const float* scratch) const {
    return reinterpret_cast<const Floats*>(scratch + shifts_at);
  }
};

template <int kSide, int kStride>
void filter_row(const float* const (&rows)[5], const float* weights, const Floats shift, const Activator f,
                int64_t width, float* to) {
  for (int64_t x = 0; x < width; x += kRun) {
    Floats sums[kRun] = {};
#pragma GCC unroll 1
    for (int r = 0; r < kSide; ++r) {
      const float *from = rows[r] + x * kStride * kLanes, *taps = weights + r * kSide * kLanes;
      Floats tap[kSide];
#pragma GCC unroll 5
      for (int s = 0; s < kSide; ++s) tap[s] = load(taps + s * kLanes), in_register(tap[s]);
#pragma GCC unroll 32
      for (int column = 0; column < (kRun - 1) * kStride + kSide; ++column) {
        Floats value = load(from + column * kLanes);
        in_register(value);
#pragma GCC unroll 5
        for (int s = column % kStride; s < kSide; s += kStride)
          if (const int i = (column - s) / kStride; s <= column && i < kRun)
            sums[i] = multiply_add(value, tap[s], sums[i]);
      }
    }
    const auto values = activated<kRun>(f, shift, [&](int i) MICONV_LAMBDA { return sums[i]; });
#pragma GCC unroll 7
    for (int i = 0; i < kRun; ++i) store(to + (x + i) * kLanes, values[i]);
  }
}

}  // namespace miconv::merged
