// Batch norm with the channels last: the tensors are matrices, and each channel is a column.
//
// A block takes a slab of columns, N for each of its blockDim.x threads, and passes over the rows
// twice: first to take two sums of each column, then to write the results. A tall slab is shared by
// several blocks, each with a piece of the rows, and the two passes are then two launches.
#include "common/batch_norm.h"
#include "cuda/rowwise.cuh"

constexpr int kSlabThreads = 512;  // the most in a block; a block is always whole warps
constexpr int kSlabRows = 4;       // the rows that a thread loads at once

template <class Stored, class Index, BatchNormPhase PHASE, int N>
struct Slab {
  using T = Compute<Stored>;
  using Row = Pack<T, N>;
  using Sums = Pack<T, 2 * N>;  // two for each column, side by side
  const BatchNormOperands& of;
  const Index rows = of.batch * of.length, width = of.channels;
  const Index column = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * N;

  MF_INLINE bool has(Index row) const { return row < rows && column < width; }
  MF_INLINE bool leads() const { return threadIdx.y == 0 && blockIdx.y == 0 && column < width; }

  // Returns zeros outside the matrix, or if `data` is null.
  MF_INLINE Row load(const void* data, Index row) const {
    Pack<Stored, N> loaded = {};
    if (data && has(row)) loaded = load_pack<Stored, N>(data, row * width + column);
    return convert_pack<T>(loaded);
  }

  MF_INLINE void store(void* data, Index row, const Row& values) const {
    if (data && has(row)) store_pack(data, row * width + column, convert_pack<Stored>(values));
  }

  MF_INLINE Row vector_or(T neutral, const StridedRows& vector) const {
    Row values;
    MF_FOR_EACH(i, N) values.at[i] = neutral;
    if (!vector.data || column >= width) return values;
    with_float_type(vector.dtype, [&](auto like) {
      MF_FOR_EACH(i, N) values.at[i] = convert<T>(*row_of<decltype(like)>(vector, column + i));
    });
    return values;
  }

  MF_INLINE Row statistics(BatchStatistic which) const {
    return column < width ? load_pack<T, N>(&statistic<T>(of, which, column), 0) : Row{};
  }

  // Calls use(row, fetch(row)) for this thread's rows, with several fetches in flight. The second
  // pass goes upwards, to start on what the first has left in the caches.
  template <bool UPWARDS, class Fetch, class Use>
  MF_INLINE void for_each_row(Fetch fetch, Use use) const {
    const Index height = blockDim.y * kSlabRows, tiles = (rows + height - 1) / height;
    for (Index tile = blockIdx.y; tile < tiles; tile += gridDim.y) {
      const Index first = (UPWARDS ? tiles - 1 - tile : tile) * height + threadIdx.y;
      decltype(fetch(first)) fetched[kSlabRows];
      MF_FOR_EACH(k, kSlabRows) fetched[k] = fetch(first + k * blockDim.y);
      MF_FOR_EACH(k, kSlabRows) {
        if (has(first + k * blockDim.y)) use(first + k * blockDim.y, fetched[k]);
      }
    }
  }

  // Adds up over the threads of a warp that have the same columns.
  MF_INLINE void add_in_warp(Sums& sums) const {
    for (int distance = kWarp / 2; distance >= blockDim.x; distance /= 2) {
      MF_FOR_EACH(i, 2 * N) sums.at[i] += __shfl_xor_sync(kAllLanes, sums.at[i], distance);
    }
  }

  MF_INLINE void add_in_block(Sums& sums) const {
    __shared__ Sums of_warp[kSlabThreads / kWarp][kWarp / N];
    const int rows_in_warp = kWarp / blockDim.x, warps = blockDim.y / rows_in_warp;
    const int row_in_warp = threadIdx.y % rows_in_warp;
    add_in_warp(sums);
    if (row_in_warp == 0) of_warp[threadIdx.y / rows_in_warp][threadIdx.x] = sums;
    __syncthreads();
    sums = {};
    for (int warp = row_in_warp; warp < warps; warp += rows_in_warp) {
      const Sums other = of_warp[warp][threadIdx.x];
      MF_FOR_EACH(i, 2 * N) sums.at[i] += other.at[i];
    }
    add_in_warp(sums);
  }

  // The first pass, which calls add(sums, row, fetch(row)) on all the rows. In kMeasurePieces the
  // sums cover only this block's rows, and are stored for the second launch to add up.
  template <class Fetch, class Add>
  MF_INLINE Sums column_sums(Fetch fetch, Add add) const {
    Sums sums = {};
    if constexpr (PHASE == kFinishPieces) {
      for (Index piece = threadIdx.y; piece < gridDim.y && column < width; piece += blockDim.y) {
        const Sums measured = load_pack<T, 2 * N>(of.partials, (piece * width + column) * 2);
        MF_FOR_EACH(i, 2 * N) sums.at[i] += measured.at[i];
      }
    } else {
      for_each_row<false>(fetch, [&](Index row, const auto& fetched) { add(sums, row, fetched); });
    }
    add_in_block(sums);
    if (PHASE == kMeasurePieces && threadIdx.y == 0 && column < width) {
      store_pack(of.partials, (blockIdx.y * width + column) * 2, sums);
    }
    return sums;
  }
};

template <class T>
MF_INLINE T median(T a, T b, T c) {
  return math::maximum(math::minimum(a, b), math::minimum(math::maximum(a, b), c));
}

