// What the kernels of every architecture share: threads, shared memory, the fragments that tensor
// cores keep in registers, and how fragments are written to global memory.
#pragma once

#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITY __int_as_float(0x7f800000)

constexpr float kLog2E = 1.4426950408889634f;
constexpr u32 kAllLanes = 0xffffffff;
constexpr int kWarpgroup = 128;  // The threads of four warps.

// Returns `x`. The compiler then knows that a warp has one value of it, which frees a register.
DEVICE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warpgroup() { return uniform(threadIdx.x / kWarpgroup); }
DEVICE bool is_first_warp() { return uniform(threadIdx.x / 32) == 0; }
DEVICE int ceil_div(u32 x, u32 y) { return (x + y - 1) / y; }

#ifndef CLUSTER
#define CLUSTER 1  // The blocks that do one work item together.
#endif
#ifndef WORKERS
#define WORKERS 1  // The work items that one block does at a time.
#endif

// ---- Shared memory

template <class Shared>
DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= SHARED_MEMORY);
  extern __shared__ __align__(1024) u8 bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

template <class Buffer, int kStages>
struct Stages {
  Buffer buffers[kStages];
  DEVICE Buffer& operator[](u32 use) { return buffers[use % kStages]; }
};

// ---- Fragments: a warpgroup's 64 rows in registers.
//
// A thread holds two rows, 8 apart, and two of every eight columns. Element i is in row
// `fragment_row() + 8 * half(i)` and column `fragment_column() + column(i)`.

DEVICE int fragment_row() { return threadIdx.x % kWarpgroup / 32 * 16 + lane() / 4; }
DEVICE int fragment_column() { return lane() % 4 * 2; }
DEVICE constexpr int half(int i) { return i / 2 % 2; }
DEVICE constexpr int column(int i) { return i / 4 * 8 + i % 2; }

// Rounds to 16 bits. The result is laid out as tensor cores take their first operand.
template <int kCount>
DEVICE void pack(u32 (&pairs)[kCount / 2], const float (&x)[kCount]) {
  UNROLL for (int i = 0; i < kCount / 2; ++i) pairs[i] = ptx::pack(x[2 * i], x[2 * i + 1]);
}

DEVICE void unpack(float* x, float4 four) {
  x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
}

// d += a b for 16 x 16 operands. `d` is at the first of its 16 columns in a fragment.
DEVICE void add_square(float* d, const u32* a, const u32* b) {
  ptx::mma(d, a, b);
  ptx::mma(d + 4, a, b + 2);
}

// These two reduce over the four lanes that share a row.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Four neighbouring lanes swap values, so that lane l's j-th becomes lane j's l-th.
DEVICE void transpose_quad(u32 (&x)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane() & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 arrived = __shfl_xor_sync(kAllLanes, upper ? x[i] : x[i + bit], bit);
      x[i] = upper ? arrived : x[i];
      x[i + bit] = upper ? x[i + bit] : arrived;
    }
  }
}

// ---- Rows in global memory

// Whether a result is stored in 16 bits, stored in fp32, or added atomically in fp32.
enum Write : int { kRounded, kFloat, kAddFloat };

// The strides of a (batch, length, heads, size) tensor whose rows are contiguous, in elements.
struct Strides {
  i64 batch, token, head;
};

// Where a thread's two rows of `kSize` elements lie in a (batch, length, heads, kWhole) tensor.
template <int kSize, int kWhole = kSize>
struct GlobalRows {
  i64 offset[2];
  bool exists[2];

  DEVICE GlobalRows(int batch, int first, int head, int length, const Strides& strides) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int token = first + fragment_row() + 8 * r;
      offset[r] = batch * strides.batch + token * strides.token + head * strides.head;
      exists[r] = token < length;
    }
  }

  // For a contiguous tensor.
  DEVICE GlobalRows(int batch, int first, int head, int length, int heads) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int token = first + fragment_row() + 8 * r;
      offset[r] = ((i64(batch) * length + token) * heads + head) * kWhole;
      exists[r] = token < length;
    }
  }

  // Calls `visit(i, offset)` for the elements that exist, or for every `kEvery`-th of them.
  template <int kCount, int kEvery, class Visit>
  DEVICE void for_each(Visit visit) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      if (!exists[r]) continue;
      UNROLL for (int i = 0; i < kCount; i += kEvery) {
        const int at = fragment_column() + column(i);
        if (half(i) == r && (column(i) + 6 < kSize || at < kSize)) visit(i, offset[r] + at);
      }
    }
  }

  // x += weight * the fp32 rows of `from`.
  template <int kCount>
  DEVICE void add_to(float (&x)[kCount], const float* from, const float (&weight)[2]) const {
    for_each<kCount, kPair>([&](int i, i64 at) {
      const float2 old = kPair == 2 ? *(const float2*)(from + at) : float2{from[at], 0};
      x[i] += weight[half(i)] * old.x;
      if (kPair == 2) x[i + 1] += weight[half(i)] * old.y;
    });
  }

  // Reads 16-bit rows. Afterwards the warp may overwrite them.
  template <int kCount>
  DEVICE void read(float (&x)[kCount], const u16* from) const {
    for_each<kCount, kPair>([&](int i, i64 at) {
      const u32 pair = kPair == 2 ? *(const u32*)(from + at) : from[at];
      x[i] = ptx::widen(pair, false);
      if (kPair == 2) x[i + 1] = ptx::widen(pair, true);
    });
    __syncwarp();
  }

  template <int kCount>
  DEVICE void write(void* to, Write how, const float (&x)[kCount]) const {
    float* floats = static_cast<float*>(to);
    if (how == kRounded) {
      write_rounded(static_cast<u16*>(to), x);
    } else if (how == kFloat) {
      for_each<kCount, kPair>([&](int i, i64 at) {
        if (kPair == 2) *(float2*)(floats + at) = {x[i], x[i + 1]};
        if (kPair == 1) floats[at] = x[i];
      });
    } else {
      for_each<kCount, kPair>([&](int i, i64 at) {
        if (kPair == 2) ptx::add(floats + at, x[i], x[i + 1]);
        if (kPair == 1) atomicAdd(floats + at, x[i]);
      });
    }
  }

 private:
  static constexpr int kPair = kWhole % 2 ? 1 : 2;  // Elements in one aligned access.

  template <int kCount>
  DEVICE void write_rounded(u16* to, const float (&x)[kCount]) const {
    if constexpr (kWhole % 8) {
      for_each<kCount, 1>([&](int i, i64 at) { to[at] = u16(ptx::pack(x[i], 0)); });
    } else {  // Gather eight columns in each lane, for 16-byte stores.
      UNROLL for (int first = 0; first < kSize; first += 32) {
        UNROLL for (int r = 0; r < 2; ++r) {
          u32 pairs[4] = {};
          const float* from = x + first / 2 + 2 * r;
          UNROLL for (int j = 0; j < 4; ++j) {
            if (first + 8 * j < kSize) pairs[j] = ptx::pack(from[4 * j], from[4 * j + 1]);
          }
          transpose_quad(pairs);
          const int at = first + lane() % 4 * 8;
          if (exists[r] && at < kSize) {
            *(uint4*)(to + offset[r] + at) = {pairs[0], pairs[1], pairs[2], pairs[3]};
          }
        }
      }
    }
  }
};
