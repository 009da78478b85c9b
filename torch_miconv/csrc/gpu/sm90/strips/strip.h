// What the kernels of depthwise_sm90 share. A thread block takes a strip of columns in some channels, and
// goes down it a row of results at a time. Its last warp feeds the source's rows through a ring of stages.
#pragma once

#include "gpu/common/pack.h"
#include "gpu/sm90/tensor_map.h"

namespace miconv::strips {

using T = MICONV_ELEMENT;
using sm90::Barrier;
constexpr int kBarrierBytes = 256;  // for up to 16 stages; as in depthwise_sm90.py
constexpr int kMostSharedBytes = 227 * 1024;

// A step brings kStride rows of the source, which reach kOpen rows of results.
template <int kFilterSide, int kFilterStride, int kChannelsPerThread, int kColumnsPerThread, int kMostThreads>
struct StripShape {
  static constexpr int kSide = kFilterSide, kStride = kFilterStride, kThreads = kMostThreads;
  static constexpr int kChannels = kChannelsPerThread, kColumns = kColumnsPerThread;
  static constexpr int kValues = kColumns * kChannels, kSpan = (kColumns - 1) * kStride + kSide;
  static constexpr int kOpen = ceil_div(kSide, kStride);
};

// The rows of results are numbered across the batch, and a thread block takes one band of them.
struct StripLayout {
  Divisor lanes, channel_blocks, strips, height;  // `lanes` neighbouring threads take neighbouring channels
  int slots, channels, width, rows, band, pad[2];
  int stages, stage_bytes, ring_offset;

  explicit StripLayout(const Arguments& arguments) {
    const auto item = [&](const char* name, int index) { return int(arguments.list(name)[index]); };
    channels = item("sizes", 1), height = Divisor(item("sizes", 2)), width = item("sizes", 3);
    rows = item("sizes", 0) * height.value, band = item("band", 0);
    pad[0] = item("pad", 0), pad[1] = item("pad", 1);
    lanes = Divisor(item("threads", 0)), slots = item("threads", 1);
    channel_blocks = Divisor(item("blocks", 0)), strips = Divisor(item("blocks", 1));
    stages = item("ring", 0), stage_bytes = item("ring", 1), ring_offset = item("ring", 2);
  }

  // The threads that compute.
  __host__ __device__ int users() const { return ceil_div(lanes.value * slots, 32) * 32; }

  Grid grid(size_t shared_bytes) const {
    return {dim3(channel_blocks.value * strips.value * ceil_div(rows, band)), dim3(users() + 32),
            shared_bytes};
  }

  // Calls visit(n, first row, rows) for each image in a band.
  template <class Visit>
  MICONV_INLINE void walk(int number, Visit visit) const {
    int n = number * band, left = min(band, rows - n);
#pragma unroll 1
    for (int p = height.peel(n); left > 0; ++n, p = 0) {
      const int count = min(left, height.value - p);
      visit(n, p, count);
      left -= count;
    }
  }
};

// The digits of a block's number are its channels, its strip and its band. A thread's slot is its columns.
template <class Shape>
struct StripThread {
  int lane, slot, block_channels, first_channel, first_column, band;
  int share;    // among the blocks that have the same channels
  int columns;  // how many of its own exist

  explicit MICONV_INLINE StripThread(const StripLayout& layout) : slot(threadIdx.x), band(blockIdx.x) {
    lane = layout.lanes.peel(slot);
    block_channels = layout.lanes.value * Shape::kChannels;
    first_channel = layout.channel_blocks.peel(band) * block_channels;
    share = band;
    first_column = layout.strips.peel(band) * layout.slots * Shape::kColumns;
    columns = slot < layout.slots && channel() < layout.channels ? layout.width - column() : 0;
    columns = max(min(columns, Shape::kColumns), 0), slot = min(slot, layout.slots - 1);
  }

  MICONV_INLINE int channel() const { return first_channel + lane * Shape::kChannels; }
  MICONV_INLINE int column() const { return first_column + slot * Shape::kColumns; }
  MICONV_INLINE int pixel_bytes() const { return block_channels * sizeof(T); }

  // Of the thread's first pixel in a box that has `step` pixels for each column.
  MICONV_INLINE int offset_bytes(int step) const {
    return slot * Shape::kColumns * step * pixel_bytes() + lane * Shape::kChannels * sizeof(T);
  }
};

// Shared memory holds the barriers, a table of the kernel's own, and the stages.
class RowRing {
 public:
  // All the threads call this.
  explicit MICONV_INLINE RowRing(const StripLayout& layout) : layout_(layout) {
    if (threadIdx.x < layout.stages) {
      Barrier{base() + 16 * threadIdx.x}.initialise(1);
      Barrier{base() + 16 * threadIdx.x + 8}.initialise(layout.users() / 32);
      sm90::publish_shared();
    }
    __syncthreads();
  }

