// An inverted residual block: a 1 x 1 layer that a depthwise layer, and a 1 x 1 layer that projects.
// The last may be missing.
//
// A thread block slides down four strips of the result, each 7 pixels wide, and a warp keeps 16 hidden
// channels. It multiplies with the channels as rows and the strips' pixels as columns, so that a lane gets
// two channels of a whole row of one strip. The depthwise layer then works on registers alone. Its results go
// to global memory, or a band of them goes through shared memory to the projection.
#include "gpu/common/activate.h"
#include "gpu/merged/half_slice.h"
#include "gpu/merged/layer.h"

namespace miconv::merged {
namespace {

namespace ptx = mma::ptx;
constexpr int kWidth = 7, kStrips = 4, kSlots = kWidth * kStrips;  // as in solvers/merged/inverted.py
constexpr int kPiece = 16;  // bytes: the 8 channels that one pixel has in one plane

// In shared memory, in pieces:
//   a stage of the source  [row][plane][column][strip], with one piece between planes
//   a band of hidden values  [plane][row][column][strip]
//   the expansion's weights  [warp][plane][16 channels, the even ones first]
//   the projection's  [32 channels][warp][octet][plane][8 channels]
struct InvertedLayout {
  Divisor planes, slabs, across, down;
  int strips, sums_pitch, hidden, made, source_size[2], result_size[2], padding[2];
  int rows, band;  // of results: in a strip, and between two barriers
  int stage_bytes, hidden_plane_bytes, hidden_bytes;
  int stages_at, hidden_at, expansion_at, projection_at, table_at, shared_bytes;
};

struct InvertedJob {
  InvertedLayout layout;
  Epilogue<float> epilogues[3];
  const T *source, *weights[3];
  T* result;
  float* sums;  // each strip's, or null
  Activator activators[2];
};

// Which of a strip's rows and columns exist, and the pixels at which it starts.
struct alignas(16) StripSource {
  int pixel, first_row, rows, column_mask;
};
struct alignas(16) StripResult {
  int pixel, rows, columns;
};
struct Strips {
  StripSource sources[kStrips];
  StripResult results[kStrips];
};

// A step takes kStride rows of the source. All but the first kOpen finish a row of the result.
template <int kFilter, int kStride>
struct Window {
  static constexpr int kOpen = (kFilter - 1) / kStride, kUnread = kStride * (kOpen + 1) - kFilter;
  static constexpr int kColumns = (kWidth - 1) * kStride + kFilter, kPairs = (kColumns + 1) / 2;
  static constexpr int kPlaneBytes = (kColumns * kStrips + 1) * kPiece;

  static MICONV_INLINE void locate(const InvertedLayout& layout, int n, StripSource& from, StripResult& to) {
    const bool exists = n < layout.strips;
    const int w = layout.across.peel(n) * kWidth, h = layout.down.peel(n) * layout.rows;
    const int top = h * kStride - layout.padding[0] - kUnread, left = w * kStride - layout.padding[1];
    const int first = max(kUnread, -top), columns = min(kColumns, layout.source_size[1] - left);
    from = {(n * layout.source_size[0] + top) * layout.source_size[1] + left, first,
            exists ? max(layout.source_size[0] - top - first, 0) : 0,
            ((1 << max(columns, 0)) - 1) & ~((1 << max(-left, 0)) - 1)};
    to = {(n * layout.result_size[0] + h) * layout.result_size[1] + w,
          exists ? min(layout.rows, layout.result_size[0] - h) : 0, layout.result_size[1] - w};
  }

  // Eight lanes copy 128 neighbouring bytes of one strip.
  static MICONV_INLINE void request(const InvertedJob& job, const Strips& strips, int first_step,
                                    char* stage) {
    const InvertedLayout& layout = job.layout;
    const int planes = layout.planes.value, strip = threadIdx.x / 8 % kStrips;
    const int rows = min(layout.band, layout.rows + kOpen - first_step) * kStride;
    const StripSource from = strips.sources[strip];
#pragma unroll 1
    for (int item = threadIdx.x / 32 * 8 + threadIdx.x % 8; item < kColumns * planes;
         item += blockDim.x / 4) {
      int column = item, row = first_step * kStride - from.first_row;
      const int plane = layout.planes.peel(column), inside = from.column_mask >> column & 1 ? from.rows : 0;
      int piece = (from.pixel + first_step * kStride * layout.source_size[1]) * planes + item;
      char* to = stage + plane * kPlaneBytes + (column * kStrips + strip) * kPiece;
#pragma unroll 1
      for (const int end = row + rows; row < end; ++row) {
        ptx::cp_async<kPiece>(true, to, reinterpret_cast<const uint4*>(job.source) + piece,
                              unsigned(row) < unsigned(inside));
        to += planes * kPlaneBytes, piece += layout.source_size[1] * planes;
      }
    }
  }

