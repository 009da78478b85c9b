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

// sums[row][span] (+)= sum over s of weights[s, row] * (the vector at source + spans[span] + steps[s])
struct PlanarProduct {
  const float* source;
  const int64_t *spans, *steps;
  int64_t depth;
  const float* weights;
  int64_t weights_pitch, weights_step;  // between steps, and between rows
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
  const int64_t pitch = p.weights_pitch, row_step = p.weights_step;
  for (const int64_t *step = p.steps, *end = step + p.depth; step != end; ++step, w += pitch) {
    Floats weights[rows];
#pragma GCC unroll 4
    for (int i = 0; i < rows; ++i) weights[i] = broadcast(w[i * row_step]);
#pragma GCC unroll 8
    for (int j = 0; j < spans; ++j) {
      Floats x = load(from[j] + *step);
      if constexpr (rows > 1) in_register(x);
#pragma GCC unroll 4
      for (int i = 0; i < rows; ++i) sums[i][j] = multiply_add(x, weights[i], sums[i][j]);
    }
  }
  const auto each = [&, first = p.sums, places = p.row_sums](auto visit) MICONV_LAMBDA {
#pragma GCC unroll 4
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < spans; ++j) visit(first + places[i] + j * kLanes, sums[i][j]);
    }
  };
  if (p.accumulate) each([](float* total, Floats& sum) MICONV_LAMBDA { sum += load(total); });
  each([](float* total, Floats sum) MICONV_LAMBDA { store(total, sum); });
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
  bool streams;  // whether a tile's rows are written at once, so that all tiles take turns in the same room
  bool far;      // whether the tensors outgrow the second-level cache, and so are worth prefetching
  int64_t group_columns, block_columns, group_stride, column_stride, channel_stride;
  int64_t plane, phase_sums, column_sums, chunk_weights = 0;
  std::vector<Kin> kins;
  int64_t unpacked_pitch = 0;  // if the weights serve as they lie: from a step's to the next one's
  int64_t slab_at, weights_at, sums_at, turned_at;

  explicit PlanarPlan(const Arguments& arguments)
      : GatherPlan(arguments),
        w(arguments.view("w")),
        slab(source, axes, grid.full, true),
        unsplit(source, axes, grid.full),
        keep(arguments.integer("keep")),
        in_place(arguments.integer("in_place")),
        channel_steps(multiples(filter.chunk, source.stride[1])),
        streams(arguments.integer("streams")),
        far((source.numel() + output.result.numel()) * sizeof(Element) > 1 << 20),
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
    find_unpacked_pitch();
    const int64_t groups = ceil_div(block_columns, group_columns);
    slab_at = scratch.reserve((filter.chunks > 1 ? 1 : groups) * filter.chunk * plane);
    weights_at = scratch.reserve((keep ? groups * filter.chunks : 1) * chunk_weights);
    sums_at = scratch.reserve(
        (streams ? std::min<int64_t>(kMostRows, block_columns) : block_columns) * column_sums + kLanes);
    turned_at = scratch.reserve(column_sums * kLanes);
  }

 private:
  void find_unpacked_pitch() {
    if (sizeof(Element) != 4 || filter.phases.size() > 1) return;
    const auto& slots = kins[0].weights;
    const int64_t count = slots.size(), pitch = count > 1 ? slots[1][0] - slots[0][0] : channel_stride;
    for (int64_t slot = 0; slot < count; ++slot)
      if (slots[slot][0] != slots[0][0] + slot * pitch) return;
    if (filter.channels == 1 || channel_stride == count * pitch) unpacked_pitch = pitch;
  }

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
  const bool streams = plan.streams;
  Spans spans;
  Box results;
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
                             plan.plane, !channel);
      if (!plan.far) return;
      next =
          channel + channels < groups * filter.channels
              ? region(first + channels, item.box, channels)
              : region(item.next_block.first / plan.group_columns * filter.channels, item.next_box, channels);
      next.pace(ceil_div(spans.starts.size() * columns * filter.phases.size(), 12) * (whole ? groups : 1));
    };
    if (whole) stage(0, groups * filter.channels);
    results = result_box(item.box, plan.axes, plan.output.result);
    if (whole && !streams) prefetch_results(block.first, block.count);
    float* packed = scratch + plan.weights_at;
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t chunk = 0; chunk < filter.chunks; ++chunk, packed += plan.keep * plan.chunk_weights) {
        if (!whole) stage(group * filter.channels + chunk * filter.chunk, filter.channels_in(chunk));
        const Element* weights = plan.w.data<Element>(call) + (first_group + group) * plan.group_stride +
                                 block.first % plan.group_columns * plan.column_stride +
                                 chunk * filter.chunk * plan.channel_stride;
        if (!plan.unpacked_pitch && (item.fresh || !plan.keep)) pack(weights, chunk, packed);
        const Element* unstaged =
            plan.source_channel(call, (first_group + group) * filter.channels + chunk * filter.chunk);
        multiply(in_place ? reinterpret_cast<const float*>(unstaged) + offset_of(plan.source, item.box)
                          : scratch + plan.slab_at + whole * group * filter.channels * plan.plane,
                 plan.unpacked_pitch ? reinterpret_cast<const float*>(weights) : packed, chunk, block,
                 group * columns);
      }
    }
    for (int64_t column = 0; !streams && column < block.count; column += by_runs ? 1 : kLanes) {
      const float* sums = scratch + plan.sums_at + column * plan.column_sums;
      by_runs ? write_runs(sums, column) : write_pixels(sums, column, lanes_of(block.count - column));
    }
  }

  // In place of the next source, where the result is the larger side.
  void prefetch_results(int64_t column, int64_t count) {
    if (plan.group_columns <= plan.filter.channels || !plan.far) return;
    const View& result = plan.output.result;
    next = {result.data<Element>(call) + offset_of(result, results) + column * result.stride[1],
            {results.size[0], count, results.size[1], results.size[2], results.size[3]},
            result.stride};
    next.pace(ceil_div(spans.starts.size() * count * plan.filter.phases.size(), 12));
  }

  Region region(int64_t channel, const Box& box, int64_t channels) const {
    return plan.unsplit.region(plan.source_channel(call, channel), box, channels);
  }

  void pack(const Element* first, int64_t chunk, float* weights) const {
    for (const Kin& kin : plan.kins) {
      const int64_t count = columns * kin.phases.size(), channels = plan.filter.channels_in(chunk),
                    stride = plan.channel_stride, pitch = kin.weights.size() * kin.pitch;
      float* slot = weights + kin.weights_at;
      for (const std::vector<int64_t>& offsets : kin.weights) {
        for (int64_t row = 0; row < count;) {
          const Element* from = first + offsets[row];
          if (kin.adjacent && row + kLanes <= count) {
            for (int64_t c = 0; c < channels; ++c) store(slot + row + c * pitch, load(from + c * stride));
            row += kLanes;
          } else {
#pragma GCC unroll 4
            for (int64_t c = 0; c < channels; ++c) slot[row + c * pitch] = widen(from[c * stride]);
            ++row;
          }
        }
        slot += kin.pitch;
      }
    }
  }

  // `column` is the group's first, within the block.
  void multiply(const float* source, const float* weights, int64_t chunk, const Block& block,
                int64_t column) {
    float* sums = scratch + plan.sums_at + !streams * column * plan.column_sums;
    const bool packed = !plan.unpacked_pitch;
    for (const Kin& kin : plan.kins) {
      const std::vector<int64_t>& steps = kin.steps[chunk == plan.filter.chunks - 1];
      for_each_part(columns * kin.phases.size(), kMostRows, [&](int64_t row, int64_t count) {
        if (const int64_t later = row + count; streams && later < columns)  // the next tile's
          prefetch_results(block.first + column + later, std::min(count, columns - later));
        const PlanarProduct product{source,
                                    spans.starts.data(),
                                    (in_place ? plan.channel_steps : steps).data(),
                                    int64_t(steps.size()),
                                    weights + (packed ? kin.weights_at + row : kin.weights[0][row]),
                                    packed ? kin.pitch : plan.unpacked_pitch,
                                    packed ? 1 : plan.column_stride,
                                    sums,
                                    &kin.row_sums[streams ? 0 : row],
                                    chunk > 0,
                                    &next};
        (count == 1   ? multiply_rows<1>
         : count == 2 ? multiply_rows<2>
                      : multiply_rows<3>)(product, spans.starts.size());
        for (int64_t i = 0; streams && i < count; ++i) write_runs(sums + kin.row_sums[i], column + row + i);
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
        const float* first = sums + runs.pixels[i].sums;
        for (int64_t w = 0; phases == 2 && w < length; w += 2 * kLanes)
          interleave(load(first + w / 2), load(first + plan.phase_sums + w / 2), turned + i * length + w,
                     std::make_integer_sequence<int, kLanes>{});
        if (phases > 2) interleave_phases(first, length, turned + i * length);
      }
      runs.data = turned, runs.pixels = rows.data();
    }
    writer.write_runs(runs, column);
  }

  // Four at a time. The last few go first, since they run into the next cell.
  void interleave_phases(const float* sums, int64_t length, float* row) const {
    const int64_t phases = plan.axes[2].phases, pitch = plan.phase_sums, cells = ceil_div(length, phases);
    for (int64_t first = (phases - 1) / 4 * 4; first >= 0; first -= 4) {
      for (int64_t cell = 0; cell < cells; cell += kLanes) {
        Floats quads[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) quads[i] = load(sums + std::min(first + i, phases - 1) * pitch + cell);
        transpose_quads(quads, std::make_integer_sequence<int, kLanes>{});
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (i % 4 == 0 && cell + i >= cells) break;
          memcpy(row + (cell + i) * phases + first, reinterpret_cast<const float*>(quads + i % 4) + i / 4 * 4,
                 4 * sizeof(float));
        }
      }
    }
  }

  // A vector of columns, which are turned into the lanes first.
  void write_pixels(const float* sums, int64_t column, int count) const {
    float* turned = scratch + plan.turned_at;
    const int64_t pitch = plan.column_sums;
    for (size_t phase = 0; phase < plan.filter.phases.size(); ++phase) {
      for (size_t span = 0; span < spans.starts.size(); ++span) {
        const int64_t at = phase * plan.phase_sums + span * kLanes;
        transpose([=](int i) MICONV_LAMBDA { return i < count ? load(sums + i * pitch + at) : Floats{}; },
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
