// A large result is often fresh from the system, and its first touch then costs a fault per page: more than a
// memory-bound kernel's own time. With huge pages there are 512 times fewer.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace miconv {

// Mere advice, which the system is free to ignore.
inline void prefer_huge_pages(const void* data, int64_t bytes) {
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePageBytes - 1) & -kHugePageBytes,
                  end = (address + bytes) & -kHugePageBytes;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace miconv
