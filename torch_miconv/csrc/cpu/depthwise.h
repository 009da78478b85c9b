// Convolutions whose groups are so narrow that a vector holds one or more of them whole.
//
// Each lane multiplies its own weight by a channel of its own group. With one channel per group that channel
// is in the same lane of the source's vector; otherwise a permutation brings it there. A kernel takes a tile
// of cells along a row. Taps that are adjacent form a piece, along which each pixel is loaded once for all of
// them. Padding is skipped, so a channels-last tensor is read in place. Where the channels end within a
// vector, that one is loaded from earlier on, and so holds them in its last lanes.
#pragma once

#include "cpu/window.h"

namespace miconv {

// How the groups lie in a vector of columns and in the matching vector of the source.
struct LaneGroups {
  int64_t channels, columns;  // per group
  int source_lanes;
  bool mixed;        // whether the permutation is needed
  Integers first{};  // for each lane, the source lane of its group's first channel

  LaneGroups(int64_t channels, int64_t columns, int lanes)
      : channels(channels),
        columns(columns),
        source_lanes(int(lanes / columns * channels)),
        mixed(channels * columns > 1) {
    for (int lane = 0; lane < lanes; ++lane) first[lane] = int(lane / columns * channels);
  }

  int64_t source_channels(int64_t column_count) const { return column_count / columns * channels; }
};

// Whether a tensor is too large to count on finding in a cache. Otherwise prefetching costs more than it
// saves.
inline bool is_far(const View& view) { return view.numel() * sizeof(Element) > 6 << 20; }

// A tensor as whole vectors of channels, in place or staged. Offsets are in elements.
class Vectors {
 public:
  Slab slab;
  bool in_place;
  Addressing addressing;
  int64_t vector_step;
  int64_t ahead = 0;  // to the next row of cells, or far along a single row

  Vectors(const View& view, const Axes& axes, const BoxGrid& grid, int lanes, int64_t vectors, bool in_place,
          Scratch& scratch)
      : slab(view, axes, grid.full),
        in_place(in_place),
        addressing(in_place ? Addressing::in_place(view, axes) : slab.addressing),
        vector_step(in_place ? lanes : plane_floats(slab.pixels)),
        lanes_(lanes),
        slab_at_(scratch.reserve(in_place ? 0 : vectors * vector_step)) {
    if (!in_place) addressing.scale(kLanes);
    if (in_place && is_far(view)) ahead = grid.cells[2] > 1 ? addressing.cell[2] : 32 * addressing.cell[3];
  }

  // Returns the address that the offsets of a box count from, less origin(box).
  const Element* read(const Element* data, const Box& box, int64_t channels, float* scratch) const {
    if (in_place) return data;
    Element* room = reinterpret_cast<Element*>(scratch + slab_at_);
    slab.stage(data, box, channels, lanes_, room, vector_step);
    return room;
  }

  // By how many lanes the last vector of these channels is loaded early.
  int early_lanes(int64_t channels) const { return in_place ? int(-channels & (kLanes - 1)) : 0; }

  int64_t origin(const Box& box) const { return in_place ? addressing.at(box) : 0; }

 private:
  int lanes_;
  int64_t slab_at_;
};

// A piece as one tile meets it.
struct Reach {
  int64_t offset;   // of its first pixel
  int64_t slot;     // of its first tap
  uint32_t inside;  // a bit for each of its pixels that is to be read
  bool leads;       // whether the row of cells before did not read it
};

// The source's side of a kernel's work.
struct SourceTile {
  const Element* source;
  int64_t pixel_step, vector_step, vectors;
  int64_t ahead;  // from a pixel to the one that is prefetched with it
  const Reach *begin, *end;
  int64_t origin;  // of the reaches' offsets
  int early_lanes;

  int early(int64_t vector) const { return vector == vectors - 1 ? early_lanes : 0; }
};

// Taps cut into pieces. Family<taps, step, cells, mixed>::run is the kernel for pieces of one length.
template <template <int, int, int, bool> class Family>
class Pieces {
 public:
  // `taps` are in the filter's numbering, and fill the slots from `first_slot` on. A tile's cells lie
  // `spread` apart, so that taps of that dilation are adjacent to it.
  Pieces(const std::vector<int64_t>& taps, int64_t first_slot, const Axes& axes, const Addressing& addressing,
         int64_t tile, bool mixed, int64_t spread, bool singly = false)
      : stride_(axes[2].stride), spread_(spread), cell_step_(addressing.cell[3] * spread), tile_(tile) {
    for (int a = 0; a < 3; ++a) lowest_[a] = axes[a].lowest(), highest_[a] = axes[a].highest();
    highest_[2] += (tile - 1) * stride_ * spread;
    std::vector<Piece> left;
    for (int64_t tap : taps) {
      const int64_t s = tap % axes[2].taps(), r = tap / axes[2].taps() % axes[1].taps(),
                    t = tap / axes[2].taps() / axes[1].taps();
      left.push_back(
          {addressing.taps[tap],
           first_slot++,
           {axes[0].shift[t], axes[1].shift[r], axes[2].shift[s]},
           axes[0].shift[t] == axes[0].highest() && axes[1].shift[r] + axes[1].stride > axes[1].highest()});
    }
#define VARIANT(length, step) \
  if (!step || (step == stride_ && !singly)) cut(left, length, step, kernel_of<length, step>(mixed));
#include "cpu/depthwise_pieces.inc"
#undef VARIANT
  }

