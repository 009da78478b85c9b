// Depthwise forward and backward-data. A thread block keeps one phase's weights for its channels in shared
// memory, padded with zeros to whole chunks.
#pragma once

#include "common/epilogue.h"
#include "common/moments.h"
#include "gpu/common/activate.h"
#include "gpu/portable/depthwise/patch.h"

namespace miconv::depthwise {

// The most that the weights take, so that a block stays within 64 KiB; as in depthwise.py.
constexpr int kTableBytes = (sizeof(S) == 8 ? 61 : 62) * 1024;
constexpr size_t kLargeBytes = 24 << 20;

struct GatherJob {
  Layout layout;
  Tensor source, weights, result;
  int fan_in;       // source channels that a result channel sums: the multiplier, in backward-data
  Divisor fan_out;  // result channels that a source channel feeds: the multiplier, in forward
  S* moments;
  Epilogue<S> epilogue;
};

template <class Shape>
using Sums = S[Shape::kHeight * Shape::kWidth * Shape::kChannels];

// Takes a thread's sums through the epilogue to the result.
template <class Shape>
class PatchStore {
  static constexpr int kChannels = Shape::kChannels, kRowSums = Shape::kWidth * kChannels;

 public:
  MICONV_INLINE PatchStore(const GatherJob& job, int channel)
      : job_(job), plain_(job.epilogue.is_identity()) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      lines_[c] = plain_ ? Affine<S>{} : job.epilogue.affine(channel + c);
      if constexpr (kRich) parameters_[c] = job.epilogue.parameters(channel + c);
    }
  }

  // The patch has `rows` rows, from `corner` on, and the columns in `mask`.
  MICONV_INLINE void store(int64_t corner, int rows, uint32_t mask, Sums<Shape>& sums) {
    const int64_t row_stride = job_.layout.axes[1].store_step() * job_.result.stride[3];
    PatchFragment fragment{*this, corner, row_stride, rows, mask, sums};
    apply_epilogue<Sharing::addition>(job_.epilogue.recipe(plain_), fragment);
    if (job_.moments) fragment.for_each_row([&](int64_t, const S* values) { tally(mask, values); });
  }

  MICONV_INLINE Moments<S> moments(int c) const {
    return Moments<S>::around(pivot_[c], count_, sum_[c], squares_[c]);
  }

 private:
  struct PatchFragment {
    const PatchStore& owner;
    int64_t corner, row_stride;
    int rows;
    uint32_t mask;
    Sums<Shape>& sums;

    template <class Visit>
    MICONV_INLINE void for_each_row(Visit visit) {
#pragma unroll
      for (int row = 0; row < Shape::kHeight; ++row)
        if (row < rows) visit(corner + row * row_stride, sums + row * kRowSums);
    }

    template <class Visit>
    MICONV_INLINE void with_affine(Visit visit) {
#pragma unroll
      for (int e = 0; e < Shape::kHeight * kRowSums; ++e) visit(sums[e], owner.lines_[e % kChannels]);
    }

    template <class Visit>
    MICONV_INLINE void with_residual(Visit visit) {
      const GatherJob& job = owner.job_;
      for_each_row([&](int64_t offset, S* values) {
        Row<Shape::kWidth, kChannels> added;
        added.load(static_cast<const T*>(job.epilogue.residual) + offset, job.result.step_bytes, mask);
#pragma unroll
        for (int e = 0; e < kRowSums; ++e) visit(values[e], added.at(e / kChannels, e % kChannels));
      });
    }

    MICONV_INLINE void activate() {
      const ActivationParameters<S> even = owner.parameters_[0], odd = owner.parameters_[kChannels - 1];
      activate_all(owner.job_.epilogue.activation, sums, [&](int e) {
        return ActivationParameters<S>{e & 1 ? odd.alpha : even.alpha, e & 1 ? odd.beta : even.beta};
      });
    }

    MICONV_INLINE void store(int stage) {
      T* tensor = stage == kResult ? owner.job_.result.data : static_cast<T*>(owner.job_.epilogue.sums);
      for_each_row([&](int64_t offset, const S* values) { owner.write_row(tensor + offset, mask, values); });
    }
  };

  MICONV_INLINE void write_row(T* first, uint32_t mask, const S* values) const {
#pragma unroll
    for (int i = 0; i < Shape::kWidth; ++i) {
      Word<kChannels>& to = word_at<kChannels>(first, i, job_.result.step_bytes);
      const Word<kChannels> word = rounded(values + i * kChannels);
      if (mask >> i & 1) to = word;
    }
  }

  static MICONV_INLINE Word<kChannels> rounded(const S* values) {
    if constexpr (sizeof(T) == 2 && kChannels == 2) {
      return pack_pair<T>(values[0], values[1]);
    } else {
      Pack<T, kChannels> pack;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) pack.at[c] = narrow<T>(values[c]);
      return bit_cast<Word<kChannels>>(pack);
    }
  }

  MICONV_INLINE void tally(uint32_t mask, const S* values) {
#pragma unroll
    for (int e = 0; e < kRowSums; ++e) {
      const int c = e % kChannels;
      const S stored = Row<1, kChannels>{{rounded(values + e - c)}}.at(0, c);
      if (e < kChannels && count_ == 0) pivot_[c] = stored;  // a row's first pixel always exists
      if (mask >> e / kChannels & 1)
        sum_[c] += stored - pivot_[c], squares_[c] += (stored - pivot_[c]) * (stored - pivot_[c]);
    }
    count_ += __popc(mask);
  }

  const GatherJob& job_;
  const bool plain_;
  Affine<S> lines_[kChannels];
  ActivationParameters<S> parameters_[kChannels] = {};
  S count_ = 0, pivot_[kChannels] = {}, sum_[kChannels] = {}, squares_[kChannels] = {};
};

