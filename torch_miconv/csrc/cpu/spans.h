// The cells of a box, for a kernel that can load only kLanes adjacent pixels of a slab. A span is such a
// load. It may run on into the next row, and then also takes in pixels that are no cell, whose sums nobody
// reads.
#pragma once

#include "cpu/gather.h"

namespace miconv {

class Spans {
 public:
  std::vector<int64_t> starts;  // each span's first pixel

  // The box's sums will be [phase][span][pixel], with room for `phase_pixels` in a phase and `pitch` floats
  // for a pixel. With `by_rows`, only the first result of each row is listed.
  void cover(const Box& cells, const GatherPlan& plan, const Slab& slab, int64_t phase_pixels, int64_t pitch,
             bool by_rows = false) {
    const Axes& axes = plan.axes;
    const Box box = result_box(cells, axes, plan.output.result);
    offset_ = offset_of(plan.output.result, box);
    if (box.same_size(results_)) return;
    // Whole boxes alternate with those at the edges, so the lists of a few other sizes are kept.
    const auto found = std::find_if(std::begin(others_), std::end(others_),
                                    [&](const Lists& lists) { return box.same_size(lists.results); });
    Lists& other = found == std::end(others_) ? others_[replaced_++ % std::size(others_)] : *found;
    std::swap(results_, other.results), std::swap(starts, other.starts), std::swap(pixels_, other.pixels);
    if (box.same_size(std::exchange(results_, box))) return;
    const std::vector<int64_t> firsts = place_rows(cells, slab);
    const int64_t width = by_rows ? 1 : box.size[3], phases = axes[2].phases,
                  step = plan.output.result.stride[4];
    pixels_.resize(box.size[0] * box.size[1] * box.size[2] * width);
    Pixel* row = pixels_.data();
    for_each_position(
        {1, box.size[0], box.size[1], box.size[2]}, [&](int64_t, int64_t n, int64_t d, int64_t h) {
          const int64_t place =
              firsts[(n * cells.size[1] + d / axes[0].phases) * cells.size[2] + h / axes[1].phases] +
              (d % axes[0].phases * axes[1].phases + h % axes[1].phases) * phases * phase_pixels;
          const int64_t offset = offset_of(plan.output.result, n, d, h, 0);
          for (int64_t phase = 0; phase < std::min(phases, width); ++phase) {
            for (int64_t w = phase, at = (place + phase * phase_pixels) * pitch; w < width;
                 w += phases, at += pitch)
              row[w] = {at, offset + w * step};
          }
          row += width;
        });
  }

  int64_t row_length() const { return results_.size[3]; }

  PixelSums sums(const float* data, int64_t channels) const {
    return {data, pixels_.data(), int64_t(pixels_.size()), channels, offset_};
  }

 private:
  // Lists the spans, and returns where each row's first cell lies among their pixels.
  std::vector<int64_t> place_rows(const Box& cells, const Slab& slab) {
    std::vector<int64_t> firsts;
    starts.clear();
    for_each_position({1, cells.size[0], cells.size[1], cells.size[2]},
                      [&](int64_t, int64_t n, int64_t d, int64_t h) {
                        const int64_t row = slab.addressing.at(n, d, h, 0);
                        if (starts.empty() || row >= starts.back() + kLanes) starts.push_back(row);
                        firsts.push_back((starts.size() - 1) * kLanes + row - starts.back());
                        while (starts.back() + kLanes < row + cells.size[3])
                          starts.push_back(starts.back() + kLanes);
                      });
    return firsts;
  }

  Box results_{};
  int64_t offset_ = 0;
  std::vector<Pixel> pixels_;  // in the result's order
  struct Lists {
    Box results{};
    std::vector<int64_t> starts;
    std::vector<Pixel> pixels;
  } others_[3];
  size_t replaced_ = 0;
};

}  // namespace miconv
