// Attention's forward pass for calls so small that only latency counts, as in decoding one
// sequence. A block takes one query of one head, and uses no tensor cores. A team is the few lanes
// that together hold one key. Each team takes a few keys at a time, straight from global memory,
// and keeps its own running softmax. The teams' results are merged at the end.
#include "cuda/attention/splits.cuh"
#include "cuda/rowwise.cuh"

constexpr int kSingleQueryThreads = 256;

// What a row of q attends to: some keys of one sequence. A row outside all sequences has no batch.
struct Task {
  int batch = -1, query = 0, first_key = 0;
  Span keys = {0, 0};
};

// Each lane tries another of the packed sequences, which also validates all of them.
MF_INLINE Task task_of(const AttentionParams& p, int outer, int row) {
  Task found;
  const int first = p.query_starts ? lane() : outer, end = p.query_starts ? p.batch : outer + 1;
  MF_NO_UNROLL
  for (int batch = first; batch < end; batch += kWarp) {
    const Sequence s(sequence_of(p, batch), batch);
    const int query = row - s.first_query;
    if (query >= 0 && query < s.queries)
      found = {batch, query, s.first_key, s.band<false>().met_by(query, 1)};
  }
  const int finder = __ffs(__ballot_sync(kAllLanes, found.batch >= 0)) - 1;
  const auto shared = [&](int x) { return __shfl_sync(kAllLanes, x, finder); };
  return {shared(found.batch), shared(found.query), shared(found.first_key),
          Span{shared(found.keys.first), shared(found.keys.end)}};
}

// A weighted sum of values, with the weights' total, both relative to the exponent `top`.
template <class Scoring, int N>
struct Partial {
  float top = -math::infinity<float>(), total = 0, sums[N] = {};

  // What to subtract from an exponent.
  MF_INLINE float shift() const { return top == -math::infinity<float>() ? 0 : top; }

  MF_INLINE void raise_to(float higher) {
    const float before = top;
    top = higher;
    const float correction = Scoring::exp(before - shift());
    total *= correction;
    multiply(sums, correction);
  }
};

