// The finishers of whatever differs from sample to sample: group and instance norms, factors and terms [N,
// C], and means over the pixels. With `centered` = x + lift - the group's mean, passes/sample_norm.py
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

// For a finisher whose `channels` are all samples' groups, and whose `rows` are a group's channels.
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

struct SampleVectors {
  ChannelVector lift, scale, shift, factor, term;

  static auto prepare(const Arguments& arguments) {
    return [lift = arguments.view("lift"), scale = arguments.view("scale"), shift = arguments.view("shift"),
            factor = arguments.view("factor"), term = arguments.view("term")](const Call& call) {
      return SampleVectors{channel_vector(lift, call), channel_vector(scale, call),
                           channel_vector(shift, call), channel_vector(factor, call),
                           channel_vector(term, call)};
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
  const S* moments;
  SampleVectors vectors;
  S* table;
  double eps;

  MICONV_INLINE double mean(Place place) const {
    if (!moments) return 0;
    return double(moments[layout.in_table(place, 2)]) + vectors.lift.at(place.channel, S(0), place.sample);
  }

  MICONV_INLINE double context(int64_t index) const { return mean(layout.at(index, 0, 0)); }

  MICONV_INLINE Total read(Place place, double origin) const {
    const double gap = mean(place) - origin;
    return {{gap, gap * gap + (moments ? moments[layout.in_table(place, 2) + layout.width] : 0)}};
  }

  MICONV_INLINE void write(int64_t index, const Total& total, double origin) const {
    const double gap = total.values[0] / layout.rows, spread = total.values[1] / layout.rows - gap * gap;
    const S invstd = moments ? S(1 / std::sqrt((spread < 0 ? 0 : spread) + eps)) : 1;
    for (int64_t row = 0; row < layout.rows; ++row) {
      const Place place = layout.at(index, row, 0);
      const auto value = [&](const ChannelVector& vector, S absent) {
        return vector.at(place.channel, absent, place.sample);
      };
      const S factor = value(vectors.factor, 1), scale = value(vectors.scale, 1) * factor;
      const S shift = value(vectors.shift, 0) * factor + value(vectors.term, 0);
      const S center = S(origin + gap - value(vectors.lift, 0)), own_gap = S(mean(place) - origin - gap);
      S* own = table + layout.in_table(place, kTableRows);
      own[kMean * layout.width] = center, own[kInvstd * layout.width] = invstd;
      own[kScale * layout.width] = scale, own[kShift * layout.width] = shift,
                   own[kGap * layout.width] = own_gap;
    }
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = GroupLayout(arguments), moments = arguments.view("moments"),
            table = arguments.view("table"), vectors = SampleVectors::prepare(arguments),
            epilogue = EpilogueArguments(arguments)](const Call& call) {
      return GroupStatistics{layout, moments.data<S>(call), vectors(call), table.data<S>(call),
                             epilogue.bind<double>(call).eps};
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
  static constexpr int kShareRows = 5;  // in the order of SampleVectors
  GroupLayout layout;
  const S *sums, *table;
  int fields;
  SampleVectors vectors;
  S *shares, *corrections;
  double gain, pixels;

  MICONV_INLINE Context context(int64_t) const { return {}; }

  MICONV_INLINE Total read(Place place, Context) const {
    const S *own = table + layout.in_table(place, kTableRows), *sum = sums + layout.in_table(place, fields);
    const double slope = gain * own[kScale * layout.width] * own[kInvstd * layout.width];
    return {{slope * sum[0], slope * sum[layout.width]}};
  }

  MICONV_INLINE void write(int64_t index, const Total& total, Context) const {
    const int64_t width = layout.width;
    for (int64_t row = 0; row < layout.rows; ++row) {
      const Place place = layout.at(index, row, 0);
      const auto value = [&](const ChannelVector& vector, S absent) {
        return vector.at(place.channel, absent, place.sample);
      };
      const S *own = table + layout.in_table(place, kTableRows), *sum = sums + layout.in_table(place, fields);
      const double invstd = own[kInvstd * width], plain = gain * sum[0],
                   weighted = gain * invstd * sum[width];
      const double level = total.values[0] / layout.rows,
                   slope = total.values[1] * invstd * invstd / layout.rows;
      const double factor = value(vectors.factor, 1);
      const double found[kShareRows] = {
          own[kScale * width] * invstd * plain - level - slope * own[kGap * width], factor * weighted,
          factor * plain, value(vectors.scale, 1) * weighted + value(vectors.shift, 0) * plain, plain};
      for (int i = 0; i < kShareRows; ++i)
        shares[layout.in_table(place, kShareRows) + i * width] = S(found[i]);
      if (!corrections) continue;
      corrections[layout.in_table(place, 2)] = S(level / pixels);
      corrections[layout.in_table(place, 2) + width] = S(slope / pixels);
    }
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = GroupLayout(arguments), sums = arguments.view("sample_sums"),
            table = arguments.view("table"), vectors = SampleVectors::prepare(arguments),
            shares = arguments.view("shares"), corrections = arguments.view("corrections"),
            epilogue = EpilogueArguments(arguments),
            pixels = double(arguments.integer("pixels"))](const Call& call) {
      return GroupGradients{
          layout,        sums.data<S>(call),   table.data<S>(call),       int(sums.size[1]),
          vectors(call), shares.data<S>(call), corrections.data<S>(call), epilogue.bind<double>(call).gain,
          pixels};
    };
  }
};

// Adds up the samples' shares of one gradient: `rows` vectors that lie `row_stride` apart.
template <class S>
struct AddShares {
  using Total = Sums<double, 1>;
  struct Context {};
  struct Layout {
    static constexpr int64_t per_row = 1;
    int64_t width, channels, rows, row_stride;

    // A gradient [N, C] has nothing to add, and its `channels` count through all samples.
    explicit Layout(const Arguments& arguments) {
      const View shares = arguments.view("shares");
      width = shares.size[4], channels = arguments.view("gradient").numel();
      rows = shares.size[0] * width / channels, row_stride = shares.stride[0];
    }

    MICONV_INLINE int64_t at(int64_t index, int64_t row, int64_t) const {
      return (index / width + row) * row_stride + index % width;
    }
  } layout;
  const S* shares;
  ChannelVector gradient;

  MICONV_INLINE Context context(int64_t) const { return {}; }
  MICONV_INLINE Total read(int64_t at, Context) const { return {{shares[at]}}; }
  MICONV_INLINE void write(int64_t index, const Total& total, Context) const {
    assign(gradient, index, S(total.values[0]));
  }

  static auto prepare(const Arguments& arguments) {
    return [layout = Layout(arguments), shares = arguments.view("shares"),
            gradient = arguments.view("gradient")](const Call& call) {
      return AddShares{layout, shares.data<S>(call), channel_vector(gradient, call)};
    };
  }
};

template <class Walk, template <class> class Finisher>
Step wide_finisher(const Arguments& arguments) {
  return arguments.integer("doubles") ? Walk::template finisher<Finisher<double>>(arguments)
                                      : Walk::template finisher<Finisher<float>>(arguments);
}

template <class Walk>
void add_sample_kernels(Kernels& kernels) {
  kernels["sample_moments"] = wide_finisher<Walk, SampleMoments>;
  kernels["sample_sums"] = wide_finisher<Walk, SampleSums>;
  kernels["group_statistics"] = wide_finisher<Walk, GroupStatistics>;
  kernels["group_gradients"] = wide_finisher<Walk, GroupGradients>;
  kernels["add_shares"] = wide_finisher<Walk, AddShares>;
}

}  // namespace miconv
