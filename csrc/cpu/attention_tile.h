// The code that attention's forward and backward passes share on the CPU. Neither pass stores the
// whole matrix of scores. Each takes a block of queries, and moves a Tile of scores along the keys,
// skipping the keys that are hidden.
//
// Tiles are transposed: a row is a key, and a vector's lanes are queries. The softmax then runs
// down columns and never sums across lanes. Keys and values are read one number at a time, so they
// need no transposing and may have any size.
#pragma once
#include "common/attention.h"
#include "cpu/microkernel.h"

namespace MF_ISA::tiles {

using namespace matrix;

// Tiles begin at multiples of kSquare, because dropout draws its bits for squares of that side.
constexpr i64 kSquare = 16, kMaxTileQueries = kMaskBlock, kTileKeys = 128;
constexpr i64 kMaxColumns = 256;  // the limit of widest_head in primitives/attention/problem.py

template <class T>
constexpr T kHidden = -INFINITY;

enum Shelf { kTileShelf, kKeysShelf, kGradientsShelf };

// The number of queries in a tile. A causal mask wastes half of each tile on the diagonal, so short
// sequences get narrower tiles.
inline i64 tile_width(const AttentionParams& p) {
  const bool narrow = p.queries <= 32 || (p.mask_type != kNoMask && p.keys <= 512);
  return narrow ? 32 : kMaxTileQueries;
}

// Calls body(task) for each task, in parallel unless that would cost more than it saves.
template <class Body>
void for_each_task(const AttentionParams& p, i64 tasks, const Body& body) {
  const double scores = double(p.batch * p.heads) * (p.queries + 4) * p.keys;
  if (scores * (p.head_size + p.value_size) >= 1 << 18) return parallel_tasks(tasks, body);
  for (i64 task = 0; task < tasks; ++task) body(task);
}

// Computes exp(x) for x <= 0, in half the instructions of math::exp. The largest weight is 1, so
// weights below 2^-100 are negligible. They become zero, since their products would otherwise be
// subnormals, which are slow.
MF_INLINE Vector<float> weight_of(Vector<float> x) {
  using Bits = Vector<u32>;
  constexpr float kLog2e = 1.44269504f, kRounder = 0x1.8p23f + 127;
  const Vector<float> shifted = x * kLog2e + kRounder;  // its low bits now hold 2^n's exponent
  const Vector<float> f = x * kLog2e - (shifted - kRounder);  // exp(x) = 2^n 2^f
  Vector<float> y = f * 0.00132647272f + 0.00967151281f;      // a minimax fit, good to 1e-7
  y = y * f + 0.0555073374f;
  y = y * f + 0.240222421f;
  y = y * f + 0.693146978f;
  y = y * f + 1.0f;
  return x < -69.3f ? Vector<float>{} : y * Vector<float>(Bits(shifted) << 23);
}

MF_INLINE Vector<double> weight_of(Vector<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = math::exp(x[lane]);
  return x;
}

// Multiplies `count` numbers, in whole vectors, by `factor`. Returns whether all are finite.
template <class T>
bool rescale(T* x, i64 count, T factor) {
  using Bits = Vector<u32>;
  Bits poison = {};
  for (i64 i = 0; i < count; i += kLanes<T>) {
    const Vector<T> scaled = load(x + i) * factor;
    store(x + i, scaled);
    poison |= Bits(scaled - scaled);  // zero, or NaN
  }
  return sum_of_lanes<T>(Vector<T>(poison)) == 0;
}

// One query head of one sequence. Rows are counted within the sequence.
struct Head {
  const AttentionParams& p;
  AttentionSequence sequence;
  i64 batch, head;

  i64 key_head() const { return head / (p.heads / p.key_heads); }
  i64 first_seen_by(i64 query) const { return std::max<i64>(query + sequence.earliest, 0); }
  i64 keys_seen_by(i64 query) const {
    return std::clamp<i64>(query + sequence.diagonal + 1, 0, sequence.keys);
  }

