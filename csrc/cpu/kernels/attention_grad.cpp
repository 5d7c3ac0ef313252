// Attention's backward pass on the CPU. The forward pass stored no weights, so each tile's weights
// P are computed again from the saved log-sum-exp, and used at once for all the gradients:
//   dS = P * (dout v^T - mean), where mean is each query's dot product of dout and out
//   dq = scale dS k,   dk = scale dS^T q,   dv = P^T dout
#include "cpu/attention_tile.h"

// A task sums the gradients of one key head's keys and values. To make more tasks, `parts` tasks
// may take turns at that head's blocks of queries. Each then leaves its sums in `partial_sums`.
struct CpuAttentionGradParams {
  AttentionGradParams shared;
  i64 parts;
  void* partial_sums;  // [batch, key head, part, part_size] in the compute type; null for one part
  i64 part_size;
};

namespace {

using namespace tiles;

template <class T>
struct Workspace {
  T q[kMaxTileQueries * kMaxColumns], q_transposed[kMaxColumns * kMaxTileQueries];
  T dout[kMaxTileQueries * kMaxColumns], dout_transposed[kMaxColumns * kMaxTileQueries];
  T dq_transposed[kMaxColumns * kMaxTileQueries];
  T weights[kTileKeys * kMaxTileQueries], dscores[kTileKeys * kMaxTileQueries];
  T slopes[kTileKeys * kMaxTileQueries];  // the derivatives of the cap
  T spare[2 * kTileKeys * kMaxTileQueries];
  T lse[kMaxTileQueries];
  T means[kMaxTileQueries];  // each query's dout . out: the mean of its weights' gradients
};

// The gradients of one key head, in dense rows. dk is multiplied by the scale only when written.
template <class T>
struct KeySums {
  Block<T> dk, dv;

  static i64 size(const AttentionParams& p, i64 keys) {
    return keys * (padded<T>(p.head_size) + padded<T>(p.value_size));
  }
  KeySums(const Head& head, T* memory)
      : dk{memory, padded<T>(head.p.head_size)},
        dv{dk.row(head.sequence.keys), padded<T>(head.p.value_size)} {}

