// Forward and backward-data from a source with very few channels, on mma.sync. The sum runs over all taps and
// channels together. A tile of the source lies in shared memory as it does in the tensor, with no repack, and
// each lane picks its elements through a table of offsets.
#include "gpu/common/fields.h"
#include "gpu/common/pixel_store.h"
#include "gpu/common/tally_rows.h"

namespace miconv::thin {
namespace {

using T = MICONV_ELEMENT;
constexpr int kThreads = 256, kWarps = kThreads / 32, kBlocks = 2, kStages = 3;  // as in solvers/gpu/thin.py
constexpr int kVector = 16 / sizeof(T), kPerWord = 4 / sizeof(T), kSlice = 8 * kPerWord;

// A stage is [channels][depth][height][run]. Where a pixel's channels are adjacent, they are all in the run.
struct ThinLayout {
  Divisor column_tiles, warps_across;
  Divisor counts[3];        // of tiles: across, down and along the depth
  Divisor box[3];           // pieces of a run, height and depth
  Divisor summed[4];        // channels, width, height and depth: the digits of a term of the sum
  int tiles, team_samples;  // each team of thread blocks has the tiles of its own samples
  int slices, terms, pieces, in_vectors;
  int tile[2], step[3], origin[3], source_size[3],
      result_size[3];                          // along the width, a source counts elements
  int term_strides[4], first_term, row_pitch;  // in a stage
  int stage_bytes, offsets_at, weights_at, table_at, shares_at;
};

struct ThinJob {
  ThinLayout layout;
  TallyRows tally_rows;
  int64_t source_strides[5],
      weight_strides[5];  // the latter as the terms' digits, and then of a result's channel
  const T *source, *weights;
  Outputs<T> to;
  bool in_runs;
};

struct ThinTile {
  int n, at[3];

