// Large depthwise filters on the matrix units. Eight channels under two taps are the sixteen terms of an
// mma.sync whose weights are diagonal. Seven eighths of that work is wasted, and it is still the faster way.
//
// A task is two patches of 7 x 8 pixels in 32 channels. Each warp of a warpgroup takes eight of those
// channels.
#include "gpu/common/activate.h"
#include "gpu/common/pack.h"
#include "gpu/common/partials.h"
#include "gpu/sm90/halo/ring.h"

namespace miconv::sm90::halo {
namespace {

// As in solvers/gpu/depthwise_mma.py.
constexpr int kPatchHeight = 7, kPatchWidth = 8, kTaskChannels = 32, kPixelBytes = 2 * kTaskChannels;
constexpr int kRowBytes = kPatchWidth * kPixelBytes, kPatchBytes = kPatchHeight * kRowBytes;

template <int kSide>
struct Source {
  static constexpr int kHeight = kPatchHeight + kSide - 1, kPitch = kPatchWidth + kSide - 1;
  static constexpr int kBytes = kHeight * kPitch * kPixelBytes,
                       kRoom = ceil_div(kBytes + kPixelBytes, 512) * 512;
};

struct PatchLayout {
  Divisor chunks, counts[2];  // of channels; of patches across and down
  int tasks, workers;         // so many thread blocks have the same channels
  int sizes[4], pad[2];       // the result's batch, channels, height and width
};

struct DiagonalJob {
  CUtensorMap source, other;  // the latter is the result's, or in backward-weights that of y
  StagePlan ring;
  PatchLayout layout;
  int64_t weight_strides[3], elements;
  const T* weights;
  float* partials;
  Epilogue<float> epilogue;
};

struct Corner {
  int n, h, w;

  MICONV_INLINE Corner(const PatchLayout& layout, int patch) : n(patch) {
    w = layout.counts[0].peel(n) * kPatchWidth, h = layout.counts[1].peel(n) * kPatchHeight;
  }
};

struct Share {
  int worker, channel;

  explicit MICONV_INLINE Share(const PatchLayout& layout) : worker(blockIdx.x) {
    channel = layout.chunks.peel(worker) * kTaskChannels;
  }
};

MICONV_INLINE int own_octet() { return threadIdx.x / 32 % 4; }

// Where this warp's channels of a pixel lie, under the 64-byte swizzle.
MICONV_INLINE uint32_t octet_at(int pixel) {
  return pixel * kPixelBytes + (own_octet() ^ pixel / 2 % 4) * 16;
}

// For ldmatrix: the pixel that lies an even number of pixels after a lane's first. Only four swizzles occur.
struct LanePixels {
  uint32_t starts[4];

  MICONV_INLINE LanePixels(uint32_t base, int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) starts[i] = base + octet_at(first + 2 * i);
  }
  MICONV_INLINE uint32_t operator[](int distance) const {
    return starts[distance / 2 % 4] + distance / 8 * 8 * kPixelBytes;
  }
};

#define MICONV_MMA(shape, operands, ...)                                                   \
  if constexpr (std::is_same_v<T, Half>) {                                                 \
    asm("mma.sync.aligned." shape ".row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, " operands   \
        ", {%0, %1, %2, %3};"                                                              \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                       \
        : __VA_ARGS__);                                                                    \
  } else {                                                                                 \
    asm("mma.sync.aligned." shape ".row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, " operands \
        ", {%0, %1, %2, %3};"                                                              \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                       \
        : __VA_ARGS__);                                                                    \
  }
MICONV_INLINE void multiply(float* sums, uint4 a, uint2 b) {
  MICONV_MMA("m16n8k16", "{%4, %5, %6, %7}, {%8, %9}", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x),
             "r"(b.y));
}
[[maybe_unused]] MICONV_INLINE void multiply(float* sums, uint2 a, uint32_t b) {
  MICONV_MMA("m16n8k8", "{%4, %5}, {%6}", "r"(a.x), "r"(a.y), "r"(b));
}
#undef MICONV_MMA

template <bool kTransposed>
MICONV_INLINE uint2 load_two_matrices(uint32_t row) {
  uint2 words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(row)
                 : "memory");
  }
  return words;
}

