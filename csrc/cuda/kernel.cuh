// The header that every CUDA kernel includes: the entry sequence, packed loads and stores, and
// reductions over a warp or a block. NVRTC compiles the kernels with no toolkit headers.
//
// A kernel is a template that takes its parameter struct, so only the instances in use are built:
//   template <class T> __global__ void scale(MF_PARAMS(ScaleParams) p)
#pragma once
#include "common/convert.h"
#include "common/math.h"

#define MF_PARAMS(Struct) const __grid_constant__ Struct
#define MF_FOR_EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffff;

template <class T>
constexpr bool is_half = is_same<T, bf16> || is_same<T, f16>;

// On Hopper a graph may start a kernel while the previous kernel still runs (programmatic dependent
// launch), once each block of that kernel has allowed it.
MF_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Call this first in a kernel, to wait for the previous kernel's results. `meanwhile` runs before
// the wait, so it may only prefetch, and read what the graph never writes. A kernel without this
// call is not started early.
template <class Meanwhile>
MF_INLINE void enter_kernel(Meanwhile meanwhile) {
  meanwhile();  // first, so that the next kernel's loads do not compete with these
  let_next_kernel_start();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

MF_INLINE void enter_kernel() {
  enter_kernel([] {});
}

MF_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A pack is N neighbouring elements, which are loaded or stored up to 16 bytes at a time. Its
// address must be aligned to match.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class T, int N>
MF_INLINE Pack<T, N> load_pack(const void* data, i64 offset) {
  return *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(data) + offset);
}

template <class T, int N>
MF_INLINE void store_pack(void* data, i64 offset, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(data) + offset) = pack;
}

// Rounds two floats to a pair of bf16 or f16 in one instruction, or on Turing in two.
template <class T>
MF_INLINE u32 round_pair(float low, float high) {
#if __CUDA_ARCH__ < 800
  return convert<T>(low).bits | u32(convert<T>(high).bits) << 16;
#else
  u32 pair;
  if constexpr (is_same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#endif
}

template <class To, class From, int N>
MF_INLINE Pack<To, N> convert_pack(const Pack<From, N>& from) {
  if constexpr (is_half<To> && is_same<From, float> && N % 2 == 0) {
    Pack<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      pairs.at[i] = round_pair<To>(from.at[2 * i], from.at[2 * i + 1]);
    return bit_cast<Pack<To, N>>(pairs);
  } else {
    Pack<To, N> to;
#pragma unroll
    for (int i = 0; i < N; ++i) to.at[i] = convert<To>(from.at[i]);
    return to;
  }
}

MF_INLINE char* dynamic_shared() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

struct Sum {
  template <class T>
  MF_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  MF_INLINE T operator()(T a, T b) const {
    return math::maximum(a, b);
  }
};

// Combines over each aligned group of LANES lanes; every lane gets the result.
template <int LANES = kWarp, class T, class Combine>
MF_INLINE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

MF_INLINE u32 warp_or(u32 bits) {
#if __CUDA_ARCH__ < 800
  return warp_reduce(bits, [](u32 a, u32 b) { return a | b; });
#else
  return __reduce_or_sync(kAllLanes, bits);
#endif
}

// Combines over a one-dimensional block of whole warps; every thread gets the result.
template <class T, class Combine>
MF_INLINE T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier call may still be reading of_warp
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}
