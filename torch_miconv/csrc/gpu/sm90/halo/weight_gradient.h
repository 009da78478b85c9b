// Backward-weights from haloed tiles. The sum runs over pixels. A product's rows are x's channels at several
// shifts, and its columns are y's channels at several more, so one product serves several taps.
//
// wgmma reads TF32 only with the sum along a line. So each such value is split where it lies into two
// bfloat16, which add up to it and count as channels of their own.
#pragma once

#include "gpu/common/pack.h"
#include "gpu/sm90/halo/ring.h"

namespace miconv::sm90::halo {

constexpr bool kSplits = sizeof(T) == 4;
using Operand = std::conditional_t<kSplits, BFloat16, T>;

// One warpgroup's sums. Row shift i and column shift j give the tap number + i row_tap_step + j
// column_tap_step.
struct TapPatch {
  int16_t x_line, y_line, number, row_shifts, column_shifts;
};

// What a thread block keeps to, besides its channels.
struct TapPattern {
  int16_t x_origin[3], patch_count;
  TapPatch patches[kGroups];
};

struct GradientLayout {
  Divisor parts[3], counts[3];  // patterns, chunks of c and of k; tiles across, down and along the depth
  int tiles, shares;            // `shares` thread blocks have the same pattern and channels
  int tile[2], x_step[3], y_origin;
  int runs;  // of 16 pixels: a tile's rows, or the parts of its only row. Each sharer has a multiple of four.
  int line_bytes[2], pitch[2], shift_lines[2];  // of x and of y; the pitch is in lines, from run to run
  int y_at, sharers;                            // so many warpgroups share a patch's pixels
  int tap_steps[2], taps, c, k;
};

struct GradientJob {
  static constexpr int kMostPatterns = 32;
  CUtensorMap x_map, y_map;
  PixelBoxes x_boxes, y_boxes;
  StagePlan ring;
  GradientLayout layout;
  TapPattern patterns[kMostPatterns];
  float* partials;  // [share][sharer][tap][c][k]
};

struct GradientPart {
  int pattern, c, k, share;

