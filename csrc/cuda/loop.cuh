// The fixed part of the kernels that miniflow/primitives/formula/cuda.py generates for formulas.
// The generated lines do the arithmetic, and call a Loop, named `at`, to load, store and reduce.
//
// A team of threads works on a row, or on a segment of a row. Each thread holds a few packs of
// neighbouring elements in registers. A value of the formula is thus a small array in each thread,
// and an op is an unrolled loop over that array. A row that is too wide for the registers is
// streamed: the team goes through it one chunk at a time. common/loop.h explains groups, pieces and
// segments.
#pragma once
#include "common/loop.h"
#include "common/philox.h"
#include "common/reduce.h"
#include "cuda/rowwise.cuh"

#define ANY_OP(name, formula)                    \
  template <class T>                             \
  MF_INLINE T op_##name(T a, T b = 0, T c = 0) { \
    return formula;                              \
  }
#define FLOAT_OP ANY_OP
#define INTEGER_OP ANY_OP
#include "common/opcodes.h"

// A parameter struct whose last field, the operands, is cut to COUNT entries. A launch copies only
// as many bytes as the kernel declares.
template <class Head, int COUNT>
struct Operands {
  Head head;
  StridedOperand operands[COUNT];
};

// How the elements of a pack lie in an operand.
enum Access { kPacked, kBroadcast, kStrided };

// How the packs lie in a row.
enum Packing {
  kWhole,    // a row is a whole number of packs
  kRagged,   // its last pack is cut short
  kShifted,  // the first and last packs are cut short, as rows start at varying alignments
  kHalves,   // a thread's packs lie half a row apart, so that it holds both ends of a pair
};

// Rounds x to T and widens it again, as if it had been stored as a T and loaded.
template <class T, class From>
MF_INLINE Compute<T> rounded(From x) {
  if constexpr (is_same<T, bf16> && is_same<From, float>) {
    return __uint_as_float(round_pair<bf16>(0, x));
  } else {
    return convert<Compute<T>>(convert<T>(x));
  }
}

// Divides each value(i) by one divisor. Multiplying by the reciprocal and correcting by the
// remainder rounds as a division does, in half the instructions and with no branch for each
// element.
template <int N, class Value>
MF_INLINE void divide_each(float (&quotients)[N], Value value, float divisor) {
  if (!(fabsf(divisor) > 0x1p-60f && fabsf(divisor) < 0x1p60f)) {
    MF_FOR_EACH(i, N) quotients[i] = value(i) / divisor;
    return;
  }
  const float reciprocal = 1 / divisor;
  MF_FOR_EACH(i, N) {
    const float rough = __fmul_rn(value(i), reciprocal);
    const float corrected = fmaf(fmaf(-divisor, rough, value(i)), reciprocal, rough);
    quotients[i] = fabsf(corrected) > 0 ? corrected : rough;  // which keeps -0 and infinity
  }
}

template <class T, int N>
MF_INLINE void store_past_cache(T* to, const Pack<T, N>& pack) {
  if constexpr (sizeof(pack) == 16) {
    const uint4 v = bit_cast<uint4>(pack);
    asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x),
                 "r"(v.y), "r"(v.z), "r"(v.w));
  } else {
    store_pack(to, 0, pack);
  }
}

// One thread's position in the space. A block has TEAMS teams of LANES threads, and a thread holds
// PACKS packs of N elements. `Index` is int if every offset fits in an int, and otherwise i64.
template <class Index, int ROW_AXES, int AXES, int N, int PACKS, int LANES, int TEAMS,
          Packing PACKING>
struct Loop {
  static constexpr int kSize = N, kLanes = LANES, kTeams = TEAMS;
  static constexpr int kCount = N * PACKS, kChunk = kCount * LANES;
  static constexpr bool kHasRows = AXES > ROW_AXES;
  static constexpr bool kIsCut = PACKING == kRagged || PACKING == kShifted;

  const Space& p;
  const StridedOperand* operands;
  Team<LANES, TEAMS> team;
  Index group, piece, segment;
  Index row_in_group, along[AXES];
  Index width;  // 0 in a team past the last row, which must still run in step with its warp
  Index shift = 0, chunk;
  bool stores = true;  // false in a block that only repeats what another block computes
  // Whether stores bypass the L1 cache, which is small in a kernel that uses much shared memory.
  bool bypasses_cache = false;

  // For a kernel of formulas alone. Blocks start from the end of the space, which the previous
  // kernel wrote last and so has left in the L2 cache.
  template <int COUNT>
  MF_INLINE Loop(const Operands<Space, COUNT>& params, bool has_sums)
      : p(params.head), operands(params.operands) {
    const u32 block = gridDim.x - 1 - blockIdx.x;
    if (has_sums) {
      segment = block % u32(p.segments);
      piece = block / u32(p.segments) % u32(p.pieces);
      group = block / u32(p.segments) / u32(p.pieces);
    } else {
      segment = kHasRows ? 0 : block, piece = kHasRows ? block : 0, group = 0;
    }
    row_in_group = piece * TEAMS + team.index;
  }

