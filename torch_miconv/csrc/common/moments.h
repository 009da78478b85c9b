// The statistics of a set of values, in a form that merges without cancellation.
#pragma once

#include "common/element.h"

namespace miconv {

// The count, the mean, and the summed squared deviation from the mean.
template <class S>
struct Moments {
  static constexpr int kFields = 3;
  S values[kFields];

  // From the sums of the values' deviations from any `pivot` near them, and of the squares of those.
  static MICONV_INLINE Moments around(S pivot, S count, S sum, S squares) {
    const S shift = count > 0 ? sum / count : 0, spread = squares - sum * shift;
    return {{count, pivot + shift, spread < 0 ? 0 : spread}};
  }

  MICONV_INLINE Moments operator+(const Moments& other) const {
    const S count = values[0] + other.values[0], gap = other.values[1] - values[1];
    const S step = other.values[0] > 0 ? gap * (other.values[0] / count) : 0;
    return {{count, values[1] + step, values[2] + other.values[2] + step * values[0] * gap}};
  }

  // Into a table [rows, 3, channels].
  MICONV_INLINE void store(S* table, int64_t row, int64_t channels, int64_t channel) const {
    for (int field = 0; field < kFields; ++field)
      table[(row * kFields + field) * channels + channel] = values[field];
  }
};

}  // namespace miconv
