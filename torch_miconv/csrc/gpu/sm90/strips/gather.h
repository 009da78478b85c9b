// Forward, and backward-data at stride 1 with the filter turned round. A thread keeps its channels' weights,
// and the sums of the rows that are open, in registers.
#pragma once

#include "common/epilogue.h"
#include "common/moments.h"
#include "gpu/common/activate.h"
#include "gpu/sm90/strips/strip.h"

namespace miconv::strips {

struct StripGatherJob {
  CUtensorMap source;
  StripLayout layout;
  const T* weights;
  int64_t weight_stride[3];  // of the channel, the row and the column
  T* result;                 // dense and channels-last
  float* moments;
  int image_bands;  // the most that meet one image, if each has moments of its own; otherwise 0
  Epilogue<float> epilogue;
};

// The table is [taps, then the epilogue's scale and shift, and in a rich unit alpha and beta][the block's
// channels].
template <class Shape>
MICONV_INLINE void fill_table(const StripGatherJob& job, const StripThread<Shape>& thread) {
  constexpr int kTaps = Shape::kSide * Shape::kSide, kInFlight = 6;
  const int users = job.layout.users(), pitch = thread.block_channels;
  const int channels = min(pitch, job.layout.channels - thread.first_channel), entries = channels * kTaps;
  float* table = RowRing::table();
#pragma unroll 1
  for (int first = threadIdx.x; first < entries; first += kInFlight * users) {
    T loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned entry = min(first + i * users, entries - 1), tap = entry % kTaps;
      loaded[i] =
          job.weights[(thread.first_channel + entry / kTaps) * job.weight_stride[0] +
                      tap / Shape::kSide * job.weight_stride[1] + tap % Shape::kSide * job.weight_stride[2]];
    }
#pragma unroll
    for (T& value : loaded) asm volatile("" : "+h"(value.bits));  // or each load waits in its store's branch
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (const unsigned entry = first + i * users; entry < entries)
        table[entry % kTaps * pitch + entry / kTaps] = widen(loaded[i]);
  }
#pragma unroll 1
  for (int c = users - 1 - threadIdx.x; c < channels; c += users) {
    const Affine<float> line = job.epilogue.affine(thread.first_channel + c);
    table[kTaps * pitch + c] = line.scale, table[(kTaps + 1) * pitch + c] = line.shift;
    if constexpr (kRich) {
      const ActivationParameters<float> own = job.epilogue.parameters(thread.first_channel + c);
      table[(kTaps + 2) * pitch + c] = own.alpha, table[(kTaps + 3) * pitch + c] = own.beta;
    }
  }
}

// Takes a thread's sums of one row through the epilogue to the result.
template <class Shape, bool kMoments>
class RowStore {
  static constexpr int kChannels = Shape::kChannels, kValues = Shape::kValues;
  using Stored = Pixels<Shape, Shape::kColumns>;
  using Words = typename Stored::Words;

 public:
  // `lines` are the thread's scales in the table, whose rows lie `pitch` apart.
  MICONV_INLINE RowStore(const StripGatherJob& job, int columns, const float* lines, int pitch)
      : job_(job), columns_(columns), plain_(job.epilogue.is_identity()), lines_(lines), pitch_(pitch) {}

  MICONV_INLINE void store(int64_t offset, float (&values)[kValues]) {
    RowFragment fragment{*this, offset, values};
    apply_epilogue(job_.epilogue.recipe(plain_), fragment);
    if constexpr (kMoments) tally(fragment.stored);
  }

  MICONV_INLINE Moments<float> moments(int c) const {
    return Moments<float>::around(columns_ ? pivot_[c] : 0, float(rows_) * columns_, sum_[c], squares_[c]);
  }