template <class Stored, class Index, BatchNormPhase PHASE, int N>
__global__ void __launch_bounds__(kSlabThreads) batch_norm(MF_PARAMS(BatchNormParams) p) {
  enter_kernel();
  using T = Compute<Stored>;
  using Row = Pack<T, N>;
  const BatchNormOperands& of = p.of;
  const Slab<Stored, Index, PHASE, N> slab{of};
  // The variance comes from the same pass as the mean, which is accurate only for distances from a
  // point near the mean. The median of three rows is near enough, even if one is an outlier.
  Row samples[3], origin;
  MF_FOR_EACH(k, 3) samples[k] = slab.load(of.x, i64(slab.rows) * (3 * k + 2) / 11);
  const Row weight = slab.vector_or(1, of.weight), bias = slab.vector_or(0, of.bias);
  const T epsilon = real_of(p.epsilon), count = slab.rows;
  MF_FOR_EACH(i, N) origin.at[i] = median(samples[0].at[i], samples[1].at[i], samples[2].at[i]);
  const auto fetch_x = [&](Index row) { return slab.load(of.x, row); };
  const auto sums = slab.column_sums(fetch_x, [&](auto& sums, Index, const Row& x) {
    MF_FOR_EACH(i, N) {
      const T distance = x.at[i] - origin.at[i];
      sums.at[2 * i] += distance, sums.at[2 * i + 1] += distance * distance;
    }
  });
  if (PHASE == kMeasurePieces) return;

  Row mean, scale;
  MF_FOR_EACH(i, N) {
    const T drift = sums.at[2 * i] / count;
    const T squares = math::maximum(sums.at[2 * i + 1] - drift * sums.at[2 * i], T(0));
    const T inv_std = rsqrt(squares / count + epsilon);
    mean.at[i] = origin.at[i] + drift, scale.at[i] = inv_std * weight.at[i];
    if (!slab.leads()) continue;
    statistic<T>(of, kBatchMean, slab.column + i) = mean.at[i];
    statistic<T>(of, kBatchVariance, slab.column + i) = squares / (count - 1);
    statistic<T>(of, kBatchInvStd, slab.column + i) = inv_std;
  }
  struct Inputs {
    Row x, residual;
  };
  const auto fetch = [&](Index row) { return Inputs{fetch_x(row), slab.load(p.residual, row)}; };
  slab.template for_each_row<true>(fetch, [&](Index row, const Inputs& in) {
    Row y;
    MF_FOR_EACH(i, N) {
      y.at[i] = (in.x.at[i] - mean.at[i]) * scale.at[i] + (bias.at[i] + in.residual.at[i]);
      if (of.relu && y.at[i] < 0) y.at[i] = 0;
    }
    slab.store(of.y, row, y);
  });
}

template <class Stored, class Index, BatchNormPhase PHASE, int N>
__global__ void __launch_bounds__(kSlabThreads) batch_norm_grad(MF_PARAMS(BatchNormGradParams) p) {
  enter_kernel();
  using T = Compute<Stored>;
  using Row = Pack<T, N>;
  const BatchNormOperands& of = p.of;
  const Slab<Stored, Index, PHASE, N> slab{of};
  const Row mean = slab.statistics(kBatchMean), inv_std = slab.statistics(kBatchInvStd);
  const Row weight = slab.vector_or(1, of.weight), bias = slab.vector_or(0, of.bias);
  // The planner gives a second launch a dy that the ReLU has already masked, so it needs no y.
  const void* output = PHASE == kFinishPieces ? nullptr : of.y;
  struct Inputs {
    Row x, dy, y;
  };
  const auto fetch = [&](Index row) {
    return Inputs{slab.load(of.x, row), slab.load(p.dy, row), slab.load(output, row)};
  };
  const auto scale = [&](int i) { return inv_std.at[i] * weight.at[i]; };
  const auto centered = [&](const Inputs& in, int i) { return in.x.at[i] - mean.at[i]; };
  const auto before_relu = [&](const Inputs& in, int i) {
    const T y = output ? in.y.at[i] : centered(in, i) * scale(i) + bias.at[i];
    return of.relu && y <= 0 ? 0 : in.dy.at[i];
  };
  const auto sums = slab.column_sums(fetch, [&](auto& sums, Index row, const Inputs& in) {
    Row g;
    MF_FOR_EACH(i, N) {
      sums.at[2 * i] += g.at[i] = before_relu(in, i);
      sums.at[2 * i + 1] += g.at[i] * centered(in, i);
    }
    slab.store(p.d_residual, row, g);
  });
  if (PHASE == kMeasurePieces) return;

  Row level, slope;
  MF_FOR_EACH(i, N) {
    const T d_bias = sums.at[2 * i], d_weight = sums.at[2 * i + 1] * inv_std.at[i];
    level.at[i] = d_bias / slab.rows, slope.at[i] = d_weight * inv_std.at[i] / slab.rows;
    if (slab.leads() && p.d_bias.data) write_element(d_bias, p.d_bias, slab.column + i);
    if (slab.leads() && p.d_weight.data) write_element(d_weight, p.d_weight, slab.column + i);
  }
  if (!p.dx) return;
  slab.template for_each_row<true>(fetch, [&](Index row, const Inputs& in) {
    Row dx;
    MF_FOR_EACH(i, N) {
      dx.at[i] = scale(i) * (before_relu(in, i) - level.at[i] - centered(in, i) * slope.at[i]);
    }
    slab.store(p.dx, row, dx);
  });
}
