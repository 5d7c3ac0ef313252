#include "common/cross_entropy.h"
#include "cuda/sweep.cuh"

// With both LOSSES and GRADIENT, a row is read from memory once. After that it comes from the
// cache, or with KEEPS from shared memory. The gradient may overwrite the logits.
template <class X, bool LOSSES, bool GRADIENT, bool KEEPS, class Index, int N, int LANES, int TEAMS>
__global__ void __launch_bounds__(LANES* TEAMS) cross_entropy(MF_PARAMS(CrossEntropyParams) p) {
  using T = Compute<X>;
  Team<LANES, TEAMS> team;
  // Backwards: the rows that the kernel before this one touched last may still be in the cache.
  const i64 row = LOSSES ? p.targets.rows - 1 - team.first_row() : team.first_row();
  // Teams may share a warp, so one with nothing to do goes through the motions on an empty row.
  const bool exists = row >= 0 && row < p.targets.rows;
  const i64 target = exists ? class_of(p, row) : -1;
  const bool leads = target >= 0 && team.lane == 0;
  const X* x = row_of<X>(p.logits, row);
  X* dx = row_of<X>(p.d_logits, row);
  const Sweep<Index, N, LANES> sweep(team.lane, target < 0 ? 0 : p.width, x, GRADIENT ? dx : x);
  const X at_target = leads ? x[target] : X();
  const T smoothing = real_of(p.smoothing);
  T *stats = static_cast<T*>(p.stats) + 2 * row, largest = 0, log_sum = 0, even_share = 0;
  if (smoothing != 0) even_share = smoothing / p.width;

  if constexpr (LOSSES) {
    extern __shared__ __align__(16) char memory[];
    X* kept = reinterpret_cast<X*>(memory) + sweep.phase(x);
    RunningExponentials<T> powers;
    sweep(x, x, [&](Index column, auto elements, auto) {
      if (KEEPS) elements.store(kept + column);
      powers.add(elements);
    });
    if (KEEPS) x = kept;
    powers.combine_over(team);
    largest = powers.largest, log_sum = math::log(powers.sum);
    T gap = largest - convert<T>(at_target);
    if (smoothing != 0) {
      const T gaps = sweep.template sum<T>(team, x, x, [&](T logit, T) { return largest - logit; });
      gap = (1 - smoothing) * gap + even_share * gaps;
    }
    if (leads) stats[0] = largest, stats[1] = log_sum;
    if (exists && team.lane == 0) write_element(leads ? gap + log_sum : 0, p.losses, row);
  } else if (exists) {
    largest = stats[0], log_sum = stats[1];
  }

  if constexpr (GRADIENT) {
    T scale = exists ? read_element<T>(p.d_losses, row) : 0;
    if (p.count) scale /= *static_cast<const T*>(p.count);
    const auto excess = [&](T logit) { return fast_exp(logit - largest - log_sum) - even_share; };
    team.synchronize();  // the target's logit has been read
    sweep.template map<T>(dx, x, x, [&](T logit, T) { return scale * excess(logit); });
    team.synchronize();  // so that the target's store comes last
    if (leads) dx[target] = convert<X>(scale * (excess(convert<T>(at_target)) - (1 - smoothing)));
    if (exists && target < 0) {
      const Sweep<Index, N, LANES> whole(team.lane, p.width, dx);
      whole.template map<T>(dx, dx, dx, [](T, T) { return T(0); });
    }
  }
}

constexpr int kCrossEntropyTotalThreads = 1024;

template <class T>
__global__ void cross_entropy_total(MF_PARAMS(CrossEntropyTotalParams) p) {
  Team<kCrossEntropyTotalThreads, 1> team;
  const T* losses = static_cast<const T*>(p.losses);
  const i64 ignore_index = integer_of(p.targets.ignore_index);
  Pack<T, 2> sum_and_count = {};
#pragma unroll 8
  for (i64 row = team.lane; row < p.targets.rows; row += team.kLanes) {
    sum_and_count.at[0] += p.total.data ? losses[row] : 0;
    sum_and_count.at[1] += p.targets.classes[row * p.targets.stride] != ignore_index;
  }
  const auto [sum, count] = team.reduce(sum_and_count, Sum()).at;
  if (team.lane) return;
  if (p.count) *static_cast<T*>(p.count) = count;
  if (p.total.data) write_element(p.is_mean ? sum / count : sum, p.total, 0);
}
