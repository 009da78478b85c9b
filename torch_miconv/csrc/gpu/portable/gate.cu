// Two small fully connected layers with their activations, a block for each sample. See passes/gate.py.
#include "common/activation.h"
#include "gpu/common/pack.h"
#include "gpu/common/runtime.h"

namespace miconv {
namespace {

constexpr int kThreads = 1024, kMostChannels = 4096, kMostHidden = 1024;  // the latter two as in gate.py
constexpr int kRows = 2, kVectors = 2;  // of the weights in a round of loads

template <class T>
struct Layer {
  const T *weight, *bias;  // contiguous; the latter may be null
  int rows, columns;
  int lanes;  // of a vector: a power of two, up to 16 bytes
  int team;   // neighbouring threads that share a row: a power of two, up to 32
  ActivationFunction<float> activation;

  // Leaves each row's sum in `sums`. All threads of a warp make the same rounds, for the shuffles.
  template <int kLanes = 16 / sizeof(T)>
  MICONV_INLINE void multiply(const float* input, float* sums) const {
    if constexpr (kLanes > 1) {
      if (lanes < kLanes) return multiply<kLanes / 2>(input, sums);
    }
    const int member = threadIdx.x & (team - 1), teams = kThreads / team, own = threadIdx.x / team;
    const int step = team * kLanes;
#pragma unroll 1
    for (int first = 0; first < rows; first += kRows * teams) {
      float totals[kRows] = {};
#pragma unroll 1
      for (int column = member * kLanes; column < columns; column += kVectors * step) {
        Pack<T, kLanes> values[kRows][kVectors];
#pragma unroll
        for (int i = 0; i < kRows * kVectors; ++i) {  // past an end it reads the last again, for nothing
          const int row = min(first + i / kVectors * teams + own, rows - 1);
          const int at = min(column + i % kVectors * step, columns - kLanes);
          values[i / kVectors][i % kVectors] = Pack<T, kLanes>::of(weight + row * columns + at);
        }
#pragma unroll
        for (int j = 0; j < kVectors; ++j) {
          if (column + j * step >= columns) continue;
          const Pack<float, kLanes> x = Pack<float, kLanes>::of(input + column + j * step);
#pragma unroll
          for (int i = 0; i < kRows * kLanes; ++i)
            totals[i / kLanes] += widen(values[i / kLanes][j].at[i % kLanes]) * x.at[i % kLanes];
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        for (int mask = team / 2; mask > 0; mask /= 2) totals[i] += shuffle_xor(totals[i], mask);
        if (const int row = first + i * teams + own; member == 0 && row < rows) sums[row] = totals[i];
      }
    }
  }
};

template <class T>
struct Gate {
  const T* x;
  T* result;
  Layer<T> layers[2];
};

template <class T>
__global__ void __launch_bounds__(kThreads) gate_layers(const Gate<T> job) {
  __shared__ float4 rooms[(kMostChannels + kMostHidden) / 4];
  float *const wide = reinterpret_cast<float*>(rooms), *const hidden = wide + kMostChannels;
  const int channels = job.layers[0].columns;
  await_previous_kernel();
  for (int c = threadIdx.x; c < channels; c += kThreads)
    wide[c] = widen(job.x[int64_t(blockIdx.x) * channels + c]);
#pragma unroll 1
  for (int index = 0; index < 2; ++index) {
    const Layer<T> layer = index ? job.layers[1] : job.layers[0];
    float* sums = index ? wide : hidden;
    __syncthreads();
    layer.multiply(index ? hidden : wide, sums);
    __syncthreads();
    for (int row = threadIdx.x; row < layer.rows; row += kThreads) {
      const T y = narrow<T>(layer.activation(sums[row] + (layer.bias ? widen(layer.bias[row]) : 0.f)));
      sums[row] = widen(y);
      if (index) job.result[int64_t(blockIdx.x) * layer.rows + row] = y;
    }
  }
}

template <class T>
Step gate_of(const Arguments& arguments) {
  const View x = arguments.view("x"), result = arguments.view("result");
  const View weights[] = {arguments.view("first_weight"), arguments.view("second_weight")};
  const View biases[] = {arguments.view("first_bias"), arguments.view("second_bias")};
  return [=, modes = arguments.list("activations")](const Call& call) {
    Gate<T> job{x.data<T>(call), result.data<T>(call), {}};
    for (int i = 0; i < 2; ++i) {
      const int columns = int(weights[i].size[1]);
      const T* weight = weights[i].data<T>(call);
      int lanes = 16 / sizeof(T), team = 1;
      while (columns % lanes || reinterpret_cast<uintptr_t>(weight) / sizeof(T) % lanes) lanes /= 2;
      while (team < 32 && team * kVectors * lanes < columns) team *= 2;
      const double* own = call.scalars + 3 * i;
      job.layers[i] = {weight,
                       biases[i].data<T>(call),
                       int(weights[i].size[0]),
                       columns,
                       lanes,
                       team,
                       {Activation(modes[i]), float(own[0]), float(own[1]), float(own[2])}};
    }
    launch(call, gate_layers<T>, {dim3(unsigned(x.size[0])), dim3(kThreads)}, job);
  };
}

Step gate(const Arguments& arguments) {
  const DType dtype = arguments.view("x").dtype;
  if (dtype == DType::float32) return gate_of<float>(arguments);
  return dtype == DType::float16 ? gate_of<Half>(arguments) : gate_of<BFloat16>(arguments);
}

}  // namespace
}  // namespace miconv

MICONV_KERNELS(kernels) { kernels["gate"] = miconv::gate; }
