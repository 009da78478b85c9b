// The portable implicit GEMM's two views of a convolution: what its rows, columns and depth are, and how a
// step of each operand reaches shared memory. Both read runs of four channels, from tensors of any strides.
#pragma once

#include "gpu/common/axis_walk.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"

namespace miconv::tiled {

constexpr int kThreads = 256, kDepth = 16, kRun = 4;

// One step of an operand in shared memory. The padding spreads a run's rows over the banks.
template <class S, int kWidth>
using Panel = S[kDepth][kWidth + kRun];

struct TiledPlace {
  int row, column, group, phase;
};

// An `Offset` of 32 bits may wrap on its way, as long as the element that it finally names is in range.
template <class T, class Offset>
struct TiledOperand {
  const T* data;
  Offset stride[5], run_stride;
  bool whole_runs;  // whether every run is complete, adjacent and aligned

  TiledOperand(const Arguments& arguments, const std::string& name, int run_axis)
      : data(nullptr),
        run_stride(arguments.view(name).stride[run_axis]),
        whole_runs(arguments.integer(name + "_whole_runs")) {
    std::copy_n(arguments.view(name).stride, 5, stride);
  }

  // The first `count` elements of a run; the rest are zero.
  MICONV_INLINE Pack<T, kRun> run(Offset offset, int count) const {
    Pack<T, kRun> values = {};
    if (whole_runs) {
      if (count > 0) values = Pack<T, kRun>::of(data + offset);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        if (i < count) values.at[i] = data[Offset(offset + i * run_stride)];
    }
    return values;
  }
};

// Where the result's column lies, and how many columns from it on belong to the same pixel or tap.
struct Column {
  int64_t offset;
  int count, channel;
};

// Forward and backward-data. Rows are the result's pixels and columns its channels; the depth is the taps
// times the source's channels, padded to whole runs.
template <class T, class Offset>
struct TiledGather {
  static constexpr bool kHasEpilogue = true;
  TiledOperand<T, Offset> first, second;  // the pixels and the weights
  AxisWalk axes[3];
  Divisor runs_per_tap;
  int batch, summed, made;  // channels of a group in the source and in the result
  int64_t result_stride[5], column_stride;
  Offset weight_column_stride, weight_group_stride;

  explicit TiledGather(const Arguments& arguments)
      : first(arguments, "first", 1),
        second(arguments, "second", arguments.integer("backward_data") ? 0 : 1) {
    const Geometry g = arguments.geometry();
    const bool backward = arguments.integer("backward_data");
    for (int axis = 0; axis < 3; ++axis) axes[axis] = AxisWalk(g, axis, backward);
    batch = int(g.n);
    summed = int((backward ? g.k : g.c) / g.groups);
    made = int((backward ? g.c : g.k) / g.groups);
    runs_per_tap = Divisor(ceil_div(summed, kRun));
    std::copy_n(arguments.view("result").stride, 5, result_stride);
    column_stride = result_stride[1];
    weight_column_stride = second.stride[backward ? 1 : 0];
    weight_group_stride = g.k / g.groups * second.stride[0];
  }

  MICONV_INLINE int64_t row_offset(const TiledPlace& place, int row) const {
    int64_t offset = 0;
    bool inside = true;
    int phase = place.phase;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const int at = axes[i].positions.peel(row) * axes[i].phases.value + axes[i].phases.peel(phase);
      inside &= at < axes[i].result_size;
      offset += at * result_stride[2 + i];
    }
    return inside && row < batch ? offset + row * result_stride[0] : -1;
  }

  MICONV_INLINE Column column(const TiledPlace& place, int index) const {
    const int channel = place.group * made + index;
    return {channel * column_stride, made - index, channel};
  }

  // A thread loads one run of the depth, for every 64th row and column.
  template <int kM, int kN>
  class Loader {
    static constexpr int kRows = kM / 64, kColumns = (kN + 63) / 64;

   public:
    MICONV_INLINE Loader(const TiledGather& gemm, const TiledPlace& place) : g_(gemm), place_(place) {
      int number = place.phase;
#pragma unroll
      for (int i = 2; i >= 0; --i) phase_[i] = g_.axes[i].peel_phase(number);
    }

