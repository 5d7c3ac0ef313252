// What the Hopper kernels share. One block stays on each multiprocessor and works through tasks.
// A task keeps some rows of one head resident, 64 to each consumer warpgroup, and streams the other
// side's rows past them. A producer warp has TMA load tiles as far ahead as
// shared memory allows, into the next task too; and while one consumer is at its exponentials,
// another has the tensor cores.
#pragma once
#include "cuda/attention/scores.cuh"
#include "cuda/hopper/tma.cuh"
#include "cuda/hopper/wgmma.cuh"

// A queue of SLOTS buffers from the producer to the consumers. Each thread keeps its own place in
// it.
template <int SLOTS>
struct Ring {
  Barrier* barriers;  // for each slot one that says it is full; then those that say it is free
  u32 next = 0, parity = 0;

  MF_INLINE Barrier& full(int slot) const { return barriers[slot]; }
  MF_INLINE Barrier& free(int slot) const { return barriers[SLOTS + slot]; }

  MF_INLINE void init(int releases) const {
    MF_UNROLL
    for (int slot = 0; slot < SLOTS; ++slot) full(slot).init(1), free(slot).init(releases);
  }
  MF_INLINE int advance() {
    const int slot = next;
    if (++next == SLOTS) next = 0, parity ^= 1;
    return slot;
  }
  // For the producer: the next slot, which will count as full once `bytes` have been copied.
  MF_INLINE int reserve(int bytes) {
    free(next).wait(parity ^ 1);  // on the first lap this returns at once
    full(next).arrive_and_expect(bytes);
    return advance();
  }
  // For a consumer warp, which must acquire and release every slot, whether it needs it or not.
  MF_INLINE int acquire() {
    full(next).wait(parity);
    return advance();
  }
  MF_INLINE void release(int slot) const {
    __syncwarp();
    if (lane() == 0) free(slot).arrive(kWarp);
  }
  // Instead, where the lanes have read the slot themselves and not through the tensor cores.
  MF_INLINE void release_after_reading(int slot) const { free(slot).arrive(); }
  MF_INLINE void skip(int count) {
    MF_NO_UNROLL
    for (int i = 0; i < count; ++i) release(acquire());
  }
};

struct Task {
  Sequence s;
  int head, row;  // of the resident tiles
  int part;       // the first of a consumer's 64 rows within them
};

// RESIDENTS tiles stay for a task; a step streams two tiles, each through a slot of its own.
template <class Element, int COLUMNS, int RESIDENTS, int CONSUMERS, int STEP, int SLOTS>
struct Pipeline {
  using T = Element;
  using Resident = Tile<T, 64 * CONSUMERS, COLUMNS>;
  using Streamed = Tile<T, STEP, COLUMNS>;
  static constexpr int kColumns = COLUMNS, kRows = 64 * CONSUMERS, kStep = STEP;
  static constexpr int kThreads = 128 * (CONSUMERS + 1);

  // Shared memory holds two tasks' resident tiles, the slots, their statistics, and the barriers.
  static MF_INLINE Resident resident(int slot, int which) {
    return {shared_memory + (slot * RESIDENTS + which) * Resident::kBytes};
  }
  static MF_INLINE Streamed streamed(int slot) {
    return {resident(2, 0).data + slot * Streamed::kBytes};
  }
  static MF_INLINE float* statistics(int slot) {
    return reinterpret_cast<float*>(streamed(SLOTS).data) + slot * STEP;
  }
  Ring<2> residents = {reinterpret_cast<Barrier*>(statistics(SLOTS))};
  Ring<SLOTS> stream = {residents.barriers + 4};
  const int warp = same_in_warp(threadIdx.x / kWarp);

  int sending = -1;  // the resident slot that a consumer's last results are leaving from

  MF_INLINE int warp_row() const { return warp % 4 * 16; }

