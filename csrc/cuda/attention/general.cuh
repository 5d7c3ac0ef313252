// The tiling and the main loop of the general attention kernels, which run on any GPU, with every
// dtype and option.
//
// A block keeps some rows of one head resident in shared memory, 16 rows for each warp. It streams
// the other side's rows past them in steps of STEP rows. In the forward pass, for example, queries
// are resident, and keys and values are streamed. No score ever leaves the registers.
#pragma once
#include "cuda/attention/scores.cuh"
#include "cuda/attention/warp_products.cuh"

// A head's size is padded to COLUMNS. If a result that wide would not fit in the registers, several
// blocks compute the same scores, and each sums only PART of the result's columns.
template <class Element, int COLUMNS, int PART, int WARPS, int STEP, int STAGES>
struct Tiling {
  using T = Element;
  using Resident = Tile<T, 16 * WARPS, COLUMNS>;
  using Streamed = Tile<T, STEP, COLUMNS>;
  static constexpr int kColumns = COLUMNS, kPart = PART, kRows = 16 * WARPS, kStep = STEP;
  static constexpr int kThreads = kWarp * WARPS;
  template <bool MASKED, bool TRANSPOSED>
  using Walk = ::Walk<MASKED, TRANSPOSED, kRows, 16, STEP>;

  // Shared memory holds two streamed tiles for each stage, the resident ones, and then statistics.
  static MF_INLINE Streamed streamed(int stage, int which) {
    return {shared_memory + (2 * stage + which) * Streamed::kBytes};
  }
  static MF_INLINE Resident resident(int which) {
    return {streamed(STAGES, 0).data + which * Resident::kBytes};
  }
  static MF_INLINE Compute<T>* statistics(int stage, int which) {
    return reinterpret_cast<Compute<T>*>(resident(2).data) + (2 * stage + which) * STEP;
  }

  // The main loop. Calls load(column, stage) for each step of the walk, and then use(column, kind,
  // stage) in the warps whose rows see something in that step. A stage is a buffer in shared
  // memory. With two stages, each step loads while the previous step is in use.
  template <class Walk, class Load, class Use>
  static MF_INLINE void stream(Walk walk, Load load, Use use) {
    int column = 0;
    u32 kind = 0;  // the mask's kind for the loaded step; zero if this warp skips that step
    const auto note_step = [&] {
      column = walk.column(), kind = !walk.is_done() && walk.is_own() ? walk.kind : 0;
    };
    MF_NO_UNROLL
    for (u32 turn = 0;; ++turn, walk.advance()) {
      if (!walk.is_done()) load(walk.column(), turn % STAGES);
      if (STAGES == 1) finish_copies(), note_step();
      if (kind) use(column, kind, (turn + 1) % STAGES);
      finish_copies();
      if (walk.is_done()) return;
      note_step();
    }
  }
};

// Decodes a block's index into its work. From the fastest-changing, the index counts column part,
// row tile, head and sequence. Under a causal mask later queries see more keys, so `last_first`
// starts their tiles first.
template <class Config>
struct Assignment {
  int column, row, head, batch;
  int warp_row = threadIdx.x / kWarp * 16;  // within the tile

  MF_INLINE Assignment(u32 rows, u32 heads, bool last_first) {
    constexpr u32 kParts = Config::kColumns / Config::kPart;
    const u32 tiles = (rows + Config::kRows - 1) / Config::kRows;
    const u32 tile = blockIdx.x / kParts % tiles, matrix = blockIdx.x / kParts / tiles;
    column = blockIdx.x % kParts * Config::kPart;
    row = (last_first ? tiles - 1 - tile : tile) * Config::kRows;
    head = matrix % heads, batch = matrix / heads;
  }
};

// Starts to load one step's keys and values.
template <class Config>
MF_INLINE void load_keys(const AttentionParams& p, const Sequence& s, int key_head, int key,
                         int stage) {
  using T = typename Config::T;
  const Matrix<T> k = s.by_key<T>(p.k, key_head, p.head_size);
  const Matrix<T> v = s.by_key<T>(p.v, key_head, p.value_size);
  load_tile<Config::kThreads>(Config::streamed(stage, 0), k.from(key));
  load_tile<Config::kThreads>(Config::streamed(stage, 1), v.from(key));
}
