// From a warp's sums to the result: the epilogue, the statistics, and the partial sums of a split tile.
#pragma once

#include "common/epilogue.h"
#include "common/moments.h"
#include "gpu/activate.h"
#include "gpu/sm90/patch.h"

namespace miconv::sm90 {

template <class T>
struct Destination {
  T* result;
  float* partials;  // [item][tile_m][tile_n]
  float* moments;   // [row][3][channels], or null
  int channels;
  Storing storing;
  Epilogue<float> epilogue;
};

// Sums of the deviations from the first value seen, for the columns in one 32-bit word of a line.
template <class T>
struct RunningMoments {
  static constexpr int kColumns = 4 / sizeof(T);
  float count = 0, pivot[kColumns] = {}, sum[kColumns] = {}, squares[kColumns] = {};

  MICONV_INLINE void add(const Patch<T>& patch) {
    const uint32_t rows = __ballot_sync(~0u, patch.own_row >= 0) & 0xffff;
    const auto word = [&](int row) {
      return shared_at<uint32_t>(swizzled(patch.address, row, 4 * patch.lane));
    };
    if (count == 0 && rows) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) pivot[i] = Patch<T>::unpack(word(__ffs(rows) - 1), i);
    }
    count += __popc(rows);
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
      const uint32_t values = word(row);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const float deviation = Patch<T>::unpack(values, i) - pivot[i];
        if (rows >> row & 1) sum[i] += deviation, squares[i] += deviation * deviation;
      }
    }
  }
};

template <class Gemm, class Tile>
class TileStore {
  using T = typename Tile::T;
  using Values = typename Patch<T>::Values;
  static constexpr int kValues = Patch<T>::kValues, kRowBlocks = Tile::kRowBlocks,
                       kColumnBlocks = Tile::kColumnBlocks;
  static constexpr int kWarpBytes = 2 * kPatchBytes, kWarps = kConsumerThreads / 32;
  static constexpr int kAffineBytes = Gemm::kHasEpilogue ? Tile::kN * sizeof(Affine<float>) : 0;

 public:
  // Two patches for each warp, so that one's residual arrives while the other is stored; then each team's
  // table of the epilogue's multiply-add by column.
  static constexpr int kSharedBytes = kWarps * kWarpBytes + Tile::kTeams * kAffineBytes;
  static constexpr int kFirstBarrierId = 3;  // uses this id and the next two

  MICONV_INLINE TileStore(const Gemm& gemm, const Destination<T>& to, uint32_t shared, int warp)
      : gemm_(gemm),
        to_(to),
        shared_(shared),
        warp_(warp),
        lane_(threadIdx.x % 32),
        has_affine_(Gemm::kHasEpilogue && to.epilogue.has_affine()) {}

  // Before the tile is multiplied, so that these loads are hidden behind that.
  MICONV_INLINE void prepare(const Work& work) {
    place_ = work.place;
#pragma unroll
    for (int i = 0; i < (kRowBlocks + 1) / 2; ++i) {
      const int block = min(2 * i + lane_ / 16, kRowBlocks - 1);
      own_rows_[i] = gemm_.row_offset(place_, place_.m * Tile::kM + first_row(block) + lane_ % 16);
    }
    if (!Gemm::kHasEpilogue || work.partial >= 0) return;
    if (residual()) {
      patch(0).request(residual());
      if (to_.storing == Storing::row_vectors) prefetch_residual();
    }
    if (has_affine_ && columns(0).channel != tabled_channel_) fill_affine_table();
  }

  // The loop over patches stays rolled, so that the epilogue's code stands once in a kernel.
  MICONV_INLINE void store(const typename Tile::Sums& sums, int partial) {
#pragma unroll 1
    for (int index = 0; index < kRowBlocks * kColumnBlocks; ++index) {
      const Patch<T> here = patch(index);
      if (here.columns.count > 0) {
        Values values;
        pick(sums, index, values);
        partial < 0 ? store_patch(here, index, values) : store_partial(here, index, values, partial);
      }
      if (Gemm::kHasEpilogue && to_.moments && index % kRowBlocks == kRowBlocks - 1) rotate_moments();
    }
  }

