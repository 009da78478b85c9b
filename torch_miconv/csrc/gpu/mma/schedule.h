// What each thread block does. A task is a whole tile or, for the last tiles, one part of a tile's sum.
#pragma once

#include "gpu/common/divisor.h"
#include "gpu/common/runtime.h"

namespace miconv::mma {

template <class Gemm>
struct Task {
  typename Gemm::Place place;
  int tile, split, steps;  // a part may run past the end of the sum, where it meets zeros
  bool is_part;
};

template <class Gemm>
struct Schedule {
  int tasks, whole_tiles;
  Divisor split_tiles, splits;
  bool joins;  // whether this is the second launch, whose tasks are to add up the split tiles

  MICONV_INLINE Task<Gemm> task(const Gemm& gemm, int number) const {
    const bool is_part = !joins && number >= whole_tiles;
    int split = 0, tile = joins ? whole_tiles + number : number;
    if (is_part) split = number - whole_tiles, tile = whole_tiles + split_tiles.peel(split);
    const auto place = gemm.place(tile);
    int steps = gemm.steps(place);
    if (is_part) steps = splits.quotient(steps + splits.value - 1);
    return {place, tile, split, steps, is_part};
  }
};

// Takes a loader through the steps of this thread block's tasks, as pipeline.h describes.
template <class Gemm>
class Feed : public Gemm::Loader {
 public:
  MICONV_INLINE Feed(const Gemm& gemm, const Schedule<Gemm>& schedule, char* shared)
      : Gemm::Loader(gemm, shared), gemm_(gemm), schedule_(schedule), task_(blockIdx.x) {
    if constexpr (!Gemm::kPersistent) open();
  }

  MICONV_INLINE bool next() {
    if constexpr (Gemm::kPersistent) {
      if (steps_left_ == 0 && task_ < schedule_.tasks && !schedule_.joins) open();
    }
    this->advance();
    return steps_left_-- > 0;
  }

 private:
  MICONV_INLINE void open() {
    const Task<Gemm> task = schedule_.task(gemm_, task_);
    this->start_before(task.place, task.split * task.steps);
    steps_left_ = task.steps;
    task_ += gridDim.x;
  }

  const Gemm& gemm_;
  const Schedule<Gemm>& schedule_;
  int task_, steps_left_ = 0;
};

}  // namespace miconv::mma