  void write(const AttentionGradParams& g, const Head& head) const {
    const i64 keys = head.sequence.keys;
    rescale(dk.data, keys * dk.row_stride, T(real_of(head.p.scale)));
    unpack<T>(head.key_rows(g.dk), dk, keys, head.p.head_size, nullptr);
    unpack<T>(head.key_rows(g.dv), dv, keys, head.p.value_size, nullptr);
  }
};

template <class Scores>
MF_INLINE Scores weight_under(Scores lse, Scores score) {
  const Scores excess = score - lse, zero = {};
  return weight_of(zero < excess ? zero : excess);  // rounding may overshoot
}

// Works in place: w.weights goes from scores to the weights after dropout, and w.dscores from the
// weights' gradients to the scores' gradients.
template <bool kDropout, class T>
void softmax_backward(Workspace<T>& w, const Tile<T>& tile, i64 width) {
  const i64 end = tile.keys * width;
  for (i64 i = 0; i < tile.queries; i += kLanes<T>) {
    const Vector<T> lse = load(w.lse + i), mean = load(w.means + i), zero = {};
    for (i64 at = i; at < end; at += width) {
      const Vector<T> score = load(w.weights + at), weight = weight_under(lse, score);
      const Vector<T> factor = kDropout ? load(w.spare + at) : splat(T(1));
      const Vector<T> dscore = weight * (load(w.dscores + at) * factor - mean);
      store(w.weights + at, score == kHidden<T> ? zero : weight * factor);
      store(w.dscores + at, score == kHidden<T> ? zero : dscore);
    }
  }
}

template <class T>
void add_to_dbias(const AttentionTensor& dbias, const Tile<T>& tile, Block<T> dscores, T* spare) {
  const Stored target = tile.head.rows(dbias, dtype_of<T>, tile.first_query, tile.head.head);
  const Block<T> sums = target.as<T>().from(0, tile.first_key), terms{spare, kTileKeys};
  copy(terms, dscores.transposed(), tile.queries, tile.keys);
  for (i64 i = 0; i < tile.queries; ++i) {
    for (i64 j = 0; j < tile.keys; ++j) sums(i, j) += terms(i, j);
  }
}

// Writes dq for one block of queries, and adds their share to the other gradients.
template <class T>
void attend_backward(const AttentionGradParams& g, const Head& head, const KeysAndValues<T>& packed,
                     const KeySums<T>& sums, NextTask* next_task, i64 first_query) {
  const AttentionParams& p = head.p;
  const i64 width = tile_width(p), queries = std::min(width, head.sequence.queries - first_query);
  Workspace<T>& w = *scratch<Workspace<T>>(1, kTileShelf);
  const Block<T> q{w.q, padded<T>(p.head_size)}, dout{w.dout, padded<T>(p.value_size)};
  const Block<T> q_transposed{w.q_transposed, width}, dout_transposed{w.dout_transposed, width};
  const Block<T> dq{w.dq_transposed, width}, weights{w.weights, width}, dscores{w.dscores, width};

  const Block<T> out{w.dq_transposed, dout.row_stride};  // borrows dq's memory until dq starts
  pack(q, head.query_rows(p.q, first_query), queries, p.head_size);
  pack(dout, head.query_rows(g.dout, first_query), queries, p.value_size);
  pack(out, head.query_rows(p.out, first_query), queries, p.value_size);
  std::fill(q.row(queries), q.row(width), 0);
  std::fill(dout.row(queries), dout.row(width), 0);
  copy(q_transposed, q.transposed(), q.row_stride, padded<T>(queries));
  for (i64 i = 0; i < width; ++i) w.lse[i] = i < queries ? head.lse<T>(first_query + i) : 0;
  // With a bias, the recomputed weights are not yet divided by their total. Every gradient is
  // linear in dout, so dividing dout instead gives the same result.
  for (i64 i = 0; i < queries && p.bias.data; ++i) {
    const T total = head.lse<T>(first_query + i, 1);
    if (total != 0) rescale(dout.row(i), dout.row_stride, 1 / total);
  }
  copy(dout_transposed, dout.transposed(), dout.row_stride, padded<T>(queries));
  for (i64 i = 0; i < width; ++i) {
    Vector<T> products = {};
    for (i64 c = 0; c < p.value_size && i < queries; c += kLanes<T>) {
      products += load(dout.row(i) + c) * load(out.row(i) + c);
    }
    w.means[i] = sum_of_lanes<T>(products);
  }
  for (i64 i = 0; g.dsinks.data && i < queries; ++i) {
    const T sink = head.sink<T>(), weight = sink == kHidden<T> ? 0 : math::exp(sink - w.lse[i]);
    head.query_rows(g.dsinks, first_query + i).as<T>()(0, 0) = -weight * w.means[i];
  }

  Tile<T> tile{head, packed, next_task, first_query, queries};
  while (tile.advance()) {
    const Block<T> values = packed.values.from(tile.first_key, 0);
    const Block<T> dk = sums.dk.from(tile.first_key, 0), dv = sums.dv.from(tile.first_key, 0);
    tile.score(weights, q_transposed, w.spare, w.slopes);
    tile.multiply({dscores, values, dout_transposed}, tile.keys, queries, p.value_size);
    if (real_of(p.dropout_p) > 0) {
      tile.draw_dropout({w.spare, width});
      softmax_backward<true>(w, tile, width);
    } else {
      softmax_backward<false>(w, tile, width);
    }
    if (g.dbias.data) add_to_dbias(g.dbias, tile, dscores, w.spare);
    if (real_of(p.cap)) {
      for (i64 at = 0; at < tile.keys * width; ++at) w.dscores[at] *= w.slopes[at];
    }
    tile.multiply({dv, weights, dout, dv}, tile.keys, p.value_size, queries);
    tile.multiply({dk, dscores, q, dk}, tile.keys, p.head_size, queries);
    tile.add_weighted(dq, packed.keys, p.head_size, dscores);
  }
  if (!tile.count) std::fill_n(dq.data, p.head_size * width, 0);  // there was no key to see
  unpack(head.query_rows(g.dq, first_query), dq.transposed(), queries, p.head_size, w.q);
}

template <class T>
T* partial_sums(const CpuAttentionGradParams& c, i64 unit, i64 part) {
  return static_cast<T*>(c.partial_sums) + (unit * c.parts + part) * c.part_size;
}

template <class T>
void sum_part(const CpuAttentionGradParams& c, i64 unit, i64 part) {
  const AttentionParams& p = c.shared.forward;
  const Head leader = leader_of(p, unit);
  const i64 queries = leader.sequence.queries, width = tile_width(p);
  const i64 size = KeySums<T>::size(p, leader.sequence.keys);
  T* memory = c.parts > 1 ? partial_sums<T>(c, unit, part) : scratch<T>(size, kGradientsShelf);
  std::fill_n(memory, size, 0);
  const KeySums<T> sums(leader, memory);
  const KeysAndValues<T> packed(leader, leader.keys_seen_by(queries - 1));
  NextTask next_task(p, unit);
  next_task.fetch_queries(c.shared.dq, c.shared.dout);
  next_task.fetch_keys(c.shared.dk, c.shared.dv);
  for (i64 sibling = 0; sibling < p.heads / p.key_heads; ++sibling) {
    const Head head{p, leader.sequence, leader.batch, leader.head + sibling};
    for (i64 query = part * width; query < queries; query += c.parts * width) {
      attend_backward(c.shared, head, packed, sums, &next_task, query);
    }
  }
  if (c.parts == 1) sums.write(c.shared, leader);
}

template <class T>
void join_parts(const CpuAttentionGradParams& c, i64 unit) {
  const Head leader = leader_of(c.shared.forward, unit);
  const i64 size = KeySums<T>::size(leader.p, leader.sequence.keys);
  T* total = partial_sums<T>(c, unit, 0);
  for (i64 part = 1; part < c.parts; ++part) {
    const T* terms = partial_sums<T>(c, unit, part);
    for (i64 i = 0; i < size; ++i) total[i] += terms[i];
  }
  KeySums<T>(leader, total).write(c.shared, leader);
}

template <class T>
void backward(const CpuAttentionGradParams& c) {
  const AttentionParams& p = c.shared.forward;
  // Sequences or heads that add to the same bias gradient would race, so one task takes them all.
  const AttentionTensor& dbias = c.shared.dbias;
  const i64 batches = dbias.data && !dbias.batch_stride ? 1 : p.batch;
  const i64 heads = dbias.data && !dbias.head_stride ? 1 : p.key_heads;
  for_each_task(p, batches * heads * c.parts, [&](i64 task) {
    for (i64 batch = task / c.parts / heads; batch < p.batch; batch += batches) {
      for (i64 head = task / c.parts % heads; head < p.key_heads; head += heads) {
        sum_part<T>(c, batch * p.key_heads + head, task % c.parts);
      }
    }
  });
  if (c.parts == 1) return;
  for_each_task(p, p.batch * p.key_heads, [&](i64 unit) { join_parts<T>(c, unit); });
}

}  // namespace

MF_EXPORT(attention_grad)(const CpuAttentionGradParams& c) {
  with_real_type(c.shared.forward.dtype, [&](auto real) { backward<decltype(real)>(c); });
}
