// Thin wrappers, one for each of the PTX instructions that only these kernels use.
#pragma once

#include "ptx.cuh"

namespace ptx {

// Keeps the compiler from working `pointer` out again, in parts, wherever it is used.
DEVICE void pin(const u8*& pointer) { asm("" : "+l"(pointer)); }

// Starts a copy of 16 bytes to shared memory. Those past the first `bytes` are zeros, and not read.
DEVICE void start_copy(u32 shared, const void* global, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

// Waits for all the copies that this thread has started.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// As `load_matrices`, but each matrix is transposed.
DEVICE void load_transposed(u32 row, u32* x) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row)
               : "memory");
}

// d += a b, where a warp's `a` is 16 x 16 and its `b` is 16 x 8.
DEVICE void mma(float* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace ptx
