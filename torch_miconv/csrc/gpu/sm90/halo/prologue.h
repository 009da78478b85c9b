// Applies an affine map and an activation to a stage where it lies, before the products read it.
//
// All the warps that multiply share this, while it is the others' turn: the three spare ones cannot hide the
// latencies. Each keeps to 16 bytes of the lines, and with ldmatrix a lane then needs only two channels'
// maps. The feeding thread leaves a note of where each stage came from.
#pragma once

#include "gpu/common/channel_map.h"
#include "gpu/common/pack.h"
#include "gpu/common/silu.h"
#include "gpu/sm90/halo/ring.h"

namespace miconv::sm90::halo {

class Prologue {
 public:
  const ChannelMap* maps = nullptr;

  explicit Prologue(const Arguments& arguments) {
    if (!arguments.has("maps")) return;
    activation_ = Activation(arguments.integer("prologue_activation"));
    read_into(arguments, "prologue", layout_);
    row_ = Divisor(layout_.box[1]), line_shift_ = __builtin_ctz(layout_.line_bytes);
  }

  MICONV_INLINE void note(const StageRing& ring, int channel, int w, int h, int d, int n) const {
    const auto inside = [&](int row, int column) { return is_inside(h, w, row, column); };
    const int bytes = (layout_.channels - channel) * sizeof(T);
    const bool whole = inside(0, 0) && inside(layout_.box[0] - 1, layout_.box[1] - 1);
    note_of(ring) = {n * layout_.channels + channel, int16_t(unsigned(d) < layout_.size[0] ? bytes : 0),
                     !whole, w, h};
  }

  // One warp's share.
  MICONV_INLINE void apply(const StageRing& ring, int warp) const {
    // Only the lane that will release the stage reads its note, which lets racecheck follow the order.
    Note note = {};
    if (threadIdx.x % 32 == 0) note = note_of(ring);
    const auto told = [](int field) { return __shfl_sync(~0u, field, 0); };
    const int bytes = told(note.bytes), first_map = told(note.first_map);
    const int byte = 16 * warp & (layout_.line_bytes - 1), block = 32 * (16 * warp - byte);
    if (byte >= bytes) return;
    const ChannelMap* own = maps + first_map + byte / sizeof(T) + threadIdx.x % 4 * 2;
    const int line = block + (threadIdx.x % 32 << line_shift_);
    const uint32_t first = ring.stage() + (line ^ byte ^ (line >> 3 & (layout_.line_bytes - 16)));
    const int turns = (layout_.bytes - block + kTurnBytes - 1) / kTurnBytes;
    if (activation_ == Activation::relu) {
      map(first, turns, own, [](float x, float) { return Activate<Activation::relu, float>{}(x); });
    } else if (activation_ == Activation::silu) {
      map(first, turns, own, [](float half, float) { return silu_of_twice(half); });
    } else {
      map(first, turns, own,
          [](float x, float slope) { return Activate<Activation::leaky_relu, float>{slope}(x); });
    }
    if (!told(note.padded)) return;
    const int top = told(note.top), left = told(note.left);
    __syncwarp();
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      int row = (line + turn * kTurnBytes) >> line_shift_;
      const int column = row_.peel(row);
      if (!is_inside(top, left, row, column)) shared_at<uint4>(first + turn * kTurnBytes) = {};
    }
  }

 private:
  static constexpr int kTurnBytes = 16 * kUserThreads;

  struct alignas(16) Note {
    int first_map;
    int16_t bytes, padded;  // the channels end so many bytes into a line, or later
    int left, top;
  };

  struct Layout {
    int size[3], channels;  // of the source
    int box[2], steps[2];   // a stage's rows and their length, and the source's pixels from one to the next
    int bytes, line_bytes;  // the first of whole blocks of 32 lines
    int notes_at;
  };

  MICONV_INLINE Note& note_of(const StageRing& ring) const {
    return shared_at<Note>(shared_base() + layout_.notes_at + ring.index * sizeof(Note));
  }

  MICONV_INLINE bool is_inside(int top, int left, int row, int column) const {
    return unsigned(top + row * layout_.steps[0]) < layout_.size[1] &&
           unsigned(left + column * layout_.steps[1]) < layout_.size[2];
  }

  template <class Activator>
  static MICONV_INLINE void map(uint32_t address, int turns, const ChannelMap* own, Activator activate) {
    const ChannelMap low = own[0], high = own[1];
    const auto pair = [&](uint32_t word) {
      return pack_pair<T>(activate(low.affine(unpack<T>(word, 0)), low.slope),
                          activate(high.affine(unpack<T>(word, 1)), high.slope));
    };
    const auto mapped = [&](uint4 v) { return uint4{pair(v.x), pair(v.y), pair(v.z), pair(v.w)}; };
#pragma unroll 1
    for (; turns > 1; turns -= 2, address += 2 * kTurnBytes) {
      const uint4 one = load_matrices(address), other = load_matrices(address + kTurnBytes);
      const uint4 done[] = {mapped(one), mapped(other)};
      store_matrices(address, done[0]), store_matrices(address + kTurnBytes, done[1]);
    }
    if (turns > 0) store_matrices(address, mapped(load_matrices(address)));
  }

  Activation activation_ = {};
  Layout layout_ = {};
  Divisor row_;
  int line_shift_ = 0;
};

}  // namespace miconv::sm90::halo
