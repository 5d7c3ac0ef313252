// Streams rows of any width and alignment through a team of threads, in 16-byte accesses.
#pragma once
#include "cuda/rowwise.cuh"

// A row is [0, head), then whole aligned packs of N up to `end`, then the rest. So an odd width,
// where each row starts at another alignment, costs only a few single accesses at the edges.
template <class Index, int N, int LANES>
struct Sweep {
  static constexpr int kInFlight = LANES < kWarp ? 2 : 4;  // packs loaded before the first is used
  int lane;
  Index width, head, end;

  template <class T>
  static MF_INLINE int phase(const T* row) {
    return u64(row) / sizeof(T) % N;
  }

  // The rows are all those that will be read or written. Packs need them aligned alike.
  template <class First, class... Others>
  MF_INLINE Sweep(int lane, Index width, const First* first, const Others*... others)
      : lane(lane), width(width) {
    const bool alike = (... && (phase(others) == phase(first)));
    head = alike ? min(Index((N - phase(first)) % N), width) : width;
    end = head + (width - head) / N * N;
  }

  // Calls body(column, elements of a, elements of b). A thread gets the same columns every time.
  template <class A, class B, class Body>
  MF_INLINE void operator()(const A* a, const B* b, Body body) const {
    for (Index first = head + lane * N; first < end; first += kInFlight * LANES * N) {
      const int left = min(end - first, Index(kInFlight * LANES * N));
      Loaded<A, N> of_a[kInFlight];
      Loaded<B, N> of_b[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int step = k * LANES * N;
        if (step < left) of_a[k].load(a + first + step), of_b[k].load(b + first + step);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (k * LANES * N < left) body(first + k * LANES * N, of_a[k], of_b[k]);
      }
    }
#pragma unroll 1
    for (Index edge = lane; edge < width - (end - head); edge += LANES) {
      const Index column = edge < head ? edge : edge + (end - head);
      Loaded<A, 1> of_a;
      Loaded<B, 1> of_b;
      of_a.load(a + column), of_b.load(b + column);
      body(column, of_a, of_b);
    }
  }

  // The sum over the row of term(element of a, element of b). An unused element is never loaded.
  template <class T, class Team, class A, class B, class Term>
  MF_INLINE T sum(Team& team, const A* a, const B* b, Term term) const {
    T total = 0;
    (*this)(a, b, [&](Index, auto of_a, auto of_b) {
#pragma unroll
      for (int i = 0; i < of_a.kCount; ++i) total += term(T(of_a[i]), T(of_b[i]));
    });
    return team.sum(total);
  }

  // to[column] = formula(element of a, element of b). `to` may be `a` or `b`.
  template <class T, class To, class A, class B, class Formula>
  MF_INLINE void map(To* to, const A* a, const B* b, Formula formula) const {
    (*this)(a, b, [&](Index column, auto of_a, auto of_b) {
      Pack<T, decltype(of_a)::kCount> results;
#pragma unroll
      for (int i = 0; i < of_a.kCount; ++i) results.at[i] = formula(T(of_a[i]), T(of_b[i]));
      store_rounded(to + column, results);
    });
  }
};

// The special function unit's exponential: two instructions, and within 1e-5 where it matters.
MF_INLINE float fast_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}
MF_INLINE double fast_exp(double x) { return exp(x); }

// The largest element of a row, and the sum of exp(element - largest), in one pass. A NaN may be
// missing from `largest`, but never from `sum`.
template <class T>
struct RunningExponentials {
  T largest = lowest_finite<T>(), sum = 0;

  MF_INLINE void raise_to(T higher) {
    sum *= fast_exp(largest - higher);
    largest = higher;
  }

  template <class Elements>
  MF_INLINE void add(const Elements& x) {
    T higher = largest;
#pragma unroll
    for (int i = 0; i < x.kCount; ++i) higher = fmax(higher, T(x[i]));
    raise_to(higher);
#pragma unroll
    for (int i = 0; i < x.kCount; ++i) sum += fast_exp(x[i] - largest);
  }

  template <class Team>
  MF_INLINE void combine_over(Team& team) {
    raise_to(team.reduce(Pack<T, 1>{largest}, [](T a, T b) { return fmax(a, b); }).at[0]);
    sum = team.sum(sum);
  }
};
