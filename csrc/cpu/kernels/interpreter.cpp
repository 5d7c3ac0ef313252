// Runs formulas on the CPU by interpreting the bytecode from miniflow/primitives/formula/cpu.py.
//
// The work is cut into tiles that are small enough to stay in the cache. A tile is a few whole
// rows, or a segment of one row. Each register of the bytecode holds one value of the formula for
// the whole tile, and each instruction is a prebuilt vector loop over such registers. The cost of
// dispatch is thus paid once per tile, a chain of ops reads and writes memory only once, and the
// user needs no compiler.
//
// A value that is constant along a row, such as the row's sum, holds one element for each row
// (`per_row`). common/loop.h explains groups, pieces and segments. The two kernels, `elementwise`
// and `rowwise`, are at the end of this file.
#include "cpu/interpreter.h"

#include <string_view>
#include <utility>

#include "common/philox.h"
#include "cpu/rowwise.h"

namespace {

constexpr i64 kLineBytes = 64;
constexpr i64 kRun = 512;  // elements in the stack buffers that a few instructions need

// One thread's interpreter: the current tile, and where each register's elements are.
struct Machine {
  const InterpreterParams& p;
  char* scratch;
  i64 row, rows, width;    // the tile's first row, and its size
  i64 begin, count;        // the tile's elements, which are consecutive in the space
  i64 piece, segment;      // which task the tile belongs to
  bool is_first, is_last;  // whether the tile is that task's first, or its last
  const void* registers[kMaxInstructions];
  // For each operand that was just read or written, the address at which the next tile will
  // continue. Slow instructions prefetch from these addresses.
  struct Stream {
    const char* next;
    i64 itemsize;
  } streams[kMaxOperands];
  int stream_count = 0;

  explicit Machine(const InterpreterParams& params)
      : p(params), scratch(static_cast<char*>(pool::scratch(p.scratch_bytes))) {
    std::fill_n(registers, p.length, scratch);
    enter(0, p.loop.space.rows, 0);
    run(0, p.setup_length);
    stream_count = 0;
  }

  // Notes a stream that continues at data[offset].
  void expect(const void* data, i64 dtype, i64 offset) {
    with_type(dtype, [&](auto stored) {
      const char* next = static_cast<const char*>(data) + offset * sizeof(stored);
      if (stream_count < kMaxOperands) streams[stream_count++] = {next, sizeof(stored)};
    });
  }

  i64 size(const Instruction& in) const { return in.per_row ? rows : count; }
  const StridedOperand& operand(const Instruction& in) const { return p.loop.operands[in.operand]; }

  template <class T>
  const T* read(i64 index) const {
    return static_cast<const T*>(registers[index]);
  }

  // Returns where to write an instruction's result: straight into the output if the assembler has
  // assigned one, or else into scratch memory.
  template <class T>
  T* define(const Instruction& in, bool may_be_output = true) {
    T* result = reinterpret_cast<T*>(scratch + in.tile);
    if (may_be_output && in.operand >= 0) {
      result = static_cast<T*>(operand(in).data) + begin;
      expect(result, dtype_of<T>, count);
    }
    registers[&in - p.bytecode] = result;
    return result;
  }

  // Maps the register's first `total` elements to a strided operand. Calls visit(position in the
  // register, offset in the operand, length, stride) for each run that lies along the innermost
  // axis.
  template <class Visit>
  void for_each_run(const Instruction& in, i64 total, const Visit& visit) const {
    if (p.is_dense[in.operand]) return visit(0, begin, total, 1);
    const i64 skipped = in.per_row ? p.loop.space.row_axes : 0, axes = p.loop.space.axes - skipped;
    if (!axes) return visit(0, 0, total, 0);
    const i64 *sizes = p.loop.space.sizes + skipped, *strides = operand(in).strides + skipped;
    i64 index[kMaxAxes], offset = 0;
    for (i64 axis = 0, rest = in.per_row ? row : begin; axis < axes; rest /= sizes[axis++]) {
      index[axis] = rest % sizes[axis];
      offset += index[axis] * strides[axis];
    }
    for (i64 done = 0; done < total;) {
      const i64 length = std::min(total - done, sizes[0] - index[0]);
      visit(done, offset, length, strides[0]);
      done += length;
      offset -= index[0] * strides[0];
      index[0] = 0;
      for (i64 axis = 1; axis < axes; ++axis) {
        offset += strides[axis];
        if (++index[axis] < sizes[axis]) break;
        offset -= sizes[axis] * strides[axis];
        index[axis] = 0;
      }
    }
  }

