// What Hopper's kernels share: tiles in shared memory, products and pipelines.
#pragma once

#include "fragments.cuh"
#include "hopper_ptx.cuh"

// ---- Tiles in shared memory

// A place in shared memory as a wgmma descriptor names it, in units of 16 bytes.
DEVICE u32 descriptor_address(const void* shared) {
  constexpr u32 kInBlock = 0x3ffff;  // In a cluster, higher bits of an address name the block.
  return (ptx::address(shared) & (CLUSTER > 1 ? kInBlock : ~0u)) / 16;
}

// Panels of 64 columns under the 128-byte swizzle, as TMA writes them and wgmma reads them.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = (kColumns + 63) / 64;
  u16 panels[kPanels][kRows][64];

  DEVICE void load(const Source& map, u64& barrier, int batch, int token, int head) {
    UNROLL for (int i = 0; i < kPanels; ++i) {
      ptx::tma_load(panels[i], map, barrier, 64 * i, token, head, batch);
    }
  }

  // Loads as many rows as `map` copies at a time to `row`, from the tensor's columns from `column`.
  DEVICE void load_part(int row, int column, const Source& map, u64& barrier, int batch, int token,
                        int head) {
    UNROLL for (int i = 0; i < kPanels; ++i) {
      ptx::tma_load(panels[i][row], map, barrier, column + 64 * i, token, head, batch);
    }
  }

  // Each block of a pair loads half the rows for both.
  DEVICE void load_shared(const Source& map, u64& barrier, int batch, int token, int head) {
    if (CLUSTER == 1) return load(map, barrier, batch, token, head);
    load_both(kRows / 2 * ptx::cluster_rank(), map, barrier, batch, token, head);
  }

  // The block `rank` of a pair loads all rows for both.
  DEVICE void load_by(int rank, const Source& map, u64& barrier, int batch, int token, int head) {
    if (CLUSTER == 1) return load(map, barrier, batch, token, head);
    if (ptx::cluster_rank() == rank) load_both(0, map, barrier, batch, token, head);
  }

  static DEVICE void prefetch(const Source& map, int batch, int token, int head) {
    UNROLL for (int i = 0; i < kPanels; ++i) ptx::tma_prefetch(map, 64 * i, token, head, batch);
  }

  // A wgmma operand that starts at `row` of `panel`.
  struct Operand {
    u32 start;  // In units of 16 bytes, with the distance between panels in the upper half.

    DEVICE u64 descriptor(u32 bytes) const {
      constexpr u64 kSwizzle = 1ull << 62, kEightRows = u64(1024 / 16) << 32;
      return kSwizzle | kEightRows | (start + bytes / 16);
    }
    DEVICE u64 columns(int slice) const {
      return descriptor(slice / 4 * 128 * kRows + slice % 4 * 32);
    }
    DEVICE u64 rows(int slice) const { return descriptor(slice * 16 * 128); }
    DEVICE void move_second_panel(u32 bytes) { start += bytes / 16 << 16; }
  };

  DEVICE Operand at(int row = 0, int panel = 0) const {
    return {descriptor_address(panels[panel][row]) + (128 * kRows / 16 << 16)};
  }

  // A warpgroup's packed fragment, to and from the 64 rows that start at `first`.
  template <int kPairs>
  DEVICE void store(int first, const u32 (&x)[kPairs], int column = 0) {
    UNROLL for (int i = 0; i < kPairs / 4; ++i)
        ptx::store_matrices(matrices(first, column / 16 + i), x + 4 * i);
  }
  template <int kPairs>
  DEVICE void fetch(int first, u32 (&x)[kPairs]) const {
    UNROLL for (int i = 0; i < kPairs / 4; ++i) ptx::load_matrices(matrices(first, i), x + 4 * i);
  }

  // Starts to copy the 16 rows that this warp has stored. The tile's first row goes to `token`.
  DEVICE void send_warp_rows(const Source& map, int batch, int token, int head) const {
    ptx::fence_async();
    __syncwarp();
    const int row = uniform(threadIdx.x % kWarpgroup / 32 * 16);
    if (!ptx::elect()) return;
    UNROLL for (int i = 0; i < kPanels; ++i) {
      ptx::tma_store(panels[i][row], map, 64 * i, token + row, head, batch);
    }
    ptx::bulk_commit();
  }

 private:
  // Loads as many rows as `map` copies at a time, from `row` on, into both blocks of a pair.
  DEVICE void load_both(int row, const Source& map, u64& barrier, int batch, int token, int head) {
    UNROLL for (int i = 0; i < kPanels; ++i) {
      ptx::tma_load_both(panels[i][row], map, barrier, 64 * i, token + row, head, batch);
    }
  }

  // This lane's address in the warp's 16 rows and the `i`-th 16 columns.
  DEVICE u32 matrices(int first, int i) const {
    const int row = first + threadIdx.x % kWarpgroup / 32 * 16 + lane() % 16;
    const u32 start = ptx::address(panels[0][row]) + 16 * (lane() / 16 ^ lane() % 8);
    return (start ^ i % 4 * 32) + i / 4 * 128 * kRows;
  }
};

// 64 rows of a tile as the first operand of products. Their first `kHeld` columns stay in
// registers, which spares shared memory's bandwidth.
template <class Tile, int kHeld>
struct HeldRows {
  typename Tile::Operand rows;
  u32 pairs[kHeld ? kHeld / 4 : 1];

  DEVICE HeldRows(const Tile& tile, int first) : rows(tile.at(first)) {
    if (kHeld) tile.fetch(first, pairs);
  }
};

