// Launching kernels on CUDA and HIP. What differs between the vendors stands here; hipify renames the rest.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <memory>

#include "common/kernel.h"

namespace miconv {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // or PyTorch's next launch would report it again
  throw std::runtime_error(std::string("torch_miconv: GPU error: ") + cudaGetErrorString(status));
}

// Makes the call's GPU current in this thread for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(const Call& call) : device_(call.device) {
    check(cudaGetDevice(&previous_));
    check(cudaSetDevice(device_));  // even when equal: it gives a new thread its driver context
  }
  ~DeviceScope() {
    if (previous_ != device_) (void)cudaSetDevice(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;

 private:
  int device_, previous_;
};

#if defined(__CUDA_ARCH_LIST__) && __CUDA_ARCH_LIST__ >= 900
#define MICONV_OVERLAPPED_LAUNCH 1
#endif

// The largest kernels gain speed by spilling a few registers, mostly to fit one more block on a
// multiprocessor. Only on Hopper has that been measured.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr bool kMaySpill = true;
#else
constexpr bool kMaySpill = false;
#endif

// Every kernel calls this before it touches global memory. On Hopper and later a kernel may start while the
// one before it drains; this waits for that one's results, and lets the next one start in turn.
MICONV_INLINE void await_previous_kernel() {
#if defined(MICONV_OVERLAPPED_LAUNCH) && defined(__CUDA_ARCH__)
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Keeps AMD's compiler from moving the work on `value` across this point. It otherwise computes addresses
// early and sums late, and runs out of registers to hold them.
template <class T>
MICONV_INLINE void pin_on_amd(T& value) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(value));
#endif
}

// `value` from the lane whose index differs by `mask` in a group of 32, whatever the wave size.
template <class T>
MICONV_INLINE T shuffle_xor(T value, int mask) {
#if defined(__HIP__)
  return __shfl_xor(value, mask, 32);
#else
  return __shfl_xor_sync(0xffffffff, value, mask);
#endif
}

struct Grid {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
  bool overlaps = true;  // whether the kernel may start while the one before it drains
};

// Enough blocks for a grid-stride loop over `count` items.
inline Grid grid_for(int64_t count, int threads) {
  return {dim3(unsigned(std::min<int64_t>(ceil_div(count, threads), 1 << 20))), dim3(threads)};
}

// A kernel needs leave, once on each GPU, for more than 48 KiB of shared memory.
class SharedMemoryPermit {
 public:
  template <class Parameters>
  void obtain(const Call& call, void (*kernel)(Parameters), int shared_bytes) const {
    if (*device_ == call.device) return;
    const DeviceScope scope(call);
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    *device_ = call.device;
  }

 private:
  std::shared_ptr<std::atomic<int>> device_ = std::make_shared<std::atomic<int>>(-1);
};

template <class Parameters>
void launch(const Call& call, void (*kernel)(Parameters), const Grid& grid, const Parameters& parameters) {
  const DeviceScope scope(call);
  const auto stream = static_cast<cudaStream_t>(call.stream);
#if defined(MICONV_OVERLAPPED_LAUNCH)
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = grid.overlaps;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, stream, &overlap, 1};
  check(cudaLaunchKernelEx(&config, kernel, parameters));
#else
  void* arguments[] = {const_cast<Parameters*>(&parameters)};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid.blocks, grid.threads, arguments,
                         grid.shared_bytes, stream));
#endif
}

}  // namespace miconv
