// From a worker's float sums, whose channels lie along the lanes, to the result in either layout.
#pragma once

#include <utility>

#include "common/epilogue.h"
#include "cpu/simd_math.h"
#include "cpu/tally.h"
#include "cpu/window.h"

namespace miconv {

// Some pixels' sums. `data` is at the first pixel's, and `offset` is added to every pixel's place in the
// result.
struct PixelSums {
  const float* data;
  const Pixel* pixels;
  int64_t count, channels, offset;
};

// For a result whose pixels are adjacent. Calls put(square, first channel, result offset, pixels), where row
// i of the square holds map(first channel, sums) for the i-th channel along a run of adjacent pixels. With
// `repeats`, the last square of a long run is whole too, and so overlaps the one before.
template <bool repeats, class Map, class Put>
MICONV_INLINE void for_each_square(const PixelSums sums, Map map, Put put) {
  for (int64_t c = 0; c < sums.channels; c += kLanes) {
    const float* data = sums.data + (c - sums.pixels[0].sums);
    for (int64_t i = 0; i < sums.count;) {
      const Pixel* run = sums.pixels + i;
      int length = lanes_of(sums.count - i);
      while (run[length - 1].result != run[0].result + length - 1) --length;
      i += length;
      if (repeats && i >= kLanes && run[length - kLanes].result == run[length - 1].result - (kLanes - 1))
        run += length - kLanes, length = kLanes;
      Floats square[kLanes];
      if (repeats && length == kLanes) {
        transpose([&](int j) MICONV_LAMBDA { return map(c, load(data + run[j].sums)); }, square);
        put(square, c, sums.offset + run[0].result, kLanes);
        continue;
      }
      transpose([&](int j) MICONV_LAMBDA { return map(c, load(data + run[j < length ? j : 0].sums)); },
                square);
      put(square, c, sums.offset + run[0].result, length);
    }
  }
}

// Stores map(first channel, sums) for such a result, whose channels are `stride` apart.
template <class Map>
MICONV_INLINE void store_transposed(const PixelSums& sums, Element* to, int64_t stride, Map map) {
  for_each_square<true>(sums, map,
                        [=, channels = sums.channels](const Floats* square, int64_t c, int64_t offset,
                                                      int length) MICONV_LAMBDA {
                          Element* row = to + offset + c * stride;
#pragma GCC unroll 16
                          for (int i = 0; i < kLanes; ++i, row += stride)
                            if (c + i < channels) store(row, square[i], length);
                        });
}

// The result and the epilogue of a prepared step.
struct Output {
  View result, moments, second_result;  // the last only where the first has no activation
  Activation second_activation;
  EpilogueArguments epilogue;

  explicit Output(const Arguments& arguments)
      : result(arguments.view("result")),
        moments(arguments.view("moments")),
        second_result(arguments.view("second_result")),
        second_activation(Activation(arguments.integer_or_zero("second_activation"))),
        epilogue(arguments) {}
};

constexpr bool kMasksAreFree = kVectorBytes == 64;  // a part of a vector is stored as fast as the whole

// The commonest epilogues, in a form so short that a kernel can apply it to its registers: the affine map,
// the residual, and then an activation that is a clamp. Offsets and channels count from where it was made.
struct Shortcut {
  Element* result;
  const Element* residual;
  const float *scale, *shift;
  float residual_scale, low, high;
  bool is_identity;

  // Stores `count` rows of a register tile, each at offset_of(row). Their last vector has `last_lanes` lanes.
  template <int rows, int vectors, class OffsetOf>
  MICONV_INLINE void put(const Floats (&sums)[rows][vectors], int64_t count, int64_t channel, int last_lanes,
                         OffsetOf offset_of) const {
    const auto each = [&](auto finish) MICONV_LAMBDA {
#pragma GCC unroll 16
      for (int i = 0; i < rows; ++i) {
        if (i >= count) break;
        const int64_t row = offset_of(i) + channel;
#pragma GCC unroll 4
        for (int j = 0; j < vectors; ++j) finish(sums[i][j], row + j * kLanes, channel + j * kLanes, i, j);
      }
    };
    if (!kMasksAreFree && last_lanes < kLanes) {
      Floats kept[rows][vectors];
      int64_t offsets[rows];
      each([&](Floats sum, int64_t at, int64_t, int i, int j) MICONV_LAMBDA {
        kept[i][j] = sum;
        if (!j) offsets[i] = at;
      });
      return put_ragged(kept[0], offsets, std::min<int64_t>(count, rows), channel, vectors, last_lanes);
    }
    const auto with_lanes = [&](auto finish) MICONV_LAMBDA {
      each([&](Floats sum, int64_t at, int64_t c, int, int j) MICONV_LAMBDA {
        if constexpr (kMasksAreFree)
          if (j == vectors - 1) return finish(sum, at, c, last_lanes);
        finish(sum, at, c);
      });
    };
    if (is_identity)
      return with_lanes([to = result](Floats sum, int64_t at, int64_t, auto... lanes)
                            MICONV_LAMBDA { store(to + at, sum, lanes...); });
    const Shortcut way = *this;
    if (residual) return with_lanes([&](auto... place) MICONV_LAMBDA { way.put_vector(true, place...); });
    with_lanes([&](auto... place) MICONV_LAMBDA { way.put_vector(false, place...); });
  }

