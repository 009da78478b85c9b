// Forward and backward-data for depthwise and narrow groups.
//
// An item goes through its box in strips, whose sums stay in the nearest cache until they are written. With
// the writer's shortcut, the kernels store into the result themselves.
#include "cpu/depthwise.h"

#include <optional>

#include "cpu/gather.h"

namespace miconv {
namespace {

struct DepthwiseWork : SourceTile {
  const LaneGroups& groups;
  const float* weights;
  int64_t weights_plane, columns;
  int lanes;
  int64_t sums_step, result_step;  // between cells
  float* sums;
  int64_t result, cells;
  bool accumulate;
  const Shortcut* shortcut;
  int64_t result_ahead;
};

template <int taps, int step, int cells, bool mixed>
struct Convolve {
  static void run(const DepthwiseWork& work) {
    const int64_t tap_floats = (mixed ? work.groups.channels : 1) * kLanes;
    for (int64_t v = 0; v < work.vectors; ++v) {
      const int64_t column = v * work.lanes;
      const int lanes = lanes_of(work.columns - column, work.lanes), early = mixed ? 0 : work.early(v);
      Floats sums[cells][1], weights[taps];
#pragma GCC unroll 8
      for (int i = 0; i < cells; ++i)
        sums[i][0] = work.accumulate ? load(work.sums + column - early + i * work.sums_step) : Floats{};
      for (const Reach* reach = work.begin; reach != work.end; ++reach) {
        const float* piece = work.weights + v * work.weights_plane + reach->slot * tap_floats - early;
        slide<taps, step, cells, mixed>(
            work.source + v * work.vector_step - early, *reach, work, work.groups,
            [&](int64_t c) __attribute__((always_inline)) {
#pragma GCC unroll 8
              for (int tap = 0; tap < taps; ++tap) weights[tap] = load(piece + tap * tap_floats + c * kLanes);
            },
            [&](int i, int tap, Floats x)
                __attribute__((always_inline)) { sums[i][0] = multiply_add(x, weights[tap], sums[i][0]); },
            [](int64_t) {});
      }
      if (early) {
#pragma GCC unroll 8
        for (int i = 0; i < cells; ++i)
          sums[i][0] = permute(sums[i][0], (kLaneNumbers + early) & (kLanes - 1));
      }
      if (work.shortcut) {
        const int64_t first = work.result, result_step = work.result_step;
        if (work.result_ahead)
          prefetch_lines<cells>(work.shortcut->result, first + column + work.result_ahead, result_step);
        work.shortcut->put(sums, work.cells, column, lanes, [=](int i) { return first + i * result_step; });
      } else {
#pragma GCC unroll 8
        for (int i = 0; i < cells; ++i)
          store(work.sums + column + i * work.sums_step, sums[i][0], work.lanes);
      }
    }
  }
};

// A way to read the source, with each phase's pieces.
struct Reader {
  Vectors vectors;
  std::vector<Pieces<Convolve>> pieces;
};

struct DepthwisePlan : GatherPlan {
  LaneGroups groups;
  int64_t spread;  // of a tile's cells; if over 1, the width has a stride of 1 and a single phase
  int64_t tile, strip_rows, strip_cells;
  int64_t pitch, row_pitch, weights_at, sums_at;
  Reader exact;
  // Where the groups do not fill a vector, its spare lanes may as well hold whatever follows them in place.
  // No sum that is stored takes those lanes, but the boxes at the source's end cannot be read so.
  std::optional<Reader> loose;

  explicit DepthwisePlan(const Arguments& arguments)
      : GatherPlan(arguments),
        groups(filter.channels, columns.per_group / arguments.geometry().groups, columns.lanes),
        spread(arguments.integer("spread")),
        tile(arguments.integer("tile")),
        strip_rows(arguments.list("strip")[0]),
        strip_cells(arguments.list("strip")[1]),
        pitch(columns.block_vectors * kLanes),
        row_pitch(strip_cells * axes[2].phases * pitch),
        weights_at(scratch.reserve(kLanes + columns.block_vectors * filter.plane) +
                   kLanes),  // for an early load
        sums_at(scratch.reserve(strip_rows * axes[1].phases * row_pitch + kLanes)),
        exact(make_reader(arguments.integer("in_place"))) {
    if (arguments.integer("loose")) loose = make_reader(true);
  }

  // Whether a whole vector from `channel` on lies within the source, at each pixel that a box reads.
  bool may_read_loosely(const Box& box, int64_t channel) const {
    int64_t room =
        source.size[1] - channel + (source.size[0] - box.first[0] - box.size[0]) * source.stride[0];
    for (int a = 0; a < 3; ++a) {
      const int64_t last = (box.first[a + 1] + box.size[a + 1] - 1) * axes[a].stride + highest[a];
      room += (source.size[a + 2] - 1 - std::clamp<int64_t>(last, 0, source.size[a + 2] - 1)) *
              source.stride[a + 2];
    }
    return room >= kLanes;
  }

 private:
  const int64_t highest[3] = {axes[0].highest(), axes[1].highest(), axes[2].highest()};

