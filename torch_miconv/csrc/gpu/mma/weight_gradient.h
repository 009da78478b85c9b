// Backward-weights. Rows are y's channels. Columns are the taps times x's channels, padded to whole copies.
// The depth is y's pixels, which must be evenly spaced.
#pragma once

#include "gpu/mma/patch.h"
#include "gpu/mma/window.h"

namespace miconv::mma {

template <class TileShape>
struct WeightGradient {
  using Tile = TileShape;
  using T = typename Tile::T;
  static constexpr bool kPersistent = false;
  static constexpr int kRun = Tile::kRun, kCopyBytes = Tile::kCopyBytes;
  static constexpr int kWindows = std::min(Tile::kThreads, 128);  // that are worked out at a time
  static constexpr int kSharedBytes = Patches<Tile>::kEnd + 2 * kWindows * sizeof(Window);

  int k, c, taps;  // channels are per group
  WindowWalk<false> walk;
  Divisor n_tiles, m_tiles;  // the digits of a tile's number; its group comes last
  uint32_t y_pitch;
  int row_stride, channel_stride, tap_stride;  // of the result
  const char *x, *y;
  T* result;

  static auto prepare(const Arguments& arguments) {
    const Geometry g = arguments.geometry();
    const View first = arguments.view("first"), second = arguments.view("second"),
               w = arguments.view("result");
    const int k = int(g.k / g.groups), c = int(g.c / g.groups),
              taps = int(g.filter[0] * g.filter[1] * g.filter[2]);
    const WeightGradient prepared{k,
                                  c,
                                  taps,
                                  {g, first, kRun, c, arguments.integer_or_zero("plain_pitch")},
                                  Divisor(ceil_div(taps * ceil_div(c, kRun) * kRun, Tile::kN)),
                                  Divisor(ceil_div(k, Tile::kM)),
                                  uint32_t(arguments.integer("y_pitch") / kRun),
                                  int(w.stride[0]),
                                  int(w.stride[1]),
                                  int(arguments.integer("tap_stride"))};
    return [=](const Call& call) {
      WeightGradient gemm = prepared;
      gemm.x = first.data<char>(call), gemm.y = second.data<char>(call), gemm.result = w.data<T>(call);
      return gemm;
    };
  }

  struct Place {
    int column, row, group;
  };

  MICONV_INLINE Place place(int tile) const {
    const int column = n_tiles.peel(tile) * Tile::kN, row = m_tiles.peel(tile) * Tile::kM;
    return {column, row, tile};
  }

  // Where a tile's row and column lie in the result, and how many rows and channels there are from there on.
  struct Spot {
    T* address;
    int rows, channels;
  };

  MICONV_INLINE Spot spot(const Place& at, int row, uint32_t column) const {
    int tap = (at.column + column) / kRun;
    const int channel = walk.copies_per_tap.peel(tap) * kRun + column % kRun;
    return {result + (int64_t(at.group * k + at.row + row) * row_stride + channel * channel_stride +
                      tap * tap_stride),
            k - at.row - row, tap < taps ? c - channel : 0};
  }

  MICONV_INLINE int steps(const Place&) const {
    return uint32_t(walk.positions + Tile::kDepth - 1) / Tile::kDepth;
  }

  MICONV_INLINE void prepare_store(const Place&, char*, int&) const {}

  MICONV_INLINE void store(const Place& at, const typename Tile::Sums& sums,
                           const Patches<Tile>& patches) const {
    using P = Patches<Tile>;
    __syncthreads();
    patches.for_each(sums, [&](int row, const float (&values)[kPatch], float*) MICONV_LAMBDA {
#pragma unroll
      for (int j = 0; j < kPatchColumns; j += kRun) {
        const Spot first = spot(at, row, P::first_column() + P::column(j));
#pragma unroll
        for (int i = 0; i < kPatchRows; ++i) {
          T* to = first.address + i * row_stride;
          const float* run = values + i * kPatchColumns + j;
          const int count = i < first.rows ? first.channels : 0;
          if (channel_stride == 1 && c % kRun == 0) {
            store_run<kRun, 1>(count > 0, to, run);
          } else {
#pragma unroll
            for (int e = 0; e < kRun; ++e)
              if (e < count) to[e * channel_stride] = narrow<T>(run[e]);
          }
        }
      }
    });
  }

  MICONV_INLINE void store_one(const Place& at, int row, int column, float sum) const {
    const Spot own = spot(at, row, column);
    if (own.rows > 0 && own.channels > 0) *own.address = narrow<T>(sum);
  }

  // A thread keeps to one tap and channel. The block works out the windows of a few steps together, into the
  // two halves of a table by turns.
  class Loader {
    using A = typename Tile::ShareA;
    using B = typename Tile::ShareB;

   public:
    static constexpr bool kSharesTable = true;

    MICONV_INLINE Loader(const WeightGradient& gemm, char* shared)
        : g_(gemm), table_(reinterpret_cast<Window*>(shared + Patches<Tile>::kEnd)) {}

    MICONV_INLINE void start_before(const Place& at, int step) {
      const Tap tap = g_.walk.tap({}, at.column / kRun + B::column());
      reader_ = g_.walk.template reader<kCopyBytes>(g_.x, at.group * g_.walk.copies_per_tap.value, tap);
      const int row = at.row + A::column() * kRun;
      first_pixel_ = step * Tile::kDepth;
      y_ = (first_pixel_ + A::row()) * g_.y_pitch + (at.group * g_.k + row) / kRun;
      pixels_ = row < g_.k ? g_.walk.positions - first_pixel_ - A::row() : 0;
    }

    MICONV_INLINE void advance() {
      done_ += Tile::kDepth;
      if (done_ % kWindows == 0 && (kWindows == Tile::kThreads || threadIdx.x < kWindows))
        windows()[threadIdx.x] = g_.walk.window({}, first_pixel_ + done_ + threadIdx.x);
    }

    // All at once, because a read of shared memory holds up the next copy into it.
    MICONV_INLINE void enter() {
#pragma unroll
      for (int i = 0; i < B::kCount; i += 2) {
        const auto words = Pack<uint32_t, 4>::of(&windows()[B::row() + i].offset);
        windows_[i] = {words.at[0], words.at[1]}, windows_[i + 1] = {words.at[2], words.at[3]};
      }
    }

    MICONV_INLINE Source a(int i) const {
      return {g_.y + uint64_t(y_ + (done_ + i) * g_.y_pitch) * kCopyBytes, i < pixels_ - int(done_)};
    }
    MICONV_INLINE Source b(int i) const { return reader_(windows_[i]); }

   private:
    static_assert(B::kCount % 2 == 0);
    MICONV_INLINE Window* windows() const { return table_ + done_ % (2 * kWindows); }

    const WeightGradient& g_;
    Window* const table_;
    Window windows_[B::kCount];
    TapReader<kCopyBytes> reader_;
    uint32_t y_, done_ = uint32_t(-Tile::kDepth);  // the pixels before this step, in this part of the sum
    int first_pixel_, pixels_;
  };
};

}  // namespace miconv::mma
