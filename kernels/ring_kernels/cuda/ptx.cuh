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
constexpr u32 kOne = 0x3f80;
#else
#define ELEMENT "f16"
constexpr u32 kOne = 0x3c00;
#endif
constexpr u32 kTwoOnes = kOne << 16 | kOne;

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

// The low or the high half of a pair.
DEVICE float widen(u32 pair, bool high) {
  if (BFLOAT16) return __uint_as_float(high ? pair & 0xffff0000 : pair << 16);
  return widen(u16(high ? pair >> 16 : pair));
}

// d += a b, where a warp's `a` is 16 x 16 and its `b` is 16 x 8.
DEVICE void mma(float* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// ---- Barriers

DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// ---- Memory

// Loads four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32 row, u32* x) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row)
               : "memory");
}

// As `load_matrices`, but each matrix is transposed.
DEVICE void load_transposed(u32 row, u32* x) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row)
               : "memory");
}

// Starts a copy of 16 bytes to shared memory. Those past the first `bytes` are zeros, and not read.
DEVICE void start_copy(u32 shared, const void* global, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

// Waits for all the copies that this thread has started.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

DEVICE void add(float* global, float x, float y) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(global), "f"(x), "f"(y));
#else
  atomicAdd(global, x);
  atomicAdd(global + 1, y);
#endif
}

}  // namespace ptx
