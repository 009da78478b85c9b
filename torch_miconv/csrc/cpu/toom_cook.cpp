// Forward and backward-data by Toom-Cook's rules, in float32.
//
// A pair of rules works within a plane: along its height and its width, or both along the width. A cell holds
// one tile for each phase of the dilation. For each panel of weights, an item multiplies the transformed
// patches of its box, position by position, and transforms the products back. The phases of backward-data's
// stride take turns with the same patches.
//
// A third rule may work along the depth. The box is transformed by it first and transformed back last, and in
// between each of its positions is a plane of its own, with weights of its own. So what the products read and
// write is no larger than in 2-D.
#include "cpu/toom_cook.h"

#include "cpu/gather.h"
#include "cpu/packed_gemm.h"

namespace miconv {
namespace {

constexpr int kMostDepthPositions = 9;

struct Rules {
  using Any = PlaneRule<Rule<2, 3>, Rule<2, 3>>;
  using AnyDepth = DepthRule<Rule<2, 3>>;

  decltype(&Any::patches) patches = nullptr;
  decltype(&Any::weights) weights;
  decltype(&Any::results) results;
  decltype(&AnyDepth::patches) depth_patches = nullptr;
  decltype(&AnyDepth::weights) depth_weights;
  decltype(&AnyDepth::results) depth_results;
  int64_t positions, depth_positions = 1, inner_results;
  int64_t weight_count, depth_weight_count = 1;
  std::vector<int64_t> weight_of;  // each position, and of two more that follow
  bool one_axis;
  int64_t tile[3], patch[3];  // results and source pixels, along the depth, height and width

  explicit Rules(const Arguments& arguments) {
    const std::vector<int64_t>& row = arguments.list("rules");
#define VARIANT(outer_m, outer_r, inner_m, inner_r, along_one, step)                    \
  if (row == std::vector<int64_t>{outer_m, outer_r, inner_m, inner_r, along_one, step}) \
    choose<RuleOf<outer_m, outer_r, step>, RuleOf<inner_m, inner_r, step>>(along_one);
#include "cpu/toom_cook_rules.inc"
#undef VARIANT
    if (!patches) throw std::logic_error("no such pair of rules");
    tile[0] = arguments.integer("depth_tile");
    if (tile[0] == 2) choose_depth<Rule<2, 3>>();
    if (tile[0] == 4) row.back() == 1 ? choose_depth<Rule<4, 3>>() : choose_depth<HalvedRule<4, 3>>();
    patch[0] = depth_positions;
  }

 private:
  template <class Outer, class Inner>
  void choose(bool along_one) {
    using Both = PlaneRule<Outer, Inner>;
    patches = Both::patches, weights = Both::weights, results = Both::results;
    positions = Outer::n * Inner::n, inner_results = Inner::m, one_axis = along_one;
    weight_count = Outer::u * Inner::u;
    for (int i = 0; i < positions; ++i)
      weight_of.push_back(std::min(i / Inner::n, Outer::u - 1) * Inner::u +
                          std::min(i % Inner::n, Inner::u - 1));
    weight_of.insert(weight_of.end(), {weight_count, weight_count + 1});
    tile[1] = one_axis ? 1 : Outer::m, tile[2] = one_axis ? Outer::m * Inner::m : Inner::m;
    patch[1] = one_axis ? 1 : Outer::n, patch[2] = one_axis ? (Outer::n - 1) * Inner::m + Inner::n : Inner::n;
  }

