// A caching allocator: fresh pages cost more than most kernels. The GIL guards it.
#pragma once
#include <cstddef>

namespace allocator {

void* allocate(size_t bytes);  // 64-byte aligned; null when memory has run out
void release(void* block, size_t bytes);
void empty_cache();
size_t live_bytes();

}  // namespace allocator
