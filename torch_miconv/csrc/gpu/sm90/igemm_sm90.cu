// Launches the Hopper GEMM for one element type, and for either the weight gradient or the other directions.
#include <optional>

#include "gpu/sm90/gather.h"
#include "gpu/sm90/gemm.h"
#include "gpu/sm90/join.h"
#include "gpu/sm90/weight_gradient.h"

namespace miconv::sm90 {
namespace {

using T = MICONV_ELEMENT;
using Gemm = std::conditional_t<MICONV_BACKWARD_WEIGHTS, WeightGradient, Gather>;
#if defined(MICONV_BANDED)
constexpr bool kBandedUnit = true;
#else
constexpr bool kBandedUnit = false;
#endif

Step step_for(const Arguments& arguments, const Gemm& gemm, const RingPlan& ring,
              void (*kernel)(Job<Gemm, T>), int threads, int shared_bytes) {
  const Schedule schedule(arguments);
  const TensorMapRecipe a(arguments, "a"), b(arguments, "b");
  std::optional<TensorMapRecipe> boxes;
  if (arguments.has("c_box")) boxes.emplace(arguments, "c");
  const View partials = arguments.view("partials");
  const OutputArguments outputs(arguments);
  const auto storing = Storing(arguments.integer("storing"));
  const Grid grid{dim3(unsigned(arguments.integer("blocks"))), dim3(threads), size_t(shared_bytes)};
  const SharedMemoryPermit permit;
  return [=](const Call& call) {
    const DeviceScope scope(call);
    permit.obtain(call, kernel, shared_bytes);
    Destination<T> to{outputs.bind<T>(call), partials.data<float4>(call), storing};
    if (Gemm::kHasEpilogue && storing == Storing::row_vectors && !to.has_aligned_pixels(16))
      to.storing = Storing::row_elements;
    to.folded_block = to.is_folded_block();
    to.by_boxes = boxes && to.storing == Storing::row_vectors && !to.tensors.sums.data &&
                  !to.tensors.second_result.data;
    Job<Gemm, T> job{{}, {}, {}, schedule, ring, gemm, to};
    if (to.by_boxes) boxes->encode(call, job.result_map);
    a.encode(call, job.a_map);
    b.encode(call, job.b_map);
    if (schedule.clustered) return launch_clusters(call, kernel, grid, schedule.splits, job);
    launch(call, kernel, grid, job);
    if (partials)
      launch(call, igemm_sm90_join<Gemm, T>, join_grid(schedule),
             {schedule, gemm, to, Divisor(schedule.tile_n / 8)});
  };
}

template <class Tile>
Step prepare(const Arguments& arguments) {
  const Gemm gemm(arguments, Tile::kLine);
  const RingPlan ring = plan_ring(kRingBytes<Gemm, Tile>, Gemm::kABytes<Tile>, gemm.b_bytes<Tile>(),
                                  int(arguments.integer("resident_steps")));
  if (arguments.integer("clustered") &&
      ClusterJoin<Tile>::bytes(int(arguments.integer("splits"))) > kRingBytes<Gemm, Tile>)
    throw std::logic_error("the cluster's sums do not fit the ring");
  return step_for(arguments, gemm, ring, igemm_sm90<Gemm, Tile>, Tile::kThreads, kSharedBytes<Gemm, Tile>);
}

template <bool kBackwardWeights, class Tile>
void add_variant(Kernels& kernels, const char* name) {
  // TF32 transposes the weight gradient's pixels in place, so its taps cannot share them.
  if constexpr (kBackwardWeights == MICONV_BACKWARD_WEIGHTS && Tile::kBanded == kBandedUnit &&
                !(kBackwardWeights && sizeof(T) == 4 && Tile::kTaps > 1))
    kernels[name] = prepare<Tile>;
}

}  // namespace
}  // namespace miconv::sm90

MICONV_KERNELS(kernels) {
  using namespace miconv::sm90;
#define VARIANT(backward_weights, m, n, teams, taps, banded)         \
  add_variant<backward_weights, Tile<T, m, n, teams, taps, banded>>( \
      kernels, "igemm_sm90_" #m "x" #n "_" #teams "_" #taps);
#include "gpu/sm90/igemm_sm90.def"
}
