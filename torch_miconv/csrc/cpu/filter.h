// The weights as the inner loops take them. Columns are the result's channels, and lie along the lanes.
//
// The summed channels are cut into chunks. A chunk of one vector of columns is a plane [slot][channel][lane],
// where the slots are the taps sorted by phase and then by shift. Packed whole, the planes are
// [chunk][vector].
#pragma once

#include "cpu/pages.h"
#include "cpu/window.h"

namespace miconv {

class Filter {
 public:
  struct FilterPhase {
    int64_t at[3];
    int64_t first_slot, slots;
  };

  int64_t channels, chunk, chunks;  // that are summed, per group
  int64_t plane;                    // in floats
  std::vector<int64_t> taps;        // the tap in each slot
  std::vector<FilterPhase> phases;  // all of them, in order; some may have no slot

  bool packed;  // whether the run is given packed weights

  Filter(const Arguments& arguments, const Axes& axes)
      : packed(arguments.integer("packed")), w_(arguments.view("w")) {
    const Geometry g = arguments.geometry();
    const bool backward = arguments.integer("backward");
    group_columns_ = (backward ? g.c : g.k) / g.groups;
    channels = (backward ? g.k : g.c) / g.groups;
    chunk = arguments.integer("chunk");
    chunks = ceil_div(channels, chunk);
    group_stride_ = g.k / g.groups * w_.stride[0];
    column_stride_ = group_columns_ == 1 ? group_stride_ : w_.stride[backward];
    channel_stride_ = w_.stride[!backward];
    sort_taps(axes);
    plane = plane_floats(taps.size() * ceil_div(chunk, kTermsPerLane));
  }

  int64_t channels_in(int64_t index) const { return std::min(chunk, channels - index * chunk); }

  // A chunk's planes for some vectors of a block: among the packed weights, or else packed into `room`.
  const float* planes(const Call& call, int64_t index, const ColumnBlocks& columns, const Block& block,
                      int64_t vector, int64_t vectors, float* room) const {
    if (packed) return w_.data<float>(call) + packed_offset(index, columns, block.first_vector + vector);
    const int64_t skipped = vector * columns.lanes;
    pack(call, index, block.first + skipped, std::min(vectors * columns.lanes, block.count - skipped),
         columns.lanes, room);
    return room;
  }

  // What `planes` would read.
  Region region(const Call& call, int64_t index, const ColumnBlocks& columns, const Block& block,
                int64_t vector, int64_t vectors) const {
    const int64_t skipped = vector * columns.lanes,
                  count = std::min(vectors * columns.lanes, block.count - skipped);
    if (packed)
      return {planes(call, index, columns, block, vector, 0, nullptr),
              {ceil_div(count, columns.lanes) * plane},
              {1}};
    return {w_.data<Element>(call) + index * chunk * channel_stride_ + column_offset(block.first + skipped),
            {count, channels_in(index), w_.size[2], w_.size[3], w_.size[4]},
            {column_stride_, channel_stride_, w_.stride[2], w_.stride[3], w_.stride[4]}};
  }

  int64_t packed_offset(int64_t index, const ColumnBlocks& columns, int64_t vector) const {
    return (index * columns.groups * columns.group_vectors + vector) * plane;
  }

  // Packs a chunk of `count` columns, `lanes` to a plane.
  __attribute__((noinline)) void pack(const Call& call, int64_t index, int64_t column, int64_t count,
                                      int lanes, float* to) const {
    const int64_t rows = channels_in(index),
                  slot_floats = ceil_div(rows, kTermsAtOnce) * (kTermsAtOnce / kTermsPerLane) * kLanes;
    if (kTermsAtOnce > kTermsPerLane && rows % kTermsAtOnce)
      std::fill_n(to, ceil_div(count, lanes) * plane, 0.f);
    const Element* w = w_.data<Element>(call) + index * chunk * channel_stride_;
    const auto put = [=, plane = plane](int64_t slot, int64_t channel, int64_t v, Floats values) {
      store_term(to + v * plane + slot * slot_floats + uint64_t(channel) / kTermsPerLane * kLanes, values,
                 channel);
    };
    const int64_t slots = taps.size(), *slot_of = slots_.data();
    if (column_offset(column + count - 1) != column_offset(column) + (count - 1) * column_stride_) {
      gather(w, column, count, lanes, rows, put);
    } else if (adjacent_taps_ && column_stride_ != 1) {
      // A vector at a time, so that few streams are open.
      for (int64_t v = 0; v * lanes < count; ++v) {
        const Element* from = w + column_offset(column) + v * lanes * column_stride_;
        for (int64_t c = 0; c < rows; ++c) {
          read_matrix(
              {from + c * channel_stride_, slots, 1, lanes_of(count - v * lanes, lanes), column_stride_},
              lanes, [=](int64_t tap, int64_t, Floats values) { put(slot_of[tap], c, v, values); });
        }
      }
    } else {
      // Whole squares of adjacent channels are transposed straight into their place.
      const int64_t direct = kTermsPerLane == 1 && channel_stride_ == 1 ? rows - rows % kLanes : 0;
      for (int64_t tap = 0; tap < slots; ++tap) {
        const Element* from = w + column_offset(column) + tap_offsets_[tap];
        for (int64_t v = 0; v * lanes < count; ++v) {
          Floats* square = reinterpret_cast<Floats*>(to + v * plane + slot_of[tap] * slot_floats);
          for (int64_t c = 0; c < direct; c += kLanes)
            load_transposed(from + v * lanes * column_stride_ + c, lanes_of(count - v * lanes, lanes),
                            column_stride_, kLanes, square + c);
        }
        read_matrix({from + direct, rows - direct, channel_stride_, count, column_stride_}, lanes,
                    [=, slot = slot_of[tap]](int64_t c, int64_t v, Floats values) {
                      put(slot, direct + c, v, values);
                    });
      }
    }
  }

