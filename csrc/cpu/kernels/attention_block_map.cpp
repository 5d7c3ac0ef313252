// Computes a mask's block map (see common/block_map.h). On the CPU, a block's bits are one word for
// each key, with a bit for each query.
#include "common/attention.h"
#include "cpu/matrix.h"

namespace {

using namespace matrix;

// Reads one query's biases into `row`, where a boolean mask gives 0 or -inf, and pads the row to
// whole blocks with its last value. Returns the bias that a key must exceed to be seen.
template <class T>
T read_biases(const BlockMapParams& p, T* row, i64 batch, i64 head, i64 query) {
  const i64 keys = p.keys, first = offset_of(p.bias, batch, query, head);
  gather_row(row, p.bias.data, p.dtype, first, keys, p.bias.column_stride);
  int near = 0;
  if (p.dtype == kBool) {
    for (i64 j = 0; j < keys; ++j) row[j] = row[j] != 0 ? 0 : -INFINITY;
  } else {
    for (i64 j = 0; j < keys; ++j) near |= row[j] >= kNearBias;
  }
  std::fill(row + keys, row + p.map.key_blocks * kMaskBlock, row[keys - 1]);
  return near && p.is_only_mask ? kFarBias : -INFINITY;
}

// Maps one strip: the row of blocks that belongs to 64 queries.
template <class T>
void map_strip(const BlockMapParams& p, i64 strip) {
  const i64 matrix = strip / p.map.query_blocks, blocks = p.map.key_blocks;
  const i64 first_query = strip % p.map.query_blocks * kMaskBlock;
  const i64 queries = std::min<i64>(kMaskBlock, p.queries - first_query);
  u8* kinds = p.map.kinds + strip * blocks;
  u64* bits = static_cast<u64*>(p.map.bits) + strip * blocks * kMaskBlock;
  T* row = scratch<T>(blocks * kMaskBlock, 0);
  std::fill_n(kinds, blocks, 0);
  std::fill_n(bits, blocks * kMaskBlock, 0);
  for (i64 i = 0; i < queries; ++i) {
    const T hidden = read_biases(p, row, matrix / p.heads, matrix % p.heads, first_query + i);
    // Where the queries end within the block, the last one's bit fills the remaining bits too.
    const u64 bit = (i + 1 < queries ? 1ull : ~0ull) << i;
    for (i64 block = 0; block < blocks; ++block) {
      const T* biases = row + block * kMaskBlock;
      int kind = 0;
#pragma omp simd reduction(| : kind)
      for (int j = 0; j < kMaskBlock; ++j) {
        const int seen = biases[j] == 0 ? int(kSomeSeen) : kSomeSeen | kSomeAdded;
        kind |= biases[j] <= hidden ? int(kSomeHidden) : seen;
      }
      kinds[block] |= kind;
      if (!(kind & kSomeSeen)) continue;
      u64* words = bits + block * kMaskBlock;
#pragma omp simd
      for (int j = 0; j < kMaskBlock; ++j) words[j] |= biases[j] <= hidden ? 0 : bit;
    }
  }
}

}  // namespace

MF_EXPORT(attention_block_map)(const BlockMapParams& p) {
  const i64 strips = p.batch * p.heads * p.map.query_blocks;
  parallel_for(strips, std::min<i64>(p.queries, kMaskBlock) * p.keys, [&](i64 begin, i64 end) {
    for (i64 strip = begin; strip < end; ++strip) {
      with_real_type(p.dtype, [&](auto real) { map_strip<decltype(real)>(p, strip); });
    }
  });
}
