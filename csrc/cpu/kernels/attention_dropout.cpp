// Writes attention's dropout factors as a tensor. Only the op's `decompose` needs them stored.
#include "common/attention.h"
#include "cpu/kernel.h"

namespace MF_ISA {

MF_EXPORT(attention_dropout_factors)(const AttentionParams& p) {
  const auto write = p.dtype == kF64 ? write_dropout_factor<double> : write_dropout_factor<float>;
  parallel_for(p.batch * p.heads * p.queries * p.keys, 32, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) write(p, index);
  });
}

}  // namespace MF_ISA
