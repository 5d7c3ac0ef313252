// Layer norm and RMS norm on a GPU, and their gradients. A team of threads holds a row in
// registers, so each element is read from memory only once.
#include "common/norm.h"
#include "cuda/rowwise.cuh"

// The element type of an operand that is not there.
struct Absent {};
template <class T>
constexpr bool is_given = !is_same<T, Absent>;

// One thread's share of a row: PACKS packs of N elements, interleaved with its team mates'.
template <int N, int PACKS, int LANES>
struct Share {
  static constexpr int kCount = N * PACKS;
  int lane, width;  // the width is 0 for a team past the last row

  template <class T>
  struct Elements {
    Loaded<T, N> packs[PACKS];
    MF_INLINE auto operator[](int i) const { return packs[i / N][i % N]; }
  };

  MF_INLINE int column(int pack) const { return (pack * LANES + lane) * N; }
  MF_INLINE bool has(int pack) const { return column(pack) < width; }

  // Loads this thread's elements, with zeros beyond the row's end.
  template <class T>
  MF_INLINE auto load(const StridedRows& from, i64 row) const {
    if constexpr (is_given<T>) {
      Elements<T> elements;
#pragma unroll
      for (int pack = 0; pack < PACKS; ++pack) {
        elements.packs[pack].clear();
        if (has(pack)) elements.packs[pack].load(row_of<T>(from, row) + column(pack));
      }
      return elements;
    } else {
      return Absent();
    }
  }

  // Stores value(i) for each element i.
  template <class To, class Value>
  MF_INLINE void store(To* row, Value value) const {
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
      Pack<decltype(value(0)), N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] = value(pack * N + i);
      if (has(pack)) store_rounded(row + column(pack), values);
    }
  }
};

template <class T, class X, class Gamma, class Beta, class Y, bool CENTERED, int N, int PACKS,
          int LANES, int TEAMS>
__global__ void __launch_bounds__(LANES* TEAMS) norm_rows(MF_PARAMS(NormParams) p) {
  enter_kernel();
  constexpr int kCount = N * PACKS;
  Team<LANES, TEAMS> team;
  const i64 row = team.first_row();
  const Share<N, PACKS, LANES> share{team.lane, row < p.rows ? int(p.width) : 0};
  const auto x = share.template load<X>(p.x, row);
  // Loading gamma and beta early hides their latency, but costs registers. With all-16-bit rows,
  // those registers are better spent on more threads, to keep enough loads in flight.
  constexpr bool kEarly = N < 8;
  decltype(share.template load<Gamma>(p.gamma, 0)) gamma;
  decltype(share.template load<Beta>(p.beta, 0)) beta;
  const auto load_affine = [&] {
    gamma = share.template load<Gamma>(p.gamma, 0), beta = share.template load<Beta>(p.beta, 0);
  };
  if (kEarly) load_affine();

  T value[kCount];
  MF_FOR_EACH(i, kCount) value[i] = x[i];

  // The variance comes from the distances to a first estimate of the mean. The mean of those
  // distances, `drift`, then corrects both the estimate and the variance.
  const T portion = T(1) / int(p.width);
  T mean = 0;
  if constexpr (CENTERED) {
    MF_FOR_EACH(i, kCount) mean += value[i];
    mean = team.sum(mean) * portion;
  }
  Pack<T, CENTERED ? 2 : 1> sums = {};
  MF_FOR_EACH(i, kCount) {
    if constexpr (CENTERED) sums.at[1] += value[i] = share.has(i / N) ? value[i] - mean : 0;
    sums.at[0] += value[i] * value[i];
  }
  sums = team.reduce(sums, Sum());
  const T drift = CENTERED ? sums.at[CENTERED] * portion : 0;
  const T variance = math::maximum(sums.at[0] * portion - drift * drift, T(0));
  const T inv_std = rsqrt(variance + T(real_of(p.epsilon)));
  if (team.lane == 0 && row < p.rows) {
    if (CENTERED) static_cast<T*>(p.mean)[row] = mean + drift;
    static_cast<T*>(p.inv_std)[row] = inv_std;
  }

  if (!kEarly) load_affine();
  share.store(row_of<Y>(p.y, row), [&](int i) {
    T y = (value[i] - drift) * inv_std;
    if constexpr (is_given<Gamma>) y *= gamma[i];
    if constexpr (is_given<Beta>) y += beta[i];
    return y;
  });
}

