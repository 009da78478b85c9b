// An inverted residual block in float32, whose wide tensors stay in the cache. An item is a band of one
// sample.
//
// Wide images go a row at a time, with the expanded rows in a ring. Small ones go a few hidden channels at a
// time over the whole band, so that each weight serves many pixels. Zeros beside each row stand for the
// padding.
//
// The first layer is 1×1, or by rows also a stem, whose source rows are copied beside their own padding.
#include "cpu/inverted.h"

#include "cpu/gather.h"

namespace miconv::merged {
namespace {

constexpr int kSliceVectors = kVectorRegisters / 8,
              kChunkVectors = 12;   // as in solvers/merged/cpu_inverted.py
constexpr int64_t kLeastRows = 14;  // of a part of a band, which expands its outer rows again

// Sizes and strides are in floats, and the tables of products in bytes.
struct Plan {
  View source, result, sums;
  Geometry first;  // of the first layer
  LayerArguments expand, depthwise, project;
  bool by_rows, stem;
  int64_t hidden, height, width;  // of the expanded tensor
  int64_t side, stride, pad_top, pad_left, rows, bands, row_floats;
  int64_t held_rows, held_vectors, filtered_pixels, filtered_plane, stem_row, stem_floats;
  Scratch scratch;
  Packed expansion, filter, projection;
  int64_t expanded_at, zeros_at, stem_at, filtered_at, projected_at;
  int64_t row_steps = 0;               // of the products that expand a row
  std::vector<int64_t> source_pixels;  // and then where each one's expansion goes
  std::vector<int64_t> source_terms, hidden_pixels, hidden_channels;
  std::vector<Tiles<Expansion>> expanding;  // by their width
  std::vector<Tiles<>> projecting;

  explicit Plan(const Arguments& arguments)
      : source(arguments.view("source")),
        result(arguments.view("result")),
        sums(arguments.view("sums")),
        first(arguments.geometry()),
        expand(arguments, "expand_"),
        depthwise(arguments, "depthwise_"),
        project(arguments, "project_"),
        by_rows(arguments.integer("by_rows")),
        stem(arguments.integer("stem")),
        hidden(first.k),
        height(first.output[1]),
        width(first.output[2]),
        side(arguments.integer("side")),
        stride(arguments.integer("stride")),
        pad_top(arguments.list("padding")[0]),
        pad_left(arguments.list("padding")[1]),
        rows(arguments.integer("rows")),
        bands(ceil_div(result.size[3], rows)),
        row_floats(arguments.integer("plane") * kLanes),
        held_rows(by_rows ? side : std::min((rows - 1) * stride + side, height)),
        held_vectors(by_rows ? ceil_div(hidden, kLanes) : kChunkVectors),
        filtered_pixels((by_rows ? 1 : std::min(rows, result.size[3])) * result.size[4]),
        filtered_plane(plane_floats(filtered_pixels + kRun)),
        stem_row((width - 1) * first.stride[2] + first.filter[2]),
        stem_floats(stem * first.c * first.filter[1] * stem_row),
        scratch(arguments),
        expansion(scratch, hidden, first.c * first.filter[1] * first.filter[2]),
        filter(scratch, hidden, side * side),
        projection(scratch, arguments.integer("made"), hidden),
        expanded_at(scratch.reserve((by_rows ? held_vectors : kSliceVectors) * held_rows * row_floats)),
        zeros_at(scratch.reserve(row_floats)),
        stem_at(scratch.reserve(side * stem_floats)),
        filtered_at(scratch.reserve(held_vectors * filtered_plane)),
        projected_at(scratch.reserve(filtered_pixels * projection.vectors * kLanes)),
        source_terms(multiples(expansion.terms, sizeof(float))),
        hidden_pixels(multiples(filtered_pixels, kVectorBytes)) {
    const int64_t pixels = (by_rows ? 1 : held_rows) * width;
    source_pixels = multiples(pixels, (stem ? first.stride[2] * stem_pixel() : first.c) * sizeof(float));
    for (int64_t i = 0; i < pixels; ++i)
      source_pixels.push_back(i / width * row_floats + (pad_left + i % width) * kLanes);
    if (stem) list_stem_terms(arguments.view("expand_weights"));
    for (int64_t c = 0; c < held_vectors * kLanes; ++c)
      hidden_channels.push_back((c / kLanes * filtered_plane + c % kLanes) * sizeof(float));
    for (int vectors = 1; vectors <= kMostVectors; ++vectors)
      expanding.emplace_back(vectors), projecting.emplace_back(vectors);
    for_each_part(filter.vectors, kMostVectors, [&](int64_t, int64_t vectors) {
      row_steps += expanding[vectors - 1].count(width) * expansion.terms;
    });
  }

