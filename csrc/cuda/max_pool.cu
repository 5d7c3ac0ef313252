// Max pooling and its gradient on a GPU. A thread writes the same position in each of several
// planes, so that they share the index arithmetic.
#include "common/max_pool.h"
#include "cuda/kernel.cuh"

constexpr int kPoolPlanes = 4;

template <class Index, bool CHANNELS_LAST>
struct Position {
  // Memory is [samples, place, interleaved]. If too few planes are left, the last one repeats.
  Index samples[kPoolPlanes], channels[kPoolPlanes], interleaved;
  int place, row, column;
  bool exists;

  MF_INLINE Position(const MaxPoolParams& p, int height, int width) {
    interleaved = CHANNELS_LAST ? p.interleaved : 1;
    const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, area = height * width;
    const Index lanes = (interleaved + kPoolPlanes - 1) / kPoolPlanes;  // threads at one place
    const Index first = thread / lanes / area * (CHANNELS_LAST ? 1 : kPoolPlanes);
    place = thread / lanes % area, row = u32(place) / width, column = place - row * width;
    exists = first * interleaved < p.planes;
    MF_FOR_EACH(k, kPoolPlanes) {
      samples[k] = CHANNELS_LAST ? first : math::minimum<Index>(first + k, p.planes - 1);
      channels[k] = math::minimum<Index>(thread % lanes + k * lanes, interleaved - 1);
    }
  }

  // The offset of a place in this thread's k-th plane, in a tensor whose planes have this area.
  MF_INLINE Index offset(int k, int area, int place) const {
    return (samples[k] * area + place) * interleaved + channels[k];
  }
};

template <class Stored, class Index, bool CHANNELS_LAST>
__global__ void max_pool(MF_PARAMS(MaxPoolParams) p) {
  enter_kernel();
  using T = Compute<Stored>;
  const PoolAxis &rows = p.rows, &columns = p.columns;
  const Position<Index, CHANNELS_LAST> at(p, rows.outputs, columns.outputs);
  if (!at.exists) return;
  const int height = rows.inputs, width = columns.inputs;
  const int top = at.row * rows.stride - rows.padding;
  const int left = at.column * columns.stride - columns.padding;
  T best[kPoolPlanes];
  int winners[kPoolPlanes];
  MF_FOR_EACH(k, kPoolPlanes) best[k] = bit_cast<float>(0xff800000), winners[k] = -1;  // -infinity
  for (int i = 0; i < int(rows.size); ++i) {
    for (int j = 0; j < int(columns.size); ++j) {
      const int row = top + i * int(rows.dilation), column = left + j * int(columns.dilation);
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      const int place = row * width + column;
      MF_FOR_EACH(k, kPoolPlanes) {
        const Index from = at.offset(k, height * width, place);
        const T value = convert<T>(static_cast<const Stored*>(p.large)[from]);
        if (takes_lead(value, best[k], winners[k])) best[k] = value, winners[k] = place;
      }
    }
  }
  MF_FOR_EACH(k, kPoolPlanes) {
    const Index to = at.offset(k, rows.outputs * columns.outputs, at.place);
    static_cast<Stored*>(p.small)[to] = convert<Stored>(best[k]);
    p.places[to] = winners[k];
  }
}

// The outputs [first, last] along an axis whose windows span an input.
struct Spanning {
  int first, last;

  MF_INLINE Spanning(const PoolAxis& axis, int input) {
    const int padded = input + axis.padding, span = axis.dilation * (axis.size - 1) + 1;
    first = padded < span ? 0 : u32(padded - span) / u32(axis.stride) + 1;
    last = math::minimum<int>(u32(padded) / u32(axis.stride), axis.outputs - 1);
  }
};

// Each input element looks through the windows that cover it, and sums the gradients of those whose
// maximum it was. This needs no atomics, so the result is deterministic.
template <class Stored, class Index, bool CHANNELS_LAST>
__global__ void max_pool_grad(MF_PARAMS(MaxPoolParams) p) {
  enter_kernel();
  using T = Compute<Stored>;
  const Position<Index, CHANNELS_LAST> at(p, p.rows.inputs, p.columns.inputs);
  if (!at.exists) return;
  const Spanning rows(p.rows, at.row), columns(p.columns, at.column);
  const int width = p.columns.outputs, area = p.rows.outputs * width;
  T totals[kPoolPlanes] = {};
  for (int row = rows.first; row <= rows.last; ++row) {
    for (int column = columns.first; column <= columns.last; ++column) {
      MF_FOR_EACH(k, kPoolPlanes) {
        const Index from = at.offset(k, area, row * width + column);
        const T dy = convert<T>(static_cast<const Stored*>(p.small)[from]);
        totals[k] += p.places[from] == at.place ? dy : 0;
      }
    }
  }
  MF_FOR_EACH(k, kPoolPlanes) {
    const Index to = at.offset(k, p.rows.inputs * p.columns.inputs, at.place);
    static_cast<Stored*>(p.large)[to] = convert<Stored>(totals[k]);
  }
}