// The table is [fan_in x depth taps][padded height taps][padded width taps][the block's channels].
template <class Shape>
MICONV_INLINE void stage_weights(const GatherJob& job, const Thread& thread, const Phase (&phase)[3],
                                 int rows, int padded, int channel, S* table) {
  const Layout& layout = job.layout;
  const int64_t* stride = job.weights.stride;
  const int entries = job.fan_in * phase[0].taps * rows * padded;
#pragma unroll 3
  for (unsigned entry = layout.lanes.quotient(threadIdx.x); entry < entries;
       entry += layout.lanes.quotient(kThreads)) {
    const unsigned row = entry / padded, plane = row / rows;
    const int tap[3] = {int(plane % phase[0].taps), int(row % rows), int(entry % padded)};
    int64_t offset = (channel * job.fan_in + plane / phase[0].taps) * stride[0];
#pragma unroll
    for (int i = 0; i < 3; ++i)
      offset += (phase[i].first_tap + tap[i] * layout.axes[i].tap_step) * stride[2 + i];
#pragma unroll
    for (int c = 0; c < Shape::kChannels; ++c)
      table[(entry * layout.lanes.value + thread.lane) * Shape::kChannels + c] =
          tap[1] < phase[1].taps && tap[2] < phase[2].taps ? widen(job.weights.data[offset + c * stride[0]])
                                                           : 0;
  }
}

// One chunk of every filter row, under one patch.
template <class Shape>
struct Chunk {
  static constexpr int kChannels = Shape::kChannels, kRowSums = Shape::kWidth * kChannels;
  using SourceRow = Row<Shape::kSpan, kChannels>;
  const GatherJob& job;
  const T* source;  // the column under the chunk's first tap, at row 0
  uint32_t mask;
  int first_row, rows, taps;  // of the source, the patch and the filter
  const S* weights;
  int row_pitch;

  MICONV_INLINE void add_to(Sums<Shape>& sums) const {
    constexpr bool kRowsFit = kMaySpill || Shape::kStep * kChannels < 4;  // in registers
    if constexpr (Shape::kTaps <= 3 && Shape::kHeight > 1 && kRowsFit) {
      if (taps <= Shape::kFilterRows && rows > 1 && job.layout.axes[1].taps_apart == Shape::kStep)
        return add_unrolled(sums);
    }
    add_row_by_row(sums);
  }

 private:
  MICONV_INLINE void load(int row, bool wanted, SourceRow& pixels) const {
    const PatchAxis& height = job.layout.axes[1];
    const int h = first_row + row * height.source_step;
    pixels.load(source + h * job.source.stride[3], job.source.step_bytes,
                wanted && height.reads(h) ? mask : 0);
  }