  // A stem's copy keeps the source's order: [row][pixel][channel] or [channel][row][pixel].
  int64_t stem_pixel() const { return has_adjacent_channels(source) ? first.c : 1; }

  // In the order of the weights' memory.
  void list_stem_terms(const View& w) {
    const int64_t channel = stem_pixel() > 1 ? 1 : first.filter[1] * stem_row;
    for_each_position({1, first.c, first.filter[1], first.filter[2]},
                      [&](int64_t, int64_t c, int64_t r, int64_t s) {
                        source_terms[c * w.stride[1] + offset_of(w, 0, 0, r, s)] =
                            (c * channel + (r * stem_row + s) * stem_pixel()) * sizeof(float);
                      });
  }
};

struct Worker {
  const Plan& plan;
  const Call& call;
  float* scratch;
  Epilogue<float> first = plan.expand.epilogue(call), second = plan.depthwise.epilogue(call),
                  third = plan.project.epilogue(call);

  void begin() const {
    plan.expansion.fill(scratch, plan.expand.weights(call), first);
    plan.filter.fill(scratch, plan.depthwise.weights(call), second);
    if (plan.projection.channels) plan.projection.fill(scratch, plan.project.weights(call), third);
    std::fill(scratch + plan.expanded_at, scratch + plan.filtered_at, 0.f);
  }

  void compute(int64_t item, int64_t part, int64_t parts) const {
    const int64_t n = item / plan.bands, top = item % plan.bands * plan.rows,
                  rows = std::min(plan.rows, plan.result.size[3] - top),
                  begin = top + share_start(rows, part, parts),
                  end = top + share_start(rows, part + 1, parts);
    float* sums = plan.sums.data<float>(call);
    if (sums) std::fill_n(sums += item * plan.sums.stride[0], plan.hidden, 0.f);
    plan.by_rows ? by_rows(n, begin, end, sums) : by_channels(n, begin, end, sums);
  }

  void by_rows(int64_t n, int64_t begin, int64_t end, float* sums) const {
    int64_t fresh = 0;  // the first expanded row that the ring lacks
    for (int64_t y = begin; y < end; ++y) {
      const int64_t top = y * plan.stride - plan.pad_top, bottom = std::min(top + plan.side, plan.height);
      fresh = std::max(fresh, top);
      const float* sources[5];
      for (int64_t row = fresh; row < bottom; ++row)
        sources[row - fresh] = plan.stem ? copy_for_stem(n, row, row - fresh) : source_row(n, row);
      const auto ring = [&](int64_t v, int64_t row) { return expanded(v, row % plan.side); };
      // The products fetch the row of the result meanwhile.
      const int64_t offset = offset_of(plan.result, n, 0, y, 0);
      Sweep sweep = Sweep::over(plan.result.data<float>(call) + offset, plan.result.stride[3],
                                std::max<int64_t>(bottom - fresh, 1) * plan.row_steps);
      for_each_part(plan.filter.vectors, kMostVectors, [&](int64_t v, int64_t vectors) {
        for (int64_t row = fresh; row < bottom; ++row)
          expand(sources[row - fresh], 1, v, vectors, ring(v, row), sweep);
        for (int64_t i = v; i < v + vectors; ++i)
          filter(top, i, filtered(i), [&](int64_t row) { return ring(i, row); });
      });
      fresh = bottom;
      hand_on(offset, plan.result.size[4], 0, plan.hidden, sums);
    }
  }

