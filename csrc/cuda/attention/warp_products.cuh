// Attention's two kinds of matrix product, each done by one warp. 16-bit floats use the tensor
// cores (mma.sync). Float and double use plain multiply-adds, on fragments of the same layout.
#pragma once
#include "cuda/mma.cuh"

// c = (16 rows of a, from `first_row`) @ b.T
template <class T, int A_ROWS, int B_ROWS, int DEPTH>
MF_INLINE void multiply_rows(Compute<T> (&c)[B_ROWS / 2], Tile<T, A_ROWS, DEPTH> a, int first_row,
                             Tile<T, B_ROWS, DEPTH> b) {
  MF_UNROLL
  for (int i = 0; i < B_ROWS / 2; ++i) c[i] = 0;
  if constexpr (sizeof(T) == 2) {
    MF_UNROLL
    for (int k = 0; k < DEPTH; k += 16) {
      u32 left[4], right[4];
      load_matrices<false>(left, a.at(first_row + lane() % 16, k + lane() / 16 * 8));
      MF_UNROLL
      for (int n = 0; n < B_ROWS; n += 16) {
        load_matrices<false>(right, b.at(n + lane() / 16 * 8 + lane() % 8, k + (lane() & 8)));
        mma<T>(c + n / 2, left, right);
        mma<T>(c + n / 2 + 4, left, right + 2);
      }
    }
  } else {
    using Chunk = Pack<T, kChunk<T>>;
    _Pragma("unroll 2") for (int k = 0; k < DEPTH; k += kChunk<T>) {
      MF_UNROLL
      for (int i = 0; i < B_ROWS / 2; ++i) {  // the compiler merges the repeated loads
        const Chunk left = *(const Chunk*)a.at(first_row + lane_row() + 8 * half_of(i), k);
        const Chunk right = *(const Chunk*)b.at(lane_column() + column_of(i), k);
        MF_UNROLL
        for (int j = 0; j < kChunk<T>; ++j) c[i] += left.at[j] * right.at[j];
      }
    }
  }
}

// c += a @ (2N columns of b, from `first_column`)
template <class T, int N, int DEPTH, int COLUMNS>
MF_INLINE void accumulate(Compute<T> (&c)[N], const Compute<T> (&a)[DEPTH / 2],
                          Tile<T, DEPTH, COLUMNS> b, int first_column) {
  if constexpr (sizeof(T) == 2) {
    u32 left[DEPTH / 4], right[4];
    round_fragment<T>(left, a);
    MF_UNROLL
    for (int k = 0; k < DEPTH; k += 16) {
      MF_UNROLL
      for (int n = 0; n < 2 * N; n += 16) {
        load_matrices<true>(right, b.at(k + lane() % 16, first_column + n + lane() / 16 * 8));
        mma<T>(c + n / 2, left + k / 4, right);
        mma<T>(c + n / 2 + 4, left + k / 4, right + 2);
      }
    }
  } else {
    MF_NO_UNROLL
    for (int owner = 0; owner < 4; ++owner) {  // each of the four lanes that hold a row of a
      MF_UNROLL
      for (int i = 0; i < DEPTH / 2; ++i) {
        const T left = __shfl_sync(kAllLanes, a[i], owner, 4);
        MF_UNROLL
        for (int n = 0; n < 2 * N; n += 8) {
          const T* pair = b.at(2 * owner + column_of(i), first_column + n + lane_column());
          const Pack<T, 2> right = *(const Pack<T, 2>*)pair;
          c[n / 2 + 2 * half_of(i)] += left * right.at[0];
          c[n / 2 + 2 * half_of(i) + 1] += left * right.at[1];
        }
      }
    }
  }
}
