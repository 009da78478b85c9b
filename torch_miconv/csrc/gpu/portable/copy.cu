// Copies between tensors of any strides. It moves bits, in accesses of 2 to 16 bytes.
#include "gpu/common/divisor.h"
#include "gpu/common/runtime.h"

namespace miconv {
namespace {

constexpr int kThreads = 256, kPerThread = 4, kAxes = 5;

// The axes are the destination's, slowest first, and count accesses. Along each, it has every one of the
// source's `repeats` times.
struct Copy {
  const void* source;
  void* destination;
  Divisor size[kAxes], repeats[kAxes];
  int64_t source_stride[kAxes], destination_stride[kAxes];
  int count;
};

template <class Bits>
__global__ void __launch_bounds__(kThreads) copy_strided(const Copy job) {
  const int first = blockIdx.x * kThreads * kPerThread + threadIdx.x;
  int64_t from[kPerThread] = {}, to[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    int index = min(first + i * kThreads, job.count - 1);
#pragma unroll
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const int at = axis ? job.size[axis].peel(index) : index;
      from[i] += job.repeats[axis].quotient(at) * job.source_stride[axis];
      to[i] += at * job.destination_stride[axis];
    }
  }
  await_previous_kernel();
  Bits values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) values[i] = static_cast<const Bits*>(job.source)[from[i]];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i)
    if (first + i * kThreads < job.count) static_cast<Bits*>(job.destination)[to[i]] = values[i];
}

Step copy(const Arguments& arguments) {
  Copy prepared{};
  prepared.count = 1;
  for (int axis = 0; axis < kAxes; ++axis) {
    prepared.size[axis] = Divisor(arguments.list("sizes")[axis]);
    prepared.repeats[axis] = Divisor(arguments.list("repeats")[axis]);
    prepared.source_stride[axis] = arguments.list("source_strides")[axis];
    prepared.destination_stride[axis] = arguments.list("destination_strides")[axis];
    prepared.count *= prepared.size[axis].value;
  }
  const int64_t bytes = arguments.integer("access_bytes");
  void (*kernel)(Copy) = copy_strided<uint4>;
  if (bytes == 8) kernel = copy_strided<uint64_t>;
  if (bytes == 4) kernel = copy_strided<uint32_t>;
  if (bytes == 2) kernel = copy_strided<uint16_t>;
  const Grid grid{dim3(ceil_div(prepared.count, kThreads * kPerThread)), dim3(kThreads)};
  return
      [=, source = arguments.view("source"), destination = arguments.view("destination")](const Call& call) {
        Copy job = prepared;
        job.source = source.data(call), job.destination = destination.data(call);
        launch(call, kernel, grid, job);
      };
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { kernels["copy"] = miconv::copy; }