  // Where a lane points ldmatrix, within a row and within the weights. A product's columns 2 t and 2 t + 1
  // are two neighbouring pixels of strip t.
  struct Offsets {
    int slice, half_slice, weights;

    MICONV_INLINE Offsets(int lane, int first_weight) {
      const int piece = lane % 2 * kStrips + lane % 8 / 2;
      slice = lane / 8 % 2 * kPlaneBytes + (lane / 16 * 8 + piece) * kPiece;
      half_slice = (lane / 8 * 8 + piece) * kPiece, weights = first_weight + lane * kPiece;
      keep_in_register(slice), keep_in_register(half_slice), keep_in_register(weights);
    }
  };

  // The first layer's sums for one row. Column j of channel c is sums[j / 2][2 c + j % 2].
  static MICONV_INLINE void expand(float (&sums)[kPairs][4], const char* shared, const char* row, Offsets own,
                                   int planes) {
    const char *pixels = row + own.slice, *weights = shared + own.weights;
    const auto slice = [&]() MICONV_LAMBDA {
      uint32_t a[4], b[4];
      load_matrices<4>(a, weights);
#pragma unroll
      for (int pair = 0; pair < kPairs; pair += 2) {
        if (pair + 1 < kPairs) load_matrices<4>(b, pixels + pair * 8 * kPiece);
        if (pair + 1 == kPairs) load_matrices<2>(b, pixels + pair * 8 * kPiece);
        ptx::mma<T>(sums[pair], a, b);
        if (pair + 1 < kPairs) ptx::mma<T>(sums[pair + 1], a, b + 2);
      }
      pixels += 2 * kPlaneBytes, weights += 32 * kPiece;
    };
    if (planes % 2) {
      const char* first = row + own.half_slice;
      uint32_t a[2], b[4];
      load_matrices<2>(a, weights);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (pair % 4 == 0 && pair + 2 < kPairs) load_matrices<4>(b, first + pair * 8 * kPiece);
        if (pair % 4 == 0 && pair + 2 == kPairs) load_matrices<2>(b, first + pair * 8 * kPiece);
        if (pair % 4 == 0 && pair + 1 == kPairs) load_matrices<1>(b, first + pair * 8 * kPiece);
        multiply_half_slice<T>(sums[pair], a, b[pair % 4]);
      }
      pixels += kPlaneBytes, weights += 16 * kPiece;
    } else {
      slice();
    }
#pragma unroll 1
    for (int left = planes - 2; left > 0; left -= 2) slice();
  }
};

// The rows are permuted, so that a lane's sums are two neighbouring channels of the expansion, and eight of
// the projection.
template <bool kProjects>
MICONV_INLINE void request_weights(const InvertedJob& job, int warp, int first_channel, char* shared) {
  const InvertedLayout& layout = job.layout;
  const int lane = threadIdx.x % 32, planes = layout.planes.value;
  const int channel = first_channel + lane % 8 * 2 + lane / 8 % 2;
  char* to = shared + layout.expansion_at + (warp * planes * 16 + lane % 16) * kPiece;
#pragma unroll 1
  for (int plane = lane / 16; plane < planes; plane += 2)
    ptx::cp_async<kPiece>(true, to + plane * 16 * kPiece, job.weights[0] + (channel * planes + plane) * 8,
                          channel < layout.hidden);
  if constexpr (kProjects) {
    const int term = first_channel + lane / 8 % 2 * 8, warps = blockDim.x / 32;
#pragma unroll 1
    for (int half = 0; half / 2 * 32 < layout.made; ++half) {  // of each 32 channels
      const int made = half / 2 * 32 + lane % 8 / 2 * 8 + (half % 2 * 2 + lane / 16) * 2 + lane % 2;
      to = shared + layout.projection_at + (((half / 2 * warps + warp) * 2 + half % 2) * 32 + lane) * kPiece;
      ptx::cp_async<kPiece>(true, to, job.weights[2] + made * layout.hidden + term,
                            made < layout.made && term < layout.hidden);
    }
  }
}

// The affine maps of the block's hidden channels in the first two layers, and then those of the last.
MICONV_INLINE void fill_table(const InvertedJob& job, int first_channel, Affine<float>* table) {
  const int own = blockDim.x / 2;
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * own + job.layout.made; i += blockDim.x) {
    const int layer = (i >= own) + (i >= 2 * own), channel = first_channel + i - layer * own;
    const float gain = layer < 2 ? Activator::kGain : 1;
    Affine<float> affine{};
    if (layer == 2 || channel < job.layout.hidden) affine = job.epilogues[layer].affine(channel);
    table[i] = {affine.scale * gain, affine.shift * gain};
  }
}

