// The weight gradient as a matrix product: rows are taps and channels of x, steps are the pixels of a box.
//
// With the bfloat16 dot product, a lane pairs an image from the first half of the batch with one from the
// second, and the grid counts such pairs.
#include "cpu/gemm.h"
#include "cpu/gradient.h"
#include "cpu/operand.h"

namespace miconv {
namespace {

struct IgemmWeightsPlan : GradientPlan {
  Operand<1> operand;
  bool y_in_place;  // only for float pixels that follow one another without gaps
  int64_t y_plane, y_at;
  std::vector<int64_t> rows[2];  // of a whole chunk and of the last one

  explicit IgemmWeightsPlan(const Arguments& arguments)
      : GradientPlan(arguments),
        operand(arguments, x, axes, grid, chunk, scratch),
        y_in_place(arguments.integer("y_in_place")),
        y_plane(y_in_place ? kLanes : plane_floats(grid.full.cells())),
        y_at(scratch.reserve(columns.block_vectors * y_plane)) {
    for (int last = 0; last < 2; ++last) {
      const int64_t channels = task(last ? tasks - 1 : 0).channels;
      for (int64_t tap : operand.addressing.taps) {
        for (int64_t c = 0; c < channels; ++c) rows[last].push_back(tap + operand.channel_offset(c));
      }
    }
  }
};

struct IgemmWeightsWorker {
  const IgemmWeightsPlan& plan;
  const Call& call;
  float* scratch;

  Prefetcher prefetcher;
  BoxLists lists;

  void accumulate(const Task& task, const Box& box, const Box& next, float* sums) {
    const auto& [_, y_slab, steps] = lists.of(box, plan.y, plan.operand.addressing, false);
    const Element *x = plan.x_channel(call, task), *y = plan.y_channel(call, task, 0);
    const Operand<1>& operand = plan.operand;
    const std::vector<int64_t>& rows = plan.rows[task.channels < plan.chunk];
    Product product{nullptr,      rows.data(), steps.data(), box.cells(), scratch + plan.y_at,
                    plan.y_plane, sums,        plan.pitch,   true};
    product.a = kTermsPerLane == 1
                    ? operand.read(x, box, task.channels, scratch)
                    : stage(operand.slab, x, box, task.channels, operand.room(scratch), operand.plane);
    if (plan.y_in_place) {
      product.b = reinterpret_cast<const float*>(y + offset_of(plan.y, box));
      product.b_step = plan.y.size[1];
    } else {
      stage(y_slab, y, box, task.block.count, scratch + plan.y_at, plan.y_plane);
    }

    const int64_t vectors = ceil_div(task.block.count, kLanes);
    const int64_t ticks = Tiles<>(plan.panel_vectors).count(rows.size()) * plan.panels(task);
    prefetcher.start(ticks, box.cells());
    for (int term = 0; term < kTermsPerLane; ++term) {
      prefetcher.add(operand.slab.region(x, images(next, term), task.channels));
      prefetcher.add(y_slab.region(y, images(next, term), task.block.count));
    }
    for (int64_t vector = 0; vector < vectors; vector += plan.panel_vectors) {
      Tiles<>(std::min(plan.panel_vectors, vectors - vector)).multiply(product, rows.size(), [&] {
        prefetcher.aim(product.sweep);
      });
      product.b += plan.panel_vectors * plan.y_plane;
      product.c += plan.panel_sums;
    }
  }

  // The images of a box that give each lane its first or its second term.
  Box images(Box box, int term) const {
    box.first[0] += term * plan.grid.cells[0];
    box.size[0] = std::min(box.size[0], plan.x.size[0] - box.first[0]);
    return box;
  }

  __attribute__((noinline)) const float* stage(const Slab& slab, const Element* data, const Box& box,
                                               int64_t channels, float* to, int64_t plane) const {
    for (int term = 0; term < kTermsPerLane; ++term) {
      slab.read(data, images(box, term), channels, kLanes, [=](int64_t pixel, int64_t v, Floats values) {
        store_term(to + v * plane + pixel * kLanes, values, term);
      });
    }
    return to;
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["igemm_weights"] = gradient_step<IgemmWeightsPlan, IgemmWeightsWorker>;
}
