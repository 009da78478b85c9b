// The epilogue of forward and backward-data, patch by patch. Each tensor has strides of its own.
#pragma once

#include "common/rich_epilogue.h"
#include "gpu/common/activate.h"
#include "gpu/common/divisor.h"
#include "gpu/mma/tally.h"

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

template <class Tile>
struct alignas(16) StoreTables {
  Affine<float> affines[Tile::kN];
  ActivationParameters<float> parameters[kRich ? Tile::kN : 2];

  // Where a column's affine map is. Neighbouring lanes read neighbouring pairs.
  static MICONV_INLINE uint32_t slot(uint32_t column) {
    using P = Patches<Tile>;
    const uint32_t own = column % Tile::kWaveN, lane = own / P::kRun % P::kAcross;
    const uint32_t j = own / (P::kRun * P::kAcross) * P::kRun + own % P::kRun;
    return column - own + (j / 2 * P::kAcross + lane) * 2 + j % 2;
  }
};

// A patch, as apply_epilogue takes it.
template <class Tile>
struct PatchFragment {
  using T = typename Tile::T;
  using P = Patches<Tile>;
  static constexpr int kRun = Tile::kRun;

  const Destination<T>& to;
  const Affine<float>* affines;
  const ActivationParameters<float>* parameters;
  Tally<Tile>& tally;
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
    for (int j = 0; j < kPatchColumns; j += 2) {
      const auto pair = Pack<Affine<float>, 2>::of(affines + j * P::kAcross);
#pragma unroll
      for (int i = 0; i < 2 * kPatchRows; ++i)
        visit(values[i / 2 * kPatchColumns + j + i % 2], pair.at[i % 2]);
    }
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
    const bool uniform = !kRich || !(to.epilogue.alpha.data || to.epilogue.beta.data);
    activate_all(
        function, values, [&](unsigned i) { return parameters[P::column(i % kPatchColumns)]; }, uniform);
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
      pin_on_amd(values[0]);  // or it merges the two branches' ends, and indexes the values in memory
    } else {
#pragma unroll
      for (int v = 0; v < kPatch; ++v) spare[v] = values[v];
      by_elements(image, [](T* address, float value) MICONV_LAMBDA { *address = narrow<T>(value); });
    }
    if (stage == kResult && to.moments) tally.add(values, pixels, spare);
  }

 private:
  // Calls visit(an element, its place in `spare`). Unrolled, this rare case would set the kernel's registers.
  template <class Visit>
  MICONV_INLINE void by_elements(const Image<T>& image, Visit visit) {
#pragma unroll 1
    for (int j = 0; j < kPatchColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i)
        if (has(i, j)) visit(at(image, i, j), spare[i * kPatchColumns + j]);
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

  // Of the pixels from `first` on that are short of `end`.
  MICONV_INLINE void prefetch_residual(int first, int end) const {
    const Image<T>& residual = to.residuals[0];
    if (!to.recipe.adds || residual.adjacency != Adjacency::channels) return;
    Tile::template share_out<Tile::kM>([&](int row) MICONV_LAMBDA {
      const int pixel = first + row;
      const T* start = residual.at(to.plane.quotient(pixel), pixel, channel);
#pragma unroll
      for (int column = 0; column < Tile::kN; column += 128 / sizeof(T))
        if (pixel < end && column < columns) prefetch(start + column);
    });
  }

  MICONV_INLINE void fill_tables() const {
    Tile::template share_out<Tile::kN>([&](int column) MICONV_LAMBDA {
      const int own = channel + min(column, columns - 1);
      if (to.recipe.has_affine) tables.affines[tables.slot(column)] = to.epilogue.affine(own);
      if constexpr (kRich) tables.parameters[column] = to.epilogue.parameters(own);
    });
  }

  // pixels_of(row) is a Pack with the pixels of a patch's rows, numbered through the batch; -1 stands for
  // none.
  template <class PixelsOf>
  MICONV_INLINE void store(const typename Tile::Sums& sums, const P& patches, int moments_row,
                           PixelsOf pixels_of) const {
    const int first = P::first_column();
    const Affine<float>* affines = tables.affines + tables.slot(first);
    Tally<Tile> tally;
    patches.for_each(sums, [&](int row, float (&values)[kPatch], float* spare) MICONV_LAMBDA {
      const auto pixels = pixels_of(row);
      apply_epilogue(static_cast<const StoreRecipe&>(to.recipe),
                     PatchFragment<Tile>{to, affines, tables.parameters + (kRich ? first : 0), tally, values,
                                         spare, channel + first, columns - first, pixels.at});
    });
    if (!to.moments) return;
    tally.total(patches, [&](int column, const Moments<float>& moments) MICONV_LAMBDA {
      if (column < columns) moments.store(to.moments, moments_row, to.channels, channel + column);
    });
  }
};

}  // namespace miconv::mma
