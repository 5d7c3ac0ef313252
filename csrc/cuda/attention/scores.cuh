// The work on a fragment of scores between attention's two matrix products: cap, bias and softmax.
// An "exponent" here is a score in the units that Scoring::exp takes, which may be base 2.
#pragma once
#include "cuda/attention/dropout.cuh"
#include "cuda/attention/masks.cuh"

template <class C, int N>
MF_INLINE void multiply(C (&x)[N], C factor) {
  MF_FOR_EACH(i, N) x[i] *= factor;
}

// Holds the options that a kernel is compiled for, and the call's numbers, which are read and
// converted once. `Bias` is the mask's element type, or void if there is no mask.
template <class Element, class Bias, bool CAPPED, bool DROPOUT>
struct Scoring {
  using T = Element;
  using C = Compute<T>;
  static constexpr bool kMasked = !is_same<Bias, void>, kBiased = kMasked && !is_same<Bias, bool>;
  static constexpr bool kCapped = CAPPED;
  template <bool TRANSPOSED, int N>
  using Mask = FragmentMask<kMasked, TRANSPOSED, N>;
  template <bool TRANSPOSED, int N>
  using Kept = DropoutMask<DROPOUT, TRANSPOSED, N>;

  // With 16-bit operands, the kernels use the GPU's approximate base-2 instructions, and fold the
  // scale and log2(e) into the multiply-add before the exponential. Wider floats use the precise
  // functions.
  static constexpr bool kQuick = sizeof(T) == 2;
  static constexpr C kUnit = kQuick ? 1.4426950408889634 : 1;

  const AttentionParams& p;
  const C scale;
  C cap, scale_over_cap;
  C gain = 1;  // dropout's 1 / (1 - p), which the kernels apply once, to their results
  DropoutNumbers dropout;

  MF_INLINE explicit Scoring(const AttentionParams& p)
      : p(p), scale(same_in_warp(C(real_of(p.scale)))) {
    if constexpr (CAPPED) {
      cap = same_in_warp(C(real_of(p.cap)));
      scale_over_cap = divide(scale, cap);
    }
    if constexpr (DROPOUT) {
      const C kept = 1 - real_of(p.dropout_p);
      gain = kept <= 0 ? 0 : sizeof(C) == 4 ? __fdividef(1, kept) : 1 / kept;
      dropout = {same_in_warp(dropout_threshold(p)), u64(same_in_warp(integer_of(p.dropout_key)))};
    }
  }

#define MF_QUICK_OR(instruction, precise)                      \
  if constexpr (kQuick) asm(instruction " %0, %0;" : "+f"(x)); \
  return kQuick ? x : precise
  static MF_INLINE C exp(C x) { MF_QUICK_OR("ex2.approx.ftz.f32", math::exp(x)); }
  static MF_INLINE C log(C x) { MF_QUICK_OR("lg2.approx.ftz.f32", math::log(x)); }
  static MF_INLINE C tanh(C x) { MF_QUICK_OR("tanh.approx.f32", math::tanh(x)); }
  static MF_INLINE C divide(C a, C b) { return kQuick ? __fdividef(a, b) : a / b; }

  // Applies the cap to x = q @ k.T, and returns the factor that turns x into the scores.
  template <int N>
  MF_INLINE C apply_cap(C (&x)[N]) const {
    if constexpr (CAPPED) MF_FOR_EACH(i, N) x[i] = tanh(x[i] * scale_over_cap);
    return CAPPED ? cap : scale;
  }

  // Adds the bias after apply_cap, and returns the factor that turns x into exponents. With a bias
  // that factor is 1: a bias may be so large that any other factor would make the difference of two
  // exponents inexact.
  template <bool TRANSPOSED, int N>
  MF_INLINE C apply_bias(C (&x)[N], C factor, const Mask<TRANSPOSED, N>& mask) const {
    if constexpr (kBiased) {
      if (mask.has(kSomeAdded)) {
        const Sequence& s = mask.s;
        Bias* data = static_cast<Bias*>(p.bias.data) + offset_of(p.bias, s.batch, 0, mask.at.head);
        const Matrix<Bias> bias = {data, p.bias.row_stride, p.bias.column_stride};
        MF_FOR_EACH(i, N) {
          const int query = min(query_of<TRANSPOSED>(mask.at, i), s.queries - 1);
          const int key = min(key_of<TRANSPOSED>(mask.at, i), s.keys - 1);
          x[i] = x[i] * factor + convert<C>(*bias.at(query, key));
          if (kQuick) x[i] = math::maximum(x[i] * kUnit, C(-0x1.fffffep127));
        }
        return 1;
      }
    }
    if (kQuick) return factor * kUnit;
    multiply(x, factor);
    return 1;
  }