  void by_channels(int64_t n, int64_t begin, int64_t end, float* sums) const {
    const int64_t top = std::max<int64_t>(begin * plan.stride - plan.pad_top, 0), width = plan.result.size[4],
                  bottom = std::min((end - 1) * plan.stride - plan.pad_top + plan.side, plan.height);
    Sweep idle{reinterpret_cast<uintptr_t>(scratch), 0};
    for (int64_t chunk = 0; chunk < plan.filter.vectors; chunk += kChunkVectors) {
      const int64_t last = std::min<int64_t>(chunk + kChunkVectors, plan.filter.vectors);
      for (int64_t v = chunk; v < last; v += kSliceVectors) {
        const int64_t vectors = std::min<int64_t>(kSliceVectors, last - v);
        if (top < bottom) expand(source_row(n, top), bottom - top, v, vectors, expanded(0, 0), idle);
        for (int64_t i = 0; i < vectors; ++i) {
          for (int64_t y = begin; y < end; ++y)  // a row overwrites what the one before has run into
            filter(y * plan.stride - plan.pad_top, v + i,
                   filtered(v + i - chunk) + (y - begin) * width * kLanes,
                   [&](int64_t row) { return expanded(i, row - top); });
        }
      }
      hand_on(offset_of(plan.result, n, 0, begin, 0), (end - begin) * width, chunk * kLanes,
              std::min(last * kLanes, plan.hidden), sums);
    }
  }

  float* expanded(int64_t v, int64_t row) const {
    return scratch + plan.expanded_at + (v * plan.held_rows + row) * plan.row_floats;
  }

  float* filtered(int64_t v) const { return scratch + plan.filtered_at + v * plan.filtered_plane; }

  const float* source_row(int64_t n, int64_t row) const {
    return plan.source.data<float>(call) + offset_of(plan.source, n, 0, row, 0);
  }

  // The source rows that one expanded row reads.
  const float* copy_for_stem(int64_t n, int64_t row, int64_t slot) const {
    const Geometry& g = plan.first;
    const int64_t pixel = plan.stem_pixel(), left = std::min(g.pad_low[2], plan.stem_row),
                  count = std::min(g.input[2], plan.stem_row - left) * pixel;
    float* const room = scratch + plan.stem_at + slot * plan.stem_floats;
    float* to = room + left * pixel;
    for (int64_t c = 0; c < g.c; c += pixel) {
      for (int64_t r = 0; r < g.filter[1]; ++r, to += plan.stem_row * pixel) {
        const int64_t at = row * g.stride[1] - g.pad_low[1] + r;
        at < 0 || at >= g.input[1] ? std::fill_n(to, count, 0.f)
                                   : std::copy_n(source_row(n, at) + c * plan.source.stride[1], count, to);
      }
    }
    return room;
  }

  void expand(const float* source, int64_t rows, int64_t v, int64_t vectors, float* to, Sweep& sweep) const {
    const int64_t terms = plan.expansion.terms;
    Expansion p{{source, plan.source_pixels.data(), plan.source_terms.data(), terms,
                 plan.expansion.weights(scratch, v), terms * kLanes, to, 0, false},
                int64_t(plan.source_pixels.size() / 2),
                plan.expansion.shifts(scratch) + v,
                plan.held_rows * plan.row_floats,
                {first.activation.alpha}};
    p.sweep = sweep;
    plan.expanding[vectors - 1].multiply(p, rows * plan.width, [] {});
    sweep = p.sweep;
  }

  template <class RowAt>
  MICONV_INLINE void filter(int64_t top, int64_t v, float* to, RowAt row_at) const {
    const float* rows[5];
    for (int64_t r = 0; r < plan.side; ++r)
      rows[r] = top + r < 0 || top + r >= plan.height ? scratch + plan.zeros_at : row_at(top + r);
    static constexpr decltype(&filter_row<3, 1>) kFilters[2][2] = {{filter_row<3, 1>, filter_row<3, 2>},
                                                                   {filter_row<5, 1>, filter_row<5, 2>}};
    kFilters[plan.side == 5][plan.stride - 1](rows, plan.filter.weights(scratch, v),
                                              plan.filter.shifts(scratch)[v], {second.activation.alpha},
                                              plan.result.size[4], to);
  }