// A boolean mask arrives as p.bias. This kernel reads the mask itself, and not its block map.
template <class Scoring, int COLUMNS, bool SPLIT>
__global__ void __launch_bounds__(kSingleQueryThreads)
    attend_single_queries(MF_PARAMS(FlashParams) params) {
  using T = typename Scoring::T;
  constexpr int N = kChunk<T>, kLanes = COLUMNS / N, kTeams = kSingleQueryThreads / kLanes;
  constexpr int kInFlight = 8, kWarps = kSingleQueryThreads / kWarp;
  const float kNothing = -math::infinity<float>();
  const AttentionParams& p = params.attention;
  const u32 heads = p.heads, rows = p.query_rows, head = blockIdx.x % heads;
  const u32 row = blockIdx.x / heads % rows, outer = blockIdx.x / heads / rows;
  const int key_head = head / group_size(p), team = threadIdx.x / kLanes;
  const int warp = threadIdx.x / kWarp, column = threadIdx.x % kLanes * N;
  const auto address = [&](const AttentionTensor& x, int row, int head) {
    return static_cast<T*>(x.data) + offset_of(x, outer, row, head);
  };

  // Prefetch the keys and values, which have left the L2 cache since the previous token. Their
  // position is only a guess at this point, but a wrong guess does no harm.
  enter_kernel([&] {
    const int first = p.key_starts ? p.key_starts[min(row, u32(p.batch) - 1)] : 0;
    MF_FOR_EACH(i, (SPLIT ? 0 : 2)) {
      const u32 guess = first + min(i * kSingleQueryThreads + threadIdx.x, u32(p.keys) - 1);
      const int key = min(guess, u32(p.key_rows) - 1);
      for (int at = 0; at < p.head_size; at += 128 / sizeof(T)) {
        prefetch(address(p.k, key, key_head) + at);
        if (at < p.value_size) prefetch(address(p.v, key, key_head) + at);
      }
    }
  });

  Loaded<T, N> q;
  q.clear();
  const bool has_key_columns = column < p.head_size, has_value_columns = column < p.value_size;
  if (has_key_columns) q.load(address(p.q, row, head) + column);
  const Scoring scoring(p);
  auto [batch, query, first_key, keys] = task_of(p, outer, row);
  if constexpr (SPLIT) {
    const int share = steps_over(keys.end - keys.first, gridDim.y);
    keys.first += blockIdx.y * share, keys.end = min(keys.end, keys.first + share);
  }
  const bool* mask = static_cast<const bool*>(p.bias.data) + offset_of(p.bias, batch, query, head);

  // A warp takes neighbouring keys, so that in a short sequence some warps have nothing to do.
  constexpr int kTeamsInWarp = kWarp / kLanes;
  Partial<Scoring, N> own;
  MF_NO_UNROLL
  for (int first = keys.first + warp * kInFlight * kTeamsInWarp; first < keys.end;
       first += kInFlight * kTeams) {
    Loaded<T, N> k[kInFlight], v[kInFlight];
    bool is_seen[kInFlight];
    int key = first + team % kTeamsInWarp * kInFlight;
    const T* k_row = address(p.k, first_key + key, key_head) + column;
    const T* v_row = address(p.v, first_key + key, key_head) + column;
    MF_FOR_EACH(i, kInFlight) {
      is_seen[i] = key < keys.end && (!Scoring::kMasked || mask[key * p.bias.column_stride]);
      k[i].clear(), v[i].clear();
      if (is_seen[i] && has_key_columns) k[i].load(k_row);
      if (is_seen[i] && has_value_columns) v[i].load(v_row);
      ++key, k_row += p.k.row_stride, v_row += p.v.row_stride;
    }
    float scores[kInFlight] = {}, top = own.top;
    MF_FOR_EACH(i, kInFlight) {
      MF_FOR_EACH(j, N) scores[i] += q[j] * k[i][j];
      scores[i] = warp_reduce<kLanes>(scores[i], Sum());
    }
    const float factor = scoring.apply_cap(scores) * Scoring::kUnit;
    MF_FOR_EACH(i, kInFlight) {
      scores[i] = is_seen[i] ? scores[i] * factor : kNothing;
      top = fmax(top, scores[i]);
    }
    own.raise_to(top);
    MF_FOR_EACH(i, kInFlight) {
      const float weight = Scoring::exp(scores[i] - own.shift());
      own.total += weight;
      MF_FOR_EACH(j, N) own.sums[j] += weight * v[i][j];
    }
  }

  // First the teams of a warp merge, and then a thread for each column merges the warps.
  __shared__ float tops[kWarps], totals[kWarps], sums[kWarps][COLUMNS];
  own.raise_to(warp_reduce(own.top, [](float a, float b) { return fmax(a, b); }));
  MF_UNROLL
  for (int distance = kLanes; distance < kWarp; distance *= 2) {
    own.total += __shfl_xor_sync(kAllLanes, own.total, distance);
    MF_FOR_EACH(j, N) own.sums[j] += __shfl_xor_sync(kAllLanes, own.sums[j], distance);
  }
  if (lane() == 0) tops[warp] = own.top, totals[warp] = own.total;
  if (lane() < kLanes) MF_FOR_EACH(j, N) sums[warp][column + j] = own.sums[j];
  __syncthreads();
  if (threadIdx.x >= p.value_size) return;

  Partial<Scoring, 1> all;
  const bool with_sink = p.sinks.data && blockIdx.y == 0 && batch >= 0;
  const float* sinks = static_cast<const float*>(p.sinks.data);
  const float sink = all.top =
      with_sink ? sinks[offset_of(p.sinks, outer, row, head)] * Scoring::kUnit : kNothing;
  MF_FOR_EACH(i, kWarps) all.top = fmax(all.top, tops[i]);
  all.total = Scoring::exp(sink - all.shift());
  MF_FOR_EACH(i, kWarps) {
    const float weight = Scoring::exp(tops[i] - all.shift());
    all.total += weight * totals[i], all.sums[0] += weight * sums[i][threadIdx.x];
  }
  const float result = all.total == 0 ? 0 : Scoring::divide(all.sums[0], all.total);
  float* lse = static_cast<float*>(p.lse.data) + offset_of(p.lse, outer, row, head);
  if constexpr (SPLIT) {
    const i64 number = blockIdx.y * params.results + blockIdx.x;
    static_cast<float*>(params.split_out.data)[number * p.value_size + threadIdx.x] = result;
    lse = static_cast<float*>(params.split_lse.data) + number;
  } else {
    address(p.out, row, head)[threadIdx.x * p.out.column_stride] = convert<T>(result);
  }
  if (threadIdx.x == 0) OnlineSoftmax<Scoring>::write_lse(lse, all.top, all.total);
}