  template <class Depth>
  void choose_depth() {
    using Along = DepthRule<Depth>;
    depth_patches = Along::patches, depth_weights = Along::weights, depth_results = Along::results;
    depth_positions = Depth::n, depth_weight_count = Depth::u;
  }
};

// Sizes and strides are in floats.
struct ToomCookPlan : GatherPlan {
  Rules rules;
  bool deep;      // whether there is a rule along the depth
  bool revisits;  // whether an item comes back to its weights, which are then packed beforehand
  bool keep;      // whether a worker transforms its block's weights once, or anew for every box
  bool in_place;  // whether the source is made of whole vectors
  int64_t dilation[3], lowest[3], cell[3], source_cell[3], halo[3], phase_taps[3], cell_tiles = 1;
  int64_t panel_vectors, pitch, panels, vectors, strip_cells;
  // The staged source is [depth position][vector][plane][row][pixel][lane], and the results before the last
  // transform are [depth position][panel][plane][row][pixel][column]. Each position's take the place of the
  // source at the position before. Without a rule along the depth they pass through a strip of cells.
  int64_t slab_row, slab_plane, slab_vector, sums_row, sums_plane, sums_panel, slot;
  // Per position: patches [vector][tile][lane], a chunk of weights [channel][column], products
  // [tile][column].
  int64_t v_plane, v_position, u_position, u_chunk, m_position;
  int64_t slots_at, rows_at, strip_at, packed_at, combined_at, v_at, u_at, m_at;

  explicit ToomCookPlan(const Arguments& arguments)
      : GatherPlan(arguments),
        rules(arguments),
        deep(rules.depth_patches),
        revisits(deep || filter.phases.size() > 1),
        keep(arguments.integer("keep")),
        in_place(arguments.integer("in_place")),
        panel_vectors(arguments.integer("panel")),
        pitch(panel_vectors * kLanes),
        panels(ceil_div(columns.block_vectors, panel_vectors)),
        vectors(ceil_div(filter.channels, kLanes)),
        strip_cells(arguments.integer("strip")) {
    for (int a = 0; a < 3; ++a) {
      dilation[a] = axes[a].taps() > 1 ? arguments.geometry().dilation[a] : 1;
      lowest[a] = axes[a].lowest();
      cell[a] = rules.tile[a] * dilation[a];
      source_cell[a] = cell[a] * axes[a].stride;
      halo[a] = rules.patch[a] * dilation[a] - source_cell[a];
      cell_tiles *= dilation[a];
      phase_taps[a] = axes[a].taps() / axes[a].phases;
    }
    const int64_t* full = grid.full.size;
    const int64_t planes = full[0] * full[1], tiles = grid.full.cells() * cell_tiles;
    slab_row = (full[3] * source_cell[2] + halo[2]) * kLanes;
    slab_plane = (full[2] * source_cell[1] + halo[1]) * slab_row;
    slab_vector = plane_floats(planes * slab_plane / kLanes);
    sums_row = (deep ? full[3] : strip_cells) * cell[2] * pitch;
    sums_plane = full[2] * cell[1] * sums_row;
    sums_panel = planes * sums_plane;
    slot = plane_floats(std::max(vectors * slab_vector, deep * panels * sums_panel) / kLanes);
    v_plane = plane_floats(tiles);
    v_position = plane_floats(vectors * v_plane / kLanes);
    u_position = plane_floats(ceil_div(filter.chunk, kStepsAtOnce) * kStepsAtOnce * panel_vectors);
    u_chunk = rules.weight_count * u_position;
    m_position = plane_floats(tiles * panel_vectors);

    slots_at = scratch.reserve((rules.depth_positions + deep) * slot);
    rows_at = scratch.reserve(deep * rules.depth_positions * slab_row);
    strip_at = scratch.reserve((deep ? rules.tile[0] : cell[1]) * strip_cells * cell[2] * pitch);
    packed_at = scratch.reserve((revisits ? filter.chunks * columns.block_vectors : 1) * filter.plane);
    combined_at = scratch.reserve(deep * phase_taps[1] * phase_taps[2] * filter.chunk * kLanes);
    v_at = scratch.reserve(rules.positions * v_position);
    m_at = scratch.reserve(rules.positions * m_position);
    u_at = scratch.reserve(
        (keep ? rules.depth_weight_count * filter.phases.size() * panels * filter.chunks : 1) * u_chunk);
  }

  // The results that a box of cells yields in each phase, and the source that it reads. Both may overhang.
  Box pixels(Box box, bool of_source) const {
    for (int a = 0; a < 3; ++a) {
      const int64_t size = of_source ? source_cell[a] : cell[a];
      box.first[a + 1] = box.first[a + 1] * size + of_source * lowest[a];
      box.size[a + 1] = box.size[a + 1] * size + of_source * halo[a];
    }
    return box;
  }

