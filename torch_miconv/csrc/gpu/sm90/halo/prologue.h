// Applies an affine map and an activation to a stage where it lies, before the products read it.
//
// The turning warps do this. With ldmatrix a lane gets the same two channels of four pixels,
// so it holds only two channels' maps. The feeding thread leaves them a note of where each stage came from.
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
    row_ = Divisor(layout_.box[1]);
  }

  MICONV_INLINE void note(const StageRing& ring, int channel, int w, int h, int d, int n) const {
    const int bytes = min(layout_.line_bytes, (layout_.channels - channel) * int(sizeof(T)));
    note_of(ring) = {n * layout_.channels + channel, unsigned(d) < layout_.size[0] ? bytes : 0, w, h};
  }

  MICONV_INLINE void apply(const StageRing& ring) const {
    if (activation_ == Activation::relu) {
      map_lines(ring, [](float x, float) { return Activate<Activation::relu, float>{}(x); });
    } else if (activation_ == Activation::silu) {
      map_lines(ring, [](float half, float) { return silu_of_twice(half); });
    } else {
      map_lines(ring, [](float x, float slope) { return Activate<Activation::leaky_relu, float>{slope}(x); });
    }
    clear_padding(ring);
  }

 private:
  static constexpr int kOctet = 8, kInFlight = 4, kTurnLines = 32 * kTurningWarps;

  struct alignas(16) Note {
    int first_map, bytes, left, top;  // `bytes` of each line hold channels
  };

  struct Layout {
    int size[3], channels;  // of the source
    int box[2], steps[2];   // a stage's rows and their length, and the source's pixels from one to the next
    int lines, line_bytes;  // a stage has room for the next multiple of 32 lines
    int notes_at;
  };

  static MICONV_INLINE unsigned first_line() { return threadIdx.x % 128 - 32; }

  MICONV_INLINE Note& note_of(const StageRing& ring) const {
    return shared_at<Note>(shared_base() + layout_.notes_at + ring.index * sizeof(Note));
  }

  template <class Activator>
  MICONV_INLINE void map_lines(const StageRing& ring, Activator activate) const {
    const int place = first_line() * layout_.line_bytes, turn = kTurnLines * layout_.line_bytes;
    const int turns = __shfl_sync(~0u, (layout_.lines + kTurnLines - 1 - first_line()) / kTurnLines, 0);
    const uint32_t first = ring.stage() + (place ^ (place >> 3 & (layout_.line_bytes - 16)));
    const int bytes = __shfl_sync(~0u, turns ? note_of(ring).bytes : 0, 0);
    const ChannelMap* own = maps + note_of(ring).first_map + threadIdx.x % 4 * 2;
    ChannelMap next[2] = {own[0], own[1]};
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 16) {
      const ChannelMap low = next[0], high = next[1];
      if (byte + 16 < bytes) own += kOctet, next[0] = own[0], next[1] = own[1];
      const auto pair = [&](uint32_t word) {
        return pack_pair<T>(activate(low.affine(unpack<T>(word, 0)), low.slope),
                            activate(high.affine(unpack<T>(word, 1)), high.slope));
      };
      uint32_t address = first ^ byte;
#pragma unroll 1
      for (int left = turns; left > 0; left -= kInFlight, address += kInFlight * turn) {
        uint4 words[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          if (i < left) words[i] = load_matrices(address + i * turn);
#pragma unroll
        for (int i = 0; i < kInFlight && i < left; ++i)
          store_matrices(address + i * turn,
                         {pair(words[i].x), pair(words[i].y), pair(words[i].z), pair(words[i].w)});
      }
    }
  }

  // Each lane clears lines that its own warp has mapped.
  MICONV_INLINE void clear_padding(const StageRing& ring) const {
    const Note note = note_of(ring);
    const auto inside = [&](int row, int column) {
      return unsigned(note.top + row * layout_.steps[0]) < layout_.size[1] &&
             unsigned(note.left + column * layout_.steps[1]) < layout_.size[2];
    };
    if (!note.bytes || (inside(0, 0) && inside(layout_.box[0] - 1, layout_.box[1] - 1))) return;
    __syncwarp();
#pragma unroll 1
    for (int line = first_line(); line < layout_.lines; line += kTurnLines) {
      int row = line;
      if (const int column = row_.peel(row); inside(row, column)) continue;
      const uint32_t first =
          ring.stage() + line * layout_.line_bytes + (16 * line & (layout_.line_bytes - 16));
#pragma unroll 1
      for (int byte = 0; byte < layout_.line_bytes; byte += 16) shared_at<uint4>(first ^ byte) = {};
    }
  }

  Activation activation_ = {};
  Layout layout_ = {};
  Divisor row_;
};

}  // namespace miconv::sm90::halo
