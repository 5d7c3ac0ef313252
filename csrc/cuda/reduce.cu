// No atomics: every sum is taken in a fixed order, so results repeat.
#include "common/reduce.h"
#include "cuda/kernel.cuh"

template <class Y, class T>
MF_INLINE Y finished(T total, const ReduceParams& p) {
  if constexpr (!is_same<T, i64>) total /= T(p.divisor);
  return convert<Y>(total);
}

// Where inner is 1. One block takes a piece of a row; with WARPS, each warp takes one.
template <class Reducer, class X, class Y, int N, bool WARPS>
__global__ void reduce_rows(MF_PARAMS(ReduceParams) p) {
  using T = Compute<Y>;
  const i64 task = WARPS ? i64(blockIdx.x) * blockDim.y + threadIdx.y : blockIdx.x;
  if (task >= p.outer * p.pieces) return;
  const X* row = static_cast<const X*>(p.x) + task / p.pieces * p.strides[0];
  const i64 begin = task % p.pieces * p.chunk, end = min(begin + p.chunk, p.length);
  T total = Reducer::template identity<T>();
#pragma unroll 4
  for (i64 i = begin + threadIdx.x * N; i < end; i += blockDim.x * N) {
    const Pack<X, N> x = load_pack<X, N>(row, i * p.strides[1]);
#pragma unroll
    for (int k = 0; k < N; ++k) total = Reducer::combine(total, convert<T>(x.at[k]));
  }
  const auto combine = [](T a, T b) { return Reducer::combine(a, b); };
  total = WARPS ? warp_reduce(total, combine) : block_reduce(total, combine);
  if (threadIdx.x == 0) static_cast<Y*>(p.y)[task] = finished<Y>(total, p);
}

constexpr int kColumnThreads = 32;
constexpr int kRowThreads = 16;

// A block takes 32 N columns of one piece, and its warps share out the rows.
template <class Reducer, class X, class Y, int N>
__global__ void reduce_columns(MF_PARAMS(ReduceParams) p) {
  using T = Compute<Y>;
  constexpr int kWidth = kColumnThreads * N;
  __shared__ Pack<T, N> partial[kRowThreads][kColumnThreads];
  const u32 tiles = ceil_div(p.inner, kWidth), piece = blockIdx.x / tiles;
  const i64 corner = i64(blockIdx.x % tiles) * kWidth, column = corner + threadIdx.x * N;
  const X* x = static_cast<const X*>(p.x) + piece / u32(p.pieces) * p.strides[0];
  const i64 begin = piece % u32(p.pieces) * p.chunk, end = min(begin + p.chunk, p.length);
  Pack<T, N> total;
#pragma unroll
  for (int k = 0; k < N; ++k) total.at[k] = Reducer::template identity<T>();
  if (column < p.inner) {
#pragma unroll 4
    for (i64 i = begin + threadIdx.y; i < end; i += kRowThreads) {
      const Pack<X, N> row = load_pack<X, N>(x, i * p.strides[1] + column * p.strides[2]);
#pragma unroll
      for (int k = 0; k < N; ++k)
        total.at[k] = Reducer::combine(total.at[k], convert<T>(row.at[k]));
    }
  }
  partial[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  const int mine = threadIdx.y * kColumnThreads + threadIdx.x;
  if (mine >= kWidth || corner + mine >= p.inner) return;
  T result = Reducer::template identity<T>();
#pragma unroll
  for (int i = 0; i < kRowThreads; ++i) {
    result = Reducer::combine(result, partial[i][mine / N].at[mine % N]);
  }
  static_cast<Y*>(p.y)[piece * p.inner + corner + mine] = finished<Y>(result, p);
}

// The first position of the extreme, with one block for each.
template <class Reducer, class X>
__global__ void locate(MF_PARAMS(ReduceParams) p) {
  using T = Compute<X>;
  const X* x = static_cast<const X*>(p.x) + blockIdx.x / p.inner * p.strides[0] +
               blockIdx.x % p.inner * p.strides[2];
  T mine = Reducer::template identity<T>();
  i64 position = threadIdx.x;
#pragma unroll 4
  for (i64 i = threadIdx.x; i < p.length; i += blockDim.x) {
    const T value = convert<T>(x[i * p.strides[1]]), better = Reducer::combine(mine, value);
    if (!is_extreme(mine, better)) mine = better, position = i;
  }
  const T extreme = block_reduce(mine, [](T a, T b) { return Reducer::combine(a, b); });
  position = block_reduce(is_extreme(mine, extreme) ? position : p.length,
                          [](i64 a, i64 b) { return min(a, b); });
  if (threadIdx.x == 0) static_cast<i64*>(p.y)[blockIdx.x] = position;
}
