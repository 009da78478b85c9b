// An inverted residual block in float32, a row of pixels at a time, so that its wide tensors stay in the
// cache.
//
// A hidden row is kept as one plane for each vector of channels, so the depthwise filter streams through it.
// The expanded rows lie in a ring, between zeros that stand for the padding.
#include "common/merged_layer.h"
#include "cpu/gather.h"
#include "cpu/gemm.h"

namespace miconv::merged {
namespace {

constexpr int kRun = 7;  // results of the depthwise filter in registers, as in solvers/merged/cpu_inverted.py
constexpr int kMostVectors = kVectorRegisters == 32 ? 4 : 3;

using Activator = Activate<Activation::MICONV_ACTIVATION, float>;

struct Expansion : Product {
  const Affine<Floats>* lines;
  int64_t plane;
  Activator activate;

  template <int rows, int vectors>
  MICONV_INLINE void finish(const Floats (&sums)[rows][vectors]) const {
    const Activator f = activate;
    float* to = c;
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j, to += plane) {
      const Affine<Floats> line = lines[j];
#pragma GCC unroll 16
      for (int i = 0; i < rows; ++i) store(to + i * kLanes, f(line(sums[i][j])));
    }
  }
};

// A layer's weights as [vectors, terms, lanes], and its affine maps.
struct Packed {
  int64_t channels, terms, vectors, weights_at, lines_at;

  Packed(Scratch& scratch, int64_t channels, int64_t terms)
      : channels(channels),
        terms(terms),
        vectors(ceil_div(channels, kLanes)),
        weights_at(scratch.reserve(vectors * terms * kLanes)),
        lines_at(scratch.reserve(2 * vectors * kLanes)) {}

  void fill(float* scratch, const float* weights, const Epilogue<float>& epilogue) const {
    read_matrix({weights, terms, 1, channels, terms}, kLanes, [&](int64_t term, int64_t v, Floats values) {
      store(scratch + weights_at + (v * terms + term) * kLanes, values);
    });
    for (int64_t channel = 0; channel < vectors * kLanes; ++channel) {
      const Affine<float> line = channel < channels ? epilogue.affine(channel) : Affine<float>{};
      float* to = scratch + lines_at + channel / kLanes * kLanes + channel;
      to[0] = line.scale, to[kLanes] = line.shift;
    }
  }

  const float* weights(const float* scratch, int64_t v) const {
    return scratch + weights_at + v * terms * kLanes;
  }
  const Affine<Floats>* lines(const float* scratch) const {
    return reinterpret_cast<const Affine<Floats>*>(scratch + lines_at);
  }
};

struct Plan {
  View source, result, sums;
  LayerArguments expand, depthwise, project;
  int64_t hidden, side, stride, pad_top, pad_left, rows, bands, plane;
  Scratch scratch;
  Packed expansion, filter, projection;
  int64_t ring_at, zeros_at, filtered_at, projected_at;
  std::vector<int64_t> source_pixels, source_channels, hidden_pixels, hidden_channels;
  std::vector<Tiles<Expansion>> expanding;  // by their width
  std::vector<Tiles<>> projecting;

