// The thread pool. A job is a number of tasks, which the calling thread and the workers run
// together. Between jobs a worker spins for a short while, and then sleeps.
#include "cpu/pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

#include "cpu/system.h"

namespace pool {
namespace {

constexpr int kMaxThreads = 256;
// An idle worker spins this long before it sleeps: enough to bridge the Python between two eager
// ops, but not enough to keep an idle core busy.
constexpr auto kSpin = std::chrono::microseconds(300);

std::atomic<int> wanted_threads{1};

void relax(int spins) {
  os::pause();
  if (spins % 256 == 255) std::this_thread::yield();  // lets a busy machine run the awaited thread
}

// Each thread starts on its own share of the tasks, so that consecutive ops find their rows in the
// same core's cache, and then helps with the others' shares.
struct alignas(64) Share {
  std::atomic<i64> next;
  i64 end;
};

struct Pool {
  std::atomic<bool> taken{false};
  int workers = 0;

  void (*body)(const void*, i64) = nullptr;
  const void* context = nullptr;
  int threads = 0;
  Share shares[kMaxThreads];
  std::atomic<bool> out_of_memory{false};

  alignas(64) std::atomic<u64> job{0};  // odd while a job is open
  alignas(64) std::atomic<int> inside{0};
  std::atomic<int> sleepers{0};
  std::mutex mutex;
  std::condition_variable wake, rehired;

  void work(int self) {
    for (int i = 0; i < threads && self < threads; ++i) {
      Share& share = shares[(self + i) % threads];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const i64 task = share.next++;
        try {
          if (task < share.end) body(context, task);
        } catch (const std::bad_alloc&) {
          out_of_memory = true;
        }
      }
    }
  }

  u64 await_job_after(u64 last) {
    u64 seen;
    const auto ready = [&] { return (seen = job) % 2 == 1 && seen != last; };
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (int spins = 0; !ready(); ++spins) {
      relax(spins);
      if (spins % 64 == 63 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex);
        ++sleepers;
        wake.wait(lock, ready);
        --sleepers;
        break;
      }
    }
    return seen;
  }

  void serve(int self) {
    for (u64 last = 0;;) {
      if (self >= wanted_threads) {  // a surplus worker sleeps, or it would spin beside every job
        std::unique_lock lock(mutex);
        rehired.wait(lock, [&] { return self < wanted_threads; });
      }
      last = await_job_after(last);
      ++inside;
      if (job == last) work(self);  // a late worker must keep out of a job that has closed
      --inside;
    }
  }

  void hire(int count) {
    try {
      for (; workers < count; ++workers) std::thread(&Pool::serve, this, workers + 1).detach();
    } catch (const std::system_error&) {
      // At the process's thread limit: the threads that exist take over the other shares.
    }
  }
};

// The pool is never destroyed, since workers outlive main(). A forked child has no workers, so it
// gets a new pool.
Pool* instance = [] {
  os::call_in_forked_child([] { instance = new Pool; });
  return new Pool;
}();

struct Shelf {
  void* data = nullptr;
  size_t bytes = 0;
  ~Shelf() { os::free_aligned(data); }
};

}  // namespace

int thread_count() { return wanted_threads; }

void set_thread_count(int count) {
  std::lock_guard lock(instance->mutex);
  wanted_threads = std::clamp(count, 1, kMaxThreads);
  instance->rehired.notify_all();
}

void run(i64 tasks, void (*body)(const void*, i64), const void* context) {
  Pool& pool = *instance;
  const int threads = int(std::min<i64>(tasks, wanted_threads));
  if (threads <= 1 || pool.taken.exchange(true)) {
    for (i64 task = 0; task < tasks; ++task) body(context, task);
    return;
  }
  pool.hire(threads - 1);
  pool.body = body;
  pool.context = context;
  pool.threads = threads;
  for (int i = 0; i < threads; ++i) {
    pool.shares[i].next.store(tasks * i / threads, std::memory_order_relaxed);
    pool.shares[i].end = tasks * (i + 1) / threads;
  }
  ++pool.job;
  if (pool.sleepers > 0) {
    std::lock_guard lock(pool.mutex);
    pool.wake.notify_all();
  }
  pool.work(0);
  ++pool.job;
  for (int spins = 0; pool.inside > 0; ++spins) relax(spins);
  const bool failed = pool.out_of_memory.exchange(false);
  pool.taken = false;
  if (failed) throw std::bad_alloc();
}

void* scratch(size_t bytes, int shelf) {
  thread_local Shelf shelves[kShelves];
  Shelf& mine = shelves[shelf];
  if (bytes > mine.bytes) {
    os::free_aligned(mine.data);
    mine.data = os::allocate_aligned((bytes + 63) / 64 * 64, 64);
    mine.bytes = mine.data ? bytes : 0;
    if (!mine.data) throw std::bad_alloc();
  }
  return mine.data;
}

}  // namespace pool
