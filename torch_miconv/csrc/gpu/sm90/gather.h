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
  static constexpr int kABytes = (Tile::kM + (Tile::kTaps > 1 ? kHaloLines : 0)) * kLineBytes;
  template <class Tile>
  static constexpr int kBBytes = Tile::kN * Tile::kTaps * kLineBytes;
  template <class Tile>
  static constexpr int kProductsPerStep = Tile::kTaps;

  // The taps that one phase meets along one axis. The i-th is tap first + i * tap_step of the filter, and
  // lies distance + i * distance_step pixels from the window's corner.
  struct Taps {
    uint16_t count, first, distance;
  };
  struct Axis {
    Divisor phases;
    int filter, tap_step, distance_step, result_size;
    int64_t result_stride;
    Taps taps[kMaxPhases];
  };

  Positions positions;
  PixelReader source;
  Axis axes[3];
  int batch, summed, made;  // images; channels of a group in the source and in the result
  int lines, full_lines;    // that `summed` takes; a last one that is at most half full costs half
  int64_t batch_stride, column_stride;
  bool a_mn_major, b_mn_major;

  Gather(const Arguments& arguments, int line)
      : positions(arguments),
        source(arguments, "a"),
        batch(int(arguments.view("result").size[0])),
        summed(int(arguments.integer("summed"))),
        made(int(arguments.view("result").size[1] / arguments.integer("groups"))),
        lines(ceil_div(summed, line)),
        full_lines((summed + line / 2 - 1) / line),
        batch_stride(arguments.view("result").stride[0]),
        column_stride(arguments.view("result").stride[1]),
        a_mn_major(source.kind == PixelReader::planes),
        b_mn_major(arguments.integer("transposed")) {
    const View result = arguments.view("result");
    for (int i = 0; i < 3; ++i) {
      const std::vector<int64_t>& v = arguments.list("axis_" + std::to_string(i));
      axes[i] = {Divisor(v.size() / 3 - 1), int(v[0]),           int(v[1]), int(v[2]),
                 int(result.size[2 + i]),   result.stride[2 + i]};
      for (size_t j = 3; j < v.size(); j += 3)
        axes[i].taps[j / 3 - 1] = {uint16_t(v[j]), uint16_t(v[j + 1]), uint16_t(v[j + 2])};
    }
  }

  // Steps that one line of channels takes. With a halo, the taps of a filter row count as one.
  MICONV_INLINE int steps_per_line(const Place& place) const {
    int phase = place.phase, steps = 1;
#pragma unroll
    for (int i = 2; i >= 0; --i) steps *= axes[i].taps[axes[i].phases.peel(phase)].count;
    return steps;
  }
  MICONV_INLINE int steps(const Place& place) const { return lines * steps_per_line(place); }
  MICONV_INLINE int first_half_step(const Place& place) const { return full_lines * steps_per_line(place); }
  MICONV_INLINE int a_shift_bytes(int tap) const {
    return (axes[2].taps[0].distance + tap * axes[2].distance_step) * kLineBytes;
  }
  template <class Tile>
  MICONV_INLINE int b_block_bytes() const {
    return Tile::kBlockBytes;
  }

  template <class Tile, class Ring>
  MICONV_INLINE void load(const CUtensorMap& a_map, const CUtensorMap& b_map, const Work& work,
                          Ring& ring) const {
    if (!work.steps) return;
    if (elect_one()) issue<Tile>(a_map, b_map, work, ring);
    __syncwarp();
    ring.skip(work.steps);
  }

  // The offset in the result of the tile's row, or -1 if it has no pixel.
  MICONV_INLINE int64_t row_offset(const Place& place, int row) const {
    const Position position = positions[row];
    int64_t offset = position.n * batch_stride;
    bool inside = position.n < batch;
    int phase = place.phase;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const int at = position.at[i] * axes[i].phases.value + axes[i].phases.peel(phase);
      inside &= at < axes[i].result_size;
      offset += at * axes[i].result_stride;
    }
    return inside ? offset : -1;
  }

  MICONV_INLINE Columns columns(const Place& place, int column) const {
    const int channel = place.group * made + column;
    return {channel * column_stride, made - column, channel};
  }

 private:
  template <class Tile, class Ring>
  MICONV_INLINE void issue(const CUtensorMap& a_map, const CUtensorMap& b_map, const Work& work,
                           Ring ring) const {
    const Place& place = work.place;
    const int row = place.m * Tile::kM, column = place.n * Tile::kN;
    const Position corner = positions[row];
    Taps taps[3];
    int index[3] = {}, phase = place.phase, line = work.first_step;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      taps[i] = axes[i].taps[axes[i].phases.peel(phase)];
      if (line) index[i] = line % taps[i].count, line /= taps[i].count;
    }
    for (int step = 0; step < work.steps; ++step, ring.advance()) {
      int distance[3], tap = 0;
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        distance[i] = taps[i].distance + index[i] * axes[i].distance_step;
        tap = tap * axes[i].filter + taps[i].first + index[i] * axes[i].tap_step;
      }
      if (Tile::kTaps > 1) distance[2] = 0;
      const int depth = line * Tile::kLine, channel = place.group * summed + depth;
      const uint32_t a = ring.stage(), b = a + kABytes<Tile>;
      ring.empty().wait(ring.lap ^ 1);
      ring.landed().arrive_expecting(kABytes<Tile> + kBBytes<Tile>);
      if (Tile::kTaps == 1 && a_mn_major) {
#pragma unroll 1
        for (int i = 0; i < Tile::kM; i += Tile::kLine)
          source.load(a_map, a + i * kLineBytes, ring.landed(), channel, positions[row + i], distance);
      } else {
        source.load(a_map, a, ring.landed(), channel, corner, distance);
      }
      // The weights' axes are c, k, tap and group.
      if (b_mn_major) {
#pragma unroll
        for (int i = 0; i < Tile::kN * Tile::kTaps; i += Tile::kLine)
          load_box(b_map, b + i * kLineBytes, ring.landed(), column + i % Tile::kN, depth, tap + i / Tile::kN,
                   place.group);
      } else {
        load_box(b_map, b, ring.landed(), depth, column, tap, place.group);
      }
      if (++index[2] < taps[2].count) continue;
      index[2] = 0;
      if (++index[1] < taps[1].count) continue;
      index[1] = 0;
      if (++index[0] < taps[0].count) continue;
      index[0] = 0;
      ++line;
    }
  }
};

}  // namespace miconv::sm90
