// convert<To>(x) between any two element types. 16-bit floats round to nearest even.
#pragma once
#include "common/types.h"

MF_INLINE float widen(bf16 x) { return bit_cast<float>(u32(x.bits) << 16); }

#if __CUDA_ARCH__ >= 800
MF_INLINE bf16 round_to_bf16(float x) {
  bf16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
#else  // Neither the CPU nor Turing has an instruction for it.
MF_INLINE bf16 round_to_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return {u16(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
#endif

#ifdef __CUDACC_RTC__

MF_INLINE float widen(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
MF_INLINE f16 round_to_f16(float x) {
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

#else  // Selects rather than branches, so that loops over these vectorise.

MF_INLINE float widen(f16 x) {
  const u32 sign = u32(x.bits & 0x8000) << 16, magnitude = u32(x.bits & 0x7fff) << 13;
  const u32 normal = magnitude + (112u << 23);
  const u32 subnormal = bit_cast<u32>(float(int(x.bits & 0x3ff)) * 0x1p-24f);
  const u32 finite = magnitude < (1u << 23) ? subnormal : normal;
  return bit_cast<float>(sign | (magnitude >= (31u << 23) ? magnitude | 0x7f800000 : finite));
}
MF_INLINE f16 round_to_f16(float x) {
  const u32 bits = bit_cast<u32>(x), magnitude = bits & 0x7fffffff;
  const u32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are: the addition rounds for us.
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  const u32 finite = magnitude < (113u << 23) ? subnormal : normal;
  const u32 special = x != x ? 0x7e00 : 0x7c00;
  return {u16((bits >> 16 & 0x8000) | (magnitude >= (143u << 23) ? special : finite))};
}

#endif

template <class To, class From>
MF_INLINE To convert(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (is_same<From, bf16> || is_same<From, f16>) {
    return convert<To>(widen(x));
  } else if constexpr (is_same<To, bf16>) {
    return round_to_bf16(float(x));
  } else if constexpr (is_same<To, f16>) {
    return round_to_f16(float(x));
  } else if constexpr (is_same<Compute<To>, i64> && !is_same<To, bool>) {
    return To(i64(x));  // through 64 bits, so that narrow integers wrap alike on both devices
  } else {
    return To(x);
  }
}
