// One spatial axis of forward or backward-data, as a gather from the first operand.
//
// With stride u, backward-data falls into u phases. The result's pixels of one phase, i * u + phase, all meet
// the same subset of the filter's taps. Forward has one phase.
#pragma once

#include <numeric>

#include "common/kernel.h"
#include "gpu/common/divisor.h"

namespace miconv {

// Position i of the phase reads the source at origin + i * position_step + j * source_step, through filter
// tap first_tap + j * tap_step, for j < taps.
struct Phase {
  int index, taps, first_tap, origin;
};

struct AxisWalk {
  Divisor phases, positions;  // `positions` of the longest phase
  int source_size, result_size, filter, dilation, pad;
  int position_step, source_step, tap_step;
  bool backward;

  AxisWalk() = default;
  AxisWalk(const Geometry& g, int axis, bool backward_data)
      : phases(backward_data ? g.stride[axis] : 1),
        source_size(int(backward_data ? g.output[axis] : g.input[axis])),
        result_size(int(backward_data ? g.input[axis] : g.output[axis])),
        filter(int(g.filter[axis])),
        dilation(int(g.dilation[axis])),
        pad(int(g.pad_low[axis])),
        backward(backward_data) {
    const int stride = int(g.stride[axis]), common = std::gcd(stride, dilation);
    positions = Divisor(ceil_div(result_size, phases.value));
    position_step = backward ? 1 : stride;
    source_step = backward ? dilation / common : dilation;
    tap_step = backward ? -stride / common : 1;
  }

  // Takes this axis's digit off a phase number that spans all axes.
  MICONV_INLINE Phase peel_phase(int& number) const {
    const int index = phases.peel(number);
    if (!backward) return {0, filter, 0, -pad};
    for (int tap = filter - 1; tap >= 0 && tap >= filter + tap_step; --tap) {
      const int scaled = index + pad - tap * dilation;
      if (scaled % phases.value == 0) return {index, tap / -tap_step + 1, tap, scaled / phases.value};
    }
    return {index, 0, 0, 0};
  }

  MICONV_INLINE bool reads(int source) const { return unsigned(source) < unsigned(source_size); }
};

}  // namespace miconv