  // For a matrix product's prologue or epilogue. That kernel picks each team's row with `go_to`.
  MF_INLINE Loop(const Space& space, const StridedOperand* operands, u32 thread)
      : p(space),
        operands(operands),
        team{int(thread % LANES), int(thread / LANES)},
        group(0),
        piece(0),
        segment(0) {}

  MF_INLINE void go_to(Index row) { row_in_group = row, enter_row(0); }

  MF_INLINE bool has_rows() const { return row_in_group - team.index < Index(p.group_rows); }
  MF_INLINE void next_row() { row_in_group += Index(p.pieces) * TEAMS; }

  // Calls body at the row that this team takes after the current one.
  template <class Body>
  MF_INLINE void in_next_row(int leader, Body body) {
    const Index current = row_in_group;
    next_row(), enter_row(leader), body();
    row_in_group = current;
  }

  // Finds the current row's coordinates. With kShifted, packs are aligned as operand `leader` is.
  MF_INLINE void enter_row(int leader) {
    const Index last = Index(p.group_rows) - 1;
    const bool exists = (!kHasRows && TEAMS == 1) || row_in_group <= last;
    width = exists ? p.width : 0;
    find_coordinates<ROW_AXES, AXES>(group * Index(p.group_rows) + min(row_in_group, last), along);
    if constexpr (PACKING == kShifted) shift = row_offset(leader) & (N - 1);
    chunk = segment * kChunk - shift;
  }

  MF_INLINE void first_chunk() { chunk = -shift; }
  MF_INLINE bool has_chunks() const { return column(0) < width; }
  MF_INLINE void next_chunk() { chunk += kChunk; }

  template <int FIRST, int END>
  MF_INLINE void find_coordinates(Index position, Index* coordinates) const {
#pragma unroll
    for (int axis = FIRST; axis < END - 1; ++axis) {
      const Index size = p.sizes[axis];
      const Index rest = sizeof(Index) == 4 ? u32(position) / u32(size) : position / size;
      coordinates[axis] = position - rest * size;
      position = rest;
    }
    if constexpr (END > FIRST) coordinates[END - 1] = position;
  }

  // The column at which this thread's pack starts.
  MF_INLINE Index column(int pack) const {
    if constexpr (PACKING == kHalves) {
      const Index in_half = chunk / 2 + (pack % (PACKS / 2) * LANES + team.lane) * N;
      const Index half = p.width / 2;
      return in_half < half ? in_half + pack / (PACKS / 2) * half : Index(p.width);
    } else {
      return chunk + (pack * LANES + team.lane) * N;
    }
  }

  MF_INLINE bool has(int i) const {
    const Index at = column(i / N) + (kIsCut ? i % N : 0);
    return at < width && (PACKING != kShifted || at >= 0);
  }

  MF_INLINE bool has_all(int pack) const { return has(pack * N) && has(pack * N + N - 1); }

  MF_INLINE Index row_offset(int operand) const {
    Index sum = 0;
#pragma unroll
    for (int axis = ROW_AXES; axis < AXES; ++axis) {
      sum += along[axis] * Index(operands[operand].strides[axis]);
    }
    return sum;
  }

  template <Access ACCESS>
  MF_INLINE Index step(int operand) const {
    return ACCESS == kPacked ? 1 : ACCESS == kBroadcast ? 0 : operands[operand].strides[0];
  }

  template <Access ACCESS>
  MF_INLINE Index offset(int operand, int pack) const {
    Index within[ROW_AXES];
    find_coordinates<0, ROW_AXES>(column(pack), within);
    Index sum = row_offset(operand) + within[0] * step<ACCESS>(operand);
#pragma unroll
    for (int axis = 1; axis < ROW_AXES; ++axis) {
      sum += within[axis] * Index(operands[operand].strides[axis]);
    }
    return sum;
  }

  template <class T>
  struct Elements {
    Loaded<T, N> packs[PACKS];
    MF_INLINE auto operator[](int i) const { return packs[i / N][i % N]; }
  };

  // Loads this thread's elements of an operand, with zeros beyond the row's ends.
  template <class T, Access ACCESS>
  MF_INLINE Elements<T> load(int operand) const {
    Elements<T> loaded;
    MF_FOR_EACH(pack, PACKS) {
      const T* from = static_cast<const T*>(operands[operand].data) + offset<ACCESS>(operand, pack);
      loaded.packs[pack].clear();
      if (ACCESS == kPacked && has_all(pack)) {
        loaded.packs[pack].load(from);
      } else if constexpr (ACCESS != kPacked || kIsCut) {
        Pack<T, N> one_by_one = {};
        MF_FOR_EACH(i, N) {
          if (has(pack * N + i)) one_by_one.at[i] = from[i * step<ACCESS>(operand)];
        }
        loaded.packs[pack].assign(one_by_one);
      }
    }
    return loaded;
  }

