// Thin wrappers for the PTX instructions that every architecture has. Each architecture keeps the
// rest of its assembly in one header of its own.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#if BFLOAT16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

namespace ptx {

DEVICE u32 address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

// ---- Arithmetic

DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

DEVICE float widen(u16 element) {
  float x;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(x) : "h"(element));
  return x;
}

// ---- Memory

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

DEVICE void add(float* global, float x, float y) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(global), "f"(x), "f"(y));
#else
  atomicAdd(global, x);
  atomicAdd(global + 1, y);
#endif
}

}  // namespace ptx
