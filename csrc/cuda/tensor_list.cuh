// The loop of the CUDA kernels that process a list of tensors. See common/tensor_list.h.
#pragma once
#include "common/tensor_list.h"
#include "cuda/kernel.cuh"

constexpr int kListThreads = 256;

template <int N>
struct ListWidth {
  static constexpr int value = N;
};

// Shares a chunk out over the block. body(i, width) must handle width.value elements, starting at
// element i. The width is 16 bytes of T where the tensor is aligned, and one element for the rest.
template <class T, int UNROLL, class Body>
MF_INLINE void for_each_pack(const TensorList& list, const ListChunk& chunk, Body body) {
  constexpr int N = 16 / sizeof(T);
  const int count = chunk.end - chunk.begin;
  const int packed = list.spans[chunk.tensor].aligned ? count / N * N : 0;
#pragma unroll UNROLL
  for (int i = threadIdx.x * N; i < packed; i += kListThreads * N) {
    body(chunk.begin + i, ListWidth<N>());
  }
#pragma unroll 1
  for (int i = packed + threadIdx.x; i < count; i += kListThreads) {
    body(chunk.begin + i, ListWidth<1>());
  }
}
