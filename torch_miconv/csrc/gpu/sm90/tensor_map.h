// Tensor maps, and TMA's loads through them. tensor_map.py describes the maps.
#pragma once

#include <cuda.h>

#include "gpu/common/divisor.h"
#include "gpu/common/runtime.h"
#include "gpu/sm90/shared.h"

namespace miconv::sm90 {

// All of a tensor map but its address. Axes go from the fastest to the slowest.
class TensorMapRecipe {
 public:
  TensorMapRecipe(const Arguments& arguments, const std::string& name,
                  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B)
      : tensor_(arguments.view(name)), im2col_(arguments.has(name + "_lower")), swizzle_(swizzle) {
    const auto copy = [&](const char* field, auto* to) {
      const std::vector<int64_t>& values = arguments.list(name + field);
      std::copy(values.begin(), values.end(), to);
      return cuuint32_t(values.size());
    };
    rank_ = copy("_sizes", sizes_);
    copy("_strides_bytes", strides_bytes_);
    copy("_box", box_);
    if (im2col_) {
      copy("_lower", lower_);
      copy("_upper", upper_);
    }
    if (arguments.has(name + "_steps")) copy("_steps", steps_ + 1);
    if (const int64_t line = arguments.integer_or_zero(name + "_line_bytes"); line && line < kLineBytes)
      swizzle_ = line == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
  }

  // Needs a current context.
  void encode(const Call& call, CUtensorMap& map) const {
    static const auto encode_tiled =
        driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    static const auto encode_im2col =
        driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
    // As TFLOAT32 TMA rounds each value; the tensor cores would only truncate it.
    const auto type =
        tensor_.dtype == DType::float32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const auto finish = [&](auto encoder, auto... shape) {
      return encoder(&map, type, rank_, tensor_.data(call), sizes_, strides_bytes_, shape..., steps_,
                     CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    const CUresult status =
        im2col_ ? finish(encode_im2col, lower_, upper_, box_[0], box_[1]) : finish(encode_tiled, box_);
    if (status)
      throw std::runtime_error("torch_miconv: the driver refused a tensor map, error " +
                               std::to_string(status));
  }

 private:
  template <class Function>
  static Function* driver_function(const char* name) {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
    if (!function) throw std::runtime_error(std::string("torch_miconv: the GPU driver lacks ") + name);
    return reinterpret_cast<Function*>(function);
  }

  View tensor_;
  bool im2col_;
  CUtensorMapSwizzle swizzle_;
  cuuint32_t rank_, box_[5] = {}, steps_[5] = {1, 1, 1, 1, 1};
  cuuint64_t sizes_[5] = {}, strides_bytes_[4] = {};
  int lower_[3] = {}, upper_[3] = {};
};

MICONV_INLINE void prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

#define MICONV_TMA(shape, coordinates, ...)                                                          \
  asm volatile("cp.async.bulk.tensor." shape ".mbarrier::complete_tx::bytes [%0], [%1, " coordinates \
               ";" ::"r"(to),                                                                        \
               "l"(&map), "r"(landed.address), __VA_ARGS__                                           \
               : "memory")

MICONV_INLINE void load_box(const CUtensorMap& map, uint32_t to, Barrier landed, int a, int b, int c, int d) {
  MICONV_TMA("4d.shared::cluster.global", "{%3, %4, %5, %6}], [%2]", "r"(a), "r"(b), "r"(c), "r"(d));
}

MICONV_INLINE void load_box(const CUtensorMap& map, uint32_t to, Barrier landed, int a, int b, int c, int d,
                            int e) {
  MICONV_TMA("5d.shared::cluster.global", "{%3, %4, %5, %6, %7}], [%2]", "r"(a), "r"(b), "r"(c), "r"(d),
             "r"(e));
}

MICONV_INLINE void load_bytes(const void* from, uint32_t to, int bytes, Barrier landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(landed.address)
      : "memory");
}

struct Position {
  int index, n, at[3];  // depth, height, width
};

// The positions that a filter is applied at, numbered across the batch with the width fastest.
struct Positions {
  Divisor extent[3];

  explicit Positions(const Arguments& arguments) {
    for (int axis = 0; axis < 3; ++axis) extent[axis] = Divisor(arguments.list("positions")[axis]);
  }

  MICONV_INLINE Position operator[](int index) const {
    Position position{index};
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) position.at[axis] = extent[axis].peel(index);
    position.n = index;
    return position;
  }
};

// How an activation tensor is read, from a given position on. Whatever lies outside it reads as zero.
struct PixelReader {
  // As PixelReading in tensor_map.py. Lines run along the channels, but for `planes` along the pixels.
  enum Kind : int { rows, im2col_1d, im2col_2d, im2col_3d, planes } kind;
  int lower[3] = {}, step[3] = {1, 1, 1};

  PixelReader(const Arguments& arguments, const std::string& name)
      : kind(Kind(arguments.integer(name + "_reading"))) {
    for (int i = 0; kind != planes && i < kind; ++i) {
      lower[2 - i] = int(arguments.list(name + "_lower")[i]);
      step[2 - i] = int(arguments.list(name + "_steps")[i]);
    }
  }

  // Calls visit with the kind as a constant, which keeps the choice out of a loop.
  template <class Visit>
  MICONV_INLINE void with_kind(Visit visit) const {
    if (kind == rows) return visit(std::integral_constant<Kind, rows>());
    if (kind == im2col_2d) return visit(std::integral_constant<Kind, im2col_2d>());
    if (kind == im2col_3d) return visit(std::integral_constant<Kind, im2col_3d>());
    if (kind == im2col_1d) return visit(std::integral_constant<Kind, im2col_1d>());
    visit(std::integral_constant<Kind, planes>());
  }

  // The position, in the tensor's own pixels.
  MICONV_INLINE Position corner(Position p) const {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) p.at[axis] = lower[axis] + p.at[axis] * step[axis];
    return p;
  }

  // `tap` is the filter tap's distance in pixels from the corner.
  static MICONV_INLINE void load(Kind kind, const CUtensorMap& map, uint32_t to, Barrier landed, int channel,
                                 const Position& corner, const int (&tap)[3]) {
    const int n = corner.n, d = corner.at[0], h = corner.at[1], w = corner.at[2];
    const uint16_t t = tap[0], r = tap[1], s = tap[2];
    if (kind == rows) {
      MICONV_TMA("2d.shared::cluster.global", "{%3, %4}], [%2]", "r"(channel), "r"(corner.index));
    } else if (kind == im2col_2d) {
      MICONV_TMA("4d.shared::cluster.global.im2col", "{%3, %4, %5, %6}], [%2], {%7, %8}", "r"(channel),
                 "r"(w), "r"(h), "r"(n), "h"(s), "h"(r));
    } else if (kind == im2col_3d) {
      MICONV_TMA("5d.shared::cluster.global.im2col", "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10}",
                 "r"(channel), "r"(w), "r"(h), "r"(d), "r"(n), "h"(s), "h"(r), "h"(t));
    } else if (kind == im2col_1d) {
      MICONV_TMA("3d.shared::cluster.global.im2col", "{%3, %4, %5}], [%2], {%6}", "r"(channel), "r"(w),
                 "r"(n), "h"(s));
    } else {
      MICONV_TMA("3d.shared::cluster.global", "{%3, %4, %5}], [%2]", "r"(w), "r"(channel), "r"(n));
    }
  }
};

#undef MICONV_TMA

}  // namespace miconv::sm90
