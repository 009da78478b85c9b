// Forward and backward-data as a matrix product: rows are pixels, steps are taps and channels.
//
// An item goes through the summed channels a chunk at a time. It stages the chunk of its box, unless the
// source can be read in place, and multiplies it by each panel of its block's weights. A tile of a
// channels-last result is written as soon as its last chunk is added, while it is still in the nearest cache.
#include "cpu/gather.h"
#include "cpu/gemm.h"

namespace miconv {
namespace {

struct Plan : Gather {
  Slab slab;
  bool in_place;
  bool keep;  // whether a worker packs its block's weights once, or each panel anew for every box
  int64_t panel_vectors, pitch;
  int64_t slab_plane;             // in floats
  Addressing addressing;          // in bytes
  std::vector<int64_t> steps[2];  // of a whole chunk and of the last one
  int64_t panel_sums, slab_at, weights_at, sums_at;

  explicit Plan(const Arguments& arguments)
      : Gather(arguments),
        slab(source, axes, grid.full),
        in_place(arguments.integer("in_place")),
        keep(arguments.integer("keep")),
        panel_vectors(arguments.integer("panel")),
        pitch(panel_vectors * kLanes),
        slab_plane(plane_floats(ceil_div(slab.pixels, kTermsPerLane))),
        addressing(in_place ? source_addressing() : slab.addressing) {
    const int64_t unit_bytes = sizeof(Term) * (in_place ? 1 : kLanes);
    for (int64_t& step : addressing.cell) step *= unit_bytes;
    for (int64_t& offset : addressing.taps) offset *= unit_bytes;
    const int64_t vector_bytes = in_place ? kLanes * sizeof(Term) : slab_plane * sizeof(float);
    for (int last = 0; last < 2; ++last) {
      for (int64_t tap : filter.taps) {
        for (int64_t c = 0; c < filter.channels_in(last ? filter.chunks - 1 : 0); c += kTermsPerLane)
          steps[last].push_back(addressing.taps[tap] + c / kLanes * vector_bytes + c % kLanes * sizeof(Term));
      }
    }
    const int64_t box_sums = result_box(grid.full, axes, output.result).cells() * pitch;
    panel_sums = filter.chunks > 1 ? box_sums : 0;  // with one chunk the panels take turns in the same room
    slab_at = scratch.reserve(in_place ? 0 : ceil_div(filter.chunk, kLanes) * slab_plane);
    weights_at =
        scratch.reserve((keep ? filter.chunks * columns.block_vectors : panel_vectors) * filter.plane);
    sums_at = scratch.reserve(box_sums + (ceil_div(columns.block_vectors, panel_vectors) - 1) * panel_sums);
  }

  Addressing source_addressing() const {
    Addressing result{{source.stride[0]}, {}};
    for (int a = 0; a < 3; ++a)
      result.cell[a + 1] = grid.cells[a + 1] > 1 ? axes[a].stride * source.stride[a + 2] : 0;
    for_each_tap(axes, [&](int64_t t, int64_t r, int64_t s) {
      result.taps.push_back(offset_of(source, 0, axes[0].shift[t], axes[1].shift[r], axes[2].shift[s]));
    });
    return result;
  }
};

struct Worker {
  const Plan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  // The rows of the product, phase after phase, for a box that yields this many results.
  Box results{};
  std::vector<int64_t> rows, phase_starts;
  std::vector<Pixel> pixels;  // in the rows' order if the result is channels-last, and else in the result's

  void compute(const Block& block, int64_t box_index, bool fresh) {
    const Filter& filter = plan.filter;
    const Box box = plan.grid.at(box_index);
    list_rows(result_box(box, plan.axes, plan.output.result));
    const int64_t vectors = ceil_div(block.count, kLanes);
    Product product{};
    product.b_plane = filter.plane;
    product.c_pitch = plan.pitch;
    for (int64_t chunk = 0; chunk < filter.chunks; ++chunk) {
      product.a =
          read_source(box, block.group * filter.channels + chunk * filter.chunk, filter.channels_in(chunk));
      product.accumulate = chunk > 0;
      for (int64_t vector = 0; vector < vectors; vector += plan.panel_vectors) {
        const int64_t width = std::min(plan.panel_vectors, vectors - vector);
        float* room = scratch + plan.weights_at +
                      (plan.keep ? chunk * plan.columns.block_vectors + vector : 0) * filter.plane;
        const bool kept = plan.keep && !fresh && !filter.packed;
        product.b = kept ? room : filter.planes(call, chunk, plan.columns, block, vector, width, room);
        const Tiles tiles(width);
        const int64_t steps = tiles.count(rows.size()) * plan.steps[0].size() / filter.phases.size();
        if (filter.packed && (fresh || !plan.keep)) {
          const bool more = vector + width < vectors;
          const int64_t next = more ? width * filter.plane : filter.packed_offset(1, plan.columns, -vector);
          product.look_ahead(product.b + (more || chunk + 1 < filter.chunks ? next : 0),
                             width * filter.plane * sizeof(float), steps);
        } else if (!product.ahead) {
          look_at_next_box(product, block, box_index,
                           steps * filter.chunks * ceil_div(vectors, plan.panel_vectors));
        }
        multiply_panel(product, tiles, chunk, vector, std::min(plan.pitch, block.count - vector * kLanes));
      }
    }
  }

