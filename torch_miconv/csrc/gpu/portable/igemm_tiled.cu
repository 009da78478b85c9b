// A portable implicit GEMM on the ordinary multiply-add units: a loader, a multiply step and the epilogue.
#include "common/moments.h"
#include "gpu/common/activate.h"
#include "gpu/common/partials.h"
#include "gpu/portable/tiled/loaders.h"

namespace miconv::tiled {
namespace {

using T = MICONV_ELEMENT;
using S = Accumulator<T>;
constexpr int kSquare = kRun * kRun;

// The threads cover one square each of a kSpanM x kSpanN part of the tile, 8 down by 4 across to each 32
// lanes, and the tile is kSquaresM x kSquaresN such parts.
template <int kRows, int kColumns, int kDown, int kAcross>
struct SquaresTile {
  static constexpr int kM = kRows, kN = kColumns, kSquaresM = kDown, kSquaresN = kAcross;
  static constexpr int kSpanM = kM / kSquaresM, kSpanN = kN / kSquaresN, kBands = kSpanM / 32;
  static_assert(kSpanM * kSpanN == kThreads * kSquare);
  using Sums = S[kSquaresM * kSquaresN][kSquare];

  static MICONV_INLINE int band() { return threadIdx.x / 32 % kBands; }
  static MICONV_INLINE int row() { return kRun * (band() * 8 + threadIdx.x % 8); }
  static MICONV_INLINE int column() { return kRun * (threadIdx.x / 32 / kBands * 4 + threadIdx.x / 8 % 4); }
};

// Which of a square's sides is adjacent and aligned in the result. As SquareStoring in igemm_tiled.py.
enum class SquareStoring : int { elements, rows, columns };

template <class Gemm>
struct TiledJob {
  Gemm gemm;
  Divisor n_tiles, groups, m_tiles, phases;  // the digits of a block's number; the split comes last
  int splits;
  SquareStoring storing;
  int64_t elements, channels;  // of the result
  T* result;
  S *partials, *moments;
  Epilogue<S> epilogue;
};

// A thread's 4 x 4 values in the result, or in a tensor laid out like it.
struct Square {
  int64_t rows[kRun], column_stride;
  Column first;
  SquareStoring storing;

  MICONV_INLINE bool has(int i, int j) const { return rows[i] >= 0 && j < first.count; }
  MICONV_INLINE int64_t offset(int i, int j) const { return rows[i] + first.offset + j * column_stride; }

  template <class E>
  MICONV_INLINE void store(E* tensor, const S (&values)[kSquare]) const {
    const auto value = [&](int i, int j) { return narrow<E>(values[i * kRun + j]); };
#pragma unroll
    for (int u = 0; u < kRun; ++u) {
      if (storing == SquareStoring::rows) {
        store_if(has(u, 0), tensor + offset(u, 0),
                 Pack<E, kRun>{value(u, 0), value(u, 1), value(u, 2), value(u, 3)});
      } else if (storing == SquareStoring::columns) {
        store_if(has(0, u), tensor + offset(0, u),
                 Pack<E, kRun>{value(0, u), value(1, u), value(2, u), value(3, u)});
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          if (has(i, u)) tensor[offset(i, u)] = value(i, u);
      }
    }
  }

  // Of the stored values in column j, over the 8 lanes that share it.
  MICONV_INLINE Moments<S> moments(const S (&values)[kSquare], int j) const {
    const auto over_lanes = [](S value) {
      for (int mask = 1; mask < 8; mask *= 2) value += shuffle_xor(value, mask);
      return value;
    };
    S stored[kRun], count = 0, sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      stored[i] = widen(narrow<T>(values[i * kRun + j]));
      if (rows[i] >= 0) count += 1, sum += stored[i];
    }
    count = over_lanes(count);
    const S mean = over_lanes(sum) / (count > 0 ? count : 1);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      if (rows[i] >= 0) squares += (stored[i] - mean) * (stored[i] - mean);
    return {{count, mean, over_lanes(squares)}};
  }
};

// Half of a step's depth, from `first` on.
template <class Tile>
MICONV_INLINE void multiply(const Panel<S, Tile::kM>& a, const Panel<S, Tile::kN>& b, int first,
                            typename Tile::Sums& sums) {
#pragma unroll
  for (int depth = first; depth < first + kDepth / 2; ++depth) {
#pragma unroll
    for (int square = 0; square < Tile::kSquaresM * Tile::kSquaresN; ++square) {
      const auto rows = Pack<S, kRun>::of(&a[depth][square / Tile::kSquaresN * Tile::kSpanM + Tile::row()]);
      const auto columns =
          Pack<S, kRun>::of(&b[depth][square % Tile::kSquaresN * Tile::kSpanN + Tile::column()]);
#pragma unroll
      for (int i = 0; i < kSquare; ++i) sums[square][i] += rows.at[i / kRun] * columns.at[i % kRun];
    }
  }
}

// A square's sums, as apply_epilogue takes them.
struct SquareFragment {
  const Epilogue<S>& epilogue;
  const Square& square;
  const Affine<S>* lines;  // of its columns
  const ActivationParameters<S>* parameters;
  T* result;
  S* partials;  // which take the result's place, if there are any
  int64_t partial_offset;
  S (&values)[kSquare];

