// The bytecode that kernels/interpreter.cpp runs, and the entry point by which a matrix product
// runs that bytecode as its epilogue.
#pragma once
#include "common/loop.h"
#include "cpu/kernel.h"

constexpr int kMaxInstructions = 256;

// Instruction i computes register i from the registers a, b and c. `run` points to its function.
struct Instruction {
  void* run;
  i64 a;
  i64 b;
  i64 c;
  i64 tile;  // the result's offset in the scratch memory, in bytes
  // The operand that a load reads or a store writes. For arithmetic, this is the output that the
  // result goes straight into, or -1.
  i64 operand;
  i64 dtype;    // that operand's dtype, or the dtype that a cast rounds to
  i64 per_row;  // whether the result has one element for each row
};

struct InterpreterParams {
  LoopParams loop;
  i64 is_dense[kMaxOperands];
  i64 tile_rows;
  i64 segment_width;
  i64 piece_rows;
  i64 scratch_bytes;
  i64 setup_length;  // so many leading instructions are the same for every tile, and run only once
  i64 length;
  Instruction bytecode[kMaxInstructions];
};

namespace MF_ISA {

// Runs the formulas on a rectangle of the space, in the calling thread. `top` must be the first row
// of a piece.
void interpret_patch(const InterpreterParams& p, i64 top, i64 rows, i64 left, i64 columns);

}  // namespace MF_ISA