// The warps share a band's results, in parts of 16 pixels and 32 channels.
MICONV_INLINE void project(const InvertedJob& job, const char* shared, const char* hidden, int warp,
                           int first_row) {
  const InvertedLayout& layout = job.layout;
  const unsigned lane = threadIdx.x % 32;
  const int warps = blockDim.x / 32, end_row = min(first_row + layout.band, layout.rows);
  const int first_slot = max(-first_row, 0) * kSlots, end_slot = (end_row - first_row) * kSlots;
  const auto* table = reinterpret_cast<const AffinePair*>(shared + layout.table_at) + 16 * warps;
  if (end_slot <= first_slot) return;
  const int blocks = (end_slot - first_slot + 15) / 16;
#pragma unroll 1
  for (int block = warp, part = 0;; block += warps) {
#pragma unroll 1
    for (; block >= blocks; block -= blocks) ++part;
    if (part * 32 >= layout.made) return;
    const int slot = first_slot + 16 * block, channel = 32 * part + lane % 4 * 8;
    const char* pixels = hidden + lane / 16 * layout.hidden_plane_bytes + (slot + lane % 16) * kPiece;
    const char* weights = shared + layout.projection_at + (part * warps * 64 + lane) * kPiece;
    float sums[4][4] = {};
#pragma unroll 1
    for (int slice = 0; slice < warps; ++slice) {
      uint32_t a[4], b[4];
      load_matrices<4>(a, pixels);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_matrices<4>(b, weights + half * 32 * kPiece);
        ptx::mma<T>(sums[2 * half], a, b), ptx::mma<T>(sums[2 * half + 1], a, b + 2);
      }
      pixels += 2 * layout.hidden_plane_bytes, weights += 64 * kPiece;
    }
    const StripResult to = reinterpret_cast<const Strips*>(shared)->results[lane / 4 % kStrips];
    const auto* residual = static_cast<const Pack<uint32_t, 4>*>(job.epilogues[2].residual);
    Pack<uint32_t, 4> words[2] = {};
    int pieces[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned place = slot / kStrips + 2 * half + lane / 16;
      const int row = first_row + int(place / kWidth), column = place % kWidth;
      const bool exists = row < min(to.rows, end_row) && column < to.columns && channel < layout.made;
      pieces[half] =
          exists ? (to.pixel + row * layout.result_size[1] + column) * (layout.made >> 3) + (channel >> 3)
                 : -1;
      if (residual && exists) words[half] = residual[pieces[half]];
    }
#pragma unroll
    for (int octet = 0; octet < 4; ++octet) {
      const AffinePair affine = table[channel / 2 + octet];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[octet][i] = affine.at[i % 2](sums[octet][i]);
    }
    if (residual) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i / 4][i % 4] = plus_residual(sums[i / 4][i % 4], job.epilogues[2].residual_scale,
                                           unpack<T>(words[i / 2 % 2].at[i / 4], i % 2));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int octet = 0; octet < 4; ++octet)
        words[half].at[octet] = pack_pair<T>(sums[octet][2 * half], sums[octet][2 * half + 1]);
      store_if(pieces[half] >= 0, reinterpret_cast<uint4*>(job.result) + pieces[half], words[half]);
    }
  }
}

