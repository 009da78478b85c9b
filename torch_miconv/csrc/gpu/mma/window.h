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

template <bool kBackward>
struct WindowWalk {
  AxisWalk axes[3];
  Divisor source_steps[3], copies_per_tap;
  Divisor tap_counts[3][2];  // the most that a phase has, and one fewer
  uint32_t sample_stride, strides[3], tap_strides[3];
  uint32_t past_first[3], short_of_last[3];  // the lowest bit of each field
  uint32_t top_bits = 0, last_top_bit;
  int batch;

  // `run` elements make a copy, and a tap has `channels`.
  WindowWalk(const Geometry& g, const View& source, int run, int64_t channels)
      : copies_per_tap(ceil_div(channels, run)), sample_stride(stride_in_copies(source, 0, run)), batch(g.n) {
    uint32_t bit = 1;
    for (int i = 0; i < 3; ++i) {
      axes[i] = AxisWalk(g, i, kBackward);
      const int taps = ceil_div(axes[i].filter, std::abs(axes[i].tap_step));
      source_steps[i] = Divisor(axes[i].source_step);
      tap_counts[i][0] = Divisor(taps), tap_counts[i][1] = Divisor(std::max(taps - 1, 1));
      strides[i] = stride_in_copies(source, 2 + i, run), tap_strides[i] = strides[i] * axes[i].source_step;
      for (uint32_t* field : {&past_first[i], &short_of_last[i]}) {
        *field = bit;
        bit <<= tap_counts[i][0].shift;
        top_bits |= last_top_bit = bit;
        bit <<= 1;
      }
    }
  }

  struct Phases {
    Phase along[3];
    MICONV_INLINE int taps() const { return along[0].taps * along[1].taps * along[2].taps; }
  };

  MICONV_INLINE Phases phases(int number) const {
    Phases found;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const AxisWalk& axis = axes[i];
      found.along[i] = !kBackward               ? Phase{0, axis.filter, 0, -axis.pad}
                       : axis.phases.value == 1 ? Phase{0, axis.filter, axis.filter - 1,
                                                        axis.pad - (axis.filter - 1) * axis.dilation}
                                                : axis.peel_phase(number);
    }
    return found;
  }

  // Of a position in the phase. Also numbers its pixel in the result, through the batch; -1 if there is none.
  MICONV_INLINE Window window(const Phases& phases, int position, int& pixel) const {
    uint32_t offset = 0, bounds = top_bits, number = 0, plane = 1;
    bool exists = true, meets = true;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const AxisWalk& axis = axes[i];
      const Phase& phase = phases.along[i];
      const int at = axis.positions.peel(position), corner = at * axis.position_step + phase.origin;
      const int room = axis.source_size - 1 - corner;
      const int first = source_steps[i].quotient(max(-corner, 0) + axis.source_step - 1);
      const int last = min(source_steps[i].quotient(max(room, 0)), phase.taps - 1);
      meets &= room >= 0 && first <= last;
      offset += corner * strides[i];
      bounds += last * short_of_last[i] - first * past_first[i];
      const int in_result = kBackward ? at * axis.phases.value + phase.index : at;
      if (kBackward) exists &= in_result < axis.result_size;
      number += in_result * plane;
      plane *= axis.result_size;
    }
    exists &= position < batch;
    pixel = exists ? int(number + position * plane) : -1;
    return {offset + position * sample_stride, exists && meets ? bounds : 0};
  }

  MICONV_INLINE Tap tap(const Phases& phases, int copy) const {
    Tap found;
    found.copy = copies_per_tap.peel(copy);
#pragma unroll
    for (int i = 2; i > 0; --i) {
      const bool fewer = kBackward && phases.along[i].taps != tap_counts[i][0].value;
      found.index[i] = Divisor(fewer ? tap_counts[i][1] : tap_counts[i][0]).peel(copy);
    }
    found.index[0] = copy;
    found.exists = copy < phases.along[0].taps;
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
