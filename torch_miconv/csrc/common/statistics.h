// Per-channel moments and sums: the passes that take them, and the finishers that put them to use.
#pragma once

#include "common/channel_pass.h"
#include "common/moments.h"

namespace miconv {

// Moments of the values less `anchor`, which is one of them. Merging these rounds no large mean on the way.
template <class S>
struct AnchoredMoments {
  static constexpr int kFields = Moments<S>::kFields;
  S anchor;
  Moments<S> moments;

  MICONV_INLINE S field(int index) const { return moments.values[index] + (index == 1 ? anchor : 0); }

  // An empty set has no anchor, so it must not come first.
  MICONV_INLINE AnchoredMoments operator+(AnchoredMoments other) const {
    other.moments.values[1] += other.anchor - anchor;
    return {anchor, moments + other.moments};
  }
};

// A pass over one tensor, with no constants.
template <class Access>
struct PlainPass {
  using S = typename Access::S;
  using Spot = typename Access::Spot;
  using Loaded = typename Access::Raw;
  static constexpr int kConstants = 0, kStreams = 1;
  Gapped<const typename Access::Element> x;

  MICONV_INLINE Constants<S, 0> constants(int64_t, int64_t) const { return {}; }
  MICONV_INLINE Loaded load(Spot spot) const { return Access::fetch(x, spot); }

  template <class Pass>
  static auto binder(const Arguments& arguments) {
    return [x = arguments.view("x")](const Call& call) {
      return Pass{{Gapped<const typename Access::Element>::of(x, call)}};
    };
  }
};

template <class Access>
struct ChannelSumPass : PlainPass<Access> {
  using Tally = SumTally<Access, 1>;

  template <class Unused>
  MICONV_INLINE void visit(typename Access::Spot, typename Access::Raw x, const Unused&, Tally& tally) const {
    tally.values[0] = tally.values[0] + Access::widen(x);
  }

  static auto prepare(const Arguments& arguments) {
    return PlainPass<Access>::template binder<ChannelSumPass>(arguments);
  }
};

// Each lane measures from the first value that it meets, so a large mean cancels before it is squared.
template <class Access>
struct MomentsTally {
  using S = typename Access::S;
  using Vector = typename Access::Vector;
  using Partial = AnchoredMoments<S>;
  Vector count, first, sum, squares;

  MICONV_INLINE void add(typename Access::Spot spot, Vector x) {
    if (count[0] == 0) first = x;
    const Vector deviation = Access::within(spot, x - first);
    count = count + Access::within(spot, Access::splat(1));
    sum = sum + deviation;
    squares = squares + deviation * deviation;
  }

  MICONV_INLINE Partial lane(int i) const {
    return {first[i], Moments<S>::around(0, count[i], sum[i], squares[i])};
  }
};

template <class Access>
struct MomentsPass : PlainPass<Access> {
  using Tally = MomentsTally<Access>;

  template <class Unused>
  MICONV_INLINE void visit(typename Access::Spot spot, typename Access::Raw x, const Unused&,
                           Tally& tally) const {
    tally.add(spot, Access::widen(x));
  }

  static auto prepare(const Arguments& arguments) {
    return PlainPass<Access>::template binder<MomentsPass>(arguments);
  }
};

// The count of one partial's values, and the sums of their deviations from `origin` and of the squares.
template <class S>
MICONV_INLINE Sums<double, 3> around(S origin, const S* partial, int64_t columns) {
  const S count = partial[0], mean = partial[columns], squares = partial[2 * columns];
  const double gap = double(count > 0 ? mean : origin) - origin;
  return {{count, count * gap, (count > 0 ? squares : 0) + count * gap * gap}};
}

// From partial moments of x to the statistics of conv_scale x + bias, and on to the running statistics.
template <class S>
struct FinishMoments {
  using Total = Sums<double, 3>;
  static constexpr int kMomentumScalar = 8;
  PartialLayout layout;
  const S* partials;
  S* statistics;  // [3, channels]: mean, inverse deviation, unbiased variance
  ChannelVector bias, running_mean, running_variance;
  int64_t* batches;
  bool cumulative;  // then `batches` has counted this one already, since every channel reads it
  double conv_scale, eps, momentum;

  // Nothing in it waits for a load, so the partials' loads start together with these.
  struct Context {
    S first_count, first_mean;
    ChannelVector::Pending bias, running_mean, running_variance;
    int64_t batches;

    MICONV_INLINE S origin() const { return first_count > 0 ? first_mean : 0; }
  };

  MICONV_INLINE Context context(int64_t channel) const {
    const S* first = partials + layout.at(channel, 0, 0);
    return {first[0],
            first[layout.columns],
            bias.request(channel, 0),
            running_mean.request(channel, 0),
            running_variance.request(channel, 0),
            batches && (cumulative || channel == 0) ? *batches : 0};
  }

  MICONV_INLINE Total read(int64_t at, const Context& context) const {
    return around(context.origin(), partials + at, layout.columns);
  }

