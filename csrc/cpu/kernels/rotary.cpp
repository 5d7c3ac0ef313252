// Rotary embedding on the CPU (see common/rotary.h). A task finds the cosines and sines of a few
// tokens, which then stay in cache while every head uses them.
#include "common/rotary.h"

#include "cpu/kernel.h"

namespace {

constexpr i64 kTokens = 16;

// Uses Taylor series at half the angle, then the double-angle formulas. With no branches, a loop
// over this function vectorises.
inline void cos_and_sin(double turns, float& cos, float& sin) {
  const float h = float((turns - rint(turns)) * (kRadiansPerTurn / 2)), z = h * h;
  float half_cos = 1, half_sin = 1;
#pragma GCC unroll 6
  for (int k = 12; k > 0; k -= 2) {
    half_cos = 1 - half_cos * z * (1.0f / (k * (k - 1)));
    half_sin = 1 - half_sin * z * (1.0f / (k * (k + 1)));
  }
  half_sin *= h;
  cos = half_cos * half_cos - half_sin * half_sin;
  sin = 2 * half_sin * half_cos;
}

inline void cos_and_sin(double turns, double& cos, double& sin) {
  const double angle = (turns - rint(turns)) * kRadiansPerTurn;
  cos = ::cos(angle), sin = ::sin(angle);
}

// One plane's cosines and sines for one token.
template <class T>
struct Angles {
  const T *cos, *sin;
};

// STEP is 2 where neighbours pair up: pair i is then (2i, 2i + 1), and otherwise (i, i + pairs).
template <class T, int STEP, bool TRANSPOSED>
void turn_plane(const T* __restrict x, Angles<T> angles, T* __restrict y, i64 pairs) {
  const T *cos = angles.cos, *sin = angles.sin;
#pragma omp simd
  for (i64 i = 0; i < pairs; ++i) {
    const i64 a = i * STEP, b = a + (STEP == 2 ? 1 : pairs);
    y[a] = x[a] * cos[a] + x[b] * (TRANSPOSED ? sin[b] : -sin[a]);
    y[b] = x[b] * cos[b] + x[a] * (TRANSPOSED ? -sin[a] : sin[b]);
  }
}

// Finds the angles at one position, from the tables or else from `speeds`, which holds each pair's
// turns per position. `spare` must have room for two rows.
template <class T, int STEP>
Angles<T> angles_at(const RotaryParams& p, i64 position, const double* speeds, T* spare) {
  T *cos = spare, *sin = spare + p.width;
  if (p.has_tables) {
    const auto row = [&](T* room, const RotaryOperand& table) {
      const i64 first = position * table.strides[0];
      return read_row(room, table.data, table.dtype, first, p.width, table.strides[1]);
    };
    return {row(cos, p.cos), row(sin, p.sin)};
  }
  const i64 pairs = p.width / 2;
#pragma omp simd
  for (i64 i = 0; i < pairs; ++i) {
    const i64 a = i * STEP, b = a + (STEP == 2 ? 1 : pairs);
    // These are locals because Clang would move a load of cos[a] above the store to it.
    T cosine, sine;
    cos_and_sin(position * speeds[i], cosine, sine);
    cos[a] = cos[b] = cosine, sin[a] = sin[b] = sine;
  }
  return {cos, sin};
}

// Rotates every head of `count` tokens of sequence b, starting at token `first`.
template <class T, int STEP, bool TRANSPOSED>
void turn_tokens(const RotaryParams& p, const double* speeds, i64 b, i64 first, i64 count) {
  const i64 heads = p.sizes[2], size = p.sizes[3], width = p.width, planes = p.planes;
  const i64 turned = planes * width, *from = p.x.strides, *to = p.y.strides;
  T* spare = static_cast<T*>(pool::scratch(2 * (size + kTokens * turned) * sizeof(T)));
  Angles<T> angles[kTokens][2];
  for (i64 m = 0; m < count; ++m) {
    for (i64 plane = 0, position; plane < planes; ++plane) {
      if (!find_position(p, b, plane, first + m, position)) return;
      T* room = spare + 2 * (size + m * turned + plane * width);
      angles[m][plane] = angles_at<T, STEP>(p, position, speeds, room);
    }
  }
  const bool heads_outermost = to[2] > to[1];  // follow the output through memory
  for (i64 outer = 0; outer < (heads_outermost ? heads : count); ++outer) {
    for (i64 inner = 0; inner < (heads_outermost ? count : heads); ++inner) {
      const i64 m = heads_outermost ? inner : outer, h = heads_outermost ? outer : inner;
      const i64 source = b * from[0] + (first + m) * from[1] + h * from[2];
      const i64 target = b * to[0] + (first + m) * to[1] + h * to[2];
      const T* x = read_row(spare, p.x.data, p.x.dtype, source, size, from[3]);
      write_row(spare + size, p.y.data, p.y.dtype, target, size, to[3], [&](T* y) {
        turn_plane<T, STEP, TRANSPOSED>(x, angles[m][0], y, width / 2);
        if (planes == 2)
          turn_plane<T, STEP, TRANSPOSED>(x + width, angles[m][1], y + width, width / 2);
        std::copy(x + turned, x + size, y + turned);
      });
    }
  }
}

template <class T, int STEP>
void rotate(const RotaryParams& p) {
  const i64 length = p.sizes[1], tiles = ceil_div(length, kTokens);
  const i64 cost = std::min(kTokens, length) * p.sizes[2] * p.sizes[3];
  const auto turn = p.is_transposed ? turn_tokens<T, STEP, true> : turn_tokens<T, STEP, false>;
  parallel_for(p.sizes[0] * tiles, cost, [&](i64 first, i64 last) {
    auto* speeds = static_cast<double*>(pool::scratch(p.width / 2 * sizeof(double), 1));
    for (i64 i = 0; !p.has_tables && i < p.width / 2; ++i) {
      speeds[i] = pow(real_of(p.base), -2.0 * i / p.width) / kRadiansPerTurn;
    }
    for (i64 task = first; task < last; ++task) {
      const i64 token = task % tiles * kTokens;
      turn(p, speeds, task / tiles, token, std::min(kTokens, length - token));
    }
  });
}

}  // namespace

MF_EXPORT(rotary)(const RotaryParams& p) {
  with_real_type(p.x.dtype, [&](auto zero) {
    using T = decltype(zero);
    p.is_interval ? rotate<T, 2>(p) : rotate<T, 1>(p);
  });
}
