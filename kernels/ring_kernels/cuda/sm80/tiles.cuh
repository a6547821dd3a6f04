// What these kernels share: tiles in shared memory, and products.
//
// A warpgroup holds one or more slabs of 64 rows, each as a fragment. Shared memory's bandwidth
// limits the products, and every slab more reuses each fetch of the second operand.
#pragma once

#include "ampere_ptx.cuh"
#include "fragments.cuh"

// A tensor that kernels copy tiles from. It is padded to the size of Hopper's.
struct alignas(64) Source {
  const u8* data;
  Strides strides;  // In bytes.
  u8 unused[96];
};

// One head of one batch row, from the chunk of 16 bytes that this thread copies in each panel.
struct SourceRows {
  const u8* data;
  const i64& stride;
  const int& length;

  DEVICE SourceRows(const Source& from, int batch, int head, const int& length)
      : data(from.data + batch * from.strides.batch + head * from.strides.head +
             16 * (threadIdx.x % 8)),
        stride(from.strides.token),
        length(length) {
    ptx::pin(data);
  }

  // Rows outside the tensor repeat the nearest one, which needs no branch. The band hides them.
  DEVICE const u8* at(int token) const {
    return data + u32(max(min(token, length - 1), 0)) * stride;
  }
};

// See `backward_rows.cu`. These kernels add one float at a time, and subtract plain statistics.
constexpr int kDqVector = 1;
constexpr bool kShiftInProducts = false;

DEVICE int warp_in_group() { return threadIdx.x % kWarpgroup / 32; }

// ---- Tiles in shared memory

// `kRows` rows of `kSize` elements, in panels of 64 columns. Within a panel, the eight chunks of 16
// bytes in a row are swizzled by the row's number, so that `ldmatrix` meets no bank conflict.
template <int kRows, int kSize, int kPaddedSize>
struct alignas(128) Tile {
  static constexpr int kSlices = (kSize + 15) / 16;  // A product takes 16 columns at a time.
  u16 panels[kPaddedSize / 64][kRows][64];

  // `kThreads` threads start to copy the rows from `first`.
  template <int kThreads = kWarpgroup>
  DEVICE void start_load(const SourceRows& from, int first) {
    static_assert(kRows % (kThreads / 8) == 0);
    const int row = threadIdx.x % kThreads / 8, chunk = threadIdx.x % 8;
    const u32 to = ptx::address(this) + 128 * row + 16 * (chunk ^ row % 8);
    UNROLL for (int r = 0; r < kRows; r += kThreads / 8) {
      const u8* source = from.at(first + row + r);
      UNROLL for (int panel = 0; 64 * panel < kSize; ++panel) {
        const u32 target = to + 128 * (panel * kRows + r);
        if (64 * (panel + 1) <= kSize) {
          ptx::start_copy(target, source + 128 * panel);
        } else {
          const int bytes = max(min(2 * (kSize - 64 * panel - 8 * chunk), 16), 0);
          ptx::start_copy(target, source + (bytes ? 128 * panel : -16 * chunk), bytes);
        }
      }
    }
  }

  // These fetch the 16 x 16 elements from `row` and the columns of `slice`, as an operand of `mma`.
  // A second operand is two of `mma`'s, side by side. For a first one, rows count from the address
  // `start`, since each warp has its own.
  static DEVICE void fetch_first(u32* x, u32 start, int row, int slice) {
    ptx::load_matrices(at(start, row, slice, lane() % 16, lane() / 16), x);
  }
  DEVICE void fetch_second(u32* x, int row, int slice) const {
    ptx::load_transposed(at(ptx::address(this), row, slice, lane() % 16, lane() / 16), x);
  }
  DEVICE void fetch_second_transposed(u32* x, int row, int slice) const {
    ptx::load_matrices(
        at(ptx::address(this), row, slice, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2), x);
  }

 private:
  static DEVICE u32 at(u32 start, int row, u32 slice, u32 lane_row, u32 lane_chunk) {
    const u32 in_panel = (128 * lane_row + 16 * (lane_chunk ^ lane_row % 8)) ^ 32 * (slice % 4);
    return start + in_panel + 128 * (slice / 4 * kRows + row);
  }
};

// The `kSlabs` slabs from row `first` of a tile, as a first operand. Its first `kHeld` columns stay
// in registers, which spares shared memory's bandwidth.
template <class Rows, int kSlabs, int kHeld>
class Slabs {
 public:
  DEVICE Slabs(const Rows& tile, int first)
      : start(uniform(ptx::address(&tile) + 128 * (first + 16 * warp_in_group()))) {
    UNROLL for (int slice = 0; 16 * slice < kHeld && slice < Rows::kSlices; ++slice) {
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        Rows::fetch_first(held[slice][slab], start, 64 * slab, slice);
      }
    }
  }

  DEVICE void fetch(u32* x, int slab, int slice) const {
    if (16 * slice >= kHeld) return Rows::fetch_first(x, start, 64 * slab, slice);
    UNROLL for (int i = 0; i < 4; ++i) x[i] = held[slice][slab][i];
  }

 private:
  const u32 start;  // The address of the warp's first row.
  u32 held[kHeld ? kHeld / 16 : 1][kSlabs][4];
};

// ---- Products

// d = a b^T, for `Slabs` and a `Tile`.
template <int kSlabs, int kCount, class A, class B>
DEVICE void set_a_bt(float (&d)[kSlabs][kCount], const A& a, const B& b) {
  UNROLL for (auto& slab : d) UNROLL for (float& x : slab) x = 0;
  UNROLL for (int slice = 0; slice < B::kSlices; ++slice) {
    u32 x[kSlabs][4], y[4];
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) a.fetch(x[slab], slab, slice);
    UNROLL for (int i = 0; i < kCount / 8; ++i) {
      b.fetch_second_transposed(y, 16 * i, slice);
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) add_square(d[slab] + 8 * i, x[slab], y);
    }
  }
}

// d += a b, for packed fragments and a `Tile`.
template <int kSlabs, int kCount, int kPairs, class B>
DEVICE void add_a_b(float (&d)[kSlabs][kCount], const u32 (&a)[kSlabs][kPairs], const B& b) {
  UNROLL for (int i = 0; i < kPairs / 4; ++i) {
    UNROLL for (int slice = 0; slice < B::kSlices; ++slice) {
      u32 y[4];
      b.fetch_second(y, 16 * i, slice);
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        add_square(d[slab] + 8 * slice, a[slab] + 4 * i, y);
      }
    }
  }
}
