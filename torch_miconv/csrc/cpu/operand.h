// Where a product finds the source: in place, or in a slab of one of two forms.
#pragma once

#include "cpu/window.h"

namespace miconv {

// As Reading in solvers/cpu/igemm.py.
enum class Reading {
  vectors,  // staged with a plane per vector of channels
  rows,     // staged in the source's own order, since it has too few channels to fill a vector
  in_place,
};

// Offsets are in bytes. `lane_terms` adjacent channels share a lane.
template <int lane_terms>
class Operand {
  using Staged = std::conditional_t<lane_terms == 2, BFloat16, float>;

 public:
  Slab slab;
  Reading reading;
  int64_t plane;  // in floats
  Addressing addressing;

  Operand(const Arguments& arguments, const View& source, const Axes& axes, const BoxGrid& grid,
          int64_t chunk, Scratch& scratch)
      : slab(source, axes, grid.full),
        reading(Reading(arguments.integer("reading"))),
        plane(plane_floats(ceil_div(slab.pixels, reading == Reading::rows ? kLanes : lane_terms))),
        addressing(reading == Reading::in_place ? Addressing::in_place(source, axes) : slab.addressing) {
    int64_t pixel_step = 1, planes = 0;
    if (reading == Reading::vectors) {
      pixel_step = kLanes, channel_step_ = 1, vector_step_ = plane * lane_terms,
      planes = ceil_div(chunk, kLanes);
    } else if (reading == Reading::rows) {
      const bool adjacent = has_adjacent_channels(source);
      pixel_step = adjacent ? chunk : 1, channel_step_ = adjacent ? 1 : plane, planes = chunk;
    } else {
      channel_step_ = source.stride[1];
    }
    if (reading != Reading::vectors) vector_step_ = kLanes * channel_step_;
    addressing.scale(pixel_step * sizeof(Staged));
    slab_at_ = scratch.reserve(planes * plane);
  }

  int64_t channel_offset(int64_t c) const {
    return (c / kLanes * vector_step_ + c % kLanes * channel_step_) * sizeof(Staged);
  }

  float* room(float* scratch) const { return scratch + slab_at_; }

  // Returns the address that the offsets of a box count from.
  const void* read(const Element* data, const Box& box, int64_t channels, float* scratch) const {
    if (reading == Reading::in_place) return reinterpret_cast<const char*>(data) + addressing.at(box);
    if (reading == Reading::rows) {
      slab.stage_rows(data, box, channels, room(scratch), plane);
    } else {
      slab.stage(data, box, channels, kLanes, reinterpret_cast<Staged*>(room(scratch)), plane * lane_terms);
    }
    return room(scratch);
  }

 private:
  int64_t channel_step_ = 0, vector_step_ = 0, slab_at_;
};

}  // namespace miconv
