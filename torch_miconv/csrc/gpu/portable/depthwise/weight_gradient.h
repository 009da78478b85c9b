// Depthwise backward-weights. A thread block takes one part of the filter, a few rows of one chunk, and each
// thread sums that part over its patches of y. A second kernel adds the workers' partial sums.
#pragma once

#include "gpu/common/partials.h"
#include "gpu/portable/depthwise/patch.h"

namespace miconv::depthwise {

struct GradientJob {
  Layout layout;
  Tensor x, y, w;  // `w` gives the strides of each worker's partial sums
  Divisor multiplier, chunks, row_blocks;
  int64_t elements;
  S* partials;
};

template <int kCount>
struct Sums {
  S at[kCount];

  MICONV_INLINE Sums operator+(Sums other) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) other.at[i] += at[i];
    return other;
  }
};

template <class Shape>
__global__ void __launch_bounds__(kThreads, 2) depthwise_weights(const GradientJob job) {
  constexpr int kChannels = Shape::kChannels, kHeight = Shape::kHeight, kTaps = Shape::kTaps,
                kRows = Shape::kFilterRows;
  __shared__ Sums<kTaps * kChannels> shares[kThreads];
  const Layout& layout = job.layout;
  const PatchAxis &depth = layout.axes[0], &height = layout.axes[1], &width = layout.axes[2];
  const Thread thread(layout);
  const int channel = (thread.first_lane + thread.lane) * kChannels;
  const bool active = channel < layout.channels;
  int t = thread.part;
  const int first_tap = job.chunks.peel(t) * kTaps, first_row = job.row_blocks.peel(t) * kRows;
  const int filter_rows = height.filter - first_row;
  await_previous_kernel();

  Sums<kTaps * kChannels> sums[kRows] = {};
  for (int patch = thread.first_patch; active && patch < layout.patches; patch += thread.patch_step) {
    int n = patch;
    const int q = width.peel_patch(n, Shape::kWidth), p = height.peel_patch(n, kHeight),
              o = depth.peel_patch(n, 1);
    const int d = o * depth.position_step + t * depth.dilation - depth.pad;
    const int h = p * height.position_step + first_row * height.dilation - height.pad;
    const int w = q * width.position_step + first_tap * width.dilation - width.pad;
    const uint32_t x_mask = inside_mask<Shape::kSpan>(w, width.load_step<Shape>(), width.source_size);
    const uint32_t y_mask = inside_mask<Shape::kWidth>(q, width.interleave.value, width.result_size);
    const int rows = __popc(inside_mask<kHeight>(p, height.interleave.value, height.result_size));
    constexpr int kSourceRows = (kHeight - 1) * Shape::kStep + kRows;
    const uint32_t row_mask = inside_mask<kSourceRows>(h, height.dilation, height.source_size) &
                              (1u << max((rows - 1) * Shape::kStep + min(filter_rows, kRows), 0)) - 1;
    if (!depth.reads(d) || !x_mask || !row_mask) continue;

    const int64_t *xs = job.x.stride, *ys = job.y.stride;
    const T* x =
        job.x.data + n * xs[0] + job.multiplier.quotient(channel) * xs[1] + d * xs[2] + h * xs[3] + w * xs[4];
    const T* y = job.y.data + n * ys[0] + channel * ys[1] + o * ys[2] + p * ys[3] + q * ys[4];
    // Rows load ahead of their use, and a missing one as zeros. A small filter, bound by memory, looks
    // further.
    constexpr int kAhead = kTaps > 3 ? 2 : 64 / Shape::kSpan;
    Row<Shape::kSpan, kChannels> loaded[kSourceRows];
    const auto load = [&](int row) {
      if (row < kSourceRows)
        loaded[row].load(x + row * height.dilation * xs[3], job.x.step_bytes,
                         row_mask >> row & 1 ? x_mask : 0);
    };
#pragma unroll
    for (int row = 0; row < kAhead; ++row) load(row);
    S gradients[kHeight][Shape::kWidth * kChannels];
#pragma unroll
    for (int i = 0; i < kHeight; ++i) {
      Row<Shape::kWidth, kChannels> row;
      row.load(y + i * height.interleave.value * ys[3], job.y.step_bytes, i < rows ? y_mask : 0);
      row.widen_to(gradients[i]);
    }
#pragma unroll
    for (int row = 0; row < kSourceRows; ++row) {
      S pixels[Shape::kSpan * kChannels];
      loaded[row].widen_to(pixels);
      load(row + kAhead);
#pragma unroll
      for (int i = 0; i < kHeight; ++i) {
        const int r = row - i * Shape::kStep;
        if (r < 0 || r >= kRows || (kTaps > 3 && (r >= filter_rows || i >= rows))) continue;
#pragma unroll
        for (int j = 0; j < Shape::kWidth; ++j)
#pragma unroll
          for (int e = 0; e < kTaps * kChannels; ++e)
            sums[r].at[e] +=
                gradients[i][j * kChannels + e % kChannels] * pixels[j * Shape::kStep * kChannels + e];
      }
    }
  }

  // All the threads write, with the taps fastest, as the weights lie.
  const int64_t* ws = job.w.stride;
  const int first_channel = thread.first_lane * kChannels;
  const int entries = min(layout.lanes.value * kChannels, layout.channels - first_channel) * kTaps;
  S* partial = job.partials + thread.worker * job.elements + first_channel * ws[0] + t * ws[2] +
               first_row * ws[3] + first_tap * ws[4];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r >= filter_rows) return;
    share_totals(layout, sums[r], shares);
    for (int entry = threadIdx.x; entry < entries; entry += kThreads) {
      const int c = entry / kTaps, s = entry % kTaps;
      S total = 0;
#pragma unroll
      for (int from = 0; from < kThreads; from += 32)
        total += shares[from + c / kChannels].at[s * kChannels + c % kChannels];
      if (first_tap + s < width.filter) partial[c * ws[0] + r * ws[3] + s * ws[4]] = total;
    }
  }
}

template <class Shape>
Step prepare(const Arguments& arguments) {
  const View x = arguments.view("first"), y = arguments.view("second"), w = arguments.view("result"),
             partials = arguments.view("partials");
  const EpilogueArguments epilogue(arguments);
  const Layout layout(arguments);
  const GradientJob prepared{layout,
                             Tensor(x, layout.axes[2].load_step<Shape>()),
                             Tensor(y, layout.axes[2].store_step()),
                             Tensor(w, 0),
                             Divisor(arguments.integer("multiplier")),
                             Divisor(ceil_div(w.size[4], Shape::kTaps)),
                             Divisor(ceil_div(w.size[3], Shape::kFilterRows)),
                             w.numel()};
  return [=](const Call& call) {
    GradientJob job = prepared;
    job.x.data = x.data<T>(call);
    job.y.data = y.data<T>(call);
    job.partials = partials.data<S>(call);
    launch(call, depthwise_weights<Shape>, job.layout.grid(), job);
    launch_add_partials<T>(call, partials, w, epilogue);
  };
}

}  // namespace miconv::depthwise