  // Calls visit(kernel, is the first, is the last) for each length of piece, at least once, with `tile` set
  // up. The tile's first cell is at `offset` and, along the source's axes, at `position`.
  template <class Visit>
  MICONV_INLINE void for_each(const View& source, const int64_t (&position)[3], int64_t offset, int64_t cells,
                              Reach* room, SourceTile& tile, Visit visit) const {
    bool interior = cells == tile_;
    for (int a = 0; a < 3; ++a)
      interior &= position[a] + lowest_[a] >= 0 && position[a] + highest_[a] < source.size[a + 2];
    tile.origin = offset;
    for (const RowPass& pass : passes_) {
      tile.pixel_step = pass.pixel_step;
      tile.begin = interior ? pass.whole.data() : room;
      tile.end = interior ? tile.begin + pass.whole.size() : list(pass, source, position, cells, room);
      visit(pass.kernel, &pass == &passes_.front(), &pass == &passes_.back());
    }
  }

 private:
  using Kernel = decltype(&Family<1, 0, 8, false>::run);

  // As _TILES in solvers/cpu/depthwise.py.
  template <int length, int step>
  Kernel kernel_of(bool mixed) const {
    if (mixed) return tile_ == 7 ? Family<length, step, 7, true>::run : Family<length, step, 8, true>::run;
    return tile_ == 4   ? Family<length, step, 4, false>::run
           : tile_ == 7 ? Family<length, step, 7, false>::run
                        : Family<length, step, 8, false>::run;
  }

  struct Piece {
    int64_t offset, slot, shift[3];
    bool leads;
    int64_t column = 0;  // which of its pass's columns it starts in
  };

  struct RowPass {
    Kernel kernel;
    int64_t length, step, pixel_step;
    std::vector<Piece> pieces;
    std::vector<Reach> whole;      // as a tile meets them that reads no padding
    std::vector<int64_t> columns;  // the shifts along the width that the pieces have

    int64_t pixels(int64_t cells) const { return step ? (cells - 1) * step + length : cells; }
  };

  // The pieces that reach the source from a tile at its edge. Returns their end. The room is for two lists.
  MICONV_INLINE Reach* list(const RowPass& pass, const View& source, const int64_t (&position)[3],
                            int64_t cells, Reach* end) const {
    const int64_t pixels = pass.pixels(cells), gap = spread_ * (pass.step ? 1 : stride_),
                  width = source.size[4];
    Reach* const columns = end + pass.pieces.size();
    for (size_t i = 0; i < pass.columns.size(); ++i) {
      const auto below = [&, start = position[2] + pass.columns[i]](int64_t w) {
        return 1u << (w <= start                       ? 0
                      : w > start + (pixels - 1) * gap ? pixels
                      : gap == 1                       ? w - start
                                                       : ceil_div(w - start, gap));
      };
      columns[i].inside = below(width) - below(0);
    }
    const int64_t d = position[0], h = position[1];
    const uint64_t depth = source.size[2], height = source.size[3];
    for (const Piece& piece : pass.pieces) {
      *end = {piece.offset, piece.slot, columns[piece.column].inside, piece.leads};
      end += (end->inside != 0) & (uint64_t(d + piece.shift[0]) < depth) &
             (uint64_t(h + piece.shift[1]) < height);
    }
    return end;
  }