  MICONV_INLINE void multiply(const S (&pixels)[Shape::kSpan * kChannels], int tap_row, S* sums) const {
    pin_on_amd(tap_row);
#pragma unroll
    for (int s = 0; s < Shape::kTaps; ++s) {
      const auto weight =
          Pack<S, kChannels>::of(weights + tap_row * row_pitch + s * job.layout.lanes.value * kChannels);
#pragma unroll
      for (int e = 0; e < kRowSums; ++e)
        sums[e] +=
            weight.at[e % kChannels] * pixels[(e / kChannels * Shape::kStep + s) * kChannels + e % kChannels];
    }
  }

  // A small filter is bound by memory, so many rows' loads must be in flight together.
  MICONV_INLINE void add_unrolled(Sums<Shape>& sums) const {
    constexpr int kRows = (Shape::kHeight - 1) * Shape::kStep + Shape::kFilterRows,
                  kAhead = 51 / Shape::kSpan;
    SourceRow loaded[kRows];
    const int wanted_rows = (rows - 1) * Shape::kStep + taps;
#pragma unroll
    for (int row = -kAhead; row < kRows; ++row) {
      if (row >= 0) {
        S pixels[Shape::kSpan * kChannels];
        loaded[row].widen_to(pixels);
#pragma unroll
        for (int i = 0; i < Shape::kHeight; ++i)
          if (const int tap = row - i * Shape::kStep; tap >= 0 && tap < Shape::kFilterRows)
            multiply(pixels, tap, sums + i * kRowSums);
#pragma unroll
        for (S& sum : sums) pin_on_amd(sum);
      }
      if (row + kAhead < kRows) load(row + kAhead, row + kAhead < wanted_rows, loaded[row + kAhead]);
    }
  }

