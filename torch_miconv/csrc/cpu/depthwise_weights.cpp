// The weight gradient for depthwise and narrow groups. Tiles add to a box's own sums, which keeps those
// short.
#include "cpu/depthwise.h"
#include "cpu/gradient.h"

namespace miconv {
namespace {

struct DepthwiseWeightsWork : SourceTile {
  const LaneGroups& groups;
  float* sums;
  int64_t sums_plane, y_vector_step, y_cell_step, y_ahead;
  const Element* y;
  int64_t cells;
};

template <int taps, int step, int cells, bool mixed>
struct Correlate {
  static void run(const DepthwiseWeightsWork& work) {
    const int64_t tap_floats = (mixed ? work.groups.channels : 1) * kLanes;
    for (int64_t v = 0; v < work.vectors; ++v) {
      const int early = mixed ? 0 : work.early(v);
      const Element* y_first = work.y + v * work.y_vector_step - early;
      Floats y[cells], sums[taps];
      if (work.y_ahead)
        prefetch_lines<cells>(work.y, v * work.y_vector_step + work.y_ahead, work.y_cell_step);
#pragma GCC unroll 8
      for (int i = 0; i < cells; ++i)
        y[i] = step || i < work.cells ? load(y_first + i * work.y_cell_step) : Floats{};
      for (const Reach* reach = work.begin; reach != work.end; ++reach) {
        float* piece = work.sums + v * work.sums_plane + reach->slot * tap_floats;
        slide<taps, step, cells, mixed>(
            work.source + v * work.vector_step - early, *reach, work, work.groups,
            [&](int64_t c) __attribute__((always_inline)) {
#pragma GCC unroll 8
              for (int tap = 0; tap < taps; ++tap) sums[tap] = load(piece + tap * tap_floats + c * kLanes);
            },
            [&](int i, int tap, Floats x)
                __attribute__((always_inline)) { sums[tap] = multiply_add(x, y[i], sums[tap]); },
            [&](int64_t c) __attribute__((always_inline)) {
#pragma GCC unroll 8
              for (int tap = 0; tap < taps; ++tap) store(piece + tap * tap_floats + c * kLanes, sums[tap]);
            });
      }
    }
  }
};

struct DepthwiseWeightsPlan : GradientPlan {
  LaneGroups groups;
  Vectors x_vectors, y_vectors;
  int64_t tile, box_sums_at;
  // A row's last few cells take the taps singly. In a longer piece, the zeros that stand for the missing
  // cells would meet pixels that their windows do not hold, and spread a NaN.
  Pieces<Correlate> pieces, single_taps;

  explicit DepthwiseWeightsPlan(const Arguments& arguments)
      : GradientPlan(arguments),
        groups(w.size[1], columns.per_group / arguments.geometry().groups, columns.lanes),
        x_vectors(x, axes, grid, groups.source_lanes, columns.block_vectors, arguments.list("in_place")[0],
                  scratch),
        y_vectors(y, pixel_axes(), grid, columns.lanes, columns.block_vectors, arguments.list("in_place")[1],
                  scratch),
        tile(arguments.integer("tile")),
        box_sums_at(scratch.reserve(task_sums + kLanes)),
        pieces(multiples(taps, 1), 0, axes, x_vectors.addressing, tile, groups.mixed, 1),
        single_taps(multiples(taps, 1), 0, axes, x_vectors.addressing, tile, groups.mixed, 1, true) {}
};

struct DepthwiseWeightsWorker {
  const DepthwiseWeightsPlan& plan;
  const Call& call;
  float* scratch;

  std::vector<Reach> reaches = std::vector<Reach>(2 * plan.taps);

  void accumulate(const Task& task, const Box& box, const Box&, float* sums) {
    const Block& block = task.block;
    const Vectors &xs = plan.x_vectors, &ys = plan.y_vectors;
    const Element* x =
        xs.read(plan.x_channel(call, task) + plan.groups.source_channels(block.first) * plan.x.stride[1], box,
                plan.groups.source_channels(block.count), scratch);
    const Element* y = ys.read(plan.y_channel(call, task, 0), box, block.count, scratch) + ys.origin(box);
    DepthwiseWeightsWork work{{x, 0, xs.vector_step, plan.panels(task), xs.ahead},
                              plan.groups,
                              scratch + plan.box_sums_at,
                              plan.panel_sums,
                              ys.vector_step,
                              ys.addressing.cell[3],
                              ys.ahead};
    work.early_lanes = xs.early_lanes(plan.groups.source_channels(block.count));
    std::fill_n(work.sums, plan.task_sums, 0.f);
    for_each_position({box.size[0], box.size[1], box.size[2], ceil_div(box.size[3], plan.tile)},
                      [&](int64_t n, int64_t d, int64_t h, int64_t w) {
                        w *= plan.tile;
                        const int64_t position[3] = {(box.first[1] + d) * plan.axes[0].stride,
                                                     (box.first[2] + h) * plan.axes[1].stride,
                                                     (box.first[3] + w) * plan.axes[2].stride};
                        work.cells = std::min(plan.tile, box.size[3] - w);
                        work.y = y + ys.addressing.at(n, d, h, w);
                        (work.cells == plan.tile ? plan.pieces : plan.single_taps)
                            .for_each(plan.x, position, xs.origin(box) + xs.addressing.at(n, d, h, w),
                                      work.cells, reaches.data(), work,
                                      [&](auto kernel, bool, bool) { kernel(work); });
                      });
    for (int64_t v = 0; v < work.vectors; ++v)
      add_to(sums + v * plan.panel_sums, work.sums + v * plan.panel_sums + work.early(v), plan.panel_sums);
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["depthwise_weights"] = gradient_step<DepthwiseWeightsPlan, DepthwiseWeightsWorker>;
}
