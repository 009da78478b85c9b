// Where a pixel's window lies in the tensor that is gathered, and which of its taps fall inside that tensor.
//
// Offsets count copies, of 4 to 16 bytes, modulo 2^32. A window's offset and a tap's simply add. So do their
// `bounds`, which have two bit fields for each axis: the tap's distance past the first tap inside, and short
// of the last. Each field's top bit stays set unless that distance is negative, so one test covers all axes.
#pragma once

#include "gpu/common/axis_walk.h"
#include "gpu/mma/panel.h"

namespace miconv::mma {

struct alignas(8) Window {
  uint32_t offset, bounds;  // the latter is 0 if no tap is inside
};

// A copy's place in the sum over taps and channels.
struct Tap {
  int index[3], copy;
  bool exists;
};

// What the copies of all windows have in common at one tap.
template <int kCopyBytes>
struct TapReader {
  const char* tensor;
  uint32_t offset, bounds, top_bits;

  MICONV_INLINE Source operator()(Window window) const {
    return {tensor + uint64_t(window.offset + offset) * kCopyBytes,
            (~(window.bounds + bounds) & top_bits) == 0};
  }
};

// The stride of an axis of size 1 may be anything.
inline uint32_t stride_in_copies(const View& view, int axis, int run) {
  return view.size[axis] > 1 ? uint32_t(view.stride[axis] / run) : 0;
}

constexpr int kMostPhases = 16;  // along one axis, as in igemm_mma.py

// One phase of one axis; see axis_walk.h.
struct PhaseTaps {
  Divisor taps;
  int count = 0, first = 0, origin = 0;
};

// The phase along each axis, as digits to the base kMostPhases.
struct Phases {
  uint32_t digits;

  MICONV_INLINE int along(int axis) const { return (digits >> 4 * axis) % kMostPhases; }
};

template <bool kBackward>
struct WindowWalk {
  AxisWalk axes[3];
  PhaseTaps table[3][kBackward ? kMostPhases : 1];
  Divisor source_steps[3], copies_per_tap;
  uint32_t sample_stride, strides[3], tap_strides[3];
  uint32_t past_first[3], short_of_last[3];  // the lowest bit of each field
  uint32_t top_bits = 0, last_top_bit;
  int first_axis = 3;  // along the axes before it, windows simply follow each other as samples do
  int positions;       // of a phase, through the batch

  // `run` elements make a copy, and a tap has `channels`. A `pitch` says that each window is the next pixel.
  WindowWalk(const Geometry& g, const View& source, int run, int64_t channels, int64_t pitch)
      : copies_per_tap(ceil_div(channels, run)),
        sample_stride(pitch ? uint32_t(pitch / run) : stride_in_copies(source, 0, run)),
        positions(int(g.n)) {
    uint32_t bit = 1;
    for (int i = 0; i < 3; ++i) {
      const AxisWalk& axis = axes[i] = AxisWalk(g, i, kBackward);
      positions *= axis.positions.value;
      const bool trivial = g.input[i] * g.filter[i] * g.output[i] * g.stride[i] == 1 && axis.pad == 0;
      if (!pitch && !trivial) first_axis = std::min(first_axis, i);
      source_steps[i] = Divisor(axis.source_step);
      strides[i] = stride_in_copies(source, 2 + i, run), tap_strides[i] = strides[i] * axis.source_step;
      const int period = std::abs(axis.tap_step), stride = axis.phases.value;
      if (!kBackward) table[i][0] = {Divisor(axis.filter), axis.filter, 0, -axis.pad};
      for (int tap = std::max(axis.filter - period, 0); kBackward && tap < axis.filter; ++tap) {
        const int shift = tap * axis.dilation - axis.pad, phase = (shift % stride + stride) % stride;
        table[i][phase] = {Divisor(tap / period + 1), tap / period + 1, tap, (phase - shift) / stride};
      }
      for (uint32_t* field : {&past_first[i], &short_of_last[i]}) {
        *field = bit;
        bit <<= Divisor(ceil_div(axis.filter, period)).shift;
        top_bits |= last_top_bit = bit;
        bit <<= 1;
      }
    }
  }

  MICONV_INLINE Phases phases(int number) const {
    if (!kBackward) return {};
    const uint32_t width = axes[2].phases.peel(number), height = axes[1].phases.peel(number);
    return {(width * kMostPhases + height) * kMostPhases + number};
  }

  MICONV_INLINE const PhaseTaps& along(const Phases& phases, int axis) const {
    return table[axis][kBackward ? phases.along(axis) : 0];
  }

  MICONV_INLINE int taps(const Phases& phases) const {
    return along(phases, 0).count * along(phases, 1).count * along(phases, 2).count;
  }

  // Of a position in the phase.
  MICONV_INLINE Window window(const Phases& phases, int position) const {
    uint32_t offset = 0, bounds = top_bits;
    bool meets = position < positions;
#pragma unroll 1
    for (int i = 2; i >= first_axis; --i) {
      const AxisWalk& axis = axes[i];
      const int corner = axis.positions.peel(position) * axis.position_step + along(phases, i).origin;
      const int room = axis.source_size - 1 - corner;
      const int first = source_steps[i].quotient(max(-corner, 0) + axis.source_step - 1);
      const int last = min(source_steps[i].quotient(max(room, 0)), along(phases, i).count - 1);
      meets &= room >= 0 && first <= last;
      offset += corner * strides[i];
      bounds += last * short_of_last[i] - first * past_first[i];
    }
    return {offset + position * sample_stride, meets ? bounds : 0};
  }

  // Its pixel in the result, numbered through the batch; -1 if there is none.
  MICONV_INLINE int pixel(const Phases& phases, int position) const {
    uint32_t number = 0, plane = 1;
    bool exists = position < positions;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const int at = axes[i].positions.peel(position) * axes[i].phases.value + phases.along(i);
      exists &= at < axes[i].result_size;
      number += at * plane;
      plane *= axes[i].result_size;
    }
    return exists ? int(number + position * plane) : -1;
  }

  MICONV_INLINE Tap tap(const Phases& phases, int copy) const {
    Tap found;
    found.copy = copies_per_tap.peel(copy);
#pragma unroll
    for (int i = 2; i > 0; --i) found.index[i] = along(phases, i).taps.peel(copy);
    found.index[0] = copy;
    found.exists = copy < along(phases, 0).count;
    return found;
  }

  // A tap that does not exist clears a top bit that every window with any tap has set.
  template <int kCopyBytes>
  MICONV_INLINE TapReader<kCopyBytes> reader(const char* source, uint32_t group_offset,
                                             const Tap& tap) const {
    uint32_t offset = group_offset + tap.copy, bounds = 0;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      offset += tap.index[i] * tap_strides[i];
      bounds += tap.index[i] * (past_first[i] - short_of_last[i]);
    }
    return {source, offset, tap.exists ? bounds : last_top_bit, top_bits};
  }
};

}  // namespace miconv::mma
