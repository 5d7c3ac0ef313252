// Interprets an elementwise formula a tile at a time. A register is a tile that stays in the L1
// cache, and an instruction is a vector loop over it, so a chain of ops crosses memory once and
// the user needs no compiler. miniflow/primitives/formula/cpu.py assembles the programs.
#include "common/elementwise.h"

#include <string_view>
#include <utility>

#include "common/philox.h"
#include "cpu/kernel.h"

constexpr int kMaxInstructions = 96;

// Instruction i defines register i, from the registers a, b and c.
struct Instruction {
  void* run;
  i64 a;
  i64 b;
  i64 c;
  i64 tile;     // the scratch tile that the result may use
  i64 operand;  // what a load reads or a store writes; for arithmetic, the store that follows or -1
  i64 dtype;    // of that operand, or the type to round through
};

struct InterpreterParams {
  ElementwiseParams space;
  i64 is_dense[kMaxOperands];
  i64 tiles;
  i64 setup_length;  // the first instructions give the same values in every tile, and run once
  i64 length;
  Instruction bytecode[kMaxInstructions];
};

namespace {

constexpr i64 kTile = 512;
// Room for doubles, and half as much again: tiles of floats 4096 bytes apart would all crowd into
// the same half of the L1 cache's sets.
constexpr i64 kTileBytes = kTile * 12;
constexpr i64 kLineBytes = 64;

struct Machine {
  const InterpreterParams& p;
  char* tiles;
  i64 begin, count;  // the elements of this tile
  const void* registers[kMaxInstructions];

  // Where the operands go on from the stretches last touched: what a slow instruction prefetches.
  struct Stream {
    const char* next;
    i64 itemsize;
  } streams[kMaxOperands];
  int stream_count;

  void expect(const void* data, i64 dtype, i64 offset) {
    with_type(dtype, [&](auto stored) {
      const char* next = static_cast<const char*>(data) + offset * sizeof(stored);
      if (stream_count < kMaxOperands) streams[stream_count++] = {next, sizeof(stored)};
    });
  }

  template <class T>
  const T* read(i64 index) const {
    return static_cast<const T*>(registers[index]);
  }

  // The place for an instruction's result: straight in the output, where that is dense.
  template <class T>
  T* define(const Instruction& in, bool may_be_output = true) {
    T* result = reinterpret_cast<T*>(tiles + in.tile * kTileBytes);
    if (may_be_output && in.operand >= 0) {
      result = static_cast<T*>(p.space.operands[in.operand].data) + begin;
      expect(result, dtype_of<T>, count);
    }
    registers[&in - p.bytecode] = result;
    return result;
  }

  // Calls visit(position in the tile, offset in the operand, length, stride) for each stretch of
  // the tile that lies along the innermost axis.
  template <class Visit>
  void for_each_run(i64 operand, const Visit& visit) const {
    if (p.is_dense[operand]) return visit(0, begin, count, 1);
    const i64 *sizes = p.space.sizes, *strides = p.space.operands[operand].strides;
    i64 index[kMaxAxes], offset = 0;
    for (i64 axis = 0, rest = begin; axis < p.space.axes; rest /= sizes[axis++]) {
      index[axis] = rest % sizes[axis];
      offset += index[axis] * strides[axis];
    }
    for (i64 done = 0; done < count;) {
      const i64 length = std::min(count - done, sizes[0] - index[0]);
      visit(done, offset, length, strides[0]);
      done += length;
      offset -= index[0] * strides[0];
      index[0] = 0;
      for (i64 axis = 1; axis < p.space.axes; ++axis) {
        offset += strides[axis];
        if (++index[axis] < sizes[axis]) break;
        offset -= sizes[axis] * strides[axis];
        index[axis] = 0;
      }
    }
  }

