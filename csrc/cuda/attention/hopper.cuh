// The pipeline that attention's Hopper kernels share.
//
// One block stays on each multiprocessor and works through tasks. A task keeps some rows of one
// head resident in shared memory, and streams the other side's rows past them. The warps have two
// roles. One producer warp has the tensor memory accelerator (TMA) load tiles as far ahead as
// shared memory allows, even into the next task. Each consumer, a warpgroup of four warps, computes
// 64 of the resident rows. While one consumer computes exponentials, another uses the tensor cores.
#pragma once
#include "cuda/attention/scores.cuh"
#include "cuda/hopper/ring.cuh"
#include "cuda/hopper/wgmma.cuh"

struct Task {
  Sequence s;
  int head, row;  // the head and the first row of the resident tiles
  int slot;       // which of the two resident buffers holds them
  int part;       // the first of a consumer's 64 rows within them
};

// The order of the tasks. A free block takes the next task from a counter, which balances the work
// under any mask.
//
// Neighbouring tasks belong to one head, so they share its streamed rows in the L2 cache. The last
// heads, enough for two tasks per block, are interleaved instead. Their longest tasks under a
// causal mask go first, so that all blocks finish at the same time.
template <bool TRANSPOSED>
struct Schedule {
  const u32 rows_in_tile, heads, tiles, matrices, last_matrices;

  MF_INLINE Schedule(const AttentionParams& p, int rows_in_tile, u32 spread)
      : rows_in_tile(rows_in_tile),
        heads(TRANSPOSED ? p.key_heads * spread : p.heads),
        tiles(steps_over(TRANSPOSED ? p.keys : p.queries, rows_in_tile)),
        matrices(u32(p.batch) * heads),
        last_matrices(min(u32(steps_over(2 * gridDim.x, tiles)), matrices)) {}

  // Takes the next task's number. Every task ends with one claim, and the last claim wraps the
  // counter back to zero, ready for the next kernel.
  MF_INLINE u32 claim(u32* counter) const {
    return gridDim.x + same_in_warp(lane() == 0 ? atomicInc(counter, matrices * tiles - 1) : 0);
  }

  // Decodes a task's number, and returns false if no such task exists. Each kernel starts with the
  // heads that the previous kernel is likely to have left in the cache.
  MF_INLINE bool find(Task& task, u32 number) const {
    const u32 later = matrices * tiles - 1 - number;  // how many tasks follow
    const bool is_late = later < last_matrices * tiles;
    u32 matrix = is_late ? later % last_matrices : later / tiles;
    u32 tile = is_late ? later / last_matrices : later % tiles;
    if (TRANSPOSED) matrix = matrices - 1 - matrix, tile = tiles - 1 - tile;
    task.s.batch = matrix / heads, task.head = matrix % heads, task.row = tile * rows_in_tile;
    return number < matrices * tiles;
  }
};

// A task keeps RESIDENTS tiles in shared memory. Each step streams two tiles, and each of those
// takes one of the ring's SLOTS buffers.
template <class Element, int COLUMNS, int RESIDENTS, int CONSUMERS, int STEP, int SLOTS>
struct Pipeline {
  using T = Element;
  using Resident = Tile<T, 64 * CONSUMERS, COLUMNS>;
  using Streamed = Tile<T, STEP, COLUMNS>;
  static constexpr int kColumns = COLUMNS, kRows = 64 * CONSUMERS, kStep = STEP;
  static constexpr int kThreads = 128 * (CONSUMERS + 1);

  template <bool MASKED, bool TRANSPOSED>
  using Walk = ::Walk<MASKED, TRANSPOSED, kRows, 64, STEP>;

  // Shared memory holds, in order: the resident tiles of two tasks, the slots, each slot's
  // statistics, the position (`place`) of each of the two tasks, and the barriers.
  static MF_INLINE Resident resident(int slot, int which) {
    return {shared_memory + (slot * RESIDENTS + which) * Resident::kBytes};
  }
  static MF_INLINE Streamed streamed(int slot) {
    return {resident(2, 0).data + slot * Streamed::kBytes};
  }
  static MF_INLINE float* statistics(int slot) {
    return reinterpret_cast<float*>(streamed(SLOTS).data) + slot * STEP;
  }
  static MF_INLINE int4* place(
      int slot) {  // batch, head and row; the row is -1 after the last task
    return reinterpret_cast<int4*>(statistics(SLOTS)) + slot;
  }
  Ring<2> residents = {reinterpret_cast<Barrier*>(place(2))};
  Ring<SLOTS> stream = {residents.barriers + 4};
  const int warp = same_in_warp(threadIdx.x / kWarp);

  u32 spread = 1;    // how many tasks share the query heads of one key head
  int sending = -1;  // the resident slot from which TMA is still storing this consumer's results

  MF_INLINE int warp_row() const { return warp % 4 * 16; }

