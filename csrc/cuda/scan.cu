// Running totals along the middle axis of [outer, length, inner], into a contiguous result.
#include "common/reduce.h"
#include "cuda/kernel.cuh"

constexpr int kScannedPerThread = 4;

// Returns `all` combined with the values of the threads before this one, and then updates `all` to
// include the whole block.
template <class Reducer, class T>
MF_INLINE T total_before(T mine, T& all) {
  __shared__ T of_warp[kWarp];
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, mine, distance);
    if (lane >= distance) mine = Reducer::combine(earlier, mine);
  }
  __syncthreads();  // an earlier call may still be reading of_warp
  if (lane == kWarp - 1) of_warp[threadIdx.x / kWarp] = mine;
  __syncthreads();
  T before = all;
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) {
    if (warp == threadIdx.x / kWarp) before = all;
    all = Reducer::combine(all, of_warp[warp]);
  }
  const T in_warp = __shfl_up_sync(kAllLanes, mine, 1);
  return lane ? Reducer::combine(before, in_warp) : before;
}

// One block scans each line. Totals are 64 bits wide as on the CPU, so that they stay accurate and
// in order.
template <class Reducer, class X, class Y, class T>
__global__ void scan_by_block(MF_PARAMS(ReduceParams) p) {
  enter_kernel();
  constexpr int N = kScannedPerThread;
  const i64 outer = blockIdx.x / p.inner, inner = blockIdx.x % p.inner;
  const X* x = static_cast<const X*>(p.x) + outer * p.strides[0] + inner * p.strides[2];
  Y* y = static_cast<Y*>(p.y) + outer * p.length * p.inner + inner;
  T carried = Reducer::template identity<T>();
  for (i64 start = 0; start < p.length; start += blockDim.x * N) {
    const i64 first = start + threadIdx.x * N;
    T running[N], mine = Reducer::template identity<T>();
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (first + k < p.length)
        mine = Reducer::combine(mine, convert<T>(x[(first + k) * p.strides[1]]));
      running[k] = mine;
    }
    const T before = total_before<Reducer>(mine, carried);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (first + k < p.length)
        y[(first + k) * p.inner] = convert<Y>(Reducer::combine(before, running[k]));
    }
  }
}

// One thread scans each line. This suits short lines, or many lines side by side.
template <class Reducer, class X, class Y, class T>
__global__ void scan_by_thread(MF_PARAMS(ReduceParams) p) {
  enter_kernel();
  const i64 line = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 outer = line / p.inner, inner = line % p.inner;
  if (outer >= p.outer) return;
  const X* __restrict__ x =
      static_cast<const X*>(p.x) + outer * p.strides[0] + inner * p.strides[2];
  Y* __restrict__ y = static_cast<Y*>(p.y) + outer * p.length * p.inner + inner;
  T total = Reducer::template identity<T>();
#pragma unroll 8
  for (i64 i = 0; i < p.length; ++i) {
    total = Reducer::combine(total, convert<T>(x[i * p.strides[1]]));
    y[i * p.inner] = convert<Y>(total);
  }
}