template <int kFilter, int kStride, bool kProjects, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 1) inverted_residual(const __grid_constant__ InvertedJob job) {
  using W = Window<kFilter, kStride>;
  constexpr int kOpen = W::kOpen;
  extern __shared__ __align__(128) char shared[];
  const InvertedLayout& layout = job.layout;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0),
            strip = lane % kStrips;
  const int planes = layout.planes.value, steps = layout.rows + kOpen;
  int quad = blockIdx.x;
  const int slab_channel = layout.slabs.peel(quad) * (blockDim.x / 2);
  const int channel = slab_channel + 16 * warp + lane / 4 * 2;
  Strips& strips = *reinterpret_cast<Strips*>(shared);
  if (threadIdx.x < kStrips)
    W::locate(layout, quad * kStrips + strip, strips.sources[strip], strips.results[strip]);
  __syncthreads();
  await_previous_kernel();

  W::request(job, strips, 0, shared + layout.stages_at);
  request_weights<kProjects>(job, warp, slab_channel + 16 * warp, shared);
  ptx::commit_group();
  uint32_t given[kFilter * kFilter];  // the filters of two channels, one after the other
#pragma unroll
  for (int i = 0; i < kFilter * kFilter; ++i)
    given[i] = reinterpret_cast<const uint32_t*>(
        job.weights[1])[min(channel, layout.hidden - 2) / 2 * kFilter * kFilter + i];
  fill_table(job, slab_channel, reinterpret_cast<Affine<float>*>(shared + layout.table_at));
  __syncthreads();
  const auto* table = reinterpret_cast<const AffinePair*>(shared + layout.table_at) + threadIdx.x / 4;
  const AffinePair first = table[0], second = table[blockDim.x / 4];
  float filter[2][kFilter][kFilter], open[kOpen][2][kWidth] = {}, totals[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kFilter * kFilter; ++i)
    filter[i / (kFilter * kFilter)][i / kFilter % kFilter][i % kFilter] =
        unpack<T>(given[i / 2], i % 2) * second.at[i / (kFilter * kFilter)].scale;

#pragma unroll 1
  for (int first_step = 0, side = 0;; first_step += layout.band, side ^= 1) {
    ptx::wait_group<0>();
    __syncthreads();
    if (first_step + layout.band < steps)
      W::request(job, strips, first_step + layout.band,
                 shared + layout.stages_at + (side ^ 1) * layout.stage_bytes);
    ptx::commit_group();
    if (kProjects && first_step)
      project(job, shared, shared + layout.hidden_at + (side ^ 1) * layout.hidden_bytes, warp,
              first_step - layout.band - kOpen);
    if (first_step >= steps) break;

    const StripSource from = strips.sources[strip];
    const typename W::Offsets offsets(lane, layout.expansion_at + warp * planes * 16 * kPiece);
    const char* row = shared + layout.stages_at + side * layout.stage_bytes;
    char* kept = shared + layout.hidden_at + side * layout.hidden_bytes +
                 (2 * warp + lane / 16) * layout.hidden_plane_bytes + strip * kPiece + lane / 4 % 4 * 4;
#pragma unroll 1
    for (int step = first_step; step < min(first_step + layout.band, steps);
         ++step, kept += kSlots * kPiece) {
#pragma unroll
      for (int phase = 0; phase < kStride; ++phase, row += planes * W::kPlaneBytes) {
        float hidden[W::kPairs][4] = {};
        const bool inside = unsigned(step * kStride + phase - from.first_row) < unsigned(from.rows);
        if (__any_sync(0xffffffff, inside)) {
          W::expand(hidden, shared, row, offsets, planes);
          const int mask = inside ? from.column_mask : 0;  // padding has the sum zero, and keeps it
#pragma unroll
          for (int j = 0; j < W::kColumns; ++j)
#pragma unroll
            for (int c = 0; c < 2; ++c) {
              float& value = hidden[j / 2][2 * c + j % 2];
              if (mask & 1 << j) value = first.at[c](value);
              value = job.activators[0](value);
            }
        }

        // In a step's last phase, each open row moves up one place.
        const bool moves = phase == kStride - 1;
#pragma unroll
        for (int place = 0; place < kOpen + moves; ++place) {
          const int tap_row = kFilter - kStride + phase - kStride * place, made_row = step - kOpen + place;
          if (unsigned(made_row) >= unsigned(layout.rows)) continue;
          float done[2][kWidth];
          float (&sums)[2][kWidth] = !moves ? open[place] : place ? open[place - 1] : done;
#pragma unroll
          for (int tap = 0; tap < kFilter; ++tap)
#pragma unroll
            for (int c = 0; c < 2; ++c)
#pragma unroll
              for (int i = 0; i < kWidth; ++i) {
                const int j = i * kStride + tap;
                const float before = tap             ? sums[c][i]
                                     : place < kOpen ? open[place][c][i]
                                                     : second.at[c].shift;
                sums[c][i] = fmaf(filter[c][tap_row][tap], hidden[j / 2][2 * c + j % 2], before);
              }
          if (!moves || place) continue;
          if constexpr (kProjects) {
#pragma unroll
            for (int i = 0; i < kWidth; ++i)
              *reinterpret_cast<uint32_t*>(kept + i * kStrips * kPiece) =
                  job.activators[1].pair(done[0][i], done[1][i]);
          } else {
            const StripResult to = strips.results[strip];
            const int columns = made_row < to.rows && channel < layout.hidden ? to.columns : 0;
            const unsigned pitch = layout.hidden >> 1;
            auto* words = reinterpret_cast<uint32_t*>(job.result) +
                          ((to.pixel + made_row * layout.result_size[1]) * pitch + (channel >> 1));
#pragma unroll
            for (int i = 0; i < kWidth; ++i) {
              const float low = job.activators[1](done[0][i]), high = job.activators[1](done[1][i]);
              store_if(i < columns, words + i * pitch, pack_pair<T>(low, high));
              if (i < columns) totals[0] += low, totals[1] += high;
            }
          }
        }
      }
    }
  }
  if (const int own = quad * kStrips + strip;
      !kProjects && job.sums && own < layout.strips && channel < layout.hidden)
    Pack<float, 2>::of(job.sums + own * layout.sums_pitch + channel) = {totals[0], totals[1]};
}