  // A phase whose taps lie further on than the lowest gets earlier results from the same patch.
  int64_t lag(int a, const Filter::FilterPhase& phase) const {
    int64_t tap = filter.taps[phase.first_slot];
    for (int later = 2; later > a; --later) tap /= axes[later].taps();
    return axes[a].shift[tap % axes[a].taps()] - lowest[a];
  }
};

Box within(Box box, const View& view) {
  for (int a = 1; a < 4; ++a) {
    const int64_t end = std::min(box.first[a] + box.size[a], view.size[a + 1]);
    box.first[a] = std::max<int64_t>(box.first[a], 0);
    box.size[a] = std::max<int64_t>(end - box.first[a], 0);
  }
  return box;
}

// The tiles of a box of cells, in a raster with these strides along the batch, depth, height and width.
class TileList {
 public:
  explicit TileList(const int64_t* cell) : cell_(cell) {}

  TilePlaces of(const ToomCookPlan& plan, const Box& box, const std::array<int64_t, 4>& strides) {
    if (!box.same_size(listed_) || strides != strides_) {
      listed_ = box, strides_ = strides;
      offsets_.clear();
      for_each_position(box.size, [&](int64_t n, int64_t d, int64_t h, int64_t w) {
        for (int64_t row = h * cell_[1]; row < h * cell_[1] + plan.dilation[1]; ++row) {
          for (int64_t pixel = w * cell_[2]; pixel < w * cell_[2] + plan.dilation[2]; ++pixel)
            offsets_.push_back(n * strides[0] + d * strides[1] + row * strides[2] + pixel * strides[3]);
        }
      });
    }
    const int64_t inner = plan.dilation[2] * strides[3];
    return {offsets_.data(), int64_t(offsets_.size()),
            plan.rules.one_axis ? plan.rules.inner_results * inner : plan.dilation[1] * strides[2], inner};
  }

 private:
  const int64_t* cell_;
  Box listed_{};
  std::array<int64_t, 4> strides_{};
  std::vector<int64_t> offsets_;
};

struct ToomCookWorker {
  const ToomCookPlan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  Block block;
  Box box;
  const float* source;  // at the group's first channel
  const Filter::FilterPhase* phase;
  int64_t lags[3];
  TileList source_tiles{plan.source_cell}, result_tiles{plan.cell};
  std::vector<Pixel> pixels;  // of a rectangle of results
  int64_t listed_columns = 0;
  Prefetcher for_weights, for_tensors;

  void compute(const Item& item) {
    const Filter& filter = plan.filter;
    block = item.block, box = item.box;
    source = plan.source_channel(call, block.group * filter.channels);
    const int64_t vectors = ceil_div(block.count, kLanes);
    if (plan.revisits && item.fresh && !filter.packed) {
      for (int64_t chunk = 0; chunk < filter.chunks; ++chunk)
        filter.planes(call, chunk, plan.columns, block, 0, vectors, packed(0, chunk));
    }
    const Box reach = plan.pixels(box, true);
    const bool staged = plan.deep || !plan.in_place || !within(reach, plan.source).same_size(reach);
    if (staged) stage(reach);
    for (int depth = 0; depth < plan.rules.depth_positions; ++depth) {
      transform_patches(reach, staged, depth);
      if (depth == plan.rules.depth_positions - 1 || !depth) start_prefetching(item, depth);
      const int64_t phases = filter.phases.size();
      const int own = std::min<int>(depth, plan.rules.depth_weight_count - 1);
      float* u = scratch + plan.u_at + plan.keep * own * plan.panels * filter.chunks * plan.u_chunk;
      for (int64_t turn = 0; turn < ceil_div(vectors, plan.panel_vectors) * phases; ++turn) {
        const int64_t vector = turn / phases * plan.panel_vectors,
                      width = std::min(plan.panel_vectors, vectors - vector);
        phase = &filter.phases[turn % phases];
        for (int a = 0; phases > 1 && a < 3; ++a) lags[a] = plan.lag(a, *phase);
        for (int64_t chunk = 0; chunk < filter.chunks; ++chunk, u += plan.keep * plan.u_chunk) {
          const bool transforms = (item.fresh && own == depth) || !plan.keep;
          if (transforms) transform_weights(own, vector, width, chunk, u);
          for_weights.start(plan.rules.positions * PackedTiles(width, box.cells() * plan.cell_tiles).count,
                            filter.chunk);
          if (transforms && phase == &filter.phases.back()) for_weights.add(weights_after(vector, chunk));
          multiply(width, chunk, u);
        }
        if (!plan.deep) {
          write_strips(vector, width);
          continue;
        }
        plan.rules.results(scratch + plan.m_at, plan.pitch, plan.m_position, width, sums(depth, vector),
                           result_tiles.of(plan, box,
                                           {plan.grid.full.size[1] * plan.sums_plane, plan.sums_plane,
                                            plan.sums_row, plan.pitch}));
      }
    }
    if (plan.deep) write_rows();
  }

