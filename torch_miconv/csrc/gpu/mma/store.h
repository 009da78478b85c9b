// The epilogue of forward and backward-data, patch by patch. Each tensor has strides of its own.
#pragma once

#include "common/moments.h"
#include "common/rich_epilogue.h"
#include "gpu/common/activate.h"
#include "gpu/common/divisor.h"
#include "gpu/mma/patch.h"

namespace miconv::mma {

// What is adjacent and aligned: a run of channels, a patch's four pixels, or nothing.
enum class Adjacency : int { channels, pixels, none };

template <class T>
struct Image {
  char* data;
  int64_t sample_gap;  // the bytes from one sample to the next, beyond those that its pixels account for
  uint32_t channel_bytes, pixel_bytes;
  Adjacency adjacency;

  // A slice may start at any address, so its adjacency is decided at each call.
  static Image of(const View& view, const Call& call, int run, int channels, bool in_order) {
    const Slice<T> s = Slice<T>::of(view, call, false);
    const int64_t plane = view.size[2] * view.size[3] * view.size[4], size = sizeof(T);
    const int64_t sample_stride = view.size[0] > 1 ? s.sample_stride : 0,
                  pixel_stride = plane > 1 ? s.pixel_stride : 0;
    const auto aligned = [&](int64_t stride, int count) {
      return (reinterpret_cast<intptr_t>(s.data) / size | sample_stride | stride) % count == 0;
    };
    const bool runs = s.channel_stride == 1 && channels % run == 0 && aligned(pixel_stride, run);
    const bool fours =
        in_order && pixel_stride == 1 && plane % kPatchRows == 0 && aligned(s.channel_stride, kPatchRows);
    return {view.data<char>(call), (sample_stride - plane * pixel_stride) * size,
            uint32_t(s.channel_stride * size), uint32_t(pixel_stride * size),
            runs    ? Adjacency::channels
            : fours ? Adjacency::pixels
                    : Adjacency::none};
  }

  // Pixels are numbered through the batch.
  MICONV_INLINE T* at(uint32_t sample, uint32_t pixel, uint32_t channel) const {
    return reinterpret_cast<T*>(data + uint64_t(channel) * channel_bytes + uint64_t(pixel) * pixel_bytes +
                                sample * sample_gap);
  }
};

// Only a rich unit has a second residual and a second result.
using StoreRecipe = std::conditional_t<kRich, RichRecipe<float>, Recipe<float>>;

template <class T>
struct Destination {
  Epilogue<float> epilogue;
  RichRecipe<float> recipe;
  Activation second_activation;
  Image<T> outputs[kSecondResult + 1], residuals[2];  // the outputs by Stage
  float* moments;
  Divisor plane;
  int channels, group_channels;

  // The pixels are `in_order` if neighbouring rows of a tile are neighbours in the result.
  static auto prepare(const Arguments& arguments, int run, int group_channels, bool in_order) {
    return [=, plain = EpilogueArguments(arguments), rich = RichArguments(arguments),
            moments = arguments.view("moments")](const Call& call) {
      const auto image = [&](const View& view) {
        return Image<T>::of(view, call, run, group_channels, in_order);
      };
      const Epilogue<float> e = plain.bind<float>(call);
      const bool changes =
          e.has_affine() || e.residual || rich.second_residual || e.activation.mode != Activation::identity;
      const int first_stage = e.sums ? kBareSums : changes ? kActivation : kResult;
      const int64_t* size = rich.result.size;
      return Destination{e,
                         {{first_stage, e.has_affine(), bool(rich.residual), e.add_after, e.residual_scale},
                          bool(rich.second_residual),
                          rich.second_after,
                          bool(rich.second_result),
                          rich.bind<T, float>(call).second_scale},
                         rich.second_activation,
                         {image(rich.sums), {}, image(rich.result), image(rich.second_result)},
                         {image(rich.residual), image(rich.second_residual)},
                         moments.data<float>(call),
                         Divisor(size[2] * size[3] * size[4]),
                         int(size[1]),
                         group_channels};
    };
  }
};

// What a thread block works out before its products, and keeps in shared memory.
template <class Tile>
struct alignas(16) StoreTables {
  int pixels[Tile::kM];  // numbered through the batch; -1 for a row that has none
  Affine<float> affines[Tile::kN];
  ActivationParameters<float> parameters[kRich ? Tile::kN : 1];
};

// One lane's moments of its eight columns, as sums around the first value that it met.
struct PatchTally {
  float count = 0, pivots[kPatchColumns] = {}, sums[kPatchColumns] = {}, squares[kPatchColumns] = {};

