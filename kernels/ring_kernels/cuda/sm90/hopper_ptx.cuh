// Thin wrappers, one for each of Hopper's own PTX instructions that the kernels use.
#pragma once

#include "ptx.cuh"

// A tensor that kernels copy tiles from. On Hopper that is TMA's tensor map.
struct alignas(64) Source {
  u8 opaque[128];
};

namespace ptx {

// ---- Registers

template <int kCount>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving work on `x` across a wgmma or its wait.
template <int kCount>
DEVICE void pin(float (&x)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(x[i])::"memory");
}

template <int kCount>
DEVICE void pin(u32 (&x)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// ---- Barriers

// True in one lane of the warp, always the same one.
DEVICE bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

DEVICE void mbarrier_init(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(arrivals));
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void mbarrier_arrive(u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}

DEVICE void mbarrier_expect(u64& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(&barrier)),
               "r"(bytes)
               : "memory");
}

// Returns once the barrier's phase differs from `parity`.
DEVICE void mbarrier_wait(u64& barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(address(&barrier)),
      "r"(parity)
      : "memory");
}

// ---- Pairs of blocks

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of block `rank`.
DEVICE u32 address_in(int rank, const void* shared) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address(shared)), "r"(rank));
  return remote;
}

// Unlike a local arrival, this may overtake the thread's earlier reads of shared memory.
DEVICE void mbarrier_arrive_in(int rank, u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, &barrier))
               : "memory");
}

// Writes `value` to `shared` in block `rank`, as a 4-byte copy that completes `barrier` there.
DEVICE void send(int rank, u32& shared, u32 value, u64& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   address_in(rank, &shared)),
               "r"(value), "r"(address_in(rank, &barrier))
               : "memory");
}

// Copies `bytes` from `from` to the place `to` in block `rank`, and completes `barrier` there.
DEVICE void bulk_send(int rank, void* to, const void* from, u32 bytes, u64& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(address_in(rank, to)),
      "r"(address(from)), "r"(bytes), "r"(address_in(rank, &barrier))
      : "memory");
}

// `tma_load` into both blocks, completing `barrier` in each.
DEVICE void tma_load_both(void* shared, const Source& map, u64& barrier, int x, int y, int z,
                          int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(address(shared)),
      "l"(&map), "r"(address(&barrier)), "r"(x), "r"(y), "r"(z), "r"(w), "h"(u16(3))
      : "memory");
}

// ---- Memory

// Orders this thread's accesses to shared memory before later ones by wgmma or TMA.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_load(void* shared, const Source& map, u64& barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(address(shared)),
      "l"(&map), "r"(address(&barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

DEVICE void tma_store(const void* shared, const Source& map, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(address(shared)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

DEVICE void tma_prefetch(const Source& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w));
}

DEVICE void bulk_load(void* shared, const void* global, u32 bytes, u64& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(address(shared)),
      "l"(global), "r"(bytes), "r"(address(&barrier))
      : "memory");
}

// Starts to add the floats at the address `shared` to those at `global`.
DEVICE void bulk_add(void* global, u32 shared, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared), "r"(bytes)
      : "memory");
}

DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until the copies that this thread has committed have read their shared memory.
DEVICE void bulk_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

DEVICE void add(float4* global, const float* x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(x[0]), "f"(x[1]),
               "f"(x[2]), "f"(x[3]));
}

DEVICE int load_acquire(const int* global) {
  int x;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(x) : "l"(global) : "memory");
  return x;
}

DEVICE void store_release(int* global, int x) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(global), "r"(x) : "memory");
}

// Stores four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void store_matrices(u32 row, const u32* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

// ---- Tensor cores

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// wgmma(d, a, b) is d (+)= a b for a 64 x 16 `a` and a 16 x N `b`. `b` is a descriptor, and `a` a
// descriptor or four registers. With `kByRows`, the sum runs over the rows of the described tiles.
// An instruction names each of its N / 2 accumulators, hence the lists.
// clang-format off
#define BIND_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND(i) BIND_FOUR(i), BIND_FOUR(i + 4)
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_24 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_32 NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_56 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_64 NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_72 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_80 NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_88 NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_96 NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_104 NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_112 NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_120 NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_128 NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define NAMES_28 NAMES_24 ", %24, %25, %26, %27"
#define BIND_28 BIND_24, BIND_FOUR(24)
#define NAMES_36 NAMES_32 ", %32, %33, %34, %35"
#define BIND_4 BIND_FOUR(0)
#define BIND_36 BIND_32, BIND_FOUR(32)
#define BIND_8 BIND(0)
#define BIND_16 BIND_8, BIND(8)
#define BIND_24 BIND_16, BIND(16)
#define BIND_32 BIND_24, BIND(24)
#define BIND_40 BIND_32, BIND(32)
#define BIND_48 BIND_40, BIND(40)
#define BIND_56 BIND_48, BIND(48)
#define BIND_64 BIND_56, BIND(56)
#define BIND_72 BIND_64, BIND(64)
#define BIND_80 BIND_72, BIND(72)
#define BIND_88 BIND_80, BIND(80)
#define BIND_96 BIND_88, BIND(88)
#define BIND_104 BIND_96, BIND(96)
#define BIND_112 BIND_104, BIND(104)
#define BIND_120 BIND_112, BIND(112)
#define BIND_128 BIND_120, BIND(120)
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEMENT "." ELEMENT

// A is the number of accumulators; A to G number the operands that follow them.
#define DEFINE_WGMMA(N, A, B, C, D, E, F, G)                                                      \
  template <bool kByRows>                                                                         \
  DEVICE void wgmma(float (&d)[A], u64 a, u64 b, bool accumulate) {                               \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #C ", 0;\n" WGMMA(N) " {" NAMES_##A "},"      \
                 "%" #A ", %" #B ", p, 1, 1, %" #D ", %" #D "; }"                                 \
                 : BIND_##A : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(kByRows)));           \
  }                                                                                               \
  template <bool kByRows>                                                                         \
  DEVICE void wgmma(float (&d)[A], const u32* a, u64 b, bool accumulate) {                        \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #F ", 0;\n" WGMMA(N) " {" NAMES_##A "},"      \
                 "{%" #A ", %" #B ", %" #C ", %" #D "}, %" #E ", p, 1, 1, %" #G "; }"             \
                 : BIND_##A : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                 \
                   "r"(int(accumulate)), "n"(int(kByRows)));                                      \
  }
DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// d += a b in bf16, whatever the element type.
DEVICE void wgmma_add_bf16(float (&d)[32], const u32* a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NAMES_32 "},"
               "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
               : BIND_32 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
// clang-format on

}  // namespace ptx
