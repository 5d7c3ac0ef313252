// Batch norm of [batch, channels, length].
//
// A team of threads holds a whole channel in registers, so one launch reads each element once. A
// channel that is too long for that is cut into pieces. A first launch measures each piece, and a
// second combines the measurements in a fixed order and writes the results.
//
// A team is blockDim.x threads, in whole warps. Only teams of one warp share a block.
#include "common/batch_norm.h"
#include "cuda/rowwise.cuh"

constexpr int kBatchNormLanes = 1024;  // the most threads in a team

// Two sums over the team. All its threads get the same results.
template <class T>
MF_INLINE Pack<T, 2> team_sums(T a, T b) {
  a = warp_reduce(a, Sum()), b = warp_reduce(b, Sum());
  if (blockDim.x == kWarp) return {a, b};
  __shared__ Pack<T, 2> of_warp[kWarp];
  const int lane = threadIdx.x % kWarp;
  __syncthreads();  // an earlier call may still be reading of_warp
  if (lane == 0) of_warp[threadIdx.x / kWarp] = {a, b};
  __syncthreads();
  const Pack<T, 2> sums = lane < blockDim.x / kWarp ? of_warp[lane] : Pack<T, 2>{};
  return {warp_reduce(sums.at[0], Sum()), warp_reduce(sums.at[1], Sum())};
}

// One thread's share of its team's piece: PACKS packs of N elements. No pack spans two samples.
template <class Stored, class Index, BatchNormPhase PHASE, int N, int PACKS>
struct Piece {
  using T = Compute<Stored>;
  static constexpr int kCount = N * PACKS;
  Index channel, number, channel_size;
  Index offsets[PACKS];
  int held = 0;  // how many of the packs are inside the channel

  MF_INLINE Piece(const BatchNormOperands& of) {
    // The second launch goes backwards, to start on what the first has left in the L2 cache.
    const Index block = PHASE == kFinishPieces ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const Index team = block * blockDim.y + threadIdx.y, length = of.length;
    const Index pieces = PHASE == kWholeChannel ? 1 : of.pieces;
    channel = team / pieces, number = team % pieces, channel_size = of.batch * of.length;
    MF_FOR_EACH(pack, PACKS) {
      const Index at = ((number * PACKS + pack) * blockDim.x + threadIdx.x) * N;
      offsets[pack] = (at / length * Index(of.channels) + channel) * length + at % length;
      held += at < channel_size;
    }
  }

  // The number of elements in a channel's piece `index`.
  MF_INLINE T size(Index index) const {
    const Index full = blockDim.x * kCount;
    return math::minimum(full, channel_size - index * full);
  }

  MF_INLINE bool has(int i) const { return i / N < held; }
  MF_INLINE bool leads_channel() const { return threadIdx.x == 0 && number == 0; }

  MF_INLINE Pack<T, 2>* partials(const BatchNormOperands& of) const {
    return static_cast<Pack<T, 2>*>(of.partials) + channel * of.pieces;
  }

  MF_INLINE T element_or(T neutral, const StridedRows& column) const {
    return column.data ? read_element<T>(column, channel) : neutral;
  }

  // Loads zeros beyond the channel's end, or if `data` is null.
  MF_INLINE void load(T (&values)[kCount], const void* data) const {
    MF_FOR_EACH(pack, PACKS) {
      Pack<Stored, N> loaded = {};
      if (data && pack < held) loaded = load_pack<Stored, N>(data, offsets[pack]);
      MF_FOR_EACH(i, N) values[pack * N + i] = convert<T>(loaded.at[i]);
    }
  }

  // Stores value(i) for each element i.
  template <class Value>
  MF_INLINE void store(void* data, Value value) const {
    MF_FOR_EACH(pack, PACKS) {
      Pack<T, N> values;
      MF_FOR_EACH(i, N) values.at[i] = value(pack * N + i);
      if (pack < held) store_pack(data, offsets[pack], convert_pack<Stored>(values));
    }
  }
};

// Returns the mean of `count` values, and the sum of their squared distances from it. The values
// come in groups: visit(add) must call add(size, mean, sum of squared distances from that mean) for
// each of this thread's groups. Distances are taken from a rough first mean, and their sum then
// corrects that mean.
template <class T, class Visit>
MF_INLINE Pack<T, 2> moments(T count, Visit visit) {
  T total = 0, distances = 0, squares = 0;
  visit([&](T size, T mean, T) { total += size * mean; });
  const T rough = team_sums(total, T(0)).at[0] / count;
  visit([&](T size, T mean, T inner) {
    distances += size * (mean - rough);
    squares += inner + size * (mean - rough) * (mean - rough);
  });
  const Pack<T, 2> sums = team_sums(distances, squares);
  const T drift = sums.at[0] / count;
  return {rough + drift, math::maximum(sums.at[1] - drift * sums.at[0], T(0))};
}

