// Forward and backward-data as one gather, and the staging of what a box of it reads.
//
// Along an axis, cell i yields the results i * phases + phase. Each tap serves one phase, and reads the
// source at i * stride + shift. Forward has one phase. Backward-data has a phase per step of the
// convolution's stride, each a convolution of stride 1 with some of the taps, so it multiplies no inserted
// zero.
#pragma once

#include <array>
#include <numeric>

#include "cpu/prefetch.h"
#include "cpu/schedule.h"

namespace miconv {

struct Axis {
  int64_t stride, phases;
  std::vector<int64_t> shift, phase;  // of each tap

  int64_t taps() const { return shift.size(); }
  int64_t lowest() const { return *std::min_element(shift.begin(), shift.end()); }
  int64_t highest() const { return *std::max_element(shift.begin(), shift.end()); }
};
using Axes = std::array<Axis, 3>;

inline Axes axes_of(const Geometry& g, bool backward) {
  Axes axes;
  for (int a = 0; a < 3; ++a) {
    const int64_t u = g.stride[a];
    axes[a] = {backward ? 1 : u, backward ? u : 1, {}, {}};
    for (int64_t r = 0; r < g.filter[a]; ++r) {
      const int64_t reach = r * g.dilation[a] - g.pad_low[a], phase = backward ? (reach % u + u) % u : 0;
      axes[a].phase.push_back(phase);
      axes[a].shift.push_back(backward ? (phase - reach) / u : reach);
    }
  }
  return axes;
}

// Cells of `size` adjacent positions, each read once.
inline Axis tiled_axis(int64_t size, int64_t stride = 1, int64_t first_shift = 0) {
  Axis axis{stride, stride, std::vector<int64_t>(size), std::vector<int64_t>(size)};
  std::iota(axis.shift.begin(), axis.shift.end(), first_shift);
  return axis;
}

// Cells that are single pixels.
inline Axes pixel_axes() { return {tiled_axis(1), tiled_axis(1), tiled_axis(1)}; }

// Calls visit(t, r, s) for every tap, in the filter's order.
template <class Visit>
void for_each_tap(const Axes& axes, Visit visit) {
  for_each_position({1, axes[0].taps(), axes[1].taps(), axes[2].taps()},
                    [&](int64_t, int64_t t, int64_t r, int64_t s) { visit(t, r, s); });
}

// The positions of the result that a box of cells yields.
inline Box result_box(const Box& cells, const Axes& axes, const View& result) {
  Box box = cells;
  for (int a = 0; a < 3; ++a) {
    box.first[a + 1] *= axes[a].phases;
    box.size[a + 1] = std::min(box.size[a + 1] * axes[a].phases, result.size[a + 2] - box.first[a + 1]);
  }
  return box;
}

MICONV_INLINE int64_t offset_of(const View& view, int64_t n, int64_t d, int64_t h, int64_t w) {
  return n * view.stride[0] + d * view.stride[2] + h * view.stride[3] + w * view.stride[4];
}

inline int64_t offset_of(const View& view, const Box& box) {
  return offset_of(view, box.first[0], box.first[1], box.first[2], box.first[3]);
}

inline bool has_adjacent_channels(const View& view) { return view.stride[1] == 1 || view.size[1] == 1; }

// Where the pixels of a box lie: cell i of an axis adds i * cell[axis] to the offset of a tap.
struct Addressing {
  int64_t cell[4];
  std::vector<int64_t> taps;  // in the filter's order

  MICONV_INLINE int64_t at(int64_t n, int64_t d, int64_t h, int64_t w) const {
    return n * cell[0] + d * cell[1] + h * cell[2] + w * cell[3];
  }
  MICONV_INLINE int64_t at(const Box& box) const {
    return at(box.first[0], box.first[1], box.first[2], box.first[3]);
  }

  void scale(int64_t factor) {
    for (int64_t& step : cell) step *= factor;
    for (int64_t& offset : taps) offset *= factor;
  }

  // In the source itself, in elements. The planner sees to it that these products cannot overflow.
  static Addressing in_place(const View& source, const Axes& axes) {
    Addressing result{{source.stride[0]}, {}};
    for (int a = 0; a < 3; ++a) result.cell[a + 1] = axes[a].stride * source.stride[a + 2];
    for_each_tap(axes, [&](int64_t t, int64_t r, int64_t s) {
      result.taps.push_back(offset_of(source, 0, axes[0].shift[t], axes[1].shift[r], axes[2].shift[s]));
    });
    return result;
  }
};

// A copy of the source pixels that a box reads, with the padding written out. Each vector of channels has a
// plane of its own, whatever the source's layout and type.
class Slab {
 public:
  int64_t pixels = 1;     // of a full box
  Addressing addressing;  // in pixels

