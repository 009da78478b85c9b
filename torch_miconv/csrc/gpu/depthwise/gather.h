// Depthwise forward and backward-data. A thread block keeps one phase's weights for its channels in shared
// memory, each filter row padded with zeros to whole chunks.
#pragma once

#include "common/epilogue.h"
#include "common/moments.h"
#include "gpu/activate.h"
#include "gpu/depthwise/patch.h"

namespace miconv::depthwise {

constexpr int kTableBytes = 62 * 1024;  // the most that the weights take; as in depthwise.py

struct GatherJob {
  Layout layout;
  Tensor source, weights, result;
  int fan_in;       // source channels that a result channel sums: the multiplier, in backward-data
  Divisor fan_out;  // result channels that a source channel feeds: the multiplier, in forward
  S* moments;
  Epilogue<S> epilogue;
};

// Takes a thread's sums through the epilogue to the result, one row of a patch at a time.
template <int kChannels>
class RowStore {
 public:
  MICONV_INLINE RowStore(const GatherJob& job, int channel) : job_(job), plain_(job.epilogue.is_identity()) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) lines_[c] = plain_ ? Affine<S>{} : job.epilogue.affine(channel + c);
  }

  MICONV_INLINE void store(int64_t offset, int stride, uint32_t mask, S (&values)[kWidth * kChannels]) {
    const Epilogue<S>& epilogue = job_.epilogue;
    const auto write = [&](T* tensor) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Pack<T, kChannels> pack;
#pragma unroll
        for (int c = 0; c < kChannels; ++c) pack.at[c] = narrow<T>(values[i * kChannels + c]);
        if (mask >> i & 1) Pack<T, kChannels>::of(tensor + offset + int64_t(i) * stride) = pack;
      }
    };
    const auto add_residual = [&] {
      S added[kWidth][kChannels];
      load_row(static_cast<const T*>(epilogue.residual) + offset, stride, mask, added);
#pragma unroll
      for (int i = 0; i < kWidth * kChannels; ++i)
        values[i] += epilogue.residual_scale * added[i / kChannels][i % kChannels];
    };
    if (!plain_) {
      if (epilogue.sums) write(static_cast<T*>(epilogue.sums));
#pragma unroll
      for (int i = 0; i < kWidth * kChannels; ++i)
        values[i] = values[i] * lines_[i % kChannels].scale + lines_[i % kChannels].shift;
      if (epilogue.residual && !epilogue.add_after) add_residual();
      activate_all(epilogue.activation, values);
      if (epilogue.residual && epilogue.add_after) add_residual();
    }
    write(job_.result.data);
    if (!job_.moments) return;
#pragma unroll
    for (int i = 0; i < kWidth * kChannels; ++i) {
      const int c = i % kChannels;
      const S stored = widen(narrow<T>(values[i]));
      if (i < kChannels && count_ == 0) pivot_[c] = stored;  // a row's first pixel always exists
      if (mask >> i / kChannels & 1)
        sum_[c] += stored - pivot_[c], squares_[c] += (stored - pivot_[c]) * (stored - pivot_[c]);
    }
    count_ += __popc(mask);
  }

  MICONV_INLINE Moments<S> moments(int c) const {
    return Moments<S>::around(pivot_[c], count_, sum_[c], squares_[c]);
  }

 private:
  const GatherJob& job_;
  const bool plain_;
  Affine<S> lines_[kChannels];
  S count_ = 0, pivot_[kChannels] = {}, sum_[kChannels] = {}, squares_[kChannels] = {};
};

// The table is [fan_in x depth taps][height taps][padded width taps][the block's channels].
template <class Shape>
MICONV_INLINE void stage_weights(const GatherJob& job, const Thread& thread, const Phase (&phase)[3],
                                 int padded, int channel, S* table) {
  const Layout& layout = job.layout;
  const int64_t* stride = job.weights.stride;
  const int entries = job.fan_in * phase[0].taps * phase[1].taps * padded;
#pragma unroll 2
  for (unsigned entry = layout.lanes.quotient(threadIdx.x); entry < entries;
       entry += layout.lanes.quotient(kThreads)) {
    const unsigned row = entry / padded, plane = row / phase[1].taps;
    const int tap[3] = {int(plane % phase[0].taps), int(row % phase[1].taps), int(entry % padded)};
    int64_t offset = (channel * job.fan_in + plane / phase[0].taps) * stride[0];
#pragma unroll
    for (int i = 0; i < 3; ++i)
      offset += (phase[i].first_tap + tap[i] * layout.axes[i].tap_step) * stride[2 + i];
#pragma unroll
    for (int c = 0; c < Shape::kChannels; ++c)
      table[(entry * layout.lanes.value + thread.lane) * Shape::kChannels + c] =
          tap[2] < phase[2].taps ? widen(job.weights.data[offset + c * stride[0]]) : 0;
  }
}