  Stored rows(const AttentionTensor& x, i64 dtype, i64 row, i64 of_head) const {
    return {x.data, dtype, offset_of(x, batch, row, of_head), x.row_stride, x.column_stride};
  }
  Stored query_rows(const AttentionTensor& x, i64 query) const {
    return rows(x, p.dtype, sequence.first_query + query, head);
  }
  Stored key_rows(const AttentionTensor& x) const {
    return rows(x, p.dtype, sequence.first_key, key_head());
  }
  template <class T>
  T& lse(i64 query, int part = 0) const {
    return query_rows(p.lse, query).as<T>()(0, part);
  }
  template <class T>
  void write_lse(i64 query, T peak, T total) const {
    lse<T>(query) = p.bias.data ? peak : peak + math::log(total);
    if (p.bias.data) lse<T>(query, 1) = total;
  }

  template <class T>
  T sink() const {
    return p.sinks.data ? query_rows(p.sinks, 0).as<T>()(0, 0) : kHidden<T>;
  }
  template <class T>
  void read_bias(T* row, i64 query, i64 key, i64 count) const {
    const Stored bias = rows(p.bias, p.bias_dtype, query, head);
    gather_row(row, bias.data, bias.dtype, bias.index(0, key), count, bias.column_stride);
  }

  u8 kind_at(i64 query, i64 key) const {
    return p.mask.kinds ? p.mask.kinds[block_at(p.mask, batch, head, query, key)] : u8(kSomeSeen);
  }
  // The mask's bits: a word for each key from `key` to its block's end, with a bit for each query.
  const u64* bits_at(i64 query, i64 key) const {
    const i64 block = block_at(p.mask, batch, head, query, key);
    return static_cast<const u64*>(p.mask.bits) + block * kMaskBlock + key % kMaskBlock;
  }
};

// A unit is one key head of one sequence. Returns the first query head that uses this key head.
inline Head leader_of(const AttentionParams& p, i64 unit) {
  const i64 batch = unit / p.key_heads;
  return {p, sequence_of(p, batch), batch, unit % p.key_heads * (p.heads / p.key_heads)};
}

// Prefetches the next task's rows during this task's matrix products. A head's rows are short and
// far apart, so the hardware does not prefetch them, and in a short sequence the wait shows.
class NextTask {
 public:
  NextTask(const AttentionParams& p, i64 unit)
      : head_(leader_of(p, std::min(unit + 1, p.batch * p.key_heads - 1))) {
    fetch_keys(p.k, p.v);
    fetch_queries(p.q, p.out);
  }

  // Each of these queues two tensors: one of head_size columns, and one of value_size columns.
  void fetch_keys(const AttentionTensor& k, const AttentionTensor& v) {
    fetch(head_.key_rows(k), head_.key_rows(v), head_.sequence.keys);
  }
  void fetch_queries(const AttentionTensor& q, const AttentionTensor& out) {
    fetch(head_.query_rows(q, 0), head_.query_rows(out, 0), head_.sequence.queries);
  }

  Lookahead* unfinished_pair() {
    while (done_ < count_ && !pairs_[done_][0].rows && !pairs_[done_][1].rows) ++done_;
    return done_ < count_ ? pairs_[done_] : nullptr;
  }

 private:
  void fetch(const Stored& first, const Stored& second, i64 rows) {
    if (rows > 512) return;  // so many rows would be evicted again before they are used
    pairs_[count_][0] = {first, rows, head_.p.head_size};
    pairs_[count_++][1] = {second, rows, head_.p.value_size};
  }

  Head head_;
  Lookahead pairs_[4][2];
  int count_ = 0, done_ = 0;
};

// Replaces each score by cap tanh(score / cap). If `slopes` is given, it gets the derivatives.
template <class T>
void apply_cap(T* scores, i64 count, T cap, T* slopes = nullptr) {
  const T inverse = 1 / cap;
#pragma omp simd
  for (i64 i = 0; i < count; ++i) scores[i] = math::tanh(scores[i] * inverse);
  for (i64 i = 0; slopes && i < count; ++i) slopes[i] = 1 - scores[i] * scores[i];
  for (i64 i = 0; i < count; ++i) scores[i] *= cap;
}

MF_INLINE u64 bits_before(i64 count) {
  return count <= 0 ? 0 : count >= 64 ? ~0ull : (1ull << count) - 1;
}

// A copy in dense rows of a key head's first `count` keys, times the scale, and of their values.
// The original rows often lie a power of two apart, and would crowd into a few of the cache's sets.
template <class T>
struct KeysAndValues {
  Block<T> keys, values;
  bool finite;

