// Helpers for the CPU kernels that process a list of tensors. See common/tensor_list.h.
#pragma once
#include "common/tensor_list.h"
#include "cpu/kernel.h"

namespace MF_ISA {

constexpr i64 kListTile = 1024;  // elements that are converted to the compute type at a time

// Calls body(number, chunk) for every chunk, on all threads.
template <class Body>
void for_each_chunk(const TensorList& list, const Body& body) {
  i64 elements = 0;
  for (i64 i = 0; i < list.tensors; ++i) elements += list.spans[i].count;
  parallel_for(list.chunks, elements / std::max<i64>(list.chunks, 1), [&](i64 first, i64 last) {
    for (i64 number = first; number < last; ++number) body(number, find_chunk(list, number));
  });
}

// A tile to read, change and store again. If the tensor's dtype is T, `at` points into the tensor.
template <class T>
struct ListTile {
  T spare[kListTile];
  T* at = spare;

  void open(const void* data, i64 dtype, i64 first, i64 count) {
    at = const_cast<T*>(read_row(spare, data, dtype, first, count));
  }
  void store(void* data, i64 dtype, i64 first, i64 count) const {
    if (at == spare) scatter_row(spare, data, dtype, first, count);
  }
};

}  // namespace MF_ISA
