// Forward and backward-data as a matrix product: rows are pixels, steps are taps and channels.
//
// An item goes through the summed channels a chunk at a time. It stages the chunk of its box, unless the
// source can be read in place, and multiplies it by each panel of its block's weights. A tile of a
// channels-last result is written as soon as its last chunk is added.
//
// Where most taps would read padding, the product goes tap by tap instead, over just the rows that each
// reaches.
//
// A 1×1 layer may have a gate [N, C], which multiplies its dense, channels-last source as that is staged.
#include "cpu/gather.h"
#include "cpu/gemm.h"
#include "cpu/operand.h"

namespace miconv {
namespace {

// A product that can store its tile straight into the result.
struct WritingProduct : Product {
  const Shortcut* shortcut = nullptr;
  const Pixel* pixels;
  int last_lanes;
  bool scatters = false;  // whether each row is added to its pixel's sums, counted from c

  template <int rows, int vectors>
  MICONV_INLINE void finish(const Floats (&sums)[rows][vectors]) const {
    if (scatters) return scatter(sums);
    if (!shortcut) return Product::finish(sums);
    shortcut->put(sums, rows, 0, last_lanes, [places = pixels](int i) { return places[i].result; });
  }

  template <int rows, int vectors>
  MICONV_INLINE void scatter(const Floats (&sums)[rows][vectors]) const {
#pragma GCC unroll 16
    for (int i = 0; i < rows; ++i) {
      float* to = c + pixels[i].sums;
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) store(to + j * kLanes, load(to + j * kLanes) + sums[i][j]);
    }
  }
};

struct IgemmPlan : GatherPlan {
  Operand<kTermsPerLane> operand;
  View gate;
  bool keep;  // whether a worker packs its block's weights once, or each panel anew for every box
  bool by_tap;
  bool far;  // whether the tensors are large enough for prefetching to pay for its bookkeeping
  int64_t panel_vectors, pitch;
  std::vector<int64_t> steps[2];  // of a whole chunk and of the last one
  int64_t panel_sums, weights_at, sums_at;

  explicit IgemmPlan(const Arguments& arguments)
      : GatherPlan(arguments),
        operand(arguments, source, axes, grid, filter.chunk, scratch),
        gate(arguments.view("gate")),
        keep(arguments.integer("keep")),
        by_tap(arguments.integer("tile")),
        far((source.numel() + output.result.numel() + arguments.view("w").numel()) * sizeof(Element) >
            192 << 10),
        panel_vectors(arguments.integer("panel")),
        pitch(panel_vectors * kLanes) {
    for (int last = 0; last < 2; ++last) {
      for (int64_t tap : filter.taps) {
        for (int64_t c = 0; c < filter.channels_in(last ? filter.chunks - 1 : 0); c += kTermsPerLane)
          steps[last].push_back(operand.addressing.taps[tap] + operand.channel_offset(c));
      }
    }
    const int64_t box_sums = result_box(grid.full, axes, output.result).cells() * pitch;
    panel_sums = filter.chunks > 1 ? box_sums : 0;  // with one chunk the panels take turns in the same room
    weights_at =
        scratch.reserve((keep ? filter.chunks * columns.block_vectors : panel_vectors) * filter.plane);
    sums_at = scratch.reserve(box_sums + (ceil_div(columns.block_vectors, panel_vectors) - 1) * panel_sums);
  }
};

struct IgemmWorker {
  const IgemmPlan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  // The rows of the product, phase after phase, for a box that yields this many results.
  Box results{};
  std::vector<int64_t> rows, phase_starts;
  std::vector<Pixel> pixels;  // in the rows' order if the result is channels-last, and else in the result's
  // By tap: the rows that read the source, slot after slot, and their sums.
  Box tap_box{};
  std::vector<int64_t> tap_rows, tap_starts;
  std::vector<Pixel> tap_pixels;
  // While a block's weights are cached, the next item's source and result are prefetched. Until then, the
  // next panel's weights come first.
  bool cached = false;
  Prefetcher for_panel, for_chunk;

