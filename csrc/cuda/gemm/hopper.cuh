// A 16-bit matrix product for Hopper, with an epilogue: formulas that run on the result before it
// reaches global memory. miniflow/primitives/gemm/hopper.py generates the kernel, which passes
// those formulas to `run`.
//
// One block stays on each multiprocessor, and works through tiles of 128 rows of the result. Its
// warps have three roles, which run at the same time and may be at different tiles:
//
//   the producer    has TMA load a and b into a ring of slots, 64 of the depth (k) at a time;
//   two consumers   multiply 64 rows each, and leave the rounded results in shared memory;
//   two finishers   run the formulas on those, while the tensor cores are busy with the next tile.
//
// A consumer is a warpgroup, and a finisher is three or four warps. cuda/hopper/ explains TMA, the
// ring and warpgroups. The blocks of a cluster take tiles that lie one above the other. They need
// the same columns of b, so each block loads a share of those columns for the whole cluster.
#pragma once
#include "cuda/hopper/ring.cuh"
#include "cuda/hopper/wgmma.cuh"
#include "cuda/loop.cuh"

struct HopperGemmHead {
  Space space;  // what the formulas iterate over: the result's rows, and one window's columns
  i64 depth;
  i64 second_window;  // the first column of the second window
  const void* bias;   // may be null
};

struct HopperGemmParams {
  HopperGemmHead head;
  StridedOperand operands[kMaxOperands];
};

struct GemmMaps {
  TensorMap a, b;
};

// A tile is COLUMNS wide. A window is a range of the result's columns that the formulas read. A
// gated activation has two WINDOWS. Half of a tile's columns then come from each window, so that
// the formulas see both elements of a pair. For ACROSS, see multiply_slice in wgmma.cuh.
template <class T, int COLUMNS, int WINDOWS, int SLOTS, int CLUSTER, bool A_ACROSS, bool B_ACROSS,
          bool BIASED>
struct HopperGemm {
  static constexpr int kWindow = COLUMNS / WINDOWS, kBoxes = COLUMNS / 64;
  // One instruction multiplies a strip of the columns. For 256, a thread has too few registers.
  static constexpr int kStrip = COLUMNS == 256 ? 128 : COLUMNS, kStrips = COLUMNS / kStrip;
  static constexpr int kFinishers = COLUMNS == 192 ? 3 : 4;  // warps for each consumer
  using Sums = float[kStrips][kStrip / 2];
  using Box = Tile<T, 64, 64>;
  using Results = Tile<T, 64, COLUMNS>;
  static constexpr int kSlotBytes = (2 + kBoxes) * Box::kBytes;

  // The shared memory by which a consumer and its finisher hand tiles to each other.
  struct alignas(16) Handover {
    u32 bias[COLUMNS / 2];  // in pairs, ordered so that a lane's columns are adjacent
    Barrier ready;          // the results' buffer is free, and `bias` holds the following tile's
    // The consumer has stored its results, and has read `bias`.
    Barrier filled;
  };

  // Shared memory holds the slots, each consumer's results and handover, and the ring's barriers.
  static MF_INLINE Box box(int slot, int number) {  // a slot holds two boxes of a, then b's
    return {shared_memory + slot * kSlotBytes + number * Box::kBytes};
  }
  static MF_INLINE Results results(int half) {
    return {box(SLOTS, 0).data + half * Results::kBytes};
  }
  static MF_INLINE Handover& handover(int half) {
    return reinterpret_cast<Handover*>(results(2).data)[half];
  }
  Ring<SLOTS> ring = {reinterpret_cast<Barrier*>(&handover(2))};

  const HopperGemmHead& p;
  const int warp = same_in_warp(threadIdx.x / kWarp),
            half = warp < 8 ? warp / 4 : (warp - 8) / kFinishers;
  const int steps = ceil_div(p.depth, 64);
  const u32 down = ceil_div(p.space.rows, 128 * CLUSTER), across = ceil_div(p.space.width, kWindow);
  u32 parity = 0;  // the phase of the handover's barriers

  MF_INLINE explicit HopperGemm(const HopperGemmHead& p) : p(p) {}

  // Gives each warp its role. The finishers call formulas(at) for each tile, where `At` is a Loop
  // (see cuda/loop.cuh) for one warp.
  template <class At, class Formulas>
  MF_INLINE void run(const GemmMaps& maps, const StridedOperand* operands, Formulas formulas) {
    enter_kernel([&] { set_up(maps); });
    if (warp < 8) {
      keep_registers<160>();
      consume();
    } else if (warp >= 8 + 2 * kFinishers) {
      keep_registers<32>();
      if (warp == 8 + 2 * kFinishers && is_elected()) produce(maps);
    } else {
      keep_registers<64>();
      At at(p.space, operands, lane());
      at.bypasses_cache = true;
      finish(at, formulas);
    }
  }