  // An image has a row of moments for each band, strip and slot. Its last band empties those that are spare.
  MICONV_INLINE void store_image_moments(const StripThread<Shape>& thread, int n, int first_band, bool last) {
    const StripLayout& layout = job_.layout;
    const int strip = thread.share - thread.band * layout.strips.value, own = thread.band - first_band;
    const bool exists = threadIdx.x < layout.lanes.value * layout.slots && thread.channel() < layout.channels;
#pragma unroll 1
    for (int band = own; band < (last ? job_.image_bands : own + 1); ++band, rows_ = 0) {
      const int row =
          ((n * job_.image_bands + band) * layout.strips.value + strip) * layout.slots + thread.slot;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (exists) moments(c).store(job_.moments, row, layout.channels, thread.channel() + c);
        pivot_[c] = sum_[c] = squares_[c] = 0;
      }
    }
  }

 private:
  struct RowFragment {
    const RowStore& owner;
    int64_t offset;
    float (&values)[kValues];
    Stored stored;

    template <class Visit>
    MICONV_INLINE void with_affine(Visit visit) {
      const auto scale = Pack<float, kChannels>::of(owner.lines_),
                 shift = Pack<float, kChannels>::of(owner.lines_ + owner.pitch_);
#pragma unroll
      for (int e = 0; e < kValues; ++e)
        visit(values[e], Affine<float>{scale.at[e % kChannels], shift.at[e % kChannels]});
    }

    template <class Visit>
    MICONV_INLINE void with_residual(Visit visit) {
      const T* first = static_cast<const T*>(owner.job_.epilogue.residual) + offset;
      Stored added = {};
#pragma unroll
      for (int i = 0; i < Shape::kColumns; ++i)
        if (i < owner.columns_)
          added.words[i] = *reinterpret_cast<const Words*>(first + int64_t(i) * owner.job_.layout.channels);
#pragma unroll
      for (int e = 0; e < kValues; ++e) visit(values[e], added.at(e));
    }

    MICONV_INLINE void activate() {
      activate_all(owner.job_.epilogue.activation, values, [&](unsigned e) {
        const float* own = owner.lines_ + e % kChannels;
        return ActivationParameters<float>{own[2 * owner.pitch_], own[3 * owner.pitch_]};
      });
    }

    MICONV_INLINE void store(int stage) {
      T* tensor = stage == kResult ? owner.job_.result : static_cast<T*>(owner.job_.epilogue.sums);
      stored = owner.write(tensor + offset, values);
    }
  };

  MICONV_INLINE Stored write(T* first, const float (&values)[kValues]) const {
    Stored stored;
#pragma unroll
    for (int e = 0; e < kValues; e += 2)
      stored.words[e / kChannels].at[e % kChannels / 2] = pack_pair<T>(values[e], values[e + 1]);
#pragma unroll
    for (int i = 0; i < Shape::kColumns; ++i)
      store_if(i < columns_, first + int64_t(i) * job_.layout.channels, stored.words[i]);
    return stored;
  }

  MICONV_INLINE void tally(const Stored& stored) {
#pragma unroll
    for (int e = 0; e < kValues; ++e) {
      const int c = e % kChannels;
      if (e < kChannels && !rows_) pivot_[c] = stored.at(e);
      const float gap = stored.at(e) - pivot_[c];
      if (e / kChannels < columns_) sum_[c] += gap, squares_[c] += gap * gap;
    }
    ++rows_;
  }

  const StripGatherJob& job_;
  const int columns_;
  const bool plain_;
  const float* lines_;
  const int pitch_;
  int rows_ = 0;
  float pivot_[kChannels] = {}, sum_[kChannels] = {}, squares_[kChannels] = {};
};

