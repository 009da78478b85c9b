// What a haloed tile of forward or backward-data takes, step by step, and the filter in the order of those
// steps. solvers/gpu/halo/script.py writes the steps.
#pragma once

#include "gpu/common/pixel_store.h"
#include "gpu/sm90/halo/ring.h"

namespace miconv::sm90::halo {

// A product sums over 32 bytes of channels under one tap. Its weights are a line of 32 bytes for each column.
constexpr int kSliceBytes = 32, kSlice = kSliceBytes / sizeof(T);

struct ScriptStep {
  int16_t origin[3], channel;       // of the pixels that it loads, from the tile's own corner
  int16_t first_tap, taps, slices;  // it has a product for each slice under each of these taps
  int16_t plane_tap;                // what the filter's depth adds to their numbers
  int16_t first_product;
  int16_t loads, releases, stores;  // the steps up to one that stores make one phase and one set of columns
  int16_t phase[3], column;
};

struct ScriptTap {
  uint16_t offset, number;  // in 16 bytes from a stage's start; in the filter
};

struct Script {
  static constexpr int kMostSteps = 48, kMostTaps = 128;
  int count;
  ScriptStep steps[kMostSteps];
  ScriptTap taps[kMostTaps];

  explicit Script(const Arguments& arguments) {
    count = int(read_into<int16_t>(arguments, "steps", steps) / sizeof(ScriptStep));
    read_into<uint16_t>(arguments, "taps", taps);
  }
};

struct PackJob {
  Script script;
  const T* weights;
  T* packed;
  int made, summed, slide_tap_step;
  int64_t made_stride, summed_stride, tap_strides[3];
  Divisor filter[3];
};

// Block (x, y) packs part x of step y. A thread takes only one value: the card puts the blocks on the first
// few multiprocessors that the kernel before leaves, and more scattered loads would queue there.
template <int kN, int kPlanes>
__global__ void __launch_bounds__(256) halo_pack(const __grid_constant__ PackJob job) {
  const ScriptStep& step = job.script.steps[blockIdx.y];
  const int index = blockIdx.x * 256 + threadIdx.x, line = index / kSlice % (kN * kPlanes),
            product = index / kSlice / (kN * kPlanes);
  await_previous_kernel();
  if (product >= step.taps * step.slices) return;
  int tap = job.script.taps[step.first_tap + product / step.slices].number + step.plane_tap +
            (kPlanes - 1 - line / kN) * job.slide_tap_step;
  const int made = step.column + ChannelRuns<T, kN>::channel_of(line % kN);
  const int summed = step.channel + product % step.slices * kSlice +
                     (index % kSlice ^ line / 4 % 2 * (kSlice / 2));  // swizzled
  const T* from = job.weights + made * job.made_stride + summed * job.summed_stride;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) from += job.filter[axis].peel(tap) * job.tap_strides[axis];
  T value = {};
  if (made < job.made && summed < job.summed) value = *from;
  if (sizeof(T) == 4) value = narrow<T>(bit_cast<float>(rounded_to_tf32(widen(value))));
  job.packed[step.first_product * kSlice * kN * kPlanes + index] = value;
}

template <int kN, int kPlanes>
Step prepare_pack(const Arguments& arguments) {
  const View weights = arguments.view("weights"), packed = arguments.view("packed");
  const int made = int(arguments.integer("transposed")), summed = 1 - made;
  PackJob prepared{Script(arguments),
                   nullptr,
                   nullptr,
                   int(weights.size[made]),
                   int(weights.size[summed]),
                   int(arguments.integer("slide_tap_step")),
                   weights.stride[made],
                   weights.stride[summed]};
  for (int axis = 0; axis < 3; ++axis)
    prepared.tap_strides[axis] = weights.stride[2 + axis],
    prepared.filter[axis] = Divisor(weights.size[2 + axis]);
  int products = 1;
  for (int i = 0; i < prepared.script.count; ++i)
    products = std::max(products, prepared.script.steps[i].taps * prepared.script.steps[i].slices);
  const Grid grid{dim3(ceil_div(products * kN * kPlanes * kSlice, 256), prepared.script.count), dim3(256)};
  return [=](const Call& call) {
    PackJob job = prepared;
    job.weights = weights.data<T>(call), job.packed = packed.data<T>(call);
    launch(call, halo_pack<kN, kPlanes>, grid, job);
  };
}

}  // namespace miconv::sm90::halo
