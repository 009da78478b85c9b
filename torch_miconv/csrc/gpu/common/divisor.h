// Division by a number known before the launch, as a multiplication and a shift.
#pragma once

#include "common/element.h"

namespace miconv {

// Exact for dividends in [0, 2^31).
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1u << 31, shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(int(divisor)) {
    while ((int64_t(1) << shift) < divisor) ++shift;
    multiplier = uint32_t(((uint64_t(1) << (31 + shift)) + divisor - 1) / divisor);
  }

  MICONV_INLINE int quotient(int n) const { return int(__umulhi(uint32_t(n) * 2, multiplier) >> shift); }

  // Returns n's last digit in this base, and leaves the other digits in n.
  MICONV_INLINE int peel(int& n) const {
    const int rest = quotient(n), digit = n - rest * value;
    n = rest;
    return digit;
  }
};

}  // namespace miconv
