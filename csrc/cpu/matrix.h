// Two views of a matrix, and the copies between them. `Stored` is a tensor's memory, in any dtype
// and strides, and `Block` is what the micro-kernel reads. `pack` and `unpack` convert.
#pragma once
#include "cpu/vectors.h"

namespace MF_ISA::matrix {

using namespace simd;

// A matrix of elements of type T, with strides in elements. Its sizes are passed separately.
template <class T>
struct Block {
  T* data = nullptr;
  i64 row_stride = 0;
  i64 column_stride = 1;

  T* row(i64 i) const { return data + i * row_stride; }
  T& operator()(i64 i, i64 j) const { return row(i)[j * column_stride]; }
  Block from(i64 i, i64 j) const {
    return {data ? &(*this)(i, j) : nullptr, row_stride, column_stride};
  }
  Block transposed() const { return {data, column_stride, row_stride}; }
};

// A matrix within a tensor, whose dtype is known only at run time.
struct Stored {
  void* data;
  i64 dtype;
  i64 first;
  i64 row_stride;
  i64 column_stride;

  i64 index(i64 i, i64 j) const { return first + i * row_stride + j * column_stride; }
  Stored from(i64 i, i64 j) const { return {data, dtype, index(i, j), row_stride, column_stride}; }
  Stored transposed() const { return {data, dtype, first, column_stride, row_stride}; }

  template <class T>
  bool has_dense_rows_of() const {
    return dtype == dtype_of<T> && column_stride == 1;
  }
  template <class T>
  Block<T> as() const {
    return {data ? static_cast<T*>(data) + first : nullptr, row_stride, column_stride};
  }
};

template <class T>
T* scratch(i64 count, int shelf) {
  return static_cast<T*>(pool::scratch(count * sizeof(T), shelf));
}

// Calls body with x as a Block of its stored type, whose compute type must be T (float for int8).
template <class T, class Body>
void with_elements(const Stored& x, const Body& body) {
  if constexpr (is_same<T, float>) {
    if (x.dtype == kBF16) return body(x.as<bf16>());
    if (x.dtype == kF16) return body(x.as<f16>());
    if (x.dtype == kInt8) return body(x.as<i8>());
  }
  body(x.as<T>());
}

// to = from, where `to` has dense rows. Whole vectors move where either axis of `from` is dense.
template <class T, class Element>
void copy(Block<T> to, Block<Element> from, i64 rows, i64 columns) {
  constexpr int kSide = kLanes<T>;
  const i64 whole_columns = columns / kSide * kSide;
  i64 whole_rows = 0;
  if (from.column_stride == 1) {
    whole_rows = rows;
    for (i64 i = 0; i < rows; ++i) {
      for (i64 j = 0; j < whole_columns; j += kSide) store(to.row(i) + j, load(from.row(i) + j));
    }
  } else if (from.row_stride == 1) {
    whole_rows = rows / kSide * kSide;
    for (i64 j = 0; j < whole_columns; j += kSide) {
      for (i64 i = 0; i < whole_rows; i += kSide) {
        Vector<T> square[kSide];
        MF_UNROLLED
        for (int s = 0; s < kSide; ++s) square[s] = load(&from(0, j + s) + i);
        transpose<T>(square);
        MF_UNROLLED
        for (int s = 0; s < kSide; ++s) store(to.row(i + s) + j, square[s]);
      }
    }
  }
  for (i64 i = whole_columns == columns ? whole_rows : 0; i < rows; ++i) {
    for (i64 j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to.row(i)[j] = convert<T>(from(i, j));
    }
  }
}

// Copies `from` into dense rows, and fills each with zeros up to a whole vector.
template <class T>
void pack(Block<T> to, const Stored& from, i64 rows, i64 columns) {
  if (columns % kLanes<T>) {
    for (i64 i = 0; i < rows; ++i) store(to.row(i) + padded<T>(columns) - kLanes<T>, Vector<T>{});
  }
  with_elements<T>(from, [&](auto elements) { copy(to, elements, rows, columns); });
}

// to = from. Unless `from` has dense rows, `spare` must have room for all of it.
template <class T>
void unpack(const Stored& to, Block<T> from, i64 rows, i64 columns, T* spare) {
  if (to.has_dense_rows_of<T>()) return copy(to.as<T>(), from, rows, columns);
  if (from.column_stride != 1) {
    copy<T>({spare, columns}, from, rows, columns);
    from = {spare, columns};
  }
  for (i64 i = 0; i < rows; ++i) {
    scatter_row(from.row(i), to.data, to.dtype, to.index(i, 0), columns, to.column_stride);
  }
}

}  // namespace MF_ISA::matrix