  MICONV_INLINE void write(int64_t channel, const Total& total, const Context& context) const {
    const double count = total.values[0], each = 1 / count, gap = total.values[1] * each;
    const double spread = total.values[2] * each - gap * gap;
    const S mean = S(conv_scale * (context.origin() + gap) + bias.receive(context.bias, S(0)));
    const S variance = spread < 0 ? 0 : S(conv_scale * conv_scale * spread);
    const S unbiased = variance * (S(count) / S(count - 1));
    statistics[channel] = mean;
    statistics[layout.channels + channel] = 1 / std::sqrt(variance + S(eps));
    statistics[2 * layout.channels + channel] = unbiased;
    const S share = cumulative ? 1 / S(context.batches) : S(momentum);
    assign(running_mean, channel,
           (1 - share) * running_mean.receive(context.running_mean, S(0)) + share * mean);
    assign(running_variance, channel,
           (1 - share) * running_variance.receive(context.running_variance, S(0)) + share * unbiased);
    if (batches && !cumulative && channel == 0) *batches = context.batches + 1;
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = PartialLayout(arguments), partials = arguments.view("partials"),
            statistics = arguments.view("statistics"), epilogue = EpilogueArguments(arguments),
            mean = arguments.view("running_mean"), variance = arguments.view("running_variance"),
            batches = arguments.view("batches"),
            cumulative = arguments.integer("cumulative") != 0](const Call& call) {
      const Epilogue<double> given = epilogue.bind<double>(call);
      return FinishMoments{layout,
                           partials.data<S>(call),
                           statistics.data<S>(call),
                           given.bias,
                           channel_vector(mean, call),
                           channel_vector(variance, call),
                           batches.data<int64_t>(call),
                           cumulative,
                           given.conv_scale,
                           given.eps,
                           call.scalars[kMomentumScalar]};
    };
  }
};

// From partial sums of t, and perhaps of t times the centered input, to the gradients of the channel vectors.
// A third and a fourth field sum to the gradients of alpha and beta.
template <class S, int kFields = 2>
struct FinishSums {
  using Total = Sums<double, kFields>;
  PartialLayout layout;
  const S* partials;
  Norm<S> norm;
  ChannelVector bias_gradient, scale_gradient, shift_gradient, alpha_gradient, beta_gradient;
  S* corrections;  // [2, channels], for a training norm: what InputGradientPass takes off
  double each;     // one over the count of values per channel

  struct Context {
    ChannelVector::Pending scale, variance, invstd;
  };

  MICONV_INLINE Context context(int64_t channel) const {
    return {norm.scale.request(channel, 0), norm.variance.request(channel, 0),
            norm.batch_invstd.request(channel, 0)};
  }

  MICONV_INLINE Total read(int64_t at, const Context&) const {
    if constexpr (kFields == 4) {
      const S* own = partials + at;
      return {{own[0], own[layout.columns], own[2 * layout.columns], own[3 * layout.columns]}};
    } else {
      return {
          {partials[at], partials[at + (layout.fields - 1) * layout.columns]}};  // one field is read twice
    }
  }

  MICONV_INLINE void write(int64_t channel, const Total& total, const Context& context) const {
    const S invstd = norm.variance.data
                         ? 1 / std::sqrt(norm.variance.receive(context.variance, S(1)) + norm.eps)
                         : norm.batch_invstd.receive(context.invstd, S(1));
    const double sum = total.values[0] * norm.gain, weighted = total.values[1] * norm.gain * invstd;
    const double slope = double(norm.scale.receive(context.scale, S(1))) * invstd;
    assign(shift_gradient, channel, S(sum));
    assign(scale_gradient, channel, S(weighted));
    if constexpr (kFields == 4) {
      assign(alpha_gradient, channel, S(total.values[2]));
      assign(beta_gradient, channel, S(total.values[3]));
    }
    // The batch's mean cancels a bias.
    assign(bias_gradient, channel, corrections ? 0 : S(sum * slope));
    if (!corrections) return;
    corrections[channel] = S(sum * each * slope);
    corrections[layout.channels + channel] = S(weighted * invstd * each * slope);
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = PartialLayout(arguments), partials = arguments.view("partials"),
            norm = NormArguments(arguments), bias = arguments.view("bias_gradient"),
            scale = arguments.view("scale_gradient"), shift = arguments.view("shift_gradient"),
            alpha = arguments.view("alpha_gradient"), beta = arguments.view("beta_gradient"),
            corrections = arguments.view("corrections"),
            each = 1. / arguments.integer("count")](const Call& call) {
      return FinishSums{layout,
                        partials.data<S>(call),
                        norm.bind<S>(call),
                        channel_vector(bias, call),
                        channel_vector(scale, call),
                        channel_vector(shift, call),
                        channel_vector(alpha, call),
                        channel_vector(beta, call),
                        corrections.data<S>(call),
                        each};
    };
  }
};

// Registers this file's kernels. Walk is the device's way to run passes and finishers.
template <class Walk>
void add_statistics_kernels(Kernels& kernels) {
  kernels["moments"] = [](const Arguments& arguments) {
    return with_element(arguments.view("x").dtype, [&](auto element) {
      return Walk::template pass<MomentsPass, decltype(element)>(arguments);
    });
  };
  kernels["channel_sum"] = [](const Arguments& arguments) {
    return with_element(arguments.view("x").dtype, [&](auto element) {
      return Walk::template pass<ChannelSumPass, decltype(element)>(arguments);
    });
  };
  kernels["finish_moments"] = [](const Arguments& arguments) {
    return with_element(arguments.view("partials").dtype, [&](auto element) {
      return Walk::template finisher<FinishMoments<Accumulator<decltype(element)>>>(arguments);
    });
  };
  kernels["finish_sums"] = [](const Arguments& arguments) {
    return with_element(arguments.view("partials").dtype, [&](auto element) {
      return Walk::template finisher<FinishSums<Accumulator<decltype(element)>>>(arguments);
    });
  };
}

}  // namespace miconv
