// A caching allocator, because faulting in fresh pages costs more than most kernels do. It has no
// lock of its own: callers must hold the GIL.
#pragma once
#include <cstddef>

namespace allocator {

void* allocate(size_t bytes);  // 64-byte aligned; null when memory has run out
void release(void* block, size_t bytes);
void empty_cache();
size_t live_bytes();

}  // namespace allocator
