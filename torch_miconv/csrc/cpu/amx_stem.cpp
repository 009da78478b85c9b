// Forward in bfloat16 on AMX, for so few channels that a whole row of the filter fits in one step of the sum.
// Each row of the source is unfolded: a cell's entry holds its channels under every tap along the width.
#define MICONV_AMX
#include "cpu/amx_gemm.h"
#include "cpu/spans.h"

namespace miconv {
namespace {

Axes without_width(Axes axes) { return axes[2] = tiled_axis(1), axes; }

// Sizes and strides are in floats.
struct AmxStemPlan : GatherPlan {
  View w;
  Slab slab, unfolded;  // of the second, only the layout is used
  std::vector<int64_t> steps;
  int64_t weights_plane, box_pixels, slab_at, unfolded_at, weights_at, sums_at;

  explicit AmxStemPlan(const Arguments& arguments)
      : GatherPlan(arguments),
        w(arguments.view("w")),
        slab(source, axes, grid.full),
        unfolded(source, without_width(axes), grid.full),
        weights_plane(unfolded.addressing.taps.size() * kTileFloats),
        box_pixels(arguments.integer("spans") * kLanes),
        slab_at(scratch.reserve(slab.pixels * kLanes / 2)),
        unfolded_at(scratch.reserve((unfolded.pixels + kLanes) * kLanes)),
        weights_at(scratch.reserve(columns.block_vectors * weights_plane)),
        sums_at(scratch.reserve(box_pixels * kPanelColumns)) {
    for (int64_t tap : unfolded.addressing.taps) steps.push_back(tap * kLanes);
  }
};

struct AmxStemWorker {
  const AmxStemPlan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  TileScope tiles{};
  Spans spans;

  void compute(const Item& item) {
    const Block& block = item.block;
    if (item.fresh) pack(block);
    spans.cover(item.box, plan, plan.unfolded, plan.box_pixels, kPanelColumns);
    plan.slab.stage(plan.source_channel(call, block.group * plan.filter.channels), item.box,
                    plan.filter.channels, kLanes, elements(plan.slab_at), 0);
    unfold();
    const float* rows = scratch + plan.unfolded_at;
    float* sums = scratch + plan.sums_at;
    for (int64_t column = 0, count = spans.starts.size(); column < block.count; column += kPanelColumns) {
      const int64_t columns = std::min(kPanelColumns, block.count - column);
      for (int64_t span = 0; span < count; span += 2) {
        const int64_t height = std::min<int64_t>(2, count - span);
        const TileProduct product{
            {rows + spans.starts[span] * kLanes, rows + spans.starts[span + height - 1] * kLanes},
            plan.steps.data(),
            int64_t(plan.steps.size()),
            scratch + plan.weights_at + column / kLanes * plan.weights_plane,
            plan.weights_plane};
        product.multiply(height, ceil_div(columns, kLanes), sums + span * kLanes * kPanelColumns);
      }
      writer.write(spans.sums(sums, columns), column);
    }
  }

  Element* elements(int64_t at) const { return reinterpret_cast<Element*>(scratch + at); }

  void pack(const Block& block) const {
    const View& w = plan.w;
    Element* packed = elements(plan.weights_at);
    std::fill_n(packed, 2 * ceil_div(block.count, kLanes) * plan.weights_plane, Element{});
    for (int64_t column = 0; column < block.count; ++column) {
      const Element* from = w.data<Element>(call) + (block.first + column) * w.stride[0];
      Element* to = packed + 2 * (column / kLanes * plan.weights_plane + column % kLanes);
      for_each_position(
          {w.size[2], w.size[3], w.size[4], w.size[1]}, [&](int64_t t, int64_t r, int64_t s, int64_t c) {
            const uint64_t term = (t * w.size[3] + r) * kTermsAtOnce + s * w.size[1] + c;
            to[term / 2 * 2 * kLanes + term % 2] = from[offset_of(w, 0, t, r, s) + c * w.stride[1]];
          });
    }
  }

  // A staged pixel ends in zeros, which the next tap or the next entry overwrites.
  __attribute__((noinline)) void unfold() const {
    const int64_t cells = plan.grid.full.size[3], rows = plan.unfolded.pixels / cells,
                  row_pixels = plan.slab.pixels / rows, step = plan.slab.addressing.cell[3],
                  channels = plan.filter.channels, taps = plan.axes[2].taps(),
                  *offsets = plan.slab.addressing.taps.data();
    const Element* slab = elements(plan.slab_at);
    Element* to = elements(plan.unfolded_at);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t cell = 0; cell < cells; ++cell, to += kTermsAtOnce) {
        const Element* from = slab + (row * row_pixels + cell * step) * kLanes;
        memset(to + kLanes, 0, kLanes * sizeof(Element));
        for (int64_t s = 0; s < taps; ++s)
          memcpy(to + s * channels, from + offsets[s] * kLanes, kLanes * sizeof(Element));
      }
    }
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["amx_stem"] = gather_step<AmxStemPlan, AmxStemWorker>;
}