  KeysAndValues(const Head& head, i64 count) {
    const AttentionParams& p = head.p;
    const i64 key_pitch = padded<T>(p.head_size), value_pitch = padded<T>(p.value_size);
    keys = {scratch<T>(count * (key_pitch + value_pitch), kKeysShelf), key_pitch};
    values = {keys.row(count), value_pitch};
    pack(keys, head.key_rows(p.k), count, p.head_size);
    pack(values, head.key_rows(p.v), count, p.value_size);
    finite = rescale(keys.data, count * key_pitch, T(real_of(p.scale)));
    finite &= rescale(values.data, count * value_pitch, T(1));
  }
};

// The scores of a block of queries against a run of keys. Call `advance` to reach each run in turn.
template <class T>
struct Tile {
  const Head& head;
  const KeysAndValues<T>& packed;
  NextTask* next_task;  // may be null
  i64 first_query, queries;
  i64 first_key = head.first_seen_by(first_query) / kSquare * kSquare, keys = 0;
  i64 count = 0;  // how many runs of keys have been visited, this one included
  u8 kind = 0;

  // Moves to the next run of keys that any of the queries may see. Returns false if none is left.
  bool advance() {
    const i64 end = head.keys_seen_by(first_query + queries - 1);
    first_key += keys, keys = 0, kind = 0;
    while (first_key + keys < end && keys < kTileKeys) {
      const u8 next = kind_of_square(first_key + keys);
      if (next & kSomeSeen) {
        kind |= next, keys = std::min(keys + kSquare, end - first_key);
      } else if (keys == 0) {
        first_key += kSquare;
      } else {
        break;
      }
    }
    count += keys > 0;
    return keys > 0;
  }

  u8 kind_of_square(i64 key) const {
    const u8 of_block = head.kind_at(first_query, key);
    if (!(of_block & kSomeSeen && of_block & kSomeHidden)) return of_block;
    const u64* bits = head.bits_at(first_query, key);
    u64 any = 0;
    for (i64 j = 0; j < kSquare; ++j) any |= bits[j];
    return any >> first_query % kMaskBlock & bits_before(queries) ? of_block : u8(kSomeHidden);
  }

  // A bit for each of the queries that see the tile's key j.
  u64 seeing(i64 j) const {
    const AttentionSequence& s = head.sequence;
    const i64 distance = first_key + j - first_query;
    const u64 band = bits_before(distance - s.earliest + 1) & ~bits_before(distance - s.diagonal);
    if (!(kind & kSomeHidden)) return band;
    return band & *head.bits_at(first_query, first_key + j) >> first_query % kMaskBlock;
  }

  void multiply(Product<T> product, i64 rows, i64 columns, i64 depth) const {
    product.lookaheads = next_task ? next_task->unfinished_pair() : nullptr;
    matrix::multiply(product, rows, columns, depth);
  }

  // Writes scores(key, query), with kHidden where the key is hidden from the query. `q` is
  // transposed, and `spare` must have room for two tiles.
  void score(Block<T> scores, Block<T> q, T* spare, T* slopes = nullptr) const {
    multiply({scores, packed.keys.from(first_key, 0), q}, keys, queries, head.p.head_size);
    if (const T cap = real_of(head.p.cap)) {
      for (i64 at = 0; at < keys * scores.row_stride; at += scores.row_stride) {
        apply_cap(scores.data + at, padded<T>(queries), cap, slopes ? slopes + at : nullptr);
      }
      if (slopes) hide({slopes, scores.row_stride}, 0);
    }
    if (kind & kSomeAdded) add_bias(scores, spare);
    hide(scores, kHidden<T>);
  }

