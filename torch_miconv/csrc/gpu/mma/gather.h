// Forward and backward-data. Rows are the result's pixels and columns its channels. The depth is the taps
// times the source's channels, padded to whole copies, so one step may span several taps.
#pragma once

#include "gpu/mma/store.h"
#include "gpu/mma/window.h"

namespace miconv::mma {

template <class TileShape>
struct Gather {
  using Tile = TileShape;
  using T = typename Tile::T;
  // Backward-data sums over the weights' outer axis.
  static constexpr bool kBackward = Tile::PanelB::kTransposed, kJoinsByTiles = true;
  static constexpr int kRun = Tile::kRun, kCopyBytes = Tile::kCopyBytes;
  static constexpr int kSharedBytes = Patches<Tile>::kBytes + sizeof(StoreTables<Tile>);

  int summed, made;  // channels of a group in the source and in the result
  WindowWalk<kBackward> walk;
  Divisor n_tiles, groups, phases;  // the digits of a tile's number; its place down the rows comes last
  uint32_t weight_strides[5];
  const char *source, *weights;
  Destination<T> to;

  static auto prepare(const Arguments& arguments) {
    const Geometry g = arguments.geometry();
    const View first = arguments.view("first"), second = arguments.view("second");
    const int summed = int((kBackward ? g.k : g.c) / g.groups),
              made = int((kBackward ? g.c : g.k) / g.groups);
    const int64_t phases = kBackward ? g.stride[0] * g.stride[1] * g.stride[2] : 1;
    Gather prepared{
        summed,         made, {g, first, kRun, summed}, Divisor(ceil_div(made, Tile::kN)), Divisor(g.groups),
        Divisor(phases)};
    for (int axis = 0; axis < 5; ++axis) prepared.weight_strides[axis] = stride_in_copies(second, axis, kRun);
    return [=, destination = Destination<T>::prepare(arguments, kRun, made, phases == 1)](const Call& call) {
      Gather gemm = prepared;
      gemm.source = first.data<char>(call), gemm.weights = second.data<char>(call);
      gemm.to = destination(call);
      return gemm;
    };
  }

  struct Place {
    int column, group, phase, row, moments_row;
  };

  MICONV_INLINE Place place(int tile) const {
    Place at;
    at.column = n_tiles.peel(tile) * Tile::kN;
    at.group = groups.peel(tile);
    at.moments_row = tile;
    at.phase = kBackward ? phases.peel(tile) : 0;
    at.row = tile * Tile::kM;
    return at;
  }

  static MICONV_INLINE StoreTables<Tile>& tables(char* shared) {
    return *reinterpret_cast<StoreTables<Tile>*>(shared + Patches<Tile>::kBytes);
  }

  MICONV_INLINE TileStore<Tile> tile_store(const Place& at, char* shared) const {
    return {to, tables(shared), at.group * made + at.column, made - at.column};
  }
  MICONV_INLINE void prepare_store(const Place& at, char* shared) const { tile_store(at, shared).prepare(); }
  MICONV_INLINE void store(const Place& at, const typename Tile::Sums& sums, char* shared) const {
    tile_store(at, shared).store(sums, shared, at.moments_row);
  }

  class Loader {
    using A = typename Tile::ShareA;
    using B = typename Tile::ShareB;
    // In backward-data, so many of a thread's rows of weights are sure to have the same tap.
    static constexpr int kAlike = kBackward && kRun < B::kCount ? kRun : B::kCount;

   public:
    static constexpr bool kSharesTable = false;

    // Each window is worked out once, and handed round through the stage that is filled last.
    MICONV_INLINE Loader(const Gather& gemm, const Place& at, char* shared)
        : g_(gemm), phases_(gemm.walk.phases(at.phase)) {
      Window* table = reinterpret_cast<Window*>(shared + Tile::kRingBytes - Tile::kStageBytes);
#pragma unroll 1
      for (int row = threadIdx.x; row < Tile::kM; row += Tile::kThreads)
        table[row] = g_.walk.window(phases_, at.row + row, tables(shared).pixels[row]);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < A::kCount; ++i) windows_[i] = table[A::row() + i * A::kRowStep];

      group_offset_ = at.group * g_.walk.copies_per_tap.value;
      if constexpr (kBackward) {
        weight_offset_ = at.group * g_.summed * g_.weight_strides[0] + at.column / kRun + B::column();
        extent_ = at.column + B::column() * kRun < g_.made ? g_.summed : 0;
#pragma unroll
        for (int i = 0; i < 3; ++i) weight_offset_ += phases_.along[i].first_tap * g_.weight_strides[2 + i];
      } else {
        weight_offset_ = (at.group * g_.made + at.column + B::row()) * g_.weight_strides[0];
        extent_ = g_.made - at.column - B::row();
      }
    }

    MICONV_INLINE int steps() const {
      return uint32_t(phases_.taps() * g_.walk.copies_per_tap.value + A::kAcross - 1) / A::kAcross;
    }
    MICONV_INLINE void start_at(int step) { first_copy_ = step * A::kAcross; }

    MICONV_INLINE void enter(int step) {
      const int copy = first_copy_ + step * A::kAcross;
      const Tap tap = g_.walk.tap(phases_, copy + A::column());
      reader_ = g_.walk.template reader<kCopyBytes>(g_.source, group_offset_, tap);
      if constexpr (kBackward) {
#pragma unroll
        for (int part = 0; part < B::kCount / kAlike; ++part) {
          const uint32_t depth = B::row() + part * kAlike;
          const Tap own = g_.walk.tap(phases_, copy + depth / kRun);
          const int k = own.copy * kRun + depth % kRun;
          enter_weights(part, own, k * g_.weight_strides[0], extent_ - k);
        }
      } else {
        enter_weights(0, tap, tap.copy, extent_);
      }
    }

    MICONV_INLINE Source a(int i) const { return reader_(windows_[i]); }
    MICONV_INLINE Source b(int i) const {
      const int rows = i % kAlike * B::kRowStep;
      return {g_.weights + uint64_t(weights_[i / kAlike] + rows * g_.weight_strides[0]) * kCopyBytes,
              rows < rows_left_[i / kAlike]};
    }

   private:
    MICONV_INLINE void enter_weights(int part, const Tap& tap, uint32_t offset, int rows) {
#pragma unroll
      for (int i = 0; i < 3; ++i)
        offset += tap.index[i] * ((kBackward ? g_.walk.axes[i].tap_step : 1) * g_.weight_strides[2 + i]);
      weights_[part] = weight_offset_ + offset;
      rows_left_[part] = tap.exists ? rows : 0;
    }

    const Gather& g_;
    const typename WindowWalk<kBackward>::Phases phases_;
    Window windows_[A::kCount];
    TapReader<kCopyBytes> reader_;
    uint32_t group_offset_, weight_offset_, weights_[B::kCount / kAlike];
    int first_copy_, extent_, rows_left_[B::kCount / kAlike];  // of the weights' outer axis
  };
};

}  // namespace miconv::mma
