// The small matrices between the passes. docs/gpu-kernels.md derives them.
//
// The layer has C inputs u, K outputs and the weights W, over M pixels. t is the gradient of the norm's
// result. Each block makes one row.
#pragma once

#include "common/channel_pass.h"
#include "gpu/merged/gram/products.h"

namespace miconv::gram {

struct AlgebraJob {
  int inputs, outputs, splits;
  double pixels;
  const Element* weights;
  float* partials;
  double* gram;  // [C, C + kExtraColumns], joined
  float* table;  // [K + 1, C]: W times the centered Gram matrix, and then the mean of u
  float *moments, *mean, *variance;
  const float* invstd;
  ChannelVector scale, scale_gradient, shift_gradient;
  float* coefficients;  // [K, 2]: the factor of the centered output in its own gradient, and the mean of t
  Element *weight_gradient, *scaled_weights, *feedback;
  float *gradient_bias, *feedback_bias;

  MICONV_INLINE bool has_column() const { return int(threadIdx.x) < inputs; }
  // Threads past the last column repeat it, and store nothing.
  MICONV_INLINE int column() const { return min(int(threadIdx.x), inputs - 1); }
  MICONV_INLINE int pitch() const { return inputs + kExtraColumns; }
  MICONV_INLINE float weight(int k, int c) const { return widen(weights[k * inputs + c]); }
  MICONV_INLINE float input_mean(int c) const { return table[outputs * inputs + c]; }
};

constexpr int kAlgebraThreads = 512, kMostShares = 32;

// The sum of `count` rows, each times its factor. All threads get all of it, in shared memory.
template <class E, class Factor>
MICONV_INLINE const double* combination(const E* first, int width, int pitch, int count, Factor factor) {
  using S = std::conditional_t<std::is_same_v<E, Element>, float, double>;
  constexpr int kWide = 16 / sizeof(E), kBatch = 8;
  __shared__ S parts[kAlgebraThreads * kWide];
  __shared__ double result[kMostChannels + kExtraColumns];
  const int vectors = width / kWide, shares = min(kAlgebraThreads / vectors, kMostShares);
  const int share = threadIdx.x / vectors, column = threadIdx.x % vectors * kWide;
  if (share < shares) {
    S sums[kWide] = {};
    for (int top = share; top < count; top += kBatch * shares) {
      Pack<E, kWide> values[kBatch];
      float factors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = min(top + i * shares, count - 1);
        values[i] = Pack<E, kWide>::of(first + row * pitch + column), factors[i] = factor(row);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kWide; ++i)
        if (top + i / kWide * shares < count)
          sums[i % kWide] += S(factors[i / kWide]) * widen(values[i / kWide].at[i % kWide]);
    }
#pragma unroll
    for (int i = 0; i < kWide; ++i) parts[share * width + column + i] = sums[i];
  }
  __syncthreads();
  if (int(threadIdx.x) < width) {
    double sum = 0;
    for (int i = 0; i < shares; ++i) sum += parts[i * width + threadIdx.x];
    result[threadIdx.x] = sum;
  }
  __syncthreads();
  return result;
}

// This block's row of the products, of which there are `rows`. Its plain sum follows the last column.
MICONV_INLINE const double* joined(const AlgebraJob& job, int rows) {
  return combination(job.partials + blockIdx.x * job.pitch(), job.pitch(), rows * job.pitch(), job.splits,
                     [](int) { return 1.f; });
}

