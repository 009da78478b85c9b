// Forward and backward-data with cells in the lanes, for groups with too few columns to fill a vector, and
// for channels-first results whose sums are too short to pay for a transpose.
//
// The source is staged with a plane for each channel, so that adjacent cells are adjacent under every tap.
// The phases of a stride whose taps have the same shifts share their loads, as a group's columns do: together
// they are the rows of a product, whose steps are taps and channels.
#include "cpu/gather.h"
#include "cpu/spans.h"

namespace miconv {
namespace {

// sums[row][span] (+)= sum over s of weights[s][row] * (the vector at source + spans[span] + steps[s])
struct PlanarProduct {
  const float* source;
  const int64_t *spans, *steps;
  int64_t depth;
  const float* weights;
  int64_t weights_pitch;
  float* sums;
  const int64_t* row_sums;
  bool accumulate;
  Region* next;
};

template <int rows, int spans>
void multiply_spans(const PlanarProduct& p) {
  const float* from[spans];
  Floats sums[rows][spans];
#pragma GCC unroll 8
  for (int j = 0; j < spans; ++j) {
    from[j] = p.source + p.spans[j];
    asm("" : "+r"(from[j]));
#pragma GCC unroll 4
    for (int i = 0; i < rows; ++i) sums[i][j] = Floats{};
  }
  const float* w = p.weights;
  const int64_t pitch = p.weights_pitch;
  for (const int64_t *step = p.steps, *end = step + p.depth; step != end; ++step, w += pitch) {
    Floats weights[rows];
#pragma GCC unroll 4
    for (int i = 0; i < rows; ++i) weights[i] = broadcast(w[i]);
#pragma GCC unroll 8
    for (int j = 0; j < spans; ++j) {
      Floats x = load(from[j] + *step);
      if constexpr (rows > 1) in_register(x);
#pragma GCC unroll 4
      for (int i = 0; i < rows; ++i) sums[i][j] = multiply_add(x, weights[i], sums[i][j]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < rows; ++i) {
    float* to = p.sums + p.row_sums[i];
#pragma GCC unroll 8
    for (int j = 0; j < spans; ++j, to += kLanes)
      store(to, p.accumulate ? sums[i][j] + load(to) : sums[i][j]);
  }
}

// As _product_cycles in solvers/cpu/planar.py.
constexpr int kMostRows = 3;
constexpr int most_spans(int rows) { return std::min(8, (kVectorRegisters - 1 - rows) / rows); }

template <int rows, int... span>
void multiply_in_tiles(PlanarProduct p, int64_t spans, std::integer_sequence<int, span...>) {
  static constexpr void (*kKernels[])(const PlanarProduct&) = {multiply_spans<rows, span + 1>...};
  for_each_part(spans, sizeof...(span), [&](int64_t, int64_t count) {
    p.next->tick();
    kKernels[count - 1](p);
    p.spans += count, p.sums += count * kLanes;
  });
}

template <int rows>
void multiply_rows(const PlanarProduct& p, int64_t spans) {
  multiply_in_tiles<rows>(p, spans, std::make_integer_sequence<int, most_spans(rows)>{});
}

// Phases whose taps have the same shifts. A row is one of them in one column; the columns are the outer axis.
struct Kin {
  std::vector<int64_t> taps, phases;          // in the slab, for each slot; and the phases' numbers
  std::vector<int64_t> row_sums;              // for each row
  std::vector<std::vector<int64_t>> weights;  // in the filter, for each slot and row
  std::vector<int64_t> steps[2];              // of a whole chunk and of the last one
  int64_t pitch, weights_at;                  // of its packed weights [channel][slot][row]
  bool adjacent = true;                       // whether the rows' weights lie side by side
};

// A block is some whole groups, or a part of one. Sizes and strides are in floats.
struct PlanarPlan : GatherPlan {
  View w;
  Slab slab, unsplit;  // the second only tells what to prefetch
  bool keep;           // whether a worker packs its block's weights once, or anew for every box
  bool in_place;       // whether a box of whole vectors is one run of floats in each plane of the source
  std::vector<int64_t> channel_steps;  // there
  int64_t group_columns, block_columns, group_stride, column_stride, channel_stride;
  int64_t plane, phase_sums, column_sums, chunk_weights = 0;
  std::vector<Kin> kins;
  int64_t slab_at, weights_at, sums_at, turned_at;

  explicit PlanarPlan(const Arguments& arguments)
      : GatherPlan(arguments),
        w(arguments.view("w")),
        slab(source, axes, grid.full, true),
        unsplit(source, axes, grid.full),
        keep(arguments.integer("keep")),
        in_place(arguments.integer("in_place")),
        channel_steps(multiples(filter.chunk, source.stride[1])),
        group_columns(output.result.size[1] / arguments.geometry().groups),
        block_columns(std::min(columns.block_vectors * columns.lanes, columns.per_group)),
        group_stride(w.size[0] / arguments.geometry().groups * w.stride[0]),
        column_stride(w.stride[arguments.integer("backward")]),
        channel_stride(w.stride[!arguments.integer("backward")]),
        plane(plane_floats(ceil_div(slab.pixels, kLanes) + 1)),
        phase_sums(arguments.integer("spans") * kLanes),
        column_sums(plane_floats(filter.phases.size() * phase_sums / kLanes)) {
    sort_phases();
    std::vector<int64_t> in_filter;
    for_each_tap(axes,
                 [&](int64_t t, int64_t r, int64_t s) { in_filter.push_back(offset_of(w, 0, t, r, s)); });
    for (Kin& kin : kins) {
      list_rows(kin, in_filter);
      const int64_t rows = kin.row_sums.size();
      kin.pitch = rows > 16 ? (ceil_div(rows, 16) | 1) * 16 : rows;  // an odd number of cache lines
      kin.weights_at =
          std::exchange(chunk_weights, chunk_weights + filter.chunk * kin.taps.size() * kin.pitch);
      for (int last = 0; last < 2; ++last) {
        for (int64_t c = 0; c < filter.channels_in(last ? filter.chunks - 1 : 0); ++c)
          for (int64_t tap : kin.taps) kin.steps[last].push_back(c * plane + tap);
      }
    }
    const int64_t groups = ceil_div(block_columns, group_columns);
    slab_at = scratch.reserve((filter.chunks > 1 ? 1 : groups) * filter.chunk * plane);
    weights_at = scratch.reserve((keep ? groups * filter.chunks : 1) * chunk_weights);
    sums_at = scratch.reserve(block_columns * column_sums + kLanes);
    turned_at = scratch.reserve(column_sums * kLanes);
  }

 private:
  void sort_phases() {
    std::map<std::vector<int64_t>, size_t> numbers;
    for (size_t index = 0; index < filter.phases.size(); ++index) {
      const Filter::FilterPhase& phase = filter.phases[index];
      std::vector<int64_t> taps(phase.slots);
      for (int64_t slot = 0; slot < phase.slots; ++slot)
        taps[slot] = slab.addressing.taps[filter.taps[phase.first_slot + slot]];
      if (numbers.emplace(taps, kins.size()).second) kins.push_back({taps});
      kins[numbers[taps]].phases.push_back(index);
    }
  }

  void list_rows(Kin& kin, const std::vector<int64_t>& in_filter) const {
    kin.weights.resize(kin.taps.size());
    for (int64_t column = 0; column < std::min(block_columns, group_columns); ++column) {
      for (int64_t phase : kin.phases) {
        kin.row_sums.push_back(column * column_sums + phase * phase_sums);
        const int64_t* tap = filter.taps.data() + filter.phases[phase].first_slot;
        for (std::vector<int64_t>& rows : kin.weights) {
          rows.push_back(column * column_stride + in_filter[*tap++]);
          kin.adjacent &= rows.back() == rows[0] + int64_t(rows.size()) - 1;
        }
      }
    }
  }
};

struct PlanarWorker {
  const PlanarPlan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  const bool by_runs = writer.takes_runs() &&
                       (plan.output.result.stride[4] == 1 || plan.output.result.size[4] == 1) &&
                       (!writer.channels_last || plan.output.result.size[1] == 1);
  Spans spans;
  Region next;      // what will be staged next
  int64_t columns;  // of a group, in this block
  bool in_place;    // for this box
  std::vector<Pixel> rows;

  void compute(const Item& item) {
    const Filter& filter = plan.filter;
    const Block& block = item.block;
    spans.cover(item.box, plan, plan.slab, plan.phase_sums, by_runs ? 1 : kLanes, by_runs);
    columns = std::min(block.count, plan.group_columns);
    const int64_t first_group = block.first / plan.group_columns, groups = block.count / columns;
    const bool whole = filter.chunks == 1;
    in_place = plan.in_place && item.box.size[3] % kLanes == 0;
    const auto stage = [&](int64_t channel, int64_t channels) {
      if (in_place) return;
      const int64_t first = first_group * filter.channels + channel;
      plan.slab.stage_planes(plan.source_channel(call, first), item.box, channels, scratch + plan.slab_at,
                             plan.plane);
      next =
          channel + channels < groups * filter.channels
              ? region(first + channels, item.box, channels)
              : region(item.next_block.first / plan.group_columns * filter.channels, item.next_box, channels);
      next.pace(ceil_div(spans.starts.size() * columns * filter.phases.size(), 12) * (whole ? groups : 1));
    };
    if (whole) stage(0, groups * filter.channels);
    if (whole && plan.group_columns > filter.channels) {  // the result is the larger side
      const View& result = plan.output.result;
      const Box box = result_box(item.box, plan.axes, result);
      next = {result.data<Element>(call) + offset_of(result, box) + block.first * result.stride[1],
              {box.size[0], block.count, box.size[1], box.size[2], box.size[3]},
              result.stride};
      next.pace(ceil_div(spans.starts.size() * block.count * filter.phases.size(), 12));
    }
    float* weights = scratch + plan.weights_at;
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t chunk = 0; chunk < filter.chunks; ++chunk, weights += plan.keep * plan.chunk_weights) {
        if (!whole) stage(group * filter.channels + chunk * filter.chunk, filter.channels_in(chunk));
        if (item.fresh || !plan.keep)
          pack(first_group + group, block.first % plan.group_columns, chunk, weights);
        const Element* unstaged =
            plan.source_channel(call, (first_group + group) * filter.channels + chunk * filter.chunk);
        multiply(in_place ? reinterpret_cast<const float*>(unstaged) + offset_of(plan.source, item.box)
                          : scratch + plan.slab_at + whole * group * filter.channels * plan.plane,
                 weights, chunk, scratch + plan.sums_at + group * columns * plan.column_sums);
      }
    }
    for (int64_t column = 0; column < block.count; column += by_runs ? 1 : kLanes) {
      const float* sums = scratch + plan.sums_at + column * plan.column_sums;
      by_runs ? write_runs(sums, column) : write_pixels(sums, column, lanes_of(block.count - column));
    }
  }

  Region region(int64_t channel, const Box& box, int64_t channels) const {
    return plan.unsplit.region(plan.source_channel(call, channel), box, channels);
  }

  void pack(int64_t group, int64_t column, int64_t chunk, float* weights) const {
    for (const Kin& kin : plan.kins) {
      const Element* from = plan.w.data<Element>(call) + group * plan.group_stride +
                            column * plan.column_stride + chunk * plan.filter.chunk * plan.channel_stride;
      const int64_t count = columns * kin.phases.size();
      float* to = weights + kin.weights_at;
      for (int64_t c = 0; c < plan.filter.channels_in(chunk); ++c, from += plan.channel_stride) {
        for (const std::vector<int64_t>& offsets : kin.weights) {
          int64_t row = 0;
          for (; kin.adjacent && row + kLanes <= count; row += kLanes)
            store(to + row, load(from + offsets[row]));
          for (; row < count; ++row) to[row] = widen(from[offsets[row]]);
          to += kin.pitch;
        }
      }
    }
  }

  void multiply(const float* source, const float* weights, int64_t chunk, float* sums) {
    for (const Kin& kin : plan.kins) {
      const std::vector<int64_t>& steps = kin.steps[chunk == plan.filter.chunks - 1];
      for_each_part(columns * kin.phases.size(), kMostRows, [&](int64_t row, int64_t count) {
        const PlanarProduct product{source,
                                    spans.starts.data(),
                                    (in_place ? plan.channel_steps : steps).data(),
                                    int64_t(steps.size()),
                                    weights + kin.weights_at + row,
                                    kin.pitch,
                                    sums,
                                    &kin.row_sums[row],
                                    chunk > 0,
                                    &next};
        (count == 1   ? multiply_rows<1>
         : count == 2 ? multiply_rows<2>
                      : multiply_rows<3>)(product, spans.starts.size());
      });
    }
  }

  // One column, along the result's rows. The phases of a row are interleaved first.
  void write_runs(const float* sums, int64_t column) {
    const int64_t phases = plan.axes[2].phases, length = spans.row_length();
    PixelSums runs = spans.sums(sums, length);
    if (phases > 1) {
      float* turned = scratch + plan.turned_at;
      rows.resize(runs.count);
      for (int64_t i = 0; i < runs.count; ++i) {
        rows[i] = {i * length, runs.pixels[i].result};
        for (int64_t phase = 0; phase < phases; ++phase) {
          const float* from = sums + runs.pixels[i].sums + phase * plan.phase_sums;
          for (int64_t w = phase; w < length; w += phases) turned[i * length + w] = *from++;
        }
      }
      runs.data = turned, runs.pixels = rows.data();
    }
    writer.write_runs(runs, column);
  }

  // A vector of columns, which are turned into the lanes first.
  void write_pixels(const float* sums, int64_t column, int count) const {
    float* turned = scratch + plan.turned_at;
    for (size_t phase = 0; phase < plan.filter.phases.size(); ++phase) {
      for (size_t span = 0; span < spans.starts.size(); ++span) {
        const int64_t at = phase * plan.phase_sums + span * kLanes;
        transpose([&](int i) { return i < count ? load(sums + i * plan.column_sums + at) : Floats{}; },
                  reinterpret_cast<Floats*>(turned) + at);
      }
    }
    writer.write(spans.sums(turned, count), column);
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["planar"] = gather_step<PlanarPlan, PlanarWorker>;
}