  void run(i64 first, i64 last) {
    using Run = void (*)(Machine&, const Instruction&);
    for (i64 i = first; i < last; ++i)
      reinterpret_cast<Run>(p.bytecode[i].run)(*this, p.bytecode[i]);
  }
};

template <class T>
void load(Machine& m, const Instruction& in) {
  T* tile = m.define<T>(in, false);
  const void* data = m.p.space.operands[in.operand].data;
  m.for_each_run(in.operand, [&](i64 at, i64 offset, i64 length, i64 stride) {
    if (length == m.count) {
      m.registers[&in - m.p.bytecode] = read_row(tile, data, in.dtype, offset, length, stride);
    } else {
      gather_row(tile + at, data, in.dtype, offset, length, stride);
    }
    if (stride == 1 && at + length == m.count) m.expect(data, in.dtype, offset + length);
  });
}

template <class T>
void store(Machine& m, const Instruction& in) {
  void* data = m.p.space.operands[in.operand].data;
  m.for_each_run(in.operand, [&](i64 at, i64 offset, i64 length, i64 stride) {
    scatter_row(m.read<T>(in.a) + at, data, in.dtype, offset, length, stride);
    if (stride == 1 && at + length == m.count) m.expect(data, in.dtype, offset + length);
  });
}

template <class T>
void number(Machine& m, const Instruction& in) {
  gather_row(m.define<T>(in, false), &m.p.space.operands[in.operand].data, in.dtype, 0, m.count, 0);
}

template <class T>
void constant(Machine& m, const Instruction& in) {
  gather_row(m.define<T>(in), &in.b, in.dtype, 0, m.count, 0);
}

// From a register of type T, rounded to in.dtype, into a register of that dtype's compute type.
template <class T>
void cast(Machine& m, const Instruction& in) {
  double rounded[kTile];
  scatter_row(m.read<T>(in.a), rounded, in.dtype, 0, m.count);
  with_type(in.dtype, [&](auto stored) {
    gather_row(m.define<Compute<decltype(stored)>>(in), rounded, in.dtype, 0, m.count);
  });
}

template <class T>
void require(Machine& m, const Instruction& in) {
  const T *value = m.read<T>(in.a), *holds = m.read<T>(in.b);
  T* result = m.define<T>(in);
  for (i64 i = 0; i < m.count; ++i) {
    if (!holds[i]) report(m.p.space.fault, i64(value[i]));
    result[i] = value[i];
  }
}

// Memory would idle while a slow instruction such as exp runs, so those prefetch as they go.
constexpr bool is_slow(std::string_view formula) { return formula.find("math::") != formula.npos; }

template <class T, bool SLOW, class Function>
void arithmetic(Machine& m, const Instruction& in, const Function& function) {
  const T *a = m.read<T>(in.a), *b = m.read<T>(in.b), *c = m.read<T>(in.c);
  T* result = m.define<T>(in);
  const auto compute = [&](i64 first, i64 count) {
    const T *x = a + first, *y = b + first, *z = c + first;
    T* out = result + first;
#pragma omp simd
    for (i64 i = 0; i < count; ++i) out[i] = function(x[i], y[i], z[i]);
  };
  if (!SLOW || m.count < kTile) return compute(0, m.count);
  constexpr i64 kLines = 4, kStep = kLines * kLineBytes / sizeof(T);
  const int streams = std::exchange(m.stream_count, 0);
  for (i64 at = 0; at < kTile; at += kStep) {
    for (int k = 0; k < streams; ++k) {
      const char* line = m.streams[k].next + at * m.streams[k].itemsize;
      for (i64 i = 0; i < kLines; ++i) __builtin_prefetch(line + i * kLineBytes);
    }
    compute(at, kStep);
  }
}

}  // namespace

#define INSTRUCTION(name, T, ...)                                        \
  MF_EXPORT(name##_##T)(void* machine, const Instruction& instruction) { \
    using Type = T;                                                      \
    __VA_ARGS__(*static_cast<Machine*>(machine), instruction);           \
  }
#define FOR_EACH_TYPE(name)             \
  INSTRUCTION(name, float, name<Type>)  \
  INSTRUCTION(name, double, name<Type>) \
  INSTRUCTION(name, i64, name<Type>)

FOR_EACH_TYPE(load)
FOR_EACH_TYPE(store)
FOR_EACH_TYPE(number)
FOR_EACH_TYPE(constant)
FOR_EACH_TYPE(cast)
FOR_EACH_TYPE(require)

#define ARITHMETIC(name, Type, formula)                                            \
  MF_EXPORT(name##_##Type)(void* machine, const Instruction& instruction) {        \
    using T = Type;                                                                \
    arithmetic<T, is_slow(#formula)>(*static_cast<Machine*>(machine), instruction, \
                                     [](T a, T b, T c) -> T { return formula; });  \
  }
#define FLOAT_OP(name, formula) ARITHMETIC(name, float, formula) ARITHMETIC(name, double, formula)
#define INTEGER_OP(name, formula) ARITHMETIC(name, i64, formula)
#define ANY_OP(name, formula) FLOAT_OP(name, formula) INTEGER_OP(name, formula)
#include "common/opcodes.h"

MF_EXPORT(index_i64)(void* machine, const Instruction& in) {
  Machine& m = *static_cast<Machine*>(machine);
  i64* result = m.define<i64>(in);
  for (i64 i = 0; i < m.count; ++i) result[i] = m.p.space.first_index + m.begin + i;
}

MF_EXPORT(uniform_float)(void* machine, const Instruction& in) {
  Machine& m = *static_cast<Machine*>(machine);
  const i64 key = *m.read<i64>(in.a), first = m.p.space.first_index + m.begin;
  const int blocks = int(ceil_div(first % 4 + m.count, 4));
  float drawn[kTile + 4];
  for (int block = 0; block < blocks; ++block) {
    const RandomBlock bits = philox(key, first / 4 + block);
    for (int i = 0; i < 4; ++i) drawn[4 * block + i] = uniform_of(bits.word[i]);
  }
  std::copy_n(drawn + first % 4, m.count, m.define<float>(in));
}

MF_EXPORT(elementwise)(const InterpreterParams& p) {
  const i64 count = p.space.count;
  parallel_for(ceil_div(count, kTile), kTile, [&](i64 first, i64 last) {
    auto* tiles = static_cast<char*>(pool::scratch(p.tiles * kTileBytes));
    Machine m{p, tiles, 0, std::min(kTile, count)};
    m.run(0, p.setup_length);
    for (m.begin = first * kTile; m.begin < last * kTile; m.begin += kTile) {
      m.count = std::min(kTile, count - m.begin);
      m.run(p.setup_length, p.length);
    }
  });
}