  MICONV_INLINE ThinTile(const ThinLayout& layout, int tile) : n(tile) {
    at[2] = layout.counts[0].peel(n) * layout.tile[1];
    at[1] = layout.counts[1].peel(n) * layout.tile[0];
    at[0] = layout.counts[2].peel(n);
    n += blockIdx.y * layout.team_samples;
  }
};

MICONV_INLINE void request_tile(const ThinJob& job, int number, T* stage) {
  const ThinLayout& layout = job.layout;
  if (number < layout.tiles) {
    const ThinTile tile(layout, number);
    const T* sample = job.source + tile.n * job.source_strides[0];
    const auto locate = [&](int piece, int elements) -> const T* {
      int at[3];
      at[2] = layout.box[0].peel(piece) * elements, at[1] = layout.box[1].peel(piece),
      at[0] = layout.box[2].peel(piece);
      const T* from = sample + piece * job.source_strides[1];
      bool inside = true;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        at[axis] += tile.at[axis] * layout.step[axis] + layout.origin[axis];
        inside &= unsigned(at[axis]) < layout.source_size[axis];
        from += at[axis] * job.source_strides[2 + axis];
      }
      return inside ? from : nullptr;
    };
    if (layout.in_vectors) {
#pragma unroll 1
      for (int piece = threadIdx.x; piece < layout.pieces; piece += kThreads) {
        const T* from = locate(piece, kVector);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                         uint32_t(__cvta_generic_to_shared(stage + piece * kVector))),
                     "l"(from ? from : sample), "r"(from ? 16 : 0)
                     : "memory");
      }
    } else {
      constexpr int kInFlight = 6;
#pragma unroll 1
      for (int first = threadIdx.x; first < layout.pieces; first += kInFlight * kThreads) {
        T loaded[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const T* from = locate(min(first + i * kThreads, layout.pieces - 1), 1);
          loaded[i] = from ? *from : T{};
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          if (first + i * kThreads < layout.pieces) stage[first + i * kThreads] = loaded[i];
      }
    }
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Both lie as the lanes read them: the offsets as [slice][lane % 4][2][kPerWord], and the weights as
// [slice][8 columns][lane][2][kPerWord]. A term past the last has the weight zero, and the first one's
// offset.
template <int kN>
MICONV_INLINE void fill_tables(const ThinJob& job, int first_channel, int* offsets, T* weights) {
  const ThinLayout& layout = job.layout;
  const auto term_of = [](int slice, int within) {
    return slice * kSlice + within / kPerWord % 2 * kSlice / 2 + within / (2 * kPerWord) * kPerWord +
           within % kPerWord;
  };
  for (int i = threadIdx.x; i < layout.slices * kSlice; i += kThreads) {
    int term = term_of(i / kSlice, i % kSlice), offset = layout.first_term;
    if (term >= layout.terms) term = 0;
#pragma unroll
    for (int digit = 0; digit < 4; ++digit)
      offset += layout.summed[digit].peel(term) * layout.term_strides[digit];
    offsets[i] = offset * sizeof(T);
  }
#pragma unroll 4
  for (int i = threadIdx.x; i < layout.slices * kSlice * kN; i += kThreads) {
    int term = term_of(i / (kSlice * kN), i % kSlice);
    const int channel = first_channel + ChannelRuns<T, kN>::channel_of(i / kSlice % kN);
    const bool exists = term < layout.terms && channel < job.to.channels;
    const T* from = job.weights + channel * job.weight_strides[4];
#pragma unroll
    for (int digit = 0; digit < 4; ++digit)
      from += layout.summed[digit].peel(term) * job.weight_strides[digit];
    const T value = exists ? *from : T{};
    weights[i] = sizeof(T) == 2 ? value : narrow<T>(bit_cast<float>(rounded_to_tf32(widen(value))));
  }
}

MICONV_INLINE void multiply(float* sums, const uint32_t (&a)[4], uint2 b) {
#define MICONV_MMA(shape)                                                                              \
  asm("mma.sync.aligned." shape ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, BFloat16>) {
    MICONV_MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else if constexpr (std::is_same_v<T, Half>) {
    MICONV_MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
    MICONV_MMA("m16n8k8.row.col.f32.tf32.tf32");
  }
#undef MICONV_MMA
}

// A warp takes 32 neighbouring pixels of one row.
template <int kN, bool kMoments>
__global__ void __launch_bounds__(kThreads, kN <= 32 && !kMoments ? 3 : 2)
    thin_gather(const __grid_constant__ ThinJob job) {
  using Store = PixelStore<T, kN, kBlocks, kMoments>;
  extern __shared__ __align__(16) char shared[];
  const ThinLayout& layout = job.layout;
  const int lane = threadIdx.x % 32, workers = layout.column_tiles.quotient(gridDim.x);
  int first_tile = blockIdx.x, own_h = threadIdx.x / 32;
  const int first_channel = layout.column_tiles.peel(first_tile) * kN;
  const int own_w = layout.warps_across.peel(own_h) * 16 * kBlocks + lane / 4;
  const auto stage_at = [&](int index) { return shared + index * layout.stage_bytes; };
  const auto request = [&](int tile, int index) {
    request_tile(job, tile, reinterpret_cast<T*>(stage_at(index)));
  };
  const auto* offsets = reinterpret_cast<Pack<int, 2 * kPerWord>*>(shared + layout.offsets_at);
  const auto* weights = reinterpret_cast<uint2*>(shared + layout.weights_at);
  auto* table = reinterpret_cast<ColumnTable<kN>*>(shared + layout.table_at);
  await_previous_kernel();

  int ahead = 0;
#pragma unroll 1
  for (; ahead < kStages - 1; ++ahead) request(first_tile + ahead * workers, ahead);
  fill_tables<kN>(job, first_channel, reinterpret_cast<int*>(shared + layout.offsets_at),
                  reinterpret_cast<T*>(shared + layout.weights_at));
  table->fill(job.to, first_channel, 1, kThreads);
  Store store(job.to, job.in_runs);
  const int own_bytes = (own_h * layout.step[1] * layout.row_pitch + own_w * layout.step[2]) * sizeof(T);
  const int eight_bytes = 8 * layout.step[2] * sizeof(T);
#pragma unroll 1
  for (int number = first_tile; number < layout.tiles; number += workers) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    request(number + (kStages - 1) * workers, ahead);
    ahead = ahead + 1 == kStages ? 0 : ahead + 1;
    const char* pixels = stage_at(ahead) + own_bytes;

    typename Store::Sums sums = {};
#pragma unroll 1
    for (int slice = 0; slice < layout.slices; ++slice) {
      const auto own = offsets[4 * slice + lane % 4];
      uint32_t a[kBlocks][4];
#pragma unroll
      for (int row = 0; row < Store::kRows; ++row)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Pack<T, kPerWord> word;
#pragma unroll
          for (int i = 0; i < kPerWord; ++i)
            word.at[i] =
                *reinterpret_cast<const T*>(pixels + own.at[half * kPerWord + i] + row * eight_bytes);
          a[row / 2][2 * half + row % 2] =
              sizeof(T) == 2 ? bit_cast<uint32_t>(word) : rounded_to_tf32(bit_cast<float>(word));
        }
#pragma unroll
      for (int octet = 0; octet < kN / 8; ++octet) {
        const uint2 b = weights[(slice * kN / 8 + octet) * 32 + lane];
#pragma unroll
        for (int m = 0; m < kBlocks; ++m) multiply(sums + m * kN / 2 + 4 * octet, a[m], b);
      }
    }

    const ThinTile tile(layout, number);
    typename Store::Place place{tile.n, first_channel};
    const int h = tile.at[1] + own_h,
              first = (tile.at[0] * layout.result_size[1] + h) * layout.result_size[2];
#pragma unroll
    for (int row = 0; row < Store::kRows; ++row) {
      const int w = tile.at[2] + own_w + 8 * row;
      place.pixels[row] = h < layout.result_size[1] && w < layout.result_size[2] ? first + w : -1;
    }
    store.store(sums, place, *table);
    if constexpr (kMoments) {
      if (const int row = job.tally_rows.after(number); row >= 0)
        store.template store_moments<kWarps>(
            row + blockIdx.y * layout.team_samples * job.tally_rows.rows.value, first_channel,
            reinterpret_cast<Moments<float>*>(shared + layout.shares_at), [] { __syncthreads(); });
    }
  }
}

template <int kN, bool kMoments>
Step prepare(const Arguments& arguments) {
  ThinJob prepared{{}, TallyRows(arguments)};
  ThinLayout& layout = prepared.layout;
  read_divisors(arguments, "column_tiles", &layout.column_tiles),
      read_divisors(arguments, "warps_across", &layout.warps_across);
  read_divisors(arguments, "counts", layout.counts), read_divisors(arguments, "box", layout.box),
      read_divisors(arguments, "summed", layout.summed);
  MICONV_READ(tiles), MICONV_READ(slices), MICONV_READ(terms), MICONV_READ(pieces), MICONV_READ(in_vectors);
  MICONV_READ(tile), MICONV_READ(step), MICONV_READ(origin), MICONV_READ(source_size),
      MICONV_READ(result_size);
  MICONV_READ(term_strides), MICONV_READ(first_term), MICONV_READ(row_pitch), MICONV_READ(team_samples);
  MICONV_READ(stage_bytes), MICONV_READ(offsets_at), MICONV_READ(weights_at), MICONV_READ(table_at),
      MICONV_READ(shares_at);
  read_into<int64_t>(arguments, "source_strides", prepared.source_strides);
  read_into<int64_t>(arguments, "weight_strides", prepared.weight_strides);
  const View source = arguments.view("source"), weights = arguments.view("weights");
  const OutputArguments outputs(arguments);
  const Grid grid{dim3(unsigned(arguments.integer("thread_blocks")), unsigned(arguments.integer("teams"))),
                  dim3(kThreads), size_t(arguments.integer("shared_bytes"))};
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    ThinJob job = prepared;
    job.source = source.data<T>(call), job.weights = weights.data<T>(call);
    job.to = outputs.bind<T>(call);
    job.in_runs = ChannelRuns<T, kN>::fit(job.to);
    permit.obtain(call, thin_gather<kN, kMoments>, 99 * 1024);
    launch(call, thin_gather<kN, kMoments>, grid, job);
  };
}

}  // namespace
}  // namespace miconv::thin

MICONV_KERNELS(kernels) {
#define VARIANT(n, moments) kernels["thin_" #n "_" #moments] = miconv::thin::prepare<n, moments>;
#include "gpu/sm80/thin.def"
}