  float* slab(int depth) const { return scratch + plan.slots_at + (depth + plan.deep) * plan.slot; }

  float* sums(int depth, int64_t vector) const {
    return scratch + plan.slots_at + depth * plan.slot + vector / plan.panel_vectors * plan.sums_panel;
  }

  float* packed(int64_t vector, int64_t chunk) const {
    return scratch + plan.packed_at +
           plan.revisits * (chunk * plan.columns.block_vectors + vector) * plan.filter.plane;
  }

  // A chunk's plane of untransformed weights.
  const float* weights(int64_t vector, int64_t chunk) const {
    if (plan.revisits && !plan.filter.packed) return packed(vector, chunk);
    return plan.filter.planes(call, chunk, plan.columns, block, vector, 1, packed(vector, chunk));
  }

  Region weights_after(int64_t vector, int64_t chunk) const {
    if (++chunk == plan.filter.chunks) chunk = 0, vector += plan.panel_vectors;
    if (vector * kLanes >= block.count) vector = 0;
    if (plan.revisits && !plan.filter.packed)
      return {packed(vector, chunk), {plan.panel_vectors * plan.filter.plane}, {1}};
    return plan.filter.region(call, chunk, plan.columns, block, vector, plan.panel_vectors);
  }

  void start_prefetching(const Item& item, int depth) {
    const int64_t vectors = ceil_div(block.count, kLanes);
    const int64_t loops = ceil_div(vectors, plan.panel_vectors) * plan.filter.chunks * plan.rules.positions *
                          plan.filter.phases.size() *
                          PackedTiles(plan.panel_vectors, box.cells() * plan.cell_tiles).count;
    for_tensors.start(loops, plan.filter.chunk);
    if (depth < plan.rules.depth_positions - 1) return;
    const Box next = within(plan.pixels(item.next_box, true), plan.source);
    const Box results =
        within(result_box(plan.pixels(plan.deep ? box : item.next_box, false), plan.axes, plan.output.result),
               plan.output.result);
    if (plan.deep) writer.prefetch(for_tensors, results, 0, block.count);
    for_tensors.add({plan.source_channel(call, item.next_block.group * plan.filter.channels) +
                         offset_of(plan.source, next),
                     {next.size[0], plan.filter.channels, next.size[1], next.size[2], next.size[3]},
                     plan.source.stride});
    if (!plan.deep) writer.prefetch(for_tensors, results, 0, block.count);
  }

  // Copies the pixels of `row` that lie in the source, or none, and writes zeros for the others.
  __attribute__((noinline)) void stage_row(const Box& row, int64_t channel, int64_t channels,
                                           float* to) const {
    const View& view = plan.source;
    const Box inside = within(row, view);
    const int64_t count = inside.cells(), begin = count ? inside.first[3] - row.first[3] : 0;
    for (int64_t v = 0; v * kLanes < channels; ++v) {
      float* line = to + v * plan.slab_vector;
      std::fill(line, line + begin * kLanes, 0.f);
      std::fill(line + (begin + count) * kLanes, line + row.size[3] * kLanes, 0.f);
    }
    if (!count) return;
    read_matrix({source + channel * view.stride[1] + offset_of(view, inside), count, view.stride[4], channels,
                 view.stride[1]},
                kLanes,
                [to = to + begin * kLanes, plane = plan.slab_vector](int64_t w, int64_t v, Floats values) {
                  store(to + v * plane + w * kLanes, values);
                });
  }