  MF_INLINE void set_up(const GemmMaps& maps) {
    if (threadIdx.x == 0) {
      ring.init(8 * CLUSTER);  // a slot is free when every consumer warp of the cluster says so
      MF_FOR_EACH(i, 2) handover(i).ready.init(kFinishers * kWarp), handover(i).filled.init(128);
      asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&maps.a),
                   "l"(&maps.b));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    if constexpr (CLUSTER > 1) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    } else {
      __syncthreads();
    }
  }

  // Moves registers between the roles. Each thread starts with 96, and only the sums of the widest
  // tile need more.
  template <int COUNT>
  static MF_INLINE void keep_registers() {
    if constexpr (COLUMNS == 256 && COUNT > 96) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    } else if constexpr (COLUMNS == 256) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
    }
  }

  struct Corner {
    int row, column;  // the column counts within a window
  };

  // The order of the tiles. They go column by column through a band of rows, so that the tiles in
  // progress at one time share their operands in the L2 cache.
  MF_INLINE Corner corner_of(u32 tile) const {
    constexpr u32 kBand = 16 / CLUSTER;
    const u32 top = tile / (kBand * across) * kBand, height = min(kBand, down - top);
    const u32 within = tile - top * across;
    const u32 row = (top + within % height) * CLUSTER + blockIdx.x % CLUSTER;
    return {int(row * 128), int(within / height * kWindow)};
  }

  // Calls body with the number of each tile that this block takes.
  template <class Body>
  MF_INLINE void for_each_tile(Body body) const {
    MF_NO_UNROLL
    for (u32 tile = blockIdx.x / CLUSTER; tile < down * across; tile += gridDim.x / CLUSTER)
      body(tile);
  }

  // The column of b that gives column j of the tile that starts at `column`.
  MF_INLINE int source_of(int column, int j) const {
    return column + j % kWindow + (j >= kWindow ? int(p.second_window) : 0);
  }

  MF_INLINE void produce(const GemmMaps& maps) {
    for_each_tile([&](u32 tile) {
      const auto [row, column] = corner_of(tile);
      MF_NO_UNROLL
      for (int k = 0; k < 64 * steps; k += 64) {
        const int slot = ring.reserve();
        Barrier& full = ring.full(slot);
        full.arrive_and_expect(kSlotBytes);
        MF_FOR_EACH(number, 2) {
          const int i = row + 64 * number;
          fetch_box(box(slot, number).data, maps.a, A_ACROSS ? k : i, A_ACROSS ? i : k, full);
        }
        MF_FOR_EACH(number, kBoxes) {
          if ((number + k / 64) % CLUSTER != blockIdx.x % CLUSTER) continue;
          const int j = source_of(column, 64 * number);
          char* to = box(slot, 2 + number).data;
          fetch_box<CLUSTER>(to, maps.b, B_ACROSS ? k : j, B_ACROSS ? j : k, full);
        }
      }
    });
    // The cluster's other blocks still arrive at this block's barriers, so it must outlive that.
    if constexpr (CLUSTER > 1) MF_FOR_EACH(slot, SLOTS) ring.reserve();
  }

  MF_INLINE void release(int slot) const {
    if constexpr (CLUSTER > 1) {
      if (lane() < CLUSTER) ring.free(slot).arrive_in(lane());
    } else {
      if (lane() == 0) ring.free(slot).arrive();
    }
  }

  MF_INLINE void consume() {
    Sums sums;
    hand_over<false>(sums);
    for_each_tile([&](u32) {
      multiply(sums);
      hand_over<true>(sums);
    });
  }

  MF_INLINE void multiply(Sums& sums) {
    int previous = 0;
    MF_FOR_EACH(strip, kStrips) pin(sums[strip]);
    MF_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const int slot = ring.acquire();
      begin_product();
      MF_UNROLL
      for (int k = 0; k < 64; k += 16) {
        const u64 left = descriptor(box(slot, half), k * (A_ACROSS ? 128 : 2));
        MF_FOR_EACH(strip, kStrips) {
          const u64 right =
              descriptor(box(slot, 2 + strip * kStrip / 64), k * (B_ACROSS ? 128 : 2));
          multiply_slice<T, true, A_ACROSS, B_ACROSS>(sums[strip], left, right);
        }
      }
      end_product();
      wait_for_products<1>();  // waits for the previous step, while this step's products run
      if (step) release(previous);
      previous = slot;
    }
    MF_FOR_EACH(strip, kStrips) finish_product<0>(sums[strip]);
    release(previous);
  }

  // Gives the finisher a tile's results, and starts the sums again from the next tile's bias.
  template <bool HAS_RESULTS>
  MF_INLINE void hand_over(Sums& sums) {
    const auto sum = [&](int i) -> float& { return sums[i / (kStrip / 2)][i % (kStrip / 2)]; };
    handover(half).ready.wait(parity);
    MF_UNROLL
    for (int i = 0; HAS_RESULTS && i < COLUMNS / 2; i += 8) {
      u32 pairs[4];
      MF_FOR_EACH(k, 4) pairs[k] = round_pair<T>(sum(i + 2 * k), sum(i + 2 * k + 1));
      store_matrices(results(half), warp % 4 * 16, 2 * i, pairs);
    }
    Loaded<T, 8> bias[COLUMNS / 32];
    MF_FOR_EACH(k, COLUMNS / 32) {
      const u32* pairs = handover(half).bias + 16 * k + lane() % 4 * 4;
      BIASED ? bias[k].load(reinterpret_cast<const T*>(pairs)) : bias[k].clear();
    }
    handover(half).filled.arrive();
    parity ^= 1;
    MF_FOR_EACH(i, COLUMNS / 2) sum(i) = bias[i / 16][i % 16 / 4 * 2 + i % 2];
  }

  // The finisher's loop. Each of its warps takes some of a window's columns, in all 64 rows, so a
  // sum down the columns needs no exchange between warps.
  template <class At, class Formulas>
  MF_INLINE void finish(At& at, Formulas formulas) {
    const int own = (warp - 8) % kFinishers, j = 2 * (own * kWarp + lane());
    u32 upcoming = blockIdx.x / CLUSTER;
    Pack<T, 2> bias = bias_of(upcoming, j);
    const auto make_ready = [&] {
      u32* pairs = handover(half).bias + j / 32 * 16 + j % 8 * 2 + j % 32 / 8;
      if (BIASED && j < COLUMNS) *pairs = bit_cast<u32>(bias);
      handover(half).ready.arrive();
      bias = bias_of(upcoming += gridDim.x / CLUSTER, j);
    };
    make_ready();
    handover(half).filled.wait(parity);
    for_each_tile([&](u32 tile) {
      parity ^= 1;
      make_ready();
      const auto [row, column] = corner_of(tile);
      at.piece = row / 64 + half, at.segment = column / At::kChunk + own;
      if (64 * at.piece < p.space.rows) formulas(at);
      handover(half).filled.wait(parity);  // even without rows, to keep the barriers in step
    });
  }

  // The bias of a tile's columns j and j + 1, or zeros if they do not exist.
  MF_INLINE Pack<T, 2> bias_of(u32 tile, int j) const {
    Pack<T, 2> pair = {};
    if (!BIASED || j >= COLUMNS || tile >= down * across) return pair;
    const int column = corner_of(tile).column;
    MF_FOR_EACH(i, 2) {
      const T* bias = static_cast<const T*>(p.bias) + source_of(column, j + i);
      if (column + (j + i) % kWindow < p.space.width) pair.at[i] = *bias;
    }
    return pair;
  }

  // Calls compute(load()) on each row. To hide the latency of the formulas' other operands, they
  // are prefetched into the L2 cache while the product is still running, and are loaded into
  // registers one row ahead.
  template <class At, class Prefetch, class Load, class Compute>
  MF_INLINE void for_each_row(At& at, Prefetch prefetch, Load load, Compute compute) const {
    const int top = at.piece * 64, first = top + at.team.index, last = first + 64 - At::kTeams;
    MF_FOR_EACH(i, 2) at.go_to(top + i * kWarp + lane()), prefetch();
    handover(half).filled.wait(parity);
    at.go_to(first);
    auto next = load();
    MF_NO_UNROLL
    for (int row = first; row <= last; row += At::kTeams) {
      // The last row is loaded twice, since the compiler would delay a load behind a branch.
      const auto loaded = next;
      at.go_to(min(row + At::kTeams, last)), next = load();
      at.go_to(row), compute(loaded);
    }
  }

  // This thread's pack of the product.
  template <int WINDOW, class At>
  MF_INLINE auto product(const At& at) const {
    typename At::template Elements<T> elements;
    const u32 column = u32(at.column(0)) % kWindow + WINDOW * kWindow;
    elements.packs[0].load(results(half).at(u32(at.row_in_group) % 64, column));
    return elements;
  }
};
