// The map of a mask: what it does to each block of 64 queries and 64 keys. It is made once, and
// lets attention's kernels pass over hidden blocks and take whole ones as if there were no mask.
#pragma once
#include "common/types.h"

constexpr int kMaskBlock = 64;

// A block's kind is a set of these.
enum BlockKind : u8 {
  kSomeSeen = 1,
  kSomeHidden = 2,  // its bits say which
  kSomeAdded = 4,   // only then is the mask itself read again
};

// Models write "hidden" as -10000 (here as bfloat16 rounds it) or less. Beside a key whose bias is
// near zero, such a key's weight is exactly zero unless their scores lie thousands apart. A query
// that has no such near key must weigh the far ones like any others.
constexpr float kFarBias = -9984, kNearBias = -1000;

// An axis that the mask is broadcast along has one block, or a stride of zero.
struct BlockMap {
  u8* kinds;  // [batch, head, query block, key block]
  // For each block, a bit for each pair that is seen, in an order that suits the device.
  void* bits;
  i64 batch_stride;  // in blocks
  i64 head_stride;
  i64 query_blocks;
  i64 key_blocks;
};

MF_INLINE u32 block_at(const BlockMap& map, u32 batch, u32 head, u32 query, u32 key) {
  const u32 rows = map.query_blocks, columns = map.key_blocks;
  const u32 row = query / kMaskBlock, column = key / kMaskBlock;
  const u32 first = batch * u32(map.batch_stride) + head * u32(map.head_stride);
  return first + (row < rows ? row : rows - 1) * columns +
         (column < columns ? column : columns - 1);
}
