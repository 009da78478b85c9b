// Fetching the memory that is needed next, a little at a time, while the arithmetic runs. The hardware's own
// prefetchers rest while a kernel works from its caches, and see a block of a tensor only as short, separate
// runs.
#pragma once

#include "common/kernel.h"

namespace miconv {

constexpr int64_t kLineBytes = 64;

MICONV_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// A loop that runs a sweep prefetches `address` at each step, and moves it on.
struct Sweep {
  uintptr_t address;
  int64_t step;

  static Sweep over(const float* data, int64_t floats, int64_t steps) {
    return {reinterpret_cast<uintptr_t>(data),
            std::min(kLineBytes, ceil_div(floats * int64_t(sizeof(float)), steps))};
  }
};

// Strided memory, as runs of adjacent cache lines. It is never read, so it may overshoot its tensor.
class Region {
 public:
  Region() = default;

  template <class T, int rank>
  Region(const T* data, const int64_t (&sizes)[rank], const int64_t (&strides)[rank])
      : start_(reinterpret_cast<uintptr_t>(data)) {
    for (int i = 0; i < rank; ++i) {
      if (sizes[i] <= 0) return;
      if (sizes[i] == 1 || strides[i] <= 0) continue;
      const Level level{sizes[i], strides[i] * int64_t(sizeof(T))};
      int at = end_++;
      for (; at > 0 && levels_[at - 1].stride > level.stride; --at) levels_[at] = levels_[at - 1];
      levels_[at] = level;
    }
    int64_t run_bytes = sizeof(T);
    for (; first_ < end_ && levels_[first_].stride < run_bytes + kLineBytes; ++first_)
      run_bytes += (levels_[first_].size - 1) * levels_[first_].stride;
    for (; first_ + 1 < end_ && levels_[first_ + 1].stride == levels_[first_].size * levels_[first_].stride;
         ++first_)
      levels_[first_ + 1] = {levels_[first_].size * levels_[first_ + 1].size, levels_[first_].stride};
    left_ = run_lines_ = ceil_div(int64_t(start_ % kLineBytes) + run_bytes, kLineBytes);
    for (int i = first_; i < end_; ++i) left_ *= levels_[i].size;
  }

  // Spreads the lines over the next `ticks` calls of tick(), in bursts.
  void pace(int64_t ticks) { burst_lines_ = std::min(kLongestBurst, ceil_div(left_, ticks)); }

  MICONV_INLINE void tick() {
    if (left_) burst(std::min(burst_lines_, left_));
  }

 private:
  friend class Prefetcher;

  // A longer burst would fill the queue of cache misses, and hold up the arithmetic's own loads.
  static constexpr int64_t kLongestBurst = 96;

  struct Level {
    int64_t size, stride, index = 0;
  };

  __attribute__((noinline)) void burst(int64_t count) {
    for (left_ -= count; count > 0;) {
      const int64_t end = std::min(run_lines_, line_ + count);
      for (int64_t line = line_; line < end; ++line) prefetch(start_ + line * kLineBytes);
      count -= end - line_;
      line_ = end == run_lines_ ? 0 : end;
      for (int i = first_; !line_ && i < end_; ++i) {
        Level& level = levels_[i];
        start_ += level.stride;
        if (++level.index < level.size) break;
        start_ -= level.stride * level.size;
        level.index = 0;
      }
    }
  }

  uintptr_t start_ = 0;
  int64_t left_ = 0, run_lines_ = 0, line_ = 0, burst_lines_ = 0;  // in lines
  Level levels_[5];  // from first_ to end_, those that are not part of a run; the smallest stride first
  int first_ = 0, end_ = 0;
};

// Spreads regions over a number of loops of equal length. A sweep is the better way, being even: one long run
// is swept along, and many short ones are swept across, a line of each at a time. Any other region goes in
// bursts between the loops.
class Prefetcher {
 public:
  void start(int64_t loops, int64_t steps) {
    loops_ = loops, steps_ = std::max<int64_t>(steps, 1);
    queued_ = next_ = sweeps_ = credit_ = 0;
    bursts_.left_ = 0;
  }

  void add(const Region& region) {
    if (!region.left_) return;
    const int levels = region.end_ - region.first_;
    const Region::Level& runs = region.levels_[std::min(region.first_, 4)];
    if (levels == 0) {
      queue({{region.start_, kLineBytes}, ceil_div(region.left_, steps_), 1});
    } else if (levels == 1 && 3 * runs.size > 2 * steps_) {
      queue({{region.start_, runs.stride}, ceil_div(runs.size - steps_ / 8, steps_), region.run_lines_});
    } else if (!bursts_.left_) {
      bursts_ = region;
      bursts_.pace(loops_);
    }
  }

  // To be called before each loop.
  MICONV_INLINE void aim(Sweep& sweep) {
    bursts_.tick();
    if (next_ == queued_ || (credit_ -= sweeps_) > 0) return void(sweep.step = 0);
    credit_ += loops_;
    Sweeps& sweeps = queue_[next_];
    sweep = {sweeps.first.address + sweeps.done * steps_ * sweeps.first.step, sweeps.first.step};
    if (++sweeps.done < sweeps.per_column) return;
    sweeps.done = 0;
    sweeps.first.address += kLineBytes;
    next_ += --sweeps.columns == 0;
  }

 private:
  // Sweeps that follow on from one another, and then start again a line further.
  struct Sweeps {
    Sweep first;
    int64_t per_column, columns, done = 0;
  };

  void queue(const Sweeps& sweeps) {
    queue_[queued_++] = sweeps;
    sweeps_ += sweeps.per_column * sweeps.columns;
  }

  int64_t loops_, steps_, queued_ = 0, next_ = 0, sweeps_, credit_;
  Sweeps queue_[4];
  Region bursts_;
};

}  // namespace miconv
