// Layers on so few pixels that packing the weights, or transposing their gradient, would take longer than the
// sums. The weights are read and written as they lie. With several taps there is only the forward direction.
#include "cpu/gather.h"

namespace miconv {
namespace {

// Copies some channels of every pixel into rows of floats, `pitch` apart, that end in zeros.
void stage_pixels(const View& view, const Element* data, int64_t channels, float* to, int64_t pitch) {
  for_each_position({view.size[0], view.size[2], view.size[3], view.size[4]}, [&](auto... pixel) {
    read_matrix({data + offset_of(view, pixel...), 1, 0, channels, view.stride[1]}, kLanes,
                [to](int64_t, int64_t v, Floats values) { store(to + v * kLanes, values); });
    to += pitch;
  });
}

// One box holds all the pixels.
struct FewPixelsPlan : GatherPlan {
  View w;
  int64_t terms, column_stride, channel_stride, source_pitch, pitch, source_at, sums_at;
  std::vector<Pixel> pixels;

  explicit FewPixelsPlan(const Arguments& arguments)
      : GatherPlan(arguments),
        w(arguments.view("w")),
        terms(filter.channels * filter.taps.size()),
        column_stride(w.stride[arguments.integer("backward")]),
        channel_stride(filter.taps.size() > 1 ? 1 : w.stride[!arguments.integer("backward")]),
        source_pitch(ceil_div(terms, kLanes) * kLanes),
        pitch(columns.block_vectors * kLanes),
        source_at(scratch.reserve(grid.full.cells() * source_pitch)),
        sums_at(scratch.reserve(grid.full.cells() * pitch)) {
    for_each_position(grid.full.size, [&](auto... pixel) {
      pixels.push_back({int64_t(pixels.size()) * pitch, offset_of(output.result, pixel...)});
    });
  }
};

struct FewPixelsWorker {
  const FewPixelsPlan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  bool staged = false;

  void compute(const Item& item) {
    float *source = scratch + plan.source_at, *sums = scratch + plan.sums_at;
    if (!std::exchange(staged, true))
      plan.filter.taps.size() > 1
          ? stage_patches(source)
          : stage_pixels(plan.source, plan.source_channel(call, 0), plan.terms, source, plan.source_pitch);
    const Element* w = plan.w.data<Element>(call) + item.block.first * plan.column_stride;
    plan.channel_stride == 1 ? along_channels(source, w, item.block.count, sums)
                             : along_columns(source, w, item.block.count, sums);
    writer.write({sums, plan.pixels.data(), int64_t(plan.pixels.size()), item.block.count, 0}, 0);
  }

  // What each pixel reads, in the order of a column's weights.
  void stage_patches(float* to) const {
    const View &x = plan.source, &w = plan.w;
    const Axes& axes = plan.axes;
    std::fill_n(to, plan.pixels.size() * plan.source_pitch, 0.f);
    for_each_position(plan.grid.full.size, [&](int64_t n, int64_t d, int64_t h, int64_t i) {
      for_each_tap(axes, [&](int64_t t, int64_t r, int64_t s) {
        const int64_t at[3] = {d * axes[0].stride + axes[0].shift[t], h * axes[1].stride + axes[1].shift[r],
                               i * axes[2].stride + axes[2].shift[s]};
        for (int a = 0; a < 3; ++a)
          if (at[a] < 0 || at[a] >= x.size[a + 2]) return;
        const Element* from = plan.source_channel(call, 0) + offset_of(x, n, at[0], at[1], at[2]);
        float* terms = to + offset_of(w, 0, t, r, s);
        for (int64_t c = 0; c < x.size[1]; ++c) terms[c * w.stride[1]] = widen(from[c * x.stride[1]]);
      });
      to += plan.source_pitch;
    });
  }