  void run(i64 first, i64 last) {
    using Run = void (*)(Machine&, const Instruction&);
    for (i64 i = first; i < last; ++i) {
      reinterpret_cast<Run>(p.bytecode[i].run)(*this, p.bytecode[i]);
    }
  }

  // Moves to the tile that starts at (first_row, column). The tile stops before the row `end`.
  void enter(i64 first_row, i64 end, i64 column) {
    row = first_row, rows = std::min(p.tile_rows, end - row);
    width = std::min(p.segment_width, p.loop.space.width - column);
    begin = row * p.loop.space.width + column, count = rows * width;
  }

  // Sets each row's one element of the result to body(row within the tile).
  template <class T, class Body>
  void define_rows(const Instruction& in, const Body& body) {
    T* result = define<T>(in);
    for (i64 r = 0; r < rows; ++r) result[r] = body(r);
  }
};

// A dense operand of type T is not copied: the register just points into it.
template <class T>
void load(Machine& m, const Instruction& in) {
  T* tile = m.define<T>(in, false);
  const void* data = m.operand(in).data;
  const i64 size = m.size(in);
  m.for_each_run(in, size, [&](i64 at, i64 offset, i64 length, i64 stride) {
    if (length == size) {
      m.registers[&in - m.p.bytecode] = read_row(tile, data, in.dtype, offset, length, stride);
    } else {
      gather_row(tile + at, data, in.dtype, offset, length, stride);
    }
    if (stride == 1 && at + length == m.count) m.expect(data, in.dtype, offset + length);
  });
}

template <class T>
void store(Machine& m, const Instruction& in) {
  void* data = m.operand(in).data;
  m.for_each_run(in, m.size(in), [&](i64 at, i64 offset, i64 length, i64 stride) {
    scatter_row(m.read<T>(in.a) + at, data, in.dtype, offset, length, stride);
    if (stride == 1 && at + length == m.count) m.expect(data, in.dtype, offset + length);
  });
}

// Adds the tile's rows to a running sum, and stores that after the task's last tile.
template <class T>
void accumulate(Machine& m, const Instruction& in) {
  const i64 width = in.per_row ? 1 : m.width;
  T* sums = m.define<T>(in, false);
  if (m.is_first) std::fill_n(sums, width, T(0));
  for (i64 r = 0; r < m.rows; ++r) {
    const T* terms = m.read<T>(in.a) + r * width;
#pragma omp simd
    for (i64 i = 0; i < width; ++i) sums[i] += terms[i];
  }
  if (!m.is_last) return;
  const StridedOperand& to = m.operand(in);
  for (i64 i = 0; to.divisor != 1 && i < width; ++i) sums[i] /= T(to.divisor);
  const i64 part = in.per_row ? m.piece * m.p.loop.space.segments + m.segment : m.piece;
  m.for_each_run(in, width, [&](i64 at, i64 offset, i64 length, i64 stride) {
    scatter_row(sums + at, to.data, in.dtype, part * to.piece_stride + offset, length, stride);
  });
}

template <class T>
void number(Machine& m, const Instruction& in) {
  gather_row(m.define<T>(in, false), &m.operand(in).data, in.dtype, 0, m.rows, 0);
}

template <class T>
void constant(Machine& m, const Instruction& in) {
  gather_row(m.define<T>(in), &in.b, in.dtype, 0, m.rows, 0);
}

template <class T>
void row_width(Machine& m, const Instruction& in) {
  std::fill_n(m.define<T>(in), m.rows, T(m.p.loop.space.width));
}

// Repeats each row's one element along the row.
template <class T>
void spread(Machine& m, const Instruction& in) {
  T* result = m.define<T>(in);
  for (i64 r = 0; r < m.rows; ++r) std::fill_n(result + r * m.width, m.width, m.read<T>(in.a)[r]);
}

// Rounds a register of type T to in.dtype, and holds the result in that dtype's compute type.
template <class T>
void cast(Machine& m, const Instruction& in) {
  with_type(in.dtype, [&](auto stored) {
    auto* result = m.define<Compute<decltype(stored)>>(in);
    double rounded[kRun];
    for (i64 at = 0; at < m.size(in); at += kRun) {
      const i64 length = std::min(kRun, m.size(in) - at);
      scatter_row(m.read<T>(in.a) + at, rounded, in.dtype, 0, length);
      gather_row(result + at, rounded, in.dtype, 0, length);
    }
  });
}

template <class T>
void require(Machine& m, const Instruction& in) {
  const T *value = m.read<T>(in.a), *holds = m.read<T>(in.b);
  T* result = m.define<T>(in);
  for (i64 i = 0; i < m.size(in); ++i) {
    if (!holds[i]) report(m.p.loop.space.fault, i64(value[i]));
    result[i] = value[i];
  }
}

template <class Reducer, class T>
void reduce(Machine& m, const Instruction& in) {
  m.define_rows<T>(in, [&](i64 r) {
    const T* x = m.read<T>(in.a) + r * m.width;
    if constexpr (is_same<Reducer, ReduceSum> && !is_same<T, i64>) {
      return sum_over<T>(m.width, [&](auto at) { return at(x); });
    } else if constexpr (is_same<Reducer, ReducePeak>) {
      return largest_of(x, m.width);
    } else {
      return reduce_run<Reducer>(x, m.width);
    }
  });
}

// row_sum(a * b) in one instruction, so that the products need no register of their own.
template <class T>
void row_dot(Machine& m, const Instruction& in) {
  m.define_rows<T>(in, [&](i64 r) {
    const T *x = m.read<T>(in.a) + r * m.width, *y = m.read<T>(in.b) + r * m.width;
    return sum_over<T>(m.width, [&](auto at) { return at(x) * at(y); });
  });
}

template <class T>
void row_pick(Machine& m, const Instruction& in) {
  m.define_rows<T>(in, [&](i64 r) {
    const i64 column = m.read<i64>(in.b)[r];
    return column < 0 ? 0 : m.read<T>(in.a)[r * m.width + column];
  });
}

template <class T>
void add_at_column(Machine& m, const Instruction& in) {
  const T* x = m.read<T>(in.a);
  T* result = m.define<T>(in);
  if (result != x) std::copy_n(x, m.count, result);
  for (i64 r = 0; r < m.rows; ++r) {
    const i64 column = m.read<i64>(in.b)[r];
    if (column >= 0) result[r * m.width + column] += m.read<T>(in.c)[r];
  }
}

// Each pair (a, b) becomes (-b, a). STEP is 2 where neighbours pair up, and 1 for a row's halves.
template <int STEP, class T>
void quarter_turn(Machine& m, const Instruction& in) {
  const i64 pairs = m.width / 2, apart = STEP == 2 ? 1 : pairs;
  const T* x = m.read<T>(in.a);
  T* y = m.define<T>(in);
  for (i64 r = 0; r < m.rows; ++r, x += m.width, y += m.width) {
#pragma omp simd
    for (i64 i = 0; i < pairs; ++i) {
      const T a = x[i * STEP], b = x[i * STEP + apart];
      y[i * STEP] = -b, y[i * STEP + apart] = a;
    }
  }
}

// The memory bus would idle during a slow instruction such as exp, so slow ones also prefetch.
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
  constexpr i64 kLines = 4, kStep = kLines * kLineBytes / sizeof(T);
  const i64 size = m.size(in);
  i64 at = 0;
  if (SLOW && size >= kStep) {
    for (const int streams = std::exchange(m.stream_count, 0); at + kStep <= size; at += kStep) {
      for (int k = 0; k < streams; ++k) {
        const char* line = m.streams[k].next + at * m.streams[k].itemsize;
        for (i64 i = 0; i < kLines; ++i) __builtin_prefetch(line + i * kLineBytes);
      }
      compute(at, kStep);
    }
  }
  compute(at, size - at);
}

