// Copies that put an operand into the form which a matrix kernel reads. They move bits, of 16 or 32.
#include "gpu/common/divisor.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"

namespace miconv {
namespace {

constexpr int kThreads = 256;

// `loose` has any strides. `packed` has adjacent channels, and pixels at an even pitch, a multiple of 16
// bytes.
struct Pair {
  View loose, packed;
  Divisor extent[3];  // of `packed`
  int pixels;
  void *loose_data, *packed_data;

  explicit Pair(const Arguments& arguments)
      : loose(arguments.view("loose")),
        packed(arguments.view("packed")),
        pixels(int(packed.numel() / packed.size[1])) {
    for (int axis = 0; axis < 3; ++axis) extent[axis] = Divisor(packed.size[2 + axis]);
  }

  // Splits a pixel's number into its coordinates, and returns its image.
  MICONV_INLINE int locate(int pixel, int (&at)[3]) const {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) at[axis] = extent[axis].peel(pixel);
    return pixel;
  }

  MICONV_INLINE int64_t loose_offset(int n, int c, const int (&at)[3]) const {
    const int64_t* s = loose.stride;
    return n * s[0] + c * s[1] + at[0] * s[2] + at[1] * s[3] + at[2] * s[4];
  }
};

template <class Job>
Step step_for(const Job& prepared, void (*kernel)(Job), Grid grid) {
  return [=](const Call& call) {
    Job job = prepared;
    job.loose_data = job.loose.data(call);
    job.packed_data = job.packed.data(call);
    launch(call, kernel, grid, job);
  };
}

// To channels-last, or with kUndo from it. A thread transposes, in registers, 16 bytes of channels by kRun
// pixels that are adjacent in the loose tensor. `lanes` neighbouring threads take neighbouring channels.
struct Transpose : Pair {
  using Pair::Pair;
  Divisor lanes, channel_blocks;
  int margin;  // of zeros, before each row of `packed`
};

template <class Bits, bool kUndo, int kRun>
__global__ void __launch_bounds__(kThreads, kMaySpill ? 0 : 1) repack_channels_last(const Transpose job) {
  constexpr int kChannels = 16 / sizeof(Bits);
  int thread = threadIdx.x, block = blockIdx.x, at[3];
  const int c = (job.channel_blocks.peel(block) * job.lanes.value + job.lanes.peel(thread)) * kChannels;
  const int pixel = (block * job.lanes.quotient(kThreads) + thread) * kRun, channels = job.loose.size[1] - c;
  await_previous_kernel();
  if (pixel >= job.pixels || channels <= 0) return;
  const int n = job.locate(pixel, at);
  at[2] -= job.margin;
  const bool inside = job.margin == 0 || unsigned(at[2]) < job.loose.size[4];
  Bits* loose = static_cast<Bits*>(job.loose_data) + job.loose_offset(n, c, at);
  Bits* packed = static_cast<Bits*>(job.packed_data) + pixel * job.packed.stride[4] + c;
  Pack<Bits, kRun> runs[kChannels];
#pragma unroll
  for (int i = 0; i < kChannels && !kUndo;
       ++i)  // past the last channel it repeats that one, which nothing reads
    runs[i] = inside ? Pack<Bits, kRun>::of(loose + min(i, channels - 1) * job.loose.stride[1])
                     : Pack<Bits, kRun>{};
#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    auto& stored = Pack<Bits, kChannels>::of(packed + j * job.packed.stride[4]);
    Pack<Bits, kChannels> vector;
    if (kUndo) vector = stored;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) kUndo ? runs[i].at[j] = vector.at[i] : vector.at[i] = runs[i].at[j];
    if (!kUndo) store_if(true, &stored, vector);
  }
#pragma unroll
  for (int i = 0; i < kChannels && kUndo; ++i)
    store_if(i < channels, loose + i * job.loose.stride[1], runs[i]);
}

template <class Bits, bool kUndo>
Step channels_last(const Arguments& arguments) {
  Transpose job(arguments);
  const int run = int(arguments.integer("run")), lanes = int(arguments.integer("lanes"));
  job.lanes = Divisor(lanes), job.margin = int(arguments.integer("margin"));
  job.channel_blocks = Divisor(ceil_div(job.loose.size[1], lanes * 16 / sizeof(Bits)));
  const Grid grid{dim3(ceil_div(job.pixels, kThreads / lanes * run) * job.channel_blocks.value),
                  dim3(kThreads)};
  return step_for(job,
                  run == 1   ? repack_channels_last<Bits, kUndo, 1>
                  : run == 4 ? repack_channels_last<Bits, kUndo, 4>
                             : repack_channels_last<Bits, kUndo, 16 / sizeof(Bits)>,
                  grid);
}

// Space to depth. A packed pixel at p holds the block of loose pixels from p * step - pad on, in the order
// depth, height, width, channel, and then zeros. With kUndo the copy goes from packed to loose.
struct Fold : Pair {
  using Pair::Pair;
  Divisor channels, block[3], vectors;
  int step[3], pad[3], pixels_per_round;
};