template <class Shape, bool kMoments>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    strip_gather(const __grid_constant__ StripGatherJob job) {
  constexpr int kSide = Shape::kSide, kOpen = Shape::kOpen, kChannels = Shape::kChannels;
  const StripLayout& layout = job.layout;
  const StripThread<Shape> thread(layout);
  if (threadIdx.x == layout.users()) sm90::prefetch(job.source);
  RowRing ring(layout);
  await_previous_kernel();
  if (threadIdx.x >= layout.users()) {
    if (sm90::elect_one())
      layout.walk(thread.band, [&](int n, int p, int count) {
#pragma unroll 1
        for (int step = 0; step < count + kOpen - 1; ++step)
          ring.feed(Shape::kStride * Window<Shape>::row_bytes(layout, thread),
                    [&](uint32_t to, Barrier landed) {
                      Window<Shape>::load(job.source, to, landed, layout, thread, n, p + step);
                    });
      });
    return;
  }

  fill_table(job, thread);
  ring.sync_users();
  const float* own = RowRing::table() + thread.lane * kChannels;
  Pack<float, kChannels> weights[kSide * kSide];
#pragma unroll
  for (int tap = 0; tap < kSide * kSide; ++tap)
    weights[tap] = Pack<float, kChannels>::of(own + tap * thread.block_channels);
  RowStore<Shape, kMoments> store(job, thread.columns, own + kSide * kSide * thread.block_channels,
                                  thread.block_channels);

  float sums[kOpen][Shape::kValues] = {};  // by the steps since their row was opened
  layout.walk(thread.band, [&](int n, int p, int count) {
    const int64_t row_stride = int64_t(layout.width) * layout.channels;
    int64_t offset = (n * layout.height.value + p) * row_stride + int64_t(thread.column()) * layout.channels +
                     thread.channel();
#pragma unroll 1
    for (int step = 0; step < count + kOpen - 1; ++step) {
      Window<Shape> window;
      window.read(ring.take(), layout, thread);
#pragma unroll
      for (int age = kOpen - 1; age >= 0; --age) {
        if (unsigned(step - age) >= unsigned(count)) continue;
#pragma unroll
        for (int e = 0; e < Shape::kValues; ++e) sums[age][e] = age ? sums[age - 1][e] : 0;
        window.for_each_product(age, [&](int r, int s, int e, float pixel) {
          sums[age][e] += weights[r * kSide + s].at[e % kChannels] * pixel;
        });
        if (age == kOpen - 1) store.store(offset, sums[age]), offset += row_stride;
      }
    }
    if (kMoments && job.image_bands)
      store.store_image_moments(thread, n, n * layout.height.value / layout.band,
                                p + count == layout.height.value);
  });

  if constexpr (kMoments) {
    if (job.image_bands) return;
    auto* shares = reinterpret_cast<Moments<float>*>(RowRing::table());
    ring.sync_users();
#pragma unroll
    for (int c = 0; c < kChannels; ++c) shares[threadIdx.x * kChannels + c] = store.moments(c);
    ring.sync_users();
    const int channels = min(thread.block_channels, layout.channels - thread.first_channel);
    for (int c = threadIdx.x; c < channels; c += layout.users()) {
      Moments<float> total = {};
      for (int slot = 0; slot < layout.slots; ++slot)
        total = total + shares[slot * thread.block_channels + c];
      total.store(job.moments, thread.share, layout.channels, thread.first_channel + c);
    }
  }
}

template <class Shape>
Step prepare(const Arguments& arguments) {
  const sm90::TensorMapRecipe source(arguments, "source", CU_TENSOR_MAP_SWIZZLE_NONE);
  const View weights = arguments.view("weights"), result = arguments.view("result"),
             moments = arguments.view("moments");
  const EpilogueArguments epilogue(arguments);
  const StripLayout layout(arguments);
  const Grid grid = layout.grid(arguments.integer("shared_bytes"));
  const int64_t* stride = weights.stride;
  const int way = arguments.integer("backward_data") ? -1 : 1;
  const int64_t first_tap = way < 0 ? (Shape::kSide - 1) * (stride[3] + stride[4]) : 0;
  StripGatherJob prepared{{}, layout, nullptr, {stride[0], way * stride[3], way * stride[4]}};
  prepared.image_bands = int(arguments.integer_or_zero("image_bands"));
  const auto kernel = moments ? strip_gather<Shape, true> : strip_gather<Shape, false>;
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    const DeviceScope scope(call);
    StripGatherJob job = prepared;
    source.encode(call, job.source);
    job.weights = weights.data<T>(call) + first_tap;
    job.result = result.data<T>(call);
    job.moments = moments.data<float>(call);
    job.epilogue = epilogue.bind<float>(call);
    permit.obtain(call, kernel, kMostSharedBytes);
    launch(call, kernel, grid, job);
  };
}

}  // namespace miconv::strips
