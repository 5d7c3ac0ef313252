// The header that every CPU kernel includes: exporting a kernel, parallel loops, dispatch on dtype,
// and reading rows of any dtype.
//
// Each kernel file is compiled once per instruction set, with MF_ISA naming the set. So that the
// copies do not clash when linked, keep a file's contents in an unnamed namespace, and those of a
// shared header in `namespace MF_ISA`.
#pragma once
#include <algorithm>

#include "common/convert.h"
#include "common/math.h"
#include "cpu/pool.h"
#include "cpu/system.h"

#define MF_JOIN_(a, b) miniflow_##a##_##b
#define MF_JOIN(a, b) MF_JOIN_(a, b)
// Python finds a kernel by its exported name, so there is no list of kernels to keep.
#define MF_EXPORT(name) extern "C" MF_VISIBLE void MF_JOIN(MF_ISA, name)

namespace MF_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class Body>
void parallel_tasks(i64 tasks, const Body& body) {
  pool::run(tasks, [](const void* f, i64 task) { (*static_cast<const Body*>(f))(task); }, &body);
}

// Calls body(begin, end) in parallel on pieces of [0, count). `cost` is roughly the number of
// elements that one item touches, and decides how many tasks are worth starting.
template <class Body>
void parallel_for(i64 count, i64 cost, const Body& body) {
  constexpr i64 kElementsPerTask = 8192;  // below this, handing work over costs more than doing it
  const i64 most = std::min<i64>(count, 4 * pool::thread_count());
  const i64 tasks = std::min(count * cost / kElementsPerTask, most);
  if (tasks <= 1) return body(i64(0), count);
  parallel_tasks(tasks, [&](i64 task) { body(count * task / tasks, count * (task + 1) / tasks); });
}

// Calls body with a value of the C++ type that `dtype` stands for.
template <class Body>
void with_type(i64 dtype, const Body& body) {
  switch (dtype) {
    case kBool:
      return body(bool());
    case kUInt8:
      return body(u8());
    case kInt8:
      return body(i8());
    case kInt16:
      return body(short());
    case kInt32:
      return body(int());
    case kInt64:
      return body(i64());
    case kF16:
      return body(f16());
    case kBF16:
      return body(bf16());
    case kF32:
      return body(float());
    case kF64:
      return body(double());
  }
}

// Calls body with a float or a double: the type that a floating `dtype` is computed in.
template <class Body>
void with_real_type(i64 dtype, const Body& body) {
  dtype == kF64 ? body(double()) : body(float());
}

template <class T>
constexpr i64 dtype_of = is_same<T, float>    ? kF32
                         : is_same<T, double> ? kF64
                                              : kInt64;

// These convert between a row of any dtype and stride, and a dense row of T (float, double or i64).
// A kernel then needs an instance only for each compute type. `first` and `stride` count elements.
// Both functions are defined in kernels/rows.cpp.
template <class T>
void gather_row(T* row, const void* data, i64 dtype, i64 first, i64 count, i64 stride = 1);
template <class T>
void scatter_row(const T* row, void* data, i64 dtype, i64 first, i64 count, i64 stride = 1);

// Returns the row itself if it already is dense and of type T, and otherwise a copy in `spare`.
template <class T>
const T* read_row(T* spare, const void* data, i64 dtype, i64 first, i64 count, i64 stride = 1) {
  if (dtype == dtype_of<T> && stride == 1) return static_cast<const T*>(data) + first;
  gather_row(spare, data, dtype, first, count, stride);
  return spare;
}

// Calls fill(T* row) to compute a row: in place if possible, or else in `spare`, to be copied out.
template <class T, class Fill>
void write_row(T* spare, void* data, i64 dtype, i64 first, i64 count, i64 stride,
               const Fill& fill) {
  const bool direct = dtype == dtype_of<T> && stride == 1;
  fill(direct ? static_cast<T*>(data) + first : spare);
  if (!direct) scatter_row(spare, data, dtype, first, count, stride);
}

}  // namespace MF_ISA

using namespace MF_ISA;
