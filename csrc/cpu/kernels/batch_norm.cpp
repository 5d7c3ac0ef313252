// Batch norm in training and its gradient, by the formulas in common/batch_norm.h. A thread takes
// whole channels and makes several passes over each, so the later passes find the data in cache.
#include "common/batch_norm.h"

#include "cpu/rowwise.h"

namespace {

constexpr i64 kRunLength = 2048;

// A run of neighbouring elements of one channel. It has the same offset in each large tensor.
template <class T>
struct Run {
  i64 dtype, first, count;

  const T* read(T* spare, const void* data) const {
    return read_row(spare, data, dtype, first, count);
  }

  // Stores value(i) for each element i.
  template <class Value>
  void write(T* spare, void* data, const Value& value) const {
    write_row(spare, data, dtype, first, count, 1, [=, count = count](T* row) {
#pragma omp simd
      for (i64 i = 0; i < count; ++i) row[i] = value(i);
    });
  }
};

template <class T, class Body>
void for_each_run(const BatchNormOperands& of, i64 channel, const Body& body) {
  for (i64 sample = 0; sample < of.batch; ++sample) {
    const i64 plane = (sample * of.channels + channel) * of.length;
    for (i64 done = 0; done < of.length; done += kRunLength) {
      body(Run<T>{of.dtype, plane + done, std::min(kRunLength, of.length - done)});
    }
  }
}

template <class T>
T element_or(T neutral, const StridedRows& column, i64 channel) {
  return column.data ? *read(&neutral, column, channel, 1) : neutral;
}

template <class T>
void forward(const BatchNormParams& p, i64 channel, const SpareRows<T>& spare) {
  const BatchNormOperands& of = p.of;
  const double count = of.batch * of.length;
  // Summing distances from the first element keeps the sum accurate when the mean is large.
  const T origin = *read_row(spare[0], of.x, of.dtype, channel * of.length, 1);
  double total = 0, squares = 0;
  for_each_run<T>(of, channel, [&](Run<T> run) {
    const T* x = run.read(spare[0], of.x);
    total += sum_over<T>(run.count, [=](auto at) { return at(x) - origin; });
  });
  const T mean = statistic<T>(of, kBatchMean, channel) = origin + total / count;
  for_each_run<T>(of, channel, [&](Run<T> run) {
    const T* x = run.read(spare[0], of.x);
    squares += sum_over<T>(run.count, [=](auto at) { return (at(x) - mean) * (at(x) - mean); });
  });
  const T inv_std = 1 / sqrt(squares / count + real_of(p.epsilon));
  statistic<T>(of, kBatchVariance, channel) = squares / (count - 1);
  statistic<T>(of, kBatchInvStd, channel) = inv_std;

  const T scale = inv_std * element_or(T(1), of.weight, channel);
  const T bias = element_or(T(0), of.bias, channel), least = of.relu ? 0 : -INFINITY;
  for_each_run<T>(of, channel, [&](Run<T> run) {
    const T* x = run.read(spare[0], of.x);
    const auto write = [&](auto addend) {
      run.write(spare[1], of.y, [=](i64 i) {
        const T y = (x[i] - mean) * scale + addend(i);
        return y < least ? least : y;
      });
    };
    if (!p.residual) return write([=](i64) { return bias; });
    const T* residual = run.read(spare[2], p.residual);
    write([=](i64 i) { return bias + residual[i]; });
  });
}

template <class T>
void backward(const BatchNormGradParams& p, i64 channel, const SpareRows<T>& spare) {
  const BatchNormOperands& of = p.of;
  const T mean = statistic<T>(of, kBatchMean, channel);
  const T inv_std = statistic<T>(of, kBatchInvStd, channel);
  const T scale = inv_std * element_or(T(1), of.weight, channel);
  const T bias = element_or(T(0), of.bias, channel);
  const auto before_relu = [&](Run<T> run, const T* x) -> const T* {
    const T* dy = run.read(spare[1], p.dy);
    if (!of.relu) return dy;
    const auto where_positive = [&](auto y) {
      T* g = spare[1];
#pragma omp simd
      for (i64 i = 0; i < run.count; ++i) {
        const T passed = dy[i];  // loaded either way, or the loop would not vectorise
        g[i] = y(i) <= 0 ? 0 : passed;
      }
      return g;
    };
    if (!of.y) return where_positive([=](i64 i) { return (x[i] - mean) * scale + bias; });
    return where_positive([y = run.read(spare[2], of.y)](i64 i) { return y[i]; });
  };

  double d_bias = 0, d_weight = 0;
  for_each_run<T>(of, channel, [&](Run<T> run) {
    const T *x = run.read(spare[0], of.x), *g = before_relu(run, x);
    d_bias += sum_over<T>(run.count, [=](auto at) { return at(g); });
    d_weight += inv_std * sum_over<T>(run.count, [=](auto at) { return at(g) * (at(x) - mean); });
    if (p.d_residual) run.write(spare[2], p.d_residual, [=](i64 i) { return g[i]; });
  });
  commit(&d_bias, p.d_bias, channel, 1);
  commit(&d_weight, p.d_weight, channel, 1);
  if (!p.dx) return;
  const i64 count = of.batch * of.length;
  const T level = d_bias / count, slope = d_weight * inv_std / count;
  for_each_run<T>(of, channel, [&](Run<T> run) {
    const T* x = run.read(spare[0], of.x);
    const T* g = p.d_residual ? run.read(spare[1], p.d_residual) : before_relu(run, x);
    run.write(spare[2], p.dx,
              [=](i64 i) { return scale * (g[i] - level - (x[i] - mean) * slope); });
  });
}

// Calls body(channel, spare rows of the compute type).
template <class Body>
void for_each_channel(const BatchNormOperands& of, const Body& body) {
  with_real_type(of.dtype, [&](auto zero) {
    parallel_for(of.channels, of.batch * of.length, [&](i64 first, i64 last) {
      const SpareRows<decltype(zero)> spare(3, kRunLength);
      for (i64 channel = first; channel < last; ++channel) body(channel, spare);
    });
  });
}

void track(const TrackedLayer& layer) {
  const i64 channels = layer.channels;
  const double momentum = real_of(layer.momentum);
  const SpareRows<double> spare(2, channels);
  double *values = spare[0], *latest = spare[1];
  for (const BatchStatistic which : {kBatchMean, kBatchVariance}) {
    const StridedRows& running = layer.running[which];
    if (!running.data) continue;
    gather_row(values, running.data, running.dtype, 0, channels, running.stride);
    gather_row(latest, layer.statistics.data, layer.statistics.dtype, which * channels, channels);
    for (i64 i = 0; i < channels; ++i) values[i] += momentum * (latest[i] - values[i]);
    scatter_row(values, running.data, running.dtype, 0, channels, running.stride);
  }
  if (layer.counter) ++*layer.counter;
}

}  // namespace

MF_EXPORT(batch_norm)(const BatchNormParams& p) {
  for_each_channel(p.of, [&](i64 channel, const auto& spare) { forward(p, channel, spare); });
}

MF_EXPORT(batch_norm_grad)(const BatchNormGradParams& p) {
  for_each_channel(p.of, [&](i64 channel, const auto& spare) { backward(p, channel, spare); });
}

MF_EXPORT(track_statistics)(const TrackParams& p) { std::for_each_n(p.layers, p.count, track); }