template <class Stored, class Index, BatchNormPhase PHASE, int N, int PACKS>
__global__ void __launch_bounds__(kBatchNormLanes) batch_norm(MF_PARAMS(BatchNormParams) p) {
  enter_kernel();
  using T = Compute<Stored>;
  constexpr int kCount = N * PACKS;
  const BatchNormOperands& of = p.of;
  const Piece<Stored, Index, PHASE, N, PACKS> piece(of);
  if (piece.channel >= of.channels) return;
  // Start every load before the first sum, since for small tensors their latency is the main cost.
  T x[kCount], residual[kCount];
  piece.load(x, of.x);
  if (PHASE != kMeasurePieces) piece.load(residual, p.residual);
  const T weight = piece.element_or(1, of.weight), bias = piece.element_or(0, of.bias);
  const T epsilon = real_of(p.epsilon), count = piece.channel_size;

  Pack<T, 2> found;
  if constexpr (PHASE == kFinishPieces) {
    found = moments(count, [&](auto add) {
      for (Index index = threadIdx.x; index < of.pieces; index += blockDim.x) {
        const Pack<T, 2> measured = piece.partials(of)[index];
        add(piece.size(index), measured.at[0], measured.at[1]);
      }
    });
  } else {
    found = moments(piece.size(piece.number), [&](auto add) {
      MF_FOR_EACH(i, kCount) if (piece.has(i)) add(1, x[i], 0);
    });
  }
  if constexpr (PHASE == kMeasurePieces) {
    if (threadIdx.x == 0) piece.partials(of)[piece.number] = found;
  } else {
    const T mean = found.at[0], inv_std = rsqrt(found.at[1] / count + epsilon);
    piece.store(of.y, [&](int i) {
      const T y = (x[i] - mean) * (inv_std * weight) + (bias + residual[i]);
      return of.relu && y < 0 ? 0 : y;
    });
    if (!piece.leads_channel()) return;
    statistic<T>(of, kBatchMean, piece.channel) = mean;
    statistic<T>(of, kBatchVariance, piece.channel) = found.at[1] / (count - 1);
    statistic<T>(of, kBatchInvStd, piece.channel) = inv_std;
  }
}

template <class Stored, class Index, BatchNormPhase PHASE, int N, int PACKS>
__global__ void __launch_bounds__(kBatchNormLanes)
    batch_norm_grad(MF_PARAMS(BatchNormGradParams) p) {
  enter_kernel();
  using T = Compute<Stored>;
  constexpr int kCount = N * PACKS;
  const BatchNormOperands& of = p.of;
  const Piece<Stored, Index, PHASE, N, PACKS> piece(of);
  if (piece.channel >= of.channels) return;
  T centered[kCount], g[kCount], y[kCount];
  // The planner gives a second launch a dy that the ReLU has already masked, so it needs no y.
  const void* output = PHASE == kFinishPieces ? nullptr : of.y;
  piece.load(centered, of.x), piece.load(g, p.dy), piece.load(y, output);
  const T weight = piece.element_or(1, of.weight), bias = piece.element_or(0, of.bias);
  const T mean = statistic<T>(of, kBatchMean, piece.channel);
  const T inv_std = statistic<T>(of, kBatchInvStd, piece.channel), scale = inv_std * weight;
  MF_FOR_EACH(i, kCount) {
    centered[i] -= mean;
    if (of.relu && (output ? y[i] : centered[i] * scale + bias) <= 0) g[i] = 0;
  }
  if (p.d_residual) piece.store(p.d_residual, [&](int i) { return g[i]; });

  T total = 0, products = 0;
  if constexpr (PHASE == kFinishPieces) {
    for (Index index = threadIdx.x; index < of.pieces; index += blockDim.x) {
      const Pack<T, 2> measured = piece.partials(of)[index];
      total += measured.at[0], products += measured.at[1];
    }
  } else {
    MF_FOR_EACH(i, kCount) total += g[i], products += g[i] * centered[i];
  }
  const Pack<T, 2> sums = team_sums(total, products);
  if constexpr (PHASE == kMeasurePieces) {
    if (threadIdx.x == 0) piece.partials(of)[piece.number] = sums;
  } else {
    const T d_bias = sums.at[0], d_weight = sums.at[1] * inv_std;
    const T level = d_bias / piece.channel_size, slope = d_weight * inv_std / piece.channel_size;
    if (p.dx)
      piece.store(p.dx, [&](int i) { return scale * (g[i] - level - centered[i] * slope); });
    if (!piece.leads_channel()) return;
    if (p.d_bias.data) write_element(d_bias, p.d_bias, piece.channel);
    if (p.d_weight.data) write_element(d_weight, p.d_weight, piece.channel);
  }
}
