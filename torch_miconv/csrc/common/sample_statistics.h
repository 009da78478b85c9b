// The finishers of whatever differs from sample to sample: group and instance norms, factors and terms
// [N, C], and means over the pixels. With `centered` = x + lift - the group's mean, passes/sample_norm.py
// computes
//
//   (centered invstd scale + shift) factor + term
//
// Every table is [samples, rows, channels].
#pragma once

#include "common/statistics.h"

namespace miconv {

// From partial moments to each sample's: rows of means and of biased variances.
template <class S>
struct SampleMoments {
  using Total = Sums<double, 3>;
  using Context = S;  // the origin of the deviations
  SampleLayout layout;
  const S* partials;
  S* moments;

  MICONV_INLINE S context(int64_t index) const {
    const S* first = partials + layout.at(index, 0, 0);
    const S count = first[0], mean = first[layout.columns];
    return count > 0 ? mean : 0;
  }

  MICONV_INLINE Total read(int64_t at, S origin) const {
    return around(origin, partials + at, layout.columns);
  }

  MICONV_INLINE void write(int64_t index, const Total& total, S origin) const {
    const double gap = total.values[1] / total.values[0],
                 spread = total.values[2] / total.values[0] - gap * gap;
    S* own = moments + index / layout.width * layout.width + index;
    own[0] = S(origin + gap), own[layout.width] = spread < 0 ? 0 : S(spread);
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = SampleLayout(arguments), partials = arguments.view("partials"),
            moments = arguments.view("moments")](const Call& call) {
      return SampleMoments{layout, partials.data<S>(call), moments.data<S>(call)};
    };
  }
};

// From partial sums to each sample's, a row for each field, over `divisor`.
template <class S>
struct SampleSums {
  static constexpr int kMostFields = 4;
  using Total = Sums<double, kMostFields>;
  struct Context {};
  SampleLayout layout;
  const S* partials;
  ChannelVector sums;
  double divisor;

  MICONV_INLINE Context context(int64_t) const { return {}; }

  MICONV_INLINE Total read(int64_t at, Context) const {
    Total total;
    for (int i = 0; i < kMostFields; ++i)
      total.values[i] = partials[at + (i < layout.fields ? i : 0) * layout.columns];
    return total;
  }

  MICONV_INLINE void write(int64_t index, const Total& total, Context) const {
    const int64_t first = index / layout.width * (layout.fields - 1) * layout.width + index;
    for (int i = 0; i < kMostFields; ++i)
      if (i < layout.fields) assign(sums, first + i * layout.width, S(total.values[i] / divisor));
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = SampleLayout(arguments), partials = arguments.view("partials"),
            sums = arguments.view("sums"), divisor = double(arguments.integer("divisor"))](const Call& call) {
      return SampleSums{layout, partials.data<S>(call), channel_vector(sums, call), divisor};
    };
  }
};

// For a finisher whose `channels` are all samples' groups, and whose `rows` are a group's channels. It has
// write_row(place, total, context), so that several threads can share the writing.
struct GroupLayout {
  struct Place {
    int64_t channel, sample;
  };
  static constexpr int64_t per_row = 1;
  int64_t width, groups, channels, rows;

  explicit GroupLayout(const Arguments& arguments)
      : width(arguments.integer("channels")),
        groups(arguments.integer("groups")),
        channels(groups * arguments.integer("samples")),
        rows(width / groups) {}

  MICONV_INLINE Place at(int64_t index, int64_t row, int64_t) const {
    return {index % groups * rows + row, index / groups};
  }

  // Of a channel's first row in a table.
  MICONV_INLINE int64_t in_table(Place place, int table_rows) const {
    return place.sample * table_rows * width + place.channel;
  }
};

// The rows of the table that the passes read, as in passes/sample_norm.py. kGap is the mean of `centered`.
enum TableRow : int { kMean, kInvstd, kScale, kShift, kGap, kTableRows };

// As VECTORS and LEARNT in passes/sample_norm.py.
enum SampleVector : int { kLift, kOwnScale, kOwnShift, kFactor, kTerm, kAlpha, kBeta };
constexpr int kSampleVectors = kTerm + 1, kLearntVectors = kBeta + 1;

template <int count>
struct SampleVectors {
  ChannelVector vectors[count];

