// The weight gradient in bfloat16 on AMX: rows are taps and channels of x, steps are the pixels of a box.
//
// A lane pairs two pixels. A row of A lies along the pixels, so each vector of x is transposed under each
// tap, and then serves all the panels of y.
#define MICONV_AMX
#include "cpu/amx_gemm.h"
#include "cpu/gradient.h"

namespace miconv {
namespace {

// Sizes and strides are in floats.
struct AmxWeightsPlan : GradientPlan {
  Slab slab;
  std::vector<int64_t> steps;
  int64_t x_plane, y_plane, slab_at, rows_at, y_at;

  explicit AmxWeightsPlan(const Arguments& arguments)
      : GradientPlan(arguments),
        slab(x, axes, grid.full),
        steps(multiples(ceil_div(grid.full.cells(), kTermsAtOnce), kTileFloats)),
        x_plane(plane_floats(slab.pixels)),
        y_plane(plane_floats(steps.size() * kLanes)),
        slab_at(scratch.reserve(ceil_div(chunk, kLanes) * x_plane)),
        rows_at(scratch.reserve(2 * y_plane)),
        y_at(scratch.reserve(columns.block_vectors * y_plane)) {}
};

struct AmxWeightsWorker {
  const AmxWeightsPlan& plan;
  const Call& call;
  float* scratch;

  TileScope tiles{};
  // For a box of this size.
  Box listed{};
  std::vector<int64_t> cells;  // in the slab of x
  Slab y_slab{plan.y, pixel_axes(), plan.grid.full};

  void accumulate(const Task& task, const Box& box, const Box&, float* sums) {
    list_cells(box);
    const int64_t depth = ceil_div(box.cells(), kTermsAtOnce), x_vectors = ceil_div(task.channels, kLanes),
                  y_vectors = ceil_div(task.block.count, kLanes);
    plan.slab.stage(plan.x_channel(call, task), box, task.channels, kLanes, scratch + plan.slab_at,
                    plan.x_plane);
    stage_y(task, box, depth);
    float* const rows[2] = {scratch + plan.rows_at, scratch + plan.rows_at + plan.y_plane};
    // A strip is one vector of x's channels under one tap.
    for_each_part(plan.taps * x_vectors, 2, [&](int64_t first_strip, int64_t height) {
      int64_t first_row[2], row_count[2];
      for (int64_t i = 0; i < height; ++i) {
        const int64_t tap = (first_strip + i) / x_vectors, v = (first_strip + i) % x_vectors;
        transpose_strip(scratch + plan.slab_at + v * plan.x_plane + plan.slab.addressing.taps[tap] * kLanes,
                        rows[i]);
        first_row[i] = tap * task.channels + v * kLanes, row_count[i] = lanes_of(task.channels - v * kLanes);
      }
      for (int64_t v = 0; v < y_vectors; v += 2) {
        const int64_t width = std::min<int64_t>(2, y_vectors - v);
        const TileProduct product{{rows[0], rows[1]},
                                  plan.steps.data(),
                                  depth,
                                  scratch + plan.y_at + v * plan.y_plane,
                                  plan.y_plane};
        alignas(kVectorBytes) float part[4 * kTileFloats];
        product.multiply(height, width, part);
        for (int64_t i = 0; i < height; ++i)
          add_rows(sums + v / 2 * plan.panel_sums + first_row[i] * kPanelColumns, part + 2 * i * kTileFloats,
                   row_count[i], width);
      }
    });
  }

  void list_cells(const Box& box) {
    if (box.same_size(listed)) return;
    listed = box;
    y_slab = Slab(plan.y, pixel_axes(), box);  // so that the steps of y have no gaps
    cells.clear();
    for_each_position(box.size,
                      [&](auto... cell) { cells.push_back(plan.slab.addressing.at(cell...) * kLanes); });
  }

  __attribute__((noinline)) void stage_y(const Task& task, const Box& box, int64_t depth) const {
    float* to = scratch + plan.y_at;
    const int64_t plane = plan.y_plane, filled = ceil_div(box.cells(), 2) * kLanes;
    y_slab.read(plan.y_channel(call, task, 0), box, task.block.count, kLanes,
                [=](uint64_t pixel, int64_t v, Floats values) {
                  store_term(to + v * plane + pixel / 2 * kLanes, values, pixel);
                });
    for (int64_t v = 0; v * kLanes < task.block.count; ++v)
      std::fill(to + v * plane + filled, to + v * plane + depth * kTileFloats, 0.f);
  }

  __attribute__((noinline)) void transpose_strip(const float* from, float* to) const {
    const int64_t count = cells.size(), *offsets = cells.data();
    const auto term = [=](int64_t cell) {
      return cell < count ? Words(load(from + offsets[cell])) : Words{};
    };
    for (int64_t first = 0; first < count; first += kTermsAtOnce, to += kTileFloats)
      transpose([&](int i) { return Floats(term(first + 2 * i) >> 16 | term(first + 2 * i + 1)); },
                reinterpret_cast<Floats*>(to));
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["amx_weights"] = gradient_step<AmxWeightsPlan, AmxWeightsWorker>;
}
