// Two 1 x 1 layers on Hopper. A team of four warps takes 64 pixels. For each chunk of 64 hidden channels, the
// first layer's sums become, in registers, the second layer's operand.
//
// The unit's activation says what else happens to a chunk. With a ReLU, a residual may join it, and it may be
// stored too. With none there is no first layer: the chunk is read, and multiplied by each sample's gate.
// The residual may be a shortcut: a third layer, whose pixels and weights follow the first one's.
//
// The weights pass through a ring. Step s of a tile has the second layer's for chunk s - 1 and the first
// layer's for chunk s. The last warp to leave a stage refills it, unless each step has a stage of its own.
#include "gpu/merged/chained.h"
#include "gpu/merged/octets.h"
#include "gpu/merged/patches.h"

namespace miconv::merged {
namespace {

using namespace sm90;
constexpr bool kGated = Activator::kMode == Activation::identity;
constexpr bool kPatches = Activator::kMode == Activation::clipped_relu;
constexpr int kChunk = 64, kTeamRows = 64, kBlockBytes = 64 * kLineBytes;  // as in solvers/merged/pair.py
constexpr int kMostStages = 8, kMostTeams = 4;

struct PairLayout {
  Divisor sample_pixels, width;
  Divisor kept_stride;  // in the rows and the columns of the hidden tensor that anything reads
  int pixels, tiles, blocks, hidden, chunks, made, stages, looks_ahead, keeps_weights;
  int channels[2], slices[2], first_blocks;  // of the first layer and the shortcut
  int stage_bytes, stages_at, patches_at, table_at, signals_at;
  PatchLayout patches;
};

struct PairJob {
  CUtensorMap second_map, source_maps[2], first_maps[2];
  PairLayout layout;
  Epilogue<float> epilogues[3];          // the first layer's, the second's and the shortcut's
  const T *sources[2], *joining, *gate;  // `joining` is as large as the hidden tensor
  T *kept, *result;
  Activator activator;
  Activate<Activation::clamp, float> clamp;
};

// For the stages, and then for each team's pixels.
struct Signals {
  uint64_t landed[kMostStages + kMostTeams];
  unsigned left[kMostStages + kMostTeams];  // how many warps have
};

// Brings a warp's 16 rows, or some bytes of them, into the second-level cache.
MICONV_INLINE void prefetch_rows(const void* matrix, int first_row, int rows, int channels, int start = 0,
                                 int most_bytes = 1 << 30) {
  const int bytes = min(min(rows - first_row, 16) * channels * int(sizeof(T)) - start, most_bytes);
  if (matrix && first_row < rows && bytes > 0)
    prefetch_bytes(static_cast<const char*>(matrix) + int64_t(first_row) * channels * sizeof(T) + start,
                   bytes);
}

template <int kN>
MICONV_INLINE void store_result(const PairJob& job, const float (&sums)[kN / 2], int row, uint32_t table) {
  constexpr int kGroups = kN / 32, kBatch = kGroups % 3 ? 2 - kGroups % 2 : 3;
  const Epilogue<float>& epilogue = job.epilogues[1];
  const auto octet = [&](int group, int half) {
    return Octet(row + 8 * half, row + 8 * half < job.layout.pixels, 32 * group, job.layout.made);
  };
#pragma unroll
  for (int first = 0; first < kGroups; first += kBatch) {
    Words words[kBatch][2];
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i)
      words[i / 2][i % 2] = octet(first + i / 2, i % 2).load(epilogue.residual);
#pragma unroll
    for (int group = first; group < first + kBatch; ++group) {
      Words(&own)[2] = words[group - first];
      if (epilogue.residual) own[0] = transposed(own[0]), own[1] = transposed(own[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const AffinePair affine = shared_at<AffinePair>(table + (4 * group + i) * 4 * sizeof(AffinePair));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float values[2];
#pragma unroll
          for (int e = 0; e < 2; ++e)
            values[e] = job.clamp(plus_residual(affine.at[e](sums[16 * group + 4 * i + 2 * half + e]),
                                                epilogue.residual_scale, unpack<T>(own[half].at[i], e)));
          own[half].at[i] = pack_pair<T>(values[0], values[1]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) octet(group, half).store(job.result, transposed(own[half]));
    }
  }
}

template <int kN, int kTeams, bool kShortcut>
__global__ void __launch_bounds__(128 * kTeams, 1) pointwise_pair(const __grid_constant__ PairJob job) {
  extern __shared__ __align__(128) char shared[];
  const PairLayout& layout = job.layout;
  const uint32_t base = (uint32_t(__cvta_generic_to_shared(shared)) + 1023) & ~1023u;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0), team = warp / 4;
  const int tile_rows = blockDim.x / 2, row_step = gridDim.x * tile_rows, end_row = layout.tiles * tile_rows;
  const int padded = layout.chunks * kChunk;
  const uint32_t pixels_at = base + team * layout.blocks * kBlockBytes;
  const auto landed = [&](int index) { return Barrier{base + layout.signals_at + 8 * index}; };
  const auto stage_at = [&](int stage) { return base + layout.stages_at + stage * layout.stage_bytes; };
  const auto leaves_last = [&](int index, unsigned warps) {
    return atomicInc(&shared_at<Signals>(base + layout.signals_at).left[index], warps - 1) == warps - 1;
  };
  const auto request_blocks = [&](const CUtensorMap* maps, uint32_t to, Barrier barrier, int row) {
#pragma unroll 1
    for (int block = 0; block < layout.blocks; ++block) {
      const bool later = kShortcut && block >= layout.first_blocks;
      load_box(maps[later], to + block * kBlockBytes, barrier, 64 * (block - later * layout.first_blocks),
               row, 0, 0);
    }
  };
  const auto request_pixels = [&](int tile_row) {
    landed(kMostStages + team).arrive_expecting(layout.blocks * kBlockBytes);
    request_blocks(job.source_maps, pixels_at, landed(kMostStages + team), tile_row + team * kTeamRows);
  };
  int ahead_row = blockIdx.x * tile_rows, ahead_step = kGated;  // what the next stage to be refilled gets
  const auto refill = [&](int stage, bool requests) {
    if (requests && ahead_row < end_row) {
      const bool has_first = !kGated && ahead_step < layout.chunks, has_second = ahead_step > 0;
      landed(stage).arrive_expecting(has_first * layout.blocks * kBlockBytes + has_second * kN * kLineBytes);
      if (has_second)
        load_box(job.second_map, stage_at(stage), landed(stage), (ahead_step - 1) * kChunk, 0, 0, 0);
      if (has_first)
        request_blocks(job.first_maps, stage_at(stage) + kN * kLineBytes, landed(stage), ahead_step * kChunk);
    }
    if (++ahead_step > layout.chunks) ahead_step = kGated, ahead_row += row_step;
  };

  if (threadIdx.x < kMostStages + kMostTeams) {
    landed(threadIdx.x).initialise(1);
    shared_at<Signals>(base + layout.signals_at).left[threadIdx.x] = 0;
    publish_shared();
  }
  __syncthreads();
  await_previous_kernel();
  if (!kGated && threadIdx.x % 128 == 0) request_pixels(ahead_row);
#pragma unroll 1
  for (int stage = 0; stage < layout.stages; ++stage) refill(stage, threadIdx.x == 0);
  const T* const residual = kPatches && !kShortcut ? job.joining : nullptr;
  Patches patches(base + layout.patches_at + warp * layout.patches.slots * Patches::kBytes,
                  blockIdx.x * tile_rows + 16 * warp);
#pragma unroll 1
  for (int slot = 0; kPatches && slot < layout.patches.slots; ++slot) patches.turn(layout.patches, residual);
#pragma unroll 1
  for (int i = threadIdx.x; i < kN + (!kGated + kShortcut) * padded; i += blockDim.x) {
    const int layer = i < kN            ? 1
                      : i < kN + padded ? 0
                                        : 2,
              channel = i < kN ? i : i - kN - layer / 2 * padded;
    static_assert(Activator::kGain == 1);
    Affine<float> affine{};
    if (channel < (layer == 1 ? layout.made : layout.hidden)) affine = job.epilogues[layer].affine(channel);
    shared_at<Affine<float>>(base + layout.table_at + i * sizeof affine) = affine;
  }
  __syncthreads();

  const uint32_t table = base + layout.table_at + lane % 4 * sizeof(AffinePair);
  int stage = 0, parity = 0, tile_parity = 0;
  float hidden[kChunk / 2], shortcut[kChunk / 2], sums[kN / 2];
  const auto multiply_blocks = [&](float* product, int first_byte, int slices) MICONV_LAMBDA {
    const uint64_t a = matrix_descriptor(pixels_at + first_byte, 16),
                   b = matrix_descriptor(stage_at(stage) + kN * kLineBytes + first_byte, 16);
    const auto add = [&](int slice) MICONV_LAMBDA {
      const uint32_t sixteens = (slice >> 2) * (kBlockBytes / 16) + (slice & 3) * 2;
      wgmma<T, false, false>(std::integral_constant<int, kChunk>(), product, advanced(a, sixteens),
                             advanced(b, sixteens));
    };
    start_product<T>(product, a, b), add(1);
#pragma unroll 1
    for (int slice = 2; slice < slices; slice += 2) wgmma_begin(), add(slice), add(slice + 1);
  };
  const auto multiply_first = [&]() MICONV_LAMBDA {
    multiply_blocks(hidden, 0, layout.slices[0]);
    if (kShortcut)
      wgmma_begin(), multiply_blocks(shortcut, layout.first_blocks * kBlockBytes, layout.slices[1]);
  };
#pragma unroll 1
  for (int tile_row = blockIdx.x * tile_rows; tile_row < end_row; tile_row += row_step, tile_parity ^= 1) {
    const int warp_row = tile_row + 16 * warp, row = warp_row + lane / 4;
    const auto octet = [&](int chunk, int i) {
      return Octet(row + i % 2 * 8, row + i % 2 * 8 < layout.pixels, chunk * kChunk + i / 2 * 32,
                   layout.hidden);
    };
    int kept_rows = 0;
#pragma unroll
    for (int i = 0; kPatches && i < 4; ++i) {
      int pixel = warp_row + lane / 8 + 4 * i;
      bool wanted = pixel < layout.pixels;
      if (layout.kept_stride.value > 1) {
        int line = layout.sample_pixels.peel(pixel), column = layout.width.peel(line);
        wanted &= !(layout.kept_stride.peel(line) | layout.kept_stride.peel(column));
      }
      kept_rows |= wanted << i;
    }
    Words joining[4], gates[4];  // for each 32 channels, of the lane's two rows
    const auto read = [&](int chunk) MICONV_LAMBDA {
#pragma unroll
      for (int i = 0; kGated && i < 4; ++i) {
        joining[i] = octet(chunk, i).load(job.joining);
        const int own = row + i % 2 * 8;
        gates[i] = Octet(layout.sample_pixels.quotient(own), own < layout.pixels, chunk * kChunk + i / 2 * 32,
                         layout.hidden)
                       .load(job.gate);
      }
    };
    const auto finish_step = [&](int step) MICONV_LAMBDA {
      wgmma_commit();
      if (kPatches && step) {
        if (job.kept) patches.send(layout.patches, job.kept, warp_row, step - 1, kept_rows);
        patches.turn(layout.patches, residual);
      }
      wgmma_wait<0>();
      if (!kGated && step == layout.chunks - 1 && tile_row + row_step < end_row && lane == 0 &&
          leaves_last(kMostStages + team, 4))
        request_pixels(tile_row + row_step);
      if (!layout.keeps_weights) refill(stage, lane == 0 && leaves_last(stage, blockDim.x / 32));
      __syncwarp();
      if (++stage == layout.stages) stage = 0, parity ^= !layout.keeps_weights;
    };

    read(0);
    if (elect_one()) {
      prefetch_rows(job.epilogues[1].residual, warp_row, layout.pixels, layout.made);
      for (int i = 0; i < !kGated + kShortcut; ++i)
        prefetch_rows(job.sources[i], warp_row + row_step, layout.pixels, layout.channels[i]);
    }
    if constexpr (!kGated) {
      landed(kMostStages + team).wait(tile_parity);
      landed(stage).wait(parity);
      wgmma_begin();
      multiply_first();
      finish_step(0);
    }
#pragma unroll
    for (float& sum : sums) sum = 0;
    const auto take_chunk = [&](int chunk, bool is_last) MICONV_LAMBDA {
      if (!kGated) settle(hidden);
      if (kShortcut) settle(shortcut);
      uint32_t operand[kChunk / 8][2];
      if constexpr (kGated) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Words words;
#pragma unroll
          for (int j = 0; j < 4; ++j) words.at[j] = multiply_pairs<T>(joining[i].at[j], gates[i].at[j]);
          words = transposed(words);
#pragma unroll
          for (int j = 0; j < 4; ++j) operand[i / 2 * 4 + j][i % 2] = words.at[j];
        }
      } else {
        Words slices[kChunk / 16] = {};
        if (residual) {
          patches.await(layout.patches);
#pragma unroll
          for (int i = 0; i < kChunk / 16; ++i) slices[i] = bit_cast<Words>(load_matrices(patches.slice(i)));
        }
#pragma unroll
        for (int i = 0; i < kChunk / 8; ++i) {
          const uint32_t entry = table + (kN + chunk * kChunk + 8 * i) * sizeof(Affine<float>);
          const AffinePair affine = shared_at<AffinePair>(entry),
                           other = shared_at<AffinePair>(entry + kShortcut * padded * sizeof(Affine<float>));
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            uint32_t& word = slices[i / 2].at[i % 2 * 2 + half];
            float values[2];
#pragma unroll
            for (int e = 0; e < 2; ++e) {
              const int index = 4 * i + 2 * half + e;
              values[e] = affine.at[e](hidden[index]);
              if (kPatches)
                values[e] = plus_residual(values[e], job.epilogues[0].residual_scale,
                                          kShortcut ? other.at[e](shortcut[index]) : unpack<T>(word, e));
            }
            operand[i][half] = word = job.activator.pair(values[0], values[1]);
          }
        }
        if (kPatches && job.kept) {
#pragma unroll
          for (int i = 0; i < kChunk / 16; ++i) store_matrices(patches.slice(i), bit_cast<uint4>(slices[i]));
        }
      }
      if (!is_last) read(chunk + 1);
      if (kGated && layout.looks_ahead && elect_one())
        prefetch_rows(job.joining, warp_row + row_step, layout.pixels, layout.hidden, chunk * 16 * kLineBytes,
                      16 * kLineBytes);
      landed(stage).wait(parity);
      wgmma_begin();
      const uint64_t b = matrix_descriptor(stage_at(stage), 16);
#pragma unroll
      for (int slice = 0; slice < kChunk / 16; ++slice) {
        uint32_t a[] = {operand[2 * slice][0], operand[2 * slice][1], operand[2 * slice + 1][0],
                        operand[2 * slice + 1][1]};
        multiply_held<T>(std::integral_constant<int, kN>(), sums, a, advanced(b, 2 * slice));
      }
      if (!kGated && !is_last) {
        if (kN / 2 + 80 + 32 * kShortcut > 512 / kTeams)
          wgmma_commit(), wgmma_wait<0>(), wgmma_begin();  // frees the operand
        multiply_first();
      }
      finish_step(chunk + 1);
      settle(sums);
    };
#pragma unroll 1
    for (int chunk = 0; chunk < layout.chunks - !kGated; ++chunk) take_chunk(chunk, false);
    if (!kGated) take_chunk(layout.chunks - 1, true);
    store_result<kN>(job, sums, row, table);
  }
}

