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
  static constexpr bool kBackward = Tile::PanelB::kTransposed, kPersistent = true;
  static constexpr int kRun = Tile::kRun, kCopyBytes = Tile::kCopyBytes;
  static constexpr int kSharedBytes =
      Patches<Tile>::kEnd + sizeof(StoreTables<Tile>) + kBackward * Tile::kM * sizeof(int);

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
    Gather prepared{summed,
                    made,
                    {g, first, kRun, summed, arguments.integer_or_zero("plain_pitch")},
                    Divisor(ceil_div(made, Tile::kN)),
                    Divisor(g.groups),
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
    int column, group, row, moments_row;
    Phases phases;
  };

  MICONV_INLINE Place place(int tile) const {
    Place at;
    at.column = n_tiles.peel(tile) * Tile::kN;
    at.group = groups.peel(tile);
    at.moments_row = tile;
    at.phases = walk.phases(kBackward ? phases.peel(tile) : 0);
    at.row = tile * Tile::kM;
    return at;
  }

  // A phase that meets no tap has one step of zeros.
  MICONV_INLINE int steps(const Place& at) const {
    constexpr int kAcross = Tile::ShareA::kAcross;
    return max(uint32_t(walk.taps(at.phases) * walk.copies_per_tap.value + kAcross - 1) / kAcross, 1u);
  }

  MICONV_INLINE TileStore<Tile> tile_store(const Place& at, char* shared) const {
    return {to, *reinterpret_cast<StoreTables<Tile>*>(shared + Patches<Tile>::kEnd),
            at.group * made + at.column, made - at.column};
  }

  // Before a tile's products. `tabled` is the first channel that the tables are for.
  MICONV_INLINE void prepare_store(const Place& at, char* shared, int& tabled) const {
    const TileStore<Tile> tile = tile_store(at, shared);
    if (!kBackward || phases.value == 1) tile.prefetch_residual(at.row, walk.positions);
    if (tile.channel == tabled || !(kRich || to.recipe.has_affine)) return;
    __syncthreads();
    tile.fill_tables();
    tabled = tile.channel;
  }

  MICONV_INLINE void store(const Place& at, const typename Tile::Sums& sums,
                           const Patches<Tile>& patches) const {
    const bool phased = kBackward && phases.value > 1;
    int* pixels = reinterpret_cast<int*>(patches.shared + Patches<Tile>::kEnd + sizeof(StoreTables<Tile>));
    if (phased)
      Tile::template share_out<Tile::kM>(
          [&](int row) MICONV_LAMBDA { pixels[row] = walk.pixel(at.phases, at.row + row); });
    __syncthreads();
    tile_store(at, patches.shared).store(sums, patches, at.moments_row, [&](int row) MICONV_LAMBDA {
      Pack<int, kPatchRows> found;
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i)
        found.at[i] = at.row + row + i < walk.positions ? at.row + row + i : -1;
      if (phased) found = Pack<int, kPatchRows>::of(pixels + row);
      return found;
    });
  }

  class Loader {
    using A = typename Tile::ShareA;
    using B = typename Tile::ShareB;
    // In backward-data, so many of a thread's rows of weights are sure to have the same tap.
    static constexpr int kAlike = kBackward && kRun < B::kCount ? kRun : B::kCount;

   public:
    static constexpr bool kSharesTable = false;

    MICONV_INLINE Loader(const Gather& gemm, char*) : g_(gemm) {}

    MICONV_INLINE void start_before(const Place& at, int step) {
      phases_ = at.phases;
      copy_ = (step - 1) * A::kAcross;
      find_windows(at.row);
      group_offset_ = at.group * g_.walk.copies_per_tap.value;
      if constexpr (kBackward) {
        const int within = B::row() % kRun;
        weight_offset_ =
            (at.group * g_.summed + within) * g_.weight_strides[0] + at.column / kRun + B::column();
        extent_ =
            at.column + B::column() * kRun < g_.made && g_.walk.taps(phases_) > 0 ? g_.summed - within : 0;
#pragma unroll
        for (int i = 0; i < 3; ++i)
          weight_offset_ += g_.walk.along(phases_, i).first * g_.weight_strides[2 + i];
      } else {
        weight_offset_ = (at.group * g_.made + at.column + B::row()) * g_.weight_strides[0];
        extent_ = g_.made - at.column - B::row();
      }
    }

    MICONV_INLINE void advance() { copy_ += A::kAcross; }

    MICONV_INLINE void enter() {
      const Tap tap = g_.walk.tap(phases_, copy_ + A::column());
      reader_ = g_.walk.template reader<kCopyBytes>(g_.source, group_offset_, tap);
      uint32_t offset = kBackward ? tap.copy * kRun * g_.weight_strides[0] : tap.copy;
#pragma unroll
      for (int i = 0; i < 3; ++i)
        offset += tap.index[i] * ((kBackward ? g_.walk.axes[i].tap_step : 1) * g_.weight_strides[2 + i]);
      if constexpr (kBackward) {  // a row's tap is known to the lane that copies the same depth of the pixels
        const int before = tap.exists ? tap.copy * kRun : g_.summed;
#pragma unroll
        for (int part = 0; part < B::kCount / kAlike; ++part) {
          const uint32_t depth = B::row() + part * kAlike;
          weights_[part] = weight_offset_ + shuffle_from(offset, depth / kRun);
          rows_left_[part] = extent_ - shuffle_from(before, depth / kRun);
        }
      } else {
        weights_[0] = weight_offset_ + offset;
        rows_left_[0] = tap.exists ? extent_ : 0;
      }
    }

    MICONV_INLINE Source a(int i) const { return reader_(windows_[i]); }
    MICONV_INLINE Source b(int i) const {
      const int rows = i % kAlike * B::kRowStep;
      return {g_.weights + uint64_t(weights_[i / kAlike] + rows * g_.weight_strides[0]) * kCopyBytes,
              rows < rows_left_[i / kAlike]};
    }

   private:
    // Each 32 threads work out the windows that they need, one to a thread, and hand them round.
    MICONV_INLINE void find_windows(int first_row) {
      constexpr int kSideBySide = 32 / A::kAcross, kPerRound = 32 / kSideBySide;
      const int own = threadIdx.x % 32;
      first_row += threadIdx.x / 32 * kSideBySide + own % kSideBySide + own / kSideBySide * A::kRowStep;
#pragma unroll
      for (int first = 0; first < A::kCount; first += kPerRound) {
        const Window window = g_.walk.window(phases_, first_row + first * A::kRowStep);
#pragma unroll
        for (int i = 0; i < kPerRound && first + i < A::kCount; ++i) {
          const int from = i * kSideBySide + own / A::kAcross;
          windows_[first + i] = {shuffle_from(window.offset, from), shuffle_from(window.bounds, from)};
        }
      }
    }

    const Gather& g_;
    Phases phases_ = {};
    Window windows_[A::kCount];
    TapReader<kCopyBytes> reader_;
    uint32_t group_offset_, weight_offset_, weights_[B::kCount / kAlike];
    int copy_ = 0, extent_, rows_left_[B::kCount / kAlike];  // of the weights' outer axis
  };
};

}  // namespace miconv::mma
