// Forward and backward-data from a haloed tile. Its pixels are loaded once, and each tap reads them from
// another line on. A block of 64 rows is 8 x 8 pixels, or 64 in a row.
//
// With few columns, reading the pixels from shared memory takes longer than multiplying them. So a tile may
// slide along the depth: each plane then meets the filter's three planes side by side, in one wider product.
#pragma once

#include "gpu/common/tally_rows.h"
#include "gpu/sm90/halo/prologue.h"
#include "gpu/sm90/halo/script.h"

namespace miconv::sm90::halo {

template <int kColumns, int kBlocksPerGroup, int kOpenPlanes>
struct HaloShape {
  static constexpr int kN = kColumns, kBlocks = kBlocksPerGroup, kPlanes = kOpenPlanes, kWide = kN * kPlanes;
};

// An item is a run of tiles along the depth. Each team of thread blocks has the items of its own samples.
struct HaloLayout {
  Divisor counts[3];      // of items: across, down and along the depth
  int items, run, depth;  // the last two count positions
  int team_samples;
  int tile[2], source_step[3], result_size[3], result_step[3];
  int group[2];                // from 8 rows to the next, in height and width
  int blocks[2 * kGroups][3];  // each one's height and width in the tile, and its offset in a stage
  int rows[4][2];              // from a lane's first row to each, in the result's pixels
  int line_bytes, group_bytes;
  int weights_at, table_at,
      shares_at;              // in shared memory. Unless they are resident, weights_at is in a stage.
  int resident_bytes, loads;  // the latter of one tile
};

struct HaloJob {
  CUtensorMap map;
  PixelBoxes boxes;
  StagePlan ring;
  HaloLayout layout;
  TallyRows tally_rows;
  Script script;
  Prologue prologue;
  const char* weights;
  Outputs<T> to;
  bool in_runs, in_planes;
};

struct HaloItem {
  int n, d, h, w, planes;

  MICONV_INLINE HaloItem(const HaloLayout& layout, int item) {
    w = layout.counts[0].peel(item) * layout.tile[1];
    h = layout.counts[1].peel(item) * layout.tile[0];
    d = layout.counts[2].peel(item) * layout.run;
    n = item + blockIdx.y * layout.team_samples, planes = min(layout.run, layout.depth - d);
  }
};

// That this thread block loads, in all.
template <class Shape>
MICONV_INLINE int own_stages(const HaloLayout& layout) {
  if (Shape::kPlanes == 1) return ceil_div(layout.items - blockIdx.x, gridDim.x) * layout.loads;
  int planes = 0;
#pragma unroll 1
  for (int number = blockIdx.x; number < layout.items; number += gridDim.x)
    planes += HaloItem(layout, number).planes + Shape::kPlanes - 1;
  return planes * layout.loads;
}

template <class Shape>
MICONV_INLINE void feed_tiles(const HaloJob& job) {
  constexpr int kProductBytes = Shape::kWide * kSliceBytes;
  const HaloLayout& layout = job.layout;
  StageRing ring{job.ring};
  if (layout.resident_bytes) {
    ring.spare().arrive_expecting(layout.resident_bytes);
    load_bytes(job.weights, shared_base() + layout.weights_at, layout.resident_bytes, ring.spare());
  }
  for (int number = blockIdx.x; number < layout.items; number += gridDim.x) {
    const HaloItem item(layout, number);
#pragma unroll 1
    for (int d = item.d; d < item.d + item.planes + Shape::kPlanes - 1; ++d)
#pragma unroll 1
      for (int index = 0; index < job.script.count; ++index) {
        const ScriptStep& step = job.script.steps[index];
        if (!step.loads) continue;
        const int weight_bytes = layout.resident_bytes ? 0 : step.taps * step.slices * kProductBytes;
        const int w = item.w * layout.source_step[2] + step.origin[2],
                  h = item.h * layout.source_step[1] + step.origin[1],
                  plane = d * layout.source_step[0] + step.origin[0];
        ring.empty().wait(ring.lap ^ 1);
        if constexpr (kHasPrologue) job.prologue.note(ring, step.channel, w, h, plane, item.n);
        ring.loaded().arrive_expecting(job.boxes.count * job.boxes.bytes + weight_bytes);
        job.boxes.load(job.map, ring.stage(), ring.loaded(), step.channel, w, h, plane, item.n);
        if (weight_bytes)
          load_bytes(job.weights + step.first_product * kProductBytes, ring.stage() + layout.weights_at,
                     weight_bytes, ring.loaded());
        ring.advance();
      }
  }
}

template <class Shape>
MICONV_INLINE void multiply_step(const HaloJob& job, const ScriptStep& step, uint32_t stage, int group,
                                 float (&sums)[Shape::kBlocks][Shape::kWide / 2]) {
  constexpr int kProductBytes = Shape::kWide * kSliceBytes;
  const HaloLayout& layout = job.layout;
  uint64_t a[Shape::kBlocks];
#pragma unroll
  for (int m = 0; m < Shape::kBlocks; ++m)
    a[m] = matrix_descriptor(stage + layout.blocks[group * Shape::kBlocks + m][2], 16, layout.group_bytes,
                             layout.line_bytes);
  const uint32_t weights =
      layout.weights_at +
      (layout.resident_bytes ? shared_base() + step.first_product * kProductBytes : stage);
  uint64_t b = matrix_descriptor(weights, 16, 8 * kSliceBytes, kSliceBytes);
  const auto taps = [&](auto slices) {
    const int end = step.first_tap + step.taps;
    int tap = step.first_tap;  // a loop that might not run would have ptxas serialise the products
#pragma unroll 1
    do {
      const uint32_t offset = job.script.taps[tap].offset;
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < slices(); ++slice, b = advanced(b, kProductBytes / 16))
#pragma unroll
        for (int m = 0; m < Shape::kBlocks; ++m)
          wgmma<T, false, false>(std::integral_constant<int, Shape::kWide>(), sums[m],
                                 advanced(a[m], offset + 2 * slice), b);
      wgmma_commit();
    } while (++tap < end);
    signal_threads(1 + (group ^ 2), 256);
    wgmma_wait<0>();
  };
  // Two warpgroups at a time multiply, so that the other two store meanwhile.
  sync_threads(1 + group, 256);
  if (step.slices == 1) {
    taps(std::integral_constant<int, 1>());
  } else if (step.slices == 2) {
    taps(std::integral_constant<int, 2>());
  } else {
    taps(std::integral_constant<int, 4>());
  }
}

