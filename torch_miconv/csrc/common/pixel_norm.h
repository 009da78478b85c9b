// A norm over the channels of each pixel, with its activation, and their gradients: what the CPU's kernel and
// the GPU's share. With `white` the normalised value and t the gradient at the activation's input,
//
//   y = activation(white gain + shift)
//   dx = (t gain - the mean of t gain - white share (the sum of t gain white)) inverse
//
// Only a layer norm takes off means. Backward leaves partial sums of t and of t white, for FinishSums.
#pragma once

#include "common/norm.h"

namespace miconv {

// As KINDS in passes/pixel_norm.py.
enum class PixelKind : int { layer, rms, unit };

template <class T>
struct PixelProblem {
  using S = Accumulator<T>;
  struct Scaling {
    S inverse, share;
  };

  Epilogue<S> epilogue;
  PixelKind kind;
  S each;          // one over the number of channels
  S most_inverse;  // a length counts as eps at least
  Gapped<const T> x, dy;
  Gapped<T> result;  // y, or with dy the gradient of x

  MICONV_INLINE S share() const { return kind == PixelKind::unit ? 1 : each; }

  // From the sum of a pixel's squared deviations.
  MICONV_INLINE Scaling scaling(S squares) const {
    const S inverse = inverse_root(squares * share() + (kind == PixelKind::unit ? 0 : epilogue.eps));
    if (inverse > most_inverse) return {most_inverse, 0};
    return {inverse, share()};
  }

  static auto prepare(const Arguments& arguments) {
    return [epilogue = EpilogueArguments(arguments), kind = PixelKind(arguments.integer("kind")),
            x = arguments.view("x"), dy = arguments.view("dy"),
            result = arguments.view("result")](const Call& call) {
      const Epilogue<S> bound = epilogue.bind<S>(call);
      return PixelProblem{bound,
                          kind,
                          S(1) / S(x.size[1]),
                          kind == PixelKind::unit ? 1 / bound.eps : S(INFINITY),
                          Gapped<const T>::of(x, call),
                          Gapped<const T>::of(dy, call),
                          Gapped<T>::of(result, call)};
    };
  }

 private:
  static MICONV_INLINE S inverse_root(S value) {
#if defined(__CUDA_ARCH__)
    if constexpr (std::is_same_v<S, float>) return rsqrtf(value);
#endif
    return 1 / std::sqrt(value);
  }
};

}  // namespace miconv