  template <class T>
  MICONV_INLINE void add_row(const float* values) {
#pragma unroll
    for (int j = 0; j < kPatchColumns; ++j) {
      const float stored = widen(narrow<T>(values[j]));
      if (count == 0) pivots[j] = stored;
      sums[j] += stored - pivots[j];
      squares[j] += (stored - pivots[j]) * (stored - pivots[j]);
    }
    count += 1;
  }
};

// A patch, as apply_epilogue takes it.
template <class Tile>
struct PatchFragment {
  using T = typename Tile::T;
  using P = Patches<Tile>;
  static constexpr int kRun = Tile::kRun;

  const Destination<T>& to;
  const Affine<float> (&affines)[kPatchColumns];
  const ActivationParameters<float>* parameters;
  PatchTally& tally;
  float (&values)[kPatch];
  float* spare;          // room for a patch in shared memory
  int channel, columns;  // the lane's first channel, and how many there are from that on
  const int (&pixels)[kPatchRows];

  MICONV_INLINE bool has(int i, int j) const { return pixels[i] >= 0 && P::column(j) < columns; }
  MICONV_INLINE T* at(const Image<T>& image, int i, int j = 0) const {
    return image.at(to.plane.quotient(pixels[i]), pixels[i], channel + P::column(j));
  }

  template <class Visit>
  MICONV_INLINE void with_affine(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) visit(values[i], affines[i % kPatchColumns]);
  }

  template <class Visit>
  MICONV_INLINE void with_residual(Visit visit, bool second = false) {
    const Image<T>& image = to.residuals[second];
    if (image.adjacency == Adjacency::channels) {
      LoadedRun<T, kRun> runs[kPatch / kRun];
#pragma unroll
      for (int v = 0; v < kPatch; v += kRun) {
        const int i = v / kPatchColumns, j = v % kPatchColumns;
        runs[v / kRun].load(has(i, j), at(image, i) + P::column(j));
      }
#pragma unroll
      for (int v = 0; v < kPatch; ++v) visit(values[v], runs[v / kRun][v % kRun]);
    } else if (image.adjacency == Adjacency::pixels) {
      LoadedRun<T, kPatchRows> runs[kPatchColumns];
#pragma unroll
      for (int j = 0; j < kPatchColumns; ++j) runs[j].load(has(0, j), at(image, 0, j));
#pragma unroll
      for (int v = 0; v < kPatch; ++v) visit(values[v], runs[v % kPatchColumns][v / kPatchColumns]);
    } else {
      by_elements(image, [](const T* from, float& value) MICONV_LAMBDA { value = widen(*from); });
#pragma unroll
      for (int v = 0; v < kPatch; ++v) visit(values[v], spare[v]);
    }
  }

  MICONV_INLINE void activate(bool second = false) {
    ActivationFunction<float> function = to.epilogue.activation;
    if (second) function.mode = to.second_activation;
    activate_all(function, values, [&](unsigned i) { return parameters[P::column(i % kPatchColumns)]; });
  }

  MICONV_INLINE void store(int stage) {
    const Image<T>& image = to.outputs[stage];
    if (image.adjacency == Adjacency::channels) {
#pragma unroll
      for (int v = 0; v < kPatch; v += kRun) {
        const int i = v / kPatchColumns, j = v % kPatchColumns;
        store_run<kRun, 1>(has(i, j), at(image, i) + P::column(j), values + v);
      }
    } else if (image.adjacency == Adjacency::pixels) {
#pragma unroll
      for (int j = 0; j < kPatchColumns; ++j)
        store_run<kPatchRows, kPatchColumns>(has(0, j), at(image, 0, j), values + j);
    } else {
#pragma unroll
      for (int v = 0; v < kPatch; ++v) spare[v] = values[v];
      by_elements(image, [](T* address, float value) MICONV_LAMBDA { *address = narrow<T>(value); });
    }
    if (stage == kResult && to.moments) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i)
        if (pixels[i] >= 0) tally.add_row<T>(values + i * kPatchColumns);
    }
  }

 private:
  // Calls visit(an element, its place in `spare`). Unrolled, this rare case would set the kernel's registers.
  template <class Visit>
  MICONV_INLINE void by_elements(const Image<T>& image, Visit visit) {
#pragma unroll 1
    for (int j = 0; j < kPatchColumns && P::column(j) < columns; ++j) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i)
        if (pixels[i] >= 0) visit(at(image, i, j), spare[i * kPatchColumns + j]);
    }
  }
};

