// Gathers (`take`) and scatters (`put`, `combine_runs`) on a GPU. See common/indexing.h.
#include "common/indexing.h"
#include "cuda/kernel.cuh"

// Calls visit(offset in the values, offset in the table) for this thread's elements.
template <int K, class Position, class Visit>
MF_INLINE void for_each_pick(const IndexingParams& p, const Visit& visit) {
  const Position threads = gridDim.x * blockDim.x;
  for (Position flat = blockIdx.x * blockDim.x + threadIdx.x; flat < p.count; flat += threads) {
    const IndexCursor<K> at = cursor_at<K>(p, flat);
    visit(at.values, picked_offset(p, at));
  }
}

// `take` and `put` only move bits, so Unit is an unsigned type as wide as one element or several.
template <class Unit, int K, class Position>
__global__ void take(MF_PARAMS(IndexingParams) p) {
  enter_kernel();
  if (p.table == p.values) return;  // a copy onto itself
  for_each_pick<K, Position>(p, [&](i64 value, i64 offset) {
    Unit picked{};
    if (offset >= 0) picked = static_cast<const Unit*>(p.table)[offset];
    static_cast<Unit*>(p.values)[value] = picked;
  });
}

template <class Unit, int K, class Position>
__global__ void put(MF_PARAMS(IndexingParams) p) {
  enter_kernel();
  for_each_pick<K, Position>(p, [&](i64 value, i64 offset) {
    if (offset >= 0) static_cast<Unit*>(p.table)[offset] = static_cast<Unit*>(p.values)[value];
  });
}

template <class Unit, int K, class Position>
__global__ void list_offsets(MF_PARAMS(IndexingParams) p) {
  enter_kernel();
  for_each_pick<K, Position>(
      p, [&](i64 value, i64 offset) { static_cast<Unit*>(p.values)[value] = offset; });
}

// Combines load(begin) to load(end - 1) into `total`, with several loads in flight at a time.
template <class Reducer, class T, int N, class Load>
MF_INLINE void combine_range(Pack<T, N>& total, i64 begin, i64 end, const Load& load) {
#pragma unroll 8
  for (i64 i = begin; i < end; ++i) {
    const auto next = load(i);
#pragma unroll
    for (int k = 0; k < N; ++k) total.at[k] = Reducer::combine(total.at[k], convert<T>(next.at[k]));
  }
}

// A thread combines N columns of one run. A frequent token could leave one thread with thousands of
// rows, so the sorted offsets are cut into chunks. A first launch, with TAILS, reduces the part of
// a run that continues into each chunk from an earlier one. In the second launch, the thread that
// owns the run adds in those partial results.
template <class Reducer, class X, int N, bool TAILS>
__global__ void combine_runs(MF_PARAMS(RunsParams) p) {
  enter_kernel();
  using T = Compute<X>;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, packs = p.columns / N;
  const i64 first = thread / packs * (TAILS ? p.chunk : 1), column = thread % packs * N;
  if (first >= p.count || p.offsets[first] < 0 || starts_run(p, first) == TAILS) return;
  const i64 chunk = first / p.chunk, chunk_end = min((chunk + 1) * p.chunk, p.count);
  const i64 end = end_of_run(p, first, TAILS ? chunk_end : p.count);
  const i64 corner = first / p.length * p.value_strides[0] + column * p.value_strides[2];

  Pack<T, N> total;
#pragma unroll
  for (int k = 0; k < N; ++k) total.at[k] = Reducer::template identity<T>();
  const i64 target = p.offsets[first] + column * p.column_stride;
  if constexpr (!TAILS) total = convert_pack<T>(load_pack<X, N>(p.table, target));
  combine_range<Reducer>(total, first, min(end, chunk_end), [&](i64 i) {
    return load_pack<X, N>(p.values, corner + p.origins[i] * p.value_strides[1]);
  });
  if constexpr (TAILS) {
    store_pack(p.partials, chunk * p.columns + column, total);
  } else {
    combine_range<Reducer>(
        total, chunk + 1, end > chunk_end ? ceil_div(end, p.chunk) : 0,
        [&](i64 i) { return load_pack<T, N>(p.partials, i * p.columns + column); });
    store_pack(p.table, target, convert_pack<X>(total));
  }
}
