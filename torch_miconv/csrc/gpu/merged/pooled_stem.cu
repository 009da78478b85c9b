// A convolution at stride 2 over up to three channels, its ReLU, and 3 x 3 max pooling at stride 2, on
// Hopper.
//
// A thread block is one warpgroup. It keeps the weights of 64 results in registers, as `wgmma`'s rows, and
// goes down strips of the image. A row of the image lies in shared memory with four channels to a pixel. Two
// pixels are then 16 bytes, the step from one of the convolution's columns to the next, so the row is
// `wgmma`'s other operand as it lies: a descriptor whose blocks overlap.
//
// A lane has two channels of a strip's columns 2 j and 2 j + 1. Pooled pixel j takes those and column 2 j
// - 1. So only the first strip can have a pixel 0, where that column is padding. After a ReLU, padding is
// zero.
#include "gpu/merged/chained.h"
#include "gpu/merged/layer.h"

namespace miconv::merged {
namespace {

using namespace sm90;
constexpr int kThreads = 128, kResults = 64, kMostChannels = 3;  // as in solvers/merged/pooled_stem.py
constexpr int kRingRows = 16;

struct StemLayout {
  Divisor pooled_rows, strips;
  int channels, made, filter[2], padding[2], pool_padding;
  int image[2], convolved[2], pooled_columns;
  int image_strides[4], weight_strides[4];
  int rows;  // pooled ones, of all samples' strips
  int offsets[2][2]
             [kMostChannels];  // of `Incoming`'s values in the image. Past its channels, the last repeats.
};

struct StemJob {
  StemLayout layout;
  Epilogue<float> epilogue;
  const uint16_t *source, *weights;
  T* result;
};

// A thread's two pixels in each of two rows of the image, on their way.
struct Incoming {
  uint32_t values[2][2][kMostChannels];

  MICONV_INLINE void fetch(const StemLayout& layout, const uint16_t* first, int row,
                           const bool (&columns)[2]) {
#pragma unroll
    for (int i = 0; i < 4 * kMostChannels; ++i) {
      const int h = i / (2 * kMostChannels), w = i / kMostChannels % 2, c = i % kMostChannels;
      uint32_t value = 0;
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                   : "+r"(value)
                   : "l"(first + layout.offsets[h][w][c]),
                     "r"(int(unsigned(row + h) < layout.image[0] && columns[w])));
      values[h][w][c] = value;
    }
  }

  MICONV_INLINE uint4 pixels(int h) const {
    const auto& [left, right] = values[h];
    return {left[0] | left[1] << 16, left[2], right[0] | right[1] << 16, right[2]};
  }
};

// Rows l / 4 and l / 4 + 8 of a warp's sixteen stand for the lane's `channel` and the next.
template <int kRows, int kSlices>
MICONV_INLINE void load_weights(const StemJob& job, int channel, uint32_t (&words)[kRows * kSlices][4]) {
  const StemLayout& layout = job.layout;
  const int (&strides)[4] = layout.weight_strides;
#pragma unroll
  for (int i = 0; i < 4 * kRows * kSlices; ++i) {
    const int r = i / (4 * kSlices), s = i / 2 % (2 * kSlices) * 2 + threadIdx.x % 4 / 2,
              c = threadIdx.x % 2 * 2;
    const int at = (channel + i % 2) * strides[0] + c * strides[1] + r * strides[2] + s * strides[3];
    const bool exists = channel < layout.made && s < layout.filter[1];
    const uint32_t low = exists && c < layout.channels ? job.weights[at] : 0,
                   high = exists && c + 1 < layout.channels ? job.weights[at + strides[1]] : 0;
    words[i / 4][i % 4] = low | high << 16;
  }
}

// A lane's share of a row of the convolution: an even and an odd column of each group of eight.
template <int kGroups>
using Row = uint32_t[2 * kGroups];

template <int kCount>
MICONV_INLINE void take_larger(uint32_t (&words)[kCount], const uint32_t (&others)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) words[i] = larger_pairs<T>(words[i], others[i]);
}