  void stage(const Box& reach) const {
    for_each_position(
        {1, box.size[0], box.size[1], reach.size[2]}, [&](int64_t, int64_t n, int64_t d, int64_t h) {
          const Box row{{reach.first[0] + n, reach.first[1] + d * plan.source_cell[0], reach.first[2] + h,
                         reach.first[3]},
                        {1, 1, 1, reach.size[3]}};
          float* to = slab(0) + (n * plan.grid.full.size[1] + d) * plan.slab_plane + h * plan.slab_row;
          plan.deep ? stage_deep_row(row, to) : stage_row(row, 0, plan.filter.channels, to);
        });
  }

  // Transforms along the depth from `first` on.
  void stage_deep_row(const Box& first, float* to) const {
    static constexpr float kZeros[kLanes] = {};
    const View& view = plan.source;
    const int64_t positions = plan.rules.depth_positions, end = first.first[3] + first.size[3];
    // Only the pixels that lie in the source are transformed.
    Box row = first;
    row.first[3] = std::min(std::max<int64_t>(first.first[3], 0), end);
    row.size[3] = std::max<int64_t>(std::min(end, view.size[4]) - row.first[3], 0);
    const int64_t begin = (row.first[3] - first.first[3]) * kLanes;
    for (int64_t c = 0; c < plan.filter.channels; c += kLanes, to += plan.slab_vector) {
      const float* rows[kMostDepthPositions];
      int64_t steps[kMostDepthPositions];
      for (int i = 0; i < positions; ++i) {
        row.first[1] = first.first[1] + i;
        float *room = scratch + plan.rows_at + i * plan.slab_row, *line = to + i * plan.slot;
        if (uint64_t(row.first[1]) >= uint64_t(view.size[2]) ||
            uint64_t(row.first[2]) >= uint64_t(view.size[3])) {
          rows[i] = kZeros, steps[i] = 0;
        } else if (plan.in_place) {
          rows[i] = source + c + offset_of(view, row), steps[i] = view.stride[4];
        } else {
          stage_row(row, c, lanes_of(plan.filter.channels - c), room);
          rows[i] = room, steps[i] = kLanes;
        }
        std::fill(line, line + begin, 0.f);
        std::fill(line + begin + row.size[3] * kLanes, line + first.size[3] * kLanes, 0.f);
      }
      plan.rules.depth_patches(rows, steps, row.size[3], to + begin, plan.slot);
    }
  }

  void transform_patches(const Box& reach, bool staged, int depth) {
    const int64_t* in_source = plan.source.stride;
    const TilePlaces tiles =
        staged ? source_tiles.of(
                     plan, box,
                     {plan.grid.full.size[1] * plan.slab_plane, plan.slab_plane, plan.slab_row, kLanes})
               : source_tiles.of(plan, box, {in_source[0], in_source[2], in_source[3], in_source[4]});
    for (int64_t v = 0; v < plan.vectors; ++v) {
      const float* from =
          staged ? slab(depth) + v * plan.slab_vector : source + offset_of(plan.source, reach) + v * kLanes;
      plan.rules.patches(from, tiles, scratch + plan.v_at + v * plan.v_plane, plan.v_position);
    }
  }

  void transform_weights(int depth, int64_t vector, int64_t width, int64_t chunk, float* u) const {
    const int64_t channels = plan.filter.channels_in(chunk), step = width * kLanes;
    const int64_t taps = plan.phase_taps[1] * plan.phase_taps[2];
    for (int64_t v = 0; v < width; ++v) {
      const float* w = weights(vector + v, chunk) + phase->first_slot * channels * kLanes;
      if (plan.deep) {
        plan.rules.depth_weights(w, taps * channels * kLanes, depth, scratch + plan.combined_at);
        w = scratch + plan.combined_at;
      }
      plan.rules.weights(w, taps, channels, u + v * kLanes, step, plan.u_position);
    }
    for (int64_t position = 0; channels % kStepsAtOnce && position < plan.rules.weight_count; ++position)
      std::fill_n(u + position * plan.u_position + channels * step, (-channels & (kStepsAtOnce - 1)) * step,
                  0.f);
  }

