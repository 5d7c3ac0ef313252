// A stable merge sort on a GPU. `sort_runs` sorts short runs of each row, and each launch of
// `merge_runs` merges kMergedRuns runs into one. A run keeps only its first `keep` elements.
#include "common/sort.h"
#include "cuda/kernel.cuh"

constexpr int kLongestFirstRun = 1024;
constexpr int kMergedRuns = 16;

// A bitonic network, with one element to a thread. `span` is a power of two that divides the block.
template <class X>
__global__ void __launch_bounds__(kLongestFirstRun) sort_runs(MF_PARAMS(SortParams) p) {
  enter_kernel();
  __shared__ i64 shared_keys[kLongestFirstRun];
  __shared__ int shared_origins[kLongestFirstRun];
  const int span = p.span, slot = threadIdx.x % span;
  const i64 run = i64(blockIdx.x) * (blockDim.x / span) + threadIdx.x / span;
  const i64 runs = ceil_div(p.length, span), row = run / runs, start = run % runs * span;
  const bool is_real = row < p.rows && start + slot < p.length;
  i64 key = highest<i64>();  // padding ends up last: it loses ties by its origin
  int origin = slot;
  if (is_real) {
    const X x = static_cast<const X*>(p.x)[row * p.strides[0] + (start + slot) * p.strides[1]];
    key = sort_key(convert<Compute<X>>(x), p.descending);
  }
  for (int sorted = 2; sorted <= span; sorted *= 2) {
    for (int distance = sorted / 2; distance > 0; distance /= 2) {
      i64 other_key;
      int other_origin;
      if (distance < kWarp) {
        other_key = __shfl_xor_sync(kAllLanes, key, distance);
        other_origin = __shfl_xor_sync(kAllLanes, origin, distance);
      } else {
        __syncthreads();
        shared_keys[threadIdx.x] = key, shared_origins[threadIdx.x] = origin;
        __syncthreads();
        other_key = shared_keys[threadIdx.x ^ distance];
        other_origin = shared_origins[threadIdx.x ^ distance];
      }
      const bool wants_smaller = !(slot & sorted) == !(slot & distance);
      const bool other_is_smaller = other_key < key || (other_key == key && other_origin < origin);
      if (wants_smaller == other_is_smaller) key = other_key, origin = other_origin;
    }
  }
  const i64 kept = min(p.span, p.keep);
  if (is_real && slot < kept) {
    p.keys[run * kept + slot] = key;
    p.origins[run * kept + slot] = start + origin;
  }
}

// An element's place in the merged run is the number of elements that precede it, summed over the
// runs being merged. The binary searches for those numbers advance together, so that their loads
// overlap.
__global__ void merge_runs(MF_PARAMS(SortParams) p) {
  enter_kernel();
  const i64 part_span = p.span / kMergedRuns, part_kept = min(part_span, p.keep);
  const i64 parts = ceil_div(p.length, part_span), i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 row = i / part_kept / parts, part = i / part_kept % parts;
  if (row >= p.rows || part * part_span + i % part_kept >= p.length) return;
  const i64 key = p.run_keys[i], first = part / kMergedRuns * kMergedRuns;
  const i64* keys = p.run_keys + (row * parts + first) * part_kept;

  i64 before[kMergedRuns] = {};
  for (i64 stride = 1ll << (63 - __clzll(part_kept)); stride > 0; stride /= 2) {
#pragma unroll
    for (int k = 0; k < kMergedRuns; ++k) {
      const i64 tried = before[k] + stride;
      const bool exists = tried <= min(part_kept, p.length - (first + k) * part_span);
      const i64 other = keys[exists ? k * part_kept + tried - 1 : 0];
      if (exists && (first + k < part ? other <= key : other < key)) before[k] = tried;
    }
  }
  i64 place = i % part_kept;
#pragma unroll
  for (int k = 0; k < kMergedRuns; ++k) place += first + k == part ? 0 : before[k];

  const i64 kept = min(p.span, p.keep), run = row * ceil_div(p.length, p.span) + part / kMergedRuns;
  if (place < kept) {
    p.keys[run * kept + place] = key;
    p.origins[run * kept + place] = p.run_origins[i];
  }
}