  __attribute__((noinline)) void put_ragged(const Floats* sums, const int64_t* offsets, int64_t rows,
                                            int64_t channel, int vectors, int last_lanes) const {
    const Shortcut way = *this;
    const int64_t last = (vectors - 1) * kLanes;
    for (int64_t i = 0; last && i < rows; ++i) {
      for (int64_t c = 0; c < last; c += kLanes)
        way.put_vector(way.residual, sums[i * vectors + c / kLanes], offsets[i] + c, channel + c);
    }
    for (int64_t i = 0; i < rows; ++i)
      way.put_vector(way.residual, sums[(i + 1) * vectors - 1], offsets[i] + last, channel + last,
                     last_lanes);
  }

  // Apart from `put`, so that it is compiled once and not for each shape of tile.
  template <class... Count>
  MICONV_INLINE void put_vector(bool adds, Floats sum, int64_t at, int64_t c, Count... lanes) const {
    apply_epilogue(
        Recipe<Floats>{kActivation, true, adds, false, broadcast(residual_scale)}, sum,
        Affine<Floats>{load(scale + c), load(shift + c)},
        [&](bool) MICONV_LAMBDA { return load(residual + at, lanes...); },
        [&](Floats v, bool) MICONV_LAMBDA { return clamp_lanes(v, low, high); },
        [&](int, Floats v) MICONV_LAMBDA {
          if constexpr (sizeof...(lanes))
            store_ragged(result + at, v, lanes...);
          else
            store(result + at, v);
        });
  }
};

class Writer {
 public:
  const bool channels_last;
  bool has_shortcut;

  Writer(const Output& output, const Call& call, int64_t worker, int64_t block_channels)
      : channels_last(has_adjacent_channels(output.result)),
        view_(output.result),
        result_(view_.data<Element>(call)),
        epilogue_(output.epilogue.bind<float>(call)),
        room_(block_channels + kLanes),
        lines_(6 * room_),
        moments_(output.moments, call, worker, room_) {
    std::fill_n(&lines_[0], room_, 1.f);
    std::fill_n(&lines_[2 * room_], room_, 1.f);
    if (output.second_result) {  // then the first is the activation's input
      early_ = std::exchange(result_, output.second_result.data<Element>(call));
      epilogue_.activation.mode = output.second_activation, epilogue_.add_after = false;
    }
    epilogue_.activation.with([&](auto activate) {
      using Activator = decltype(activate);
      finish_ = has_parameters() ? finish<Activator, Activator::kHasParameters> : finish<Activator>;
      if constexpr (has_long_gate(Activator::kMode))
        if (!epilogue_.residual && !early_) finish_ = finish_gated<Activator>;
    });
    const auto [mode, alpha, beta, gamma] = epilogue_.activation;
    const bool rectifies = mode == Activation::relu || mode == Activation::clipped_relu;
    low_ = rectifies ? 0 : mode == Activation::clamp ? alpha : -INFINITY;
    high_ = mode == Activation::clipped_relu ? alpha : mode == Activation::clamp ? beta : INFINITY;
    const bool clamps = (rectifies || mode == Activation::clamp) && !has_parameters() &&
                        !(epilogue_.residual && epilogue_.add_after);
    has_shortcut =
        channels_last && !moments_ && !epilogue_.sums && !early_ && (clamps || mode == Activation::identity);
    only_clamps_ = !epilogue_.residual && !early_ && (clamps || mode == Activation::identity);
    for (int i = 0; i < kLanes; ++i) square_rows_[i] = {i * kLanes, i * view_.stride[1]};
  }

