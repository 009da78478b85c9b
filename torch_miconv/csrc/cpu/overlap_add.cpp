// The second half of a transposed layer. The source holds a patch for each pixel of y, laid out as the
// weights of one of y's channels. Each result is the sum of the patches that cover it.
#include "cpu/gather.h"

namespace miconv {
namespace {

struct OverlapPlan : GatherPlan {
  View w;
  int64_t pitch, sums_at;

  explicit OverlapPlan(const Arguments& arguments)
      : GatherPlan(arguments),
        w(arguments.view("w")),
        pitch(columns.block_vectors * kLanes),
        sums_at(scratch.reserve(grid.full.cells() * filter.phases.size() * pitch)) {}
};

struct OverlapWorker {
  const OverlapPlan& plan;
  const Call& call;
  float* scratch;
  Writer& writer;

  // One axis's share of a term's place among the patches, and of its sum's.
  struct Term {
    int64_t from, to;
  };
  std::vector<Term> terms[3];
  Box listed{};  // the results that `pixels` suit
  std::vector<Pixel> pixels;

  void compute(const Item& item) {
    const Box results = result_box(item.box, plan.axes, plan.output.result);
    if (!results.same_size(std::exchange(listed, results))) list_pixels();
    int64_t image = plan.pitch;
    for (int axis = 2; axis >= 0; image *= results.size[axis-- + 1]) list_terms(item.box, axis, image);
    float* sums = scratch + plan.sums_at;
    std::fill_n(sums, results.size[0] * image, 0.f);
    for (int64_t n = 0; n < results.size[0]; ++n) {
      const float* patches =
          plan.source_channel(call, item.block.first) + (results.first[0] + n) * plan.source.stride[0];
      for (const Term d : terms[0])
        for (const Term h : terms[1])
          add_row(patches + d.from + h.from, item.block.count, sums + n * image + d.to + h.to);
    }
    writer.write(
        {sums, pixels.data(), results.cells(), item.block.count, offset_of(plan.output.result, results)}, 0);
  }

  void list_pixels() {
    pixels.clear();
    for_each_position(listed.size, [&](auto... pixel) {
      pixels.push_back({int64_t(pixels.size()) * plan.pitch, offset_of(plan.output.result, pixel...)});
    });
  }

  void list_terms(const Box& box, int a, int64_t step) {
    const Axis& axis = plan.axes[a];
    terms[a].clear();
    for (int64_t cell = 0; cell < box.size[a + 1]; ++cell) {
      for (int64_t tap = 0; tap < axis.taps(); ++tap) {
        const int64_t from = box.first[a + 1] + cell + axis.shift[tap],
                      to = cell * axis.phases + axis.phase[tap];
        if (from >= 0 && from < plan.source.size[a + 2] && to < listed.size[a + 1])
          terms[a].push_back({from * plan.source.stride[a + 2] + tap * plan.w.stride[a + 2], to * step});
      }
    }
  }

  void add_row(const float* patches, int64_t channels, float* sums) const {
    const int64_t stride = plan.source.stride[1];
    for (const Term term : terms[2]) {
      const float* from = patches + term.from;
      float* to = sums + term.to;
      if (stride == 1)
        along_row(channels, [=](int64_t c, auto... lanes)
                                MICONV_LAMBDA { store(to + c, load(to + c) + load(from + c, lanes...)); });
      else
        for (int64_t c = 0; c < channels; ++c) to[c] += from[c * stride];
    }
  }
};

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  using namespace miconv;
  kernels["overlap_add"] = gather_step<OverlapPlan, OverlapWorker>;
}
