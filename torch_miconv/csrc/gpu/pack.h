// A few elements that move as one aligned access.
#pragma once

#include "common/element.h"

namespace miconv {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];

  static MICONV_INLINE const Pack& of(const T* first) { return *reinterpret_cast<const Pack*>(first); }
  static MICONV_INLINE Pack& of(T* first) { return *reinterpret_cast<Pack*>(first); }
};

}  // namespace miconv
