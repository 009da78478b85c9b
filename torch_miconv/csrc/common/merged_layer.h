// One of the layers that a merged kernel computes. solvers/merged/base.py writes what is read here.
#pragma once

#include "common/epilogue.h"

namespace miconv::merged {

using T = MICONV_ELEMENT;

// Its arguments have a prefix. A call has room for one layer's scalars only, so they are among these too.
class LayerArguments {
 public:
  LayerArguments(const Arguments& all, const std::string& prefix)
      : epilogue_(Arguments(own(all, prefix))), weights_(all.view(prefix + "weights")) {
    if (all.has(prefix + "scalars")) {
      const std::vector<int64_t>& bits = all.list(prefix + "scalars");
      std::copy_n(bits.begin(), std::min(bits.size(), std::size(scalars_)), scalars_);
    }
  }

  const T* weights(const Call& call) const { return weights_.data<T>(call); }

  Epilogue<float> epilogue(Call call) const {
    std::memcpy(call.scalars, scalars_, sizeof scalars_);
    return epilogue_.bind<float>(call);
  }

 private:
  static Arguments::Values own(const Arguments& all, const std::string& prefix) {
    Arguments::Values values;
    for (const char* name : {"bias", "scale", "shift", "mean", "variance", "residual", "activation"})
      if (all.has(prefix + name)) values[name] = all.list(prefix + name);
    return values;
  }

  EpilogueArguments epilogue_;
  View weights_;
  int64_t scalars_[kMaxScalars] = {};
};

}  // namespace miconv::merged