  // With `adjacent`, the cells of a row are adjacent pixels whatever the stride.
  Slab(const View& source, const Axes& axes, const Box& full, bool adjacent = false) : source_(source) {
    std::vector<int64_t> tap_offsets[3];
    for (int a = 2; a >= 0; --a) {
      const Axis& axis = axes[a];
      const int64_t cells = full.size[a + 1], lowest = axis.lowest(), reach = axis.highest() - lowest + 1;
      // Where the taps or the cells lie far apart, one segment per tap is shorter than the range that they
      // span.
      const int64_t step = adjacent && a == 2 ? axis.stride : 1, segments = std::min(step, reach);
      Line& line = lines_[a];
      line = {{}, axis.stride, step, cells > 1 ? axis.stride / step : 1, ceil_div(reach, step)};
      const bool by_tap = ceil_div(cells * axis.taps() + 1, segments) <= line.length(cells);
      if (by_tap) line = {axis.shift, axis.stride, axis.stride, 1, 1};
      for (int64_t i = 0; !by_tap && i < segments; ++i) line.origins.push_back(lowest + i);
      line.pitch = pixels;
      line.segment_pitch = line.length(cells) * pixels;
      for (int64_t r = 0; r < axis.taps(); ++r) {
        const int64_t at = axis.shift[r] - lowest;
        tap_offsets[a].push_back(by_tap ? r * line.segment_pitch
                                        : at % step * line.segment_pitch + at / step * pixels);
      }
      addressing.cell[a + 1] = line.cell_step * pixels;
      pixels = line.origins.size() * line.segment_pitch;
    }
    addressing.cell[0] = pixels;
    pixels *= full.size[0];
    for_each_tap(axes, [&](int64_t t, int64_t r, int64_t s) {
      addressing.taps.push_back(tap_offsets[0][t] + tap_offsets[1][r] + tap_offsets[2][s]);
    });
  }

  // Calls put(pixel, vector, values) for `channels` channels from `data` on, `lanes` to a vector.
  template <class Put>
  MICONV_INLINE void read(const Element* data, const Box& box, int64_t channels, int lanes, Put put) const {
    // Both orders follow the source's memory, unless its planes are so small that the order does not matter.
    const int64_t at_once = has_adjacent_channels(source_) || source_.stride[1] <= 64 ? channels : lanes;
    const int64_t channel_stride = source_.stride[1];
    for (int64_t first = 0, vector = 0; first < channels; first += at_once, ++vector) {
      const int64_t count = std::min(at_once, channels - first),
                    vectors = count > lanes ? ceil_div(count, lanes) : 1;
      const auto pad = [=](int64_t begin, int64_t end) MICONV_LAMBDA {
        for (int64_t pixel = begin; pixel < end; ++pixel)
          for (int64_t v = 0; v < vectors; ++v) put(pixel, vector + v, Floats{});
      };
      for_each_run(box, [=](const Run run) {
        pad(run.pixel, run.pixel + run.begin);
        read_matrix({data + first * channel_stride + run.offset, run.end - run.begin, run.stride, count,
                     channel_stride},
                    lanes,
                    [put, pixel = run.pixel + run.begin, vector](int64_t row, int64_t v, Floats values) {
                      put(pixel + row, vector + v, values);
                    });
        pad(run.pixel + run.end, run.pixel + run.length);
      });
    }
  }

  // Stages planes of one vector per pixel.
  template <class T>
  __attribute__((noinline)) void stage(const Element* data, const Box& box, int64_t channels, int lanes,
                                       T* to, int64_t plane) const {
    read(data, box, channels, lanes,
         [=](int64_t pixel, int64_t v, Floats values) { store(to + v * plane + pixel * kLanes, values); });
  }

  // Copies a channels-last source unconverted, with a plane for each `width` channels. Zeros fill the last.
  template <int64_t width>
  __attribute__((noinline)) void copy(const Element* data, const Box& box, int64_t channels, Element* to,
                                      int64_t plane) const {
    constexpr int64_t kBytes = width * sizeof(Element);
    const int64_t whole = channels / width, rest = channels % width;
    for_each_run(box, [&](const Run run) {
      for (int64_t i = 0; i < run.length; ++i) {
        Element* room = to + (run.pixel + i) * width;
        if (i < run.begin || i >= run.end) {
          for (int64_t v = 0; v < whole + (rest > 0); ++v) memset(room + v * plane, 0, kBytes);
          continue;
        }
        const Element* from = data + run.offset + (i - run.begin) * run.stride;
        for (int64_t v = 0, count = whole, step = plane; v < count; ++v, room += step, from += width)
          memcpy(room, from, kBytes);
        for (int64_t c = 0; rest && c < width; c += kLanes)
          store(room + c, c < rest ? load(from + c, lanes_of(rest - c)) : Floats{});
      }
    });
  }

