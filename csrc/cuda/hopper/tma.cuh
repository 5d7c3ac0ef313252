// Hopper's tensor memory accelerator (TMA), which copies whole tiles between global and shared
// memory when one thread asks, and the barriers that signal when a copy has arrived.
#pragma once
#include "cuda/tiles.cuh"

// The driver's description of a tensor whose last two axes are copied in boxes of 64 x 64. Elements
// outside the tensor read as zero.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A barrier in shared memory that counts the arrivals of threads and of bytes. When all that it
// expects have come, its phase flips and it starts again.
struct Barrier {
  u64 state;

  MF_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  MF_INLINE void arrive(int count = 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(count)
                 : "memory");
  }
  // Arrives at the same barrier in another block of the cluster.
  MF_INLINE void arrive_in(u32 block) {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)),
        "r"(block)
        : "memory");
  }
  MF_INLINE void arrive_and_expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // Waits until the phase with this parity is over.
  MF_INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred over; again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Orders this thread's ordinary accesses to shared memory before those of TMA.
MF_INLINE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts to load one box of a matrix. The box is read once, and lands in the shared memory of each
// of the cluster's first BLOCKS blocks.
template <int BLOCKS = 1>
MF_INLINE void fetch_box(void* to, const TensorMap& map, int row, int column, Barrier& done) {
#define MF_FETCH_BOX(multicast, mask)                                                           \
  asm volatile(                                                                                 \
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast   \
      " [%0], [%1, {%2, %3}], [%4]" mask ";" ::"r"(shared_address(to)),                         \
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)), "h"(u16((1 << BLOCKS) - 1)) \
      : "memory")
  if constexpr (BLOCKS > 1) {
    MF_FETCH_BOX(".multicast::cluster", ", %5");
  } else {
    MF_FETCH_BOX("", "");
  }
}

// Starts to load a tile from a [batch, head, row, column] tensor.
template <class T, int ROWS, int COLUMNS>
MF_INLINE void fetch_tile(Tile<T, ROWS, COLUMNS> tile, const TensorMap& map, int batch, int head,
                          int first_row, Barrier& done) {
  MF_UNROLL
  for (int box = 0; box < ROWS / 64 * tile.kPanels; ++box) {
    const int row = box / tile.kPanels * 64, column = box % tile.kPanels * 64;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(tile.at(row, column))),
        "l"(&map), "r"(column), "r"(first_row + row), "r"(head), "r"(batch),
        "r"(shared_address(&done))
        : "memory");
  }
}

MF_INLINE void fetch_bytes(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

// Starts to write 64 rows of a tile, from `tile_row`. What lies outside the tensor is left out.
template <class T, int ROWS, int COLUMNS>
MF_INLINE void send_rows(Tile<T, ROWS, COLUMNS> tile, int tile_row, const TensorMap& map, int batch,
                         int head, int first_row) {
  MF_UNROLL
  for (int column = 0; column < COLUMNS; column += 64) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
            &map),
        "r"(column), "r"(first_row), "r"(head), "r"(batch),
        "r"(shared_address(tile.at(0, column)) + tile_row * 128)
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until TMA has read from shared memory all that this thread has sent.
MF_INLINE void finish_sending() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
