// What happens to a fragment of scores between attention's matrix products: bias, mask, softmax
// and dropout. Its rows are queries; where it is TRANSPOSED they are keys.
#pragma once
#include "common/attention.h"
#include "cuda/attention/tiles.cuh"

// An AttentionSequence in 32 bits, which knows where its rows are.
struct Sequence {
  int batch, first_query, queries, first_key, keys, diagonal;

  static MF_INLINE Sequence of(const AttentionParams& p, int batch) {
    const AttentionSequence s = sequence_of(p, batch);
    return {batch,       int(s.first_query), int(s.queries), int(s.first_key),
            int(s.keys), int(s.diagonal)};
  }
  template <class T>
  MF_INLINE Matrix<T> by_query(const AttentionTensor& x, int head, int columns) const {
    T* data = static_cast<T*>(x.data) + offset_of(x, batch, first_query, head);
    return {data, x.row_stride, x.column_stride, queries, columns};
  }
  template <class T>
  MF_INLINE Matrix<T> by_key(const AttentionTensor& x, int head, int columns) const {
    T* data = static_cast<T*>(x.data) + offset_of(x, batch, first_key, head);
    return {data, x.row_stride, x.column_stride, keys, columns};
  }
  // How many keys the queries [first, first + count) see between them.
  MF_INLINE int keys_seen(int first, int count) const {
    return first < queries ? max(0, min(keys, min(first + count, queries) + diagonal)) : 0;
  }
  // The first query that sees a key, or beyond the last if none does.
  MF_INLINE int first_to_see(int key) const {
    return key < keys ? max(0, key - diagonal) : 1 << 30;
  }
};

MF_INLINE int steps_over(int rows, u32 step) { return (rows + step - 1) / step; }
MF_INLINE int group_size(const AttentionParams& p) { return u32(p.heads) / u32(p.key_heads); }

// Where a warp's fragment begins.
struct Corner {
  int head, query, key;
};

template <bool TRANSPOSED>
MF_INLINE int query_of(Corner at, int i) {
  return at.query + (TRANSPOSED ? lane_column() + column_of(i) : lane_row() + 8 * half_of(i));
}

template <bool TRANSPOSED>
MF_INLINE int key_of(Corner at, int i) {
  return at.key + (TRANSPOSED ? lane_row() + 8 * half_of(i) : lane_column() + column_of(i));
}

// Overwrites what the causal mask hides and, unless TRANSPOSED, the keys past the last.
template <bool TRANSPOSED, class C, int N>
MF_INLINE void hide(C (&x)[N], const Sequence& s, Corner at, C value) {
  const int last_key = at.key + (TRANSPOSED ? 16 : 2 * N) - 1;
  if (last_key <= at.query + s.diagonal && (TRANSPOSED || last_key < s.keys)) return;
  MF_UNROLL
  for (int i = 0; i < N; ++i) {  // each test is a constant against a bound for its row
    bool hidden;
    if constexpr (TRANSPOSED) {
      hidden = column_of(i) < key_of<true>(at, i) - s.diagonal - query_of<true>(at, 0);
    } else {
      const int last_seen = min(query_of<false>(at, i) + s.diagonal, s.keys - 1);
      hidden = column_of(i) > last_seen - key_of<false>(at, 0);
    }
    if (hidden) x[i] = value;
  }
}

template <class Bias, bool TRANSPOSED, class C, int N>
MF_INLINE void add_bias(C (&x)[N], const AttentionTensor& bias, const Sequence& s, Corner at) {
  const Bias* data = static_cast<const Bias*>(bias.data) + offset_of(bias, s.batch, 0, at.head);
  MF_UNROLL
  for (int i = 0; i < N; ++i) {
    const int query = min(query_of<TRANSPOSED>(at, i), s.queries - 1);
    const int key = min(key_of<TRANSPOSED>(at, i), s.keys - 1);
    const Bias value = data[query * bias.row_stride + key * bias.column_stride];
    if constexpr (is_same<Bias, bool>) {
      if (!value) x[i] = -math::infinity<C>();
    } else {  // not a plain sum, since a hidden key's score may be NaN
      const C term = convert<C>(value);
      x[i] = term == -math::infinity<C>() ? term : x[i] + term;
    }
  }
}

