// The matrix product on AMX's tiles, which are squares of 16 vectors. A lane holds a float of C, or two
// bfloat16 terms of A or B. A row of A lies along the sum, and a row of B along the columns.
#pragma once

#include "cpu/amx_tiles.h"
#include "cpu/schedule.h"

namespace miconv {

static_assert(kLanes == 16 && kTermsAtOnce == 2 * kLanes, "define MICONV_AMX before any include");
constexpr int64_t kTileFloats = kLanes * kLanes, kPanelColumns = 2 * kLanes;

// Sets up the calling thread's tiles for as long as it lives.
class TileScope {
 public:
  TileScope() {
    TileConfig config{1, 0, {}, {}, {}};
    std::fill_n(config.row_bytes, 8, kVectorBytes);
    std::fill_n(config.rows, 8, kLanes);
    configure_tiles(config);
  }
  TileScope(const TileScope&) = delete;
  ~TileScope() { release_tiles(); }
};

// One or two tiles of rows by one or two of columns. Offsets are in floats.
struct TileProduct {
  const float* a[2];
  const int64_t* steps;  // from each a to its tiles
  int64_t depth;
  const float* b;  // whose tiles follow one another
  int64_t b_plane;

  // Stores whole tiles, kPanelColumns floats to a row.
  void multiply(int64_t row_tiles, int64_t column_tiles, float* c) const {
    if (row_tiles > 1) return column_tiles > 1 ? multiply<true, true>(c) : multiply<true, false>(c);
    column_tiles > 1 ? multiply<false, true>(c) : multiply<false, false>(c);
  }

 private:
  template <bool tall, bool wide>
  void multiply(float* c) const {
    const TileProduct p = *this;
    zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
    for (int64_t s = 0; s < p.depth; ++s) {
      load_tile<4>(p.a[0] + p.steps[s], kVectorBytes);
      load_tile<6>(p.b + s * kTileFloats, kVectorBytes);
      multiply_tiles<0, 4, 6>();
      if (wide) load_tile<7>(p.b + p.b_plane + s * kTileFloats, kVectorBytes), multiply_tiles<1, 4, 7>();
      if (tall) load_tile<5>(p.a[1] + p.steps[s], kVectorBytes), multiply_tiles<2, 5, 6>();
      if (tall && wide) multiply_tiles<3, 5, 7>();
    }
    store_tile<0>(c, 2 * kVectorBytes);
    if (wide) store_tile<1>(c + kLanes, 2 * kVectorBytes);
    if (tall) store_tile<2>(c + 2 * kTileFloats, 2 * kVectorBytes);
    if (tall && wide) store_tile<3>(c + 2 * kTileFloats + kLanes, 2 * kVectorBytes);
  }
};

// Adds rows of a product to earlier ones. Each product starts from zero, which blocks long sums.
inline void add_rows(float* total, const float* part, int64_t rows, int64_t vectors) {
  for (int64_t i = 0; i < rows * kPanelColumns; i += kPanelColumns) {
    for (int64_t at = i; at < i + vectors * kLanes; at += kLanes)
      store(total + at, load(total + at) + load(part + at));
  }
}

}  // namespace miconv