template <int kN, int kTeams, bool kShortcut>
Step prepare(const Arguments& arguments) {
  PairLayout layout;
  read_divisors(arguments, "sample_pixels", &layout.sample_pixels);
  read_divisors(arguments, "width", &layout.width),
      read_divisors(arguments, "kept_stride", &layout.kept_stride);
  MICONV_READ(pixels), MICONV_READ(tiles), MICONV_READ(slices), MICONV_READ(blocks), MICONV_READ(hidden);
  MICONV_READ(chunks), MICONV_READ(made), MICONV_READ(channels), MICONV_READ(stages),
      MICONV_READ(looks_ahead), MICONV_READ(first_blocks);
  MICONV_READ(stage_bytes), MICONV_READ(stages_at), MICONV_READ(table_at), MICONV_READ(signals_at);
  MICONV_READ(patches_at), MICONV_READ(patches), MICONV_READ(keeps_weights);
  const LayerArguments layers[] = {{arguments, "first_"}, {arguments, "second_"}, {arguments, "shortcut_"}};
  std::vector<TensorMapRecipe> maps{{arguments, "second_map"}};
  if (!kGated) maps.emplace_back(arguments, "first_map"), maps.emplace_back(arguments, "first_source_map");
  if (kShortcut)
    maps.emplace_back(arguments, "shortcut_map"), maps.emplace_back(arguments, "shortcut_source_map");
  const View sources[] = {arguments.view("first_source"), arguments.view("shortcut_source")};
  const View gate = arguments.view("gate"), kept = arguments.view("kept"), result = arguments.view("result");
  const Grid grid{dim3(unsigned(arguments.integer("thread_blocks"))),
                  dim3(128 * unsigned(arguments.integer("teams"))),
                  size_t(arguments.integer("shared_bytes"))};
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    const DeviceScope scope(call);
    PairJob job{};
    CUtensorMap* const encoded[] = {&job.second_map, &job.first_maps[0], &job.source_maps[0],
                                    &job.first_maps[1], &job.source_maps[1]};
    for (size_t i = 0; i < maps.size(); ++i) maps[i].encode(call, *encoded[i]);
    for (int i = 0; i < 3; ++i) job.epilogues[i] = layers[i].epilogue(call);
    for (int i = 0; i < 2; ++i) job.sources[i] = sources[i].data<T>(call);
    job.layout = layout, job.gate = gate.data<T>(call);
    job.joining = kGated ? job.sources[0] : static_cast<const T*>(job.epilogues[0].residual);
    job.kept = kept.data<T>(call), job.result = result.data<T>(call);
    job.activator = {job.epilogues[0].activation.alpha};
    const ActivationFunction<float> last = job.epilogues[1].activation;
    job.clamp = last.mode == Activation::identity ? decltype(job.clamp){-INFINITY, INFINITY}
                                                  : decltype(job.clamp){0, last.alpha};
    permit.obtain(call, pointwise_pair<kN, kTeams, kShortcut>, 227 * 1024);
    launch(call, pointwise_pair<kN, kTeams, kShortcut>, grid, job);
  };
}

template <int kN, int kTeams, int kReadingTeams, int kShortcutTeams>
void add_variant(Kernels& kernels) {
  const std::string name = "pair_" + std::to_string(kN);
  constexpr int kMost = kGated || kPatches ? kReadingTeams : kTeams;
  kernels[name] = prepare<kN, kMost, false>;
  if constexpr (kPatches && kShortcutTeams) kernels[name + "_shortcut"] = prepare<kN, kShortcutTeams, true>;
}

}  // namespace
}  // namespace miconv::merged

MICONV_KERNELS(kernels) {
#define VARIANT(...) miconv::merged::add_variant<__VA_ARGS__>(kernels);
#include "gpu/merged/pair.def"
}