// With 16-bit operands and no bias, the scale and log2(e) fold into the multiply-add that comes
// before a base-2 exponential. A bias may be too large for that, and wider floats deserve better.
template <class T, class Bias>
struct Exponential {
  using C = Compute<T>;
  static constexpr bool kFolded = sizeof(T) == 2 && is_same<Bias, void>;
  static constexpr C kUnit = kFolded ? 1.4426950408889634 : 1;  // exponents are in this unit

  static MF_INLINE C of(C x) {
    if constexpr (kFolded) {
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    } else if constexpr (sizeof(T) == 2) {
      return __expf(x);
    } else {
      return math::exp(x);
    }
  }
};

template <class C, int N>
MF_INLINE void multiply(C (&x)[N], C factor) {
  MF_UNROLL
  for (int i = 0; i < N; ++i) x[i] *= factor;
}

// The softmax of two rows a thread, whose scores arrive a fragment at a time.
template <class T, class Bias>
struct OnlineSoftmax {
  using C = Compute<T>;
  using Exp = Exponential<T, Bias>;
  C top[2] = {-math::infinity<C>(), -math::infinity<C>()};  // the largest exponent so far
  C total[2] = {};                                          // of this thread's columns
  C correction[2];  // turns what was relative to the previous top into what is to this one

  // Turns q @ k.T into probabilities, except that they are not divided by the total.
  template <int N>
  MF_INLINE void absorb(C (&x)[N], const AttentionParams& p, C scale, const Sequence& s,
                        Corner at) {
    const bool folded = Exp::kFolded && scale > 0;  // otherwise it would reorder the scores
    if (!folded) multiply(x, scale);
    if constexpr (!is_same<Bias, void>) add_bias<Bias, false>(x, p.bias, s, at);
    hide<false>(x, s, at, -math::infinity<C>());

    const C factor = folded ? scale * Exp::kUnit : Exp::kUnit;
    C largest[2] = {x[0], x[2]}, shift[2];
    MF_UNROLL
    for (int i = 1; i < N; ++i) largest[half_of(i)] = fmax(largest[half_of(i)], x[i]);
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const C in_row = warp_reduce<4>(largest[half], [](C a, C b) { return fmax(a, b); });
      const C new_top = fmax(top[half], in_row * factor);
      shift[half] = new_top == -math::infinity<C>() ? 0 : new_top;
      correction[half] = Exp::of(top[half] - shift[half]);
      top[half] = new_top;
      total[half] *= correction[half];
    }
    MF_UNROLL
    for (int i = 0; i < N; ++i) {
      x[i] = Exp::of(x[i] * factor - shift[half_of(i)]);
      total[half_of(i)] += x[i];
    }
  }

  template <int N>
  MF_INLINE void correct(C (&out)[N]) const {
    MF_UNROLL
    for (int i = 0; i < N; ++i) out[i] *= correction[half_of(i)];
  }

  // Completes the totals, and gives what to multiply each row of the result by.
  MF_INLINE void finish(C (&factor)[2], C gain) {
    MF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const C sum = total[half] = warp_reduce<4>(total[half], Sum());
      factor[half] = sum == 0 ? 0 : sizeof(T) == 2 ? __fdividef(gain, sum) : gain / sum;
    }
  }

  // Of the four lanes that share two rows, the first two write one each.
  MF_INLINE void write_lse(Matrix<C> lse) const {
    const bool second = lane() % 2;
    const C sum = second ? total[1] : total[0], exponent = second ? top[1] : top[0];
    const int row = lane_row() + 8 * second;
    if (lane() % 4 >= 2 || row >= lse.rows) return;
    if constexpr (is_same<Bias, void>) {
      const C logarithm = sizeof(T) == 2 ? __logf(sum) : math::log(sum);
      *lse.at(row, 0) = exponent * (1 / Exp::kUnit) + logarithm;
    } else {  // a top of -inf beside a total of NaN must not pass for a query that sees nothing
      *lse.at(row, 0) = sum == sum ? exponent : sum, *lse.at(row, 1) = sum;
    }
  }
};

