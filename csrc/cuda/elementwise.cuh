// The fixed part of the kernels that miniflow/primitives/formula/cuda.py writes for formulas.
#pragma once
#include "common/elementwise.h"
#include "common/philox.h"
#include "cuda/kernel.cuh"

#define ANY_OP(name, formula)                    \
  template <class T>                             \
  MF_INLINE T op_##name(T a, T b = 0, T c = 0) { \
    return formula;                              \
  }
#define FLOAT_OP ANY_OP
#define INTEGER_OP ANY_OP
#include "common/opcodes.h"

// How the N elements of one thread lie in an operand.
enum Access { kPacked, kBroadcast, kStrided };

// One thread's N consecutive elements along the innermost axis. Index is u32 where that is enough.
template <class Index, int AXES, int N>
struct Position {
  const ElementwiseParams& p;
  Index flat, along[AXES];

  MF_INLINE Position(const ElementwiseParams& params, Index first) : p(params), flat(first) {
#pragma unroll
    for (int axis = 0; axis < AXES - 1; ++axis) {
      along[axis] = first % Index(p.sizes[axis]);
      first /= Index(p.sizes[axis]);
    }
    along[AXES - 1] = first;
  }

  MF_INLINE Index offset(int operand) const {
    Index sum = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      sum += along[axis] * Index(p.operands[operand].strides[axis]);
    }
    return sum;
  }

  template <class T, Access ACCESS>
  MF_INLINE Pack<T, N> load(int operand) const {
    const T* data = static_cast<const T*>(p.operands[operand].data) + offset(operand);
    if constexpr (ACCESS == kPacked) return load_pack<T, N>(data, 0);
    const i64 stride = ACCESS == kBroadcast ? 0 : p.operands[operand].strides[0];
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = data[i * stride];
    return pack;
  }

  template <class T, Access ACCESS, class From>
  MF_INLINE void store(int operand, const Pack<From, N>& values) const {
    T* data = static_cast<T*>(p.operands[operand].data) + offset(operand);
    const Pack<T, N> pack = convert_pack<T>(values);
    if constexpr (ACCESS == kPacked) return store_pack(data, 0, pack);
#pragma unroll
    for (int i = 0; i < N; ++i) data[i * p.operands[operand].strides[0]] = pack.at[i];
  }

  template <class T>
  MF_INLINE T number(int operand) const {
    return bit_cast<T>(p.operands[operand].data);
  }

  MF_INLINE i64 index(int i) const { return p.first_index + flat + i; }

  // With whole blocks to a thread, the compiler merges the four calls that share one.
  MF_INLINE float uniform(i64 key, int i) const {
    if constexpr (N % 4 == 0) return uniform_of(philox(key, u64(index(0)) / 4 + i / 4).word[i % 4]);
    const RandomBlock bits = philox(key, u64(index(i)) / 4);
    const int word = index(i) & 3;
    return uniform_of(word < 2 ? (word == 0 ? bits.word[0] : bits.word[1])
                               : (word == 2 ? bits.word[2] : bits.word[3]));
  }

  template <class T>
  MF_INLINE T require(T value, T holds) const {
    if (!holds) report(p.fault, i64(value));
    return value;
  }
};