  Reader make_reader(bool in_place) {
    Reader reader{{source, axes, grid, groups.source_lanes, columns.block_vectors, in_place, scratch}, {}};
    for (const Filter::FilterPhase& phase : filter.phases) {
      const auto first = filter.taps.begin() + phase.first_slot;
      reader.pieces.emplace_back(std::vector(first, first + phase.slots), phase.first_slot, axes,
                                 reader.vectors.addressing, tile, groups.mixed, spread);
    }
    return reader;
  }
};

struct DepthwiseWorker {
  const DepthwisePlan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;
  const float* weights = nullptr;
  const Reader* reader = nullptr;
  std::vector<Reach> reaches = std::vector<Reach>(2 * plan.filter.taps.size());

  void compute(const Item& item) {
    const Block& block = item.block;
    const Box& box = item.box;
    const View& result = plan.output.result;
    if (item.fresh)
      weights = plan.filter.planes(call, 0, plan.columns, block, 0, plan.columns.block_vectors,
                                   scratch + plan.weights_at);
    const int64_t vectors = ceil_div(block.count, plan.columns.lanes),
                  channels = plan.groups.source_channels(block.count),
                  last = plan.groups.source_channels(block.first) + (vectors - 1) * plan.groups.source_lanes;
    const bool loosely = plan.loose && plan.may_read_loosely(box, last);
    reader = loosely ? &*plan.loose : &plan.exact;
    const Element* source = reader->vectors.read(source_of(block), box, channels, scratch);

    const int64_t apart = plan.axes[2].phases * plan.spread;
    DepthwiseWork work{{source, 0, reader->vectors.vector_step, vectors, reader->vectors.ahead},
                       plan.groups,
                       weights,
                       plan.filter.plane,
                       block.count,
                       plan.columns.lanes,
                       apart * plan.pitch,
                       apart * result.stride[4]};
    work.early_lanes = loosely ? 0 : reader->vectors.early_lanes(channels);
    work.result_ahead = is_far(result) ? plan.axes[1].phases * result.stride[3] : 0;
    const Box results = result_box(box, plan.axes, result);
    for_each_position({results.size[0], results.size[1], ceil_div(box.size[2], plan.strip_rows),
                       ceil_div(box.size[3], plan.strip_cells)},
                      [&](int64_t n, int64_t d, int64_t h, int64_t w) {
                        compute_strip(work, box, results, n, d, h * plan.strip_rows, w * plan.strip_cells);
                      });
  }

  const Element* source_of(const Block& block) const {
    return plan.source_channel(call, plan.groups.source_channels(block.first));
  }

  // The strip starts at image n and depth d of the box's results, and at cell (h, w) of the box.
  void compute_strip(DepthwiseWork& work, const Box& box, const Box& results, int64_t n, int64_t d, int64_t h,
                     int64_t w) {
    const Axes& axes = plan.axes;
    const View& result = plan.output.result;
    const int64_t rows = std::min(plan.strip_rows * axes[1].phases, results.size[2] - h * axes[1].phases);
    const int64_t columns = std::min(plan.strip_cells * axes[2].phases, results.size[3] - w * axes[2].phases);
    const int64_t offset =
        offset_of(result, results) + offset_of(result, n, d, h * axes[1].phases, w * axes[2].phases);
    const int64_t depth = d / axes[0].phases, depth_phase = d % axes[0].phases;
    const int64_t phases = axes[2].phases, apart = phases * plan.spread;
    const Shortcut shortcut = writer.shortcut(offset, 0);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t height = h + row / axes[1].phases;
      const auto* pieces =
          &reader->pieces[(depth_phase * axes[1].phases + row % axes[1].phases) * axes[2].phases];
      // A stretch of the row takes one tile for each phase, or for each step of the spread.
      for (int64_t cell = 0; cell * phases < columns; cell += plan.tile * plan.spread) {
        int64_t position[3] = {(box.first[1] + depth) * axes[0].stride,
                               (box.first[2] + height) * axes[1].stride,
                               (box.first[3] + w + cell) * axes[2].stride};
        int64_t pixel =
            reader->vectors.origin(box) + reader->vectors.addressing.at(n, depth, height, w + cell);
        for (int64_t turn = 0, column = cell * phases; turn < apart && column < columns; ++turn, ++column) {
          const int64_t left = columns - column, phase = plan.spread > 1 ? 0 : turn;
          if (turn > phase) ++position[2], pixel += reader->vectors.addressing.cell[3];
          work.cells = left > (plan.tile - 1) * apart ? plan.tile : apart == 1 ? left : ceil_div(left, apart);
          work.sums = scratch + plan.sums_at + row * plan.row_pitch + column * plan.pitch;
          work.result = offset_of(result, 0, 0, row, column);
          pieces[phase].for_each(plan.source, position, pixel, work.cells, reaches.data(), work,
                                 [&](auto kernel, bool first, bool last) {
                                   work.accumulate = !first;
                                   work.shortcut = last && writer.has_shortcut ? &shortcut : nullptr;
                                   kernel(work);
                                 });
        }
      }
    }
    if (!writer.has_shortcut)
      writer.write_rectangle(scratch + plan.sums_at, plan.pitch, plan.row_pitch, rows, columns, offset, 0,
                             work.columns);
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["depthwise"] = gather_step<DepthwisePlan, DepthwiseWorker>;
  kernels["pack_filter"] = pack_filter;
}