// Of one tile, whose first column is `channel` of the result, and which has `columns` from there on.
template <class Tile>
struct TileStore {
  using T = typename Tile::T;
  using P = Patches<Tile>;
  const Destination<T>& to;
  StoreTables<Tile>& tables;
  int channel, columns;

  // Runs while the first copies are on their way. The tables' pixels are there already.
  MICONV_INLINE void prepare() const {
    const Image<T>& residual = to.residuals[0];
    if (to.recipe.adds && residual.adjacency == Adjacency::channels) {
#pragma unroll 1
      for (int row = threadIdx.x; row < Tile::kM; row += Tile::kThreads) {
        const int pixel = tables.pixels[row];
        const T* first = residual.at(to.plane.quotient(pixel), pixel, channel);
#pragma unroll
        for (int column = 0; column < Tile::kN; column += 128 / sizeof(T))
          if (pixel >= 0 && column < columns) prefetch(first + column);
      }
    }
#pragma unroll 1
    for (int column = threadIdx.x; column < Tile::kN; column += Tile::kThreads) {
      const int own = channel + min(column, columns - 1);
      tables.affines[column] = to.recipe.has_affine ? to.epilogue.affine(own) : Affine<float>{1, 0};
      if constexpr (kRich) tables.parameters[column] = to.epilogue.parameters(own);
    }
  }

  MICONV_INLINE void store(const typename Tile::Sums& sums, char* shared, int moments_row) const {
    const int first = P::first_column();
    Affine<float> affines[kPatchColumns];
#pragma unroll
    for (int j = 0; j < kPatchColumns; ++j) affines[j] = tables.affines[first + P::column(j)];
    PatchTally tally;
    P::for_each(sums, shared, [&](int row, float (&values)[kPatch], float* spare) MICONV_LAMBDA {
      const auto pixels = Pack<int, kPatchRows>::of(tables.pixels + row);
      apply_epilogue(static_cast<const StoreRecipe&>(to.recipe),
                     PatchFragment<Tile>{to, affines, tables.parameters + (kRich ? first : 0), tally, values,
                                         spare, channel + first, columns - first, pixels.at});
    });
    if (to.moments) store_moments(tally, shared, moments_row);
  }

 private:
  // Each lane leaves its own in place of its first patch, a row for each field.
  MICONV_INLINE void store_moments(const PatchTally& tally, char* shared, int moments_row) const {
    float* own = P::of_wave(shared, Tile::wave()) + lane() * P::kPitch;
#pragma unroll
    for (int j = 0; j < kPatchColumns; ++j) {
      const auto moments =
          Moments<float>::around(tally.pivots[j], tally.count, tally.sums[j], tally.squares[j]);
#pragma unroll
      for (int field = 0; field < moments.kFields; ++field)
        own[field * kPatchColumns + j] = moments.values[field];
    }
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x; column < min(Tile::kN, columns); column += Tile::kThreads) {
      Moments<float> total = {};
#pragma unroll 4
      for (int part = 0; part < Tile::kWavesM * P::kDown; ++part) {
        const float* fields = P::of_wave(shared, part / P::kDown * Tile::kWavesN + column / Tile::kWaveN) +
                              P::index(part % P::kDown * kPatchRows, column % Tile::kWaveN);
        total = total + Moments<float>{{fields[0], fields[kPatchColumns], fields[2 * kPatchColumns]}};
      }
      total.store(to.moments, moments_row, to.channels, channel + column);
    }
  }
};

}  // namespace miconv::mma