MICONV_INLINE double sum_of_threads(double value) {
  __shared__ double warps[kAlgebraThreads / 32];
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) value += shuffle_xor(value, mask);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[threadIdx.x % (kAlgebraThreads / 32)];
#pragma unroll
  for (int mask = 1; mask < kAlgebraThreads / 32; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

MICONV_INLINE double sum_of_columns(const AlgebraJob& job, double value) {
  return sum_of_threads(job.has_column() ? value : 0);
}

__global__ void __launch_bounds__(kAlgebraThreads, 2) gram_join(const AlgebraJob job) {
  await_previous_kernel();
  const double* sums = joined(job, job.inputs);
  if (int(threadIdx.x) <= job.inputs) job.gram[blockIdx.x * job.pitch() + threadIdx.x] = sums[threadIdx.x];
  if (threadIdx.x == 0)
    job.table[job.outputs * job.inputs + blockIdx.x] = float(sums[job.inputs] / job.pixels);
}

// The moments of output k.
__global__ void __launch_bounds__(kAlgebraThreads, 2) gram_moments(const AlgebraJob job) {
  const int k = blockIdx.x, c = job.column();
  await_previous_kernel();
  const double weight = job.weight(k, c), total = job.gram[c * job.pitch() + job.inputs];
  const double product =
      combination(job.gram, job.inputs, job.pitch(), job.inputs, [&](int j) { return job.weight(k, j); })[c];
  const double mean = sum_of_columns(job, weight * total) / job.pixels, centered = product - mean * total;
  double squares = sum_of_columns(job, weight * centered);
  if (job.has_column()) job.table[k * job.inputs + c] = float(centered);
  if (threadIdx.x > 0) return;
  squares = squares < 0 ? 0 : squares;
  job.moments[k] = float(job.pixels);
  job.moments[job.outputs + k] = job.mean[k] = float(mean);
  job.moments[2 * job.outputs + k] = float(squares);
  job.variance[k] = float(squares / job.pixels);
}

// The gradients of output k's parameters.
__global__ void __launch_bounds__(kAlgebraThreads, 2) gram_gradients(const AlgebraJob job) {
  const int k = blockIdx.x, c = job.column();
  await_previous_kernel();
  const float weight = job.weight(k, c), invstd = job.invstd[k], scale = job.scale.at(k, 1.f);
  const float input_mean = job.input_mean(c), spread = job.table[k * job.inputs + c];
  const double* sums = joined(job, job.outputs);
  const double total = sums[job.inputs], centered = sums[c] - total * input_mean,
               slope = double(scale) * invstd;
  const double weighted = sum_of_columns(job, weight * centered) * invstd;
  const double factor = -slope * weighted * invstd / job.pixels;
  if (job.has_column()) {
    job.weight_gradient[k * job.inputs + c] = narrow<Element>(float(slope * centered + factor * spread));
    job.scaled_weights[k * job.inputs + c] = narrow<Element>(float(slope * weight));
  }
  if (threadIdx.x > 0) return;
  assign(job.scale_gradient, k, float(weighted)), assign(job.shift_gradient, k, float(total));
  job.coefficients[2 * k] = float(factor), job.coefficients[2 * k + 1] = float(total / job.pixels);
}

// How input i's gradient depends on u. The biases are those of the rounded matrices, so that means cancel.
__global__ void __launch_bounds__(kAlgebraThreads) gram_feedback(const AlgebraJob job) {
  const int i = blockIdx.x, c = job.column();
  await_previous_kernel();
  const float input_mean = job.input_mean(c);
  double constant = 0;
  for (int k = threadIdx.x; k < job.outputs; k += kAlgebraThreads)
    constant += double(job.coefficients[2 * k + 1]) * widen(job.scaled_weights[k * job.inputs + i]);
  const auto factor = [&](int k) { return job.weight(k, i) * job.coefficients[2 * k]; };
  const Element rounded =
      narrow<Element>(float(combination(job.weights, job.inputs, job.inputs, job.outputs, factor)[c]));
  const double offset = sum_of_columns(job, double(widen(rounded)) * input_mean);
  constant = sum_of_threads(constant);
  if (job.has_column()) job.feedback[i * job.inputs + c] = rounded;
  if (threadIdx.x == 0) job.feedback_bias[i] = float(-offset), job.gradient_bias[i] = float(-constant);
}

template <void (*kKernel)(AlgebraJob), bool kByOutput>
Step algebra(const Arguments& arguments) {
  std::vector<View> views;
  for (const char* name : {"weights", "partials", "gram", "table", "moments", "mean", "variance", "invstd",
                           "scale", "scale_gradient", "shift_gradient", "coefficients", "weight_gradient",
                           "scaled_weights", "feedback", "gradient_bias", "feedback_bias"})
    views.push_back(arguments.view(name));
  const int outputs = int(views[0].size[0]), inputs = int(views[0].size[1]), splits = int(views[1].size[0]);
  const double pixels = double(arguments.integer("pixels"));
  const Grid grid{dim3(kByOutput ? outputs : inputs), dim3(kAlgebraThreads)};
  return [=](const Call& call) {
    const auto floats = [&](int i) { return views[i].data<float>(call); };
    const auto elements = [&](int i) { return views[i].data<Element>(call); };
    const auto vector = [&](int i) { return channel_vector(views[i], call); };
    launch(call, kKernel, grid, {inputs,
                                 outputs,
                                 splits,
                                 pixels,
                                 elements(0),
                                 floats(1),
                                 views[2].data<double>(call),
                                 floats(3),
                                 floats(4),
                                 floats(5),
                                 floats(6),
                                 floats(7),
                                 vector(8),
                                 vector(9),
                                 vector(10),
                                 floats(11),
                                 elements(12),
                                 elements(13),
                                 elements(14),
                                 floats(15),
                                 floats(16)});
  };
}

}  // namespace miconv::gram