template <class Shape, bool kMoments>
MICONV_INLINE void use_tiles(const HaloJob& job, int group) {
  constexpr int kN = Shape::kN, kBlocks = Shape::kBlocks;
  using Store = PixelStore<T, kN, kBlocks, kMoments>;
  const HaloLayout& layout = job.layout;
  StageRing ring{job.ring};
  ColumnTable<kN>* tables = &shared_at<ColumnTable<kN>>(shared_base() + layout.table_at);
  tables->fill(job.to, 0, (job.to.channels + kN - 1) / kN, kUserThreads);
  sync_users();
  if (group >= 2) signal_threads(1 + (group ^ 2), 256);
  if (layout.resident_bytes) ring.spare().wait(0);

  Store store(job.to, job.in_runs, job.in_planes);
  // A lane's first row, in the result's pixels from the tile's corner.
  const int eighth = threadIdx.x / 32 % 4 * 2;
  const int* own_block = layout.blocks[group * kBlocks];
  int own_h = (own_block[0] + eighth * layout.group[0]) * layout.result_step[1];
  int own_w = (own_block[1] + eighth * layout.group[1] + threadIdx.x % 32 / 4) * layout.result_step[2];
  keep_in_register(own_h), keep_in_register(own_w);
  const auto place_of = [&](const HaloItem& item, int d, const ScriptStep& step) {
    typename Store::Place place{item.n, step.column};
    d = d * layout.result_step[0] + step.phase[0];
    const int top = item.h * layout.result_step[1] + step.phase[1] + own_h;
    const int left = item.w * layout.result_step[2] + step.phase[2] + own_w;
    const int height = d < layout.result_size[0] ? layout.result_size[1] : 0, width = layout.result_size[2];
#pragma unroll
    for (int row = 0; row < Store::kRows; ++row) {
      const int h = top + layout.rows[row][0], w = left + layout.rows[row][1];
      place.pixels[row] = h < height && w < width ? (d * height + h) * width + w : -1;
    }
    return place;
  };
  const bool adds = job.to.tensors.residual.data || job.to.tensors.second_residual.data;

  // The warpgroups that multiply second map a stage earlier, as the first need it when those are done.
  StageRing unmapped{job.ring};
  int unmapped_stages = kHasPrologue ? own_stages<Shape>(layout) : 0;
  const auto map_stage = [&] {
    if (!kHasPrologue || unmapped_stages-- <= 0) return;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    turn_stage(unmapped, [&](uint32_t) { job.prologue.apply(unmapped, warp); });
  };
  if (group >= 2) map_stage();

  // A run's first planes also reach results before it. Those sums leave unused.
  float sums[kBlocks][Shape::kWide / 2];
  shift_sums<Shape::kWide / 2>(sums);
  for (int number = blockIdx.x; number < layout.items; number += gridDim.x) {
    const HaloItem item(layout, number);
#pragma unroll 1
    for (int d = item.d + 1 - Shape::kPlanes; d < item.d + item.planes; ++d)
#pragma unroll 1
      for (int index = 0; index < job.script.count; ++index) {
        const ScriptStep& step = job.script.steps[index];
        const bool stores = step.stores && d >= item.d;
        if (stores && adds) store.prefetch(place_of(item, d, step));
        if (step.loads) map_stage(), ring.landed().wait(ring.lap);
        pin_sums(sums);
        if (step.taps) multiply_step<Shape>(job, step, ring.stage(), group, sums);
        pin_sums(sums);
        if (step.releases) ring.release();
        if (!step.stores) continue;
        typename Store::Sums done;
#pragma unroll
        for (int m = 0; m < kBlocks; ++m)
#pragma unroll
          for (int i = 0; i < kN / 2; ++i) done[m * kN / 2 + i] = sums[m][i];
        if (stores) store.store(done, place_of(item, d, step), tables[unsigned(step.column) / kN]);
        shift_sums<kN / 2>(sums);
      }
    if constexpr (kMoments) {
      if (const int row = job.tally_rows.after(number); row >= 0)
        store.template store_moments<4 * kGroups>(
            row + blockIdx.y * layout.team_samples * job.tally_rows.rows.value, 0,
            &shared_at<Moments<float>>(shared_base() + layout.shares_at), [] { sync_users(); });
    }
  }
}

