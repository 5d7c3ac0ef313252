// The bytecode of formulas, and the way in for a kernel that has them as its epilogue.
#pragma once
#include "common/loop.h"
#include "cpu/kernel.h"

constexpr int kMaxInstructions = 256;

// Instruction i defines register i, from the registers a, b and c.
struct Instruction {
  void* run;
  i64 a;
  i64 b;
  i64 c;
  i64 tile;     // where in the scratch memory the result may go, in bytes
  i64 operand;  // what a load reads or a store writes; for arithmetic, the store that follows or -1
  i64 dtype;    // of that operand, or the type to round through
  i64 per_row;  // whether the result has one element for each row
};

struct InterpreterParams {
  LoopParams loop;
  i64 is_dense[kMaxOperands];
  i64 tile_rows;
  i64 segment_width;
  i64 piece_rows;
  i64 scratch_bytes;
  i64 setup_length;  // the first instructions give the same values in every tile, and run once
  i64 length;
  Instruction bytecode[kMaxInstructions];
};

namespace MF_ISA {

// Runs the formulas on a rectangle of the space, in the calling thread. It starts at a piece's row.
void interpret_patch(const InterpreterParams& p, i64 top, i64 rows, i64 left, i64 columns);

}  // namespace MF_ISA
