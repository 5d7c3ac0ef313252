// How a warp that loads tiles keeps ahead of the warps that multiply them.
#pragma once
#include "cuda/hopper/tma.cuh"

// True in one lane of the warp.
MF_INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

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
  // For the producer, which must then tell the slot's barrier how many bytes will fill it.
  MF_INLINE int reserve() {
    free(next).wait(parity ^ 1);  // on the first lap this returns at once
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
};
