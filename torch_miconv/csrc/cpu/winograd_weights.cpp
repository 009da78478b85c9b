// The weight gradient by Winograd's method. A cell is a tile, and the products sum over the tiles of a box.
//
// Each box's products are transformed back at once, so only the nine taps' sums outlast it.
#include "cpu/gradient.h"
#include "cpu/winograd.h"

namespace miconv {
namespace {

template <int m>
struct WinogradWeightsPlan : GradientPlan {
  static constexpr int n = m + 2;
  Patches<m> patches;
  Slab y_slab;
  int64_t depth_taps, y_plane;
  // In floats, of: x's patches [vector][depth tap][position][tile][lane], a panel of y's tiles
  // [position][vector][tile][lane] and the products [position][channel of a vector of x][column].
  int64_t tile_plane, y_position, m_position;
  int64_t y_slab_at, v_at, y_at, m_at;
  std::vector<int64_t> rows, steps;

  explicit WinogradWeightsPlan(const Arguments& arguments)
      : GradientPlan(arguments),
        patches(x, axes, grid.full, scratch),
        y_slab(y, {tiled_axis(1), tiled_axis(m, m), tiled_axis(m, m)}, grid.full),
        depth_taps(axes[0].taps()),
        y_plane(plane_floats(y_slab.pixels)),
        tile_plane(plane_floats(grid.full.cells())),
        y_position(plane_floats(panel_vectors * tile_plane / kLanes)),
        m_position(plane_floats(kLanes * panel_vectors)),
        y_slab_at(scratch.reserve(panel_vectors * y_plane)),
        v_at(scratch.reserve(patches_offset(ceil_div(chunk, kLanes), 0))),
        y_at(scratch.reserve(n * n * y_position)),
        m_at(scratch.reserve(n * n * m_position)),
        rows(multiples(kLanes, sizeof(float))),
        steps(multiples(grid.full.cells(), kVectorBytes)) {}

  int64_t patches_offset(int64_t vector, int64_t depth_tap) const {
    return (vector * depth_taps + depth_tap) * n * n * tile_plane;
  }
};

template <int m>
struct WinogradWeightsWorker {
  static constexpr int n = m + 2;
  const WinogradWeightsPlan<m>& plan;
  const Call& call;
  float* scratch;

  void accumulate(const Task& task, const Box& box, const Box&, float* sums) const {
    plan.patches.transform(
        plan.x_channel(call, task), box, task.channels, scratch, plan.tile_plane,
        [&](int64_t v, int64_t t) { return scratch + plan.v_at + plan.patches_offset(v, t); });
    const int64_t vectors = ceil_div(task.block.count, kLanes);
    for (int64_t vector = 0; vector < vectors; vector += plan.panel_vectors, sums += plan.panel_sums) {
      const int64_t width = std::min(plan.panel_vectors, vectors - vector);
      transform_y(task, box, vector, width);

      for (int64_t first = 0; first < task.channels; first += kLanes) {
        for (int64_t t = 0; t < plan.depth_taps; ++t) {
          multiply(scratch + plan.v_at + plan.patches_offset(first / kLanes, t),
                   lanes_of(task.channels - first), box.cells(), width);
          add_products(task, box, first, t, width, sums);
        }
      }
    }
  }

  VectorSquare<const float> y_tile(int64_t vector, int64_t pixel) const {
    return {scratch + plan.y_slab_at + vector * plan.y_plane + pixel * kLanes,
            plan.y_slab.addressing.taps[m] * kLanes, kLanes};
  }

  void transform_y(const Task& task, const Box& box, int64_t vector, int64_t width) const {
    plan.y_slab.stage(plan.y_channel(call, task, vector), box,
                      std::min(plan.pitch, task.block.count - vector * kLanes), kLanes,
                      scratch + plan.y_slab_at, plan.y_plane);
    for (int64_t v = 0; v < width; ++v) {
      float* to = scratch + plan.y_at + v * plan.tile_plane;
      for_each_position(box.size, [&](auto... cell) {
        scatter<m, n, Transforms<m>::a>(y_tile(v, plan.y_slab.addressing.at(cell...)), to, plan.y_position);
        to += kLanes;
      });
    }
  }

  void multiply(const float* v, int64_t rows, int64_t depth, int64_t width) const {
    const Tiles<> tiles(width);
    Product product{v,
                    plan.rows.data(),
                    plan.steps.data(),
                    depth,
                    scratch + plan.y_at,
                    plan.tile_plane,
                    scratch + plan.m_at,
                    plan.pitch,
                    false};
    for (int position = 0; position < n * n; ++position, v += plan.tile_plane) {
      product.a = v;
      product.sweep = Sweep::over(v + 2 * plan.tile_plane, depth * kLanes, tiles.count(rows) * depth);
      tiles.multiply(product, rows, [] {});
      product.b += plan.y_position;
      product.c += plan.m_position;
    }
  }

  // For the vector of x's channels that starts at `first`, and depth tap t.
  void add_products(const Task& task, const Box& box, int64_t first, int64_t t, int64_t width,
                    float* sums) const {
    const int count = lanes_of(task.channels - first);
    bool staged = false;
    for (int c = 0; c < count; ++c) {
      for (int64_t v = 0; v < width; ++v) {
        alignas(Floats) float taps[9 * kLanes];
        const float* products = scratch + plan.m_at + c * plan.pitch + v * kLanes;
        if (!all_finite(
                collect<n, Transforms<m>::gt>(products, plan.m_position, {taps, 3 * kLanes, kLanes}))) {
          if (!std::exchange(staged, true)) {
            plan.patches.slab.stage(plan.x_channel(call, task) + first * plan.x.stride[1], box, count, kLanes,
                                    scratch + plan.patches.slab_at, plan.patches.plane);
          }
          correlate_directly(box, plan.patches.first_patch(scratch, t) + c, v, taps);
        }
        float* to = sums + (t * 9 * task.channels + first + c) * plan.pitch + v * kLanes;
        for (int tap = 0; tap < 9; ++tap, to += task.channels * plan.pitch)
          store(to, load(to) + load(taps + tap * kLanes));
      }
    }
  }

  __attribute__((noinline)) void correlate_directly(const Box& box, const float* x, int64_t vector,
                                                    float* to) const {
    Floats sums[9] = {};
    // Tiles that overhang y are cut short: their zeros would meet pixels of x that no window holds.
    const int64_t rows = std::min(box.size[2] * m, plan.y.size[3] - box.first[2] * m);
    const int64_t columns = std::min(box.size[3] * m, plan.y.size[4] - box.first[3] * m);
    for_each_position(
        {box.size[0], box.size[1], rows, columns}, [&](int64_t image, int64_t d, int64_t h, int64_t w) {
          const Floats y = load(y_tile(vector, plan.y_slab.addressing.at(image, d, 0, 0)).at(h, w));
          const VectorSquare<const float> plane{x + plan.patches.slab.addressing.at(image, d, 0, 0) * kLanes,
                                                plan.patches.row_stride, kLanes};
          for (int tap = 0; tap < 9; ++tap) sums[tap] += *plane.at(h + tap / 3, w + tap % 3) * y;
        });
    memcpy(to, sums, sizeof sums);
  }
};

Step winograd_weights(const Arguments& arguments) {
  return arguments.integer("tile") == 4
             ? gradient_step<WinogradWeightsPlan<4>, WinogradWeightsWorker<4>>(arguments)
             : gradient_step<WinogradWeightsPlan<2>, WinogradWeightsWorker<2>>(arguments);
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { kernels["winograd_weights"] = miconv::winograd_weights; }