  // Stages a source whose rows have no gaps as it lies: in one plane, or in one per channel if those lie
  // apart.
  __attribute__((noinline)) void stage_rows(const Element* data, const Box& box, int64_t channels, float* to,
                                            int64_t plane) const {
    const int64_t width = has_adjacent_channels(source_) ? channels : 1;
    const int64_t channel_stride = source_.stride[1];
    for_each_run(box, [=](const Run run) {
      for (int64_t c = 0; c < channels; c += width) {
        float* row = to + c * plane + run.pixel * width;
        const Element* from = data + c * channel_stride + run.offset;
        const int64_t begin = run.begin * width, end = run.end * width;
        const auto pad = [](float* first, int64_t count) MICONV_LAMBDA {
          along_row(count,
                    [=](int64_t i, auto... lanes) MICONV_LAMBDA { store(first + i, Floats{}, lanes...); });
        };
        pad(row, begin);
        along_row(end - begin, [=](int64_t i, auto... lanes) MICONV_LAMBDA {
          store(row + begin + i, load(from + i, lanes...), lanes...);
        });
        pad(row + end, run.length * width - end);
      }
    });
  }

  // Stages a plane of floats for each channel. Each needs a vector's room after its last pixel. The padding
  // is still there if the room was last used for the same box.
  __attribute__((noinline)) void stage_planes(const Element* data, const Box& box, int64_t channels,
                                              float* to, int64_t plane, bool pads = true) const {
    const int64_t channel_stride = source_.stride[1];
    for_each_run(box, [=](const Run run) {
      const auto pad = [&](int64_t begin, int64_t end) MICONV_LAMBDA {
        for (int64_t i = begin; pads && i < end; i += kLanes)
          for (int64_t c = 0; c < channels; ++c) store(to + c * plane + run.pixel + i, Floats{});
      };
      pad(0, run.begin);
      const int64_t count = run.end - run.begin;
      const Element* from = data + run.offset;
      float* row = to + run.pixel + run.begin;
      if (run.stride == 1) {
        along_channels(channels, from, channel_stride, row, plane,
                       [=](const Element* line, float* copy) MICONV_LAMBDA {
                         along_row(count, [=](int64_t i, auto... lanes)
                                              MICONV_LAMBDA { store(copy + i, load(line + i, lanes...)); });
                       });
      } else if (run.stride == 2) {
        along_channels(channels, from, channel_stride, row, plane,
                       [=](const Element* line, float* copy)
                           MICONV_LAMBDA { copy_evens(line, count, copy); });
      } else if (channels > 1 && channel_stride == 1) {
        for (int64_t i = 0; i < count; i += kLanes) {
          for (int64_t c = 0; c < channels; c += kLanes) {
            Floats square[kLanes];
            const int rows = lanes_of(channels - c);
            load_transposed(from + i * run.stride + c, lanes_of(count - i), run.stride, rows, square);
            for (int j = 0; j < rows; ++j) store(row + (c + j) * plane + i, square[j]);
          }
        }
      } else {
        along_channels(channels, from, channel_stride, row, plane,
                       [=](const Element* line, float* copy) MICONV_LAMBDA {
#pragma GCC unroll 4
                         for (int64_t i = 0; i < count; ++i) copy[i] = widen(line[i * run.stride]);
                         store(copy + count, Floats{});
                       });
      }
      pad(run.end, run.length);
    });
  }

  // What a box reads, unless that lies in several segments.
  Region region(const Element* data, const Box& box, int64_t channels) const {
    int64_t sizes[5] = {box.size[0], channels}, strides[5] = {source_.stride[0], source_.stride[1]};
    int64_t offset = box.first[0] * source_.stride[0];
    for (int a = 0; a < 3; ++a) {
      const Line& line = lines_[a];
      const int64_t start = box.first[a + 1] * line.stride + line.origins[0],
                    first = std::max<int64_t>(start, 0);
      const int64_t end =
          std::min(start + (line.length(box.size[a + 1]) - 1) * line.step + 1, source_.size[a + 2]);
      if (line.origins.size() > 1 || end <= first) return {};
      offset += first * source_.stride[a + 2];
      sizes[a + 2] = line.step == 1 ? end - first : ceil_div(end - first, line.step);
      strides[a + 2] = sizes[a + 2] > 1 ? line.step * source_.stride[a + 2] : 0;
    }
    return {data + offset, sizes, strides};
  }