// Arithmetic in which b has one element for each row. This saves a `spread` for the commonest ops.
template <class T, class Function>
void arithmetic_by_row(Machine& m, const Instruction& in, const Function& function) {
  const T* x = m.read<T>(in.a);
  T* y = m.define<T>(in);
  for (i64 r = 0, width = m.width; r < m.rows; ++r, x += width, y += width) {
    const T b = m.read<T>(in.b)[r];
#pragma omp simd
    for (i64 i = 0; i < width; ++i) y[i] = function(x[i], b);
  }
}

}  // namespace

// Each instruction is exported once for each compute type, under a name such as add_float. The
// assembler looks that name up, and puts the function's address into the bytecode.
#define INSTRUCTION(name, Type, ...)                                        \
  MF_EXPORT(name##_##Type)(void* machine, const Instruction& instruction) { \
    using T = Type;                                                         \
    Machine& m = *static_cast<Machine*>(machine);                           \
    __VA_ARGS__;                                                            \
  }
#define FOR_FLOATS(name, ...) \
  INSTRUCTION(name, float, __VA_ARGS__) INSTRUCTION(name, double, __VA_ARGS__)
#define FOR_EACH_TYPE(name, ...) FOR_FLOATS(name, __VA_ARGS__) INSTRUCTION(name, i64, __VA_ARGS__)

