// Where moments go when some workers take the tiles of each sample in turn, one sample after another.
#pragma once

#include "common/kernel.h"
#include "gpu/common/divisor.h"

namespace miconv {

// Unless the samples are kept apart, the batch counts as one.
struct TallyRows {
  Divisor sample_tiles, rows;  // a sample has a row for each worker, or for each tile if those are fewer

  explicit TallyRows(const Arguments& arguments)
      : sample_tiles(arguments.list("tally_rows")[0]), rows(arguments.list("tally_rows")[1]) {}

  // After a worker's last tile of a sample, the row that takes its moments. Otherwise -1.
  MICONV_INLINE int after(int tile) const {
    int within = sample_tiles.peel(tile);
    return within + rows.value < sample_tiles.value ? -1 : tile * rows.value + rows.peel(within);
  }
};

}  // namespace miconv