// A stage holds both patches of the source, and in backward-weights then those of y.
template <int kSide>
MICONV_INLINE void feed_patches(const DiagonalJob& job) {
  const PatchLayout& layout = job.layout;
  const Share share(layout);
  StageRing ring{job.ring};
#pragma unroll 1
  for (int task = share.worker; task < layout.tasks; task += layout.workers, ring.advance()) {
    ring.empty().wait(ring.lap ^ 1);
    ring.landed().arrive_expecting(2 * (Source<kSide>::kBytes + MICONV_BACKWARD_WEIGHTS * kPatchBytes));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Corner at(layout, 2 * task + i);
      load_box(job.source, ring.stage() + i * Source<kSide>::kRoom, ring.landed(), share.channel,
               at.w - layout.pad[1], at.h - layout.pad[0], at.n);
      if (MICONV_BACKWARD_WEIGHTS)
        load_box(job.other, ring.stage() + 2 * Source<kSide>::kRoom + i * kPatchBytes, ring.landed(),
                 share.channel, at.w, at.h, at.n);
    }
  }
}

#if MICONV_BACKWARD_WEIGHTS

// Each warpgroup takes two columns of the filter, in every task. The gradient is the diagonal of its sums.
template <int kSide>
MICONV_INLINE void use_patches(const DiagonalJob& job, int group) {
  using From = Source<kSide>;
  const PatchLayout& layout = job.layout;
  const Share share(layout);
  const int lane = threadIdx.x % 32;
  const LanePixels x(lane / 16 * From::kRoom, lane % 8 + lane / 8 % 2 + 2 * group);
  const uint32_t y = 2 * From::kRoom + lane / 8 % 2 * kPatchBytes + octet_at(lane % 8);
  StageRing ring{job.ring};
  float sums[kSide][4] = {};
#pragma unroll 1
  for (int task = share.worker; task < layout.tasks; task += layout.workers) {
    ring.landed().wait(ring.lap);
    if (2 * group < kSide) {
      uint2 gradients[kPatchHeight];
#pragma unroll
      for (int row = 0; row < From::kHeight; ++row) {
        if (row < kPatchHeight) gradients[row] = load_two_matrices<true>(ring.stage() + y + row * kRowBytes);
        const uint4 pixels = load_matrices_transposed(ring.stage() + x[row * From::kPitch]);
#pragma unroll
        for (int r = 0; r < kSide; ++r)
          if (unsigned(row - r) < kPatchHeight)
            multiply(sums[r], pixels, gradients[unsigned(row - r) % kPatchHeight]);
      }
    }
    pin_sums(sums);  // the stage goes back only once its values have been used
    __syncwarp();
    ring.release();
  }
  const int channel = share.channel + 8 * own_octet() + lane / 4;
  if (lane % 4 != lane / 8 || channel >= layout.sizes[1]) return;
  float* to = job.partials + share.worker * job.elements + channel * job.weight_strides[0];
#pragma unroll
  for (int i = 0; i < 2 * kSide; ++i)
    if (const int r = i / 2, s = 2 * group + i % 2; s < kSide)
      to[r * job.weight_strides[1] + s * job.weight_strides[2]] =
          lane / 4 % 2 ? sums[r][i % 2 * 2 + 1] : sums[r][i % 2 * 2];
}

#else

// Value 4 row + 2 patch + e belongs to column lane / 4, and to the lane's channel e.
struct PatchFragment {
  const DiagonalJob& job;
  float (&sums)[4 * kPatchHeight];
  int task, channel, group;
  const Affine<float>* lines;
  const ActivationParameters<float>* parameters;
  uint32_t buffer;

  template <class Visit>
  MICONV_INLINE void with_affine(Visit visit) {
    const Affine<float> own[] = {lines[0], lines[1]};
#pragma unroll
    for (int i = 0; i < 4 * kPatchHeight; ++i) visit(sums[i], own[i % 2]);
  }

  template <class Visit>
  MICONV_INLINE void with_residual(Visit visit) {
    each_pair([&](int i, int64_t offset) {
      const uint32_t word = static_cast<const uint32_t*>(job.epilogue.residual)[max(offset, int64_t(0)) / 2];
      visit(sums[i], unpack<T>(word, 0)), visit(sums[i + 1], unpack<T>(word, 1));
    });
  }