    MICONV_INLINE int steps() const {
      return (phase_[0].taps * phase_[1].taps * phase_[2].taps * g_.runs_per_tap.value + 3) / 4;
    }

    MICONV_INLINE void enter(int step) {
      int tap = 4 * step + run();
      channel_ = kRun * g_.runs_per_tap.peel(tap);
      if (tap != tap_) enter_tap(tap);
    }

    MICONV_INLINE Pack<T, kRun> fetch_a(int r) const {
      return g_.first.run(pixels_[r] + channel_ * g_.first.run_stride,
                          inside_ >> r & 1 ? g_.summed - channel_ : 0);
    }
    MICONV_INLINE Pack<T, kRun> fetch_b(int c) const {
      return g_.second.run(weights_ + channel_ * g_.second.run_stride + 64 * c * g_.weight_column_stride,
                           inside_ >> (kRows + c) & 1 ? g_.summed - channel_ : 0);
    }

    template <int kWidth, class S>
    MICONV_INLINE void put(Panel<S, kWidth>& panel, int part, const Pack<T, kRun>& values) const {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        if (kWidth >= 64 || line() < kWidth)
          panel[kRun * run() + i][line() + 64 * part] = widen(values.at[i]);
    }

   private:
    static MICONV_INLINE int run() { return threadIdx.x % 4; }
    static MICONV_INLINE int line() { return threadIdx.x / 4; }

    // Works everything out afresh: registers to keep it in are dearer than the time.
    MICONV_INLINE void enter_tap(int tap) {
      tap_ = tap;
      int corner[3];
      weights_ = place_.group * g_.weight_group_stride + (place_.column + line()) * g_.weight_column_stride;
#pragma unroll
      for (int i = 2; i >= 0; --i) {
        const int j = unsigned(tap) % phase_[i].taps;
        tap = unsigned(tap) / phase_[i].taps;
        corner[i] = phase_[i].origin + j * g_.axes[i].source_step;
        weights_ += (phase_[i].first_tap + j * g_.axes[i].tap_step) * g_.second.stride[2 + i];
      }
      inside_ = 0;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        int row = place_.row + line() + 64 * r;
        bool inside = true;
        pixels_[r] = place_.group * g_.summed * g_.first.run_stride;
#pragma unroll
        for (int i = 2; i >= 0; --i) {
          const int at = corner[i] + g_.axes[i].positions.peel(row) * g_.axes[i].position_step;
          inside &= g_.axes[i].reads(at);
          pixels_[r] += at * g_.first.stride[2 + i];
        }
        pixels_[r] += row * g_.first.stride[0];
        inside_ |= (inside && row < g_.batch) << r;
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c)
        inside_ |= (line() < kN && place_.column + line() + 64 * c < g_.made) << (kRows + c);
      if (tap > 0) inside_ = 0;
    }

    const TiledGather& g_;
    const TiledPlace place_;
    Phase phase_[3];
    int tap_ = -1, channel_;
    int inside_;  // a bit for each row, then each column, that exists under this tap
    Offset pixels_[kRows], weights_;
  };
};

// Backward-weights. Rows are y's channels; columns are the taps times x's channels, padded to whole runs; the
// depth is y's pixels.
template <class T, class Offset>
struct TiledWeightGradient {
  static constexpr bool kHasEpilogue = false;
  TiledOperand<T, Offset> first, second;  // x and y
  AxisWalk axes[3];
  Divisor runs_per_tap, filter[3];
  int batch, k, c, pixels;  // channels are per group
  int64_t result_stride[5], column_stride;

  explicit TiledWeightGradient(const Arguments& arguments)
      : first(arguments, "first", 1), second(arguments, "second", 1) {
    const Geometry g = arguments.geometry();
    for (int axis = 0; axis < 3; ++axis)
      axes[axis] = AxisWalk(g, axis, false), filter[axis] = Divisor(g.filter[axis]);
    batch = int(g.n), k = int(g.k / g.groups), c = int(g.c / g.groups);
    pixels = int(g.n * g.output[0] * g.output[1] * g.output[2]);
    runs_per_tap = Divisor(ceil_div(c, kRun));
    std::copy_n(arguments.view("result").stride, 5, result_stride);
    column_stride = result_stride[1];
  }