template <int kFilter, int kStride, bool kProjects, int kWarps>
Step prepare(const Arguments& arguments) {
  InvertedJob prepared{};
  InvertedLayout& layout = prepared.layout;
  read_divisors(arguments, "planes", &layout.planes), read_divisors(arguments, "slabs", &layout.slabs);
  read_divisors(arguments, "across", &layout.across), read_divisors(arguments, "down", &layout.down);
  MICONV_READ(strips), MICONV_READ(sums_pitch), MICONV_READ(hidden), MICONV_READ(made), MICONV_READ(rows),
      MICONV_READ(band);
  MICONV_READ(source_size), MICONV_READ(result_size), MICONV_READ(padding);
  MICONV_READ(stage_bytes), MICONV_READ(hidden_plane_bytes), MICONV_READ(hidden_bytes);
  MICONV_READ(stages_at), MICONV_READ(hidden_at), MICONV_READ(expansion_at), MICONV_READ(projection_at);
  MICONV_READ(table_at), MICONV_READ(shared_bytes);
  const LayerArguments layers[] = {
      {arguments, "expand_"}, {arguments, "depthwise_"}, {arguments, "project_"}};
  const View source = arguments.view("source"), result = arguments.view("result"),
             sums = arguments.view("sums");
  const Grid grid{dim3(unsigned(arguments.integer("thread_blocks"))),
                  dim3(32 * unsigned(arguments.integer("warps"))), size_t(layout.shared_bytes)};
  const int most_shared_bytes = int(arguments.integer("most_shared_bytes"));
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    InvertedJob job = prepared;
    for (int i = 0; i < 3; ++i)
      job.epilogues[i] = layers[i].epilogue(call), job.weights[i] = layers[i].weights(call);
    for (int i = 0; i < 2; ++i) job.activators[i] = {job.epilogues[i].activation.alpha};
    job.source = source.data<T>(call), job.result = result.data<T>(call), job.sums = sums.data<float>(call);
    const auto kernel = inverted_residual<kFilter, kStride, kProjects, kWarps>;
    permit.obtain(call, kernel, most_shared_bytes);
    launch(call, kernel, grid, job);
  };
}

}  // namespace
}  // namespace miconv::merged

MICONV_KERNELS(kernels) {
#define VARIANT(filter, stride, projects, warps)                      \
  kernels["inverted_" #filter "_" #stride "_" #projects "_" #warps] = \
      miconv::merged::prepare<filter, stride, projects, warps>;
#include "gpu/merged/inverted.def"
}
