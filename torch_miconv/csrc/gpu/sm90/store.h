// From a warp's sums to the result: the epilogue, the statistics, and the partial sums of a split tile.
//
// Only one or two warps of a scheduler are ever here, so each branch and each chain of dependent index
// arithmetic costs its full latency. Every stage therefore runs unrolled over all the warp's sums.
#pragma once

#include "common/moments.h"
#include "gpu/common/activate.h"
#include "gpu/common/outputs.h"
#include "gpu/sm90/patch.h"

namespace miconv::sm90 {

// A row of the GEMM lies at a multiple of each tensor's pixel_stride, whatever its sample.
template <class T>
struct Destination : Outputs<T> {
  float4* partials;  // [item][16 rows][8 columns][lane], each as four of wgmma's sums
  Storing storing;
  bool by_boxes = false;      // whether TMA stores the result
  bool folded_block = false;  // see is_folded_block

  // Whether this is the usual epilogue of inference: an affine map, perhaps a residual, perhaps a ReLU.
  bool is_folded_block() const {
    const Epilogue<float>& epilogue = this->epilogue;
    const Activation mode = epilogue.activation.mode;
    const bool rectifies = mode == Activation::relu || mode == Activation::clipped_relu;
    return storing == Storing::row_vectors && epilogue.has_affine() && !epilogue.sums && !this->moments &&
           (mode == Activation::identity || (rectifies && !epilogue.add_after));
  }
};

// Sums of the deviations from the first value seen, for the columns in one 32-bit word of a line.
template <class T>
struct RunningMoments {
  static constexpr int kColumns = Patch<T>::kPerWord;
  float pivot[kColumns] = {}, sum[kColumns] = {}, squares[kColumns] = {};

  // `rows` has a bit for each row that exists.
  MICONV_INLINE void add(const Patch<T>& patch, uint32_t rows, bool first) {
    // A float holds the sum of a patch's squares exactly, if they are of bfloat16 and near enough to cancel.
    constexpr bool kPivotsLast = std::is_same_v<T, BFloat16>;
    uint32_t words[kPatchRows];
    patch.read_column(words);
    if (first) {
      const uint32_t word = shared_at<uint32_t>(swizzled(patch.address, __ffs(rows) - 1, 4 * patch.lane));
#pragma unroll
      for (int i = 0; i < kColumns; ++i) pivot[i] = unpack<T>(word, i);
    }
    float part[kColumns] = {}, part_squares[kColumns] = {};
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const float value = unpack<T>(words[row], i) - (kPivotsLast ? 0 : pivot[i]);
        if (rows >> row & 1) part[i] += value, part_squares[i] += value * value;
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float deviations = kPivotsLast ? fmaf(-pivot[i], __popc(rows), part[i]) : part[i];
      sum[i] += deviations;
      squares[i] += kPivotsLast ? fmaf(-pivot[i], part[i] + deviations, part_squares[i]) : part_squares[i];
    }
  }
};

template <class Gemm, class Tile>
class TileStore {
  using T = typename Tile::T;
  using Sums = typename Tile::Sums;
  static constexpr int kValues = Patch<T>::kValues, kRowBlocks = Tile::kRowBlocks,
                       kColumnBlocks = Tile::kColumnBlocks;
  static constexpr int kPatches = kRowBlocks * kColumnBlocks, kBuffers = 2;
  static constexpr int kWarpBytes = kBuffers * kPatchBytes, kWarps = Tile::kConsumerThreads / 32;
  static constexpr int kAffineBytes = Gemm::kHasEpilogue ? Tile::kN * sizeof(Affine<float>) : 0;
  static constexpr int kTableBytes = (1 + kRich) * kAffineBytes;
  static constexpr int kFirstBarrierId = 3;  // and the next

 public:
  // Each warp's patches, then each team's table of the epilogue's multiply-add by column. In a rich unit, the
  // table goes on with the activation's parameters.
  static constexpr int kSharedBytes = kWarps * kWarpBytes + Tile::kTeams * kTableBytes;

  MICONV_INLINE TileStore(const Gemm& gemm, const Destination<T>& to, const CUtensorMap& map, uint32_t shared,
                          int warp)
      : gemm_(gemm),
        to_(to),
        map_(map),
        shared_(shared),
        warp_(warp),
        lane_(threadIdx.x % 32),
        has_affine_(Gemm::kHasEpilogue && to.epilogue.has_affine()),
        first_stage_(to.first_stage()) {}