// Adds up the column sums of a block's teams, and leaves them for `norm_sums`.
template <int TEAMS, class T, int N, int PACKS, int LANES>
MF_INLINE void leave_sums(const T (&sums)[N * PACKS], const Share<N, PACKS, LANES>& share,
                          const NormSumsParams& p, int which) {
  T* partial = static_cast<T*>(p.partials) + (which * p.pieces + blockIdx.x) * p.width;
  if constexpr (TEAMS == 1) return share.store(partial, [&](int i) { return sums[i]; });
  T* of_teams = reinterpret_cast<T*>(dynamic_shared());  // [TEAMS, width]
  __syncthreads();                                       // the last call may still be reading it
  share.store(of_teams + threadIdx.x / LANES * share.width, [&](int i) { return sums[i]; });
  __syncthreads();
#pragma unroll 1
  for (int column = threadIdx.x; column < share.width; column += TEAMS * LANES) {
    T total = 0;
    MF_FOR_EACH(team, TEAMS) total += of_teams[team * share.width + column];
    partial[column] = total;
  }
}

// The gradient, with one block for each multiprocessor. A team takes many rows, and keeps the
// column sums in registers. Bit 0 of SUMS asks for gamma's gradient, and bit 1 for beta's.
template <class T, class DY, class X, class Gamma, class DX, int SUMS, int N, int PACKS, int LANES,
          int TEAMS>
__global__ void __launch_bounds__(LANES* TEAMS, 1) norm_rows_grad(MF_PARAMS(NormGradParams) p) {
  enter_kernel();
  constexpr int kCount = N * PACKS;
  Team<LANES, TEAMS> team;
  const Share<N, PACKS, LANES> whole{team.lane, int(p.width)};
  const auto gamma = whole.template load<Gamma>(p.gamma, 0);
  const T portion = T(1) / int(p.width);
  T sums[kNormSums][kCount] = {};
  const i64 step = i64(gridDim.x) * TEAMS;

  // Teams that share a warp must loop together, so the block's first row decides.
  for (i64 row = team.first_row(); row - team.index < p.rows; row += step) {
    const bool exists = row < p.rows;
    const Share<N, PACKS, LANES> share{team.lane, exists ? int(p.width) : 0};
    const auto dy = share.template load<DY>(p.dy, row);
    const auto x = share.template load<X>(p.x, row);
    const T mean = exists && p.mean ? static_cast<const T*>(p.mean)[row] : 0;
    const T inv_std = exists ? static_cast<const T*>(p.inv_std)[row] : 0;

    // With u = dy gamma, the gradient of x is inv_std (u - E[u] - normal E[u normal]).
    T d[kCount], normal[kCount];
    Pack<T, 2> moments = {};
    MF_FOR_EACH(i, kCount) {
      d[i] = dy[i], normal[i] = (x[i] - mean) * inv_std;
      sums[0][i] += d[i] * normal[i];
      sums[1][i] += d[i];
      if constexpr (is_given<Gamma>) d[i] *= gamma[i];
      moments.at[0] += d[i];
      moments.at[1] += d[i] * normal[i];
    }
    moments = team.reduce(moments, Sum());
    const T level = p.mean ? moments.at[0] * portion : 0, slope = moments.at[1] * portion;
    MF_FOR_EACH(i, kCount) d[i] = inv_std * (d[i] - level - normal[i] * slope);

    if constexpr (is_given<DX>) share.store(row_of<DX>(p.dx, row), [&](int i) { return d[i]; });
  }
  MF_FOR_EACH(which, kNormSums) {
    if (SUMS >> which & 1) leave_sums<TEAMS>(sums[which], whole, p.sums, which);
  }
}

constexpr int kNormSumColumns = 16;
constexpr int kNormSumPieces = 32;

// Adds up the blocks' partial column sums. blockIdx.y picks gamma or beta. A block takes a few
// columns, and its threads share out the pieces.
template <class T>
__global__ void norm_sums(MF_PARAMS(NormSumsParams) p) {
  enter_kernel();
  __shared__ T of_threads[kNormSumPieces][kNormSumColumns];
  const StridedRows& result = p.results[blockIdx.y];
  if (!result.data) return;
  const T* partials = static_cast<const T*>(p.partials) + blockIdx.y * p.pieces * p.width;
  const int column = blockIdx.x * kNormSumColumns + threadIdx.x;
  T total = 0;
  for (int first = threadIdx.y; first < p.pieces && column < p.width; first += 8 * kNormSumPieces) {
    T terms[8];  // loaded together, since latency is this kernel's main cost
    MF_FOR_EACH(i, 8) {
      const int piece = first + i * kNormSumPieces;
      terms[i] = piece < p.pieces ? partials[piece * p.width + column] : 0;
    }
    MF_FOR_EACH(i, 8) total += terms[i];
  }
  of_threads[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y || column >= p.width) return;
  MF_FOR_EACH(i, kNormSumPieces - 1) total += of_threads[i + 1][threadIdx.x];
  write_element(total, result, 0, column);
}
