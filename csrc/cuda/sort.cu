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
// runs being merged. Neighbouring threads share an element, and each searches one of the runs.
__global__ void merge_runs(MF_PARAMS(SortParams) p) {
  enter_kernel();
  const i64 part_span = p.span / kMergedRuns, part_kept = min(part_span, p.keep);
  const i64 parts = ceil_div(p.length, part_span);
  const i64 i = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kMergedRuns;
  const i64 row = i / part_kept / parts, part = i / part_kept % parts;
  const bool is_real = row < p.rows && part * part_span + i % part_kept < p.length;
  const i64 searched = part / kMergedRuns * kMergedRuns + threadIdx.x % kMergedRuns;
  const i64 key = is_real ? p.run_keys[i] : 0;
  const i64* keys = p.run_keys + (row * parts + searched) * part_kept;

  i64 before = 0, after = is_real ? min(part_kept, p.length - searched * part_span) : 0;
  if (searched == part) before = after = i % part_kept;
  while (before < after) {
    const i64 middle = (before + after) >> 1;
    const bool precedes = searched < part ? keys[middle] <= key : keys[middle] < key;
    precedes ? before = middle + 1 : after = middle;
  }
  const i64 place = warp_reduce<kMergedRuns>(before, Sum());

  const i64 kept = min(p.span, p.keep), run = row * ceil_div(p.length, p.span) + part / kMergedRuns;
  if (is_real && searched == part && place < kept) {
    p.keys[run * kept + place] = key;
    p.origins[run * kept + place] = p.run_origins[i];
  }
}