  // Before the tile is multiplied, so that these loads are hidden behind that. A warp that sends its sums to
  // another block stores nothing.
  MICONV_INLINE void prepare(const Work& work, bool stores) {
    place_ = work.place;
#pragma unroll
    for (int i = 0; i < (kRowBlocks + 1) / 2; ++i) {
      const int block = min(2 * i + lane_ / 16, kRowBlocks - 1);
      own_rows_[i] = gemm_.row_offset(place_, place_.m * Tile::kM + first_row(block) + lane_ % 16);
    }
    if (!Gemm::kHasEpilogue || work.partial >= 0) return;
    if (stores && residual().data && to_.storing == Storing::row_vectors) {
      if (requests_early()) request_residual(residual(), 0, Storing::row_vectors);
      prefetch(residual());
    }
    if (kRich && to_.tensors.second_residual.data && to_.storing == Storing::row_vectors)
      prefetch(to_.tensors.second_residual);
    if ((has_affine_ || kRich) && columns(0).channel != tabled_channel_) fill_affine_table();
  }

  MICONV_INLINE void store(Sums& sums, int partial) {
    if (partial >= 0) {
      store_partial(sums, partial);
    } else if constexpr (Gemm::kHasEpilogue) {
      // Thin layers wait for their stores, so the commonest epilogue has straight code of its own. The widest
      // tile would spill.
      constexpr bool kFits = sizeof(T) == 2 && Tile::kN < 256 && !kRich;
      const Epilogue<float>& epilogue = to_.epilogue;
      if (kFits && to_.folded_block) {
        apply_epilogue(
            Recipe<float>{kActivation, true, residual().data != nullptr, false, epilogue.residual_scale},
            TileFragment<true>{*this, sums, false});
      } else {
        to_.apply(first_stage_, has_affine_,
                  [&](bool second) { return TileFragment<false>{*this, sums, second}; });
      }
    } else {
      write(sums, to_.tensors.result, false);
    }
  }

  // Until TMA has read all patches but the latest few.
  template <int kLatest>
  MICONV_INLINE void await_boxes() const {
    if (!by_boxes()) return;
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kLatest) : "memory");
    __syncwarp();
  }

  // Of the team's tiles since the last call, which all lie in the same columns.
  MICONV_INLINE void store_moments(int row) {
    constexpr int kPerWord = Patch<T>::kPerWord;
    await_boxes<0>();
    const auto entry = [&](int warp, int column) -> Moments<float>& {
      return shared_at<Moments<float>>(shared_ + warp * kWarpBytes + column * sizeof(Moments<float>));
    };
#pragma unroll
    for (int block = 0; block < kColumnBlocks; ++block)
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) {
        const RunningMoments<T>& m = moments_[block];
        if (const int column = block * Tile::kLine + lane_ * kPerWord + i; column < Tile::kN)
          entry(warp_, column) = Moments<float>::around(m.pivot[i], counted_, m.sum[i], m.squares[i]);
      }
#pragma unroll
    for (auto& running : moments_) running = {};
    counted_ = 0;
    sync_threads(kFirstBarrierId + team(), Tile::kTeamThreads);
    const Columns at = columns(0);
