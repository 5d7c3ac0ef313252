// Moves rows between their stored type and their compute type.
#include "cpu/kernel.h"

namespace MF_ISA {

template <class T>
void gather_row(T* row, const void* data, i64 dtype, i64 first, i64 count, i64 stride) {
  // Bools are read as bytes, which the compiler can vectorise.
  with_type(dtype == kBool ? kUInt8 : dtype, [=](auto stored) {
    const auto* from = static_cast<const decltype(stored)*>(data) + first;
    if (stride == 1) {
#pragma omp simd
      for (i64 i = 0; i < count; ++i) row[i] = convert<T>(from[i]);
    } else if (stride == 0 && count > 0) {
      std::fill_n(row, count, convert<T>(*from));
    } else {
      for (i64 i = 0; i < count; ++i) row[i] = convert<T>(from[i * stride]);
    }
  });
}

template <class T>
void scatter_row(const T* row, void* data, i64 dtype, i64 first, i64 count, i64 stride) {
  with_type(dtype, [=](auto stored) {
    using Stored = decltype(stored);
    Stored* to = static_cast<Stored*>(data) + first;
    if (stride == 1) {
      for (i64 i = 0; i < count; ++i) to[i] = convert<Stored>(row[i]);
    } else {
      for (i64 i = 0; i < count; ++i) to[i * stride] = convert<Stored>(row[i]);
    }
  });
}

template void gather_row(float*, const void*, i64, i64, i64, i64);
template void gather_row(double*, const void*, i64, i64, i64, i64);
template void gather_row(i64*, const void*, i64, i64, i64, i64);
template void scatter_row(const float*, void*, i64, i64, i64, i64);
template void scatter_row(const double*, void*, i64, i64, i64, i64);
template void scatter_row(const i64*, void*, i64, i64, i64, i64);

}  // namespace MF_ISA
