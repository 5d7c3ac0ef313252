// Adam's and SGD's updates, for both devices. An update is two launches. The first has one thread
// for each parameter, which advances the step count and works out a Rule: the coefficients of this
// step, computed in double precision. The second applies that rule to every element, and so has
// little to do but move memory.
#pragma once
#include "common/tensor_list.h"

#ifdef __CUDACC_RTC__
#define MF_RULE_METHOD __device__ __forceinline__
#else
#define MF_RULE_METHOD inline __attribute__((always_inline))
#endif

constexpr int kMaxStates = 3;
constexpr int kRuleWords = 10;  // the 8-byte words of workspace that each rule gets

struct RuleParams {
  void* rules;
  i64 tensors;
  i64 dtype;
  Scalar lr;
  Scalar weight_decay;
  Scalar settings[3];  // Adam: beta1, beta2 and eps. SGD: momentum and dampening.
  i64 variant;         // Adam: decoupled decay. SGD: Nesterov momentum.
  i64 maximize;
  const void* factor;  // multiplies the gradients; in the compute type, or null for 1
  const bool* skip;    // if it points to true, nothing is updated; may be null
  Fault fault;
  float* steps[kMaxTensors];  // null where the rule counts no steps
};

// The tensors that go with one parameter. Each has the parameter's layout.
struct UpdateOperands {
  const void* grad;
  void* states[kMaxStates];
  void* shadow;  // a 16-bit copy of the parameter, which gets the new value too; may be null
  i64 shadow_dtype;
};

struct UpdateParams {
  const void* rules;
  i64 states;
  TensorList list;
  UpdateOperands operands[kMaxTensors];
};

// The states are the two moments, then for AMSGrad the largest second moment so far.
template <class T>
struct AdamRule {
  bool active;
  T factor, l2, shrink, take1, keep2, take2, rate, correction, eps;

  MF_RULE_METHOD void prepare(const RuleParams& p, double step) {
    const double lr = real_of(p.lr), decay = real_of(p.weight_decay);
    const double beta1 = real_of(p.settings[0]), beta2 = real_of(p.settings[1]);
    l2 = p.variant ? 0 : decay;
    shrink = p.variant ? 1 - lr * decay : 1;
    take1 = 1 - beta1, keep2 = beta2, take2 = 1 - beta2;
    rate = lr / (1 - math::power(beta1, step));
    correction = 1 / sqrt(1 - math::power(beta2, step));
    eps = real_of(p.settings[2]);
  }

  template <int STATES>
  MF_RULE_METHOD void apply(T& x, T grad, T& mean, T& square, T& largest) const {
    grad = grad * factor + l2 * x;
    mean += take1 * (grad - mean);
    square = keep2 * square + take2 * grad * grad;
    if constexpr (STATES == 3) largest = math::maximum(largest, square);
    x = x * shrink - rate * mean / (sqrt(STATES == 3 ? largest : square) * correction + eps);
  }
};

// The one state, if there is any, is the momentum.
template <class T>
struct SgdRule {
  bool active, nesterov;
  T factor, l2, keep, take, rate;

  MF_RULE_METHOD void prepare(const RuleParams& p, double step) {
    nesterov = p.variant;
    l2 = real_of(p.weight_decay), rate = real_of(p.lr);
    keep = real_of(p.settings[0]);
    take = step == 1 ? 1 : 1 - real_of(p.settings[1]);  // the first gradient is not damped
  }

  template <int STATES>
  MF_RULE_METHOD void apply(T& x, T grad, T& momentum, T&, T&) const {
    grad = grad * factor + l2 * x;
    if constexpr (STATES == 1) {
      momentum = keep * momentum + take * grad;
      grad = nesterov ? grad + keep * momentum : momentum;
    }
    x -= rate * grad;
  }
};

template <template <class> class Rule, class T>
MF_INLINE void prepare_rule(const RuleParams& p, int tensor) {
  static_assert(sizeof(Rule<T>) <= 8 * kRuleWords);
  Rule<T> rule{};
  // After a kernel has reported a bad index the gradients are wrong, but the host may not have
  // raised the error yet. The update must then change nothing.
  rule.active = !p.fault.word->site && !(p.skip && *p.skip);
  if (rule.active) {
    const T factor = p.factor ? *static_cast<const T*>(p.factor) : 1;
    rule.factor = p.maximize ? -factor : factor;
    rule.prepare(p, p.steps[tensor] ? ++*p.steps[tensor] : 1);
  }
  static_cast<Rule<T>*>(p.rules)[tensor] = rule;
}