  explicit MICONV_INLINE GradientPart(const GradientLayout& layout) : share(blockIdx.x) {
    pattern = layout.parts[0].peel(share);
    c = layout.parts[1].peel(share) * layout.line_bytes[0] / sizeof(T);
    k = layout.parts[2].peel(share) * layout.line_bytes[1] / sizeof(T);
  }
};

MICONV_INLINE void feed_gradient(const GradientJob& job) {
  const GradientLayout& layout = job.layout;
  const GradientPart part(layout);
  const int16_t* origin = job.patterns[part.pattern].x_origin;
  StageRing ring{job.ring};
#pragma unroll 1
  for (int tile = part.share; tile < layout.tiles; tile += layout.shares, ring.advance()) {
    int n = tile;
    const int w = layout.counts[0].peel(n) * layout.tile[1], h = layout.counts[1].peel(n) * layout.tile[0],
              d = layout.counts[2].peel(n);
    ring.empty().wait(ring.lap ^ 1);
    ring.loaded().arrive_expecting(job.x_boxes.count * job.x_boxes.bytes +
                                   job.y_boxes.count * job.y_boxes.bytes);
    job.x_boxes.load(job.x_map, ring.stage(), ring.loaded(), part.c, w * layout.x_step[2] + origin[2],
                     h * layout.x_step[1] + origin[1], d * layout.x_step[0] + origin[0], n);
    job.y_boxes.load(job.y_map, ring.stage() + layout.y_at, ring.loaded(), part.k, w + layout.y_origin, h, d,
                     n);
  }
}

MICONV_INLINE void split_values(uint32_t stage, int bytes) {
#pragma unroll 1
  for (int at = 16 * threadIdx.x; at < bytes; at += 16 * kUserThreads) {
    auto words = shared_at<Pack<uint32_t, 4>>(stage + at);
#pragma unroll
    for (uint32_t& word : words.at) {
      const float rest = bit_cast<float>(word) - bit_cast<float>(word & 0xffff0000);
      word = (word & 0xffff0000) | bit_cast<uint32_t>(rest) >> 16;
    }
    shared_at<Pack<uint32_t, 4>>(stage + at) = words;
  }
  publish_shared();
  sync_users();
}

template <int kN>
MICONV_INLINE void store_patch(const GradientJob& job, const GradientPart& part, const TapPatch& patch,
                               int row, const float (&sums)[kN / 2]) {
  const GradientLayout& layout = job.layout;
  const int x_width = layout.line_bytes[0] / 2, y_width = layout.line_bytes[1] / 2, lane = threadIdx.x % 32;
  const int x_bits = __ffs(x_width) - 1, y_bits = __ffs(y_width) - 1;
#pragma unroll
  for (int i = 0; i < kN / 2; i += 2) {
    const int m = threadIdx.x / 32 % 4 * 16 + lane / 4 + i / 2 % 2 * 8, n = i / 4 * 8 + lane % 4 * 2;
    const int tap = patch.number + (m >> x_bits) * layout.tap_steps[0] + (n >> y_bits) * layout.tap_steps[1];
    const int c = part.c + ((m & (x_width - 1)) >> kSplits), k = part.k + ((n & (y_width - 1)) >> kSplits);
    const bool exists = m >> x_bits < patch.row_shifts && n >> y_bits < patch.column_shifts &&
                        unsigned(tap) < layout.taps && c < layout.c;
    float* to = job.partials + ((int64_t(row) * layout.taps + tap) * layout.c + c) * layout.k + k;
    if constexpr (kSplits) {
      const float half = sums[i] + sums[i + 1], whole = half + shuffle_xor(half, 4);
      if (exists && k < layout.k && m % 2 == 0) *to = whole;
    } else {
      if (exists && k < layout.k) to[0] = sums[i];
      if (exists && k + 1 < layout.k) to[1] = sums[i + 1];
    }
  }
}

template <int kN>
MICONV_INLINE void use_gradient(const GradientJob& job, int group) {
  const GradientLayout& layout = job.layout;
  const GradientPart part(layout);
  const TapPattern& pattern = job.patterns[part.pattern];
  const int sharer = group & (layout.sharers - 1), own = group >> (layout.sharers / 2);
  const bool works = own < pattern.patch_count;
  const TapPatch& patch = pattern.patches[own];
  const int x_line = layout.line_bytes[0], y_line = layout.line_bytes[1];
  const int runs = layout.runs >> (layout.sharers / 2);
  const int x_start = (patch.x_line + sharer * runs * layout.pitch[0]) * x_line;
  const int y_start = (patch.y_line + sharer * runs * layout.pitch[1]) * y_line + layout.y_at;
  const int x_pitch = layout.pitch[0] * x_line / 16, y_pitch = layout.pitch[1] * y_line / 16;
  StageRing ring{job.ring};
  float sums[1][kN / 2];
  shift_sums<kN / 2>(sums);
#pragma unroll 1
  for (int tile = part.share; tile < layout.tiles; tile += layout.shares) {
    ring.landed().wait(ring.lap);
    if constexpr (kSplits) split_values(ring.stage(), layout.y_at + job.y_boxes.count * job.y_boxes.bytes);
    uint64_t x =
        matrix_descriptor(ring.stage() + x_start, layout.shift_lines[0] * x_line, 8 * x_line, x_line);
    uint64_t y =
        matrix_descriptor(ring.stage() + y_start, layout.shift_lines[1] * y_line, 8 * y_line, y_line);
    pin_sums(sums);
    if (int left = runs; works) {
#pragma unroll 1
      do {
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 4; ++i, x = advanced(x, x_pitch), y = advanced(y, y_pitch))
          wgmma<Operand, true, true>(std::integral_constant<int, kN>(), sums[0], x, y);
        wgmma_commit();
      } while ((left -= 4) > 0);
      wgmma_wait<0>();
    }
    pin_sums(sums);
    ring.release();
  }
  if (works) store_patch<kN>(job, part, patch, part.share * layout.sharers + sharer, sums[0]);
}

