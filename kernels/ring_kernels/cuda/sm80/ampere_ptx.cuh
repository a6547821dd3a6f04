// Thin wrappers, one for each of the PTX instructions that only these kernels use.
#pragma once

#include "ptx.cuh"

namespace ptx {

// Keeps the compiler from working `pointer` out again, in parts, wherever it is used.
DEVICE void pin(const u8*& pointer) { asm("" : "+l"(pointer)); }

// `threadIdx.x`, read anew. What follows from it then holds no register throughout a loop.
DEVICE u32 fresh_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

}  // namespace ptx
