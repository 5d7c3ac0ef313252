// Runs the rules of common/optimizer_updates.h over a list of tensors on the CPU.
#include "common/optimizer_updates.h"

#include "cpu/tensor_list.h"

namespace {

template <template <class> class Rule>
void prepare_rules(const RuleParams& p) {
  with_real_type(p.dtype, [&](auto zero) {
    for (int i = 0; i < p.tensors; ++i) prepare_rule<Rule, decltype(zero)>(p, i);
  });
}

template <template <class> class Rule, int STATES, class T>
void update_chunk(const UpdateParams& p, const ListChunk& chunk) {
  const Rule<T> rule = static_cast<const Rule<T>*>(p.rules)[chunk.tensor];
  if (!rule.active) return;
  void* data = p.list.spans[chunk.tensor].data;
  const UpdateOperands& with = p.operands[chunk.tensor];
  const i64 dtype = p.list.dtype;
  ListTile<T> value, grad, states[kMaxStates];
  for (i64 first = chunk.begin; first < chunk.end; first += kListTile) {
    const i64 count = std::min(kListTile, chunk.end - first);
    value.open(data, dtype, first, count);
    grad.open(with.grad, dtype, first, count);
    for (int s = 0; s < STATES; ++s) states[s].open(with.states[s], dtype, first, count);
    T *x = value.at, *g = grad.at, *a = states[0].at, *b = states[1].at, *c = states[2].at;
#pragma omp simd
    for (i64 i = 0; i < count; ++i) rule.template apply<STATES>(x[i], g[i], a[i], b[i], c[i]);
    for (int s = 0; s < STATES; ++s) states[s].store(with.states[s], dtype, first, count);
    value.store(data, dtype, first, count);
    if (!with.shadow) continue;
    value.open(data, dtype, first, count);  // read back, so the shadow copies the rounded value
    scatter_row(value.at, with.shadow, with.shadow_dtype, first, count);
  }
}

template <template <class> class Rule, int STATES>
void apply_rules(const UpdateParams& p) {
  with_real_type(p.list.dtype, [&](auto zero) {
    for_each_chunk(p.list, [&](i64, const ListChunk& chunk) {
      update_chunk<Rule, STATES, decltype(zero)>(p, chunk);
    });
  });
}

}  // namespace

MF_EXPORT(prepare_adam)(const RuleParams& p) { prepare_rules<AdamRule>(p); }
MF_EXPORT(prepare_sgd)(const RuleParams& p) { prepare_rules<SgdRule>(p); }

MF_EXPORT(apply_adam)(const UpdateParams& p) {
  p.states == 3 ? apply_rules<AdamRule, 3>(p) : apply_rules<AdamRule, 2>(p);
}

MF_EXPORT(apply_sgd)(const UpdateParams& p) {
  p.states == 1 ? apply_rules<SgdRule, 1>(p) : apply_rules<SgdRule, 0>(p);
}