FOR_EACH_TYPE(load, load<T>(m, instruction))
FOR_EACH_TYPE(store, store<T>(m, instruction))
FOR_EACH_TYPE(number, number<T>(m, instruction))
FOR_EACH_TYPE(constant, constant<T>(m, instruction))
FOR_EACH_TYPE(spread, spread<T>(m, instruction))
FOR_EACH_TYPE(cast, cast<T>(m, instruction))
FOR_EACH_TYPE(require, require<T>(m, instruction))
FOR_EACH_TYPE(row_sum, reduce<ReduceSum, T>(m, instruction))
FOR_EACH_TYPE(row_prod, reduce<ReduceProd, T>(m, instruction))
FOR_EACH_TYPE(row_max, reduce<ReduceMax, T>(m, instruction))
FOR_EACH_TYPE(row_min, reduce<ReduceMin, T>(m, instruction))
FOR_FLOATS(row_peak, reduce<ReducePeak, T>(m, instruction))
FOR_FLOATS(row_dot, row_dot<T>(m, instruction))
FOR_FLOATS(row_pick, row_pick<T>(m, instruction))
FOR_EACH_TYPE(row_width, row_width<T>(m, instruction))
FOR_FLOATS(add_at_column, add_at_column<T>(m, instruction))
FOR_FLOATS(turn_halves, quarter_turn<1, T>(m, instruction))
FOR_FLOATS(turn_neighbours, quarter_turn<2, T>(m, instruction))
FOR_FLOATS(accumulate, accumulate<T>(m, instruction))

