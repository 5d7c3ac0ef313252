// The CPU's caching allocator. A request is rounded up to a size class, and a freed block goes on
// that class's free list instead of back to the system.
#include "cpu/allocator.h"

#include <algorithm>

#include "cpu/system.h"

namespace allocator {
namespace {

constexpr size_t kSmallest = 64, kHugePage = 2 << 20, kAlwaysCached = 64 << 20;

// There are eight size classes between powers of two, so a block wastes at most an eighth.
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
  const bool huge = bytes >= 2 * kHugePage;
  void* block = os::allocate_aligned(bytes, huge ? kHugePage : kSmallest);
  if (block && huge) os::prefer_huge_pages(block, bytes);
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
    // If the sizes keep changing, cached blocks pile up unused, so give them back.
    if (cached > 2 * peak + kAlwaysCached) empty_cache();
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
  return os::free_aligned(block);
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
      os::free_aligned(block);
    }
  }
  cached = 0;
}

size_t live_bytes() { return live; }

}  // namespace allocator