  explicit Plan(const Arguments& arguments)
      : source(arguments.view("source")),
        result(arguments.view("result")),
        sums(arguments.view("sums")),
        expand(arguments, "expand_"),
        depthwise(arguments, "depthwise_"),
        project(arguments, "project_"),
        hidden(arguments.integer("hidden")),
        side(arguments.integer("side")),
        stride(arguments.integer("stride")),
        pad_top(arguments.list("padding")[0]),
        pad_left(arguments.list("padding")[1]),
        rows(arguments.integer("rows")),
        bands(ceil_div(result.size[3], rows)),
        plane(arguments.integer("plane") * kLanes),
        scratch(arguments),
        expansion(scratch, hidden, source.size[1]),
        filter(scratch, hidden, side * side),
        projection(scratch, arguments.integer("made"), hidden),
        ring_at(scratch.reserve(side * filter.vectors * plane)),
        zeros_at(scratch.reserve(plane)),
        filtered_at(scratch.reserve(filter.vectors * plane)),
        projected_at(scratch.reserve(result.size[4] * projection.vectors * kLanes)),
        source_pixels(multiples(source.size[4], source.size[1] * sizeof(float))),
        source_channels(multiples(source.size[1], sizeof(float))),
        hidden_pixels(multiples(result.size[4], kVectorBytes)) {
    for (int64_t c = 0; c < hidden; ++c)
      hidden_channels.push_back((c / kLanes * plane + c % kLanes) * sizeof(float));
    for (int width = 1; width <= kMostVectors; ++width)
      expanding.emplace_back(width), projecting.emplace_back(width);
  }
};

template <int kSide, int kStride>
void filter_row(const float* const (&rows)[5], const float* weights, const Affine<Floats> line,
                const Activator f, int64_t width, float* to) {
  for (int64_t x = 0; x < width; x += kRun) {
    Floats sums[kRun] = {};
#pragma GCC unroll 1
    for (int r = 0; r < kSide; ++r) {
      const float *from = rows[r] + x * kStride * kLanes, *taps = weights + r * kSide * kLanes;
      Floats tap[kSide];
#pragma GCC unroll 5
      for (int s = 0; s < kSide; ++s) tap[s] = load(taps + s * kLanes), in_register(tap[s]);
#pragma GCC unroll 32
      for (int column = 0; column < (kRun - 1) * kStride + kSide; ++column) {
        Floats value = load(from + column * kLanes);
        in_register(value);
#pragma GCC unroll 5
        for (int s = column % kStride; s < kSide; s += kStride)
          if (const int i = (column - s) / kStride; s <= column && i < kRun)
            sums[i] = multiply_add(value, tap[s], sums[i]);
      }
    }
#pragma GCC unroll 7
    for (int i = 0; i < kRun; ++i) store(to + (x + i) * kLanes, f(line(sums[i])));
  }
}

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
    std::fill(scratch + plan.ring_at, scratch + plan.filtered_at, 0.f);
  }

  float* ring(int64_t row, int64_t v) const {
    return scratch + plan.ring_at + (v * plan.side + row % plan.side) * plan.plane;
  }

  void expand(int64_t n, int64_t row, int64_t v, int64_t width) const {
    const int64_t terms = plan.expansion.terms;
    Expansion p{
        {plan.source.data<float>(call) + offset_of(plan.source, n, 0, row, 0), plan.source_pixels.data(),
         plan.source_channels.data(), terms, plan.expansion.weights(scratch, v), terms * kLanes,
         ring(row, v) + plan.pad_left * kLanes, kLanes, false},
        plan.expansion.lines(scratch) + v,
        plan.side * plan.plane,
        {first.activation.alpha}};
    plan.expanding[width - 1].multiply(p, plan.source.size[4], [] {});
  }

  void filter(int64_t top, int64_t v) const {
    const float* rows[5];
    for (int64_t r = 0; r < plan.side; ++r)
      rows[r] = top + r < 0 || top + r >= plan.source.size[3] ? scratch + plan.zeros_at : ring(top + r, v);
    static constexpr decltype(&filter_row<3, 1>) kFilters[2][2] = {{filter_row<3, 1>, filter_row<3, 2>},
                                                                   {filter_row<5, 1>, filter_row<5, 2>}};
    kFilters[plan.side == 5][plan.stride - 1](
        rows, plan.filter.weights(scratch, v), plan.filter.lines(scratch)[v], {second.activation.alpha},
        plan.result.size[4], scratch + plan.filtered_at + v * plan.plane);
  }

  void project(int64_t offset) const {
    const Packed& layer = plan.projection;
    const int64_t pitch = layer.vectors * kLanes;
    for_each_part(layer.vectors, kMostVectors, [&](int64_t v, int64_t width) {
      Product p{scratch + plan.filtered_at,
                plan.hidden_pixels.data(),
                plan.hidden_channels.data(),
                plan.hidden,
                layer.weights(scratch, v),
                plan.hidden * kLanes,
                scratch + plan.projected_at + v * kLanes,
                pitch,
                false};
      plan.projecting[width - 1].multiply(p, plan.result.size[4], [] {});
    });
    const auto* residual = static_cast<const float*>(third.residual);
    const Floats residual_scale = broadcast(third.residual_scale);
    const Affine<Floats>* lines = layer.lines(scratch);
    float* result = plan.result.data<float>(call);
    const float* sums = scratch + plan.projected_at;
    for (int64_t x = 0; x < plan.result.size[4]; ++x, offset += layer.channels, sums += pitch)
      along_row(layer.channels, [&](int64_t c, auto... lanes) MICONV_LAMBDA {
        Floats value = lines[c / kLanes](load(sums + c));
        if (residual) value = plus_residual(value, residual_scale, load(residual + offset + c, lanes...));
        store(result + offset + c, value, lanes...);
      });
  }

  // With no projection, the filtered row is the result. `sums` take it in, for a mean.
  void write(int64_t offset, float* sums) const {
    const int64_t width = plan.result.size[4], hidden = plan.hidden, plane = plan.plane;
    const float* from = scratch + plan.filtered_at;
    float* to = plan.result.data<float>(call) + offset;
    for (int64_t x = 0; x < width; ++x, to += hidden)
      along_row(hidden, [&](int64_t c, auto... lanes) MICONV_LAMBDA {
        store(to + c, load(from + c / kLanes * plane + x * kLanes), lanes...);
      });
    if (sums)
      along_row(hidden, [&](int64_t c, auto... lanes) MICONV_LAMBDA {
        Floats total{};
        for (int64_t x = 0; x < width; ++x) total += load(from + c / kLanes * plane + x * kLanes);
        store(sums + c, load(sums + c, lanes...) + total, lanes...);
      });
  }

  // An item is a band of one sample's rows.
  void compute(int64_t item) const {
    const int64_t n = item / plan.bands, begin = item % plan.bands * plan.rows;
    float* sums = plan.sums.data<float>(call);
    if (sums) std::fill_n(sums += item * plan.sums.stride[0], plan.hidden, 0.f);
    int64_t fresh = 0;  // the first row of the source that the ring lacks
    for (int64_t y = begin; y < std::min(begin + plan.rows, plan.result.size[3]); ++y) {
      const int64_t top = y * plan.stride - plan.pad_top,
                    end = std::min(top + plan.side, plan.source.size[3]);
      for_each_part(plan.filter.vectors, kMostVectors, [&](int64_t v, int64_t width) {
        for (int64_t row = std::max(fresh, top); row < end; ++row) expand(n, row, v, width);
        for (int64_t i = 0; i < width; ++i) filter(top, v + i);
      });
      fresh = end;
      const int64_t offset = offset_of(plan.result, n, 0, y, 0);
      plan.projection.channels ? project(offset) : write(offset, sums);
    }
  }
};

Step inverted(const Arguments& arguments) {
  return [plan = Plan(arguments)](const Call& call) {
    prefer_huge_pages(plan.result.data(call), plan.result.numel() * sizeof(float));
    std::atomic<int64_t> next = 0;
    run_workers(call, plan.scratch.workers(), [&](int64_t index) {
      const Worker worker{plan, call, plan.scratch.of(call, index)};
      worker.begin();
      for (int64_t item; (item = next++) < plan.result.size[0] * plan.bands;) worker.compute(item);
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
