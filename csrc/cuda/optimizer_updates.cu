// Runs the rules of common/optimizer_updates.h over a list of tensors on a GPU.
#include "common/optimizer_updates.h"
#include "cuda/tensor_list.cuh"

template <template <class> class Rule, class T>
__global__ void prepare_rules(MF_PARAMS(RuleParams) p) {
  enter_kernel();
  // Each tensor gets a block and not a lane, because lanes of a warp that read different kernel
  // parameters are serialised.
  prepare_rule<Rule, T>(p, blockIdx.x);
}

template <template <class> class Rule, int STATES, class X>
__global__ void __launch_bounds__(kListThreads) apply_rules(MF_PARAMS(UpdateParams) p) {
  enter_kernel();
  using T = Compute<X>;
  const ListChunk chunk = find_chunk(p.list, blockIdx.x);
  const Rule<T> rule = static_cast<const Rule<T>*>(p.rules)[chunk.tensor];
  if (!rule.active) return;
  void* data = p.list.spans[chunk.tensor].data;
  const UpdateOperands with = p.operands[chunk.tensor];
  for_each_pack<X, 1>(p.list, chunk, [&](i64 i, auto width) {
    constexpr int N = decltype(width)::value;
    const auto load = [&](const void* from) { return convert_pack<T>(load_pack<X, N>(from, i)); };
    Pack<T, N> x = load(data), grad = load(with.grad), states[kMaxStates];
#pragma unroll
    for (int s = 0; s < STATES; ++s) states[s] = load(with.states[s]);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      rule.template apply<STATES>(x.at[k], grad.at[k], states[0].at[k], states[1].at[k],
                                  states[2].at[k]);
    }
#pragma unroll
    for (int s = 0; s < STATES; ++s) store_pack(with.states[s], i, convert_pack<X>(states[s]));
    const Pack<X, N> stored = convert_pack<X>(x);
    store_pack(data, i, stored);
    if (!with.shadow) return;
    if (with.shadow_dtype == kBF16) {
      store_pack(with.shadow, i, convert_pack<bf16>(stored));
    } else {
      store_pack(with.shadow, i, convert_pack<f16>(stored));
    }
  });
}