  MICONV_INLINE int64_t row_offset(const TiledPlace& place, int row) const {
    return row < k ? (place.group * k + row) * result_stride[0] : -1;
  }

  MICONV_INLINE Column column(const TiledPlace&, int index) const {
    int tap[3];
    Column at = locate(index, tap);
    at.offset = at.channel * column_stride;
#pragma unroll
    for (int i = 0; i < 3; ++i) at.offset += tap[i] * result_stride[2 + i];
    return at;
  }

  MICONV_INLINE Column locate(int index, int (&tap)[3]) const {
    int run = index / kRun;
    const int channel = kRun * runs_per_tap.peel(run);
#pragma unroll
    for (int i = 2; i >= 0; --i) tap[i] = filter[i].peel(run);
    return {0, run ? 0 : c - channel, channel};
  }

  // A thread loads one pixel of the depth, for every 16th run of rows and of columns.
  template <int kM, int kN>
  class Loader {
    static constexpr int kColumns = (kN + 63) / 64;

   public:
    MICONV_INLINE Loader(const TiledWeightGradient& gemm, const TiledPlace& place)
        : g_(gemm), pixel_(threadIdx.x / 2 % kDepth), line_(kRun * (threadIdx.x / 32 * 2 + threadIdx.x % 2)) {
      rows_left_ = g_.k - place.row - line_;
      y_ = (place.group * g_.k + place.row + line_) * g_.second.run_stride;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const Column at = g_.locate(place.column + line_ + 64 * j, distance_[j]);
        count_[j] = line_ < kN ? at.count : 0;
        x_[j] = (place.group * g_.c + at.channel) * g_.first.run_stride;
#pragma unroll
        for (int i = 0; i < 3; ++i) {
          distance_[j][i] = distance_[j][i] * g_.axes[i].dilation - g_.axes[i].pad;
          x_[j] += distance_[j][i] * g_.first.stride[2 + i];
        }
      }
    }

    MICONV_INLINE int steps() const { return (g_.pixels + kDepth - 1) / kDepth; }

    MICONV_INLINE void enter(int step) {
      int n = kDepth * step + pixel_, corner[3];
      x_pixel_ = 0, y_pixel_ = y_;
#pragma unroll
      for (int i = 2; i >= 0; --i) {
        const int at = g_.axes[i].positions.peel(n);
        corner[i] = at * g_.axes[i].position_step;
        x_pixel_ += corner[i] * g_.first.stride[2 + i];
        y_pixel_ += at * g_.second.stride[2 + i];
      }
      x_pixel_ += n * g_.first.stride[0];
      y_pixel_ += n * g_.second.stride[0];
      inside_ = 1 << kColumns;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        bool inside = true;
#pragma unroll
        for (int i = 0; i < 3; ++i) inside &= g_.axes[i].reads(corner[i] + distance_[j][i]);
        inside_ |= inside << j;
      }
      if (n >= g_.batch) inside_ = 0;
    }

    MICONV_INLINE Pack<T, kRun> fetch_a(int r) const {
      return g_.second.run(y_pixel_ + 64 * r * g_.second.run_stride, inside_ ? rows_left_ - 64 * r : 0);
    }
    MICONV_INLINE Pack<T, kRun> fetch_b(int j) const {
      return g_.first.run(x_pixel_ + x_[j], inside_ >> j & 1 ? count_[j] : 0);
    }

    template <int kWidth, class S>
    MICONV_INLINE void put(Panel<S, kWidth>& panel, int part, const Pack<T, kRun>& run) const {
      if (kWidth >= 64 || line_ < kWidth)
        Pack<S, kRun>::of(&panel[pixel_][line_ + 64 * part]) = {widen(run.at[0]), widen(run.at[1]),
                                                                widen(run.at[2]), widen(run.at[3])};
    }

   private:
    const TiledWeightGradient& g_;
    const int pixel_, line_;
    int rows_left_, count_[kColumns], distance_[kColumns][3];
    int inside_;  // a bit for each run of columns whose pixel exists, then one for y's pixel
    Offset y_, x_[kColumns], x_pixel_, y_pixel_;
  };
};

}  // namespace miconv::tiled