  void multiply(int64_t width, int64_t chunk, const float* u) {
    const PackedTiles tiles(width, box.cells() * plan.cell_tiles);
    const int64_t channels = plan.filter.channels_in(chunk);
    const float* v = scratch + plan.v_at + chunk * plan.filter.chunk / kLanes * plan.v_plane;
    PackedProduct product{
        v, plan.v_plane, ceil_div(channels, kStepsAtOnce) * kStepsAtOnce, u, nullptr, plan.pitch, chunk > 0};
    // Kept weights outgrow the cache; otherwise the patches do.
    const int64_t near_step =
        Sweep::over(u, plan.keep ? plan.u_position : ceil_div(channels, kLanes) * plan.v_plane,
                    tiles.count * product.depth)
            .step;
    for (int64_t position = 0; position < plan.rules.positions; ++position) {
      product.a = v + position * plan.v_position;
      product.b = u + plan.rules.weight_of[position] * plan.u_position;
      product.c = scratch + plan.m_at + position * plan.m_position;
      const float* next =
          plan.keep ? u + plan.rules.weight_of[position + 2] * plan.u_position : product.a + plan.v_position;
      product.near = {reinterpret_cast<uintptr_t>(next), near_step};
      tiles.multiply(product, [&] {
        for_weights.aim(product.far);
        if (!product.far.step) for_tensors.aim(product.far);
      });
    }
  }

  // Without a rule along the depth: a strip of cells at a time.
  void write_strips(int64_t vector, int64_t width) {
    const Box results = plan.pixels(box, false), strip{{}, {1, 1, 1, plan.strip_cells}};
    const float* products = scratch + plan.m_at;
    float* to = scratch + plan.strip_at;
    TilePlaces tiles = result_tiles.of(plan, strip, {0, 0, plan.sums_row, plan.pitch});
    for_each_position({box.size[0], box.size[1], box.size[2], ceil_div(box.size[3], plan.strip_cells)},
                      [&](int64_t n, int64_t d, int64_t h, int64_t w) {
                        const int64_t cells = std::min(plan.strip_cells, box.size[3] - w * plan.strip_cells);
                        tiles.count = cells * plan.cell_tiles;
                        plan.rules.results(products, plan.pitch, plan.m_position, width, to, tiles);
                        products += tiles.count * plan.pitch;
                        write(
                            to,
                            {{results.first[0] + n, results.first[1] + d, results.first[2] + h * plan.cell[1],
                              results.first[3] + w * plan.strip_cells * plan.cell[2]},
                             {1, 1, plan.cell[1], cells * plan.cell[2]}},
                            vector);
                      });
  }

  // With one: a piece of a row at a time, at each depth of its tiles.
  void write_rows() {
    const Box results = within(plan.pixels(box, false), plan.output.result);
    const int64_t piece = plan.strip_cells * plan.cell[2];
    float* to = scratch + plan.strip_at;
    for_each_position(
        {box.size[0], box.size[1], results.size[2], ceil_div(results.size[3], piece)},
        [&](int64_t n, int64_t d, int64_t h, int64_t w) {
          const int64_t pixels = std::min(piece, results.size[3] - w * piece);
          const int64_t at =
              (n * plan.grid.full.size[1] + d) * plan.sums_plane + h * plan.sums_row + w * piece * plan.pitch;
          for (int64_t vector = 0; vector * kLanes < block.count; vector += plan.panel_vectors) {
            plan.rules.depth_results(sums(0, vector) + at, plan.slot, pixels * plan.pitch, to,
                                     piece * plan.pitch);
            for (int64_t i = 0; i < plan.cell[0]; ++i) {
              write(to + i * piece * plan.pitch,
                    {{results.first[0] + n, results.first[1] + d * plan.cell[0] + i, results.first[2] + h,
                      results.first[3] + w * piece},
                     {1, 1, 1, pixels}},
                    vector);
            }
          }
        });
  }