  // A dot product for each column, a few columns at a time.
  void along_channels(const float* source, const Element* w, int64_t columns, float* sums) const {
    constexpr int kAtOnce = std::min(kLanes, 8);
    const int64_t channels = plan.terms;
    for (int64_t column = 0; column < columns; column += kAtOnce) {
      const Element* rows[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) rows[i] = w + std::min(column + i, columns - 1) * plan.column_stride;
      for (size_t pixel = 0; pixel < plan.pixels.size(); ++pixel) {
        Floats totals[kAtOnce] = {};
        along_row(channels, [&](int64_t c, auto... lanes) MICONV_LAMBDA {
          const Floats x = load(source + pixel * plan.source_pitch + c);
#pragma GCC unroll 8
          for (int i = 0; i < kAtOnce; ++i)
            totals[i] = multiply_add(x, load(rows[i] + c, lanes...), totals[i]);
        });
#pragma GCC unroll 8
        for (int i = 0; i < kAtOnce; ++i) sums[pixel * plan.pitch + column + i] = sum_lanes(totals[i]);
      }
    }
  }

  // Adds up the channels' rows of weights, a few at a time.
  void along_columns(const float* source, const Element* w, int64_t columns, float* sums) const {
    std::fill_n(sums, plan.pixels.size() * plan.pitch, 0.f);
    int64_t c = 0;
    for (; c + 8 <= plan.filter.channels; c += 8)
      add_rows<8>(source + c, w + c * plan.channel_stride, columns, sums);
    for (; c < plan.filter.channels; ++c) add_rows<1>(source + c, w + c * plan.channel_stride, columns, sums);
  }

  template <int count>
  void add_rows(const float* source, const Element* w, int64_t columns, float* sums) const {
    const int64_t stride = plan.channel_stride;
    for (size_t pixel = 0; pixel < plan.pixels.size();
         ++pixel, source += plan.source_pitch, sums += plan.pitch) {
      Floats x[count];
#pragma GCC unroll 8
      for (int i = 0; i < count; ++i) x[i] = broadcast(source[i]);
      along_row(columns, [&](int64_t column, auto... lanes) MICONV_LAMBDA {
        Floats part{};
#pragma GCC unroll 8
        for (int i = 0; i < count; ++i)
          part = multiply_add(x[i], load(w + i * stride + column, lanes...), part);
        store(sums + column, load(sums + column) + part);
      });
    }
  }
};

Step few_pixels_weights(const Arguments& arguments) {
  const View x = arguments.view("x"), y = arguments.view("y"), w = arguments.view("w");
  const int64_t pixels = BoxGrid(arguments).full.cells(), channels = w.size[1],
                pitch = ceil_div(channels, kLanes) * kLanes, y_pitch = ceil_div(w.size[0], kLanes) * kLanes;
  Scratch scratch(arguments);
  const int64_t x_at = scratch.reserve(pixels * pitch), y_at = scratch.reserve(pixels * y_pitch);
  return [=](const Call& call) {
    prefer_huge_pages(w.data(call), w.numel() * sizeof(Element));
    run_workers(call, scratch.workers(), [&](int64_t worker) {
      const int64_t first = share_start(w.size[0], worker, scratch.workers()),
                    count = share_start(w.size[0], worker + 1, scratch.workers()) - first;
      float *rows = scratch.of(call, worker) + x_at, *factors = scratch.of(call, worker) + y_at;
      stage_pixels(x, x.data<Element>(call), channels, rows, pitch);
      stage_pixels(y, y.data<Element>(call) + first * y.stride[1], count, factors, y_pitch);
      Element* to = w.data<Element>(call) + first * channels;
      for (int64_t k = 0; k < count; ++k, to += channels) {
        const Floats factor = broadcast(factors[k]);
        along_row(channels, [=](int64_t c, auto... lanes) MICONV_LAMBDA {
          Floats sum = factor * load(rows + c);
          for (int64_t i = 1; i < pixels; ++i) sum += factors[i * y_pitch + k] * load(rows + i * pitch + c);
          store(to + c, sum, lanes...);
        });
      }
    });
  };
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["few_pixels"] = gather_step<FewPixelsPlan, FewPixelsWorker>;
  kernels["few_pixels_weights"] = few_pixels_weights;
}
