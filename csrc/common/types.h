// Element types and the building blocks of parameter structs, for both devices.
//
// A kernel takes one struct. Python reads that struct's declaration from these sources
// (miniflow/runtime/params.py), so every field must be made of 8-byte words: a pointer, an i64, a
// double, another such struct, or an array of them. Declare one field a line.
#pragma once

#ifdef __CUDACC_RTC__
#define MF_INLINE __device__ __forceinline__
#else
#include <cstring>
#define MF_INLINE static inline __attribute__((always_inline))
#endif

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;
using i8 = signed char;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

// In the order of miniflow/base/dtypes.py.
enum DType : i64 { kBool, kUInt8, kInt8, kInt16, kInt32, kInt64, kF16, kBF16, kF32, kF64 };

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class To, class From>
MF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The compute type of T: the type in which arithmetic on stored elements of type T is done.
template <class T>
struct ComputeType {
  using type = i64;
};
template <>
struct ComputeType<double> {
  using type = double;
};
template <>
struct ComputeType<float> {
  using type = float;
};
template <>
struct ComputeType<bf16> : ComputeType<float> {};
template <>
struct ComputeType<f16> : ComputeType<float> {};
template <class T>
using Compute = typename ComputeType<T>::type;

// A Python number. `word` is the value itself in eager mode, or the value's address when a graph
// sends a new value with each replay.
struct Scalar {
  i64 word;
  i64 is_address;
};

MF_INLINE i64 integer_of(const Scalar& s) { return s.is_address ? *(const i64*)s.word : s.word; }
MF_INLINE double real_of(const Scalar& s) { return bit_cast<double>(integer_of(s)); }

// The place where a kernel records an error in its data, such as a bad index, for Python to raise.
// A trap would kill the process or the CUDA context.
struct ErrorWord {
  i64 site;  // which check failed; zero while all is well
  i64 value;
};

struct Fault {
  ErrorWord* word;
  i64 site;
};

// Records an error, unless one is recorded already. The caller must then skip the access that
// `value` would have caused.
MF_INLINE void report(const Fault& fault, i64 value) {
#ifdef __CUDACC_RTC__
  const bool first = atomicCAS((u64*)&fault.word->site, 0, fault.site) == 0;
#else
  const bool first = __sync_bool_compare_and_swap(&fault.word->site, 0, fault.site);
#endif
  if (first) fault.word->value = value;
}

MF_INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