  // Calls produce(task) in one warp and consume(task) in the consumers, for each task that this
  // block takes. The resident tiles come from `maps`: they are keys if TRANSPOSED, else queries.
  template <bool TRANSPOSED, class Produce, class Consume>
  MF_INLINE void run(const AttentionParams& p, const TensorMap* maps, u32* counter, Produce produce,
                     Consume consume) {
    if (warp == 0 && is_elected()) {
      residents.init(CONSUMERS);
      stream.init(128 * CONSUMERS);
      fence_for_tma();
    }
    Task task = {Sequence(with_band(p, {0, p.queries, 0, p.keys}), 0)};
    task.s.earliest = same_in_warp(task.s.earliest),
    task.s.diagonal = same_in_warp(task.s.diagonal);
    __syncthreads();
    // The producer's warpgroup hands most of its registers to the consumers.
    constexpr int kPool = 512 / (CONSUMERS + 1) / 8 * 8 * (CONSUMERS + 1);
    constexpr int kMany = (kPool - 24) / CONSUMERS / 8 * 8, kFew = kPool - CONSUMERS * kMany;
    if (warp >= 4 * CONSUMERS) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFew));
      if (warp != 4 * CONSUMERS) return;
      const Schedule<TRANSPOSED> schedule(p, kRows, spread);
      MF_NO_UNROLL
      for (u32 number = blockIdx.x;; number = schedule.claim(counter)) {
        const bool found = schedule.find(task, number);
        task.slot = residents.reserve();
        if (is_elected()) announce(task, found, maps);
        if (!found) return;
        produce(task);
      }
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMany));
      MF_NO_UNROLL
      while (receive(task)) consume(task);
      release_sent();
    }
  }

  // The producer tells the consumers which task is next, and starts to load its resident tiles.
  MF_INLINE void announce(const Task& task, bool found, const TensorMap* maps) const {
    Barrier& full = residents.full(task.slot);
    *place(task.slot) = {task.s.batch, task.head, found ? task.row : -1};
    full.arrive_and_expect(found ? RESIDENTS * Resident::kBytes : 0);
    if (!found) return;
    const int head = task.head / spread;
    MF_FOR_EACH(i, RESIDENTS) {
      fetch_tile(resident(task.slot, i), maps[i], task.s.batch, head, task.row, full);
    }
  }

  template <bool WITH_STATISTICS = false>
  MF_INLINE void fetch_streamed(const TensorMap& map, int batch, int head, int row,
                                const float* its_statistics = nullptr) {
    const int slot = stream.reserve();
    if (!is_elected()) return;
    stream.full(slot).arrive_and_expect(Streamed::kBytes + (WITH_STATISTICS ? 4 * STEP : 0));
    fetch_tile(streamed(slot), map, batch, head, row, stream.full(slot));
    if (WITH_STATISTICS) fetch_bytes(statistics(slot), its_statistics, 4 * STEP, stream.full(slot));
  }

  template <bool MASKED>
  MF_INLINE void fetch_keys(const AttentionParams& p, const TensorMap& k, const TensorMap& v,
                            const Task& task) {
    const int key_head = task.head / group_size(p);
    MF_NO_UNROLL
    for (auto walk = walk_of<MASKED, false>(p, task, task.head); !walk.is_done(); walk.advance()) {
      fetch_streamed(k, task.s.batch, key_head, walk.column());
      fetch_streamed(v, task.s.batch, key_head, walk.column());
    }
  }

  // The producer and each consumer work out the same steps for themselves.
  template <bool MASKED, bool TRANSPOSED>
  static MF_INLINE auto walk_of(const AttentionParams& p, const Task& task, int head) {
    return Walk<MASKED, TRANSPOSED>(p, task.s, head, task.row, task.row + task.part);
  }

  // A consumer waits for its next task, and gets false if there is none. The consumers reverse
  // their order of rows from task to task, so that under a causal mask all do equal work.
  MF_INLINE bool receive(Task& task) {
    task.slot = residents.acquire();
    const int4 found = *place(task.slot);
    task.s.batch = same_in_warp(found.x);
    task.head = same_in_warp(found.y), task.row = same_in_warp(found.z);
    task.part = (task.slot ? CONSUMERS - 1 - warp / 4 : warp / 4) * 64;
    return task.row >= 0;
  }

  // Skips the steps that only other consumers need, and returns whether a step for this consumer
  // follows. The caller must hold no slot, or the producer could not get past that slot.
  template <class Walk>
  MF_INLINE bool skip_to_own(Walk& walk) {
    MF_NO_UNROLL
    for (; !walk.is_done() && !walk.is_own(); walk.advance()) {
      stream.release(stream.acquire());
      stream.release(stream.acquire());
    }
    return !walk.is_done();
  }

  // A consumer stores its results through its own rows of the resident tiles. It must first call
  // `meet_warpgroup`, so that no warp is still reading those rows, then `stage` each result, and
  // then call `send`.
  MF_INLINE void meet_warpgroup() const {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
  }

  MF_INLINE void stage(Resident tile, const Task& task, float (&result)[COLUMNS / 2],
                       const float (&factor)[2]) const {
    MF_UNROLL
    for (int i = 0; i < COLUMNS / 2; ++i) result[i] *= factor[half_of(i)];
    u32 pairs[COLUMNS / 4];
    round_fragment<T>(pairs, result);
    MF_UNROLL
    for (int column = 0; column < COLUMNS; column += 16) {
      store_matrices(tile, task.part + warp_row(), column, pairs + column / 4);
    }
  }

  MF_INLINE void send(const Task& task, const TensorMap* maps, int count) {
    release_sent();
    fence_for_tma();
    meet_warpgroup();
    sending = task.slot;
    if (!is_sender()) return;
    MF_UNROLL
    for (int i = 0; i < count; ++i) {
      send_rows(resident(task.slot, i), task.part, maps[i], task.s.batch, task.head,
                task.row + task.part);
    }
  }

  // Frees the previous task's resident slot, once TMA has stored the results from it. When called
  // at the end of a product, it seldom has to wait.
  MF_INLINE void release_sent() {
    if (sending >= 0 && is_sender()) {
      finish_sending();
      residents.free(sending).arrive();
    }
    sending = -1;
  }

  MF_INLINE bool is_sender() const { return threadIdx.x % 128 == 0; }
};
