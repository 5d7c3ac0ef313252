// Applies dropout to a fragment of probabilities, by the rule in common/attention.h.
#pragma once
#include "cuda/attention/sequence.cuh"

struct DropoutNumbers {
  u32 threshold;
  u64 key;
};

// Which of a thread's N elements dropout keeps. The verdicts are those of `dropout_keeps`, but one
// Philox call serves 16 elements.
template <bool ENABLED, bool TRANSPOSED, int N>
struct DropoutMask {
  u32 words[(N + 15) / 16 * 2][2];  // verdicts for each 16 x 16 tile's even and odd columns

  MF_INLINE DropoutMask(const AttentionParams& p, const DropoutNumbers& numbers, int batch,
                        Corner at) {
    if constexpr (ENABLED) {
      // A Philox block covers two neighbouring rows of a tile. So the lanes of even rows draw for
      // even tiles, the lanes of odd rows draw for odd tiles, and they exchange two words each.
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

  // Applies dropout to the 16-bit pairs from round_fragment, in half the instructions of `apply`.
  MF_INLINE void apply_to_pairs(u32 (&pairs)[N / 2]) const {
    MF_UNROLL
    for (int i = 0; i < N * ENABLED; i += 2) {
      pairs[i / 2] &= spread(words[i / 8][0], words[i / 8][1], 0x4400 + 0x1111 * byte_of(i));
    }
  }
};
