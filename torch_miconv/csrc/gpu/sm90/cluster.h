// Adds the parts of a split tile within a cluster of thread blocks, always in the same order.
#pragma once

#include "gpu/common/divisor.h"
#include "gpu/common/runtime.h"
#include "gpu/sm90/shared.h"

namespace miconv::sm90 {

// The blocks take the warps' rows in turn. A warp sends its sums to the one that has its rows, where they
// land in the ring. Threads that do not multiply must exit, since the cluster's barrier counts all others.
template <class Tile>
class ClusterJoin {
  static constexpr int kQuads = sizeof(typename Tile::Sums) / 16, kWarpBytes = kQuads * 32 * 16;

 public:
  static int bytes(int blocks) {
    return ceil_div(Tile::kTeamThreads / 32, blocks) * (blocks - 1) * kWarpBytes;
  }

  MICONV_INLINE ClusterJoin(const Divisor& blocks, int warp) : others_(blocks.value - 1), slot_(warp) {
    int block = blockIdx.x;
    rank_ = blocks.peel(block);
    owner_ = blocks.peel(slot_);
  }

  MICONV_INLINE bool owns_rows() const { return rank_ == owner_; }

  MICONV_INLINE void send(const typename Tile::Sums& sums, uint32_t ring) const {
    uint32_t at = first_part(ring) + (rank_ - (rank_ > owner_)) * kWarpBytes;
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(owner_));
    await_idle_rings();
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(at + 512 * i), "f"(sums[4 * i]),
                   "f"(sums[4 * i + 1]), "f"(sums[4 * i + 2]), "f"(sums[4 * i + 3])
                   : "memory");
    await_parts();
  }

  MICONV_INLINE void receive(typename Tile::Sums& sums, uint32_t ring) const {
    uint32_t at = first_part(ring);
    int left = others_;
    await_idle_rings();
    await_parts();
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float4 part = shared_at<float4>(at + 512 * i);
        float* four = sums + 4 * i;
        four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
      }
      at += kWarpBytes;
    } while (--left);
  }

 private:
  MICONV_INLINE uint32_t first_part(uint32_t ring) const {
    return ring + slot_ * others_ * kWarpBytes + threadIdx.x % 32 * 16;
  }
  static MICONV_INLINE void await_idle_rings() {
    asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
  }
  static MICONV_INLINE void await_parts() {
    asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
  }

  int others_, slot_, rank_, owner_;
};

// As `launch`, with that many neighbouring thread blocks to a cluster.
template <class Parameters>
void launch_clusters(const Call& call, void (*kernel)(Parameters), const Grid& grid, int blocks,
                     const Parameters& parameters) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = grid.overlaps;
  attributes[1].val.clusterDim = {unsigned(blocks), 1, 1};
  const auto stream = static_cast<cudaStream_t>(call.stream);
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, stream, attributes, 2};
  check(cudaLaunchKernelEx(&config, kernel, parameters));
}

}  // namespace miconv::sm90