  // The writes between begin and end count their channels from the block's first.
  void begin(const Block& block) {
    block_ = block;
    for (int64_t c = 0; has_parameters() && c < block.count; ++c) {
      const ActivationParameters<float> own = epilogue_.parameters(block.first + c);
      lines_[4 * room_ + c] = own.alpha;
      lines_[5 * room_ + c] = own.beta;
    }
    if (!epilogue_.has_affine()) return;
    for (int64_t c = 0; c < block.count; ++c) {
      const Affine<float> line = epilogue_.affine(block.first + c);
      lines_[c] = line.scale;
      lines_[room_ + c] = line.shift;
    }
  }

  void end() { moments_.flush(block_); }

  Shortcut shortcut(int64_t offset, int64_t channel) const {
    offset += block_.first + channel;
    const Element* residual = static_cast<const Element*>(epilogue_.residual);
    return {result_ + offset,
            residual ? residual + offset : nullptr,
            &lines_[channel],
            &lines_[room_ + channel],
            epilogue_.residual_scale,
            low_,
            high_,
            epilogue_.is_identity()};
  }

  // Adds a box of the residual and of the result.
  void prefetch(Prefetcher& prefetcher, const Box& box, int64_t channel, int64_t channels) const {
    const int64_t offset = offset_of(view_, box) + (block_.first + channel) * view_.stride[1];
    for (const void* data :
         {epilogue_.residual, static_cast<const void*>(result_), static_cast<const void*>(early_)}) {
      if (data)
        prefetcher.add({static_cast<const Element*>(data) + offset,
                        {box.size[0], channels, box.size[1], box.size[2], box.size[3]},
                        view_.stride});
    }
  }

  // Asks for the residual of these channels-last sums.
  MICONV_INLINE void prefetch_residual(const PixelSums& sums, int64_t channel) const {
    if (!epilogue_.residual) return;
    const Element* residual =
        static_cast<const Element*>(epilogue_.residual) + sums.offset + block_.first + channel;
    for (int64_t i = 0; i < sums.count; ++i) {
      for (int64_t c = 0; c < sums.channels; c += kLineBytes / sizeof(Element))
        __builtin_prefetch(residual + sums.pixels[i].result + c);
    }
  }

  // Unless the result is channels-last, the pixels must come in its order.
  MICONV_INLINE void write(PixelSums sums, int64_t channel) {
    sums.offset += (block_.first + channel) * view_.stride[1];
    const float* line = &lines_[channel];
    if (moments_)
      moments_.add(sums.data, sums.pixels, sums.count, channel, sums.channels, line, line + room_);
    if (epilogue_.sums) keep(sums);
    if (only_clamps_) return channels_last ? clamp_pixels(sums, line) : clamp_planes(sums, line);
    write(sums, {line, line + room_, line + 4 * room_, line + 5 * room_, early_}, finish_, epilogue_,
          result_);
  }

  // Writes rows of pixels, whose sums are `pitch` floats apart along a row and `row_pitch` between rows.
  void write_rectangle(const float* data, int64_t pitch, int64_t row_pitch, int64_t rows, int64_t columns,
                       int64_t offset, int64_t channel, int64_t channels) {
    const std::array<int64_t, 3> shape{pitch, row_pitch, columns};
    if (shape != rectangle_shape_ || rows * columns > int64_t(rectangle_.size())) {
      rectangle_shape_ = shape;
      rectangle_.resize(rows * columns);
      for_each_position({1, 1, rows, columns}, [&](int64_t, int64_t, int64_t h, int64_t w) {
        rectangle_[h * columns + w] = {h * row_pitch + w * pitch, offset_of(view_, 0, 0, h, w)};
      });
    }
    write({data, rectangle_.data(), rows * columns, channels, offset}, channel);
  }

  // For sums of one channel that lie along the lanes: each pixel begins a run of `runs.channels` results.
  bool takes_runs() const { return !moments_ && !epilogue_.sums; }
  void write_runs(PixelSums runs, int64_t channel) {
    runs.offset += (block_.first + channel) * view_.stride[1];
    if (only_clamps_) return clamp_runs(runs, &lines_[channel]);
    constexpr int64_t kPiece = 16 * kLanes;
    alignas(kVectorBytes) float lines[4][kPiece];
    for (int i = 0; i < (has_parameters() ? 4 : 2); ++i) {
      const Floats value = broadcast(lines_[(i < 2 ? i : i + 2) * room_ + channel]);
      for (int64_t at = 0; at < std::min(runs.channels, kPiece); at += kLanes) store(lines[i] + at, value);
    }
    for (int64_t left = runs.channels; left > 0; left -= kPiece, runs.data += kPiece, runs.offset += kPiece) {
      runs.channels = std::min(left, kPiece);
      finish_(runs, {lines[0], lines[1], lines[2], lines[3], early_}, epilogue_, result_);
    }
  }

