// Two small fully connected layers with their activations, a block for each sample. See passes/gate.py.
#include "common/activation.h"
#include "gpu/common/runtime.h"

namespace miconv {
namespace {

constexpr int kThreads = 1024, kMostChannels = 4096, kMostHidden = 1024;  // the latter two as in gate.py
constexpr int kRows = 4, kColumns = 4;  // of the weights in a round of loads

template <class T>
struct Layer {
  const T *weight, *bias;  // contiguous; the latter may be null
  int rows, columns;
  int team;  // neighbouring threads that share a row: a power of two, up to 32
  ActivationFunction<float> activation;

  // Leaves each row's sum in `sums`. All threads of a warp make the same rounds, for the shuffles.
  MICONV_INLINE void multiply(const float* input, float* sums) const {
    const int lane = threadIdx.x & (team - 1), teams = kThreads / team, own = threadIdx.x / team;
    for (int first = 0; first < rows; first += kRows * teams) {
      float totals[kRows] = {};
      for (int column = lane; column < columns; column += kColumns * team) {
        T values[kRows][kColumns];
#pragma unroll
        for (int i = 0; i < kRows * kColumns; ++i) {
          const int row = first + i / kColumns * teams + own, at = column + i % kColumns * team;
          values[i / kColumns][i % kColumns] = row < rows && at < columns ? weight[row * columns + at] : T{};
        }
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          const float x = column + j * team < columns ? input[column + j * team] : 0.f;
#pragma unroll
          for (int i = 0; i < kRows; ++i) totals[i] += widen(values[i][j]) * x;
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        for (int mask = team / 2; mask > 0; mask /= 2) totals[i] += shuffle_xor(totals[i], mask);
        if (const int row = first + i * teams + own; lane == 0 && row < rows) sums[row] = totals[i];
      }
    }
  }
};

template <class T>
struct Gate {
  const T* x;
  int64_t sample_stride;  // of x
  T* result;
  Layer<T> layers[2];
};

template <class T>
__global__ void __launch_bounds__(kThreads) gate_layers(const Gate<T> job) {
  __shared__ float wide[kMostChannels], hidden[kMostHidden];
  const int channels = job.layers[0].columns;
  await_previous_kernel();
  for (int c = threadIdx.x; c < channels; c += kThreads)
    wide[c] = widen(job.x[blockIdx.x * job.sample_stride + c]);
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
    Gate<T> job{x.data<T>(call), x.stride[0], result.data<T>(call), {}};
    for (int i = 0; i < 2; ++i) {
      const int columns = int(weights[i].size[1]);
      int team = 1;
      while (team < 32 && team * kColumns < columns) team *= 2;
      const double* own = call.scalars + 3 * i;
      job.layers[i] = {weights[i].data<T>(call),
                       biases[i].data<T>(call),
                       int(weights[i].size[0]),
                       columns,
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