  // Takes the filtered channels from `begin` to `end` of adjacent pixels to the result at `offset`.
  void hand_on(int64_t offset, int64_t pixels, int64_t begin, int64_t end, float* sums) const {
    if (!plan.projection.channels)
      return write(offset + begin, pixels, end - begin, sums ? sums + begin : nullptr);
    const Packed& layer = plan.projection;
    for_each_part(layer.vectors, kMostVectors, [&](int64_t v, int64_t vectors) {
      Product p{filtered(0),
                plan.hidden_pixels.data(),
                plan.hidden_channels.data(),
                end - begin,
                layer.weights(scratch, v) + begin * kLanes,
                plan.hidden * kLanes,
                scratch + plan.projected_at + v * kLanes,
                layer.vectors * kLanes,
                begin > 0};
      plan.projecting[vectors - 1].multiply(p, pixels, [] {});
    });
    if (end == plan.hidden) write_projection(offset, pixels);
  }

  void write_projection(int64_t offset, int64_t pixels) const {
    const int64_t channels = plan.projection.channels, pitch = plan.projection.vectors * kLanes;
    const auto* residual = static_cast<const float*>(third.residual);
    const Floats residual_scale = broadcast(third.residual_scale);
    const Floats* shifts = plan.projection.shifts(scratch);
    float* result = plan.result.data<float>(call);
    const float* sums = scratch + plan.projected_at;
    for (int64_t x = 0; x < pixels; ++x, offset += channels, sums += pitch)
      along_row(channels, [&](int64_t c, auto... lanes) MICONV_LAMBDA {
        Floats value = load(sums + c) + shifts[uint64_t(c) / kLanes];
        if (residual) value = plus_residual(value, residual_scale, load(residual + offset + c, lanes...));
        store(result + offset + c, value, lanes...);
      });
  }

  // With no projection, the filtered pixels are the result. `sums` take them in, for a mean.
  void write(int64_t offset, int64_t pixels, int64_t channels, float* sums) const {
    const int64_t hidden = plan.hidden, plane = plan.filtered_plane;
    float* const result = plan.result.data<float>(call) + offset;
    // A few pixels at a time, which the result takes as that many streams.
    for (int64_t x = 0; x < pixels; x += kRun) {
      const float* from = filtered(0) + x * kLanes;
      const int64_t count = pixels - x;
      along_row(channels, [&](int64_t c, auto... lanes) MICONV_LAMBDA {
        Floats total{};
        float* to = result + x * hidden + c;
#pragma GCC unroll 7
        for (int i = 0; i < kRun; ++i, to += hidden) {
          if (i >= count) break;
          const Floats value = load(from + i * kLanes);
          store(to, value, lanes...), total += value;
        }
        if (sums) store(sums + c, load(sums + c, lanes...) + total, lanes...);
        from += plane;
      });
    }
  }
};

Step inverted(const Arguments& arguments) {
  return [plan = Plan(arguments)](const Call& call) {
    prefer_huge_pages(plan.result.data(call), plan.result.numel() * sizeof(float));
    // Cores differ in speed, so the last items are cut up, unless each has sums of its own.
    const int64_t items = plan.result.size[0] * plan.bands, workers = plan.scratch.workers(),
                  whole = items - (workers - 1),
                  parts = plan.by_rows && !plan.sums ? ceil_div(plan.rows, kLeastRows) : 1;
    std::atomic<int64_t> next = 0;
    run_workers(call, workers, [&](int64_t index) {
      const Worker worker{plan, call, plan.scratch.of(call, index)};
      worker.begin();
      for (int64_t turn; (turn = next++) < whole + (items - whole) * parts;)
        turn < whole ? worker.compute(turn, 0, 1)
                     : worker.compute(whole + (turn - whole) / parts, (turn - whole) % parts, parts);
    });
  };
}

Step fold(const Arguments& arguments) {
  return [arguments = EpilogueArguments(arguments), scale = arguments.view("folded_scale"),
          shift = arguments.view("folded_shift")](const Call& call) {
    const Epilogue<float> epilogue = arguments.bind<float>(call);
    for (int64_t channel = 0; channel < scale.numel(); ++channel) {
      const Affine<float> line = epilogue.affine(channel);
      scale.data<float>(call)[channel] = line.scale, shift.data<float>(call)[channel] = line.shift;
    }
  };
}

}  // namespace
}  // namespace miconv::merged

MICONV_KERNELS(kernels) {
  kernels["inverted"] = miconv::merged::inverted;
  kernels["fold"] = miconv::merged::fold;
}