  void compute(const Item& item) {
    const Filter& filter = plan.filter;
    const Block& block = item.block;
    list_rows(result_box(item.box, plan.axes, plan.output.result));
    if (plan.by_tap) list_taps(item.box);
    const int64_t vectors = ceil_div(block.count, kLanes), panels = ceil_div(vectors, plan.panel_vectors);
    const int64_t ticks = Tiles<WritingProduct>(plan.panel_vectors).count(rows.size());
    const int64_t steps = ceil_div(plan.steps[0].size(), filter.phases.size());
    cached = plan.keep && !item.fresh;
    for (int64_t chunk = 0; chunk < filter.chunks; ++chunk) {
      const bool last = chunk == filter.chunks - 1;
      WritingProduct product{};
      product.a = plan.gate ? stage_gated(item.box, chunk)
                            : plan.operand.read(source_of(block, chunk), item.box, filter.channels_in(chunk),
                                                scratch);
      product.b_plane = filter.plane;
      product.c_pitch = plan.pitch;
      product.accumulate = chunk > 0;

      for_chunk.start(ticks * panels, steps);
      if (plan.far)
        for_chunk.add(last ? source_region(item.next_block, item.next_box, 0)
                           : source_region(block, item.box, chunk + 1));
      if (plan.far && last && cached)
        writer.prefetch(for_chunk, result_box(item.next_box, plan.axes, plan.output.result), 0, block.count);
      for (int64_t vector = 0; vector < vectors; vector += plan.panel_vectors) {
        const int64_t width = std::min(plan.panel_vectors, vectors - vector);
        float* room = scratch + plan.weights_at +
                      (plan.keep ? chunk * plan.columns.block_vectors + vector : 0) * filter.plane;
        product.b = cached && !filter.packed
                        ? room
                        : filter.planes(call, chunk, plan.columns, block, vector, width, room);
        for_panel.start(ticks, steps);
        if (plan.far && !cached) {
          const bool more = vector + width < vectors;
          for_panel.add(more || !last
                            ? filter.region(call, chunk + !more, plan.columns, block,
                                            more ? vector + width : 0, plan.panel_vectors)
                            : filter.region(call, 0, plan.columns, item.next_block, 0, plan.panel_vectors));
          if (last && !writer.channels_last)
            writer.prefetch(for_panel, results, vector * kLanes,
                            std::min(plan.pitch, block.count - vector * kLanes));
        }
        plan.by_tap ? multiply_by_tap(product, chunk, block, vector * kLanes)
                    : multiply_panel(product, chunk, block, vector * kLanes);
      }
    }
  }

  const Element* source_of(const Block& block, int64_t chunk) const {
    return plan.source_channel(call, block.group * plan.filter.channels + chunk * plan.filter.chunk);
  }

  Region source_region(const Block& block, const Box& box, int64_t chunk) const {
    return plan.operand.slab.region(source_of(block, chunk), box, plan.filter.channels_in(chunk));
  }

  // The box is a part of the one row that all pixels form.
  __attribute__((noinline)) const float* stage_gated(const Box& box, int64_t chunk) const {
    const int64_t all = plan.filter.channels, first = chunk * plan.filter.chunk,
                  channels = plan.filter.channels_in(chunk);
    const int64_t sample_pixels = plan.source.size[4] * all / plan.gate.numel(), plane = plan.operand.plane;
    const Element *from = plan.source_channel(call, first) + box.first[3] * all,
                  *gate = plan.gate.data<Element>(call) + box.first[3] / sample_pixels * all + first;
    float* to = plan.operand.room(scratch);
    for (int64_t i = 0, end = sample_pixels - box.first[3] % sample_pixels; i < box.size[3];
         ++i, from += all, to += kLanes) {
      if (i == end) end += sample_pixels, gate += all;
      float* line = to;
      along_row(channels, [&](int64_t c, auto... lanes) MICONV_LAMBDA {
        store(line, load(from + c, lanes...) * load(gate + c, lanes...));
        line += plane;
      });
    }
    return plan.operand.room(scratch);
  }

  void list_rows(const Box& box) {
    const bool listed = box.same_size(results);
    results = box;
    if (listed) return;
    phase_starts.assign(1, 0);
    rows.resize(box.cells()), pixels.resize(box.cells());
    const int64_t phases = plan.axes[2].phases, cell_step = plan.operand.addressing.cell[3],
                  pitch = plan.pitch, result_step = phases * plan.output.result.stride[4],
                  place_step = writer.channels_last ? 1 : phases;
    int64_t row = 0;
    for (const Filter::FilterPhase& phase : plan.filter.phases) {
      int64_t cells[3];
      for (int a = 0; a < 3; ++a) cells[a] = ceil_div(box.size[a + 1] - phase.at[a], plan.axes[a].phases);
      for_each_position({1, box.size[0], cells[0], cells[1]}, [&](int64_t, int64_t n, int64_t d, int64_t h) {
        int64_t source = plan.operand.addressing.at(n, d, h, 0);
        d = d * plan.axes[0].phases + phase.at[0];
        h = h * plan.axes[1].phases + phase.at[1];
        int64_t result = offset_of(plan.output.result, n, d, h, phase.at[2]);
        int64_t place = writer.channels_last
                            ? row
                            : ((n * box.size[1] + d) * box.size[2] + h) * box.size[3] + phase.at[2];
        for (const int64_t end = row + cells[2]; row < end;
             source += cell_step, result += result_step, place += place_step)
          pixels[place] = {row * pitch, result}, rows[row++] = source;
      });
      phase_starts.push_back(row);
    }
  }