  // When statistics are wanted, all of a thread block's tiles lie in the columns of `place`.
  MICONV_INLINE void store_moments(const Place& place, int row) const {
    constexpr int kPerWord = RunningMoments<T>::kColumns;
    const auto entry = [&](int warp, int column) -> Moments<float>& {
      return shared_at<Moments<float>>(shared_ + warp * kWarpBytes + column * sizeof(Moments<float>));
    };
#pragma unroll
    for (int block = 0; block < kColumnBlocks; ++block)
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) {
        const RunningMoments<T>& m = moments_[block];
        entry(warp_, block * Tile::kLine + lane_ * kPerWord + i) =
            Moments<float>::around(m.pivot[i], m.count, m.sum[i], m.squares[i]);
      }
    sync_threads(kFirstBarrierId + 2, kConsumerThreads);
    const int column = warp_ * 32 + lane_;
    const Columns at = gemm_.columns(place, place.n * Tile::kN + column);
    if (column >= Tile::kN || at.count <= 0) return;
    Moments<float> total = {};
    for (int warp = 0; warp < kWarps; ++warp) total = total + entry(warp, column);
    total.store(to_.moments, row, to_.channels, at.channel);
  }

 private:
  MICONV_INLINE int team() const { return Tile::kTeams == 2 ? warp_ / 4 : 0; }
  MICONV_INLINE int first_row(int block) const {
    return ((Tile::kTeams == 2 ? 0 : warp_ / 4 * kRowBlocks) + block) * 64 + warp_ % 4 * kPatchRows;
  }
  MICONV_INLINE Columns columns(int block) const {
    return gemm_.columns(place_, place_.n * Tile::kN + block * Tile::kLine);
  }
  MICONV_INLINE const T* residual() const { return static_cast<const T*>(to_.epilogue.residual); }
  MICONV_INLINE uint32_t affine_table() const {
    return shared_ + kWarps * kWarpBytes + team() * kAffineBytes;
  }

  MICONV_INLINE Patch<T> patch(int index) const {
    const int m = index % kRowBlocks;
    const int64_t rows = m < 2 ? own_rows_[0] : own_rows_[(kRowBlocks - 1) / 2];
    return {shared_ + warp_ * kWarpBytes + index % 2 * kPatchBytes,
            lane_,
            kRowBlocks == 1 ? rows : __shfl_sync(~0u, rows, m % 2 * 16 + lane_ % 16),
            columns(index / kRowBlocks),
            gemm_.column_stride,
            to_.storing};
  }

  MICONV_INLINE void prefetch_residual() const {
#pragma unroll
    for (int block = 0; block < kColumnBlocks; ++block)
#pragma unroll
      for (const int64_t row : own_rows_)
        if (const Columns at = columns(block); row >= 0 && at.count > 0)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(residual() + row + at.offset));
  }

  MICONV_INLINE void fill_affine_table() {
    const Columns at = columns(0);
    const int column = (warp_ * 32 + lane_) % Tile::kTeamThreads;
    static_assert(!Gemm::kHasEpilogue || Tile::kN <= Tile::kTeamThreads);
    const Affine<float> line = to_.epilogue.affine(at.channel + min(column, at.count - 1));
    sync_threads(kFirstBarrierId + team(), Tile::kTeamThreads);
    if (column < Tile::kN) shared_at<Affine<float>>(affine_table() + 8 * column) = line;
    sync_threads(kFirstBarrierId + team(), Tile::kTeamThreads);
    tabled_channel_ = at.channel;
  }

  // Registers have no run-time index, so this is a chain of branches. The asm keeps it one.
  template <int kIndex = kRowBlocks * kColumnBlocks - 1>
  static MICONV_INLINE void pick(const typename Tile::Sums& sums, int index, Values& values) {
    if constexpr (kIndex > 0) {
      if (index != kIndex) return pick<kIndex - 1>(sums, index, values);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      asm volatile("mov.f32 %0, %1; // patch %2"
                   : "=f"(values[i])
                   : "f"(sums[kIndex % kRowBlocks][kIndex / kRowBlocks * kValues + i]), "n"(kIndex));
  }

  MICONV_INLINE void store_partial(const Patch<T>& here, int index, const Values& values, int partial) const {
    const uint32_t rows = __ballot_sync(~0u, here.own_row >= 0) >> lane_ / 4;
    const int row = first_row(index % kRowBlocks) + lane_ / 4,
              column = index / kRowBlocks * Tile::kLine + lane_ % 4 * 2;
    float* first = to_.partials + (partial * Tile::kM + row) * Tile::kN + column;
#pragma unroll
    for (int i = 0; i < kValues; i += 2)
      if (const int down = i / 2 % 2 * 8, across = i / 4 * 8; rows >> down & 1 && across < here.columns.count)
        *reinterpret_cast<float2*>(first + down * Tile::kN + across) = {values[i], values[i + 1]};
  }

  MICONV_INLINE void store_patch(const Patch<T>& here, int index, Values& values) {
    uint4 added[4];
    if (Gemm::kHasEpilogue && residual()) {
      Patch<T>::await_request();
      if (index + 1 < kRowBlocks * kColumnBlocks) patch(index + 1).request(residual());
      here.read(added);
    }
    T* bare = Gemm::kHasEpilogue ? static_cast<T*>(to_.epilogue.sums) : nullptr;
    if (bare) {
      here.write(values);
      here.copy_to(bare);
    }
    if constexpr (Gemm::kHasEpilogue) apply_epilogue(index, added, values);
    here.write(values);
    if (Gemm::kHasEpilogue && to_.moments) moments_[0].add(here);
    here.copy_to(to_.result);
  }

  MICONV_INLINE void apply_epilogue(int index, const uint4 (&added)[4], Values& values) const {
    const Epilogue<float>& epilogue = to_.epilogue;
    const auto add_residual = [&] {
      constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const uint4& quad = added[i / kPerWord / 4];
        const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
        values[i] += epilogue.residual_scale * Patch<T>::unpack(words[i / kPerWord % 4], i % kPerWord);
      }
    };
    if (has_affine_) {
      const uint32_t table = affine_table() + 8 * (index / kRowBlocks * Tile::kLine + lane_ % 4 * 2);
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const float4 lines = shared_at<float4>(table + i / 4 * 64);
        values[i] = values[i] * lines.x + lines.y;
        values[i + 1] = values[i + 1] * lines.z + lines.w;
      }
    }
    if (residual() && !epilogue.add_after) add_residual();
    activate_all(epilogue.activation, values);
    if (residual() && epilogue.add_after) add_residual();
  }

  // Brings the next block's moments to the front; after a tile's last block each is back in its place.
  MICONV_INLINE void rotate_moments() {
    const RunningMoments<T> first = moments_[0];
#pragma unroll
    for (int i = 1; i < kColumnBlocks; ++i) moments_[i - 1] = moments_[i];
    moments_[kColumnBlocks - 1] = first;
  }

  const Gemm& gemm_;
  const Destination<T>& to_;
  const uint32_t shared_;
  const int warp_, lane_;
  const bool has_affine_;
  int tabled_channel_ = -1;
  Place place_;
  int64_t own_rows_[(kRowBlocks + 1) / 2];  // lane l has row l % 16 of the warp's row block 2 i + l / 16
  RunningMoments<T> moments_[kColumnBlocks];
};

}  // namespace miconv::sm90