  // All loads start together.
  template <class S>
  MICONV_INLINE Constants<S, count> at(GroupLayout::Place place) const {
    ChannelVector::Pending pending[count];
    for (int i = 0; i < count; ++i) pending[i] = vectors[i].request(place.channel, place.sample);
    Constants<S, count> found;
    for (int i = 0; i < count; ++i)
      found.values[i] = vectors[i].receive(pending[i], S(i == kOwnScale || i == kFactor));
    return found;
  }

  // From the arguments `stem`0, `stem`1 and so on.
  static auto prepare(const Arguments& arguments, const std::string& stem) {
    std::vector<View> views;
    for (int i = 0; i < count; ++i) views.push_back(arguments.view(stem + char('0' + i)));
    return [views](const Call& call) {
      SampleVectors bound;
      for (int i = 0; i < count; ++i) bound.vectors[i] = channel_vector(views[i], call);
      return bound;
    };
  }
};

// From each sample's moments, if there is a norm, to the table.
template <class S>
struct GroupStatistics {
  using Total = Sums<double, 2>;
  using Context = double;  // the origin of the deviations
  using Place = GroupLayout::Place;
  GroupLayout layout;
  const S* moments;  // a row of means, and after it one of variances over `weight`
  int moment_rows;
  double weight;
  SampleVectors<kSampleVectors> given;
  S* table;
  double eps, each;  // one over a group's channels

  MICONV_INLINE double mean(Place place) const {
    if (!moments) return 0;
    return double(moments[layout.in_table(place, moment_rows)]) +
           given.vectors[kLift].at(place.channel, S(0), place.sample);
  }

  MICONV_INLINE double context(int64_t index) const { return mean(layout.at(index, 0, 0)); }

  MICONV_INLINE Total read(Place place, double origin) const {
    const S spread = moments ? moments[layout.in_table(place, moment_rows) + layout.width] : 0;
    const double gap = mean(place) - origin;
    return {{gap, gap * gap + spread * weight}};
  }

  MICONV_INLINE void write_row(Place place, const Total& total, double origin) const {
    const auto vectors = given.template at<S>(place);
    const S* v = vectors.values;
    const double gap = total.values[0] * each, spread = total.values[1] * each - gap * gap;
    const S own_gap = S(mean(place) - origin - gap);
    S* own = table + layout.in_table(place, kTableRows);
    own[kMean * layout.width] = S(origin + gap - v[kLift]);
    own[kInvstd * layout.width] = moments ? S(1 / std::sqrt((spread < 0 ? 0 : spread) + eps)) : 1;
    own[kScale * layout.width] = v[kOwnScale] * v[kFactor];
    own[kShift * layout.width] = v[kOwnShift] * v[kFactor] + v[kTerm];
    own[kGap * layout.width] = own_gap;
  }

  MICONV_INLINE void write(int64_t index, const Total& total, double origin) const {
    for (int64_t row = 0; row < layout.rows; ++row) write_row(layout.at(index, row, 0), total, origin);
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = GroupLayout(arguments), moments = arguments.view("moments"),
            weight = 1. / arguments.integer("divisor"), table = arguments.view("table"),
            given = SampleVectors<kSampleVectors>::prepare(arguments, "vector"),
            epilogue = EpilogueArguments(arguments)](const Call& call) {
      return GroupStatistics{layout,
                             moments.data<S>(call),
                             int(moments.size[1]),
                             weight,
                             given(call),
                             table.data<S>(call),
                             epilogue.bind<double>(call).eps,
                             1. / layout.rows};
    };
  }
};

// From each sample's sums of t and of t times `centered`, to each sample's share of the vectors' gradients
// and, if there is a norm, to what InputGradientPass takes off.
template <class S>
struct GroupGradients {
  using Total = Sums<double, 2>;
  struct Context {};
  using Place = GroupLayout::Place;
  GroupLayout layout;
  const S *sums, *table;
  int fields;
  SampleVectors<kSampleVectors> given;
  SampleVectors<kLearntVectors> shares;
  S* corrections;
  double gain, each, each_pixel;  // one over a group's channels, and over a sample's pixels

  MICONV_INLINE Context context(int64_t) const { return {}; }

  MICONV_INLINE Total read(Place place, Context) const {
    const S *own = table + layout.in_table(place, kTableRows), *sum = sums + layout.in_table(place, fields);
    const double slope = gain * own[kScale * layout.width] * own[kInvstd * layout.width];
    return {{slope * sum[0], slope * sum[layout.width]}};
  }

