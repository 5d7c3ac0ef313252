#include "cpu/allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

namespace allocator {
namespace {

constexpr size_t kSmallest = 64, kHugePage = 2 << 20, kAlwaysCached = 64 << 20;

// Eight sizes to each doubling, so a block wastes at most an eighth.
struct SizeClass {
  explicit SizeClass(size_t wanted) {
    const size_t last = std::max(wanted, kSmallest) - 1;
    const int shift = 63 - __builtin_clzll(last) - 3;
    bytes = ((last >> shift) + 1) << shift;
    index = 8 * shift + int(last >> shift & 7);
  }
  size_t bytes;
  int index;
};

void* free_lists[8 * 64];  // a free block's first word points to the next
size_t live = 0, peak = 0, cached = 0;

void* from_system(size_t bytes) {
  void* block = nullptr;
  const bool huge = bytes >= 2 * kHugePage;
  if (posix_memalign(&block, huge ? kHugePage : kSmallest, bytes)) return nullptr;
#ifdef MADV_HUGEPAGE
  if (huge) madvise(block, bytes, MADV_HUGEPAGE);
#endif
  return block;
}

}  // namespace

void* allocate(size_t wanted) {
#ifdef __SANITIZE_ADDRESS__  // exact, unshared blocks let the sanitizer see every overrun
  void* exact = from_system(std::max<size_t>(wanted, 1));
  live += exact ? wanted : 0;
  return exact;
#endif
  const SizeClass size(wanted);
  void* block = free_lists[size.index];
  if (block) {
    free_lists[size.index] = *static_cast<void**>(block);
    cached -= size.bytes;
  } else {
    if (cached > 2 * peak + kAlwaysCached) empty_cache();  // sizes keep changing: stop hoarding
    if (!(block = from_system(size.bytes))) {
      empty_cache();
      if (!(block = from_system(size.bytes))) return nullptr;
    }
  }
  peak = std::max(peak, live += size.bytes);
  return block;
}

void release(void* block, size_t wanted) {
#ifdef __SANITIZE_ADDRESS__
  live -= wanted;
  return std::free(block);
#endif
  const SizeClass size(wanted);
  *static_cast<void**>(block) = free_lists[size.index];
  free_lists[size.index] = block;
  live -= size.bytes;
  cached += size.bytes;
}

void empty_cache() {
  for (void*& list : free_lists) {
    while (void* block = list) {
      list = *static_cast<void**>(block);
      std::free(block);
    }
  }
  cached = 0;
}

size_t live_bytes() { return live; }

}  // namespace allocator
