// The innermost loops of every matrix product on the CPU, including attention's and convolution's.
//
// `multiply` cuts the result into tiles of a few rows and vectors, whose sums stay in registers. At
// each step along the depth (the shared axis k), a tile loads one row of b, and adds it to each row
// of sums, multiplied by one value of a. `dot_rows` serves products with very few rows.
#pragma once
#include <array>

#include "cpu/matrix.h"

namespace MF_ISA::matrix {

// A tile's sums fill three quarters of the registers. The rest hold a row of b and a value of a.
// NEON has 32 registers like AVX-512, but with six rows GCC and Clang spill some sums to memory.
#if defined(__AVX512F__)
constexpr i64 kTileRows = 6, kTileVectors = 4;
#elif defined(__aarch64__)
constexpr i64 kTileRows = 5, kTileVectors = 4;
#else
constexpr i64 kTileRows = 6, kTileVectors = 2;
#endif
template <class T>
constexpr i64 kTileColumns = kTileVectors * kLanes<T>;

constexpr int kLineBytes = 64;

// Prefetches a block that will be needed next, one cache line per call of `step`. Prefetches that
// are spread through the arithmetic cost nothing, whereas one burst of them would stall the core.
struct Lookahead {
  const char* row = nullptr;
  i64 rows = 0, row_bytes = 0, stride = 0, done = 0;

  Lookahead() = default;
  Lookahead(Stored x, i64 height, i64 width) {
    if (x.column_stride != 1) x = x.transposed(), std::swap(height, width);
    if (x.column_stride != 1 || width <= 0) return;
    const i64 size = x.dtype == kF64 ? 8 : x.dtype == kF32 ? 4 : x.dtype == kInt8 ? 1 : 2;
    row = static_cast<const char*>(x.data) + x.first * size;
    rows = height, row_bytes = width * size, stride = x.row_stride * size;
  }

  void step() {
    if (rows <= 0) return;
    __builtin_prefetch(row + done, 0, 2);
    done += kLineBytes;
    if (done >= row_bytes) done = 0, row += stride, --rows;
  }
};

// c = a b + bias + addend. Values of a are read one by one, so a may have any strides. The other
// matrices have dense rows of whole vectors. The fields after b are optional, and addend may be c.
template <class T>
struct Product {
  Block<T> c, a, b;
  Block<T> addend = {};
  const T* bias = nullptr;
  // The tile at column j starts at element j * panel_stride of b. If b is packed, it is the depth.
  i64 panel_stride = 1;
  Lookahead* lookaheads = nullptr;  // null, or two if the operands are too large to stay in cache
};

// Adds `count` steps of depth to a tile's sums, and moves a and b on.
template <class T, int kRows, int kVectors>
MF_INLINE void accumulate(Vector<T> (&sums)[kRows][kVectors], Block<T>& a, Block<T>& b, i64 count) {
#pragma GCC unroll 4
  for (i64 k = 0; k < count; ++k, a.data += a.column_stride, b.data += b.row_stride) {
    Vector<T> b_row[kVectors];
    MF_UNROLLED
    for (int v = 0; v < kVectors; ++v) b_row[v] = load(b.data + v * kLanes<T>);
    MF_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      const Vector<T> value = splat(*a.row(r));
      MF_UNROLLED
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add<T>(value, b_row[v], sums[r][v]);
    }
  }
}

// Computes the tile whose corner is c(i, j). Each sum is formed in order of depth, whatever the
// tile's shape, so the result is bitwise the same however the product is tiled or threaded.
template <class T, int kRows, int kVectors>
MF_INLINE void multiply_tile(const Product<T>& p, i64 i, i64 j, i64 depth) {
  Vector<T> sums[kRows][kVectors] = {};
  Block<T> a{p.a.row(i), p.a.row_stride, p.a.column_stride};
  Block<T> b{p.b.data + j * p.panel_stride, p.b.row_stride};
  if (p.lookaheads) {
    MF_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      MF_UNROLLED
      for (int byte = 0; byte < kVectors * kVectorBytes; byte += kLineBytes) {
        __builtin_prefetch(p.c.row(i + r) + j + byte / sizeof(T), 1);
      }
    }
    constexpr i64 kInterval = 4 * kLineBytes / kVectorBytes;
    for (; depth >= kInterval; depth -= kInterval) {
      p.lookaheads[0].step();
      p.lookaheads[1].step();
      accumulate(sums, a, b, kInterval);
    }
  }
  accumulate(sums, a, b, depth);

  const auto add = [&](const T* corner, i64 row_stride) __attribute__((always_inline)) {
    MF_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      MF_UNROLLED
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] += load(corner + r * row_stride + v * kLanes<T>);
    }
  };
  if (p.bias) add(p.bias + j, 0);
  if (p.addend.data) add(p.addend.row(i) + j, p.addend.row_stride);
  MF_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    MF_UNROLLED
    for (int v = 0; v < kVectors; ++v) store(p.c.row(i + r) + j + v * kLanes<T>, sums[r][v]);
  }
}

