// The block map of an attention mask says what the mask does to each block of 64 queries and 64
// keys. It is computed once. Attention's kernels then skip the blocks that are wholly hidden, and
// treat those that are wholly seen as if there were no mask.
#pragma once
#include "common/types.h"

constexpr int kMaskBlock = 64;

// A block's kind is a bitwise OR of these flags.
enum BlockKind : u8 {
  kSomeSeen = 1,
  kSomeHidden = 2,  // the block's bits say which pairs
  kSomeAdded = 4,   // a bias must be added; only then do kernels read the mask itself
};

// Models often hide a key with a bias of -10000 (-9984 once bfloat16 rounds it) or less. Call such
// a key far, and call a key near if its bias is at least kNearBias. Beside a near key, a far key's
// weight is exactly zero unless their scores lie thousands apart, so it can count as hidden. A
// query that has no near key must weigh the far keys like any others.
constexpr float kFarBias = -9984, kNearBias = -1000;

// An axis that the mask is broadcast along has one block, or a stride of zero.
struct BlockMap {
  u8* kinds;  // [batch, head, query block, key block]
  // For each block, a bit for each (query, key) pair that is seen, in an order set by the device.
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
