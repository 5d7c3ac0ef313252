// Writes attention's dropout factors as a tensor. Only the op's `decompose` needs them stored.
#include "common/attention.h"
#include "cuda/kernel.cuh"

template <class T>
__global__ void dropout_factors(MF_PARAMS(AttentionParams) p) {
  enter_kernel();
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < p.batch * p.heads * p.queries * p.keys) write_dropout_factor<T>(p, index);
}
