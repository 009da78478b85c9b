// Forward and backward-data as one GEMM: rows are the result's pixels, columns its channels, and each step
// gathers one line of source channels under one filter tap.
//
// Backward-data reads the same weights, as an MN-major operand. With a stride it falls into phases: the
// pixels of one residue modulo the stride meet only some of the taps, and form a problem of stride 1.
#pragma once

#include "gpu/sm90/schedule.h"
#include "gpu/sm90/tensor_map.h"

namespace miconv::sm90 {

struct Gather {
  static constexpr bool kHasEpilogue = true;
  static constexpr int kMaxPhases = 16;
  template <class Tile>
  static constexpr int kLoaders = 1;
  template <class Tile>
  static constexpr int kABytes = (Tile::kM + (Tile::kTaps > 1 ? kHaloLines : 0)) * kLineBytes;
  template <class Tile>
  static constexpr int kProductsPerStep = Tile::kTaps;

  // The taps that one phase meets along one axis. The i-th is tap first + i * tap_step of the filter, and
  // lies distance + i * distance_step pixels from the window's corner.
  struct Taps {
    uint16_t count, first, distance;
  };
  struct PhasedAxis {
    Divisor phases;
    int filter, tap_step, distance_step, result_size;
    int64_t result_stride;
    Taps taps[kMaxPhases];
  };

  Positions positions;
  PixelReader source;
  PhasedAxis axes[3];
  int summed, made;       // channels of a group in the source and in the result
  int lines, full_lines;  // that `summed` takes; a last one that is at most half full costs half
  int only_phase_steps;   // per line, or 0 if there are several phases
  int sample_rows;
  bool even_rows;   // whether each row is the result's pixel of that number
  int b_box_bytes;  // of one tap. A box stops at the last channel: filling lines with zeros is slow.
  int64_t batch_stride, column_stride;
  bool a_mn_major, b_mn_major;

  Gather(const Arguments& arguments, int line)
      : positions(arguments),
        source(arguments, "a"),
        summed(int(arguments.integer("summed"))),
        made(int(arguments.view("frame").size[1] / arguments.integer("groups"))),
        lines(ceil_div(summed, line)),
        full_lines((summed + line / 2 - 1) / line),
        only_phase_steps(int(arguments.integer("only_phase_steps"))),
        sample_rows(int(arguments.integer("sample_rows"))),
        even_rows(arguments.integer("even_rows")),
        b_box_bytes(int(arguments.list("b_box")[1]) * kLineBytes),
        batch_stride(arguments.view("frame").stride[0]),
        column_stride(arguments.view("frame").stride[1]),
        a_mn_major(source.kind == PixelReader::planes),
        b_mn_major(arguments.integer("transposed")) {
    const View result = arguments.view("frame");
    for (int i = 0; i < 3; ++i) {
      const std::vector<int64_t>& v = arguments.list("axis_" + std::to_string(i));
      axes[i] = {Divisor(v.size() / 3 - 1), int(v[0]),           int(v[1]), int(v[2]),
                 int(result.size[2 + i]),   result.stride[2 + i]};
      for (size_t j = 3; j < v.size(); j += 3)
        axes[i].taps[j / 3 - 1] = {uint16_t(v[j]), uint16_t(v[j + 1]), uint16_t(v[j + 2])};
    }
  }

  // Steps that one line of channels takes. With a halo, the taps of a filter row count as one.
  MICONV_INLINE int steps_per_line(const TilePlace& place) const {
    if (only_phase_steps) return only_phase_steps;
    int phase = place.phase, steps = 1;
#pragma unroll
    for (int i = 2; i >= 0; --i) steps *= axes[i].taps[axes[i].phases.peel(phase)].count;
    return steps;
  }
  MICONV_INLINE int steps(const TilePlace& place) const { return lines * steps_per_line(place); }
  MICONV_INLINE int first_half_step(const TilePlace& place) const {
    return full_lines * steps_per_line(place);
  }
  MICONV_INLINE int a_shift_bytes(int tap) const {
    return (axes[2].taps[0].distance + tap * axes[2].distance_step) * kLineBytes;
  }
  template <class Tile>
  MICONV_INLINE int b_block_bytes() const {
    return b_box_bytes;
  }
  template <class Tile>
  __host__ __device__ int b_bytes() const {
    return Tile::kTaps * (b_mn_major ? Tile::kColumnBlocks : 1) * b_box_bytes;
  }

