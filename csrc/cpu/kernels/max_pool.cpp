// Max pooling and its gradient on the CPU. A thread takes whole planes.
#include "common/max_pool.h"

#include "cpu/rowwise.h"

namespace {

// Updates a row of running maxima from one row of inputs. It takes one tap (position in the window)
// at a time, so that the loop vectorises. STRIDE is the stride, or 0 to read it at run time.
template <int STRIDE, class T>
void offer_row(const PoolAxis& axis, const T* row, int row_place, T* best, int* places) {
  const i64 stride = STRIDE ? STRIDE : axis.stride;
  for (i64 tap = 0; tap < axis.size; ++tap) {
    const i64 shift = tap * axis.dilation - axis.padding;
    const i64 first = std::max<i64>(ceil_div(-shift, stride), 0);
    const i64 last = std::min(ceil_div(axis.inputs - shift, stride), axis.outputs);
    const int first_place = row_place + shift;
#pragma omp simd
    for (i64 i = first; i < last; ++i) {
      const T value = row[i * stride + shift], old = best[i];
      const int place = places[i];
      const bool leads = takes_lead(value, old, place);
      best[i] = leads ? value : old;
      places[i] = leads ? first_place + int(i) * int(stride) : place;
    }
  }
}

template <class T>
void forward(const MaxPoolParams& p, i64 plane) {
  const PoolAxis &rows = p.rows, &columns = p.columns;
  const i64 inputs = rows.inputs * columns.inputs, outputs = rows.outputs * columns.outputs;
  const SpareRows<T> spare(2, std::max(inputs, outputs));
  const T* x = read_row(spare[0], p.large, p.dtype, plane * inputs, inputs);
  const auto offer = columns.stride == 1   ? offer_row<1, T>
                     : columns.stride == 2 ? offer_row<2, T>
                                           : offer_row<0, T>;
  int* places = p.places + plane * outputs;
  write_row(spare[1], p.small, p.dtype, plane * outputs, outputs, 1, [&](T* y) {
    std::fill_n(y, outputs, -INFINITY);
    std::fill_n(places, outputs, -1);
    for (i64 tap = 0; tap < rows.size; ++tap) {
      for (i64 i = 0; i < rows.outputs; ++i) {
        const i64 row = i * rows.stride - rows.padding + tap * rows.dilation;
        if (row < 0 || row >= rows.inputs) continue;
        const i64 from = row * columns.inputs, to = i * columns.outputs;
        offer(columns, x + from, from, y + to, places + to);
      }
    }
  });
}

template <class T>
void backward(const MaxPoolParams& p, i64 plane) {
  const i64 inputs = p.rows.inputs * p.columns.inputs, outputs = p.rows.outputs * p.columns.outputs;
  const SpareRows<T> spare(2, std::max(inputs, outputs));
  const T* dy = read_row(spare[0], p.small, p.dtype, plane * outputs, outputs);
  const int* places = p.places + plane * outputs;
  write_row(spare[1], p.large, p.dtype, plane * inputs, inputs, 1, [&](T* dx) {
    std::fill_n(dx, inputs, T(0));
    for (i64 i = 0; i < outputs; ++i) {
      if (places[i] >= 0) dx[places[i]] += dy[i];
    }
  });
}

void for_each_plane(const MaxPoolParams& p, void (*body)(const MaxPoolParams&, i64)) {
  parallel_for(p.planes, p.rows.inputs * p.columns.inputs, [&](i64 first, i64 last) {
    for (i64 plane = first; plane < last; ++plane) body(p, plane);
  });
}

}  // namespace

MF_EXPORT(max_pool)(const MaxPoolParams& p) {
  for_each_plane(p, p.dtype == kF64 ? forward<double> : forward<float>);
}

MF_EXPORT(max_pool_grad)(const MaxPoolParams& p) {
  for_each_plane(p, p.dtype == kF64 ? backward<double> : backward<float>);
}
