// Forward and backward-data for depthwise and narrow groups.
//
// An item stages its box, then goes through it in strips of a few rows, whose sums stay in the nearest cache
// until they are written. The last tile of a row may overshoot; what it adds is never written.
#include "cpu/depthwise.h"

#include "cpu/gather.h"

namespace miconv {
namespace {

// One vector of columns, and one phase, of a strip. Strides are in floats.
struct Strip {
  const float *source, *weights;
  float* sums;
  int64_t rows, cells;
  int64_t source_row, source_cell, sums_row, sums_cell;
};

template <int taps, int step, int tile, bool mixed>
struct Convolve {
  static void run(const Strip& given, const std::vector<Piece>& pieces, const LaneGroups& groups,
                  bool accumulate) {
    const Strip strip = given;
    const int64_t channels = mixed ? groups.channels : 1;
    for (int64_t row = 0; row < strip.rows; ++row) {
      for (int64_t cell = 0; cell < strip.cells; cell += tile) {
        const float* source = strip.source + row * strip.source_row + cell * strip.source_cell;
        Floats sums[tile];
#pragma GCC unroll 8
        for (int i = 0; i < tile; ++i) sums[i] = Floats{};
        Integers lanes = groups.first;
        for (int64_t c = 0; c < channels; ++c, lanes += 1) {
          for (const Piece& piece : pieces) {
            Floats weights[taps];
#pragma GCC unroll 8
            for (int tap = 0; tap < taps; ++tap)
              weights[tap] = load(strip.weights + ((piece.slot + tap) * channels + c) * kLanes);
            slide<taps, step, tile, mixed>(
                source + piece.offset, strip.source_cell, lanes,
                [&](int i, int tap, Floats v) { sums[i] = multiply_add(v, weights[tap], sums[i]); });
          }
        }
        float* to = strip.sums + row * strip.sums_row + cell * strip.sums_cell;
#pragma GCC unroll 8
        for (int i = 0; i < tile; ++i, to += strip.sums_cell)
          store(to, accumulate ? load(to) + sums[i] : sums[i]);
      }
    }
  }
};

struct Plan : Gather {
  Slab slab;
  LaneGroups groups;
  int64_t tile, strip_rows;  // in cells
  int64_t plane, pitch, row_pitch, slab_at, weights_at, sums_at;
  std::vector<decltype(passes_for<Convolve>({}, 0, 0, 0, false))> passes;  // of each phase

  explicit Plan(const Arguments& arguments)
      : Gather(arguments),
        slab(source, axes, grid.full),
        groups(filter.channels, columns.per_group / arguments.geometry().groups, columns.lanes),
        tile(arguments.integer("tile")),
        strip_rows(arguments.integer("strip_rows")),
        plane(plane_floats(slab.pixels + tile * slab.addressing.cell[3])),
        pitch(columns.block_vectors * kLanes),
        row_pitch(ceil_div(grid.full.size[3], tile) * tile * axes[2].phases * pitch),
        slab_at(scratch.reserve(columns.block_vectors * plane)),
        weights_at(scratch.reserve(columns.block_vectors * filter.plane)),
        sums_at(scratch.reserve(strip_rows * axes[1].phases * row_pitch)) {
    for (const Filter::Phase& phase : filter.phases) {
      std::vector<int64_t> taps;
      for (int64_t i = 0; i < phase.slots; ++i)
        taps.push_back(slab.addressing.taps[filter.taps[phase.first_slot + i]]);
      passes.push_back(
          passes_for<Convolve>(taps, phase.first_slot, slab.addressing.cell[3], tile, groups.mixed));
    }
  }
};

struct Worker {
  const Plan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;
  const float* weights = nullptr;

  void compute(const Block& block, int64_t box_index, bool fresh) {
    const Box box = plan.grid.at(box_index);
    if (fresh)
      weights = plan.filter.planes(call, 0, plan.columns, block, 0, plan.columns.block_vectors,
                                   scratch + plan.weights_at);
    plan.slab.stage(plan.source_channel(call, plan.groups.source_channels(block.first)), box,
                    plan.groups.source_channels(block.count), plan.groups.source_lanes,
                    scratch + plan.slab_at, plan.plane);
    const View& result = plan.output.result;
    const Box results = result_box(box, plan.axes, result);
    const int64_t depth_phases = plan.axes[0].phases, row_phases = plan.axes[1].phases;
    for_each_position({1, 1, results.size[0], results.size[1]}, [&](int64_t, int64_t, int64_t n, int64_t d) {
      for (int64_t h = 0; h < box.size[2]; h += plan.strip_rows) {
        const int64_t rows = std::min(plan.strip_rows, box.size[2] - h);
        convolve_strip(block, plan.slab.addressing.at(n, d / depth_phases, h, 0), d % depth_phases, rows,
                       box.size[3]);
        writer.write_rectangle(scratch + plan.sums_at, plan.pitch, plan.row_pitch,
                               std::min(rows * row_phases, results.size[2] - h * row_phases), results.size[3],
                               offset_of(result, results) + offset_of(result, n, d, h * row_phases, 0), 0,
                               block.count);
      }
    });
  }

  // Where the groups leave lanes over, a vector's sums overwrite those of the vector before.
  void convolve_strip(const Block& block, int64_t pixel, int64_t depth_phase, int64_t rows,
                      int64_t cells) const {
    const int64_t *cell = plan.slab.addressing.cell, phases = plan.axes[1].phases * plan.axes[2].phases;
    Strip strip{scratch + plan.slab_at + pixel * kLanes,
                weights,
                nullptr,
                rows,
                cells,
                cell[2] * kLanes,
                cell[3] * kLanes,
                plan.axes[1].phases * plan.row_pitch,
                plan.axes[2].phases * plan.pitch};
    for (int64_t column = 0; column < block.count; column += plan.columns.lanes) {
      for (int64_t index = depth_phase * phases; index < (depth_phase + 1) * phases; ++index) {
        const int64_t* at = plan.filter.phases[index].at;
        strip.sums = scratch + plan.sums_at + at[1] * plan.row_pitch + at[2] * plan.pitch + column;
        for (const auto& pass : plan.passes[index])
          pass.kernel(strip, pass.pieces, plan.groups, &pass != &plan.passes[index][0]);
      }
      strip.source += plan.plane;
      strip.weights += plan.filter.plane;
    }
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["depthwise"] = gather_step<Plan, Worker>;
  kernels["pack_filter"] = pack_filter;
}