  template <class Tile>
  MICONV_INLINE void load(const CUtensorMap& a_map, const CUtensorMap& b_map, const Schedule& schedule,
                          Ring ring, int) const {
    if (!elect_one()) return;
    source.with_kind([&](auto kind) {
      if constexpr (Tile::kTaps == 1 || (kind() != PixelReader::rows && kind() != PixelReader::planes))
        for (int item = blockIdx.x; item < schedule.items; item += gridDim.x)
          load_work<Tile, kind()>(a_map, b_map, schedule.work(*this, item), item, ring);
    });
  }

  // Where a row of the tile's sample lies, in units of a tensor's pitch, or -1 if it has no pixel.
  MICONV_INLINE int64_t row_offset(const TilePlace& place, int row) const {
    if (row >= sample_rows) return -1;
    row += place.sample * sample_rows;
    if (even_rows) return row;
    const Position position = positions[row];
    int64_t offset = position.n * batch_stride;
    bool inside = true;
    int phase = place.phase;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const int at = position.at[i] * axes[i].phases.value + axes[i].phases.peel(phase);
      inside &= at < axes[i].result_size;
      offset += at * axes[i].result_stride;
    }
    return inside ? offset : -1;
  }

  MICONV_INLINE Columns columns(const TilePlace& place, int column) const {
    const int channel = place.group * made + column;
    return {channel * column_stride, made - column, channel};
  }

 private:
  template <class Tile, PixelReader::Kind kKind>
  MICONV_INLINE void load_work(const CUtensorMap& a_map, const CUtensorMap& b_map, const Work& work, int item,
                               Ring& ring) const {
    const bool with_b = ring.loads_b(item);
    // The axes before this one have a single tap in each phase.
    constexpr int kFirstAxis = kKind == PixelReader::planes ? 3 : 3 - kKind;
    const TilePlace& place = work.place;
    const int row = place.sample * sample_rows + place.m * Tile::kM, column = place.n * Tile::kN,
              bytes = kABytes<Tile> + (with_b ? b_bytes<Tile>() : 0);
    const Position corner = source.corner(positions[row]);
    Taps taps[3] = {axes[0].taps[0], axes[1].taps[0], axes[2].taps[0]};
    int index[3] = {}, line = work.first_step;
    if (int phase = place.phase) {
#pragma unroll
      for (int i = 2; i >= 0; --i) taps[i] = axes[i].taps[axes[i].phases.peel(phase)];
    }
    if (line > 0) {
#pragma unroll
      for (int i = 2; i >= kFirstAxis; --i)
        index[i] = unsigned(line) % taps[i].count, line = unsigned(line) / taps[i].count;
    }
    if (item == blockIdx.x) await_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, ring.advance()) {
      int distance[3] = {}, tap = 0;
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        distance[i] = Tile::kTaps > 1 && i == 2 ? 0 : taps[i].distance + index[i] * axes[i].distance_step;
        tap = tap * axes[i].filter + taps[i].first + index[i] * axes[i].tap_step;
      }
      const int depth = line * Tile::kLine, channel = place.group * summed + depth;
      ring.empty().wait(ring.lap ^ 1);
      ring.landed().arrive_expecting(bytes);
      if constexpr (kKind == PixelReader::planes) {
#pragma unroll
        for (int i = 0; i < Tile::kM; i += Tile::kLine)
          source.load(kKind, a_map, ring.a() + i * kLineBytes, ring.landed(), channel, positions[row + i],
                      distance);
      } else {
        source.load(kKind, a_map, ring.a(), ring.landed(), channel, corner, distance);
      }
      // The weights' axes are c, k, tap and group.
      if (with_b && b_mn_major) {
#pragma unroll
        for (int i = 0; i < Tile::kColumnBlocks * Tile::kTaps; ++i)
          load_box(b_map, ring.b(step) + i * b_box_bytes, ring.landed(),
                   column + i % Tile::kColumnBlocks * Tile::kLine, depth, tap + i / Tile::kColumnBlocks,
                   place.group);
      } else if (with_b) {
        load_box(b_map, ring.b(step), ring.landed(), depth, column, tap, place.group);
      }
      bool carry = true;
#pragma unroll
      for (int i = 2; i >= kFirstAxis; --i) {
        index[i] += carry;
        carry = index[i] == taps[i].count;
        if (carry) index[i] = 0;
      }
      line += carry;
    }
  }
};

}  // namespace miconv::sm90