template <class Shape, bool kMoments>
__global__ void __launch_bounds__(kHaloThreads, 1) halo_gather(const __grid_constant__ HaloJob job) {
  if (threadIdx.x == kUserThreads) prefetch(job.map);
  in_roles(
      job.ring, [&] { feed_tiles<Shape>(job); }, [&](int group) { use_tiles<Shape, kMoments>(job, group); },
      [&] {
        turn_stages(job.ring, own_stages<Shape>(job.layout), [&](uint32_t stage) { job.boxes.turn(stage); });
      });
}

inline HaloLayout halo_layout(const Arguments& arguments) {
  HaloLayout layout{};
  read_divisors(arguments, "counts", layout.counts);
  MICONV_READ(items), MICONV_READ(run), MICONV_READ(depth), MICONV_READ(tile), MICONV_READ(source_step);
  MICONV_READ(result_size), MICONV_READ(result_step), MICONV_READ(group), MICONV_READ(blocks),
      MICONV_READ(rows), MICONV_READ(line_bytes);
  MICONV_READ(group_bytes), MICONV_READ(weights_at), MICONV_READ(table_at), MICONV_READ(shares_at);
  MICONV_READ(resident_bytes), MICONV_READ(loads), MICONV_READ(team_samples);
  return layout;
}

template <class Shape, bool kMoments>
Step prepare_gather(const Arguments& arguments) {
  const HaloJob prepared{{},
                         PixelBoxes(arguments, "source"),
                         StagePlan(arguments),
                         halo_layout(arguments),
                         TallyRows(arguments),
                         Script(arguments),
                         Prologue(arguments)};
  const TensorMapRecipe source(arguments, "source");
  const OutputArguments outputs(arguments);
  const View packed = arguments.view("packed"), maps = arguments.view("maps");
  const bool in_fours = arguments.integer("in_fours");
  const Grid grid{dim3(unsigned(arguments.integer("thread_blocks")), unsigned(arguments.integer("teams"))),
                  dim3(kHaloThreads), size_t(arguments.integer("shared_bytes"))};
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    const DeviceScope scope(call);
    HaloJob job = prepared;
    source.encode(call, job.map);
    job.weights = packed.data<char>(call);
    job.prologue.maps = maps.data<ChannelMap>(call);
    job.to = outputs.bind<T>(call);
    job.in_runs = ChannelRuns<T, Shape::kN>::fit(job.to);
    job.in_planes = in_fours && has_aligned_planes(job.to);
    permit.obtain(call, halo_gather<Shape, kMoments>, kMostSharedBytes);
    launch(call, halo_gather<Shape, kMoments>, grid, job);
  };
}

}  // namespace miconv::sm90::halo
