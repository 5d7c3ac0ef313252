// The three places where a matrix product's data lives, and the copies between them: a Matrix in
// global memory, a Tile in shared memory, and a fragment in a warp's registers.
#pragma once
#include "cuda/kernel.cuh"

#define MF_UNROLL _Pragma("unroll")
#define MF_NO_UNROLL _Pragma("unroll 1")

extern __shared__ __align__(1024) char shared_memory[];

MF_INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
MF_INLINE u32 lane() { return threadIdx.x % kWarp; }

// Tells the compiler that all lanes agree on a value. Whatever is computed from it can then stay in
// the warp's uniform registers, and branches on it need no handling of divergence.
template <class T>
MF_INLINE T same_in_warp(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// A fragment is a warp's 16 x 2N matrix, in the layout that tensor cores use. Each thread holds N
// elements, from two rows that lie 8 apart. Element i is at (lane_row() + 8 * half_of(i),
// lane_column() + column_of(i)), so four lanes share a row.
MF_INLINE int lane_row() { return lane() / 4; }
MF_INLINE int lane_column() { return lane() % 4 * 2; }
MF_INLINE constexpr int half_of(int i) { return i / 2 % 2; }
MF_INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Rounds a fragment to pairs of 16-bit floats. Each group of four words can then be the left
// operand of a product of depth 16.
template <class T, int N>
MF_INLINE void round_fragment(u32 (&pairs)[N / 2], const float (&fragment)[N]) {
  MF_UNROLL
  for (int i = 0; i < N / 2; ++i) pairs[i] = round_pair<T>(fragment[2 * i], fragment[2 * i + 1]);
}

template <class T>
constexpr int kChunk = 16 / sizeof(T);  // the elements in one 16-byte access

template <class T>
struct Matrix {
  T* data;
  i64 row_stride, column_stride;
  int rows, columns;

  MF_INLINE T* at(int row, int column) const {
    return data + row * row_stride + column * column_stride;
  }
  // The part below and to the right of an element. Its sizes may be negative.
  MF_INLINE Matrix from(int row, int column = 0) const {
    return {at(row, column), row_stride, column_stride, rows - row, columns - column};
  }
  MF_INLINE Matrix transposed() const { return {data, column_stride, row_stride, columns, rows}; }
  MF_INLINE bool moves_in_chunks() const {
    return column_stride == 1 && (u64(data) / sizeof(T) | row_stride | columns) % kChunk<T> == 0;
  }
};

// A matrix in shared memory, stored as panels 128 bytes wide. Within a row of a panel, the 16-byte
// chunk c lies at c ^ (row % 8), so that reading neither a row nor a column causes bank conflicts.
// TMA and wgmma call this layout the 128-byte swizzle.
template <class T, int ROWS, int COLUMNS>
struct Tile {
  static constexpr int kPanels = (COLUMNS * sizeof(T) + 127) / 128;
  static constexpr int kPanelBytes = ROWS * 128, kBytes = kPanels * kPanelBytes;
  char* data;

  MF_INLINE T* at(u32 row, u32 column) const {
    const u32 byte = column * sizeof(T);
    return (T*)(data + byte / 128 * kPanelBytes + row * 128 + (byte % 128 ^ row % 8 * 16));
  }
};

// Starts an asynchronous copy of 16 bytes, or of zeros unless `valid`. On Turing it is synchronous.
MF_INLINE void copy_chunk(void* to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ < 800
  *static_cast<uint4*>(to) = valid ? *static_cast<const uint4*>(from) : uint4{};
#else
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
#endif
}

MF_INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// The block starts to fill a tile, with zeros beyond the matrix. Call finish_copies before reading.
template <int THREADS, class T, int ROWS, int COLUMNS>
MF_INLINE void load_tile(Tile<T, ROWS, COLUMNS> tile, Matrix<T> from) {
  constexpr int kChunks = COLUMNS / kChunk<T>;
  if (from.moves_in_chunks()) {
    _Pragma("unroll 8") for (int first = 0; first < ROWS * kChunks; first += THREADS) {
      const u32 chunk = first + threadIdx.x % THREADS;
      const int row = chunk / kChunks, column = chunk % kChunks * kChunk<T>;
      const bool valid = row < from.rows && column < from.columns;
      const T* source = from.data + row * from.row_stride + column;
      if (row < ROWS) copy_chunk(tile.at(row, column), source, valid);
    }
    return;
  }
  MF_NO_UNROLL
  for (u32 i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS) {
    const int row = i / COLUMNS, column = i % COLUMNS;
    *tile.at(row, column) = row < from.rows && column < from.columns ? *from.at(row, column) : T{};
  }
}

// Writes a warp's fragment, each row times its factor, to the top left of `to`. 16-bit elements are
// first gathered in 16 rows of the tile `staging`, so that they can be stored 16 bytes at a time.
template <class T, class C, int N, class Staging>
MF_INLINE void store_fragment(Matrix<T> to, const C (&fragment)[N], const C (&factor)[2],
                              Staging staging, int staging_row) {
  if constexpr (sizeof(T) > 2) {
    MF_UNROLL
    for (int i = 0; i < N; ++i) {
      const int row = lane_row() + 8 * half_of(i), column = lane_column() + column_of(i);
      const C value = fragment[i] * factor[half_of(i)];
      if (row < to.rows && column < to.columns) *to.at(row, column) = value;
    }
  } else {
    __syncwarp();
    MF_UNROLL
    for (int i = 0; i < N; i += 2) {
      const int row = staging_row + lane_row() + 8 * half_of(i);
      const float scale = factor[half_of(i)];
      *(u32*)staging.at(row, lane_column() + column_of(i)) =
          round_pair<T>(fragment[i] * scale, fragment[i + 1] * scale);
    }
    __syncwarp();
    constexpr int kColumns = 2 * N, kChunks = kColumns / 8;
    if (to.moves_in_chunks()) {
      const int column = lane() % kChunks * 8;
      MF_UNROLL
      for (int first = 0; first < 16; first += kWarp / kChunks) {
        const int row = first + lane() / kChunks;
        const uint4 chunk = *(const uint4*)staging.at(staging_row + row, column);
        uint4* target = (uint4*)(to.data + row * to.row_stride + column);
        if (row < to.rows && column < to.columns) *target = chunk;
      }
      return;
    }
    MF_NO_UNROLL
    for (u32 i = lane(); i < 16 * kColumns; i += kWarp) {
      const int row = i / kColumns, column = i % kColumns;
      const T value = *staging.at(staging_row + row, column);
      if (row < to.rows && column < to.columns) *to.at(row, column) = value;
    }
  }
}