// The call's numbers, read and converted once.
template <class C, bool DROPOUT>
struct Numbers {
  C scale;
  C gain = 1;  // of what dropout keeps; the kernels apply it once, to their results
  u32 threshold = 0;
  u64 key = 0;

  MF_INLINE explicit Numbers(const AttentionParams& p) : scale(same_in_warp(C(real_of(p.scale)))) {
    if constexpr (DROPOUT) {
      const C kept = 1 - real_of(p.dropout_p);
      gain = kept <= 0 ? 0 : sizeof(C) == 4 ? __fdividef(1, kept) : 1 / kept;
      threshold = same_in_warp(dropout_threshold(p));
      key = same_in_warp(integer_of(p.dropout_key));
    }
  }
};

// Which of a fragment's N elements dropout keeps: dropout_keeps, at one Philox call for 16.
template <bool ENABLED, bool TRANSPOSED, int N>
struct DropoutMask {
  u32 words[(N + 15) / 16 * 2][2];  // of verdicts: for each 16 x 16 tile, its even and odd columns

  template <class C>
  MF_INLINE DropoutMask(const AttentionParams& p, const Numbers<C, ENABLED>& numbers, int batch,
                        Corner at) {
    if constexpr (ENABLED) {
      // A block covers two neighbouring rows of a tile. So the lanes of even rows draw for even
      // tiles and those of odd rows for odd ones, and each gives the other its two words.
      const int odd = lane_row() % 2;
      const u64 first =
          dropout_block(p, batch, at.head, query_of<TRANSPOSED>(at, 0), key_of<TRANSPOSED>(at, 0));
      const u32 per_tile = dropout_block(p, 0, 0, TRANSPOSED ? 16 : 0, TRANSPOSED ? 0 : 16);
      MF_UNROLL
      for (int tile = 0; tile < N / 8; tile += 2) {
        const u64 block = first + u64(tile + odd) * per_tile;
        const RandomBlock verdicts = dropout_verdicts(numbers.key, block, numbers.threshold);
        MF_UNROLL
        for (int column = 0; column < 2; ++column) {
          const u32 even_row =
              verdicts.word[TRANSPOSED ? dropout_word(column, 0) : dropout_word(0, column)];
          const u32 odd_row =
              verdicts.word[TRANSPOSED ? dropout_word(column, 1) : dropout_word(1, column)];
          const u32 given = __shfl_xor_sync(kAllLanes, odd ? even_row : odd_row, 4);
          words[tile][column] = odd ? given : even_row;
          words[tile + 1][column] = odd ? odd_row : given;
        }
      }
    }
  }

  // The byte that holds element i's verdict.
  static MF_INLINE int byte_of(int i) {
    const int row = 8 * half_of(i), column = column_of(i);
    return TRANSPOSED ? dropout_byte(column, row) : dropout_byte(row, column);
  }

  // prmt with bit 3 of a selector set fills a byte with the top bit of the byte selected.
  static MF_INLINE u32 spread(u32 a, u32 b, u32 selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selectors | 0x8888));
    return a;
  }

  template <class C>
  MF_INLINE C apply(C value, int i) const {
    return !ENABLED || words[i / 8][i % 2] & 0x80u << 8 * byte_of(i) ? value : 0;
  }

  template <class C>
  MF_INLINE void apply(C (&x)[N]) const {
    MF_UNROLL
    for (int i = 0; i < N; ++i) x[i] = apply(x[i], i);
  }

  // The same on the result of round_fragment, in half the instructions.
  MF_INLINE void apply_to_pairs(u32 (&pairs)[N / 2]) const {
    MF_UNROLL
    for (int i = 0; i < N * ENABLED; i += 2) {
      pairs[i / 2] &= spread(words[i / 8][0], words[i / 8][1], 0x4400 + 0x1111 * byte_of(i));
    }
  }
};