  void look_at_next_box(Product& product, const Block& block, int64_t box_index, int64_t steps) const {
    product.look_ahead(product.b, 0, 1);
    if (box_index + 1 == plan.grid.boxes || plan.columns.groups > 1) return;
    const auto [offset, elements] = plan.slab.span(plan.grid.at(box_index + 1));
    if (elements)
      product.look_ahead(plan.source_channel(call, 0) + offset, elements * sizeof(Element), steps);
  }

  void list_rows(const Box& box) {
    const bool listed = box.same_size(results);
    results = box;
    if (listed) return;
    rows.clear();
    phase_starts.assign(1, 0);
    pixels.resize(box.cells());
    for (const Filter::Phase& phase : plan.filter.phases) {
      int64_t cells[4] = {box.size[0]};
      for (int a = 0; a < 3; ++a) cells[a + 1] = ceil_div(box.size[a + 1] - phase.at[a], plan.axes[a].phases);
      for_each_position(cells, [&](int64_t n, int64_t d, int64_t h, int64_t w) {
        const int64_t row = rows.size();
        rows.push_back(plan.addressing.at(n, d, h, w));
        d = d * plan.axes[0].phases + phase.at[0];
        h = h * plan.axes[1].phases + phase.at[1];
        w = w * plan.axes[2].phases + phase.at[2];
        const int64_t place =
            writer.channels_last ? row : ((n * box.size[1] + d) * box.size[2] + h) * box.size[3] + w;
        pixels[place] = {row * plan.pitch, offset_of(plan.output.result, n, d, h, w)};
      });
      phase_starts.push_back(rows.size());
    }
  }

  const void* read_source(const Box& box, int64_t channel, int64_t channels) const {
    const Element* source = plan.source_channel(call, channel);
    if (plan.in_place)
      return reinterpret_cast<const char*>(source) +
             plan.addressing.at(box.first[0], box.first[1], box.first[2], box.first[3]);
    Term* slab = reinterpret_cast<Term*>(scratch + plan.slab_at);
    plan.slab.stage(source, box, channels, kLanes, slab, plan.slab_plane * kTermsPerLane);
    return slab;
  }

  void multiply_panel(Product& product, const Tiles& tiles, int64_t chunk, int64_t vector, int64_t channels) {
    const bool last = chunk == plan.filter.chunks - 1, write_tiles = last && writer.channels_last;
    const int64_t slot_steps = ceil_div(plan.filter.channels_in(chunk), kTermsPerLane);
    const int64_t offset = offset_of(plan.output.result, results), channel = vector * kLanes;
    const float* weights = product.b;
    float* sums = scratch + plan.sums_at + vector / plan.panel_vectors * plan.panel_sums;
    for (size_t index = 0; index < plan.filter.phases.size(); ++index) {
      const Filter::Phase& phase = plan.filter.phases[index];
      product.steps = plan.steps[last].data() + phase.first_slot * slot_steps;
      product.depth = phase.slots * slot_steps;
      product.b = weights + phase.first_slot * slot_steps * kLanes;
      tiles.for_each(phase_starts[index + 1] - phase_starts[index], [&](int64_t first, int64_t height) {
        const int64_t row = phase_starts[index] + first;
        product.rows = &rows[row];
        product.c = write_tiles && !chunk ? sums : sums + row * plan.pitch;
        const Sums tile{product.c, &pixels[row], height, channels, offset};
        if (write_tiles) writer.prefetch(tile, channel);
        tiles.multiply_one(product, height);
        if (write_tiles) writer.write(tile, channel);
      });
    }
    product.b = weights;
    if (last && !write_tiles) writer.write({sums, pixels.data(), results.cells(), channels, offset}, channel);
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["igemm"] = gather_step<Plan, Worker>;
  kernels["pack_filter"] = pack_filter;
}