 private:
  // One axis of the slab. Entry i of a segment is the source's position first cell * stride + origin + i *
  // step.
  struct Line {
    std::vector<int64_t> origins;
    int64_t stride, step, cell_step, reach, pitch = 0, segment_pitch = 0;

    int64_t length(int64_t cells) const { return (cells - 1) * cell_step + reach; }
  };

  // A segment along the width. Its entries from `begin` to `end` lie inside the source, the first at
  // `offset`.
  struct Run {
    int64_t pixel, length, begin, end, offset, stride;
  };

  template <class Copy>
  static MICONV_INLINE void along_channels(int64_t channels, const Element* from, int64_t stride, float* to,
                                           int64_t plane, Copy copy) {
    for (; channels > 0; --channels, from += stride, to += plane) copy(from, to);
  }

  // Fills the last vector up with zeros.
  static MICONV_INLINE void copy_evens(const Element* from, int64_t count, float* to) {
    constexpr std::make_integer_sequence<int, kLanes> lanes{};
    int64_t left = 2 * count - 1;
    for (; left >= 2 * kLanes; left -= 2 * kLanes, from += 2 * kLanes, to += kLanes)
      store(to, even_lanes(load(from), load(from + kLanes), lanes));
    if (left <= 0) return;
    const Floats high = left > kLanes ? load(from + kLanes, int(left - kLanes)) : Floats{};
    store(to, even_lanes(load(from, lanes_of(left)), high, lanes));
  }

  // Calls visit(pixel, source offset or -1) for each entry along the depth or the height.
  template <class Visit>
  MICONV_INLINE void for_each_entry(int a, const Box& box, int64_t pixel, int64_t offset, Visit visit) const {
    const Line& line = lines_[a];
    for (size_t segment = 0; segment < line.origins.size(); ++segment) {
      for (int64_t i = 0; i < line.length(box.size[a + 1]); ++i) {
        const int64_t at = box.first[a + 1] * line.stride + line.origins[segment] + i * line.step;
        const bool inside = offset >= 0 && at >= 0 && at < source_.size[a + 2];
        visit(pixel + segment * line.segment_pitch + i * line.pitch,
              inside ? offset + at * source_.stride[a + 2] : -1);
      }
    }
  }

  template <class Visit>
  MICONV_INLINE void for_each_run(const Box& box, Visit visit) const {
    const Line& line = lines_[2];
    const int64_t length = line.length(box.size[3]);
    // A segment's entries lie inside the source in every row or in none.
    const auto bounds = [&](size_t segment) {
      const int64_t start = box.first[3] * line.stride + line.origins[segment];
      const auto entries_below = [&](int64_t at) {
        return std::clamp<int64_t>(line.step == 1 ? at - start : ceil_div(at - start, line.step), 0, length);
      };
      Run run{int64_t(segment) * line.segment_pitch, length, entries_below(0),
              entries_below(source_.size[4]),        0,      0};
      if (run.end > run.begin) run.offset = (start + run.begin * line.step) * source_.stride[4];
      run.stride = run.end > run.begin + 1 ? line.step * source_.stride[4] : 1;
      return run;
    };
    constexpr size_t kKept = 8;
    const size_t segments = line.origins.size();
    Run kept[kKept];
    for (size_t segment = 0; segment < std::min(segments, kKept); ++segment) kept[segment] = bounds(segment);
    const auto row = [&](int64_t pixel, int64_t offset) {
      for (size_t segment = 0; segment < segments; ++segment) {
        Run run = segment < kKept ? kept[segment] : bounds(segment);
        run.pixel += pixel;
        offset < 0 ? run.end = run.begin, run.offset = 0 : run.offset += offset;
        visit(run);
      }
    };
    for (int64_t n = 0; n < box.size[0]; ++n) {
      for_each_entry(0, box, n * addressing.cell[0], (box.first[0] + n) * source_.stride[0],
                     [&](int64_t pixel, int64_t offset) { for_each_entry(1, box, pixel, offset, row); });
    }
  }

  View source_;
  Line lines_[3];
};

}  // namespace miconv
