// What the depthwise kernels share. A thread takes a patch of pixels in one or two channels. It loads each
// source row under the patch once, and uses it for all the patch's rows and a chunk of a filter row's taps.
#pragma once

#include "gpu/common/axis_walk.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"

namespace miconv::depthwise {

using T = MICONV_ELEMENT;
using S = Accumulator<T>;
constexpr int kThreads = 128;

// Neighbouring pixels of a patch lie kStep taps apart in the source. With one tap to a chunk, any step goes.
template <int kTapsPerChunk, int kSourceStep, int kRowsPerPart, int kPatchHeight, int kPatchWidth,
          int kChannelsPerThread>
struct Shape {
  static constexpr int kTaps = kTapsPerChunk, kStep = kSourceStep, kChannels = kChannelsPerThread;
  static constexpr int kFilterRows = kRowsPerPart;  // that unrolled code takes at a time
  static constexpr int kHeight = kPatchHeight, kWidth = kPatchWidth, kSpan = (kWidth - 1) * kStep + kTaps;
};

// Under dilation, the pixels that share source pixels are `interleave` apart, and patches interleave.
struct PatchAxis : AxisWalk {
  Divisor interleave, patches;
  int taps_apart;  // of a patch's neighbouring pixels

  PatchAxis() = default;
  PatchAxis(const Arguments& arguments, int axis)
      : AxisWalk(arguments.geometry(), axis, arguments.integer("backward_data")),
        interleave(arguments.list("interleave")[axis]),
        patches(arguments.list("patches")[axis]),
        taps_apart(interleave.value * position_step / source_step) {}

  template <class Shape>
  __host__ __device__ int load_step() const {
    return Shape::kTaps == 1 ? position_step : source_step;
  }
  __host__ __device__ int store_step() const { return interleave.value * phases.value; }

  // Takes this axis's digit off a patch's number, and returns the patch's first position.
  MICONV_INLINE int peel_patch(int& number, int extent) const {
    int patch = patches.peel(number);
    const int strand = interleave.peel(patch);
    return patch * extent * interleave.value + strand;
  }
};

struct Tensor {
  T* data = nullptr;
  int64_t stride[5];
  int step_bytes;  // between the pixels of a thread's row

  Tensor(const View& view, int step) : step_bytes(int(view.stride[4] * step * sizeof(T))) {
    std::copy_n(view.stride, 5, stride);
  }
};

// A thread's channels and patches. The digits of a block's number are its channels, its part of the filter
// or phase, and its worker, which takes every `workers`-th round of patches.
struct Layout {
  PatchAxis axes[3];
  Divisor lanes, channel_blocks, parts;  // `lanes` neighbouring threads take neighbouring channels
  int channels, patches, workers;

  explicit Layout(const Arguments& arguments)
      : axes{{arguments, 0}, {arguments, 1}, {arguments, 2}},
        lanes(arguments.integer("lanes")),
        channel_blocks(arguments.integer("channel_blocks")),
        parts(arguments.integer("parts")),
        channels(int(arguments.integer("channels"))),
        patches(int(arguments.geometry().n) * axes[0].patches.value * axes[1].patches.value *
                axes[2].patches.value),
        workers(int(arguments.integer("workers"))) {}

  Grid grid(size_t shared_bytes = 0) const {
    return {dim3(channel_blocks.value * parts.value * workers), dim3(kThreads), shared_bytes};
  }
};

struct Thread {
  int lane, first_lane, part, worker, first_patch, patch_step;

  explicit MICONV_INLINE Thread(const Layout& layout) : worker(blockIdx.x), first_patch(threadIdx.x) {
    const int round = layout.lanes.quotient(kThreads);
    lane = layout.lanes.peel(first_patch);
    first_lane = layout.channel_blocks.peel(worker) * layout.lanes.value;
    part = layout.parts.peel(worker);
    first_patch += worker * round;
    patch_step = layout.workers * round;
  }
};

// A bit for each of kCount places, `step` apart from `first` on, that lies in [0, size).
template <int kCount>
MICONV_INLINE uint32_t inside_mask(int first, int step, int size) {
  if (step == 1) return ~(~0u << min(max(size - first, 0), kCount)) & ~0u << min(max(-first, 0), kCount);
  uint32_t mask = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) mask |= uint32_t(unsigned(first + i * step) < unsigned(size)) << i;
  return mask;
}

// A thread's channels of one pixel. As an integer, two 16-bit ones stay in one register until they are
// widened.
template <int kChannels>
using Word = std::conditional_t<sizeof(T) * kChannels == 4, uint32_t, Pack<T, kChannels>>;

template <int kChannels>
MICONV_INLINE Word<kChannels>& word_at(const T* first, int index, int stride_bytes) {
  char* bytes = reinterpret_cast<char*>(const_cast<T*>(first));
  return *reinterpret_cast<Word<kChannels>*>(bytes + int64_t(index) * stride_bytes);
}

// Some pixels of one row.
template <int kCount, int kChannels>
struct Row {
  Word<kChannels> words[kCount] = {};

  // Leaves alone the pixels whose bit of the mask is clear.
  MICONV_INLINE void load(const T* first, int stride_bytes, uint32_t mask) {
    pin_on_amd(stride_bytes), pin_on_amd(mask);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Word<kChannels>& word = word_at<kChannels>(first, i, stride_bytes);
      if (mask >> i & 1) words[i] = word;
    }
  }

  MICONV_INLINE S at(int i, int c) const {
    if constexpr (sizeof(T) * kChannels == 4) {
      return unpack<T>(words[i], c);
    } else {
      return widen(words[i].at[c]);
    }
  }

  MICONV_INLINE void widen_to(S (&values)[kCount * kChannels]) const {
#pragma unroll
    for (int e = 0; e < kCount * kChannels; ++e) {
      values[e] = at(e / kChannels, e % kChannels);
#if defined(__CUDA_ARCH__)
      // Otherwise the compiler widens the value again in each branch that uses it.
      if constexpr (sizeof(T) == 2) asm volatile("" : "+f"(values[e]));
#endif
    }
  }
};

// Adds up the values of those threads, among each 32, that have the same channels, and leaves the totals in
// shares[32 i + lane].
template <class Value>
MICONV_INLINE void share_totals(const Layout& layout, Value value, Value (&shares)[kThreads]) {
  for (int mask = 16; mask >= layout.lanes.value; mask /= 2) {
    struct ValueParts {
      S at[sizeof(Value) / sizeof(S)];
    } other = bit_cast<ValueParts>(value);
#pragma unroll
    for (S& word : other.at) word = shuffle_xor(word, mask);
    value = value + bit_cast<Value>(other);
  }
  __syncthreads();
  shares[threadIdx.x] = value;
  __syncthreads();
}

}  // namespace miconv::depthwise