 private:
  // The constants of some channels. In a square that was transposed, a row is a channel.
  struct Lines {
    const float *scale, *shift, *alpha, *beta;
    Element* early = nullptr;  // receives the activation's input
    bool transposed = false;

    MICONV_INLINE Floats of(const float* line, int64_t row, int64_t column) const {
      return transposed ? broadcast(line[row]) : load(line + column);
    }
  };
  using Finish = void (*)(const PixelSums&, const Lines&, const Epilogue<float>&, Element*);

  // The epilogue along rows whose elements are adjacent in the result.
  template <class Activator, bool kPerChannel = false>
  static void finish(const PixelSums& sums, const Lines& given, const Epilogue<float>& epilogue,
                     Element* result) {
    const Activator activate{epilogue.activation.alpha, epilogue.activation.beta, epilogue.activation.gamma};
    const Element* residual = static_cast<const Element*>(epilogue.residual);
    const Recipe<Floats> recipe{kActivation, true, residual != nullptr, epilogue.add_after,
                                broadcast(epilogue.residual_scale)};
    const Lines lines = given;
    const auto [data, pixels, count, channels, offset] = sums;
    for (int64_t i = 0; i < count; ++i) {
      const float* from = data + (pixels[i].sums - pixels[0].sums);
      const int64_t row = offset + pixels[i].result;
      const auto one = [&](int64_t c, auto... lanes) MICONV_LAMBDA {
        apply_epilogue(
            recipe, load(from + c), Affine<Floats>{load(lines.scale + c), load(lines.shift + c)},
            [&](bool) MICONV_LAMBDA { return load(residual + row + c, lanes...); },
            [&](Floats v, bool) MICONV_LAMBDA {
              if (lines.early) store(lines.early + row + c, v, lanes...);
              if constexpr (kPerChannel) {
                return activate.given(lines.of(lines.alpha, i, c), lines.of(lines.beta, i, c))(v);
              } else {
                return activate(v);
              }
            },
            [&](int, Floats v) MICONV_LAMBDA { store(result + row + c, v, lanes...); });
      };
      int64_t c = 0;
      if constexpr (kPerChannel && Activator::kMode != Activation::leaky_relu) {  // rare, so compiled once
        for (; c < channels; c += kLanes) one(c, lanes_of(channels - c));
      } else {
        for (; c + kLanes <= channels; c += kLanes) one(c);
        if (c < channels) one(c, int(channels - c));
      }
    }
  }

  // The same with no residual and one result, a few rows at a time.
  template <class Activator>
  static void finish_gated(const PixelSums& sums, const Lines& lines, const Epilogue<float>& epilogue,
                           Element* result) {
    constexpr Activation mode = Activator::kMode;
    const int64_t whole = sums.count < 4 ? 0 : sums.channels - sums.channels % kLanes;
    for (int64_t first = 0, rows; whole && first < sums.count; first += rows) {
      // A row is done twice only if there are seven.
      const int64_t left = sums.count - first;
      rows = left == 5 || left == 9 ? 5 : left >= 6 && left != 7 && left != 8 ? 6 : 4;
      first = std::min(first, sums.count - rows);
      (rows == 6   ? gate_rows<mode, 6>
       : rows == 5 ? gate_rows<mode, 5>
                   : gate_rows<mode, 4>)(sums.data - sums.pixels[0].sums, sums.pixels + first, whole, lines,
                                         result + sums.offset);
    }
    if (whole < sums.channels)
      finish<Activator>(
          {sums.data + whole, sums.pixels, sums.count, sums.channels - whole, sums.offset + whole},
          {lines.scale + whole, lines.shift + whole}, epilogue, result);
  }