  // Calls produce(task) in one warp and consume(task) in the consumers, for each of this block's
  // tiles of `rows` x `heads`.
  template <class Produce, class Consume>
  MF_INLINE void run(const AttentionParams& p, int rows, int heads, bool last_first,
                     Produce produce, Consume consume) {
    if (warp == 0 && is_elected()) {
      residents.init(CONSUMERS);
      stream.init(128 * CONSUMERS);
      fence_for_tma();
    }
    const int diagonal = same_in_warp(int(diagonal_of(p, p.queries, p.keys)));
    const Sequence s = {0, 0, int(p.queries), 0, int(p.keys), diagonal};
    __syncthreads();
    // The producer's warpgroup hands most of its registers to the consumers.
    constexpr int kPool = 512 / (CONSUMERS + 1) / 8 * 8 * (CONSUMERS + 1);
    constexpr int kMany = (kPool - 24) / CONSUMERS / 8 * 8, kFew = kPool - CONSUMERS * kMany;
    if (warp >= 4 * CONSUMERS) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFew));
      if (warp == 4 * CONSUMERS && is_elected())
        for_each_task(p, s, rows, heads, last_first, produce);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMany));
      for_each_task(p, s, rows, heads, last_first, consume);
      release_sent();
    }
  }

  static MF_INLINE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                 : "=r"(elected));
    return elected;
  }

  // Under a causal mask a job is a long task and a short one, so that all jobs cost the same; and
  // the consumers swap rows between the two, so that they all do as much. Neighbouring blocks work
  // on one head, and share its streamed rows in the L2 cache. `last_first` starts with the heads
  // that the kernel before is likely to have left there.
  template <class Body>
  MF_INLINE void for_each_task(const AttentionParams& p, const Sequence& s, int rows, u32 heads,
                               bool last_first, Body body) const {
    const u32 tiles = steps_over(rows, kRows), matrices = u32(p.batch) * heads;
    const bool paired = p.mask_type != kNoMask && tiles * matrices > gridDim.x;
    const u32 per_matrix = paired ? (tiles + 1) / 2 : tiles, jobs = per_matrix * matrices;
    Task task = {s};
    MF_NO_UNROLL
    for (u32 turn = 2 * blockIdx.x; turn < 2 * jobs; turn += turn % 2 ? 2 * gridDim.x - 1 : 1) {
      const u32 job = last_first ? jobs - 1 - turn / 2 : turn / 2;
      const u32 matrix = job / per_matrix, tile = job % per_matrix;
      const bool second = turn % 2;
      if (second && (!paired || 2 * tile + 1 == tiles)) continue;
      task.s.batch = matrix / heads, task.head = matrix % heads;
      task.row = (second ? tiles - 1 - tile : tile) * kRows;
      task.part = (second ? CONSUMERS - 1 - warp / 4 : warp / 4) * 64;
      body(task);
    }
  }

  // For the producer.
  MF_INLINE void fetch_residents(const Task& task, const TensorMap& first,
                                 const TensorMap& second) {
    const int slot = residents.reserve(RESIDENTS * Resident::kBytes);
    MF_UNROLL
    for (int i = 0; i < RESIDENTS; ++i) {
      const TensorMap& map = i ? second : first;
      fetch_tile(resident(slot, i), map, task.s.batch, task.head, task.row, residents.full(slot));
    }
  }

  template <bool WITH_STATISTICS = false>
  MF_INLINE void fetch_streamed(const TensorMap& map, int batch, int head, int row,
                                const float* its_statistics = nullptr) {
    const int slot = stream.reserve(Streamed::kBytes + (WITH_STATISTICS ? 4 * STEP : 0));
    fetch_tile(streamed(slot), map, batch, head, row, stream.full(slot));
    if (WITH_STATISTICS) fetch_bytes(statistics(slot), its_statistics, 4 * STEP, stream.full(slot));
  }

  MF_INLINE void fetch_keys(const AttentionParams& p, const TensorMap& k, const TensorMap& v,
                            const Task& task) {
    const int key_head = task.head / group_size(p), keys = task.s.keys_seen(task.row, kRows);
    MF_NO_UNROLL
    for (int key = 0; key < keys; key += STEP) {
      fetch_streamed(k, task.s.batch, key_head, key);
      fetch_streamed(v, task.s.batch, key_head, key);
    }
  }

  // For a consumer. Its results leave through its rows of the resident tiles: meet_warpgroup, so
  // that no warp is still reading them, then stage each result, and send.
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
      const T* row = tile.at(task.part + warp_row() + lane() % 16, column + lane() / 16 * 8);
      const u32* four = pairs + column / 4;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(row)),
                   "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                   : "memory");
    }
  }

  MF_INLINE void send(int slot, const Task& task, const TensorMap* maps, int count) {
    release_sent();
    fence_for_tma();
    meet_warpgroup();
    sending = slot;
    if (!is_sender()) return;
    MF_UNROLL
    for (int i = 0; i < count; ++i) {
      send_rows(resident(slot, i), task.part, maps[i], task.s.batch, task.head,
                task.row + task.part);
    }
  }

  // Frees the slot of the task before. By the end of a product it seldom has to wait.
  MF_INLINE void release_sent() {
    if (sending >= 0 && is_sender()) {
      finish_sending();
      residents.free(sending).arrive();
    }
    sending = -1;
  }

  MF_INLINE bool is_sender() const { return threadIdx.x % 128 == 0; }
};