  // Stores value(i) for each element i.
  template <class T, Access ACCESS, class Value>
  MF_INLINE void store(int operand, Value value, i64 further = 0) const {
    if (!stores) return;
    MF_FOR_EACH(pack, PACKS) {
      T* to = static_cast<T*>(operands[operand].data) + further + offset<ACCESS>(operand, pack);
      Pack<decltype(value(0)), N> values;
      MF_FOR_EACH(i, N) values.at[i] = value(pack * N + i);
      if (ACCESS == kPacked && has_all(pack)) {
        bypasses_cache ? store_past_cache(to, convert_pack<T>(values)) : store_rounded(to, values);
      } else if constexpr (ACCESS != kPacked || kIsCut) {
        MF_FOR_EACH(i, N) {
          if (has(pack * N + i)) to[i * step<ACCESS>(operand)] = convert<T>(values.at[i]);
        }
      }
    }
  }

  // Stores the row at the place that `index` picks, as when a token's key goes into a cache.
  template <class T, Access ACCESS, bool WRAPS, class Value>
  MF_INLINE void scatter(int operand, i64 index, Value value) const {
    const StridedOperand& to = operands[operand];
    const i64 place = WRAPS && index < 0 ? index + to.places : index;
    if (place >= 0 && place < to.places) {
      store<T, ACCESS>(operand, value, place * to.piece_stride);
    } else if (width) {
      report(p.fault, index);
    }
  }

  template <class T, Access ACCESS>
  MF_INLINE void prefetch(int operand) const {
    MF_FOR_EACH(pack, PACKS) {
      const T* from = static_cast<const T*>(operands[operand].data) + offset<ACCESS>(operand, pack);
      if (has(pack * N)) ::prefetch(from);
    }
  }

  // Loads an operand that has one element for each row.
  template <class T>
  MF_INLINE Compute<T> load_one(int operand) const {
    return convert<Compute<T>>(static_cast<const T*>(operands[operand].data)[row_offset(operand)]);
  }

  template <class T, class From>
  MF_INLINE void store_one(int operand, From value, i64 further = 0) const {
    T* to = static_cast<T*>(operands[operand].data) + further + row_offset(operand);
    if (stores && team.lane == 0 && width) *to = convert<T>(value);
  }

  template <class T>
  MF_INLINE T number(int operand) const {
    return bit_cast<T>(operands[operand].data);
  }

  template <Access ACCESS>
  MF_INLINE i64 index(int operand, int i) const {
    return number<i64>(operand) + offset<ACCESS>(operand, i / N) + i % N * step<ACCESS>(operand);
  }

  // With kPacked, a pack starts at a Philox block's first word. Four elements then make the same
  // call, and the compiler merges those calls.
  template <Access ACCESS>
  MF_INLINE float uniform(int operand, i64 key, int i) const {
    if constexpr (ACCESS == kPacked && N % 4 == 0) {
      const u64 block = u64(index<ACCESS>(operand, i / N * N)) / 4 + i % N / 4;
      return uniform_of(philox(key, block).word[i % 4]);
    }
    const RandomBlock bits = philox(key, u64(index<ACCESS>(operand, i)) / 4);
    const int word = index<ACCESS>(operand, i) & 3;
    return uniform_of(word < 2 ? (word == 0 ? bits.word[0] : bits.word[1])
                               : (word == 2 ? bits.word[2] : bits.word[3]));
  }

  template <class T>
  MF_INLINE T require(bool exists, T value, T holds) const {
    if (exists && !holds) report(p.fault, i64(value));
    return value;
  }

  // Whether this thread's element i lies in the column `wanted`, which may be -1 for none.
  MF_INLINE bool is_column(int i, i64 wanted) const {
    return Index(wanted) - column(i / N) == i % N;
  }

  // Each pair (a, b) becomes (-b, a). A pair is two neighbours, or else half a row apart.
  template <bool NEIGHBOURS, class Value>
  MF_INLINE auto quarter_turn(int i, Value value) const {
    constexpr int kApart = NEIGHBOURS ? 1 : kCount / 2;
    return i / kApart % 2 ? value(i - kApart) : -value(i + kApart);
  }

  // The first half of a reduction: combines this thread's elements into its running total.
  template <class Reducer, class T, class Value>
  MF_INLINE void fold(T& total, Value value) const {
    MF_FOR_EACH(i, kCount) {
      if (has(i)) total = Reducer::combine(total, value(i));
    }
  }

