// Reductions, argmax and argmin on a GPU, over the middle axis of [outer, length, inner]. There are
// no atomics: every sum is taken in a fixed order, so results are deterministic.
#include "common/reduce.h"
#include "cuda/kernel.cuh"

template <class Y, class T>
MF_INLINE Y finished(T total, const ReduceParams& p) {
  if constexpr (!is_same<T, i64>) total /= T(p.divisor);
  return convert<Y>(total);
}

// The kernel for an inner size of 1. A block reduces one piece of a row, or with WARPS a warp does.
template <class Reducer, class X, class Y, int N, bool WARPS>
__global__ void reduce_rows(MF_PARAMS(ReduceParams) p) {
  enter_kernel();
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

constexpr int kColumnWarps = 16;

// The kernel for an inner size above 1. A block reduces ACROSS * N columns of one piece. ACROSS
// neighbouring threads read one row, and the block's other threads read other rows.
template <class Reducer, class X, class Y, int N, int ACROSS>
__global__ void __launch_bounds__(kColumnWarps* kWarp, ACROSS < kWarp ? 2 : 4)
    reduce_columns(MF_PARAMS(ReduceParams) p) {
  enter_kernel();
  using T = Compute<Y>;
  constexpr int kWidth = ACROSS * N, kDown = kColumnWarps * kWarp / ACROSS;
  // How many rows a thread loads at once. Short columns gain more from registers for more threads.
  constexpr int kInFlight = ACROSS < kWarp || N == 1 ? 4 : 2;
  __shared__ Pack<T, N> partial[kColumnWarps][ACROSS];
  const u32 tiles = ceil_div(p.inner, kWidth), piece = blockIdx.x / tiles;
  const i64 corner = i64(blockIdx.x % tiles) * kWidth, column = corner + threadIdx.x % ACROSS * N;
  const X* x = static_cast<const X*>(p.x) + piece / u32(p.pieces) * p.strides[0];
  const i64 begin = piece % u32(p.pieces) * p.chunk, end = min(begin + p.chunk, p.length);
  Pack<T, N> total;
  MF_FOR_EACH(k, N) total.at[k] = Reducer::template identity<T>();
#pragma unroll 1
  for (i64 i = begin + threadIdx.x / ACROSS; i < end && column < p.inner; i += kInFlight * kDown) {
    const int left = min(end - i, i64(kInFlight * kDown));
    Pack<X, N> rows[kInFlight];
    const X* at = x + i * p.strides[1] + column * p.strides[2];
    MF_FOR_EACH(j, kInFlight) {
      if (j * kDown < left) rows[j] = load_pack<X, N>(at, 0);
      at += kDown * p.strides[1];
    }
    MF_FOR_EACH(j, kInFlight) {
      if (j * kDown >= left) break;
      MF_FOR_EACH(k, N) total.at[k] = Reducer::combine(total.at[k], convert<T>(rows[j].at[k]));
    }
  }
#pragma unroll
  for (int distance = ACROSS; distance < kWarp; distance *= 2) {
    MF_FOR_EACH(k, N) {
      total.at[k] =
          Reducer::combine(total.at[k], __shfl_xor_sync(kAllLanes, total.at[k], distance));
    }
  }
  const int mine = threadIdx.x;
  if (mine % kWarp < ACROSS) partial[mine / kWarp][mine % kWarp] = total;
  __syncthreads();
  if (mine >= kWidth || corner + mine >= p.inner) return;
  T result = Reducer::template identity<T>();
  MF_FOR_EACH(i, kColumnWarps) result = Reducer::combine(result, partial[i][mine / N].at[mine % N]);
  static_cast<Y*>(p.y)[piece * p.inner + corner + mine] = finished<Y>(result, p);
}

// Finds the first position of the maximum or minimum, with a block for each piece of each result.
// If there are several pieces, a second launch takes their winners as its candidates.
template <class Reducer, class X>
__global__ void locate(MF_PARAMS(ReduceParams) p) {
  enter_kernel();
  using T = Compute<X>;
  const u32 result = blockIdx.x, inner = p.inner;
  const X* x =
      static_cast<const X*>(p.x) + result / inner * p.strides[0] + result % inner * p.strides[2];
  const auto position_of = [&](i64 i) {
    return p.candidates ? p.candidates[result * p.chunk + i] : i;
  };
  const i64 begin = blockIdx.y * p.chunk, last = min(begin + p.chunk, p.length) - 1;
  T mine = Reducer::template identity<T>();
  i64 best = min(begin + threadIdx.x, last);
  constexpr int kInFlight = 4;
  for (i64 first = begin + threadIdx.x; first <= last; first += kInFlight * blockDim.x) {
    // Past the end, the last value repeats. Its true position is lower, and so wins the tie.
    X values[kInFlight];
    MF_FOR_EACH(i, kInFlight)
    values[i] = x[position_of(min(first + i * blockDim.x, last)) * p.strides[1]];
    MF_FOR_EACH(i, kInFlight) {
      const T better = Reducer::combine(mine, convert<T>(values[i]));
      if (!is_extreme(mine, better)) mine = better, best = first + i * blockDim.x;
    }
  }
  const T extreme = block_reduce(mine, [](T a, T b) { return Reducer::combine(a, b); });
  best =
      block_reduce(is_extreme(mine, extreme) ? best : last, [](i64 a, i64 b) { return min(a, b); });
  if (threadIdx.x == 0) static_cast<i64*>(p.y)[result * p.pieces + blockIdx.y] = position_of(best);
}
