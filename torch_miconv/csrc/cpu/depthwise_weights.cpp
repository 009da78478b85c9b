// The weight gradient for depthwise and narrow groups. A piece's sums stay in registers over a whole box.
#include "cpu/depthwise.h"
#include "cpu/gradient.h"

namespace miconv {
namespace {

// One vector of columns over a box. Offsets and strides are in floats.
struct Planes {
  const float *x, *y;  // y has no gaps
  float* sums;
  const std::vector<int64_t>& x_rows;
  int64_t cells, x_cell;
};

template <int taps, int step, int tile, bool mixed>
struct Correlate {
  // Enough separate sums to hide the latency of a multiply-add.
  static constexpr int kChains = taps > 4 ? (kVectorBytes == 64 ? 2 : 1) : 9 / taps;

  static void run(const Planes& planes, const Piece& piece, const LaneGroups& groups) {
    const int64_t cells = planes.cells, x_cell = planes.x_cell;
    for (int c = 0; c < groups.channels; ++c) {
      const Integers lanes = groups.first + c;
      Floats sums[kChains * taps];
#pragma GCC unroll 16
      for (Floats& sum : sums) sum = Floats{};
      const float* y = planes.y;
      for (int64_t row : planes.x_rows) {
        const float* x = planes.x + piece.offset + row;
        const auto add = [&](auto count) __attribute__((always_inline)) {
          Floats values[count];
          slide<taps, step, count, mixed>(x, x_cell, lanes, [&](int i, int tap, Floats v) {
            if (tap == 0) values[i] = load(y + i * kLanes), in_register(values[i]);
            Floats& sum = sums[i % kChains * taps + tap];
            sum = multiply_add(v, values[i], sum);
          });
          x += count * x_cell;
          y += count * kLanes;
        };
        // A tile must not overshoot here: its zeros would meet pixels of x that no window holds.
        int64_t left = cells;
        for (; left >= tile; left -= tile) add(std::integral_constant<int, tile>{});
        for (; left > 0; --left) add(std::integral_constant<int, 1>{});
      }
#pragma GCC unroll 16
      for (int i = taps; i < kChains * taps; ++i) sums[i % taps] += sums[i];
#pragma GCC unroll 8
      for (int tap = 0; tap < taps; ++tap) {
        float* to = planes.sums + ((piece.slot + tap) * groups.channels + c) * kLanes;
        store(to, load(to) + sums[tap]);
      }
    }
  }
};

struct Plan : Gradient {
  Slab slab;
  LaneGroups groups;
  int64_t x_plane, y_plane, x_at, y_at;
  decltype(passes_for<Correlate>({}, 0, 0, 0, false)) passes;

  explicit Plan(const Arguments& arguments)
      : Gradient(arguments),
        slab(x, axes, grid.full),
        groups(w.size[1], columns.per_group / arguments.geometry().groups, columns.lanes),
        x_plane(plane_floats(slab.pixels)),
        y_plane(plane_floats(grid.full.cells())),
        x_at(scratch.reserve(columns.block_vectors * x_plane)),
        y_at(scratch.reserve(columns.block_vectors * y_plane)),
        passes(passes_for<Correlate>(slab.addressing.taps, 0, slab.addressing.cell[3],
                                     arguments.integer("tile"), groups.mixed)) {}
};

struct Worker {
  const Plan& plan;
  const Call& call;
  float* scratch;

  // For a box of this size.
  Box listed{};
  std::vector<int64_t> x_rows;
  Slab y_slab = dense_slab(plan.y, plan.grid.full);

  void accumulate(const Task& task, int64_t box_index, float* sums) {
    const Box box = plan.grid.at(box_index);
    list_rows(box);
    const Block& block = task.block;
    const LaneGroups& groups = plan.groups;
    plan.slab.stage(plan.x_channel(call, task) + groups.source_channels(block.first) * plan.x.stride[1], box,
                    groups.source_channels(block.count), groups.source_lanes, scratch + plan.x_at,
                    plan.x_plane);
    y_slab.stage(plan.y_channel(call, task, 0), box, block.count, plan.columns.lanes, scratch + plan.y_at,
                 plan.y_plane);
    for (int64_t v = 0; v < plan.panels(task); ++v) {
      const Planes planes{scratch + plan.x_at + v * plan.x_plane,
                          scratch + plan.y_at + v * plan.y_plane,
                          sums + v * plan.panel_sums,
                          x_rows,
                          box.size[3],
                          plan.slab.addressing.cell[3] * kLanes};
      for (const auto& pass : plan.passes) {
        for (const Piece& piece : pass.pieces) pass.kernel(planes, piece, groups);
      }
    }
  }

  void list_rows(const Box& box) {
    if (box.same_size(listed)) return;
    listed = box;
    y_slab = dense_slab(plan.y, box);
    x_rows.clear();
    for_each_position({box.size[0], box.size[1], box.size[2], 1},
                      [&](auto... cell) { x_rows.push_back(plan.slab.addressing.at(cell...) * kLanes); });
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["depthwise_weights"] = gradient_step<Plan, Worker>;
}