  template <class Visit>
  MICONV_INLINE void with_affine(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSquare; ++i) visit(values[i], lines[i % kRun]);
  }

  template <class Visit>
  MICONV_INLINE void with_residual(Visit visit) {
    const T* residual = static_cast<const T*>(epilogue.residual);
#pragma unroll
    for (int i = 0; i < kSquare; ++i)
      if (square.has(i / kRun, i % kRun))
        visit(values[i], widen(residual[square.offset(i / kRun, i % kRun)]));
  }

  MICONV_INLINE void activate() {
    activate_all(epilogue.activation, values, [&](unsigned i) { return parameters[i % kRun]; });
  }

  MICONV_INLINE void store(int stage) {
    if (stage == kBareSums) return square.store(static_cast<T*>(epilogue.sums), values);
    partials ? square.store(partials + partial_offset, values) : square.store(result, values);
  }
};

template <class Gemm, class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kSquaresM* Tile::kSquaresN < 4 || kMaySpill ? 2 : 1)
    igemm_tiled(const TiledJob<Gemm> job) {
  constexpr int kSquares = Tile::kSquaresM * Tile::kSquaresN;
  alignas(16) __shared__ union {
    struct {
      Panel<S, Tile::kM> a[2];
      Panel<S, Tile::kN> b[2];
    } panels;
    struct {
      Affine<S> lines[Tile::kN];
      Moments<S> moments[Tile::kM / 32][Tile::kN];
      ActivationParameters<S> parameters[Tile::kN];
    } epilogue;
  } shared;

  int split = blockIdx.x;
  TiledPlace place;
  place.column = job.n_tiles.peel(split) * Tile::kN;
  place.group = job.groups.peel(split);
  const int moments_row = split;
  place.row = job.m_tiles.peel(split) * Tile::kM;
  place.phase = job.phases.peel(split);
  typename Gemm::template Loader<Tile::kM, Tile::kN> loader(job.gemm, place);
  const int share = (loader.steps() + job.splits - 1) / job.splits, begin = split * share,
            end = min(begin + share, loader.steps());
  await_previous_kernel();

  // While each half of a step is multiplied, one operand of the next step is on its way through registers.
  typename Tile::Sums sums = {};
  for (int step = begin - 1; step < end; ++step) {
    const bool more = step + 1 < end;
    const auto half = [&](int first, auto width, auto& next_panel, auto fetch) {
      constexpr int kParts = (width() + 63) / 64;
      Pack<T, kRun> runs[kParts];
#pragma unroll
      for (int part = 0; part < kParts && more; ++part) runs[part] = fetch(part);
      if (step >= begin) multiply<Tile>(shared.panels.a[step & 1], shared.panels.b[step & 1], first, sums);
#pragma unroll
      for (int part = 0; part < kParts && more; ++part)
        loader.template put<width()>(next_panel, part, runs[part]);
    };
    if (more) loader.enter(step + 1);
    half(0, std::integral_constant<int, Tile::kM>(), shared.panels.a[~step & 1],
         [&](int part) { return loader.fetch_a(part); });
    half(kDepth / 2, std::integral_constant<int, Tile::kN>(), shared.panels.b[~step & 1],
         [&](int part) { return loader.fetch_b(part); });
    __syncthreads();
  }

  const bool has_epilogue = Gemm::kHasEpilogue && !job.partials && !job.epilogue.is_identity();
  const bool owns_column = Gemm::kHasEpilogue && threadIdx.x < Tile::kN;
  const Column own = job.gemm.column(place, place.column + threadIdx.x);
  if (has_epilogue) {
    if (owns_column && own.count > 0) {
      shared.epilogue.lines[threadIdx.x] = job.epilogue.affine(own.channel);
      if constexpr (kRich) shared.epilogue.parameters[threadIdx.x] = job.epilogue.parameters(own.channel);
    }
    __syncthreads();
  }
  // Rolled, so that the epilogue's code stands once: each round takes the first square and shifts the rest.
#pragma unroll 1
  for (int index = 0; index < kSquares; ++index) {
    const int row = index / Tile::kSquaresN * Tile::kSpanM + Tile::row(),
              column = index % Tile::kSquaresN * Tile::kSpanN + Tile::column();
    Square square{{}, job.gemm.column_stride, job.gemm.column(place, place.column + column), job.storing};
#pragma unroll
    for (int i = 0; i < kRun; ++i) square.rows[i] = job.gemm.row_offset(place, place.row + row + i);
    apply_epilogue<Sharing::addition>(job.epilogue.recipe(!has_epilogue),
                                      SquareFragment{job.epilogue, square, shared.epilogue.lines + column,
                                                     shared.epilogue.parameters + column, job.result,
                                                     job.partials, split * job.elements, sums[0]});
    if (Gemm::kHasEpilogue && job.moments) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const Moments<S> moments = square.moments(sums[0], j);
        if (threadIdx.x % 8 == 0) shared.epilogue.moments[row / 32][column + j] = moments;
      }
    }
