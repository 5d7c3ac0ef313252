// The one thread pool that every CPU kernel runs on.
#pragma once
#include <cstddef>

#include "common/types.h"

namespace pool {

int thread_count();
void set_thread_count(int count);

// Calls body(context, task) for each task in [0, tasks), and returns when all are done. A nested
// call, or one made while another thread has the pool, runs on the caller alone, so a result must
// depend on the task number and never on the thread. Throws std::bad_alloc if a task did.
void run(i64 tasks, void (*body)(const void*, i64), const void* context);

// Returns 64-byte aligned scratch memory. Each thread has kShelves separate buffers, called
// shelves, and a buffer stays valid until that thread next asks for the same shelf.
constexpr int kShelves = 4;
void* scratch(size_t bytes, int shelf = 0);

}  // namespace pool