 private:
  int64_t column_offset(int64_t column) const {
    return column / group_columns_ * group_stride_ + column % group_columns_ * column_stride_;
  }

  // For columns of several groups that are not evenly spaced.
  template <class Put>
  void gather(const Element* w, int64_t column, int64_t count, int lanes, int64_t rows, Put put) const {
    for (int64_t v = 0; v * lanes < count; ++v) {
      const int columns = lanes_of(count - v * lanes, lanes);
      int64_t offsets[kLanes];
      for (int i = 0; i < columns; ++i) offsets[i] = column_offset(column + v * lanes + i);
      for (int64_t c = 0; c < rows; ++c) {
        for (size_t tap = 0; tap < taps.size(); ++tap) {
          Element gathered[kLanes] = {};
          for (int i = 0; i < columns; ++i)
            gathered[i] = w[offsets[i] + c * channel_stride_ + tap_offsets_[tap]];
          put(slots_[tap], c, v, load(gathered));
        }
      }
    }
  }

  void sort_taps(const Axes& axes) {
    for_each_position({1, axes[0].phases, axes[1].phases, axes[2].phases},
                      [&](int64_t, int64_t d, int64_t h, int64_t w) { phases.push_back({{d, h, w}, 0, 0}); });
    std::vector<int64_t> phase_of;
    for_each_tap(axes, [&](int64_t t, int64_t r, int64_t s) {
      tap_offsets_.push_back(offset_of(w_, 0, t, r, s));
      adjacent_taps_ &= tap_offsets_.back() == int64_t(phase_of.size());
      phase_of.push_back((axes[0].phase[t] * axes[1].phases + axes[1].phase[r]) * axes[2].phases +
                         axes[2].phase[s]);
      ++phases[phase_of.back()].slots;
    });
    const int64_t count = phase_of.size();
    adjacent_taps_ &= count > 1;
    for (size_t i = 1; i < phases.size(); ++i)
      phases[i].first_slot = phases[i - 1].first_slot + phases[i - 1].slots;
    // Backward-data's shifts fall as the taps rise.
    const bool falling =
        std::any_of(axes.begin(), axes.end(), [](const Axis& a) { return a.shift.back() < a.shift[0]; });
    std::vector<int64_t> filled(phases.size());
    taps.resize(count);
    slots_.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t tap = falling ? count - 1 - i : i;
      slots_[tap] = phases[phase_of[tap]].first_slot + filled[phase_of[tap]]++;
      taps[slots_[tap]] = tap;
    }
  }

  View w_;
  int64_t group_columns_, group_stride_, column_stride_, channel_stride_;
  std::vector<int64_t> tap_offsets_, slots_;  // of each tap
  bool adjacent_taps_ = true;
};

// The kernel that packs all the weights, once, for steps that are prepared with `packed`.
inline Step pack_filter(const Arguments& arguments) {
  return [filter = Filter(arguments, axes_of(arguments.geometry(), arguments.integer("backward"))),
          columns = ColumnBlocks(arguments), result = arguments.view("result")](const Call& call) {
    prefer_huge_pages(result.data(call), result.numel() * sizeof(float));
    call.parallel_for(columns.blocks * filter.chunks, 1, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const Block block = columns.at(item / filter.chunks);
        const int64_t chunk = item % filter.chunks;
        float* to = result.data<float>(call) + filter.packed_offset(chunk, columns, block.first_vector);
        std::fill_n(to, ceil_div(block.count, columns.lanes) * filter.plane, 0.f);
        filter.pack(call, chunk, block.first, block.count, columns.lanes, to);
      }
    });
  };
}

}  // namespace miconv
