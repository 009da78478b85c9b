// How a convolution is cut into items, each a block of channels over a box of cells, and shared among
// workers. solvers/cpu/tiled.py chooses the sizes.
#pragma once

#include "cpu/matrix.h"

namespace miconv {

// The offsets 0, stride, 2 * stride, ...
inline std::vector<int64_t> multiples(int64_t count, int64_t stride) {
  std::vector<int64_t> offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * stride;
  return offsets;
}

// Cuts `count` things into the fewest, nearly equal parts of at most `most`, and calls visit(first, size).
template <class Visit>
MICONV_INLINE void for_each_part(int64_t count, int64_t most, Visit visit) {
  if (!count) return;
  const int64_t parts = ceil_div(count, most), size = count / parts, larger = count % parts;
  for (int64_t part = 0, first = 0; part < parts; first += size + (part++ < larger))
    visit(first, size + (part < larger));
}

// Along the batch, depth, height and width.
struct Box {
  int64_t first[4], size[4];

  int64_t cells() const { return size[0] * size[1] * size[2] * size[3]; }
  bool same_size(const Box& other) const { return std::equal(size, size + 4, other.size); }
};

// Calls visit(n, d, h, w) for every position of a box of this size, in order.
template <class Visit>
MICONV_INLINE void for_each_position(const int64_t (&size)[4], Visit visit) {
  for (int64_t n = 0; n < size[0]; ++n)
    for (int64_t d = 0; d < size[1]; ++d)
      for (int64_t h = 0; h < size[2]; ++h)
        for (int64_t w = 0; w < size[3]; ++w) visit(n, d, h, w);
}

// All the cells, cut into boxes. Only the last box along an axis may be smaller than `full`.
struct BoxGrid {
  int64_t cells[4], parts[4], boxes = 1;
  Box full{};

  explicit BoxGrid(const Arguments& arguments) {
    for (int axis = 0; axis < 4; ++axis) {
      cells[axis] = arguments.list("cells")[axis];
      full.size[axis] = arguments.list("box")[axis];
      boxes *= parts[axis] = ceil_div(cells[axis], full.size[axis]);
    }
  }

  Box at(int64_t index) const {
    Box box;
    for (int axis = 3; axis >= 0; index /= parts[axis--]) {
      box.first[axis] = index % parts[axis] * full.size[axis];
      box.size[axis] = std::min(full.size[axis], cells[axis] - box.first[axis]);
    }
    return box;
  }
};

// Adjacent channels of one group. `first` counts from the start of the tensor.
struct Block {
  int64_t group, first, count;
  int64_t first_vector;  // each group starts a new vector
};

// The channels that lie along the vectors' lanes, cut into blocks.
struct ColumnBlocks {
  int64_t groups, per_group;
  int lanes;  // channels per vector
  int64_t block_vectors, group_vectors, group_blocks, blocks;

  explicit ColumnBlocks(const Arguments& arguments)
      : groups(arguments.list("columns")[0]),
        per_group(arguments.list("columns")[1]),
        lanes(int(arguments.list("columns")[2])),
        block_vectors(arguments.integer("block")),
        group_vectors(ceil_div(per_group, lanes)),
        group_blocks(ceil_div(group_vectors, block_vectors)),
        blocks(groups * group_blocks) {}

  Block at(int64_t index) const {
    const int64_t group = index / group_blocks, vector = index % group_blocks * block_vectors;
    return {group, group * per_group + vector * lanes,
            std::min(block_vectors * lanes, per_group - vector * lanes), group * group_vectors + vector};
  }
};

// Each worker's row of the scratch tensor, carved up while a step is prepared.
class Scratch {
 public:
  explicit Scratch(const Arguments& arguments) : view_(arguments.view("scratch")) {}

  int64_t workers() const { return view_.size[0]; }

  // The offset of a new piece.
  int64_t reserve(int64_t floats) {
    const int64_t offset = used_;
    used_ += ceil_div(floats, kLanes) * kLanes;
    if (used_ > view_.size[1]) throw std::logic_error("a CPU kernel was given too little scratch memory");
    return offset;
  }

  float* of(const Call& call, int64_t worker) const {
    return view_.data<float>(call) + worker * view_.size[1];
  }

 private:
  View view_;
  int64_t used_ = 0;
};

// Calls work(worker) for each worker. The workers never wait for one another, so they may run in turn.
template <class Work>
void run_workers(const Call& call, int64_t workers, Work work) {
  if (workers == 1) return work(0);
  call.parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(worker);
  });
}

// Where share `index` of `shares` begins.
inline int64_t share_start(int64_t count, int64_t index, int64_t shares) {
  return count / shares * index + count % shares * index / shares;
}

}  // namespace miconv
