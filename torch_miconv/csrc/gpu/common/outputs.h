// The whole epilogue of a kernel that multiplies on the matrix units, with each of its tensors.
#pragma once

#include "common/rich_epilogue.h"

namespace miconv {

template <class T>
struct Outputs {
  RichParts<T, float> tensors;
  Epilogue<float> epilogue;
  float* moments;  // [row][3][channels], or null
  int channels;

  // Whether in each tensor a pixel's channels are adjacent, and start at a multiple of `bytes`.
  bool has_aligned_pixels(int bytes) const {
    const auto aligned = [&](const Slice<T>& each) {
      const uintptr_t steps = (each.sample_stride | each.pixel_stride) * sizeof(T);
      return !each.data || (each.channel_stride == 1 && each.pixel_stride < 1 << 30 &&
                            (reinterpret_cast<uintptr_t>(each.data) | steps) % bytes == 0);
    };
    return aligned(tensors.sums) && aligned(tensors.result) && aligned(tensors.second_result) &&
           aligned(tensors.residual) && aligned(tensors.second_residual);
  }

  MICONV_INLINE bool has_uniform_parameters() const { return !epilogue.alpha.data && !epilogue.beta.data; }

  MICONV_INLINE int first_stage() const {
    const int stage = epilogue.first_stage();
    return kRich && stage == kResult && (tensors.second_residual.data || tensors.second_result.data)
               ? kActivation
               : stage;
  }

  // Applies the epilogue to fragment_for(false). Only a rich unit has a second residual or a second result.
  // That result is a further epilogue, of fragment_for(true), so that both share one copy of the code.
  template <Sharing sharing = Sharing::addition_and_store, class FragmentFor>
  MICONV_INLINE void apply(int stage, bool has_affine, FragmentFor fragment_for) const {
#pragma unroll 1
    for (int second = 0; second <= (kRich && tensors.second_result.data); ++second) {
      const Recipe<float> plain{second ? kActivation : stage, has_affine && !second,
                                epilogue.residual && !second, epilogue.add_after, epilogue.residual_scale};
      if constexpr (kRich) {
        const RichRecipe<float> rich{plain, tensors.second_residual.data && !second, tensors.second_after,
                                     false, tensors.second_scale};
        apply_epilogue<sharing>(rich, fragment_for(second > 0));
      } else {
        apply_epilogue<sharing>(plain, fragment_for(false));
      }
    }
  }
};

struct OutputArguments {
  RichArguments tensors;
  EpilogueArguments epilogue;
  View moments;

  explicit OutputArguments(const Arguments& arguments)
      : tensors(arguments), epilogue(arguments), moments(arguments.view("moments")) {}

  template <class T>
  Outputs<T> bind(const Call& call) const {
    return {tensors.bind<T, float>(call), epilogue.bind<float>(call), moments.data<float>(call),
            int(tensors.result.size[1])};
  }
};

}  // namespace miconv
