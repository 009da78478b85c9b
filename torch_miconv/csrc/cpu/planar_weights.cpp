// The weight gradient of groups with too few channels of y to fill a vector. The lanes hold cells instead, so
// each weight's sum is a dot product of a plane of y with a shifted plane of x.
#include "cpu/gradient.h"

namespace miconv {
namespace {

// sums[entry][row] += the sum over a box's cells of x[entries[entry] + cell] * y[row][cell]
struct DotProducts {
  const float *x, *y;
  const int64_t *entries, *lines;  // in x: of each tap and channel, and of each line of cells
  int64_t line_count, length, y_plane;
  float* sums;
};

template <int rows, int entries>
void add_dot_products(const DotProducts& p) {
  Floats totals[entries][rows] = {};
  const float *x[entries], *y = p.y;
#pragma GCC unroll 8
  for (int j = 0; j < entries; ++j) x[j] = p.x + p.entries[j];
  const int64_t length = p.length, y_plane = p.y_plane;
  for (const int64_t *line = p.lines, *end = line + p.line_count; line != end; ++line, y += length) {
    // Both sides are masked, since what follows a line may be a NaN.
    along_row(length, [&, start = *line](int64_t cell, auto... lanes) MICONV_LAMBDA {
      const auto masked = [&](const float* from) MICONV_LAMBDA {
        Floats v = load(from);
        ((v = kLaneNumbers < lanes ? v : Floats{}), ...);
        return v;
      };
      Floats factors[rows];
#pragma GCC unroll 4
      for (int i = 0; i < rows; ++i) factors[i] = masked(y + i * y_plane + cell);
#pragma GCC unroll 8
      for (int j = 0; j < entries; ++j) {
        Floats v = masked(x[j] + start + cell);
        in_register(v);
#pragma GCC unroll 4
        for (int i = 0; i < rows; ++i) totals[j][i] = multiply_add(v, factors[i], totals[j][i]);
      }
    });
  }
#pragma GCC unroll 8
  for (int j = 0; j < entries; ++j) {
#pragma GCC unroll 4
    for (int i = 0; i < rows; ++i) p.sums[j * kLanes + i] += sum_lanes(totals[j][i]);
  }
}

template <int rows, int... entry>
void add_in_tiles(DotProducts p, int64_t entries, std::integer_sequence<int, entry...>) {
  static constexpr void (*kKernels[])(const DotProducts&) = {add_dot_products<rows, entry + 1>...};
  for_each_part(entries, sizeof...(entry), [&](int64_t, int64_t count) {
    kKernels[count - 1](p);
    p.entries += count, p.sums += count * kLanes;
  });
}

// A task has one vector of columns.
struct PlanarWeightsPlan : GradientPlan {
  Slab slab;
  int64_t x_plane, y_plane, x_at, y_at;
  std::vector<int64_t> offsets[2];  // of a whole chunk's entries and of the last one's

  explicit PlanarWeightsPlan(const Arguments& arguments)
      : GradientPlan(arguments),
        slab(x, axes, grid.full, true),
        x_plane(plane_floats(ceil_div(slab.pixels, kLanes) + 1)),
        y_plane(plane_floats(ceil_div(grid.full.cells(), kLanes) + 1)),
        x_at(scratch.reserve(chunk * x_plane)),
        y_at(scratch.reserve(columns.per_group * y_plane)) {
    for (int last = 0; last < 2; ++last) {
      for (int64_t tap : slab.addressing.taps) {
        for (int64_t c = 0; c < task(last ? tasks - 1 : 0).channels; ++c)
          offsets[last].push_back(c * x_plane + tap);
      }
    }
  }
};

struct PlanarWeightsWorker {
  const PlanarWeightsPlan& plan;
  const Call& call;
  float* scratch;
  BoxLists lists;

  void accumulate(const Task& task, const Box& box, const Box&, float* sums) {
    const BoxLists::Lists& listed = lists.of(box, plan.y, plan.slab.addressing, true);
    const std::vector<int64_t>& lines = listed.offsets;
    plan.slab.stage_planes(plan.x_channel(call, task), box, task.channels, scratch + plan.x_at, plan.x_plane);
    listed.y_slab.stage_planes(plan.y_channel(call, task, 0), box, task.block.count, scratch + plan.y_at,
                               plan.y_plane);
    const std::vector<int64_t>& entries = plan.offsets[task.channels < plan.chunk];
    for_each_part(task.block.count, 3, [&](int64_t row, int64_t rows) {
      const DotProducts products{scratch + plan.x_at,   scratch + plan.y_at + row * plan.y_plane,
                                 entries.data(),        lines.data(),
                                 int64_t(lines.size()), box.size[3],
                                 plan.y_plane,          sums + row};
      if (rows == 1) add_in_tiles<1>(products, entries.size(), std::make_integer_sequence<int, 8>{});
      if (rows == 2) add_in_tiles<2>(products, entries.size(), std::make_integer_sequence<int, 5>{});
      if (rows == 3) add_in_tiles<3>(products, entries.size(), std::make_integer_sequence<int, 4>{});
    });
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["planar_weights"] = gradient_step<PlanarWeightsPlan, PlanarWeightsWorker>;
}
