// Backward-weights. A thread keeps its channels' sums for every tap, and the open rows of y, in registers.
#pragma once

#include "gpu/common/partials.h"
#include "gpu/sm90/strips/strip.h"

namespace miconv::strips {

struct StripGradientJob {
  CUtensorMap x, y;
  StripLayout layout;
  int y_offset;  // in a stage
  int64_t elements, weight_stride[3];
  float* partials;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    strip_weights(const __grid_constant__ StripGradientJob job) {
  constexpr int kSide = Shape::kSide, kOpen = Shape::kOpen, kChannels = Shape::kChannels;
  const StripLayout& layout = job.layout;
  const StripThread<Shape> thread(layout);
  if (threadIdx.x == layout.users()) sm90::prefetch(job.x), sm90::prefetch(job.y);
  RowRing ring(layout);
  await_previous_kernel();
  if (threadIdx.x >= layout.users()) {
    const int x_bytes = Shape::kStride * Window<Shape>::row_bytes(layout, thread),
              y_bytes = layout.slots * Shape::kColumns * thread.pixel_bytes();
    if (sm90::elect_one())
      layout.walk(thread.band, [&](int n, int p, int count) {
#pragma unroll 1
        for (int step = 0; step < count + kOpen - 1; ++step)
          ring.feed(x_bytes + (step < count ? y_bytes : 0), [&](uint32_t to, Barrier landed) {
            Window<Shape>::load(job.x, to, landed, layout, thread, n, p + step);
            if (step < count)
              sm90::load_box(job.y, to + job.y_offset, landed, thread.first_channel, thread.first_column,
                             p + step, n);
          });
      });
    return;
  }

  Pack<float, kChannels> sums[kSide][kSide] = {};
  Pixels<Shape, Shape::kColumns> gradients[kOpen] = {};  // by the steps since their row was opened
  layout.walk(thread.band, [&](int, int, int count) {
#pragma unroll 1
    for (int step = 0; step < count + kOpen - 1; ++step) {
#pragma unroll
      for (int age = kOpen - 1; age > 0; --age) gradients[age] = gradients[age - 1];
      const uint32_t stage = ring.take();
      if (step < count)
        gradients[0].read(stage + job.y_offset + thread.offset_bytes(1), thread.pixel_bytes());
      Window<Shape> window;
      window.read(stage, layout, thread);
#pragma unroll
      for (int age = 0; age < kOpen; ++age)
        if (unsigned(step - age) < unsigned(count))
          window.for_each_product(age, [&](int r, int s, int e, float pixel) {
            sums[r][s].at[e % kChannels] += gradients[age].at(e) * pixel;
          });
    }
  });

  // The table is [taps][the threads' channels]. Taps go fastest in the partial sums, as they do in a weight.
  float* table = RowRing::table();
  const int pitch = (layout.users() + 1) * kChannels;
  ring.sync_users();
#pragma unroll
  for (int tap = 0; tap < kSide * kSide; ++tap)
    Pack<float, kChannels>::of(table + tap * pitch + threadIdx.x * kChannels) =
        sums[tap / kSide][tap % kSide];
  ring.sync_users();
  const int entries = min(thread.block_channels, layout.channels - thread.first_channel) * kSide * kSide;
  for (unsigned entry = threadIdx.x; entry < entries; entry += layout.users()) {
    const unsigned c = entry / (kSide * kSide), tap = entry % (kSide * kSide);
    float total = 0;
#pragma unroll 4
    for (int slot = 0; slot < layout.slots; ++slot)
      total += table[tap * pitch + slot * thread.block_channels + c];
    job.partials[thread.share * job.elements + (thread.first_channel + c) * job.weight_stride[0] +
                 tap / kSide * job.weight_stride[1] + tap % kSide * job.weight_stride[2]] = total;
  }
}

template <class Shape>
Step prepare(const Arguments& arguments) {
  const sm90::TensorMapRecipe x(arguments, "source", CU_TENSOR_MAP_SWIZZLE_NONE),
      y(arguments, "gradient", CU_TENSOR_MAP_SWIZZLE_NONE);
  const View w = arguments.view("result"), partials = arguments.view("partials");
  const EpilogueArguments epilogue(arguments);
  const StripGradientJob prepared{{},
                                  {},
                                  StripLayout(arguments),
                                  int(arguments.integer("gradient_offset")),
                                  w.numel(),
                                  {w.stride[0], w.stride[3], w.stride[4]}};
  const Grid grid = prepared.layout.grid(arguments.integer("shared_bytes"));
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    const DeviceScope scope(call);
    StripGradientJob job = prepared;
    x.encode(call, job.x), y.encode(call, job.y);
    job.partials = partials.data<float>(call);
    permit.obtain(call, strip_weights<Shape>, kMostSharedBytes);
    launch(call, strip_weights<Shape>, grid, job);
    launch_add_partials<T>(call, partials, w, epilogue);
  };
}

}  // namespace miconv::strips