  // The lists are the same at any place along the batch.
  void list_taps(const Box& box) {
    const Box before = std::exchange(tap_box, box);
    if (box.same_size(before) && std::equal(box.first + 1, box.first + 4, before.first + 1)) return;
    tap_starts.assign(1, 0);
    size_t listed = 0;
    for (size_t index = 0; index < plan.filter.phases.size(); ++index) {
      const Filter::FilterPhase& phase = plan.filter.phases[index];
      int64_t cells[3];
      for (int a = 0; a < 3; ++a) cells[a] = ceil_div(results.size[a + 1] - phase.at[a], plan.axes[a].phases);
      for (int64_t slot = phase.first_slot; slot < phase.first_slot + phase.slots; ++slot) {
        int64_t first[3], count[3], tap = plan.filter.taps[slot];
        for (int a = 2; a >= 0; tap /= plan.axes[a--].taps()) {
          const Axis& axis = plan.axes[a];
          const int64_t start = box.first[a + 1] * axis.stride + axis.shift[tap % axis.taps()];
          const auto below = [&](int64_t at) {
            return std::clamp<int64_t>(axis.stride == 1 ? at - start : ceil_div(at - start, axis.stride), 0,
                                       cells[a]);
          };
          first[a] = below(0), count[a] = below(plan.source.size[a + 2]) - first[a];
        }
        const size_t end = listed + box.size[0] * count[0] * count[1] * count[2];
        if (end > tap_rows.size()) tap_rows.resize(end), tap_pixels.resize(end);
        for_each_position({count[2] > 0, box.size[0], count[0], count[1]}, [&](int64_t, int64_t n, int64_t d,
                                                                               int64_t h) {
          const int64_t row = phase_starts[index] +
                              ((n * cells[0] + first[0] + d) * cells[1] + first[1] + h) * cells[2] + first[2];
          const int64_t *from = &rows[row], pitch = plan.pitch, length = count[2];
          int64_t* to = &tap_rows[listed];
          Pixel* places = &tap_pixels[listed];
          for (int64_t w = 0; w < length; ++w) to[w] = from[w], places[w].sums = (row + w) * pitch;
          listed += length;
        });
        tap_starts.push_back(listed);
      }
    }
  }

  void multiply_by_tap(WritingProduct& product, int64_t chunk, const Block& block, int64_t channel) {
    const bool last = chunk == plan.filter.chunks - 1;
    const int64_t channels = std::min(plan.pitch, block.count - channel);
    const Tiles<WritingProduct> tiles(ceil_div(channels, kLanes));
    product.scatters = true, product.accumulate = false;
    product.c = scratch + plan.sums_at + channel / plan.pitch * plan.panel_sums;
    product.steps = plan.steps[last].data();
    product.depth = ceil_div(plan.filter.channels_in(chunk), kTermsPerLane);
    if (!chunk) std::fill_n(product.c, rows.size() * plan.pitch, 0.f);
    for (size_t slot = 0; slot < plan.filter.taps.size(); ++slot) {
      tiles.for_each(tap_starts[slot + 1] - tap_starts[slot], [&](int64_t first, int64_t height) {
        product.rows = &tap_rows[tap_starts[slot] + first];
        product.pixels = &tap_pixels[tap_starts[slot] + first];
        for_panel.aim(product.sweep);
        tiles.multiply_one(product, height);
      });
      product.steps += product.depth, product.b += product.depth * kLanes;
    }
    if (last)
      writer.write(
          {product.c, pixels.data(), results.cells(), channels, offset_of(plan.output.result, results)},
          channel);
  }

  // `channel` is the panel's first, within the block.
  void multiply_panel(WritingProduct& product, int64_t chunk, const Block& block, int64_t channel) {
    const bool last = chunk == plan.filter.chunks - 1, write_tiles = last && writer.channels_last;
    const int64_t channels = std::min(plan.pitch, block.count - channel),
                  offset = offset_of(plan.output.result, results);
    const int64_t slot_steps = ceil_div(plan.filter.channels_in(chunk), kTermsPerLane);
    const Tiles<WritingProduct> tiles(ceil_div(channels, kLanes));
    const Shortcut shortcut = writer.shortcut(offset, channel);
    product.shortcut = last && writer.has_shortcut ? &shortcut : nullptr;
    product.last_lanes = int((channels - 1) % kLanes + 1);

    const float* weights = product.b;
    float* sums = scratch + plan.sums_at + channel / plan.pitch * plan.panel_sums;
    for (size_t index = 0; index < plan.filter.phases.size(); ++index) {
      const Filter::FilterPhase& phase = plan.filter.phases[index];
      product.steps = plan.steps[last].data() + phase.first_slot * slot_steps;
      product.depth = phase.slots * slot_steps;
      product.b = weights + phase.first_slot * slot_steps * kLanes;
      tiles.for_each(phase_starts[index + 1] - phase_starts[index], [&](int64_t first, int64_t height) {
        const int64_t row = phase_starts[index] + first;
        product.rows = &rows[row];
        product.pixels = &pixels[row];
        product.c = write_tiles && !chunk ? sums : sums + row * plan.pitch;
        const PixelSums tile{product.c, product.pixels, height, channels, offset};
        if (write_tiles && !cached) writer.prefetch_residual(tile, channel);
        for_panel.aim(product.sweep);
        if (!product.sweep.step) for_chunk.aim(product.sweep);
        tiles.multiply_one(product, height);
        if (write_tiles && !product.shortcut) writer.write(tile, channel);
      });
    }
    if (last && !write_tiles) writer.write({sums, pixels.data(), results.cells(), channels, offset}, channel);
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["igemm"] = gather_step<IgemmPlan, IgemmWorker>;
  kernels["pack_filter"] = pack_filter;
}