template <class Bits, bool kUndo>
__global__ void __launch_bounds__(kThreads) repack_fold(const Fold job) {
  constexpr int kCount = 16 / sizeof(Bits), kOutside = 1 << 30;
  // A thread keeps to one vector of each pixel, so it works out where its elements lie only once.
  int pixel = blockIdx.x * kThreads + threadIdx.x, within[kCount][3];
  const int first = job.vectors.peel(pixel) * kCount;
  int64_t offsets[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    int index = first + i;
    const int c = job.channels.peel(index);
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) within[i][axis] = job.block[axis].peel(index);
    offsets[i] = job.loose_offset(0, c, within[i]);
    if (index > 0) within[i][0] = kOutside;
  }
  await_previous_kernel();
  if (pixel >= job.pixels_per_round) return;
  for (; pixel < job.pixels; pixel += job.pixels_per_round) {
    int at[3];
    const int n = job.locate(pixel, at);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) at[axis] = at[axis] * job.step[axis] - job.pad[axis];
    Bits* loose = static_cast<Bits*>(job.loose_data) + job.loose_offset(n, 0, at);
    auto& packed =
        Pack<Bits, kCount>::of(static_cast<Bits*>(job.packed_data) + pixel * job.packed.stride[4] + first);
    Pack<Bits, kCount> values = {};
    if (kUndo) values = packed;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bool inside = true;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis)
        inside &= unsigned(at[axis] + within[i][axis]) < unsigned(job.loose.size[2 + axis]);
      if (inside) kUndo ? loose[offsets[i]] = values.at[i] : values.at[i] = loose[offsets[i]];
    }
    if (!kUndo) store_if(true, &packed, values);
  }
}

template <class Bits, bool kUndo>
Step fold(const Arguments& arguments) {
  constexpr int kLeastThreads = 1 << 17, kMostRounds = 16;
  Fold job(arguments);
  job.channels = Divisor(job.loose.size[1]);
  job.vectors = Divisor(job.packed.size[1] * sizeof(Bits) / 16);
  for (int axis = 0; axis < 3; ++axis) {
    job.block[axis] = Divisor(arguments.list("block")[axis]);
    job.step[axis] = int(arguments.list("step")[axis]);
    job.pad[axis] = int(arguments.list("pad")[axis]);
  }
  const int64_t rounds =
      std::clamp<int64_t>(int64_t(job.pixels) * job.vectors.value / kLeastThreads, 1, kMostRounds);
  job.pixels_per_round = ceil_div(job.pixels, int(rounds));
  return step_for(job, repack_fold<Bits, kUndo>,
                  {dim3(ceil_div(job.pixels_per_round * job.vectors.value, kThreads)), dim3(kThreads)});
}

// Merges neighbouring groups' weights into one block-diagonal filter. With kUndo it takes the diagonal out.
struct Diagonal : Pair {
  using Pair::Pair;
  Divisor merged_c, group_k, merged_groups;
};

template <class Bits, bool kUndo>
__global__ void __launch_bounds__(kThreads) repack_diagonal(const Diagonal job) {
  const int index = blockIdx.x * kThreads + threadIdx.x, group_c = job.loose.size[1];
  int pixel = index, at[3];
  const int column = job.merged_c.peel(pixel), k = job.locate(pixel, at);
  int group = job.group_k.quotient(k);
  const int c = column - job.merged_groups.peel(group) * group_c;
  await_previous_kernel();
  if (pixel >= job.pixels) return;
  Bits &packed = static_cast<Bits*>(job.packed_data)[index],
       *loose = static_cast<Bits*>(job.loose_data) + job.loose_offset(k, c, at);
  const bool on_diagonal = c >= 0 && c < group_c;
  if (!kUndo) packed = on_diagonal ? *loose : 0;
  if (kUndo && on_diagonal) *loose = packed;
}

template <class Bits, bool kUndo>
Step diagonal(const Arguments& arguments) {
  Diagonal job(arguments);
  job.merged_c = Divisor(job.packed.size[1]);
  job.group_k = Divisor(arguments.integer("group_k"));
  job.merged_groups = Divisor(job.packed.size[1] / job.loose.size[1]);
  return step_for(job, repack_diagonal<Bits, kUndo>,
                  {dim3(ceil_div(int(job.packed.numel()), kThreads)), dim3(kThreads)});
}

template <class Bits>
void add_kernels(Kernels& kernels) {
  const std::string bits = std::to_string(8 * sizeof(Bits));
  kernels["repack_to_channels_last_" + bits] = channels_last<Bits, false>;
  kernels["repack_from_channels_last_" + bits] = channels_last<Bits, true>;
  kernels["repack_fold_" + bits] = fold<Bits, false>;
  kernels["repack_unfold_" + bits] = fold<Bits, true>;
  kernels["repack_to_diagonal_" + bits] = diagonal<Bits, false>;
  kernels["repack_from_diagonal_" + bits] = diagonal<Bits, true>;
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) {
  miconv::add_kernels<uint16_t>(kernels);
  miconv::add_kernels<uint32_t>(kernels);
}
