// From the sums of NVIDIA's matrix instructions straight to the result, with no pass through shared memory.
//
// A lane holds two columns in every eight, of two rows in every sixteen. The filter's rows are permuted so
// that those columns are runs of neighbouring channels, and each run moves as one access.
#pragma once

#include "common/moments.h"
#include "gpu/common/activate.h"
#include "gpu/common/outputs.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"

namespace miconv {

template <class T, int kN>
struct ChannelRuns {
  static constexpr int kOwn = kN / 4, kRun = kOwn < 16 / int(sizeof(T)) ? kOwn : 16 / sizeof(T);

  // Of a lane's i-th column, from the lane's first channel on.
  static MICONV_INLINE unsigned distance(unsigned i) { return i / kRun * 4 * kRun + i % kRun; }

  static MICONV_INLINE int channel_of(int column) {
    return column / 2 % 4 * kRun + distance(column / 8 * 2 + column % 2);
  }

  static bool fit(const Outputs<T>& to) {
    return to.channels % kRun == 0 && to.has_aligned_pixels(kRun * sizeof(T));
  }
};

// Whether in each tensor that is stored a plane's pixels are adjacent, and start at a multiple of 8 bytes.
template <class T>
bool has_aligned_planes(const Outputs<T>& to) {
  const auto aligned = [](const Slice<T>& each) {
    const uintptr_t steps = (each.sample_stride | each.channel_stride) * sizeof(T);
    return !each.data ||
           (each.pixel_stride == 1 && (reinterpret_cast<uintptr_t>(each.data) | steps) % 8 == 0);
  };
  return aligned(to.tensors.sums) && aligned(to.tensors.result) && aligned(to.tensors.second_result);
}

// In shared memory, for each set of kN columns in their order.
template <int kN>
struct alignas(16) ColumnTable {
  Affine<float> affine[kN];
  ActivationParameters<float> parameters[kN];

  // A channel past the last repeats that one.
  template <class T>
  MICONV_INLINE void fill(const Outputs<T>& to, int first, int sets, int threads) {
#pragma unroll 1
    for (int i = threadIdx.x; i < sets * kN; i += threads) {
      const int channel = min(first + i / kN * kN + ChannelRuns<T, kN>::channel_of(i % kN), to.channels - 1);
      this[i / kN].affine[i % kN] = to.epilogue.affine(channel);
      this[i / kN].parameters[i % kN] = to.epilogue.parameters(channel);
    }
  }
};

// For kBlocks blocks of 16 rows and kN columns. It needs a rich unit.
template <class T, int kN, int kBlocks, bool kMoments>
class PixelStore {
  using Runs = ChannelRuns<T, kN>;
  static constexpr int kOwn = Runs::kOwn, kRun = Runs::kRun, kPerWord = 4 / sizeof(T),
                       kWords = kRun / kPerWord;
  using Words = Pack<uint32_t, kWords>;
  static constexpr bool kStoresPlanes = kPerWord == 2 && kN <= 64 && !kMoments;  // others lack the registers
  static_assert(kRich);

 public:
  static constexpr int kRows = 2 * kBlocks;
  using Sums = float[kBlocks * kN / 2];

  struct Place {
    int sample, channel;  // the first of the kN
    int pixels[kRows];    // or -1
  };

  // `in_runs` is what ChannelRuns::fit says. With `in_planes`, each four of the 16 rows are pixels that exist
  // together, and make 8 aligned bytes of a plane.
  MICONV_INLINE PixelStore(const Outputs<T>& to, bool in_runs, bool in_planes = false)
      : to_(to),
        in_runs_(in_runs),
        in_planes_(in_planes),
        first_stage_(to.first_stage()),
        has_affine_(to.epilogue.has_affine()) {}

  MICONV_INLINE void prefetch(const Place& place) const {
    if (!in_runs_) return;
    const auto fetch = [&](const Slice<T>& tensor) {
      if (tensor.data)
        each_run([&](int row, int i) {
          if (i % (2 * kRun) == 0)  // two runs of the four lanes make a line
            asm volatile("{ .reg .pred p; setp.ge.s32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(
                             run<true>(tensor, place, row, i)),
                         "r"(left(place, i) > 0 ? place.pixels[row] : -1));
        });
    };
    fetch(to_.tensors.residual), fetch(to_.tensors.second_residual);
  }

