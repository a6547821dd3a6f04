// What a main kernel is to do: its arguments, its work items, and the columns that rows see.
//
// The host defines BFLOAT16, SOFTCAP, KEY_MASK, the head sizes D and DV, their padded sizes
// PADDED_D and PADDED_DV, and the fields of the kernel's tiling.
#pragma once

#include "tiles.cuh"  // Each architecture has its own.

constexpr int kQueryTile = 64;        // `QUERY_TILE` in `family.py`.
constexpr int kDqRuns = (D + 7) / 8;  // The runs of eight columns in the fp32 sums of dQ.

// A tile of dQ has a stamp in some backward kernels. It is positive once the tile has fp32 sums.
constexpr int kClaimedStamp = -1;  // A block is about to store the first sums.
constexpr int kRoundedStamp = -2;  // The final dQ is written, and the sums stay unset.

// A flag in memory that nothing clears. Each pass has a token of its own to raise it with. If the
// word holds that by chance, or from a graph's last replay, only time is lost.
struct Signal {
  u32* word;
  u32 token;

  DEVICE bool is_raised() const { return *word == token; }
};

// ---- Work items

// The part of a work item that one entry of the order stands for. See `stream_k.py`.
struct Split {
  int skip;    // The split leaves this many of the item's last tiles of columns to other splits.
  int take;    // It takes this many of the tiles before those, or with 0 all of them.
  int splits;  // The item has this many, or 0 if it is whole.
  int first_slot, slot;  // The item's splits have consecutive slots for their partial results.
};

// The arguments that both main kernels have. `structs.py` mirrors every struct of arguments.
struct Inputs {
  Source q, k, v;
  const u8* key_mask;  // Contiguous (batch, m), and 0 for padding.
  const int* ranges;   // The band: by query in the forward pass, and by key in the backward pass.
  const int* order;    // The items, as `tile_order.py` numbers and sorts them.
  u32* counter;        // The next index into `order`. It is zero before and after each launch.
  i64 band_stride;     // Between the ranges of two batch rows.
  int items, n, m, heads, group;  // There are n queries, m keys, and `group` heads to a K/V head.
  int all_heads;  // Of the results and the sums of dQ, of which this launch may serve only some.
  float logit_scale;  // A base-2 logit is this times q.k, or times tanh(tanh_scale * q.k).
  float tanh_scale;
  const Split* splits;  // One for each entry of `order`, or null if all items are whole.
};

// A work item is one tile of a band's rows, and the columns that it touches. A worker does one at a
// time. It is a block, a pair of blocks, or in the sm80 forward kernel some of a block's warps.
struct WorkItem {
  int batch;  // Negative when no work is left.
  int head, first;
  int begin, end;
  int inner_begin, inner_end;  // Every row sees these columns.
#if SPLIT_KV
  int splits, first_slot, slot;  // As in `Split`.

  DEVICE bool is_split() const { return splits; }
#else
  DEVICE bool is_split() const { return false; }
#endif

  DEVICE bool exists() const { return batch >= 0; }
  DEVICE bool is_empty() const { return begin >= end; }
};

// Returns the next index into the order that no worker has drawn. One thread calls this.
DEVICE u32 draw(const Inputs& inputs) {
  // Every worker draws one index too many, and the last of those wraps the counter to zero.
  return atomicInc(inputs.counter, inputs.items + gridDim.x * WORKERS / CLUSTER - 1);
}

// The item on the rows from `first` to `stop`, of which those below `length` exist.
DEVICE WorkItem item_on(const Inputs& inputs, int batch, int head, int first, int stop,
                        int length) {
  const int last = min(stop, length) - 1;
  const int *starts = inputs.ranges + batch * inputs.band_stride, *ends = starts + length;
  return {batch, head, first, starts[first], ends[last], starts[last], ends[first]};
}

// The tile of `kRows` rows at `index` in the order.
template <int kRows>
DEVICE WorkItem find_item(const Inputs& inputs, u32 index, int length, int heads) {
  if (index >= inputs.items) return {-1};
  const u32 id = inputs.order[index], tiles = ceil_div(length, kRows);
  const int first = id % tiles * kRows;
  return item_on(inputs, id / tiles / heads, id / tiles % heads, first, first + kRows, length);
}

// ---- Scores

// The columns that a thread's two rows see.
struct alignas(16) Visible {
  int start[2], end[2];

  Visible() = default;
  DEVICE Visible(const Inputs& inputs, int batch, int first, int length) {
    const int* starts = inputs.ranges + batch * inputs.band_stride;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = first + fragment_row() + 8 * r;
      start[r] = row < length ? starts[row] : 0;
      end[r] = row < length ? (starts + length)[row] : 0;
    }
  }

  // For scores whose columns count from `first`.
  template <int kCount>
  DEVICE void hide_outside(float (&s)[kCount], int first) const {
    static_assert(kCount <= 64);
    first += fragment_column();
    UNROLL for (int r = 0; r < 2; ++r) {
      const u32 seen = bits_from(start[r] - first) & ~bits_from(end[r] - first);
      UNROLL for (int j = 0; j < kCount / 2; ++j) {
        if (!(seen & 1u << j)) s[j / 2 * 4 + 2 * r + j % 2] = -INFINITY;
      }
    }
  }

 private:
  // Bit j says that a row's j-th element has a `column` of at least `least`.
  static DEVICE u32 bits_from(int least) {
    const u32 at = max(least, 0);
    return __funnelshift_lc(0, ~0u, at / 8 * 2 + min(at % 8, 2u));
  }
};

// Few steps need a mask, so between them `Visible` waits in shared memory and not in registers.
template <int kRows>
class VisibleRows {
 public:
  // For the warpgroup whose rows start at `row` of the tile.
  DEVICE Visible of(int row) const { return pairs[index(row)]; }
  DEVICE void keep(int row, const Visible& visible) {
    if (lane() % 4 == 0) pairs[index(row)] = visible;
    __syncwarp();
  }

 private:
  static DEVICE int index(int row) { return row / 2 + threadIdx.x % kWarpgroup / 4; }
  Visible pairs[kRows / 2];
};

template <int kCount>
DEVICE void apply_softcap(float (&s)[kCount], const Inputs& inputs) {
  if (SOFTCAP) UNROLL for (float& x : s) x = ptx::tanh(x * inputs.tanh_scale);
}