  // The second half: combines the totals over the team, so that each thread has the row's totals.
  template <class Reducer, class T, class... Others>
  MF_INLINE void combine(T& first, Others&... others) {
    const Pack<T, 1 + sizeof...(Others) == 3 ? 4 : 1 + sizeof...(Others)> mine = {first, others...};
    const auto totals = team.reduce(mine, [](T a, T b) { return Reducer::combine(a, b); });
    int k = 0;
    first = totals.at[k++];
    ((others = totals.at[k++]), ...);
  }

  // Finds a row's peak (maximum) and its sum of exp(x - peak) in one pass. Whenever the peak rises,
  // the sum so far is scaled down to match.
  template <class T, class Value>
  MF_INLINE void fold_exponentials(T& peak, T& sum, Value value) const {
    const T before = peak;
    fold<ReducePeak>(peak, value);
    sum *= math::fast_exp(before - peak);
    fold<ReduceSum>(sum, [&](int i) { return math::fast_exp(value(i) - peak); });
  }

  template <class T>
  MF_INLINE void combine_exponentials(T& peak, T& sum) {
    const T own = peak;
    combine<ReducePeak>(peak);
    sum *= math::fast_exp(own - peak);
    combine<ReduceSum>(sum);
  }

  // Where shared memory keeps a value of a streamed row from one pass to the next. The values that
  // are kept ahead of this one take BEFORE bytes for each column. A thread reads only what it wrote
  // itself, so no barrier is needed.
  template <class T, int BEFORE>
  MF_INLINE T* kept(int pack) const {
    const Index columns = (Index(p.width) + 31) / 16 * 16;
    return reinterpret_cast<T*>(dynamic_shared() + BEFORE * columns) + column(pack) + shift;
  }

  template <class T, int BEFORE, class Value>
  MF_INLINE void keep(Value value) const {
    MF_FOR_EACH(pack, PACKS) {
      Pack<decltype(value(0)), N> values;
      MF_FOR_EACH(i, N) values.at[i] = value(pack * N + i);
      if (column(pack) < width) store_rounded(kept<T, BEFORE>(pack), values);
    }
  }

  template <class T, int BEFORE>
  MF_INLINE Elements<T> load_kept() const {
    Elements<T> loaded;
    MF_FOR_EACH(pack, PACKS) {
      loaded.packs[pack].clear();
      if (column(pack) < width) loaded.packs[pack].load(kept<T, BEFORE>(pack));
    }
    return loaded;
  }

  template <class T, class Value>
  MF_INLINE void accumulate(T (&sums)[kCount], Value value) const {
    MF_FOR_EACH(i, kCount) {
      if (has(i)) sums[i] += value(i);
    }
  }

  // Adds up the sums of the block's teams, in a fixed order. Returns true in the team that ends up
  // with the totals.
  template <class T, int COUNT>
  MF_INLINE bool add_up_teams(int operand, T (&sums)[COUNT]) {
    constexpr int kAbreast = LANES < kWarp ? kWarp / LANES : 1, kShelves = TEAMS / kAbreast;
#pragma unroll
    for (int distance = LANES; distance < kWarp; distance *= 2) {
      MF_FOR_EACH(i, COUNT) sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
    if constexpr (kShelves > 1) {
      auto shelves = reinterpret_cast<T(*)[COUNT][LANES]>(dynamic_shared());
      __syncthreads();  // an earlier call may still be reading the shelves
      if (team.index % kAbreast == 0) {
        MF_FOR_EACH(i, COUNT) shelves[team.index / kAbreast][i][team.lane] = sums[i];
      }
      __syncthreads();
      if (team.index) return false;
#pragma unroll 4
      for (int shelf = 1; shelf < kShelves; ++shelf) {
        MF_FOR_EACH(i, COUNT) sums[i] += shelves[shelf][i][team.lane];
      }
    }
    const T divisor = operands[operand].divisor;
    if (divisor != 1) MF_FOR_EACH(i, COUNT) sums[i] /= divisor;
    width = p.width;  // the sums are stored at the coordinates of the group's first row
    find_coordinates<ROW_AXES, AXES>(group * Index(p.group_rows), along);
    return team.index == 0;
  }

  template <class To, Access ACCESS, class T>
  MF_INLINE void store_sums(int operand, T (&sums)[kCount]) {
    if (!add_up_teams(operand, sums)) return;
    const i64 further = piece * operands[operand].piece_stride;
    store<To, ACCESS>(operand, [&](int i) { return sums[i]; }, further);
  }

  template <class To, class T>
  MF_INLINE void store_sum(int operand, T (&sum)[1]) {
    if (!add_up_teams(operand, sum)) return;
    store_one<To>(operand, sum[0], (piece * p.segments + segment) * operands[operand].piece_stride);
  }
};
