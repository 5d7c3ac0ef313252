// Attention's forward pass on the CPU, with a running softmax (Dao et al., 2022).
//
// `attend` takes a block of queries past the keys, a tile at a time. For each query it keeps the
// largest score so far (the peak), the total of the weights exp(score - peak), and the weighted sum
// of the values. When a tile raises the peak, the total and the sums are scaled down to match.
// Dividing the sums by the total at the end gives the exact softmax, with no full score matrix.
//
// `decode` is a separate path for sequences of one query, as in text generation.
#include "cpu/attention_tile.h"

namespace {

using namespace tiles;

template <class T>
struct Workspace {
  T q[kMaxColumns * kMaxTileQueries];
  T sums[kMaxColumns * kMaxTileQueries];
  T weights[kTileKeys * kMaxTileQueries];
  T spare[2 * kTileKeys * kMaxTileQueries];
  T peaks[kMaxTileQueries];   // each query's largest score so far
  T totals[kMaxTileQueries];  // and the sum of its weights, exp(score - peak)
};

// Turns the scores of one vector of queries into weights, and updates their peaks and totals.
// Returns the factor that the earlier sums must be multiplied by, since the peak may have risen.
template <class T>
Vector<T> update_softmax(Block<T> scores, i64 keys, T* peaks, T* totals) {
  const auto larger = [](Vector<T> a, Vector<T> b) { return a > b ? a : b; };
  const Vector<T> old_peak = load(peaks);
  Vector<T> peak = old_peak;
  for (i64 j = 0; j < keys; j += 2) {  // in pairs, which halves the chain of dependent steps
    peak = larger(peak, larger(load(scores.row(j)), load(scores.row(std::min(j + 1, keys - 1)))));
  }
  const Vector<T> shift = peak == kHidden<T> ? Vector<T>{} : peak;
  const Vector<T> fade = weight_of(old_peak - shift);
  Vector<T> total = {};
  for (i64 j = 0; j < keys; ++j) {
    const Vector<T> weight = weight_of(load(scores.row(j)) - shift);
    store(scores.row(j), weight);
    total += weight;
  }
  store(peaks, peak);
  store(totals, load(totals) * fade + total);
  return fade;
}

template <class T>
void scale_columns(Block<T> x, i64 rows, Vector<T> factors) {
  for (i64 i = 0; i < rows; ++i) store(x.row(i), load(x.row(i)) * factors);
}

// Computes the output and the log-sum-exp of one block of queries.
template <class T>
void attend(const Head& head, const KeysAndValues<T>& packed, NextTask* next_task,
            i64 first_query) {
  const AttentionParams& p = head.p;
  const i64 width = tile_width(p), queries = std::min(width, head.sequence.queries - first_query);
  Workspace<T>& w = *scratch<Workspace<T>>(1, kTileShelf);
  const Block<T> q{w.q, width}, sums{w.sums, width}, weights{w.weights, width};
  pack(q, head.query_rows(p.q, first_query).transposed(), p.head_size, queries);
  std::fill_n(w.peaks, width, head.sink<T>());
  std::fill_n(w.totals, width, p.sinks.data ? 1 : 0);

  Tile<T> tile{head, packed, next_task, first_query, queries};
  while (tile.advance()) {
    tile.score(weights, q, w.spare);
    for (i64 i = 0; i < queries; i += kLanes<T>) {
      const auto fade = update_softmax(weights.from(0, i), tile.keys, w.peaks + i, w.totals + i);
      if (tile.count > 1) scale_columns(sums.from(0, i), p.value_size, fade);
    }
    if (real_of(p.dropout_p) > 0) {
      tile.draw_dropout({w.spare, width});
      for (i64 at = 0; at < tile.keys * width; ++at) w.weights[at] *= w.spare[at];
    }
    tile.add_weighted(sums, packed.values, p.value_size, weights);
  }

  if (!tile.count) std::fill_n(w.sums, p.value_size * width, 0);  // there was no key to see
  for (i64 i = 0; i < queries; i += kLanes<T>) {
    const Vector<T> total = load(w.totals + i);
    scale_columns(sums.from(0, i), p.value_size, total == 0 ? total : 1 / total);
  }
  unpack(head.query_rows(p.out, first_query), sums.transposed(), queries, p.value_size, w.q);
  for (i64 i = 0; i < queries; ++i) head.write_lse(first_query + i, w.peaks[i], w.totals[i]);
}

// A task takes one key head of one sequence. If those do not divide evenly among the threads,
// several tasks take turns at a key head's blocks of queries. Taking turns also balances the work
// under a causal mask, where later queries see more keys.
template <class T>
void attend_in_tiles(const AttentionParams& p) {
  const i64 width = tile_width(p), group = p.heads / p.key_heads, units = p.batch * p.key_heads;
  const i64 threads = pool::thread_count(), blocks = group * ceil_div(p.queries, width);
  const i64 parts = units % threads && blocks ? std::min(ceil_div(4 * threads, units), blocks) : 1;
  for_each_task(p, units * parts, [&](i64 task) {
    const Head leader = leader_of(p, task / parts);
    NextTask next_task(p, task / parts);
    const i64 queries = leader.sequence.queries;
    const KeysAndValues<T> packed(leader, leader.keys_seen_by(queries - 1));
    for (i64 block = task % parts; block < group * ceil_div(queries, width); block += parts) {
      const Head head{p, leader.sequence, leader.batch, leader.head + block % group};
      attend(head, packed, &next_task, block / group * width);
    }
  });
}

// Turns one query's dot products with the keys from `first` on into probabilities, in place.
template <class T>
void softmax_row(const Head& head, T* row, i64 first, i64 keys, T* spare) {
  const AttentionParams& p = head.p;
  rescale(row, keys, T(real_of(p.scale)));
  if (const T cap = real_of(p.cap)) apply_cap(row, keys, cap);
  if (p.bias.data) {
    head.read_bias(spare, 0, first, keys);
    for (i64 j = 0; j < keys; ++j) row[j] += spare[j];
  }
  for (i64 j = 0; p.mask.kinds && j < keys; ++j) {
    if (!(*head.bits_at(0, first + j) & 1)) row[j] = kHidden<T>;
  }
  std::fill(row + keys, row + padded<T>(keys), kHidden<T>);
  T peak = head.sink<T>();
#pragma omp simd reduction(max : peak)
  for (i64 j = 0; j < keys; ++j) peak = row[j] > peak ? row[j] : peak;
  const T shift = peak == kHidden<T> ? 0 : peak;
  Vector<T> totals = {};
  for (i64 j = 0; j < keys; j += kLanes<T>) {
    const Vector<T> weights = weight_of(load(row + j) - shift);
    store(row + j, weights);
    totals += weights;
  }
  const T total = sum_of_lanes<T>(totals) + weight_of(splat(head.sink<T>() - shift))[0];
  if (total != 0) rescale(row, keys, 1 / total);
  head.write_lse(0, peak, total);
}

// Attends with the single query of each of `count` heads that share a key head. A tile would use
// only one lane of each vector, so here a vector's lanes are keys instead. The key and value cache
// is read once, in place.
template <class T>
void decode(const Head& first, i64 count) {
  const AttentionParams& p = first.p;
  const auto sibling = [&](i64 i) { return Head{p, first.sequence, first.batch, first.head + i}; };
  const auto is_hidden = [&](i64 key) {
    u8 kind = 0;
    for (i64 i = 0; i < count; ++i) kind |= sibling(i).kind_at(0, key);
    return !(kind & kSomeSeen);
  };
  i64 begin = first.first_seen_by(0), end = first.keys_seen_by(0);
  while (begin < end && is_hidden(begin)) begin += kMaskBlock - begin % kMaskBlock;
  while (begin < end && is_hidden(end - 1)) end -= 1 + (end - 1) % kMaskBlock;
  const i64 keys = std::max<i64>(end - begin, 0), pitch = padded<T>(p.value_size);
  Workspace<T>& w = *scratch<Workspace<T>>(1, kTileShelf);
  const Block<T> q{w.q, kMaxColumns}, sums{w.sums, pitch};
  const Block<T> weights{scratch<T>((count + 1) * padded<T>(keys), kKeysShelf), padded<T>(keys)};

  Stored queries = first.query_rows(p.q, 0);
  queries.row_stride = p.q.head_stride;
  pack(q, queries, count, p.head_size);
  with_elements<T>(first.key_rows(p.k).from(begin, 0),
                   [&](auto k) { dot_rows(weights, q, k, count, keys, p.head_size); });
  for (i64 i = 0; i < count; ++i) {
    softmax_row(sibling(i), weights.row(i), begin, keys, weights.row(count));
  }

  constexpr i64 kBand = 32;
  const Stored v = first.key_rows(p.v).from(begin, 0);
  const bool readable = v.has_dense_rows_of<T>() && pitch == p.value_size;
  std::fill_n(w.sums, count * pitch, 0);
  for (i64 j = 0; j < keys; j += kBand) {
    const i64 depth = std::min(kBand, keys - j);
    const Block<T> values = readable ? v.from(j, 0).as<T>() : Block<T>{w.spare, pitch};
    if (!readable) pack(values, v.from(j, 0), depth, p.value_size);
    multiply<T>({sums, weights.from(0, j), values, sums}, count, p.value_size, depth);
  }

  Stored out = first.query_rows(p.out, 0);
  out.row_stride = p.out.head_stride;
  unpack(out, sums, count, p.value_size, w.q);

  // A NaN may have come from a value that the mask hides. The tiled path skips hidden values, so
  // such a head is computed again there.
  bool suspect[kMaxDotRows];
  for (i64 i = 0; i < count; ++i) suspect[i] = p.mask.kinds && !rescale(sums.row(i), pitch, T(1));
  for (i64 i = 0; i < count; ++i) {
    if (suspect[i]) attend(sibling(i), KeysAndValues<T>(first, first.keys_seen_by(0)), nullptr, 0);
  }
}

template <class T>
void decode_all(const AttentionParams& p) {
  const i64 group = p.heads / p.key_heads, heads = p.batch * p.heads;
  const i64 tasks = std::min<i64>(heads, pool::thread_count());
  for_each_task(p, tasks, [&](i64 task) {
    for (i64 at = heads * task / tasks, end = heads * (task + 1) / tasks; at < end;) {
      const i64 count = std::min<i64>({end - at, group - at % group, kMaxDotRows});
      const Head first{p, sequence_of(p, at / p.heads), at / p.heads, at % p.heads};
      if (first.sequence.queries) decode<T>(first, count);
      at += count;
    }
  });
}

}  // namespace

MF_EXPORT(attention)(const AttentionParams& p) {
  const bool decoding = p.queries == 1 && p.k.column_stride == 1 && real_of(p.dropout_p) == 0;
  with_real_type(p.dtype, [&](auto real) {
    decoding ? decode_all<decltype(real)>(p) : attend_in_tiles<decltype(real)>(p);
  });
}