  // Once the threads have taken every stage, the table may run on over them.
  static MICONV_INLINE float* table() { return &sm90::shared_at<float>(base() + kBarrierBytes); }

  // load(address, barrier) starts the copies of `bytes`.
  template <class Load>
  MICONV_INLINE void feed(int bytes, Load load) {
    emptied().wait(parity_ ^ 1);
    filled().arrive_expecting(bytes);
    load(stage(), filled());
    advance();
  }

  // Returns the next stage's address, and gives back the one before it, whose values must have been used.
  // An arrival can overtake reads that were only issued, and TMA then writes under them.
  MICONV_INLINE uint32_t take() {
    filled().wait(parity_);
    __syncwarp();
    if (taken_.address) taken_.arrive();
    taken_ = {threadIdx.x % 32 ? 0 : emptied().address};
    const uint32_t address = stage();
    advance();
    return address;
  }

  MICONV_INLINE void sync_users() const { sm90::sync_threads(1, layout_.users()); }

 private:
  static MICONV_INLINE uint32_t base() {
    extern __shared__ __align__(128) char shared_memory[];
    return uint32_t(__cvta_generic_to_shared(shared_memory));
  }
  MICONV_INLINE Barrier filled() const { return {base() + 16 * index_}; }
  MICONV_INLINE Barrier emptied() const { return {base() + 16 * index_ + 8}; }
  MICONV_INLINE uint32_t stage() const { return base() + layout_.ring_offset + index_ * layout_.stage_bytes; }
  MICONV_INLINE void advance() {
    if (++index_ == layout_.stages) index_ = 0, parity_ ^= 1;
  }

  const StripLayout& layout_;
  int index_ = 0, parity_ = 0;
  Barrier taken_{0};  // in a warp's first lane
};

// A thread's channels of some neighbouring pixels, as they lie in memory.
template <class Shape, int kCount>
struct Pixels {
  using Words = Pack<uint32_t, Shape::kChannels / 2>;
  Words words[kCount];

  MICONV_INLINE void read(uint32_t address, int pixel_bytes) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] = sm90::shared_at<Words>(address + i * pixel_bytes);
  }

  MICONV_INLINE float at(int e) const {
    return unpack<T>(words[e / Shape::kChannels].at[e % Shape::kChannels / 2], e % 2);
  }
};

// What a step brings of the source for one thread.
template <class Shape>
class Window {
 public:
  static MICONV_INLINE int row_bytes(const StripLayout& layout, const StripThread<Shape>& thread) {
    return ((layout.slots * Shape::kColumns - 1) * Shape::kStride + Shape::kSide) * thread.pixel_bytes();
  }

  // The step whose first rows lie under the first taps for the results of row p.
  static MICONV_INLINE void load(const CUtensorMap& map, uint32_t stage, Barrier landed,
                                 const StripLayout& layout, const StripThread<Shape>& thread, int n, int p) {
    sm90::load_box(map, stage, landed, thread.first_channel,
                   thread.first_column * Shape::kStride - layout.pad[1], p * Shape::kStride - layout.pad[0],
                   n);
  }

  MICONV_INLINE void read(uint32_t stage, const StripLayout& layout, const StripThread<Shape>& thread) {
#pragma unroll
    for (int i = 0; i < Shape::kStride; ++i) {
      Pixels<Shape, Shape::kSpan> row;
      row.read(stage + i * row_bytes(layout, thread) + thread.offset_bytes(Shape::kStride),
               thread.pixel_bytes());
#pragma unroll
      for (int e = 0; e < Shape::kSpan * Shape::kChannels; ++e) {
        values_[i][e] = row.at(e);
        asm volatile("" : "+f"(values_[i][e]));  // or it is widened again in each branch that uses it
      }
    }
  }

  // Calls visit(r, s, e, pixel) for each product with value e of the row of results opened `age` steps ago.
  template <class Visit>
  MICONV_INLINE void for_each_product(int age, Visit visit) const {
    constexpr int kChannels = Shape::kChannels;
#pragma unroll
    for (int i = 0; i < Shape::kStride; ++i)
#pragma unroll
      for (int s = 0; s < Shape::kSide; ++s)
#pragma unroll
        for (int e = 0; e < Shape::kValues; ++e)
          if (const int r = age * Shape::kStride + i; r < Shape::kSide)
            visit(r, s, e, values_[i][(e / kChannels * Shape::kStride + s) * kChannels + e % kChannels]);
  }

 private:
  float values_[Shape::kStride][Shape::kSpan * Shape::kChannels];
};

}  // namespace miconv::strips