template <int kRows, int kSlices, int kColumns>
__global__ void __launch_bounds__(kThreads, 3) pooled_stem(const __grid_constant__ StemJob job) {
  constexpr int kGroups = kColumns / 8, kLag = (kRows - 1) / 2;
  static_assert(kColumns + 2 * kSlices <= kThreads && kRows + 5 <= kRingRows);
  // compute-sanitizer takes an operand's blocks as distinct, and wants a further row for them.
  __shared__ __align__(128) uint4 ring[kRingRows + 1][kThreads];
  const StemLayout& layout = job.layout;
  const int lane = threadIdx.x % 32, in_quad = lane % 4;
  const int channel = blockIdx.y * kResults + threadIdx.x / 4 * 2;
  const uint64_t operand = unswizzled_descriptor(uint32_t(__cvta_generic_to_shared(ring)), 16, 128);
  const int end = int(int64_t(layout.rows) * (blockIdx.x + 1) / gridDim.x);
  int next = int(int64_t(layout.rows) * blockIdx.x / gridDim.x);
  await_previous_kernel();

  uint32_t weights[kRows * kSlices][4];
  load_weights<kRows, kSlices>(job, channel, weights);
  const int known = min(channel, layout.made - 2);
  const Affine<float> low = job.epilogue.affine(known), high = job.epilogue.affine(known + 1);
  const uint32_t ceiling = pack_pair<T>(job.epilogue.activation.alpha, job.epilogue.activation.alpha);

  unsigned brought = 0;  // rows, into the ring
#pragma unroll 1
  while (next < end) {
    int sample = next;
    const int top = layout.pooled_rows.peel(sample), strip = layout.strips.peel(sample);
    const int count = min(end - next, layout.pooled_rows.value - top);
    next += count;
    // Of the pooled image, the convolved one and the image itself.
    const int first_pixel = strip * (kColumns / 2 - 1) + layout.pool_padding - 1;
    const int first_column = 2 * first_pixel + 1 - layout.pool_padding,
              first_row = 2 * top - layout.pool_padding;
    const int image_column = 2 * (first_column + threadIdx.x) - layout.padding[1];
    const bool fetches = threadIdx.x < kColumns + 2 * kSlices - 1;
    const bool inside[] = {fetches && unsigned(image_column) < layout.image[1],
                           fetches && unsigned(image_column + 1) < layout.image[1]};
    const int (&strides)[4] = layout.image_strides;
    int image_row = 2 * first_row - layout.padding[0], row = first_row;
    const uint16_t* source = job.source + (int64_t(sample) * strides[0] + int64_t(image_row) * strides[2] +
                                           int64_t(image_column) * strides[3]);
    Incoming incoming;
    incoming.fetch(layout, source, image_row, inside);
    // The fence waits for the loads before it, and only the barrier keeps the compiler from putting the next
    // there.
    const auto bring = [&]() MICONV_LAMBDA {
      ring[brought % kRingRows][threadIdx.x] = incoming.pixels(0);
      ring[brought % kRingRows + 1][threadIdx.x] = incoming.pixels(1);
      brought += 2;
      publish_shared();
      __syncthreads();
      incoming.fetch(layout, source += 2 * strides[2], image_row += 2, inside);
    };
    const auto convolve_row = [&](Row<kGroups>& words) MICONV_LAMBDA {
      float sums[kColumns / 2] = {};
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < kRows * kSlices; ++i) {
        const uint32_t at = (brought - 2 * kLag - 2 + i / kSlices) % kRingRows * kThreads + i % kSlices * 2;
        multiply_held<T>(std::integral_constant<int, kColumns>(), sums, weights[i], advanced(operand, at));
      }
      wgmma_commit();
      bring();
      wgmma_wait<0>();
      settle(sums);
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const float* own = sums + i / 2 * 4 + i % 2;
        words[i] = rectified_pair<T>(low(own[0]), high(own[2]));
      }
      if (unsigned(row++) >= layout.convolved[0]) {
#pragma unroll
        for (uint32_t& word : words)
          asm volatile("mov.b32 %0, 0;" : "=r"(word));  // so that it stays a branch
      }
    };