  template <Activation mode, int rows>
  static void gate_rows(const float* data, const Pixel* pixels, int64_t channels, const Lines& lines,
                        Element* result) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      const Affine<Floats> line{load(lines.scale + c), load(lines.shift + c)};
      const Several<rows> values = times_gate<mode>(
          Several<rows>::of([&](int i) MICONV_LAMBDA { return line(load(data + pixels[i].sums + c)); }));
#pragma GCC unroll 8
      for (int i = 0; i < rows; ++i) store(result + pixels[i].result + c, values[i]);
    }
  }

  // The next three have only the affine map and a clamp, so they may store a result twice.
  __attribute__((noinline)) void clamp_pixels(const PixelSums& sums, const float* scale) const {
    const Pixel* pixels = sums.pixels;
    const int64_t count = sums.count, channels = sums.channels, offset = sums.offset;
    const float *data = sums.data - pixels[0].sums, *shift = scale + room_, low = low_, high = high_;
    const auto value = [=](const float* from, int64_t c) MICONV_LAMBDA {
      return clamp_lanes(Affine<Floats>{load(scale + c), load(shift + c)}(load(from + c)), low, high);
    };
    const int rest = int(channels % kLanes);
    const int64_t whole = channels - rest;
    Element* const result = result_ + offset;
    const Affine<Floats> last{load(scale + whole), load(shift + whole)};
    const auto ragged = [=](const Pixel pixel) MICONV_LAMBDA {
      store_ragged(result + whole + pixel.result,
                   clamp_lanes(last(load(data + whole + pixel.sums)), low, high), rest);
    };
    if (!whole) return void(std::for_each(pixels, pixels + count, ragged));
    for (int64_t i = 0; i < count; ++i) {
      const Pixel pixel = pixels[i];
      for (int64_t c = 0; c < whole; c += kLanes)
        store(result + pixel.result + c, value(data + pixel.sums, c));
      if (rest) ragged(pixel);
    }
  }

  __attribute__((noinline)) void clamp_planes(const PixelSums& sums, const float* scale) const {
    store_transposed(sums, result_, view_.stride[1],
                     [scale, shift = scale + room_, low = low_, high = high_](int64_t c, Floats v)
                         MICONV_LAMBDA {
                           return clamp_lanes(Affine<Floats>{load(scale + c), load(shift + c)}(v), low, high);
                         });
  }

  void clamp_runs(const PixelSums& runs, const float* scale) const {
    const auto [data, pixels, count, length, offset] = runs;
    const Affine<Floats> line{broadcast(*scale), broadcast(scale[room_])};
    const float low = low_, high = high_;
    for (int64_t i = 0; i < count; ++i) {
      const float* from = data + (pixels[i].sums - pixels[0].sums);
      Element* to = result_ + offset + pixels[i].result;
      const auto one = [&](int64_t at, auto... lanes) MICONV_LAMBDA {
        store(to + at, clamp_lanes(line(load(from + at)), low, high), lanes...);
      };
      for (int64_t at = 0; at + kLanes < length; at += kLanes) one(at);
      length < kLanes ? one(0, int(length)) : one(length - kLanes);
    }
  }

  MICONV_INLINE void write(const PixelSums& sums, const Lines& lines, Finish finish,
                           const Epilogue<float>& epilogue, Element* to) const {
    channels_last ? finish(sums, lines, epilogue, to) : write_planes(sums, lines, finish, epilogue, to);
  }

  // The affine map goes before the transpose, while the channels still lie along the lanes.
  __attribute__((noinline)) void write_planes(const PixelSums& sums, const Lines lines, Finish finish,
                                              const Epilogue<float>& epilogue, Element* to) const {
    for_each_square<false>(
        sums,
        [&](int64_t c, Floats v) { return Affine<Floats>{load(lines.scale + c), load(lines.shift + c)}(v); },
        [&](const Floats* square, int64_t c, int64_t offset, int length) {
          finish({reinterpret_cast<const float*>(square), square_rows_, lanes_of(sums.channels - c), length,
                  offset + c * view_.stride[1]},
                 {ones(), zeros(), lines.alpha + c, lines.beta + c, lines.early, true}, epilogue, to);
        });
  }

  __attribute__((noinline)) void keep(const PixelSums& sums) const {
    static constexpr Epilogue<float> kPlain{};
    write(sums, {ones(), zeros(), zeros(), zeros()}, finish<Activate<Activation::identity, float>>, kPlain,
          static_cast<Element*>(epilogue_.sums));
  }

  bool has_parameters() const { return epilogue_.alpha.data || epilogue_.beta.data; }
  const float* ones() const { return &lines_[2 * room_]; }
  const float* zeros() const { return &lines_[3 * room_]; }

  const View& view_;
  Element *result_, *early_ = nullptr;
  Epilogue<float> epilogue_;
  int64_t room_;
  std::vector<float> lines_;  // the block's scales and shifts, ones, zeros, alphas and betas; room_ of each
  MomentTally moments_;
  Finish finish_;
  bool only_clamps_;  // after the affine map
  float low_, high_;
  Block block_;
  Pixel square_rows_[kLanes];
  std::vector<Pixel> rectangle_;
  std::array<int64_t, 3> rectangle_shape_{};
};

}  // namespace miconv