// ---- Products. Each starts one asynchronous batch; `finish` waits for it.

template <int kDepth, int kCount, class Tile, int kHeld, class B>
DEVICE void issue_a_bt(float (&d)[kCount], const HeldRows<Tile, kHeld>& a, B b) {
  ptx::wgmma_fence();
  UNROLL for (int i = 0; 16 * i < kDepth; ++i) {
    if (16 * i < kHeld) {
      ptx::wgmma<false>(d, a.pairs + 4 * i, b.columns(i), i);
    } else {
      ptx::wgmma<false>(d, a.rows.columns(i), b.columns(i), i);
    }
  }
}

template <int kDepth, int kCount, class A, class B>
DEVICE void issue_a_bt(float (&d)[kCount], const A& a, B b) {
  ptx::wgmma_fence();
  UNROLL for (int i = 0; 16 * i < kDepth; ++i) ptx::wgmma<false>(d, a.columns(i), b.columns(i), i);
}

// d = a b^T, over the first `kDepth` columns of both.
template <int kDepth, int kCount, class A, class B>
DEVICE void start_a_bt(float (&d)[kCount], const A& a, B b) {
  issue_a_bt<kDepth>(d, a, b);
  ptx::wgmma_commit();
}

// d = a b^T as above, and column j also gains the sum of the first (`which` = 0) or last four bf16
// in `terms[j]`. The tensor cores add them, as a product with rows of ones and zeros. If each
// thread fetched its columns' addends, that would take a tenth of all that shared memory can
// deliver.
template <int kDepth, class A, class B>
DEVICE void start_a_bt_plus(float (&d)[32], const A& a, B b, const uint4 (&terms)[64], int which) {
  // A product is 16 deep. With a leading offset of 0 it reads the eight terms again, against zeros.
  constexpr u64 kUnswizzled = u64(8 * sizeof(uint4) / 16) << 32;
  constexpr u32 kTwoBf16Ones = 0x3f803f80;
  const u32 ones = lane() / 2 % 2 == which ? kTwoBf16Ones : 0;
  u32 picks[4] = {ones, ones, 0, 0};
  ptx::pin(picks);
  issue_a_bt<kDepth>(d, a, b);
  ptx::wgmma_add_bf16(d, picks, kUnswizzled | descriptor_address(terms));
  ptx::wgmma_commit();
}

// d = a^T b, over the first `kDepth` rows of both.
template <int kDepth, int kCount, class A, class B>
DEVICE void start_at_b(float (&d)[kCount], A a, B b) {
  ptx::wgmma_fence();
  UNROLL for (int i = 0; 16 * i < kDepth; ++i) ptx::wgmma<true>(d, a.rows(i), b.rows(i), i);
  ptx::wgmma_commit();
}

// d += a b, for a packed fragment `a`.
template <int kCount, int kPairs, class B>
DEVICE void start_add_a_b(float (&d)[kCount], const u32 (&a)[kPairs], B b) {
  ptx::pin(d);
  ptx::wgmma_fence();
  UNROLL for (int i = 0; i < kPairs / 4; ++i) ptx::wgmma<true>(d, a + 4 * i, b.rows(i), true);
  ptx::wgmma_commit();
}

// Waits for the product into `d`, which `kLater` batches were started after.
template <int kLater = 0, int kCount>
DEVICE void finish(float (&d)[kCount]) {
  ptx::wgmma_wait<kLater>();
  ptx::pin(d);
}

// ---- The backward pass's workspace

// A thread adds four floats of dQ at once. See `backward_rows.cu`.
constexpr int kDqVector = 4;

// Whether the backward pass subtracts its statistics by `start_a_bt_plus`. A softcap must come
// before that, and wide heads have too few scores for it to pay.
constexpr bool kShiftInProducts = !SOFTCAP && PADDED_D <= 128;

// ---- Pipelines

// The barriers of `kStages` buffers that one role fills and others read, all counting their uses.
template <int kStages, int kBlocks = 1>
struct Pipe {
  u64 full[kStages], empty[kStages];

  DEVICE void init(int writers, int reading_warps) {
    UNROLL for (int i = 0; i < kStages; ++i) {
      ptx::mbarrier_init(full[i], writers);
      ptx::mbarrier_init(empty[i], kBlocks * reading_warps);
    }
  }

  DEVICE void wait_empty(u32 use) {
    ptx::mbarrier_wait(empty[use % kStages], ~(use / kStages) & 1);
  }
  DEVICE void wait_full(u32 use) { ptx::mbarrier_wait(full[use % kStages], use / kStages & 1); }
  DEVICE void mark_full(u32 use) { arrive(full[use % kStages]); }
  DEVICE void mark_empty(u32 use) {
    if (kBlocks == 1) return arrive(empty[use % kStages]);
    __syncwarp();
    if (lane() < kBlocks) ptx::mbarrier_arrive_in(lane(), empty[use % kStages]);
  }

  // A block must outlive the other's arrivals.
  DEVICE void drain(u32 use) {
    if (kBlocks > 1) UNROLL for (int i = 0; i < kStages; ++i) wait_empty(use + i);
  }

  // For one thread: waits for the buffer, and returns the barrier that its copies will complete.
  DEVICE u64& expect(u32 use, u32 bytes) {
    wait_empty(use);
    ptx::mbarrier_expect(full[use % kStages], bytes);
    return full[use % kStages];
  }

 private:
  static DEVICE void arrive(u64& barrier) {  // Once for the warp.
    __syncwarp();
    if (ptx::elect()) ptx::mbarrier_arrive(barrier);
  }
};
