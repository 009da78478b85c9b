// The weight gradient as a matrix product: rows are taps and channels of x, steps are the pixels of a box.
//
// With the bfloat16 dot product, a lane pairs an image from the first half of the batch with one from the
// second, and the grid counts such pairs.
#include "cpu/gemm.h"
#include "cpu/gradient.h"

namespace miconv {
namespace {

struct Plan : Gradient {
  Slab slab;
  int64_t x_plane, y_plane, x_at, y_at;
  std::vector<int64_t> rows[2];  // of a whole chunk and of the last one

  explicit Plan(const Arguments& arguments)
      : Gradient(arguments),
        slab(x, axes, grid.full),
        x_plane(plane_floats(slab.pixels)),
        y_plane(plane_floats(grid.full.cells())),
        x_at(scratch.reserve(ceil_div(chunk, kLanes) * x_plane)),
        y_at(scratch.reserve(columns.block_vectors * y_plane)) {
    for (int last = 0; last < 2; ++last) {
      const int64_t channels = task(last ? tasks - 1 : 0).channels;
      for (int64_t tap : slab.addressing.taps) {
        for (int64_t c = 0; c < channels; ++c)
          rows[last].push_back((c / kLanes * x_plane + tap * kLanes + c % kLanes) * sizeof(float));
      }
    }
  }
};

struct Worker {
  const Plan& plan;
  const Call& call;
  float* scratch;

  // For a box of this size.
  Box listed{};
  std::vector<int64_t> steps;
  Slab y_slab = dense_slab(plan.y, plan.grid.full);

  void accumulate(const Task& task, int64_t box_index, float* sums) {
    const Box box = plan.grid.at(box_index);
    list_steps(box);
    float *x = scratch + plan.x_at, *y = scratch + plan.y_at;
    stage(plan.slab, plan.x_channel(call, task), box, task.channels, x, plan.x_plane);
    stage(y_slab, plan.y_channel(call, task, 0), box, task.block.count, y, plan.y_plane);
    const std::vector<int64_t>& rows = plan.rows[task.channels < plan.chunk];
    Product product{x, rows.data(), steps.data(), box.cells(), y, plan.y_plane, sums, plan.pitch, true};
    product.look_ahead(y, 0, 1);
    const int64_t vectors = ceil_div(task.block.count, kLanes);
    for (int64_t vector = 0; vector < vectors; vector += plan.panel_vectors) {
      Tiles(std::min(plan.panel_vectors, vectors - vector)).multiply(product, rows.size());
      product.b += plan.panel_vectors * plan.y_plane;
      product.c += plan.panel_sums;
    }
  }

  void list_steps(const Box& box) {
    if (box.same_size(listed)) return;
    listed = box;
    y_slab = dense_slab(plan.y, box);
    steps.clear();
    for_each_position(box.size, [&](int64_t n, int64_t d, int64_t h, int64_t w) {
      steps.push_back(plan.slab.addressing.at(n, d, h, w) * kVectorBytes);
    });
  }

  __attribute__((noinline)) void stage(const Slab& slab, const Element* data, Box box, int64_t channels,
                                       float* to, int64_t plane) const {
    for (int term = 0; term < kTermsPerLane; ++term) {
      slab.read(data, box, channels, kLanes, [=](int64_t pixel, int64_t v, Floats values) {
        store_term(to + v * plane + pixel * kLanes, values, term);
      });
      box.first[0] += plan.grid.cells[0];
      box.size[0] = std::min(box.size[0], plan.x.size[0] - box.first[0]);
    }
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["igemm_weights"] = gradient_step<Plan, Worker>;
}