  // The exponent of a query's sink: the extra score that has no value to go with it.
  MF_INLINE C sink(const Sequence& s, int head, int query) const {
    return *s.by_query<C>(p.sinks, head, 1).at(min(query, s.queries - 1), 0) * kUnit;
  }
};

// The softmax of a thread's two rows, whose scores arrive one fragment at a time. The weights are
// relative to `top`, the largest exponent so far. Whenever that rises, the total and the output so
// far are multiplied by `correction`. `finish` then gives the division by the total.
template <class Scoring>
struct OnlineSoftmax {
  using C = typename Scoring::C;
  const Scoring& scoring;
  C top[2] = {-math::infinity<C>(), -math::infinity<C>()};  // the largest exponent so far
  C total[2] = {};                                          // the sum of this thread's weights
  C correction[2];                                          // exp(previous top - new top)

  MF_INLINE void begin_with_sinks(const Sequence& s, int head, int query) {
    if (!scoring.p.sinks.data) return;
    MF_FOR_EACH(half, 2) {
      top[half] = scoring.sink(s, head, query + lane_row() + 8 * half);
      total[half] = lane_column() == 0;
    }
  }

  // Turns q @ k.T into weights, which are probabilities that are not yet divided by their total.
  template <int N, class Mask>
  MF_INLINE void absorb(C (&x)[N], const Mask& mask) {
    C factor = scoring.apply_bias(x, scoring.apply_cap(x), mask);
    // The search for the largest score below is right only if the pending factor is positive.
    if (!(factor > 0)) multiply(x, factor), factor = 1;
    mask.hide(x, -math::infinity<C>());

    C largest[2] = {x[0], x[2]}, shift[2];
    MF_UNROLL
    for (int i = 1; i < N; ++i) largest[half_of(i)] = fmax(largest[half_of(i)], x[i]);
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const C in_row = warp_reduce<4>(largest[half], [](C a, C b) { return fmax(a, b); });
      const C new_top = fmax(top[half], in_row * factor);
      shift[half] = new_top == -math::infinity<C>() ? 0 : new_top;
      correction[half] = Scoring::exp(top[half] - shift[half]);
      top[half] = new_top;
      total[half] *= correction[half];
    }
    MF_UNROLL
    for (int i = 0; i < N; ++i) {
      x[i] = Scoring::exp(x[i] * factor - shift[half_of(i)]);
      total[half_of(i)] += x[i];
    }
  }

  template <int N>
  MF_INLINE void correct(C (&out)[N]) const {
    MF_FOR_EACH(i, N) out[i] *= correction[half_of(i)];
  }

  // Adds up the totals across lanes, and sets the factor that normalises each row of the output.
  MF_INLINE void finish(C (&factor)[2]) {
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const C sum = total[half] = warp_reduce<4>(total[half], Sum());
      factor[half] = sum == 0 ? 0 : Scoring::divide(scoring.gain, sum);
    }
  }

  // Writes the log-sum-exp, as an exponent. With a bias, a second number follows: the weights'
  // total relative to the first number. It would be 1 if the first number had not been rounded.
  static MF_INLINE void write_lse(C* lse, C top, C total) {
    const C shift = lse[0] = top + Scoring::log(total);
    if (Scoring::kBiased) lse[1] = total * Scoring::exp(top - shift);
  }

  // Of the four lanes that share two rows, the first two write one each.
  MF_INLINE void write_lse(Matrix<C> lse) const {
    const bool second = lane() % 2;
    const int row = lane_row() + 8 * second;
    if (lane() % 4 >= 2 || row >= lse.rows) return;
    write_lse(lse.at(row, 0), second ? top[1] : top[0], second ? total[1] : total[0]);
  }
};
