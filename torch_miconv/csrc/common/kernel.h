// What the binding and a kernel library know of each other. program.py writes what is read here.
//
// A library registers kernels by name. A kernel is a function that reads its Arguments once per shape and
// returns a Step, which is then run many times, from any thread, each time on other buffers.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/element.h"

namespace miconv {

constexpr int kFirstOutputSlot = 16, kWorkspaceSlot = 31, kMaxScalars = 12;

// One run of a program.
struct Call {
  void* buffers[kWorkspaceSlot + 1];
  double scalars[kMaxScalars];
  int device;    // GPU only
  void* stream;  // GPU only
  void (*run_parallel)(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*), void* context);

  // Calls body(begin, end) on PyTorch's threads, for ranges of at least `grain` that cover [0, count).
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, Body body) const {
    run_parallel(
        count, grain, [](int64_t begin, int64_t end, void* f) { (*static_cast<Body*>(f))(begin, end); },
        &body);
  }
};

// A tensor [N, C, D, H, W] inside one of the call's buffers.
struct View {
  int slot = -1;  // negative when the tensor is absent
  DType dtype = DType::float32;
  int64_t offset_bytes = 0;
  int64_t size[5] = {}, stride[5] = {};  // in elements

  explicit operator bool() const { return slot >= 0; }
  int64_t numel() const { return size[0] * size[1] * size[2] * size[3] * size[4]; }

  template <class T = void>
  T* data(const Call& call) const {
    return slot < 0 ? nullptr : reinterpret_cast<T*>(static_cast<char*>(call.buffers[slot]) + offset_bytes);
  }
};

// x [n, c, input], w [k, c / groups, filter] and y [n, k, output], with axes in the order depth, height,
// width. Output position p meets input position p * stride - pad_low + r * dilation through filter tap r.
struct Geometry {
  int64_t n, c, k, groups, input[3], filter[3], output[3], stride[3], dilation[3], pad_low[3];
};

class Arguments {
 public:
  using Values = std::map<std::string, std::vector<int64_t>>;
  explicit Arguments(const Values& values) : values_(values) {}

  const std::vector<int64_t>& list(const std::string& name) const {
    if (!has(name)) throw std::logic_error("kernel argument missing: " + name);
    return values_.at(name);
  }
  bool has(const std::string& name) const { return values_.count(name) && !values_.at(name).empty(); }
  int64_t integer(const std::string& name) const { return list(name)[0]; }
  int64_t integer_or_zero(const std::string& name) const { return has(name) ? integer(name) : 0; }

  View view(const std::string& name) const {
    View view;
    if (!has(name)) return view;
    const std::vector<int64_t>& values = list(name);
    view.slot = int(values[0]);
    view.offset_bytes = values[1];
    view.dtype = DType(values[2]);
    std::copy_n(&values[3], 5, view.size);
    std::copy_n(&values[8], 5, view.stride);
    return view;
  }

  Geometry geometry(const std::string& name = "geometry") const {
    Geometry geometry;
    std::memcpy(&geometry, list(name).data(), sizeof geometry);
    return geometry;
  }

 private:
  const Values& values_;
};

using Step = std::function<void(const Call&)>;
using Kernels = std::map<std::string, Step (*)(const Arguments&)>;

template <class I>
constexpr I ceil_div(I a, std::common_type_t<I> b) {
  return (a + b - 1) / b;
}

}  // namespace miconv

// Opens a library's one exported function, whose body fills `kernels`.
#define MICONV_KERNELS(kernels) \
  extern "C" __attribute__((visibility("default"))) void miconv_kernels(miconv::Kernels& kernels)