#pragma unroll 1
    for (int i = 0; i <= kLag; ++i) bring();
    const int pixel = first_pixel + in_quad, columns = layout.convolved[1] - first_column;
    const int pixels = channel < layout.made ? layout.pooled_columns - pixel : 0;
    T* to =
        job.result +
        ((int64_t(sample) * layout.pooled_rows.value + top) * layout.pooled_columns + pixel) * layout.made +
        channel;
    Row<kGroups> largest = {};  // of the rows so far, of the window that is open
#pragma unroll 1
    for (int i = 0; i <= 2 * count; ++i) {
      Row<kGroups> words;
      convolve_row(words);
      take_larger(largest, words);
      if (i % 2) continue;
      if (columns < kColumns) {
#pragma unroll
        for (int j = 0; j < 2 * kGroups; ++j)
          if (j / 2 * 8 + j % 2 >= columns - 2 * in_quad) asm volatile("mov.b32 %0, 0;" : "=r"(largest[j]));
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint32_t odd = largest[2 * group + 1], earlier = group ? largest[2 * group - 1] : 0;
        const uint32_t before = __shfl_sync(0xffffffff, in_quad == 3 ? earlier : odd, lane - 1, 4);
        const uint32_t word = larger_pairs<T>(larger_pairs<T>(largest[2 * group], odd), before);
        const bool whole = group || in_quad || (!strip && layout.pool_padding);
        store_if(i && whole && 4 * group < pixels, to + 4 * group * layout.made,
                 smaller_pairs<T>(word, ceiling));
      }
      if (i) to += layout.pooled_columns * layout.made;
#pragma unroll
      for (int j = 0; j < 2 * kGroups; ++j) largest[j] = words[j];
    }
  }
}

template <int kRows, int kSlices, int kColumns>
Step prepare(const Arguments& arguments) {
  StemLayout layout;
  read_divisors(arguments, "pooled_rows", &layout.pooled_rows);
  read_divisors(arguments, "strips", &layout.strips);
  MICONV_READ(channels), MICONV_READ(made), MICONV_READ(filter), MICONV_READ(padding),
      MICONV_READ(pool_padding);
  MICONV_READ(image), MICONV_READ(convolved), MICONV_READ(pooled_columns), MICONV_READ(rows);
  MICONV_READ(image_strides), MICONV_READ(weight_strides);
  for (int h = 0; h < 2; ++h)
    for (int w = 0; w < 2; ++w)
      for (int c = 0; c < kMostChannels; ++c)
        layout.offsets[h][w][c] = h * layout.image_strides[2] + w * layout.image_strides[3] +
                                  std::min(c, layout.channels - 1) * layout.image_strides[1];
  const LayerArguments layer(arguments, "stem_");
  const View source = arguments.view("source"), result = arguments.view("result");
  const Grid grid{dim3(unsigned(arguments.integer("thread_blocks")), ceil_div(layout.made, kResults)),
                  dim3(kThreads)};
  return [=](const Call& call) {
    launch(call, pooled_stem<kRows, kSlices, kColumns>, grid,
           StemJob{layout, layer.epilogue(call), source.data<uint16_t>(call),
                   reinterpret_cast<const uint16_t*>(layer.weights(call)), result.data<T>(call)});
  };
}

}  // namespace
}  // namespace miconv::merged

MICONV_KERNELS(kernels) {
#define VARIANT(rows, slices, columns) \
  kernels["pooled_stem_" #rows "_" #slices "_" #columns] = miconv::merged::prepare<rows, slices, columns>;
#include "gpu/merged/pooled_stem.def"
}
