// Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a key and a position.
// Nothing is stored, so backward can draw a mask again, and both devices draw the same bits.
#pragma once
#include "common/types.h"

struct RandomBlock {
  u32 word[4];
};

MF_INLINE RandomBlock philox(u64 key, u64 block) {
  u32 a = u32(block), b = u32(block >> 32), c = 0, d = 0;
  u32 key_low = u32(key), key_high = u32(key >> 32);
#ifdef __CUDACC_RTC__
#pragma unroll
#else
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64(a) * 0xD2511F53u, second = u64(c) * 0xCD9E8D57u;
    a = u32(second >> 32) ^ b ^ key_low;
    b = u32(second);
    c = u32(first >> 32) ^ d ^ key_high;
    d = u32(first);
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// Turns a word into a float in [0, 1). Element i of a random tensor comes from word i % 4 of block
// i / 4, and dropout keeps the elements for which this float is at least p.
MF_INLINE float uniform_of(u32 word) { return float(int(word >> 8)) * 0x1p-24f; }
