// Rotary embedding on a GPU (see common/rotary.h). A thread takes the same two packs of N channels
// from each of HEADS heads of one token, so it finds its cosines and sines only once. The packs lie
// half a plane apart, which keeps a warp's accesses contiguous. A channel's partner is in the other
// pack, or with INTERVAL is its neighbour in the same pack.
#include "common/rotary.h"
#include "cuda/kernel.cuh"

// Computes only as precisely as type X can store. Within half a turn, __sincosf is good to 1e-6.
template <class X>
MF_INLINE void cos_and_sin(double turns, Compute<X>& cos, Compute<X>& sin) {
  const Compute<X> rest = turns - rint(turns);
  if constexpr (sizeof(X) == 2) {
    __sincosf(rest * float(kRadiansPerTurn), &sin, &cos);
  } else if constexpr (sizeof(X) == 4) {
    sincospif(2 * rest, &sin, &cos);
  } else {
    sincospi(2 * rest, &sin, &cos);
  }
}

// The compiler splits some of this kernel's plain 16-byte stores into four, hence the assembly.
template <class X, int N>
MF_INLINE void store_whole(X* target, const Pack<X, N>& pack) {
  if constexpr (sizeof(pack) == 16) {
    const uint4 v = bit_cast<uint4>(pack);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(v.x), "r"(v.y),
                 "r"(v.z), "r"(v.w));
  } else {
    store_pack(target, 0, pack);
  }
}

// The cosines and sines of the two packs, which start at the channels `first` and `first + gap`.
template <class X, class Table, int N, bool INTERVAL, class T>
MF_INLINE void find_angles(const RotaryParams& p, i64 position, int first, int gap, T* cos,
                           T* sin) {
  if constexpr (!is_same<Table, void>) {
#pragma unroll
    for (int pack = 0; pack < 2; ++pack) {
      const auto read = [&](const RotaryOperand& table) {
        const i64 at =
            position * table.strides[0] + (first + pack * gap) * (N > 1 ? 1 : table.strides[1]);
        return convert_pack<T>(load_pack<Table, N>(table.data, at));
      };
      const Pack<T, N> c = read(p.cos), s = read(p.sin);
#pragma unroll
      for (int i = 0; i < N; ++i) cos[pack * N + i] = c.at[i], sin[pack * N + i] = s.at[i];
    }
  } else {
    constexpr int kPartner = INTERVAL ? 1 : N;
    const double log_ratio = -2 * log2(real_of(p.base)) / p.width, ratio = exp2(log_ratio);
    double turns;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      if (i & kPartner) continue;
      // This indexes the frequency of the pack's first pair. Later pairs multiply by `ratio`.
      const int frequency = INTERVAL ? (first + i / N * gap) / 2 : first;
      turns =
          i % N ? turns * ratio : position * exp2(log_ratio * frequency) * (1 / kRadiansPerTurn);
      cos_and_sin<X>(turns, cos[i], sin[i]);
      cos[i + kPartner] = cos[i], sin[i + kPartner] = sin[i];
    }
  }
}

template <class X, class Table, class Index, int N, int HEADS, bool INTERVAL>
__global__ void rotary(MF_PARAMS(RotaryParams) p) {
  enter_kernel();
  using T = Compute<X>;
  constexpr int kPartner = INTERVAL ? 1 : N;  // a value's partner has this bit of its index flipped
  const int half = p.width / 2, per_plane = half / N, turning = p.planes * per_plane;
  const int per_head = turning + int(p.sizes[3] - p.planes * p.width) / N;
  const Index groups = ceil_div(p.sizes[2], HEADS), length = p.sizes[1];

  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const Index group = thread / per_head, token = group / groups;
  const int piece = thread % per_head;
  const i64 b = token / length, m = token % length, head = group % groups * HEADS;
  if (b >= p.sizes[0]) return;
  const int heads = min(i64(HEADS), p.sizes[2] - head);
  const i64 *from = p.x.strides, *to = p.y.strides;
  const i64 x_step = N > 1 ? 1 : from[3], y_step = N > 1 ? 1 : to[3];
  const X* x = static_cast<const X*>(p.x.data) + b * from[0] + m * from[1] + head * from[2];
  X* y = static_cast<X*>(p.y.data) + b * to[0] + m * to[1] + head * to[2];

  if (piece >= turning) {  // one pack of the channels that are only copied
    const int channel = (turning + piece) * N;
    Pack<X, N> packs[HEADS];
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      if (h < heads) packs[h] = load_pack<X, N>(x, h * from[2] + channel * x_step);
    }
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      if (h < heads) store_whole(y + h * to[2] + channel * y_step, packs[h]);
    }
    return;
  }

  // A pack of one element cannot hold a pair of neighbours, so then the two packs are adjacent.
  constexpr bool kAdjacent = INTERVAL && N == 1;
  const int plane = piece >= per_plane, gap = kAdjacent ? 1 : half;
  const int first = (piece - plane * per_plane) * (kAdjacent ? 2 : N);
  const int channel = plane * 2 * half + first;

  Pack<X, N> packs[HEADS][2];  // all are loaded first, so that their latencies overlap
#pragma unroll
  for (int i = 0; i < 2 * HEADS; ++i) {
    const i64 at = min(i / 2, heads - 1) * from[2] + (channel + i % 2 * gap) * x_step;
    packs[i / 2][i % 2] = load_pack<X, N>(x, at);
  }

  i64 position;
  if (!find_position(p, b, plane, m, position)) return;
  T cos[2 * N], sin[2 * N], cross[2 * N];
  find_angles<X, Table, N, INTERVAL>(p, position, first, gap, cos, sin);
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) {
    const T sine = p.is_transposed ? -sin[i ^ kPartner] : sin[i];
    cross[i] = i & kPartner ? sine : -sine;
  }

#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
    const auto value = [&](int i) { return convert<T>(packs[h][i / N].at[i % N]); };
    Pack<T, N> turned[2];
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      turned[i / N].at[i % N] = value(i) * cos[i] + value(i ^ kPartner) * cross[i];
    }
    if (h < heads) {
      store_whole(y + h * to[2] + channel * y_step, convert_pack<X>(turned[0]));
      store_whole(y + h * to[2] + (channel + gap) * y_step, convert_pack<X>(turned[1]));
    }
  }
}