struct Span {
  i64 begin, end;
};

// Computes a rectangle of equal tiles, row by row, so a few rows of a stay in the L1 cache.
template <class T, int kRows, int kVectors>
void multiply_tiles(const Product<T>& p, Span rows, Span columns, i64 depth) {
  for (i64 i = rows.begin; i < rows.end; i += kRows) {
    for (i64 j = columns.begin; j < columns.end; j += kVectors * kLanes<T>) {
      multiply_tile<T, kRows, kVectors>(p, i, j, depth);
    }
  }
}

template <class T, int... kShape>
constexpr auto tile_kernels(std::integer_sequence<int, kShape...>) {
  return std::array{&multiply_tiles<T, kShape / kTileVectors + 1, kShape % kTileVectors + 1>...};
}

// Computes the whole product: full tiles, then smaller ones at the edges. `columns` is rounded up
// to whole vectors.
template <class T>
void multiply(const Product<T>& p, i64 rows, i64 columns, i64 depth) {
  static constexpr auto kernels =
      tile_kernels<T>(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  columns = padded<T>(columns);
  const i64 bottom = rows - rows % kTileRows, right = columns - columns % kTileColumns<T>;
  for (const Span down : {Span{0, bottom}, Span{bottom, rows}}) {
    for (const Span across : {Span{0, right}, Span{right, columns}}) {
      const i64 height = std::min(down.end - down.begin, kTileRows);
      const i64 vectors = std::min((across.end - across.begin) / kLanes<T>, kTileVectors);
      if (height && vectors)
        kernels[(height - 1) * kTileVectors + vectors - 1](p, down, across, depth);
    }
  }
}

// Compiled once, in kernels/gemm.cpp.
extern template void multiply(const Product<float>&, i64, i64, i64);
extern template void multiply(const Product<double>&, i64, i64, i64);

// c(i, j) = the dot product of the dense rows a[i] and b[j]. With so few rows in a, the time goes
// into reading b. So b is not packed but read once, kAbreast rows at the same time.
template <int kRows, int kAbreast, class T, class Element>
void dot_tile(Block<T> c, Block<T> a, Block<Element> b, i64 depth) {
  Vector<T> sums[kRows][kAbreast] = {};
  const i64 whole = depth / kLanes<T> * kLanes<T>;
  for (i64 k = 0; k < whole; k += kLanes<T>) {
    MF_UNROLLED
    for (int j = 0; j < kAbreast; ++j) {
      const Vector<T> weights = load(b.row(j) + k);
      MF_UNROLLED
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = multiply_add<T>(load(a.row(i) + k), weights, sums[i][j]);
      }
    }
  }
  MF_UNROLLED
  for (int i = 0; i < kRows; ++i) {
    MF_UNROLLED
    for (int j = 0; j < kAbreast; ++j) c(i, j) = sum_of_lanes<T>(sums[i][j]);
  }
}

constexpr int kMaxDotRows = 4;

// c = a b^T, for at most kMaxDotRows rows. All three have dense rows.
template <class T, class Element, int kRows = kMaxDotRows>
void dot_rows(Block<T> c, Block<T> a, Block<Element> b, i64 rows, i64 columns, i64 depth) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return dot_rows<T, Element, kRows - 1>(c, a, b, rows, columns, depth);
  }
  constexpr int kAbreast = kRows * 4 <= kTileRows * kTileVectors ? 4 : 2;
  // The rows of b that are read together are chosen far apart, so that each belongs to one long run
  // through memory. The hardware then fetches them at twice the rate of neighbouring rows.
  const i64 gap = columns / kAbreast;
  for (i64 j = 0; j < gap; ++j) {
    const Block<T> results{&c(0, j), c.row_stride, gap};
    dot_tile<kRows, kAbreast>(results, a, Block<Element>{b.row(j), gap * b.row_stride}, depth);
  }
  for (i64 j = gap * kAbreast; j < columns; ++j) {
    dot_tile<kRows, 1>(c.from(0, j), a, b.from(j, 0), depth);
  }
  for (i64 k = depth / kLanes<T> * kLanes<T>; k < depth; ++k) {
    for (i64 j = 0; j < columns; ++j) {
      for (int i = 0; i < kRows; ++i) c(i, j) += a.row(i)[k] * convert<T>(b.row(j)[k]);
    }
  }
}

}  // namespace MF_ISA::matrix
