// Applies the band (see sequence.cuh) and the mask's block map, at two scales. A Walk skips whole
// steps in which nothing is seen, and a FragmentMask hides single scores within a step.
#pragma once
#include "cuda/attention/sequence.cuh"

// This lane's word of a block's bits, which covers the lane's elements of one fragment. The words
// are laid out as [transposed or not][group of 16 rows][lane].
MF_INLINE u32& bits_at(const BlockMap& map, u32 block, bool transposed, u32 row) {
  const u32 fragment = transposed * 4 + row % kMaskBlock / 16;
  return static_cast<u32*>(map.bits)[u64(block) * 8 * kWarp + fragment * kWarp + lane()];
}

// Element i's bit among those of its row. In a word, the second row's bits follow the first row's.
MF_INLINE constexpr int bit_of(int i) { return i / 4 * 2 + i % 2; }

// The combined kind of the blocks that COLUMNS columns of a row lie in.
template <bool TRANSPOSED, int COLUMNS>
MF_INLINE u32 kind_at(const BlockMap& map, int batch, int head, int row, int column) {
  u32 kind = 0;
  MF_UNROLL
  for (int part = 0; part < COLUMNS; part += kMaskBlock) {
    const Corner at = corner_of<TRANSPOSED>(head, row, column + part);
    kind |= __ldg(map.kinds + block_at(map, batch, head, at.query, at.key));
  }
  return kind;
}

// Iterates over the steps of STEP columns in which a tile of ROWS rows sees anything. OWN of those
// rows, starting at `own_row`, belong to this warp or warpgroup. `is_own` says whether those rows
// see anything in the current step.
template <bool MASKED, bool TRANSPOSED, int ROWS, int OWN, int STEP>
struct Walk {
  const BlockMap& map;
  const int batch, head, row, own_row, end;
  Span own;
  int step;
  u32 kind = kSomeSeen;  // the mask's kind for the own rows in this step

  // With a mask, each lane looks up the kind of one step, so a warp looks 32 steps ahead.
  int first_looked_up;
  u32 ahead = 0;  // a bit for each of those steps that is seen and still to come
  u32 own_kinds;

  static MF_INLINE Span steps_of(const Sequence& s, int row, int count = ROWS) {
    return s.band<TRANSPOSED>().met_by(row, count).in_steps(STEP);
  }

  MF_INLINE Walk(const AttentionParams& p, const Sequence& s, int head, int row, int own_row,
                 Span steps)
      : map(p.mask),
        batch(s.batch),
        head(head),
        row(row),
        own_row(own_row),
        end(steps.end),
        own(steps_of(s, own_row, OWN)),
        step(steps.first),
        first_looked_up(steps.first - kWarp) {
    if constexpr (MASKED) advance();
  }

  MF_INLINE Walk(const AttentionParams& p, const Sequence& s, int head, int row, int own_row)
      : Walk(p, s, head, row, own_row, steps_of(s, row)) {}

  MF_INLINE bool is_done() const { return step >= end; }
  MF_INLINE bool is_own() const { return own.has(step) && kind & kSomeSeen; }
  MF_INLINE int column() const { return step * STEP; }

  MF_INLINE void advance() {
    if constexpr (MASKED) {
      MF_NO_UNROLL
      while (!ahead && (first_looked_up += kWarp) < end) look_up();
      step = ahead ? first_looked_up + __ffs(ahead) - 1 : end;
      kind = __shfl_sync(kAllLanes, own_kinds, step - first_looked_up);
      ahead &= ahead - 1;
    } else {
      ++step;
    }
  }

  MF_INLINE void look_up() {
    const int its_step = first_looked_up + lane();
    u32 any = 0;
    MF_UNROLL
    for (int part = 0; part < ROWS; part += kMaskBlock) {
      const u32 found = kind_at<TRANSPOSED, STEP>(map, batch, head, row + part, its_step * STEP);
      if (own_row >= row + part) own_kinds = found;
      any |= found;
    }
    ahead = __ballot_sync(kAllLanes, its_step < end && any & kSomeSeen);
  }
};

// Which of a thread's N elements of a fragment are seen. Construct it well before its use, since
// the constructor may have to load the mask's bits.
template <bool MASKED, bool TRANSPOSED, int N>
struct FragmentMask {
  const Sequence& s;
  const Corner at;
  const u32 kind;
  u32 words[2] = {};

  MF_INLINE int row() const { return TRANSPOSED ? at.key : at.query; }
  MF_INLINE int column() const { return TRANSPOSED ? at.query : at.key; }
  MF_INLINE bool has(BlockKind some) const { return MASKED && kind & some; }

  MF_INLINE FragmentMask(const AttentionParams& p, const Sequence& s, Corner at, u32 kind)
      : s(s), at(at), kind(kind) {
    if (!has(kSomeHidden)) return;
    MF_UNROLL
    for (int part = 0; part < 2 * N; part += kMaskBlock) {
      const Corner its = corner_of<TRANSPOSED>(at.head, row(), column() + part);
      const u32 block = block_at(p.mask, s.batch, at.head, its.query, its.key);
      words[part / kMaskBlock] = __ldg(&bits_at(p.mask, block, TRANSPOSED, row()));
    }
  }

  // The bits of this lane's elements among a row's first `count` columns.
  static MF_INLINE u32 bits_before(int count) {
    const u32 beyond = max(count - lane_column(), 0);
    return __funnelshift_lc(~0u, 0, beyond / 8 * 2 + min(beyond % 8, 2u));
  }

  MF_INLINE u32 bits_of_row(int half) const {
    const Band band = s.band<TRANSPOSED>();
    const int own_row = row() + lane_row() + 8 * half;
    const int first = own_row + band.low, end = min(own_row + band.high + 1, band.columns);
    const u32 in_band = bits_before(end - column()) & ~bits_before(first - column());
    if (!has(kSomeHidden)) return in_band;
    const u32 in_mask = __byte_perm(words[0], words[1], half ? 0x7632 : 0x5410);
    return in_band & in_mask >> (2 * N < kMaskBlock ? u32(column()) % kMaskBlock / 4 : 0);
  }

  template <class C>
  MF_INLINE void hide(C (&x)[N], C value) const {
    const Band band = s.band<TRANSPOSED>();
    const bool in_band = column() >= row() + 15 + band.low &&
                         column() + 2 * N <= min(row() + band.high + 1, band.columns);
    if (in_band && !has(kSomeHidden)) return;
    const u32 bits[2] = {bits_of_row(0), bits_of_row(1)};
    MF_FOR_EACH(i, N) if (!(bits[half_of(i)] & 1u << bit_of(i))) x[i] = value;
  }
};
