// The count, mean and summed squared deviation of the values that a worker stores in each channel.
#pragma once

#include "common/epilogue.h"
#include "cpu/schedule.h"
#include "cpu/simd_math.h"

namespace miconv {

// Where a pixel's first channel lies among a worker's sums and in the result.
struct Pixel {
  int64_t sums, result;
};

class MomentTally {
 public:
  // The worker fills its own row of `moments`, if that is present.
  MomentTally(const View& moments, const Call& call, int64_t worker, int64_t block_channels)
      : channels_(moments.size[4]) {
    if (!moments) return;
    row_ = moments.data<float>(call) + worker * 3 * channels_;
    std::fill_n(row_, 3 * channels_, 0.f);
    vectors_.resize(ceil_div(block_channels, kLanes));
  }

  explicit operator bool() const { return row_; }

  // Counts in sums * scale + shift, rounded as it is stored. `first` is a multiple of kLanes.
  __attribute__((noinline)) void add(const float* sums, const Pixel* pixels, int64_t count, int64_t first,
                                     int64_t channels, const float* scale, const float* shift) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      const auto value = [&, affine = Affine<Floats>{load(scale + c), load(shift + c)}](int64_t i) {
        const Floats v = affine(load(sums + (pixels[i].sums - pixels[0].sums) + c));
        return widen_lanes<Element>(narrow_lanes<Element>(v));
      };
      Running& running = vectors_[(first + c) / kLanes];
      if (!running.count) running.pivot = value(0);
      // Deviations from the mean so far, in short stretches, lose nothing to cancellation.
      for (int64_t begin = 0; begin < count; begin += kStretch) {
        const int64_t end = std::min(count, begin + kStretch);
        Floats sum{}, squares{};
        for (int64_t i = begin; i < end; ++i) {
          const Floats deviation = value(i) - running.pivot - running.mean;
          sum += deviation;
          squares = multiply_add(deviation, deviation, squares);
        }
        running.count += end - begin;
        const Floats step = sum * (1.f / running.count);
        running.mean += step;
        running.squares += squares - sum * step;
      }
    }
  }

  // Ends a block. A worker meets each block once.
  void flush(const Block& block) {
    for (int64_t c = 0; row_ && c < block.count; c += kLanes) {
      const Running running = std::exchange(vectors_[c / kLanes], Running{});
      float* to = row_ + block.first + c;
      const int lanes = lanes_of(block.count - c);
      store(to, broadcast(float(running.count)), lanes);
      store(to + channels_, running.pivot + running.mean, lanes);
      store(to + 2 * channels_, running.squares, lanes);
    }
  }

 private:
  static constexpr int64_t kStretch = 32;

  // The mean is kept relative to the first value, so that a large mean does not swallow its small updates.
  struct Running {
    Floats pivot{}, mean{}, squares{};
    int64_t count = 0;
  };

  int64_t channels_;
  float* row_ = nullptr;
  std::vector<Running> vectors_;
};

}  // namespace miconv
