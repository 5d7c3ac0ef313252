// The parameters of attention's kernels, and the two rules that the CPU and CUDA must agree on:
// which rows make up a sequence, and which probabilities dropout keeps.
//
// Attention computes softmax(cap(scale q k^T) + bias) v, where the optional cap squashes scores as
// cap tanh(score / cap). Several query heads may share one key head. Sequences are either the
// entries of a batch, or are packed end to end along the rows and delimited by `query_starts`.
#pragma once
#include "common/block_map.h"
#include "common/philox.h"

// In the order of MASK_TYPES in miniflow/primitives/attention/problem.py.
enum MaskType : i64 { kNoMask, kCausalFromTopLeft, kCausalFromBottomRight };

// A [batch, row, head, column] tensor, with strides in elements. An axis that broadcasts has stride
// 0, and so has the batch axis of packed sequences.
struct AttentionTensor {
  void* data;
  i64 batch_stride;
  i64 row_stride;
  i64 head_stride;
  i64 column_stride;
};

struct AttentionParams {
  AttentionTensor q;
  AttentionTensor k;
  AttentionTensor v;
  AttentionTensor out;
  // Each query's log-sum-exp (lse) of its scores, which the backward pass needs. It has the compute
  // type, in a form that only the same device's kernels read, and is -inf for a query that sees no
  // key. With a bias it is stored as two numbers, because the logarithm of the weights' total would
  // be rounded away if it were added to a score of -1e9.
  AttentionTensor lse;
  AttentionTensor bias;  // rows are a sequence's queries, and columns its keys; may be null
  BlockMap mask;         // the block map of the bias or boolean mask; may be null
  // A sink is an extra score in each query's softmax that has no value to go with it. Sinks have
  // the compute type, and may be null.
  AttentionTensor sinks;
  i64 dtype;
  i64 bias_dtype;
  i64 batch;
  i64 heads;
  i64 key_heads;
  i64 queries;  // the most queries in any sequence
  i64 keys;
  i64 head_size;
  i64 value_size;
  const int* query_starts;  // null unless the sequences are packed
  const int* key_starts;
  const int* key_lengths;  // may be null
  i64 query_rows;          // the rows of q, which no query start may exceed
  i64 key_rows;
  i64 mask_type;
  Scalar diagonal_offset;
  Scalar window;  // zero for none
  Scalar scale;
  Scalar cap;        // zero for none
  Scalar dropout_p;  // zero for none
  Scalar dropout_key;
  Fault bad_start;
  Fault bad_length;
};

// The caller has already zeroed the rows that belong to no sequence, in the gradients and in `out`.
struct AttentionGradParams {
  AttentionParams forward;
  AttentionTensor dout;
  AttentionTensor dq;
  AttentionTensor dk;
  AttentionTensor dv;
  AttentionTensor dbias;   // may be null; in the compute type, zeroed, and then added to
  AttentionTensor dsinks;  // may be null; each query's share, in the compute type
};

struct BlockMapParams {
  AttentionTensor bias;
  BlockMap map;
  i64 dtype;  // with kBool, true means that the key is seen
  i64 batch;  // these four are the sizes of the bias
  i64 heads;
  i64 queries;
  i64 keys;
  i64 is_only_mask;  // false if something else, such as a causal mask, may also hide keys
};

MF_INLINE i64 offset_of(const AttentionTensor& x, i64 batch, i64 row, i64 head) {
  return batch * x.batch_stride + row * x.row_stride + head * x.head_stride;
}

struct AttentionSequence {
  i64 first_query, queries;
  i64 first_key, keys;
  // Query i sees the band of keys from i + earliest to i + diagonal, counted within the sequence.
  i64 earliest, diagonal;
};

MF_INLINE AttentionSequence with_band(const AttentionParams& p, AttentionSequence s) {
  const i64 offset = integer_of(p.diagonal_offset), window = integer_of(p.window);
  const i64 most = s.queries + s.keys, reach = window && window < most ? window - 1 : most;
  const i64 corner = p.mask_type == kCausalFromBottomRight ? s.keys - s.queries : 0;
  s.earliest = corner - reach;
  s.diagonal = corner + (p.mask_type == kNoMask || offset > reach ? reach : offset);
  return s;
}

