// The sums over all pixels of a[k] * b[c], and of a[k] alone, in one pass over two channels-last tensors.
//
// With `opened`, a is a gradient, which counts only where that output of a ReLU lies between its bounds.
#pragma once

#include "gpu/common/fields.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"
#include "gpu/mma/ptx.h"

namespace miconv::gram {

using Element = BFloat16;
// As in solvers/merged/gram.py. A warp takes 16 channels of a, and all of b's.
constexpr int kMostChannels = 128, kProductThreads = 256, kStages = 4;
constexpr int kExtraColumns = 4;  // of a row of partial sums; each holds the sum of a alone

struct ProductLayout {
  Divisor tile_octets, b_octets;
  int pixels, a_channels, b_channels, step_rows, steps;
  int a_pitch, b_pitch, opened_at, b_at, stage_bytes;  // in shared memory
};

struct ProductJob {
  ProductLayout layout;
  const Element *a, *b, *opened;  // b is null where it is a
  Element* passed;                // what counts of a
  float* partials;                // [splits, a's channels, b's channels + kExtraColumns]
  float ceiling;                  // NaN for none
};

// A thread's part of a step's tile: one octet of every few rows.
struct Share {
  int first_row, row_step, index, width, offset, pitch;

  MICONV_INLINE Share(Divisor octets, int first_channel, int width, int pitch) : width(width), pitch(pitch) {
    first_row = threadIdx.x, row_step = octets.quotient(kProductThreads);
    const int octet = octets.peel(first_row);
    index = first_channel + 8 * octet, offset = 16 * octet;
    if (first_row >= row_step || index >= width) first_row = 1 << 30;
  }