#define BY_ROW(name, formula) \
  FOR_FLOATS(name##_by_row, arithmetic_by_row<T>(m, instruction, [](T a, T b) { return formula; }))
BY_ROW(add, a + b)
BY_ROW(sub, a - b)
BY_ROW(mul, a* b)
BY_ROW(div, a / b)

#define ARITHMETIC(formula) \
  arithmetic<T, is_slow(#formula)>(m, instruction, [](T a, T b, T c) -> T { return formula; })
#define FLOAT_OP(name, formula) FOR_FLOATS(name, ARITHMETIC(formula))
#define INTEGER_OP(name, formula) INSTRUCTION(name, i64, ARITHMETIC(formula))
#define ANY_OP(name, formula) FOR_EACH_TYPE(name, ARITHMETIC(formula))
#include "common/opcodes.h"

MF_EXPORT(index_i64)(void* machine, const Instruction& in) {
  Machine& m = *static_cast<Machine*>(machine);
  i64* result = m.define<i64>(in, false);
  m.for_each_run(in, m.count, [&](i64 at, i64 offset, i64 length, i64 stride) {
    const i64 first = i64(m.operand(in).data) + offset;
    for (i64 i = 0; i < length; ++i) result[at + i] = first + i * stride;
  });
}

MF_EXPORT(uniform_float)(void* machine, const Instruction& in) {
  Machine& m = *static_cast<Machine*>(machine);
  const i64 key = *m.read<i64>(in.a);
  float* result = m.define<float>(in, false);
  m.for_each_run(in, m.count, [&](i64 at, i64 offset, i64 length, i64 stride) {
    const i64 most = stride == 1 ? kRun : 1;  // neighbours share a block of random bits
    for (i64 done = 0; done < length; done += most) {
      const i64 first = i64(m.operand(in).data) + offset + done * stride;
      const i64 count = std::min(most, length - done);
      const int blocks = int(ceil_div(first % 4 + count, 4));
      float drawn[kRun + 4];
      for (int block = 0; block < blocks; ++block) {
        const RandomBlock bits = philox(key, first / 4 + block);
        for (int i = 0; i < 4; ++i) drawn[4 * block + i] = uniform_of(bits.word[i]);
      }
      std::copy_n(drawn + first % 4, count, result + at + done);
    }
  });
}

// The kernel for plain elementwise formulas. The space is one long row, cut into segments.
MF_EXPORT(elementwise)(const InterpreterParams& p) {
  parallel_for(p.loop.space.segments, p.segment_width, [&](i64 first, i64 last) {
    Machine m(p);
    for (i64 segment = first; segment < last; ++segment) {
      m.enter(0, 1, segment * p.segment_width);
      m.run(p.setup_length, p.length);
    }
  });
}

// The kernel for formulas with reductions or sums. A task runs the tiles of one piece's segment.
MF_EXPORT(rowwise)(const InterpreterParams& p) {
  const Space& space = p.loop.space;
  const i64 tasks = space.rows / space.group_rows * space.pieces * space.segments;
  parallel_for(tasks, p.piece_rows * p.segment_width, [&](i64 first, i64 last) {
    Machine m(p);
    for (i64 task = first; task < last; ++task) {
      m.segment = task % space.segments, m.piece = task / space.segments % space.pieces;
      const i64 group_start = task / space.segments / space.pieces * space.group_rows;
      const i64 start = group_start + m.piece * p.piece_rows;
      const i64 end = std::min(start + p.piece_rows, group_start + space.group_rows);
      for (i64 row = start; row < end; row += p.tile_rows) {
        m.enter(row, end, m.segment * p.segment_width);
        m.is_first = row == start, m.is_last = row + m.rows == end;
        m.run(p.setup_length, p.length);
      }
    }
  });
}

void MF_ISA::interpret_patch(const InterpreterParams& p, i64 top, i64 rows, i64 left, i64 columns) {
  Machine m(p);
  for (i64 done = 0; done < columns; done += p.segment_width) {
    for (i64 row = top, end = top + rows; row < end; ++row) {
      m.enter(row, end, left + done);
      m.count = m.width = std::min(m.width, columns - done);
      m.piece = row / p.piece_rows;
      m.is_first = row % p.piece_rows == 0,
      m.is_last = (row + 1) % p.piece_rows == 0 || row + 1 == end;
      m.run(p.setup_length, p.length);
    }
  }
}