// Finds a sequence's rows. If its starts or length are bad, reports a fault and returns no rows.
MF_INLINE AttentionSequence sequence_of(const AttentionParams& p, i64 batch) {
  AttentionSequence s = {0, p.queries, 0, p.keys};
  const i64 length = p.key_lengths ? p.key_lengths[batch] : 0;  // loaded along with the starts
  if (p.query_starts) {
    s.first_query = p.query_starts[batch];
    s.first_key = p.key_starts[batch];
    s.queries = p.query_starts[batch + 1] - s.first_query;
    s.keys = p.key_starts[batch + 1] - s.first_key;
    const bool rising = s.first_query >= 0 && s.queries >= 0 && s.first_key >= 0 && s.keys >= 0;
    const bool inside =
        s.first_query + s.queries <= p.query_rows && s.first_key + s.keys <= p.key_rows;
    if (!rising || !inside || s.queries > p.queries || (s.keys > p.keys && !p.key_lengths)) {
      report(p.bad_start, batch);
      return {};
    }
  }
  if (p.key_lengths) {
    if (length < 0 || length > s.keys || length > p.keys) {
      report(p.bad_length, length);
      return {};
    }
    s.keys = length;
  }
  return with_band(p, s);
}

// Dropout. One Philox call returns a block of random bits that decides 16 probabilities: those of
// the queries {0, 1, 8, 9} + 2a and the keys {0, 1, 8, 9} + 2b of a 16 x 16 tile. Two neighbouring
// lanes of a tensor core hold exactly these elements, whether the tile is transposed or not.
MF_INLINE u64 dropout_block(const AttentionParams& p, i64 batch, i64 head, i64 query, i64 key) {
  const u64 tile_row = u64(batch * p.heads + head) * ((p.queries + 15) >> 4) + (query >> 4);
  const u64 tile = tile_row * ((p.keys + 15) >> 4) + (key >> 4);
  return tile * 16 + (query & 6) * 2 + (key & 6) / 2;
}

MF_INLINE int dropout_word(i64 query, i64 key) { return (query & 1) * 2 + (key & 1); }

// The probability of dropping, as a fraction of 2^32.
MF_INLINE u32 dropout_threshold(const AttentionParams& p) {
  const double scaled = real_of(p.dropout_p) * 0x1p32;
  return scaled < 0x1p32 ? u32(scaled) : ~0u;
}

// What a kept probability is multiplied by.
MF_INLINE double dropout_scale(const AttentionParams& p) {
  const double kept = 1 - real_of(p.dropout_p);
  return kept > 0 ? 1 / kept : 0;
}

// Draws a block's 16 verdicts. Each is the top bit of a byte, where 1 means keep. One subtraction
// compares four 7-bit draws with the threshold. Seven bits are coarse, so each block rounds the
// threshold up or down at random, which makes the probability exact on average.
MF_INLINE RandomBlock dropout_verdicts(u64 key, u64 block, u32 threshold) {
  const RandomBlock bits = philox(key, block);
  const u32 a = bits.word[0], b = bits.word[1], c = bits.word[2], d = bits.word[3];
  const u32 noise = a ^ b ^ c ^ d;                           // independent of any single word
  const u32 rounded = (threshold / 2 + (noise >> 8)) >> 24;  // from 0 to 128
  const u32 tops = 0x80808080, four = rounded * 0x01010101;
  return {{(a | tops) - four, (b | tops) - four, (c | tops) - four, (d | tops) - four}};
}

MF_INLINE int dropout_byte(i64 query, i64 key) { return (query & 8) / 4 + (key & 8) / 8; }

// Whether a probability is kept, given its word of the verdicts.
MF_INLINE bool dropout_verdict(u32 word, i64 query, i64 key) {
  return word >> (8 * dropout_byte(query, key) + 7) & 1;
}

// Whether dropout keeps one probability. The fast kernels match this with fewer Philox calls.
MF_INLINE bool dropout_keeps(const AttentionParams& p, i64 batch, i64 head, i64 query, i64 key) {
  const u64 block = dropout_block(p, batch, head, query, key);
  const RandomBlock verdicts =
      dropout_verdicts(integer_of(p.dropout_key), block, dropout_threshold(p));
  return dropout_verdict(verdicts.word[dropout_word(query, key)], query, key);
}

// Writes element `index` of `out`, a contiguous [batch, head, query, key] tensor of the factors
// that dropout multiplies the probabilities by.
template <class T>
MF_INLINE void write_dropout_factor(const AttentionParams& p, i64 index) {
  const i64 row = index / p.keys, matrix = row / p.queries;
  const bool kept =
      dropout_keeps(p, matrix / p.heads, matrix % p.heads, row % p.queries, index % p.keys);
  static_cast<T*>(p.out.data)[index] = kept ? T(dropout_scale(p)) : T(0);
}
