// A ring buffer in shared memory, which lets a warp that loads tiles (the producer) run ahead of
// the warps that multiply them (the consumers).
#pragma once
#include "cuda/hopper/tma.cuh"

// True in one lane of the warp.
MF_INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// A queue of SLOTS buffers. Each thread tracks its own position in the queue, and `parity` flips
// with each lap, to tell a barrier's phases apart.
template <int SLOTS>
struct Ring {
  Barrier* barriers;  // a "full" barrier for each slot, and then a "free" barrier for each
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
  // The producer waits for a free slot, and must then tell its full barrier the bytes to expect.
  MF_INLINE int reserve() {
    free(next).wait(parity ^ 1);  // on the first lap this returns at once
    return advance();
  }
  // A consumer warp waits for a full slot. It must acquire and release even slots that it skips.
  MF_INLINE int acquire() {
    full(next).wait(parity);
    return advance();
  }
  MF_INLINE void release(int slot) const {
    __syncwarp();
    if (lane() == 0) free(slot).arrive(kWarp);
  }
  // Replaces `release` where the lanes read the slot directly, and not only through tensor cores.
  MF_INLINE void release_after_reading(int slot) const { free(slot).arrive(); }
};
