// Forward and backward-data by Winograd's method. A cell is a tile; taps along the depth join the channels.
//
// An item transforms all the patches of its box. Then, a panel at a time, it multiplies them by the
// transformed weights and transforms the products back. The weights are transformed by the worker that uses
// them, since that takes less time than reading four times their size from memory.
#include "cpu/winograd.h"

#include "cpu/gather.h"

namespace miconv {
namespace {

template <int m>
struct WinogradPlan : GatherPlan {
  static constexpr int n = m + 2;

  Patches<m> patches;
  bool keep;  // whether a worker transforms its block's weights once, or anew for every box
  int64_t panel_vectors, pitch, depth_taps, chunk_vectors, box_tiles;
  // Floats per position, of: patches [chunk][position][depth tap][vector][tile][lane],
  // weights [position][vector][depth tap][channel][lane] and products [position][tile][column].
  int64_t v_position, u_plane, u_position, m_position;
  int64_t v_at, packed_at, u_at, m_at, strip_pitch, strip_at;
  std::vector<int64_t> rows, steps[2];

  explicit WinogradPlan(const Arguments& arguments)
      : GatherPlan(arguments),

        patches(source, axes, grid.full, scratch),
        keep(arguments.integer("keep")),
        panel_vectors(arguments.integer("panel")),
        pitch(panel_vectors * kLanes),
        depth_taps(axes[0].taps()),
        chunk_vectors(ceil_div(filter.chunk, kLanes)),
        box_tiles(grid.full.cells()),
        v_position(plane_floats(depth_taps * chunk_vectors * box_tiles)),
        u_plane(plane_floats(depth_taps * filter.chunk)),
        u_position(plane_floats(panel_vectors * u_plane / kLanes)),
        m_position(plane_floats(box_tiles * panel_vectors)),
        v_at(scratch.reserve(filter.chunks * n * n * v_position)),
        packed_at(scratch.reserve(filter.plane)),
        u_at(scratch.reserve((keep ? filter.chunks * ceil_div(columns.block_vectors, panel_vectors) : 1) * n *
                             n * u_position)),
        m_at(scratch.reserve(n * n * m_position)),
        strip_pitch(m * grid.full.size[3] * pitch),
        strip_at(scratch.reserve(m * strip_pitch)),
        rows(multiples(box_tiles, kVectorBytes)) {
    for (int last = 0; last < 2; ++last) {
      for (int64_t t = 0; t < depth_taps; ++t) {
        for (int64_t c = 0; c < filter.channels_in(last ? filter.chunks - 1 : 0); ++c)
          steps[last].push_back((patches_offset(c / kLanes, depth_tap(t)) + c % kLanes) * sizeof(float));
      }
    }
  }

  // Of the t-th nine slots.
  int64_t depth_tap(int64_t t) const { return filter.taps[t * 9] / 9; }

  int64_t patches_offset(int64_t vector, int64_t depth_tap) const {
    return vector / chunk_vectors * n * n * v_position +
           (depth_tap * chunk_vectors + vector % chunk_vectors) * box_tiles * kLanes;
  }
};

template <int m>
struct WinogradWorker {
  static constexpr int n = m + 2;
  const WinogradPlan<m>& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  Region next_weights;

  void compute(const Item& item) {
    const Block& block = item.block;
    const Box& box = item.box;
    const int64_t channels = plan.filter.channels, vectors = ceil_div(block.count, kLanes);
    plan.patches.transform(
        plan.source_channel(call, block.group * channels), box, channels, scratch, plan.v_position,
        [&](int64_t v, int64_t t) { return scratch + plan.v_at + plan.patches_offset(v, t); });
    const int64_t chunks = plan.filter.chunks, ticks = n * n * Tiles<>(plan.panel_vectors).count(box.cells());
    float* u = scratch + plan.u_at;
    for (int64_t vector = 0; vector < vectors; vector += plan.panel_vectors) {
      const int64_t width = std::min(plan.panel_vectors, vectors - vector);
      const bool more = vector + width < vectors;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        if (item.fresh || !plan.keep) {
          transform_weights(block, vector, width, chunk, u);
          const bool last = chunk == chunks - 1;

          next_weights = plan.filter.region(call, last ? 0 : chunk + 1, plan.columns,
                                            last && !more ? item.next_block : block,
                                            !last  ? vector
                                            : more ? vector + width
                                                   : 0,
                                            plan.panel_vectors);
          next_weights.pace(ticks);
        }
        multiply(box.cells(), width, chunk, u);
        if (plan.keep) u += n * n * plan.u_position;
      }
      write_panel(block, box, vector, width);
    }
  }

  const float* weights(const Block& block, int64_t vector, int64_t chunk) const {
    return plan.filter.planes(call, chunk, plan.columns, block, vector, 1, scratch + plan.packed_at);
  }

