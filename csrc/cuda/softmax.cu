// Each kernel passes over its row twice, and finds it in the cache the second time.
#include "common/softmax.h"
#include "cuda/sweep.cuh"

template <class X, class Y, bool LOG, class Index, int N, int LANES, int TEAMS>
__global__ void __launch_bounds__(LANES* TEAMS) softmax(MF_PARAMS(SoftmaxParams) p) {
  using T = Compute<Y>;
  Team<LANES, TEAMS> team;
  const i64 row = team.first_row();
  const X* x = row_of<X>(p.x, row);
  Y* y = row_of<Y>(p.y, row);
  const Sweep<Index, N, LANES> sweep(team.lane, row < p.rows ? p.width : 0, x, y);
  RunningExponentials<T> powers;
  sweep(x, x, [&](Index, auto elements, auto) { powers.add(elements); });
  powers.combine_over(team);
  const T largest = powers.largest, log_sum = math::log(powers.sum), scale = 1 / powers.sum;
  sweep.template map<T>(y, x, x, [&](T value, T) {
    return LOG ? value - largest - log_sum : fast_exp(value - largest) * scale;
  });
}

template <class DY, class Y, class DX, bool LOG, class Index, int N, int LANES, int TEAMS>
__global__ void __launch_bounds__(LANES* TEAMS) softmax_grad(MF_PARAMS(SoftmaxGradParams) p) {
  using T = Compute<Y>;
  Team<LANES, TEAMS> team;
  const i64 row = team.first_row();
  const DY* dy = row_of<DY>(p.dy, row);
  const Y* y = row_of<Y>(p.y, row);
  DX* dx = row_of<DX>(p.dx, row);
  const Sweep<Index, N, LANES> sweep(team.lane, row < p.rows ? p.width : 0, dy, y, dx);
  const T sum =
      sweep.template sum<T>(team, dy, y, [](T d, T value) { return LOG ? d : d * value; });
  sweep.template map<T>(
      dx, dy, y, [&](T d, T value) { return LOG ? d - fast_exp(value) * sum : value * (d - sum); });
}