  MICONV_INLINE void write_row(Place place, const Total& total, Context) const {
    const int64_t width = layout.width;
    const S *own = table + layout.in_table(place, kTableRows), *sum = sums + layout.in_table(place, fields);
    const double invstd = own[kInvstd * width], scale = own[kScale * width], gap = own[kGap * width];
    const auto vectors = given.template at<S>(place);
    const S* v = vectors.values;
    const double plain = gain * sum[0], weighted = gain * invstd * sum[width];
    const double level = total.values[0] * each, slope = total.values[1] * invstd * invstd * each;
    const double found[kLearntVectors] = {scale * invstd * plain - level - slope * gap,
                                          v[kFactor] * weighted,
                                          v[kFactor] * plain,
                                          v[kOwnScale] * weighted + v[kOwnShift] * plain,
                                          plain,
                                          fields > 2 ? sum[2 * width] : 0,
                                          fields > 2 ? sum[3 * width] : 0};
    for (int i = 0; i < kLearntVectors; ++i)
      assign(shares.vectors[i], place.sample * shares.vectors[i].sample_stride + place.channel, S(found[i]));
    if (!corrections) return;
    corrections[layout.in_table(place, 2)] = S(level * each_pixel);
    corrections[layout.in_table(place, 2) + width] = S(slope * each_pixel);
  }

  MICONV_INLINE void write(int64_t index, const Total& total, Context) const {
    for (int64_t row = 0; row < layout.rows; ++row) write_row(layout.at(index, row, 0), total, {});
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = GroupLayout(arguments), sums = arguments.view("sample_sums"),
            table = arguments.view("table"),
            given = SampleVectors<kSampleVectors>::prepare(arguments, "vector"),
            shares = SampleVectors<kLearntVectors>::prepare(arguments, "share"),
            corrections = arguments.view("corrections"), epilogue = EpilogueArguments(arguments),
            each_pixel = 1. / arguments.integer("pixels")](const Call& call) {
      return GroupGradients{
          layout,           sums.data<S>(call), table.data<S>(call),       int(sums.size[1]),
          given(call),      shares(call),       corrections.data<S>(call), epilogue.bind<double>(call).gain,
          1. / layout.rows, each_pixel};
    };
  }
};

// Adds up the samples' shares [samples, gradients, channels] of the gradients of vectors [C].
template <class S>
struct AddShares {
  using Total = Sums<double, 1>;
  struct Context {};
  struct Layout {
    static constexpr int64_t per_row = 1;
    int64_t width, channels, rows;  // its `channels` count through all gradients

    explicit Layout(const Arguments& arguments) {
      const View shares = arguments.view("shares");
      width = shares.size[4], channels = shares.size[1] * width, rows = shares.size[0];
    }

    MICONV_INLINE int64_t at(int64_t index, int64_t row, int64_t) const { return row * channels + index; }
  } layout;
  const S* shares;
  SampleVectors<kLearntVectors> gradients;

  MICONV_INLINE Context context(int64_t) const { return {}; }
  MICONV_INLINE Total read(int64_t at, Context) const { return {{shares[at]}}; }
  MICONV_INLINE void write(int64_t index, const Total& total, Context) const {
    for (int i = 0; i < kLearntVectors; ++i, index -= layout.width)
      if (0 <= index && index < layout.width) assign(gradients.vectors[i], index, S(total.values[0]));
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = Layout(arguments), shares = arguments.view("shares"),
            gradients = SampleVectors<kLearntVectors>::prepare(arguments, "gradient")](const Call& call) {
      return AddShares{layout, shares.data<S>(call), gradients(call)};
    };
  }
};

template <class Walk, template <class> class Finisher>
Step wide_finisher(const Arguments& arguments) {
  return arguments.integer("doubles") ? Walk::template finisher<Finisher<double>>(arguments)
                                      : Walk::template finisher<Finisher<float>>(arguments);
}

template <class Walk, class GroupWalk = Walk>
void add_sample_kernels(Kernels& kernels) {
  kernels["sample_moments"] = wide_finisher<Walk, SampleMoments>;
  kernels["sample_sums"] = wide_finisher<Walk, SampleSums>;
  kernels["group_statistics"] = wide_finisher<GroupWalk, GroupStatistics>;
  kernels["group_gradients"] = wide_finisher<GroupWalk, GroupGradients>;
  kernels["add_shares"] = wide_finisher<Walk, AddShares>;
}

}  // namespace miconv