  void hide(Block<T> x, T value) const {
    using Flags = decltype(Vector<T>{} == 0);
    Flags lane_bits;
    for (int i = 0; i < kLanes<T>; ++i) lane_bits[i] = 1 << i;
    const u64 all = bits_before(queries);
    for (i64 first = 0; first < keys; first += kSquare) {
      const i64 end = std::min(first + kSquare, keys);
      const bool is_whole = !(head.kind_at(first_query, first_key + first) & kSomeHidden);
      if (is_whole && !(all & ~(seeing(first) & seeing(end - 1)))) continue;
      for (i64 j = first; j < end; ++j) {
        const u64 hidden = all & ~seeing(j);
        for (i64 i = 0; i < queries && hidden >> i; i += kLanes<T>) {
          T* at = x.row(j) + i;
          store(at, (lane_bits & int(hidden >> i)) != 0 ? splat(value) : load(at));
        }
      }
    }
  }

  void add_bias(Block<T> scores, T* spare) const {
    const Block<T> rows{spare, kTileKeys}, bias{rows.row(kMaxTileQueries), scores.row_stride};
    for (i64 i = 0; i < queries; ++i) head.read_bias(rows.row(i), first_query + i, first_key, keys);
    std::fill(rows.row(queries), rows.row(padded<T>(queries)), 0);
    copy(bias, rows.transposed(), keys, padded<T>(queries));
    for (i64 j = 0; j < keys; ++j) {
      for (i64 i = 0; i < queries; i += kLanes<T>) {
        store(scores.row(j) + i, load(scores.row(j) + i) + load(bias.row(j) + i));
      }
    }
  }

  // Writes factors(key, query), which dropout multiplies each weight by.
  void draw_dropout(Block<T> factors) const {
    for (i64 j = 0; j < keys; j += kSquare) {
      for (i64 i = 0; i < queries; i += kSquare) {
        draw_square(factors.from(j, i), first_query + i, first_key + j);
      }
    }
  }

  // A square of 16 keys and 16 queries takes its bits from 16 consecutive Philox blocks.
  void draw_square(Block<T> factors, i64 query, i64 key) const {
    const AttentionParams& p = head.p;
    const u64 seed = integer_of(p.dropout_key);
    const u64 first_block = dropout_block(p, head.batch, head.head, query, key);
    const u32 threshold = dropout_threshold(p);
    const T scale = T(dropout_scale(p));
    u32 words[4][16];
    for (int block = 0; block < 16; ++block) {
      const RandomBlock bits = dropout_verdicts(seed, first_block + block, threshold);
      MF_UNROLLED
      for (int word = 0; word < 4; ++word) words[word][block] = bits.word[word];
    }
    // Every index below is a constant once unrolled, so a row costs a shuffle and a test.
    MF_UNROLLED
    for (int j = 0; j < 16; ++j) {
      u32 verdicts[16], top_bits[16];
      MF_UNROLLED
      for (int i = 0; i < 16; ++i) {
        verdicts[i] = words[dropout_word(i, j)][dropout_block(p, 0, 0, i, j)];
        top_bits[i] = 0x80u << 8 * dropout_byte(i, j);
      }
      T* row = factors.data + j * factors.row_stride;
#pragma omp simd
      for (int i = 0; i < 16; ++i) row[i] = verdicts[i] & top_bits[i] ? scale : 0;
    }
  }

  // Adds to sums(column, query) the sum over this tile's keys of x(key, column) weights(key,
  // query), where x is the packed keys or values. The first tile overwrites the sums instead.
  void add_weighted(Block<T> sums, Block<T> x, i64 columns, Block<T> weights) const {
    x = x.from(first_key, 0);
    if (packed.finite) {
      const Block<T> addend = count > 1 ? sums : Block<T>{};
      return multiply({sums, x.transposed(), weights, addend}, columns, queries, keys);
    }
    // Zero times NaN or infinity is NaN, so this slow path must skip the hidden keys one by one.
    if (count == 1) std::fill(sums.row(0), sums.row(columns), 0);
    for (i64 j = 0; j < keys; ++j) {
      for (i64 i = 0; i < queries; ++i) {
        if (!(seeing(j) >> i & 1)) continue;
        for (i64 c = 0; c < columns; ++c) sums(c, i) += x(j, c) * weights(j, i);
      }
    }
  }
};

}  // namespace MF_ISA::tiles
