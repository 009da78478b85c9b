// Forward and backward-data in bfloat16 on AMX. As in igemm.cpp, rows are pixels and steps are taps and
// channels. The source is staged with a plane for each 32 channels, so that a span of it is a tile.
#define MICONV_AMX
#include "cpu/amx_gemm.h"
#include "cpu/spans.h"

namespace miconv {
namespace {

// Sizes and strides are in floats.
struct AmxPlan : GatherPlan {
  Slab slab;
  bool keep;  // whether a worker packs its block's weights once, or each panel anew for every box
  int64_t plane, phase_pixels, panel_sums;
  std::vector<int64_t> steps[2];  // of a whole chunk and of the last one
  int64_t slab_at, weights_at, sums_at;

  explicit AmxPlan(const Arguments& arguments)
      : GatherPlan(arguments),
        slab(source, axes, grid.full, true),
        keep(arguments.integer("keep")),
        plane(plane_floats(slab.pixels + kLanes)),
        phase_pixels(arguments.integer("spans") * kLanes) {
    for (int last = 0; last < 2; ++last) {
      for (int64_t tap : filter.taps) {
        for (int64_t c = 0; c < filter.channels_in(last ? filter.chunks - 1 : 0); c += kTermsAtOnce)
          steps[last].push_back(c / kTermsAtOnce * plane + slab.addressing.taps[tap] * kLanes);
      }
    }
    const int64_t box_sums = filter.phases.size() * phase_pixels * kPanelColumns;
    panel_sums = filter.chunks > 1 ? box_sums : 0;  // with one chunk the panels take turns in the same room
    slab_at = scratch.reserve(filter.chunk / kTermsAtOnce * plane);
    weights_at = scratch.reserve((keep ? filter.chunks * columns.block_vectors : 2) * filter.plane);
    sums_at = scratch.reserve(box_sums + (ceil_div(columns.block_vectors, 2) - 1) * panel_sums);
  }
};

struct AmxWorker {
  const AmxPlan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  TileScope tiles{};
  Spans spans;

  void compute(const Item& item) {
    const Filter& filter = plan.filter;
    const Block& block = item.block;
    spans.cover(item.box, plan, plan.slab, plan.phase_pixels, kPanelColumns);
    for (int64_t chunk = 0; chunk < filter.chunks; ++chunk) {
      stage(plan.source_channel(call, block.group * filter.channels + chunk * filter.chunk), item.box,
            filter.channels_in(chunk));
      for (int64_t column = 0; column < block.count; column += kPanelColumns) {
        const int64_t columns = std::min(kPanelColumns, block.count - column), vector = column / kLanes,
                      width = ceil_div(columns, kLanes);
        float* room = scratch + plan.weights_at +
                      plan.keep * (chunk * plan.columns.block_vectors + vector) * filter.plane;
        const float* weights = plan.keep && !item.fresh && !filter.packed
                                   ? room
                                   : filter.planes(call, chunk, plan.columns, block, vector, width, room);
        float* sums = scratch + plan.sums_at + vector / 2 * plan.panel_sums;
        multiply(chunk, weights, width, sums);
        if (chunk == filter.chunks - 1) writer.write(spans.sums(sums, columns), column);
      }
    }
  }

  __attribute__((noinline)) void stage(const Element* data, const Box& box, int64_t channels) const {
    Element* slab = reinterpret_cast<Element*>(scratch + plan.slab_at);
    const int64_t plane = 2 * plan.plane, vectors = ceil_div(channels, kLanes);
    if (has_adjacent_channels(plan.source))
      return plan.slab.copy<kTermsAtOnce>(data, box, channels, slab, plane);
    const auto put = [=](int64_t pixel, uint64_t v, Floats values) {
      store(slab + v / 2 * plane + (2 * pixel + v % 2) * kLanes, values);
    };
    plan.slab.read(data, box, channels, kLanes, put);
    for (int64_t pixel = 0; vectors % 2 && pixel < plan.slab.pixels; ++pixel) put(pixel, vectors, Floats{});
  }

  void multiply(int64_t chunk, const float* weights, int64_t width, float* sums) const {
    const int64_t slot_steps = ceil_div(plan.filter.channels_in(chunk), kTermsAtOnce),
                  count = spans.starts.size();
    const float* slab = scratch + plan.slab_at;
    for (const Filter::FilterPhase& phase : plan.filter.phases) {
      const int64_t first = phase.first_slot * slot_steps;
      for (int64_t span = 0; span < count; span += 2) {
        const int64_t height = std::min<int64_t>(2, count - span);
        const TileProduct product{
            {slab + spans.starts[span] * kLanes, slab + spans.starts[span + height - 1] * kLanes},
            plan.steps[chunk == plan.filter.chunks - 1].data() + first,
            phase.slots * slot_steps,
            weights + first * kTileFloats,
            plan.filter.plane};
        alignas(kVectorBytes) float part[4 * kTileFloats];
        float* total = sums + span * kLanes * kPanelColumns;
        product.multiply(height, width, chunk ? part : total);
        if (chunk) add_rows(total, part, height * kLanes, width);
      }
      sums += plan.phase_pixels * kPanelColumns;
    }
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["amx"] = gather_step<AmxPlan, AmxWorker>;
  kernels["pack_filter"] = pack_filter;
}