  // Visits each octet's place in the tensor and in the stage, and whether it exists.
  template <class Visit>
  MICONV_INLINE void each(const ProductLayout& layout, int top, Visit visit) const {
#pragma unroll 1
    for (int row = first_row; row < layout.step_rows; row += row_step) {
      const bool exists = top + row < layout.pixels;
      visit(exists ? (top + row) * width + index : 0, row * pitch + offset, exists);
    }
  }
};

// Block (x, y) takes tile x of a's channels, and every gridDim.y-th step. b has up to 16 kPairs channels.
template <int kPairs>
__global__ void __launch_bounds__(kProductThreads, 2) gram_products(const ProductJob job) {
  using Words = Pack<uint32_t, 4>;
  extern __shared__ __align__(128) char shared[];
  const ProductLayout& layout = job.layout;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_channel = blockIdx.x * layout.tile_octets.value * 8;
  const int channels = min(layout.tile_octets.value * 8, layout.a_channels - first_channel);
  const int steps = (layout.steps - int(blockIdx.y) + int(gridDim.y) - 1) / int(gridDim.y);
  const Share of_a(layout.tile_octets, first_channel, layout.a_channels, layout.a_pitch);
  const Share of_b(layout.b_octets, 0, layout.b_channels, layout.b_pitch);
  // A gradient has just been written from its start on, so its end is in the cache.
  const auto top_of = [&](int step) {
    const int index = step * gridDim.y + blockIdx.y;
    return (job.b ? layout.steps - 1 - index : index) * layout.step_rows;
  };
  const auto request = [&](int step) {
    char* stage = shared + step % kStages * layout.stage_bytes;
    if (step < steps) {
      of_a.each(layout, top_of(step), [&](int index, int offset, bool exists) {
        mma::ptx::cp_async<16>(true, stage + offset, job.a + index, exists);
        mma::ptx::cp_async<16>(job.opened, stage + layout.opened_at + offset, job.opened + index, exists);
      });
      if (job.b)
        of_b.each(layout, top_of(step), [&](int index, int offset, bool exists) {
          mma::ptx::cp_async<16>(true, stage + layout.b_at + offset, job.b + index, exists);
        });
    }
    mma::ptx::commit_group();
  };

  float sums[2 * kPairs][4] = {}, totals[4] = {};
  const uint32_t ones[] = {pack_pair<Element>(1, 1), pack_pair<Element>(1, 1)};
  const float ceiling = widen(narrow<Element>(job.ceiling));
  const int a_offset = (lane % 8 + lane / 16 * 8) * layout.a_pitch + 32 * warp + lane / 8 % 2 * 16;
  const int b_offset = layout.b_at + lane % 16 * layout.b_pitch + lane / 16 * 16;
  await_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) request(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    char* stage = shared + step % kStages * layout.stage_bytes;
    mma::ptx::wait_group<kStages - 2>();
    if (job.opened)
      of_a.each(layout, top_of(step), [&](int index, int offset, bool exists) {
        Words gradient = *reinterpret_cast<Words*>(stage + offset);
        const Words output = *reinterpret_cast<Words*>(stage + layout.opened_at + offset);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float y = unpack<Element>(output.at[i / 2], i % 2);
          if (y <= 0 || y >= ceiling) gradient.at[i / 2] &= i % 2 ? 0xffff : 0xffff0000;
        }
        *reinterpret_cast<Words*>(stage + offset) = gradient;
        store_if(exists, job.passed + index, gradient);
      });
    __syncthreads();
    request(step + kStages - 1);
    if (16 * warp >= channels) continue;
#pragma unroll(kMostChannels / 16 / kPairs)
    for (int row = 0; row < layout.step_rows; row += 16) {
      constexpr int kBatch = kPairs < 4 ? kPairs : 4;
      uint32_t a[4], b[kBatch][4];
      mma::ptx::ldmatrix<true>(a, stage + a_offset + row * layout.a_pitch);
#pragma unroll
      for (int first = 0; first < kPairs; first += kBatch) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i)  // past the last channel, any will do
          mma::ptx::ldmatrix<true>(
              b[i], stage + b_offset + row * layout.b_pitch + min(32 * (first + i), layout.b_pitch - 48));
#pragma unroll
        for (int i = 0; i < 2 * kBatch; ++i)
          mma::ptx::mma<Element>(sums[2 * first + i], a, b[i / 2] + i % 2 * 2);
      }
      mma::ptx::mma<Element>(totals, a, ones);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int channel = 16 * warp + 8 * half + lane / 4;
    if (channel >= channels) continue;
    float* row = job.partials + (blockIdx.y * layout.a_channels + first_channel + channel) *
                                    (layout.b_channels + kExtraColumns);
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i)
      store_if(8 * i < layout.b_channels, row + 8 * i + lane % 4 * 2,
               float2{sums[i][2 * half], sums[i][2 * half + 1]});
    row[layout.b_channels + lane % 4] = totals[2 * half];
  }
}

inline Step products(const Arguments& arguments) {
  ProductLayout layout;
  read_divisors(arguments, "tile_octets", &layout.tile_octets);
  read_divisors(arguments, "b_octets", &layout.b_octets);
  MICONV_READ(pixels), MICONV_READ(a_channels), MICONV_READ(b_channels), MICONV_READ(step_rows);
  MICONV_READ(steps), MICONV_READ(a_pitch), MICONV_READ(b_pitch), MICONV_READ(opened_at), MICONV_READ(b_at);
  MICONV_READ(stage_bytes);
  const View a = arguments.view("a"), b = arguments.view("b"), opened = arguments.view("opened");
  const View passed = arguments.view("passed"), partials = arguments.view("partials");
  const Grid grid{dim3(unsigned(arguments.integer("tiles")), unsigned(partials.size[0])),
                  dim3(kProductThreads), size_t(kStages * layout.stage_bytes)};
  const auto kernel = layout.b_channels <= 32   ? gram_products<2>
                      : layout.b_channels <= 64 ? gram_products<4>
                                                : gram_products<8>;
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    permit.obtain(call, kernel, 227 * 1024);
    launch(call, kernel, grid,
           {layout, a.data<Element>(call), b.data<Element>(call), opened.data<Element>(call),
            passed.data<Element>(call), partials.data<float>(call), float(call.scalars[0])});
  };
}

}  // namespace miconv::gram