  // Takes every piece of this length out of the single taps that are `left`.
  void cut(std::vector<Piece>& left, size_t length, int step, Kernel kernel) {
    RowPass pass{kernel, int64_t(length), step, cell_step_ / std::max(step, 1), {}};
    std::vector<Piece> rest;
    for (size_t first = 0; first < left.size();) {
      const Piece& head = left[first];
      const auto follows = [&](int64_t i) {
        const Piece& tap = left[first + i];
        return tap.slot == head.slot + i && tap.offset == head.offset + i * pass.pixel_step &&
               tap.shift[0] == head.shift[0] && tap.shift[1] == head.shift[1] &&
               tap.shift[2] == head.shift[2] + i * spread_;
      };
      size_t run = 1;
      while (run < length && first + run < left.size() && follows(run)) ++run;
      (run == length ? pass.pieces : rest).push_back(head);
      first += run == length ? length : 1;
    }
    left = rest;
    std::map<int64_t, int64_t> numbers;
    for (Piece& piece : pass.pieces) {
      pass.whole.push_back({piece.offset, piece.slot, (1u << pass.pixels(tile_)) - 1, piece.leads});
      if (numbers.emplace(piece.shift[2], numbers.size()).second) pass.columns.push_back(piece.shift[2]);
      piece.column = numbers[piece.shift[2]];
    }
    if (!pass.pieces.empty() || (!step && passes_.empty())) passes_.push_back(pass);
  }

  int64_t stride_, spread_, cell_step_, tile_;
  int64_t lowest_[3], highest_[3];  // of the positions that a tile reads, from its first cell's
  std::vector<RowPass> passes_;
};

template <int count>
MICONV_INLINE void prefetch_lines(const Element* data, int64_t offset, int64_t step) {
  uintptr_t at = reinterpret_cast<uintptr_t>(data) + offset * sizeof(Element);
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i, at += step * sizeof(Element)) {
    asm("" : "+r"(at));
    prefetch(at);
  }
}

// Goes through a piece for each of a group's channels: calls begin(channel), then use(cell, tap, values) for
// every cell and tap , then end(channel).
template <int taps, int step, int cells, bool mixed, class Begin, class Use, class End>
MICONV_INLINE void slide(const Element* source, const Reach& reach, const SourceTile& tile,
                         const LaneGroups& groups, Begin begin, Use use, End end) {
  constexpr int spacing = step ? step : 1, pixels = (cells - 1) * spacing + taps;
  const uint32_t inside = reach.inside;
  const int64_t pixel_step = tile.pixel_step;
  int64_t offset = tile.origin + reach.offset;
  if (reach.leads && tile.ahead) prefetch_lines<cells * spacing>(source, offset + tile.ahead, pixel_step);
  const auto next = [&](int i) __attribute__((always_inline)) {
    const Floats v = __builtin_expect(inside >> i & 1, true) ? load(source + offset) : Floats{};
    offset += pixel_step;
    asm("" : "+r"(offset));  // one running offset takes fewer registers than a multiple for each pixel
    return v;
  };
  const auto spread = [&](int i, Floats v) __attribute__((always_inline)) {
    in_register(v);
#pragma GCC unroll 8
    for (int tap = 0; tap < taps; ++tap) {
      if (i >= tap && (i - tap) % spacing == 0 && (i - tap) / spacing < cells)
        use((i - tap) / spacing, tap, v);
    }
  };
  if constexpr (mixed) {
    Floats row[pixels];
#pragma GCC unroll 32
    for (int i = 0; i < pixels; ++i) row[i] = next(i);
    Integers lanes = groups.first;
    for (int64_t c = 0, channels = groups.channels; c < channels; ++c, lanes += 1) {
      begin(c);
#pragma GCC unroll 32
      for (int i = 0; i < pixels; ++i) spread(i, permute(row[i], lanes));
      end(c);
    }
  } else if (taps == 1 && inside == (1u << pixels) - 1) {  // a test would take as long as the one product
    begin(0);
    // Each address is then one of two bases, plus one of two steps times 1 or 2.
    int64_t one = pixel_step * sizeof(Element), three = 3 * one;
    const char *first = reinterpret_cast<const char*>(source + offset), *fifth = first + 4 * one;
    asm("" : "+r"(first), "+r"(fifth), "+r"(one), "+r"(three));
#pragma GCC unroll 32
    for (int i = 0; i < pixels; ++i) {
      const char* from = (i < 4 ? first : fifth) + (i % 4 == 3 ? three : i % 4 * one);
      use(i, 0, load(reinterpret_cast<const Element*>(from)));
    }
    end(0);
  } else if (taps == 1) {
    static constexpr Element kZeros[kLanes] = {};
    begin(0);
    source += offset;
#pragma GCC unroll 32
    for (int i = 0; i < pixels; ++i) {
      const Element *from = source + i * pixel_step, *zeros = kZeros;
      asm("" : "+r"(from), "+r"(zeros));  // so that it chooses between them with no branch
      use(i, 0, load(inside >> i & 1 ? from : zeros));
    }
    end(0);
  } else {
    begin(0);
#pragma GCC unroll 32
    for (int i = 0; i < pixels; ++i) spread(i, next(i));
    end(0);
  }
}

}  // namespace miconv