  void transform_weights(const Block& block, int64_t vector, int64_t width, int64_t chunk, float* u) const {
    const int64_t channels = plan.filter.channels_in(chunk), slot = channels * kLanes;
    for (int64_t v = 0; v < width; ++v) {
      const float* w = weights(block, vector + v, chunk);
      for (int64_t t = 0; t < plan.depth_taps; ++t) {
        for (int64_t c = 0; c < slot; c += kLanes)
          scatter<3, n, Transforms<m>::g>({w + t * 9 * slot + c, 3 * slot, slot},
                                          u + v * plan.u_plane + t * slot + c, plan.u_position);
      }
    }
  }

  void multiply(int64_t rows, int64_t width, int64_t chunk, const float* u) {
    const std::vector<int64_t>& steps = plan.steps[chunk == plan.filter.chunks - 1];
    const float* v = scratch + plan.v_at + chunk * n * n * plan.v_position;
    const Tiles<> tiles(width);
    Product product{v,        plan.rows.data(), steps.data(),        int64_t(steps.size()),
                    u,        plan.u_plane,     scratch + plan.m_at, plan.pitch,
                    chunk > 0};
    for (int position = 0; position < n * n; ++position) {
      product.a = v;
      v += plan.v_position;
      // Kept weights outgrow the cache; otherwise the patches do.
      const float* next = plan.keep ? product.b + plan.u_position : v;
      product.sweep =
          Sweep::over(next, plan.keep ? plan.u_position : plan.v_position, tiles.count(rows) * product.depth);
      tiles.multiply(product, rows, [&] { next_weights.tick(); });
      product.b += plan.u_position;
      product.c += plan.m_position;
    }
  }

  // Goes a row of tiles at a time, through a strip of m rows of sums.
  void write_panel(const Block& block, const Box& box, int64_t vector, int64_t width) const {
    const View& result = plan.output.result;
    const float* products = scratch + plan.m_at;
    float* strip = scratch + plan.strip_at;
    const int64_t column = box.first[3] * m, columns = std::min(box.size[3] * m, result.size[4] - column);
    for_each_position({1, box.size[0], box.size[1], box.size[2]}, [&](int64_t, int64_t image, int64_t d,
                                                                      int64_t h) {
      Box tile{{box.first[0] + image, box.first[1] + d, box.first[2] + h, box.first[3]}, {1, 1, 1, 1}};
      for (int64_t w = 0; w < box.size[3]; ++w, ++tile.first[3], products += plan.pitch) {
        for (int64_t v = 0; v < width; ++v) {
          const VectorSquare<float> sums{strip + w * m * plan.pitch + v * kLanes, plan.strip_pitch,
                                         plan.pitch};
          if (!all_finite(collect<n, Transforms<m>::at>(products + v * kLanes, plan.m_position, sums)))
            convolve_directly(block, tile, vector + v, sums);
        }
      }
      const int64_t row = tile.first[2] * m;
      writer.write_rectangle(strip, plan.pitch, plan.strip_pitch, std::min<int64_t>(m, result.size[3] - row),
                             columns, offset_of(result, tile.first[0], tile.first[1], row, column),
                             vector * kLanes, std::min(plan.pitch, block.count - vector * kLanes));
    });
  }

  __attribute__((noinline)) void convolve_directly(const Block& block, const Box& tile, int64_t vector,
                                                   VectorSquare<float> to) const {
    const Patches<m>& patches = plan.patches;
    Floats sums[m * m] = {};
    for (int64_t chunk = 0; chunk < plan.filter.chunks; ++chunk) {
      const int64_t channels = plan.filter.channels_in(chunk);
      const float* w = weights(block, vector, chunk);
      for (int64_t first = 0; first < channels; first += kLanes) {
        const int count = lanes_of(channels - first);
        patches.slab.stage(
            plan.source_channel(call, block.group * plan.filter.channels + chunk * plan.filter.chunk + first),
            tile, count, kLanes, scratch + patches.slab_at, patches.plane);
        for (int64_t slot = 0; slot < 9 * plan.depth_taps; ++slot) {
          const VectorSquare<const float> patch{patches.first_patch(scratch, plan.depth_tap(slot / 9)),
                                                patches.row_stride, kLanes};
          for (int i = 0; i < m * m; ++i) {
            const float* pixel = patch.at(i / m + slot / 3 % 3, i % m + slot % 3);
            Floats sum{};
            for (int c = 0; c < count; ++c)
              sum += pixel[c] * load(w + (slot * channels + first + c) * kLanes);
            sums[i] += sum;
          }
        }
      }
    }
    for (int i = 0; i < m * m; ++i) store(to.at(i / m, i % m), sums[i]);
  }
};

Step winograd(const Arguments& arguments) {
  return arguments.integer("tile") == 4 ? gather_step<WinogradPlan<4>, WinogradWorker<4>>(arguments)
                                        : gather_step<WinogradPlan<2>, WinogradWorker<2>>(arguments);
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  kernels["winograd"] = miconv::winograd;
  kernels["pack_filter"] = miconv::pack_filter;
}
