// With few queries, as in decoding, there are too few blocks to fill the GPU, so several blocks may
// split the keys between them. Each writes its own output and log-sum-exp. merge_splits then
// averages the outputs, weighted by each split's share of the softmax.
#pragma once
#include "cuda/attention/scores.cuh"

struct FlashParams {
  AttentionParams attention;
  // With splits: contiguous [split, batch, row, head, column] and [split, batch, row, head, part].
  AttentionTensor split_out;
  AttentionTensor split_lse;
  i64 splits;
  i64 results;  // batch * row * head
};

// A block for each query of each head, and a thread for each column.
template <class Scoring>
__global__ void merge_splits(MF_PARAMS(FlashParams) params) {
  enter_kernel();
  using T = typename Scoring::T;
  using C = Compute<T>;
  const AttentionParams& p = params.attention;
  constexpr bool in_parts = Scoring::kBiased;
  const C* lse = static_cast<const C*>(params.split_lse.data) + (blockIdx.x << in_parts);
  const i64 lse_stride = params.results << in_parts;
  const C* parts = static_cast<const C*>(params.split_out.data) + blockIdx.x * p.value_size;
  const int splits = params.splits, column = min(threadIdx.x, u32(p.value_size) - 1);

  C top = -math::infinity<C>(), total = 0, sum = 0;
  for (int i = lane(); i < splits; i += kWarp) top = math::maximum(top, lse[i * lse_stride]);
  top = warp_reduce(top, Max());
  _Pragma("unroll 8") for (int i = 0; i < splits; ++i) {
    const C own = lse[i * lse_stride], part = parts[i * params.results * p.value_size + column];
    // A split that saw no key may not have written its part.
    const bool blind = own == -math::infinity<C>();
    const C own_total = in_parts ? lse[i * lse_stride + 1] : 1;
    const C weight = blind ? 0 : Scoring::exp(own - top) * own_total;
    total += weight;
    sum += blind ? 0 : weight * part;
  }

  const u32 heads = p.heads, rows = p.query_rows;
  const u32 head = blockIdx.x % heads, row = blockIdx.x / heads % rows;
  const u32 batch = blockIdx.x / heads / rows;
  T* out = static_cast<T*>(p.out.data) + offset_of(p.out, batch, row, head);
  if (threadIdx.x < p.value_size)
    out[column * p.out.column_stride] = convert<T>(total == 0 ? 0 : sum / total);
  C* merged = static_cast<C*>(p.lse.data) + offset_of(p.lse, batch, row, head);
  if (threadIdx.x == 0) OnlineSoftmax<Scoring>::write_lse(merged, top, total);
}
