// Helpers for kernels in which a team of threads works on each row. A team may be part of a warp, a
// warp, or several warps.
#pragma once
#include "common/rowwise.h"
#include "cuda/kernel.cuh"

// A block is TEAMS teams of LANES threads. LANES is a power of two.
template <int LANES, int TEAMS>
struct Team {
  static constexpr int kLanes = LANES, kWarps = LANES / kWarp;
  const int lane = TEAMS == 1 ? threadIdx.x : threadIdx.x % LANES;
  const int index = TEAMS == 1 ? 0 : threadIdx.x / LANES;
  int turn = 0;

  MF_INLINE i64 first_row() const { return i64(blockIdx.x) * TEAMS + index; }

  MF_INLINE void synchronize() const {
    if constexpr (kWarps <= 1) {
      __syncwarp();
    } else if constexpr (TEAMS == 1) {
      __syncthreads();
    } else {  // each team has its own barrier, so that one can load while another computes
      asm volatile("bar.sync %0, %1;" ::"r"(index + 1), "n"(LANES) : "memory");
    }
  }

  // Combines each of K values over the team. All its threads get the same results.
  template <class T, int K, class Combine>
  MF_INLINE Pack<T, K> reduce(Pack<T, K> values, Combine combine) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      values.at[k] = warp_reduce<(LANES < kWarp ? LANES : kWarp)>(values.at[k], combine);
    }
    if constexpr (kWarps > 1) {
      // Calls alternate between two buffers, so a fast warp cannot overwrite what a slow one reads.
      __shared__ Pack<T, K> shelves[2][TEAMS][kWarps];
      Pack<T, K>* of_warp = shelves[turn ^= 1][index];
      if (lane % kWarp == 0) of_warp[lane / kWarp] = values;
      synchronize();
      if constexpr (kWarps > 4) {
        values = of_warp[lane % kWarps];
#pragma unroll
        for (int k = 0; k < K; ++k) values.at[k] = warp_reduce<kWarps>(values.at[k], combine);
      } else {
        values = of_warp[0];
#pragma unroll
        for (int warp = 1; warp < kWarps; ++warp) {
          const Pack<T, K> other = of_warp[warp];
#pragma unroll
          for (int k = 0; k < K; ++k) values.at[k] = combine(values.at[k], other.at[k]);
        }
      }
    }
    return values;
  }

  template <class T>
  MF_INLINE T sum(T value) {
    return reduce(Pack<T, 1>{value}, Sum()).at[0];
  }
};

template <class T>
MF_INLINE T* row_of(const StridedRows& rows, i64 row) {
  return static_cast<T*>(rows.data) + row * rows.stride;
}

// Calls body with a value of the floating type that `dtype` stands for. For rare accesses, which
// are not worth a kernel for each dtype.
template <class Body>
MF_INLINE auto with_float_type(i64 dtype, Body body) {
  if (dtype == kF32) return body(float());
  if (dtype == kF64) return body(double());
  return dtype == kF16 ? body(f16()) : body(bf16());
}

template <class T>
MF_INLINE T read_element(const StridedRows& from, i64 row) {
  return with_float_type(from.dtype,
                         [&](auto like) { return convert<T>(*row_of<decltype(like)>(from, row)); });
}

template <class T>
MF_INLINE void write_element(T value, const StridedRows& to, i64 row, i64 column = 0) {
  with_float_type(to.dtype, [&](auto like) {
    row_of<decltype(like)>(to, row)[column] = convert<decltype(like)>(value);
  });
}

// N loaded elements. 16-bit ones stay two to a register until they are used.
template <class T, int N>
struct Loaded {
  static constexpr int kCount = N;
  static constexpr bool kPaired = is_half<T> && N > 1;
  union {
    Pack<T, N> elements;
    Pack<u32, kPaired ? N / 2 : 1> pairs;
  };

  MF_INLINE void load(const T* from) {
    if constexpr (kPaired) {
      pairs = load_pack<u32, N / 2>(from, 0);
    } else {
      elements = load_pack<T, N>(from, 0);
    }
  }

  MF_INLINE void assign(const Pack<T, N>& from) {
    if constexpr (kPaired) {
      MF_FOR_EACH(i, N / 2) pairs.at[i] = from.at[2 * i].bits | u32(from.at[2 * i + 1].bits) << 16;
    } else {
      elements = from;
    }
  }

  MF_INLINE void clear() {
    if constexpr (kPaired) {
      pairs = {};
    } else {
      elements = {};
    }
  }

  MF_INLINE Compute<T> operator[](int i) const {
    if constexpr (!kPaired) {
      return convert<Compute<T>>(elements.at[i]);
    } else if constexpr (is_same<T, bf16>) {
      return __uint_as_float(i % 2 ? pairs.at[i / 2] & 0xffff0000 : pairs.at[i / 2] << 16);
    } else {
      return widen(f16{u16(pairs.at[i / 2] >> i % 2 * 16)});
    }
  }
};

template <class To, class T, int N>
MF_INLINE void store_rounded(To* to, const Pack<T, N>& values) {
  if constexpr (is_half<To> && is_same<T, float> && N > 1) {
    Pack<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      pairs.at[i] = round_pair<To>(values.at[2 * i], values.at[2 * i + 1]);
    store_pack(to, 0, pairs);
  } else {
    store_pack(to, 0, convert_pack<To>(values));
  }
}