  // Writes a panel of a rectangle of results, as far as that lies in the tensor.
  void write(float* data, const Box& rectangle, int64_t vector) {
    const View& result = plan.output.result;
    Box part = rectangle;
    int64_t offset = part.first[0] * result.stride[0], steps[3];
    for (int a = 0; a < 3; ++a) {
      const int64_t phases = plan.axes[a].phases, room = result.size[a + 2] - phase->at[a];
      int64_t &first = part.first[a + 1], &size = part.size[a + 1];
      const int64_t end = std::min(first + size, (phases > 1 ? ceil_div(room, phases) : room) + lags[a]);
      first = std::max(first, lags[a]), size = end - first;
      if (size <= 0) return;
      steps[a] = phases * result.stride[a + 2];
      offset += (first - lags[a]) * steps[a] + phase->at[a] * result.stride[a + 2];
    }
    data += (part.first[2] - rectangle.first[2]) * plan.sums_row +
            (part.first[3] - rectangle.first[3]) * plan.pitch;
    if (part.size[3] != listed_columns || part.cells() > int64_t(pixels.size())) {
      listed_columns = part.size[3], pixels.resize(part.cells());
      for_each_position(part.size, [&](int64_t, int64_t, int64_t h, int64_t w) {
        pixels[h * listed_columns + w] = {h * plan.sums_row + w * plan.pitch, h * steps[1] + w * steps[2]};
      });
    }
    const int64_t channels = std::min(plan.pitch, block.count - vector * kLanes);
    // The transforms mix a NaN or an Inf into results whose window does not hold it.
    for (int64_t c = 0; c < channels; c += kLanes) {
      if (!all_finite(data + c, part)) convolve_directly(data + c, part, vector + c / kLanes);
    }
    writer.write({data, pixels.data(), part.cells(), channels, offset}, vector * kLanes);
  }

  MICONV_INLINE bool all_finite(const float* data, const Box& part) const {
    Floats even{}, odd{};
    for (int64_t h = 0; h < part.size[2]; ++h, data += plan.sums_row) {
      for (int64_t w = 0, last = part.size[3] - 1; w <= last / 2; ++w)
        even += load(data + w * plan.pitch), odd += load(data + (last - w) * plan.pitch);
    }
    return sum_lanes((even + odd) * 0.f) == 0;
  }

  __attribute__((noinline)) void convolve_directly(float* data, const Box& part, int64_t vector) const {
    const View& view = plan.source;
    const Axes& axes = plan.axes;
    for (int64_t chunk = 0; chunk < plan.filter.chunks; ++chunk) {
      const int64_t channels = plan.filter.channels_in(chunk);
      const float* plane = weights(vector, chunk) + phase->first_slot * channels * kLanes;
      for_each_position(part.size, [&](int64_t, int64_t, int64_t h, int64_t w) {
        float* to = data + h * plan.sums_row + w * plan.pitch;
        Floats total = chunk ? load(to) : Floats{};
        const float* slot = plane;
        for_each_position(
            {1, plan.phase_taps[0], plan.phase_taps[1], plan.phase_taps[2]},
            [&](int64_t, int64_t t, int64_t r, int64_t s) {
              const Box pixel{{part.first[0], part.first[1] * axes[0].stride + plan.lowest[0] + t,
                               (part.first[2] + h) * axes[1].stride + plan.lowest[1] + r * plan.dilation[1],
                               (part.first[3] + w) * axes[2].stride + plan.lowest[2] + s * plan.dilation[2]},
                              {1, 1, 1, 1}};
              if (within(pixel, view).cells()) {
                const float* x = source + offset_of(view, pixel) + chunk * plan.filter.chunk * view.stride[1];
                Floats sum{};
                for (int64_t c = 0; c < channels; ++c) sum += x[c * view.stride[1]] * load(slot + c * kLanes);
                total += sum;
              }
              slot += channels * kLanes;
            });
        store(to, total);
      });
    }
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["toom_cook"] = gather_step<ToomCookPlan, ToomCookWorker>;
  kernels["pack_filter"] = pack_filter;
}
