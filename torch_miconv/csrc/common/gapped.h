// A full-size tensor of a pass. It is dense, or else some of the channels of a channels-last tensor.
#pragma once

#include "common/kernel.h"

namespace miconv {

// The elements between one pixel's last channel and the next one's first.
inline int64_t gap_of(const View& view) {
  if (view.stride[1] != 1) return 0;
  for (int axis : {4, 3, 2, 0})
    if (view.size[axis] > 1) return view.stride[axis] - view.size[1];
  return 0;
}

// An access that knows only dense tensors takes it as a pointer.
template <class T>
struct Gapped {
  T* data;
  int gap;

  static Gapped of(const View& view, const Call& call) { return {view.data<T>(call), int(gap_of(view))}; }

  MICONV_INLINE operator T*() const { return data; }
};

}  // namespace miconv