#pragma unroll
    for (int i = kSquare; i < kSquares * kSquare; ++i)
      sums[i / kSquare - 1][i % kSquare] = sums[i / kSquare][i % kSquare];
  }
  if (Gemm::kHasEpilogue && job.moments) {
    __syncthreads();
    if (!owns_column || own.count <= 0) return;
    Moments<S> total = {};
    for (const auto& band : shared.epilogue.moments) total = total + band[threadIdx.x];
    total.store(job.moments, moments_row, job.channels, own.channel);
  }
}

template <class Gemm>
Step prepare(const Arguments& arguments, void (*kernel)(TiledJob<Gemm>)) {
  const View first = arguments.view("first"), second = arguments.view("second"),
             result = arguments.view("result");
  const View partials = arguments.view("partials"), moments = arguments.view("moments");
  const EpilogueArguments epilogue(arguments);
  const auto digit = [&](const char* name) { return Divisor(arguments.integer(name)); };
  const TiledJob<Gemm> prepared{Gemm(arguments),
                                digit("n_tiles"),
                                digit("groups"),
                                digit("m_tiles"),
                                digit("phases"),
                                int(arguments.integer("splits")),
                                SquareStoring(arguments.integer("storing")),
                                result.numel(),
                                result.size[1]};
  const Grid grid{dim3(unsigned(arguments.integer("blocks"))), dim3(kThreads)};
  return [=](const Call& call) {
    TiledJob<Gemm> job = prepared;
    job.gemm.first.data = first.data<T>(call);
    job.gemm.second.data = second.data<T>(call);
    job.result = result.data<T>(call);
    job.partials = partials.data<S>(call);
    job.moments = moments.data<S>(call);
    job.epilogue = epilogue.bind<S>(call);
    launch(call, kernel, grid, job);
    if (partials) launch_add_partials<T>(call, partials, result, epilogue);
  };
}

template <class Tile>
void add_variant(Kernels& kernels, const char* name) {
  constexpr bool kSmall = Tile::kSquaresM * Tile::kSquaresN == 1;
  using Offset = std::conditional_t<kSmall, int64_t, uint32_t>;
  using Gemm =
      std::conditional_t<MICONV_BACKWARD_WEIGHTS, TiledWeightGradient<T, Offset>, TiledGather<T, Offset>>;
  if constexpr (sizeof(S) == 4 || kSmall)
    kernels[name] = [](const Arguments& arguments) { return prepare(arguments, igemm_tiled<Gemm, Tile>); };
}

}  // namespace
}  // namespace miconv::tiled

MICONV_KERNELS(kernels) {
  using namespace miconv::tiled;
#define VARIANT(m, n, squares_m, squares_n) \
  add_variant<SquaresTile<m, n, squares_m, squares_n>>(kernels, "igemm_tiled_" #m "x" #n);
#include "gpu/portable/igemm_tiled.def"
}
