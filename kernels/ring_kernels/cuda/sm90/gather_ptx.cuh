// Thin wrappers for the PTX instructions that only the sparse kernels use.
#pragma once

#include "hopper_ptx.cuh"

namespace ptx {

// Keeps the compiler from taking `pointer` apart, which would cost registers and additions.
template <class T>
DEVICE void pin(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// ---- Copies of 16 bytes, which unlike TMA's can gather rows

// Starts to copy to the address `shared`. Unless the source `exists`, this writes zeros.
DEVICE void copy(u32 shared, const void* global, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(exists ? 16 : 0)
               : "memory");
}

// Arrives once this thread's earlier copies have ended. As in FlashMLA's kernels,
// products then read those rows after waiting for the barrier, with no proxy fence.
DEVICE void mbarrier_arrive_after_copies(u64& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address(&barrier))
               : "memory");
}

// A branch around an arrival would end a batch of products.
DEVICE void mbarrier_arrive_if(bool wanted, u64& barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          address(&barrier)),
      "r"(int(wanted))
      : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Adds four floats atomically. A branch around `add` would cost more.
DEVICE void add_if(bool wanted, float* global, const float (&x)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::
          "l"(global),
      "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(int(wanted)));
}

// ---- Tensor cores

// d += a b for two descriptors. The sum runs over the columns of `a`, and over the rows of `b`.
// clang-format off
#define DEFINE_WGMMA_ADD(N, A, B)                                                                 \
  DEVICE void wgmma_add(float (&d)[A], u64 a, u64 b) {                                            \
    asm volatile(WGMMA(N) " {" NAMES_##A "}, %" #A ", %" #B ", 1, 1, 1, 0, 1;"                    \
                 : BIND_##A : "l"(a), "l"(b));                                                    \
  }
DEFINE_WGMMA_ADD(32, 16, 17)
DEFINE_WGMMA_ADD(128, 64, 65)
DEFINE_WGMMA_ADD(256, 128, 129)
// clang-format on

}  // namespace ptx