template <int kN>
__global__ void __launch_bounds__(kHaloThreads, 1)
    halo_weight_gradient(const __grid_constant__ GradientJob job) {
  if (threadIdx.x == kUserThreads) prefetch(job.x_map), prefetch(job.y_map);
  in_roles(
      job.ring, [&] { feed_gradient(job); }, [&](int group) { use_gradient<kN>(job, group); },
      [&] {
        const GradientLayout& layout = job.layout;
        turn_stages(job.ring, ceil_div(layout.tiles - GradientPart(layout).share, layout.shares),
                    [&](uint32_t stage) { job.x_boxes.turn(stage), job.y_boxes.turn(stage + layout.y_at); });
      });
}

struct GradientJoin {
  const float* partials;
  T* result;
  int rows, elements;
  Divisor sizes[5];  // k, c, width, height, depth
  int64_t strides[5];
};

// The 16 threads that differ only in threadIdx.y share an element's rows, and add them in a fixed order.
__global__ void __launch_bounds__(512) halo_join(const __grid_constant__ GradientJoin job) {
  __shared__ float shares[16][32];
  int index = blockIdx.x * 32 + threadIdx.x;
  await_previous_kernel();
  float sum = 0;
  if (index < job.elements) {
#pragma unroll 8
    for (int row = threadIdx.y; row < job.rows; row += 16)
      sum += job.partials[int64_t(row) * job.elements + index];
  }
  shares[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || index >= job.elements) return;
  for (int y = 1; y < 16; ++y) sum += shares[y][threadIdx.x];
  int64_t offset = 0;
#pragma unroll
  for (int axis = 0; axis < 5; ++axis) offset += job.sizes[axis].peel(index) * job.strides[axis];
  job.result[offset] = narrow<T>(sum);
}

inline GradientLayout gradient_layout(const Arguments& arguments) {
  GradientLayout layout{};
  read_divisors(arguments, "parts", layout.parts), read_divisors(arguments, "counts", layout.counts);
  MICONV_READ(tiles), MICONV_READ(shares), MICONV_READ(tile), MICONV_READ(x_step), MICONV_READ(y_origin),
      MICONV_READ(runs);
  MICONV_READ(line_bytes), MICONV_READ(pitch), MICONV_READ(shift_lines), MICONV_READ(y_at),
      MICONV_READ(sharers);
  MICONV_READ(tap_steps), MICONV_READ(taps), MICONV_READ(c), MICONV_READ(k);
  return layout;
}

template <int kN>
Step prepare_weight_gradient(const Arguments& arguments) {
  GradientJob prepared{{},
                       {},
                       PixelBoxes(arguments, "x"),
                       PixelBoxes(arguments, "y"),
                       StagePlan(arguments),
                       gradient_layout(arguments)};
  read_into<int16_t>(arguments, "patterns", prepared.patterns);
  const TensorMapRecipe x(arguments, "x"), y(arguments, "y");
  const View partials = arguments.view("partials"), result = arguments.view("result");
  GradientJoin join{nullptr, nullptr, int(partials.size[0]), int(result.numel())};
  for (int i = 0; i < 5; ++i) {
    const int axis = i < 2 ? i : 6 - i;
    join.sizes[i] = Divisor(result.size[axis]), join.strides[i] = result.stride[axis];
  }
  const Grid grid{dim3(unsigned(arguments.integer("thread_blocks"))), dim3(kHaloThreads),
                  size_t(arguments.integer("shared_bytes"))};
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    const DeviceScope scope(call);
    GradientJob job = prepared;
    x.encode(call, job.x_map), y.encode(call, job.y_map);
    job.partials = partials.data<float>(call);
    permit.obtain(call, halo_weight_gradient<kN>, kMostSharedBytes);
    launch(call, halo_weight_gradient<kN>, grid, job);
    GradientJoin sum = join;
    sum.partials = job.partials, sum.result = result.data<T>(call);
    launch(call, halo_join, {dim3(ceil_div(join.elements, 32)), dim3(32, 16)}, sum);
  };
}

}  // namespace miconv::sm90::halo