  // Few warps are ever here, so each branch costs its full latency. The usual case has straight code.
  MICONV_INLINE void store(Sums& sums, const Place& place, const ColumnTable<kN>& table) {
    if (in_runs_) {
      to_.template apply<Sharing::nothing>(first_stage_, has_affine_, [&](bool second) {
        return Fragment<true>{*this, sums, place, table, second};
      });
    } else {
      to_.apply(first_stage_, has_affine_,
                [&](bool second) { return Fragment<false>{*this, sums, place, table, second}; });
    }
  }

  // Of all that kWarps warps have stored since the last call. `shares` is shared memory for kN of each warp.
  template <int kWarps, class Sync>
  MICONV_INLINE void store_moments(int row, int first_channel, Moments<float>* shares, Sync sync) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      auto own = Moments<float>::around(unpack<T>(pivots_[i / kPerWord], i % kPerWord), counted_, sums_[i],
                                        squares_[i]);
#pragma unroll 1
      for (int mask = 4; mask < 32; mask *= 2) {
        Moments<float> other;
#pragma unroll
        for (int field = 0; field < 3; ++field) other.values[field] = shuffle_xor(own.values[field], mask);
        own = own.values[0] > 0 ? own + other : other;
      }
      if (threadIdx.x % 32 < 4) shares[threadIdx.x / 32 * kN + quad() * kRun + Runs::distance(i)] = own;
      sums_[i] = squares_[i] = 0;
    }
    counted_ = 0;
    sync();
    if (const int channel = first_channel + threadIdx.x; threadIdx.x < kN && channel < to_.channels) {
      Moments<float> total = {};
#pragma unroll 1
      for (int warp = 0; warp < kWarps; ++warp) total = total + shares[warp * kN + threadIdx.x];
      total.store(to_.moments, row, to_.channels, channel);
    }
    sync();
  }

 private:
  static MICONV_INLINE int quad() { return threadIdx.x % 4; }
  static MICONV_INLINE int at(int row, int i) { return row / 2 * kN / 2 + i / 2 * 4 + row % 2 * 2 + i % 2; }

  // How many channels there are from the lane's i-th on.
  MICONV_INLINE int left(const Place& place, int i) const {
    return to_.channels - place.channel - quad() * kRun - int(Runs::distance(i));
  }

  template <bool kInRuns>
  static MICONV_INLINE T* run(const Slice<T>& tensor, const Place& place, int row, int i) {
    const int channel = place.channel + quad() * kRun;
    if (!kInRuns) return tensor.at({place.sample, channel + Runs::distance(i), place.pixels[row]});
    char* first = reinterpret_cast<char*>(tensor.data + place.sample * tensor.sample_stride + channel);
    const uint32_t pitch_bytes = uint32_t(tensor.pixel_stride) * uint32_t(sizeof(T));
    return reinterpret_cast<T*>(first + uint64_t(uint32_t(place.pixels[row])) * pitch_bytes) +
           Runs::distance(i);
  }

  template <bool kInRuns>
  struct Fragment {
    PixelStore& owner;
    Sums& sums;
    const Place& place;
    const ColumnTable<kN>& table;
    bool second_result;

    template <class Visit>
    MICONV_INLINE void with_affine(Visit visit) {
#pragma unroll
      for (int i = 0; i < kOwn; i += 2) {
        const float4 lines = reinterpret_cast<const float4&>(table.affine[4 * i + 2 * quad()]);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          visit(sums[at(row, i)], Affine<float>{lines.x, lines.y});
          visit(sums[at(row, i + 1)], Affine<float>{lines.z, lines.w});
        }
      }
    }

    template <class Visit>
    MICONV_INLINE void with_residual(Visit visit, bool second = false) {
      const Slice<T>& tensor = second ? owner.to_.tensors.second_residual : owner.to_.tensors.residual;
      Words loaded[kRows][kOwn / kRun] = {};
      each_run([&](int row, int i) {
        const T* from = run<kInRuns>(tensor, place, row, i);
        Words& words = loaded[row][i / kRun];
        if constexpr (kInRuns) {  // a run that does not exist reads the tensor's first, which spares a branch
          words = *reinterpret_cast<const Words*>(count(row, i) > 0 ? from : tensor.data);
        } else {
          words = gather(from, tensor.channel_stride, count(row, i));
        }
      });
      each_run([&](int row, int i) {
#pragma unroll
        for (int j = 0; j < kRun; ++j)
          visit(sums[at(row, i + j)], unpack<T>(loaded[row][i / kRun].at[j / kPerWord], j % kPerWord));
      });
    }

    MICONV_INLINE void activate(bool = false) {
      const Outputs<T>& to = owner.to_;
      const ActivationParameters<float>* own = table.parameters + 2 * quad();
      activate_all(
          to.tensors.activation(to.epilogue, second_result), sums,
          [&](unsigned index) { return own[index / 4 % (kN / 8) * 8 + index % 2]; },
          to.has_uniform_parameters());
    }

    MICONV_INLINE void store(int stage) {
      const Slice<T>& tensor = owner.to_.tensors.output(second_result ? kSecondResult : stage);
      Words rounded[kRows][kOwn / kRun];
      each_run([&](int row, int i) {
        Words& words = rounded[row][i / kRun];
#pragma unroll
        for (int j = 0; j < kRun; j += kPerWord) {
          if constexpr (kPerWord == 2) {
            words.at[j / 2] = pack_pair<T>(sums[at(row, i + j)], sums[at(row, i + j + 1)]);
          } else {
            words.at[j] = bit_cast<uint32_t>(sums[at(row, i + j)]);
          }
        }
        T* to = run<kInRuns>(tensor, place, row, i);
        if constexpr (kInRuns) {
          store_if(count(row, i) > 0, to, words);
        } else if (!(kStoresPlanes && owner.in_planes_)) {
          const auto elements = bit_cast<Pack<T, kRun>>(words);
#pragma unroll
          for (int j = 0; j < kRun; ++j, to += tensor.channel_stride)
            store_if(j < count(row, i), to, elements.at[j]);
        }
      });
      if (!kInRuns && kStoresPlanes && owner.in_planes_) owner.store_in_planes(tensor, place, rounded);
      if (kMoments && stage == kResult && !second_result) owner.tally(place, rounded);
    }

    MICONV_INLINE int count(int row, int i) const { return place.pixels[row] < 0 ? 0 : owner.left(place, i); }
  };

  template <class Visit>
  static MICONV_INLINE void each_run(Visit visit) {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
#pragma unroll
      for (int i = 0; i < kOwn; i += kRun) visit(row, i);
  }

  static MICONV_INLINE Words gather(const T* from, int64_t stride, int count) {
    Pack<T, kRun> elements = {};
#pragma unroll
    for (int j = 0; j < kRun; ++j, from += stride)
      if (j < count) elements.at[j] = *from;
    return bit_cast<Words>(elements);
  }

  // Transposed, a lane has two pixels of a channel in each eight. It trades one pair with its neighbour.
  MICONV_INLINE void store_in_planes(const Slice<T>& tensor, const Place& place,
                                     const Words (&rounded)[kRows][kOwn / kRun]) const {
    const int lane = threadIdx.x % 32, channel = place.channel + lane / 8 * kRun + lane / 4 % 2;
    const bool odd = lane % 2;
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      const int pixel =
          __shfl_sync(~0u, odd ? place.pixels[row + 1] : place.pixels[row], (lane & 2) * 8 + odd);
      T* first = tensor.data + place.sample * tensor.sample_stride + channel * tensor.channel_stride + pixel;
#pragma unroll
      for (int i = 0; i < kOwn; i += 2) {
        uint32_t pairs[2];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                       : "=r"(pairs[half])
                       : "r"(rounded[row + half][i / kRun].at[i % kRun / kPerWord]));
        const uint32_t traded = __shfl_xor_sync(~0u, odd ? pairs[0] : pairs[1], 1);
        store_if(pixel >= 0 && channel + int(Runs::distance(i)) < to_.channels,
                 first + Runs::distance(i) * tensor.channel_stride,
                 Pack<uint32_t, 2>{{odd ? traded : pairs[0], odd ? pairs[1] : traded}});
      }
    }
  }

  // The sums are of the deviations from the first value that the lane has stored.
  MICONV_INLINE void tally(const Place& place, const Words (&rounded)[kRows][kOwn / kRun]) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (place.pixels[row] < 0) continue;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const uint32_t word = rounded[row][i / kRun].at[i % kRun / kPerWord];
        if (!counted_) pivots_[i / kPerWord] = word;
        const float deviation =
            unpack<T>(word, i % kPerWord) - unpack<T>(pivots_[i / kPerWord], i % kPerWord);
        sums_[i] += deviation, squares_[i] += deviation * deviation;
      }
      ++counted_;
    }
  }

  const Outputs<T>& to_;
  const bool in_runs_, in_planes_;
  const int first_stage_;
  const bool has_affine_;
  int counted_ = 0;
  uint32_t pivots_[kOwn / kPerWord] = {};
  float sums_[kOwn] = {}, squares_[kOwn] = {};
};

}  // namespace miconv
