// What passes over a tensor with per-channel constants or sums have in common. channel_walk.py plans them.
//
// A pass is written once, over an `Access`, and run by cpu/channel_walk.h or gpu/common/channel_walk.h:
//   constants(channel, sample)             the kConstants values that it needs for a channel
//   load(spot)                             starts reading one vector of each input
//   visit(spot, loaded, constants, tally)  computes and stores. Each lane keeps to one channel.
//   Tally                                  what it adds up along the way, or NoTally
// A walk either takes the batch as one sample, or keeps its samples apart, each with equally many rows.
// Tallies are written out as partials [rows, fields, columns], which a finisher then reduces per channel:
//   context(channel)                       what else it reads for a channel, so that its loads start together
//   read(at, context)                      one partial, as a Total that can simply be added
//   write(channel, total, context)
#pragma once

#include "common/epilogue.h"
#include "common/gapped.h"

namespace miconv {

template <class V, int count>
struct Constants {
  V values[count ? count : 1];
};

template <class S, int count>
struct Sums {
  static constexpr int kFields = count;
  S values[count];

  MICONV_INLINE S field(int index) const { return values[index]; }

  MICONV_INLINE Sums operator+(Sums other) const {
    for (int i = 0; i < count; ++i) other.values[i] += values[i];
    return other;
  }
};

struct NoTally {};

template <class Pass>
constexpr bool kTallies = !std::is_same_v<typename Pass::Tally, NoTally>;

template <class Access, int count>
struct SumTally {
  using Partial = Sums<typename Access::S, count>;
  typename Access::Vector values[count];

  MICONV_INLINE Partial lane(int index) const {
    Partial partial;
    for (int i = 0; i < count; ++i) partial.values[i] = values[i][index];
    return partial;
  }
};

// Writes a partial into its place in [rows, fields, columns].
template <class Partial, class S>
MICONV_INLINE void write_partial(const Partial& partial, S* partials, int64_t row, int64_t column,
                                 int64_t columns) {
  for (int field = 0; field < Partial::kFields; ++field)
    partials[(row * Partial::kFields + field) * columns + column] = partial.field(field);
}

// Where a channel's partials are: `per_row` of them in each row, either side by side or `channels` apart.
struct PartialLayout {
  int64_t rows, fields, columns, channels, per_row, channel_stride, item_stride;

  explicit PartialLayout(const Arguments& arguments) {
    const View partials = arguments.view("partials");
    rows = partials.size[0], fields = partials.size[1], columns = partials.size[4];
    channels = arguments.integer("channels");
    per_row = columns / channels;
    channel_stride = arguments.integer("adjacent");
    item_stride = channel_stride == 1 ? channels : 1;
  }

  MICONV_INLINE int64_t at(int64_t channel, int64_t row, int64_t item) const {
    return row * fields * columns + channel * channel_stride + item * item_stride;
  }
};

// For a finisher that keeps the samples apart: its `channels` count through all samples' channels.
struct SampleLayout : PartialLayout {
  int64_t width;  // the channels of one sample

  explicit SampleLayout(const Arguments& arguments) : PartialLayout(arguments), width(channels) {
    const int64_t samples = arguments.integer("samples");
    rows /= samples, channels *= samples;
  }

  MICONV_INLINE int64_t at(int64_t index, int64_t row, int64_t item) const {
    return PartialLayout::at(index % width, index / width * rows + row, item);
  }
};

// Stores into a vector of any element type, unless it is absent.
template <class S>
MICONV_INLINE void assign(ChannelVector vector, int64_t channel, S value) {
  void* data = const_cast<void*>(vector.data);
  if (!data) return;
  switch (vector.dtype) {
    case DType::float64:
      static_cast<double*>(data)[channel] = value;
      break;
    case DType::float16:
      static_cast<Half*>(data)[channel] = narrow<Half>(value);
      break;
    case DType::bfloat16:
      static_cast<BFloat16*>(data)[channel] = narrow<BFloat16>(value);
      break;
    default:
      static_cast<float*>(data)[channel] = float(value);
  }
}

// A channel's offset, gain and shift, and in a rich unit its alpha and beta.
constexpr int kNormConstants = kRich ? 5 : 3;

// The epilogue, whose norm may have the batch's inverse deviation in place of a variance.
template <class S>
struct Norm : Epilogue<S> {
  ChannelVector batch_invstd;

  MICONV_INLINE S invstd(int64_t channel) const {
    return this->variance.data ? 1 / std::sqrt(this->variance.at(channel, S(1)) + this->eps)
                               : batch_invstd.at(channel, S(1));
  }

  // Any further ones are left to the caller.
  template <int count = kNormConstants>
  MICONV_INLINE Constants<S, count> constants(int64_t channel, int64_t sample = 0) const {
    const CenteredAffine<S> affine = this->centered_affine(channel, sample);
    const S slope = this->variance.data ? affine.gain : affine.gain * batch_invstd.at(channel, S(1), sample);
    Constants<S, count> found{{affine.offset, slope, affine.shift}};
    if constexpr (kRich) {
      const ActivationParameters<S> own = this->parameters(channel);
      found.values[3] = own.alpha, found.values[4] = own.beta;
    }
    return found;
  }
};

template <class Access, class V, int count>
MICONV_INLINE CenteredAffine<V> affine_of(const Norm<typename Access::S>& norm,
                                          const Constants<V, count>& constants) {
  return {Access::splat(norm.conv_scale), constants.values[0], constants.values[1], constants.values[2]};
}

// apply(the activation of a lane's channel, a, b) for each lane.
template <class Access, class Apply, class V, int count>
MICONV_INLINE V map_activation(const ActivationFunction<typename Access::S>& activation, Apply apply, V a,
                               V b, const Constants<V, count>& constants) {
  if constexpr (kRich) {
    return Access::map(activation, apply, a, b, constants.values[3], constants.values[4]);
  } else {
    return Access::map(activation, apply, a, b);
  }
}

struct NormArguments {
  EpilogueArguments epilogue;
  View invstd;

  explicit NormArguments(const Arguments& arguments)
      : epilogue(arguments), invstd(arguments.view("invstd")) {}

  template <class S>
  Norm<S> bind(const Call& call) const {
    return {epilogue.bind<S>(call), channel_vector(invstd, call)};
  }
};

}  // namespace miconv