  // Each row loads while the one before it is multiplied. Rows outside the source are skipped.
  MICONV_INLINE void add_row_by_row(Sums<Shape>& sums) const {
    const PatchAxis& height = job.layout.axes[1];
    int row = 0, end = (rows - 1) * height.taps_apart + taps;
    if (height.source_step == 1) row = max(-first_row, 0), end = min(end, height.source_size - first_row);
    const int64_t row_stride = height.source_step * job.source.stride[3];
    const T* next_row = source + first_row * job.source.stride[3] + row * row_stride;
    SourceRow next;
    const auto load_next = [&](int index) {
      const bool exists = index < end && height.reads(first_row + index * height.source_step);
      if (exists) next.load(next_row, job.source.step_bytes, mask);
      next_row += row_stride;
      return exists ? rows : 0;
    };
#pragma unroll 1
    for (int next_reaches = load_next(row); row < end; ++row) {
      S pixels[Shape::kSpan * kChannels];
      next.widen_to(pixels);
      const int reaches = next_reaches;
      next_reaches = load_next(row + 1);
#pragma unroll
      for (int i = 0; i < Shape::kHeight; ++i)
        if (const int tap = row - i * height.taps_apart; unsigned(tap) < unsigned(taps) && i < reaches)
          multiply(pixels, tap, sums + i * kRowSums);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(kThreads, kMaySpill ? 3 : 2) depthwise_gather(const GatherJob job) {
  constexpr int kChannels = Shape::kChannels, kHeight = Shape::kHeight;
  extern __shared__ Pack<S, 2> shared_memory[];
  __shared__ Moments<S> shares[kThreads];
  S* table = shared_memory->at;
  const Layout& layout = job.layout;
  const PatchAxis &depth = layout.axes[0], &height = layout.axes[1], &width = layout.axes[2];
  const Thread thread(layout);
  const bool active = (thread.first_lane + thread.lane) * kChannels < layout.channels;
  const int channel = active ? (thread.first_lane + thread.lane) * kChannels : 0;
  Phase phase[3];
  int number = thread.part;
#pragma unroll
  for (int i = 2; i >= 0; --i) phase[i] = layout.axes[i].peel_phase(number);
  const int chunks = (phase[2].taps + Shape::kTaps - 1) / Shape::kTaps,
            tap_pitch = layout.lanes.value * kChannels;
  const int row_pitch = chunks * Shape::kTaps * tap_pitch;
  const int table_rows = max(phase[1].taps, Shape::kTaps <= 3 ? Shape::kFilterRows : 0);
  await_previous_kernel();
  stage_weights<Shape>(job, thread, phase, table_rows, chunks * Shape::kTaps, channel, table);
  PatchStore<Shape> store(job, channel);
  __syncthreads();

  for (int patch = thread.first_patch; active && patch < layout.patches; patch += thread.patch_step) {
    // The end of the source is the likeliest to be in L2, except after batch norm's pass, which runs
    // backwards.
    int n = job.moments ? patch : layout.patches - 1 - patch;
    const int q = width.peel_patch(n, Shape::kWidth), p = height.peel_patch(n, kHeight),
              o = depth.peel_patch(n, 1);
    const int w = q * width.phases.value + phase[2].index, h = p * height.phases.value + phase[1].index,
              d = o * depth.phases.value + phase[0].index;
    const int rows = __popc(inside_mask<kHeight>(h, height.store_step(), height.result_size));
    if (d >= depth.result_size || w >= width.result_size) continue;

    Sums<Shape> sums = {};
    const S* weights = table + thread.lane * kChannels;
#pragma unroll 1
    for (int from = 0; from < job.fan_in; ++from)
#pragma unroll 1
      for (int t = 0; t < phase[0].taps; ++t, weights += table_rows * row_pitch) {
        const int z = phase[0].origin + o * depth.position_step + t * depth.source_step;
        if (!depth.reads(z)) continue;
        const T* plane = job.source.data + n * job.source.stride[0] + z * job.source.stride[2] +
                         (job.fan_out.quotient(channel) * job.fan_in + from) * job.source.stride[1];
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; ++chunk) {
          const int x = phase[2].origin + q * width.position_step + chunk * Shape::kTaps * width.source_step;
          const uint32_t mask = inside_mask<Shape::kSpan>(x, width.load_step<Shape>(), width.source_size);
          if (mask)
            Chunk<Shape>{job,
                         plane + x * job.source.stride[4],
                         mask,
                         phase[1].origin + p * height.position_step,
                         rows,
                         phase[1].taps,
                         weights + chunk * Shape::kTaps * tap_pitch,
                         row_pitch}
                .add_to(sums);
        }
      }

    const int64_t* stride = job.result.stride;
    store.store(n * stride[0] + channel * stride[1] + d * stride[2] + h * stride[3] + w * stride[4], rows,
                inside_mask<Shape::kWidth>(w, width.store_step(), width.result_size), sums);
  }

  if (!job.moments) return;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    share_totals(layout, store.moments(c), shares);
    if (!active || threadIdx.x >= layout.lanes.value) continue;
    Moments<S> total = {};
    for (int from = threadIdx.x; from < kThreads; from += 32) total = total + shares[from];
    total.store(job.moments, layout.channel_blocks.quotient(blockIdx.x), layout.channels, channel + c);
  }
}

template <class Shape>
Step prepare(const Arguments& arguments) {
  const View source = arguments.view("first"), weights = arguments.view("second"),
             result = arguments.view("result"), moments = arguments.view("moments");
  const EpilogueArguments epilogue(arguments);
  const int multiplier = int(arguments.integer("multiplier"));
  const bool backward = arguments.integer("backward_data");
  const Layout layout(arguments);
  const GatherJob prepared{layout,
                           Tensor(source, layout.axes[2].load_step<Shape>()),
                           Tensor(weights, 0),
                           Tensor(result, layout.axes[2].store_step()),
                           backward ? multiplier : 1,
                           Divisor(backward ? 1 : multiplier)};
  const Grid grid = prepared.layout.grid(arguments.integer("shared_bytes"));
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    GatherJob job = prepared;
    job.source.data = source.data<T>(call);
    job.weights.data = weights.data<T>(call);
    job.result.data = result.data<T>(call);
    job.moments = moments.data<S>(call);
    job.epilogue = epilogue.bind<S>(call);
    // In a fused model the Hopper GEMM ran just before, with most of the first-level cache as shared memory.
    // A multiprocessor gets that cache back only by falling idle, which is worth it for a large tensor.
    const bool fused = moments || job.epilogue.has_affine();
    const bool overlaps = !fused || source.numel() * sizeof(T) < kLargeBytes;
    permit.obtain(call, depthwise_gather<Shape>, kTableBytes);
    launch(call, depthwise_gather<Shape>, {grid.blocks, grid.threads, grid.shared_bytes, overlaps}, job);
  };
}

}  // namespace miconv::depthwise
