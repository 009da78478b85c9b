// AMX's tile registers and the instructions on them, or with MICONV_STAND_IN the same in plain C++.
#pragma once

#include "common/element.h"

namespace miconv {

// The operand of ldtilecfg.
struct alignas(64) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileConfig) == 64);

#if !defined(MICONV_STAND_IN)

// GCC's intrinsics take only literal register numbers, and hide from it what memory they touch.
MICONV_INLINE void configure_tiles(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }

MICONV_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int tile>
MICONV_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(tile));
}

template <int tile>
MICONV_INLINE void load_tile(const void* from, int64_t pitch_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(pitch_bytes), "i"(tile) : "memory");
}

template <int tile>
MICONV_INLINE void store_tile(void* to, int64_t pitch_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(pitch_bytes), "i"(tile) : "memory");
}

template <int c, int a, int b>
MICONV_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(c), "i"(a), "i"(b));
}

#else

struct TileFile {
  TileConfig config;
  char data[8][16][64];

  // A tile that is not configured faults, as on the processor.
  int rows(int tile) const {
    if (config.palette != 1 || !config.rows[tile]) __builtin_trap();
    return config.rows[tile];
  }

  template <class T>
  T at(int tile, int row, int column) const {
    T value;
    memcpy(&value, data[tile][row] + column * sizeof value, sizeof value);
    return value;
  }
};
inline thread_local TileFile tile_file;

inline void configure_tiles(const TileConfig& config) { tile_file = {config, {}}; }

inline void release_tiles() { tile_file = {}; }

template <int tile>
void zero_tile() {
  memset(tile_file.data[tile], 0, tile_file.rows(tile) * 64);
}

template <int tile>
void load_tile(const void* from, int64_t pitch_bytes) {
  for (int i = 0; i < tile_file.rows(tile); ++i)
    memcpy(tile_file.data[tile][i], static_cast<const char*>(from) + i * pitch_bytes,
           tile_file.config.row_bytes[tile]);
}

template <int tile>
void store_tile(void* to, int64_t pitch_bytes) {
  for (int i = 0; i < tile_file.rows(tile); ++i)
    memcpy(static_cast<char*>(to) + i * pitch_bytes, tile_file.data[tile][i],
           tile_file.config.row_bytes[tile]);
}

// c[i][j] += sum over s of a[i][s] * b[s / 2][2 * j + s % 2]
template <int c, int a, int b>
void multiply_tiles() {
  TileFile& file = tile_file;
  const uint16_t* bytes = file.config.row_bytes;
  if (file.rows(c) != file.rows(a) || bytes[a] != 4 * file.rows(b) || bytes[c] != bytes[b]) __builtin_trap();
  for (int i = 0; i < file.rows(c); ++i) {
    for (int j = 0; j < bytes[c] / 4; ++j) {
      float sum = file.at<float>(c, i, j);
      for (int s = 0; s < bytes[a] / 2; ++s)
        sum += widen(file.at<BFloat16>(a, i, s)) * widen(file.at<BFloat16>(b, s / 2, 2 * j + s % 2));
      memcpy(file.data[c][i] + j * sizeof sum, &sum, sizeof sum);
    }
  }
}

#endif

}  // namespace miconv