#pragma unroll 1
    for (int column = (warp_ * 32 + lane_) % Tile::kTeamThreads; column < min(Tile::kN, at.count);
         column += Tile::kTeamThreads) {
      Moments<float> total = {};
#pragma unroll
      for (int warp = 0; warp < kWarps / Tile::kTeams; ++warp)
        total = total + entry(4 * team() + warp, column);
      total.store(to_.moments, row, to_.channels, at.channel + column);
    }
    sync_threads(kFirstBarrierId + team(), Tile::kTeamThreads);
  }

 private:
  // A warp's sums, as apply_epilogue takes them. In a folded block, the rounding does the activation.
  template <bool kFolded>
  struct TileFragment {
    TileStore& owner;
    Sums& sums;
    bool second_result;

    template <class Visit>
    MICONV_INLINE void with_affine(Visit visit) {
#pragma unroll
      for (int octet = 0; octet < Tile::kN / 8; ++octet) {
        const float4 lines = shared_at<float4>(owner.affine_table() + 64 * octet + owner.lane_ % 4 * 16);
#pragma unroll
        for (int i = 0; i < 2 * kRowBlocks; ++i) {
          float* pair = sums + i / 2 * Tile::kN / 2 + 4 * octet + i % 2 * 2;
          visit(pair[0], Affine<float>{lines.x, lines.y});
          visit(pair[1], Affine<float>{lines.z, lines.w});
        }
      }
    }

    template <class Visit>
    MICONV_INLINE void with_residual(Visit visit, bool second = false) {
      const Slice<T>& tensor = second ? owner.to_.tensors.second_residual : owner.residual();
      const Storing storing = kFolded ? Storing::row_vectors : owner.to_.storing;
#pragma unroll
      for (int index = 0; index < kPatches; ++index) {
        if (index % kBuffers == 0) {
          if (index > 0 || second || !owner.requests_early()) owner.request_residual(tensor, index, storing);
          Patch<T>::await_requests();
        }
        owner.patch(index, PatchRows(), storing).read(sums + index * kValues, visit);
      }
    }

    MICONV_INLINE void activate(bool = false) {
      if constexpr (!kFolded) {
        const uint32_t table = owner.affine_table() + kAffineBytes + owner.lane_ % 4 * 16;
        activate_all(
            owner.to_.tensors.activation(owner.to_.epilogue, second_result), sums,
            [&](unsigned i) {
              return shared_at<ActivationParameters<float>>(table + i / 4 % (Tile::kN / 8) * 64 + i % 2 * 8);
            },
            !kRich || owner.to_.has_uniform_parameters());
      }
    }

    MICONV_INLINE void store(int stage) {
      const Destination<T>& to = owner.to_;
      const ActivationFunction<float>& activation = to.epilogue.activation;
      if constexpr (!kFolded) {
        owner.write(sums, to.tensors.output(second_result ? kSecondResult : stage),
                    stage == kResult && !second_result && to.moments);
      } else if (activation.mode == Activation::identity) {
        owner.write_vectors(sums, Rounding<T>());
      } else {
        const RectifiedRounding<T> round(activation.mode == Activation::relu ? INFINITY : activation.alpha);
        owner.write_vectors(sums, round);
      }
    }
  };

  MICONV_INLINE bool by_boxes() const {
    return Gemm::kHasEpilogue && sizeof(T) == 2 && Tile::kTaps == 1 && to_.by_boxes;
  }
  MICONV_INLINE int team() const { return Tile::kTeams == 2 ? warp_ / 4 : 0; }
  MICONV_INLINE int first_row(int block) const {
    return ((Tile::kTeams == 2 ? 0 : warp_ / 4 * kRowBlocks) + block) * 64 + warp_ % 4 * kPatchRows;
  }
  MICONV_INLINE int64_t own_row(int block) const {
    return kRowBlocks == 1 ? own_rows_[0]
                           : __shfl_sync(~0u, own_rows_[block / 2], block % 2 * 16 + lane_ % 16);
  }
  MICONV_INLINE Columns columns(int block) const {
    return gemm_.columns(place_, place_.n * Tile::kN + block * Tile::kLine);
  }
  MICONV_INLINE const Slice<T>& residual() const { return to_.tensors.residual; }
  MICONV_INLINE int pitch(const Slice<T>& tensor) const {
    return Gemm::kHasEpilogue ? int(tensor.pixel_stride) : 1;
  }
  MICONV_INLINE bool requests_early() const {
    return to_.storing == Storing::row_vectors && first_stage_ != kBareSums &&
           !(kRich && to_.tensors.second_residual.data && to_.epilogue.add_after);
  }
  MICONV_INLINE uint32_t affine_table() const { return shared_ + kWarps * kWarpBytes + team() * kTableBytes; }

  // Patches are numbered as the sums lie: along each block of rows.
  MICONV_INLINE Patch<T> patch(int index, const PatchRows& rows, Storing storing) const {
    return {shared_ + warp_ * kWarpBytes + index % kBuffers * kPatchBytes,
            lane_,
            rows,
            columns(index % kColumnBlocks),
            gemm_.column_stride,
            storing};
  }

  MICONV_INLINE void write(const Sums& sums, const Slice<T>& tensor, bool with_moments) {
    if (by_boxes()) return write_boxes(sums, with_moments, Rounding<T>());
    // The same call thrice, so that the commonest cases compile to code with no branches.
    if (to_.storing != Storing::row_vectors) return write_as(to_.storing, sums, tensor, with_moments);
    if (with_moments) return write_as(Storing::row_vectors, sums, tensor, true);
    write_as(Storing::row_vectors, sums, tensor, false);
  }

  template <class Round>
  MICONV_INLINE void write_vectors(const Sums& sums, Round round) {
    if (by_boxes()) return write_boxes(sums, false, round);
    write_as(Storing::row_vectors, sums, to_.tensors.result, false, round);
  }

  template <class Round = Rounding<T>>
  MICONV_INLINE void write_as(Storing storing, const Sums& sums, const Slice<T>& tensor, bool with_moments,
                              Round round = {}) {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      const PatchRows rows(own_row(m), storing, lane_);
      const uint32_t counted_rows = with_moments ? __ballot_sync(~0u, rows.own >= 0) & 0xffff : 0;
#pragma unroll
      for (int block = 0; block < kColumnBlocks; ++block) {
        const Patch<T> here = patch(m * kColumnBlocks + block, rows, storing);
        here.write(sums + (m * kColumnBlocks + block) * kValues, round);
        here.copy_to(tensor.data, pitch(tensor));
        if (Gemm::kHasEpilogue && counted_rows) moments_[block].add(here, counted_rows, counted_ == 0);
      }
      counted_ += __popc(counted_rows);
    }
    __syncwarp();
  }

  template <class Round>
  MICONV_INLINE void write_boxes(const Sums& sums, bool with_moments, Round round) {
    await_boxes<0>();
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      const uint32_t counted_rows = with_moments ? __ballot_sync(~0u, own_row(m) >= 0) & 0xffff : 0;
#pragma unroll
      for (int block = 0; block < kColumnBlocks; ++block) {
        const int index = m * kColumnBlocks + block;
        if (index >= kBuffers) await_boxes<kBuffers - 1>();
        const PatchRows none{};
        const Patch<T> here = patch(index, none, Storing::row_vectors);
        here.write(sums + index * kValues, round);
        here.send(map_, place_.n * Tile::kN + block * Tile::kLine, place_.m * Tile::kM + first_row(m),
                  place_);
        if (counted_rows) moments_[block].add(here, counted_rows, counted_ == 0);
      }
      counted_ += __popc(counted_rows);
    }
    __syncwarp();
  }

  MICONV_INLINE void store_partial(const Sums& sums, int partial) const {
    constexpr int kOctets = Tile::kN / 8;
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      if (!__any_sync(~0u, own_row(m) >= 0)) continue;
      float4* to = to_.partials + ((partial * Tile::kM + first_row(m)) / kPatchRows * kOctets) * 32 + lane_;
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const float* four = sums + 4 * (m * kOctets + i);
        store_if(8 * i % Tile::kLine < columns(8 * i / Tile::kLine).count, to + 32 * i,
                 float4{four[0], four[1], four[2], four[3]});
      }
    }
  }

  // Fills all the buffers, from patch `first` on.
  MICONV_INLINE void request_residual(const Slice<T>& tensor, int first, Storing storing) const {
    await_boxes<0>();
#pragma unroll
    for (int index = first; index < first + kBuffers && index < kPatches; ++index)
      patch(index, PatchRows(own_row(index / kColumnBlocks), storing, lane_), storing)
          .request(tensor.data, pitch(tensor));
  }

  MICONV_INLINE void prefetch(const Slice<T>& tensor) const {
#pragma unroll
    for (int block = 0; block < kColumnBlocks; ++block)
#pragma unroll
      for (const int64_t row : own_rows_)
        if (const Columns at = columns(block); row >= 0 && at.count > 0)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(tensor.data + row * pitch(tensor) + at.offset));
  }

  MICONV_INLINE void fill_affine_table() {
    const Columns at = columns(0);
    sync_threads(kFirstBarrierId + team(), Tile::kTeamThreads);
#pragma unroll 1
    for (int column = (warp_ * 32 + lane_) % Tile::kTeamThreads; column < Tile::kN;
         column += Tile::kTeamThreads) {
      const int channel = at.channel + min(column, at.count - 1);
      shared_at<Affine<float>>(affine_table() + 8 * column) = to_.epilogue.affine(channel);
      if constexpr (kRich)
        shared_at<ActivationParameters<float>>(affine_table() + kAffineBytes + 8 * column) =
            to_.epilogue.parameters(channel);
    }
    sync_threads(kFirstBarrierId + team(), Tile::kTeamThreads);
    tabled_channel_ = at.channel;
  }

  const Gemm& gemm_;
  const Destination<T>& to_;
  const CUtensorMap& map_;
  const uint32_t shared_;
  const int warp_, lane_;
  const bool has_affine_;
  const int first_stage_;
  int tabled_channel_ = -1, counted_ = 0;
  TilePlace place_;
  int64_t own_rows_[(kRowBlocks + 1) / 2];  // lane l has row l % 16 of the warp's row block 2 i + l / 16
  RunningMoments<T> moments_[kColumnBlocks];
};

}  // namespace miconv::sm90