  MICONV_INLINE void activate() {
    activate_all(job.epilogue.activation, sums, [&](unsigned i) { return parameters[i % 2]; });
  }

  // A warp has only half a sector of each pixel, so the result leaves through shared memory.
  MICONV_INLINE void store(int stage) {
    if (stage != kResult)
      return each_pair([&](int i, int64_t offset) {
        store_if(offset >= 0, static_cast<T*>(job.epilogue.sums) + offset,
                 pack_pair<T>(sums[i], sums[i + 1]));
      });
    const bool sends = threadIdx.x % 128 == 0;
    if (sends) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    sync_threads(1 + group, 128);
    const uint32_t own = buffer + octet_at(threadIdx.x % 32 / 4) + threadIdx.x % 4 * 4;
#pragma unroll
    for (int i = 0; i < 4 * kPatchHeight; i += 2)
      shared_at<uint32_t>(own + i / 2 % 2 * kPatchBytes + i / 4 * kRowBytes) =
          pack_pair<T>(sums[i], sums[i + 1]);
    publish_shared();
    sync_threads(1 + group, 128);
    if (!sends) return;
#pragma unroll
    for (int patch = 0; patch < 2; ++patch) {
      const Corner at(job.layout, 2 * task + patch);
      if (at.n < job.layout.sizes[0])
        asm volatile(
            "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
                &job.other),
            "r"(buffer + patch * kPatchBytes), "r"(channel), "r"(at.w), "r"(at.h), "r"(at.n)
            : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

  // Calls visit(a pair's first value, its offset in a dense tensor or -1).
  template <class Visit>
  MICONV_INLINE void each_pair(Visit visit) const {
    const int* sizes = job.layout.sizes;
#pragma unroll
    for (int patch = 0; patch < 2; ++patch) {
      const Corner at(job.layout, 2 * task + patch);
      const int w = at.w + threadIdx.x % 32 / 4;
      const int rows = at.n < sizes[0] && w < sizes[3] && channel < sizes[1] ? sizes[2] - at.h : 0;
#pragma unroll
      for (int row = 0; row < kPatchHeight; ++row)
        visit(4 * row + 2 * patch,
              row < rows ? int64_t((at.n * sizes[2] + at.h + row) * sizes[3] + w) * sizes[1] + channel : -1);
    }
  }
};

// The warpgroups take tasks in turn. A lane keeps its entry of each tap's diagonal matrix in a register.
template <int kSide>
MICONV_INLINE void use_patches(const DiagonalJob& job, int group) {
  using From = Source<kSide>;
  constexpr int kTaps = kSide * kSide;
  struct Tables {
    uint16_t weights[kTaskChannels][kTaps];
    alignas(16) Affine<float> lines[kTaskChannels];
    ActivationParameters<float> parameters[kTaskChannels];
  };
  const PatchLayout& layout = job.layout;
  const Share share(layout);
  const uint32_t buffers = shared_base() + job.ring.stages * job.ring.stage_bytes;
  Tables& tables = shared_at<Tables>(buffers + kGroups * 2 * kPatchBytes);
  const auto channel_of = [&](int index) { return min(share.channel + index, layout.sizes[1] - 1); };
#pragma unroll
  for (int i = threadIdx.x; i < kTaskChannels * kTaps; i += kUserThreads)
    tables.weights[i / kTaps][i % kTaps] =
        job.weights[channel_of(i / kTaps) * job.weight_strides[0] +
                    i % kTaps / kSide * job.weight_strides[1] + i % kSide * job.weight_strides[2]]
            .bits;
  if (const int i = kUserThreads - 1 - threadIdx.x; i < kTaskChannels)
    tables.lines[i] = job.epilogue.affine(channel_of(i)),
    tables.parameters[i] = job.epilogue.parameters(channel_of(i));
  sync_users();

  const int lane = threadIdx.x % 32, pair = 8 * own_octet() + lane % 4 * 2;
  uint32_t weights[kTaps];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap)
    weights[tap] =
        lane % 4 == lane / 8 ? tables.weights[8 * own_octet() + lane / 4][tap] << lane / 4 % 2 * 16 : 0;
  const LanePixels pixels(lane / 8 % 2 * From::kRoom, lane % 8 + lane / 16);
  const Recipe<float> recipe = job.epilogue.recipe(job.epilogue.is_identity());
  StageRing ring{job.ring, group};
#pragma unroll 1
  for (int task = share.worker + group * layout.workers; task < layout.tasks;
       task += kGroups * layout.workers) {
    float sums[1][4 * kPatchHeight] = {};
    ring.landed().wait(ring.lap);
#pragma unroll
    for (int row = 0; row < From::kHeight; ++row)
#pragma unroll
      for (int s = 0; s < kSide; s += 2) {
        const auto each_tap = [&](auto a, auto b_of) {
#pragma unroll
          for (int r = 0; r < kSide; ++r)
            if (unsigned(row - r) < kPatchHeight) multiply(sums[0] + 4 * (row - r), a, b_of(r * kSide + s));
        };
        const uint32_t address = ring.stage() + pixels[row * From::kPitch + s];
        if (s + 1 < kSide) {
          each_tap(load_matrices(address),
                   [&](int tap) { return uint2{weights[tap], weights[(tap + 1) % kTaps]}; });
        } else {
          each_tap(load_two_matrices<false>(address), [&](int tap) { return weights[tap]; });
        }
      }
    pin_sums(sums);  // the stage goes back only once its values have been used
    __syncwarp();
    if (lane < kGroups) ring.empty().arrive();  // for the other warpgroups too
    if ((ring.index += kGroups) >= job.ring.stages) ring.index = group, ring.lap ^= 1;
    apply_epilogue(recipe, PatchFragment{job, sums[0], task, share.channel + pair, group, tables.lines + pair,
                                         tables.parameters + pair, buffers + group * 2 * kPatchBytes});
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

#endif

template <int kSide>
__global__ void __launch_bounds__(kHaloThreads, 1) depthwise_mma(const __grid_constant__ DiagonalJob job) {
  if (threadIdx.x == kUserThreads) prefetch(job.source), prefetch(job.other);
  in_roles(job.ring, [&] { feed_patches<kSide>(job); }, [&](int group) { use_patches<kSide>(job, group); });
}

template <int kSide>
Step prepare(const Arguments& arguments) {
  DiagonalJob prepared{{}, {}, StagePlan(arguments)};
  PatchLayout& layout = prepared.layout;
  read_divisors(arguments, "chunks", &layout.chunks), read_divisors(arguments, "counts", layout.counts);
  MICONV_READ(tasks), MICONV_READ(workers), MICONV_READ(sizes), MICONV_READ(pad);
  const View weights = arguments.view("weights"), partials = arguments.view("partials");
  const int way = arguments.integer("backward_data") ? -1 : 1;
  const int64_t first_tap = way < 0 ? (kSide - 1) * (weights.stride[3] + weights.stride[4]) : 0;
  prepared.weight_strides[0] = weights.stride[0], prepared.elements = weights.numel();
  prepared.weight_strides[1] = way * weights.stride[3], prepared.weight_strides[2] = way * weights.stride[4];
  const TensorMapRecipe source(arguments, "source", CU_TENSOR_MAP_SWIZZLE_64B),
      other(arguments, "other", CU_TENSOR_MAP_SWIZZLE_64B);
  const EpilogueArguments epilogue(arguments);
  const Grid grid{dim3(layout.chunks.value * layout.workers), dim3(kHaloThreads), kMostSharedBytes};
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    const DeviceScope scope(call);
    DiagonalJob job = prepared;
    source.encode(call, job.source), other.encode(call, job.other);
    job.weights = weights.data<T>(call) + first_tap;
    job.partials = partials.data<float>(call);
    job.epilogue = epilogue.bind<float>(call);
    permit.obtain(call, depthwise_mma<kSide>, kMostSharedBytes);
    launch(call, depthwise_mma<kSide>, grid, job);
    if constexpr (MICONV_BACKWARD_WEIGHTS) launch_add_partials<T>(call, partials, weights, epilogue);
  };
}

}  // namespace
}  // namespace miconv::sm90::halo

MICONV_KERNELS(kernels) {
  kernels["depthwise_mma_5"] = miconv::sm90::halo::prepare<5>;
  kernels["depthwise_mma_7"] = miconv::sm90::halo::prepare<7>;
}