// Adds one chunk of every filter row. `source` is the column under the chunk's first tap, at row 0.
template <class Shape>
MICONV_INLINE void add_chunk(const GatherJob& job, const T* source, uint32_t mask, int first_row, int rows,
                             int taps, const S* weights, int row_pitch,
                             S (&sums)[Shape::kHeight][kWidth * Shape::kChannels]) {
  constexpr int kChannels = Shape::kChannels;
  const PatchAxis &height = job.layout.axes[1], &width = job.layout.axes[2];
  const int stride =
      int(job.source.stride[4]) * (Shape::kTaps == 1 ? width.position_step : width.source_step);
#pragma unroll 1
  for (int row = 0; row < (rows - 1) * height.taps_apart + taps; ++row) {
    const int h = first_row + row * height.source_step;
    if (!height.reads(h)) continue;
    S pixels[Shape::kSpan][kChannels];
    load_row(source + h * job.source.stride[3], stride, mask, pixels);
#pragma unroll
    for (int i = 0; i < Shape::kHeight; ++i) {
      const int tap = row - i * height.taps_apart;
      if (unsigned(tap) >= unsigned(taps) || i >= rows) continue;
#pragma unroll
      for (int s = 0; s < Shape::kTaps; ++s) {
        const auto weight =
            Pack<S, kChannels>::of(weights + tap * row_pitch + s * job.layout.lanes.value * kChannels);
#pragma unroll
        for (int e = 0; e < kWidth * kChannels; ++e)
          sums[i][e] += weight.at[e % kChannels] * pixels[e / kChannels * Shape::kStep + s][e % kChannels];
      }
    }
  }
}

template <class Shape>
__global__ void __launch_bounds__(kThreads, 3) depthwise_gather(const GatherJob job) {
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
  await_previous_kernel();
  stage_weights<Shape>(job, thread, phase, chunks * Shape::kTaps, channel, table);
  RowStore<kChannels> store(job, channel);
  __syncthreads();

  for (int patch = thread.first_patch; active && patch < layout.patches; patch += thread.patch_step) {
    int n = patch;
    const int q = width.peel_patch(n, kWidth), p = height.peel_patch(n, kHeight), o = depth.peel_patch(n, 1);
    const int w = q * width.phases.value + phase[2].index, h = p * height.phases.value + phase[1].index,
              d = o * depth.phases.value + phase[0].index;
    const int w_step = width.interleave.value * width.phases.value,
              h_step = height.interleave.value * height.phases.value;
    const int rows = __popc(inside_mask<kHeight>(h, h_step, height.result_size));
    if (d >= depth.result_size || w >= width.result_size) continue;

    S sums[kHeight][kWidth * kChannels] = {};
    const S* weights = table + thread.lane * kChannels;
    for (int from = 0; from < job.fan_in; ++from)
      for (int t = 0; t < phase[0].taps; ++t, weights += phase[1].taps * row_pitch) {
        const int z = phase[0].origin + o * depth.position_step + t * depth.source_step;
        if (!depth.reads(z)) continue;
        const T* plane = job.source.data + n * job.source.stride[0] + z * job.source.stride[2] +
                         (job.fan_out.quotient(channel) * job.fan_in + from) * job.source.stride[1];
        for (int chunk = 0; chunk < chunks; ++chunk) {
          const int x = phase[2].origin + q * width.position_step + chunk * Shape::kTaps * width.source_step;
          const uint32_t mask = inside_mask<Shape::kSpan>(
              x, Shape::kTaps == 1 ? width.position_step : width.source_step, width.source_size);
          if (mask)
            add_chunk<Shape>(job, plane + x * job.source.stride[4], mask,
                             phase[1].origin + p * height.position_step, rows, phase[1].taps,
                             weights + chunk * Shape::kTaps * tap_pitch, row_pitch, sums);
        }
      }

    const int64_t* stride = job.result.stride;
    const int64_t corner =
        n * stride[0] + channel * stride[1] + d * stride[2] + h * stride[3] + w * stride[4];
    const uint32_t mask = inside_mask<kWidth>(w, w_step, width.result_size);
    // Rolled, so that the epilogue's code stands once: each round takes the first row and shifts the rest.
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      store.store(corner + row * h_step * stride[3], w_step * int(stride[4]), mask, sums[0]);
#pragma unroll
      for (int i = 1; i < kHeight; ++i)
#pragma unroll
        for (int e = 0; e < kWidth * kChannels; ++e) sums[i - 1][e] = sums[i][e];
    }
  }

  if (!job.moments) return;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const Moments<S> total = over_patches(layout, store.moments(c), shares);
    if (active && threadIdx.x < layout.lanes.value)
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
  const GatherJob prepared{Layout(arguments),         Tensor(source),
                           Tensor(weights),           Tensor(result),
                           backward ? multiplier : 1, Divisor(backward ? 1 : multiplier)};
  const Grid grid = prepared.layout.grid(arguments.integer("shared_bytes"));
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    GatherJob job = prepared;
    job.source.data = source.data<T>(call);
    job.weights.data = weights.data<T>(call);
    job.result.data = result.data<T>(call);
    job.moments = moments.data<S>(call);
    job.epilogue = epilogue.bind<S>(call);
    permit.obtain(call, depthwise_gather<Shape>, kTableBytes);
    launch(call, depthwise_gather<Shape>, grid, job);
  };
}

}  // namespace miconv::depthwise
