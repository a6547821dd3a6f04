// What both passes of attention over selected latents share. V is the first DV columns of K.
//
// A work item is one query: 64 of its heads are the rows of every product, and its list of keys
// streams past them. Blocks are persistent. Lists usually ascend, so blocks that are equally far
// through theirs find in the L2 cache what others have just used.
//
// The host defines BFLOAT16, D, DV and KEY_TILE, and what the dense kernels' headers need.
#pragma once

#include "gather_ptx.cuh"
#include "queue.cuh"

constexpr int kHeadTile = 64;  // `HEAD_TILE` in `latents.py`.
static_assert(BFLOAT16 && KEY_TILE == 64 && DV == 512 && (D == 512 || D == 576));

constexpr bool kHasRope = D > DV;  // Whether K has a panel that V has not.

using QueryTile = Tile<kHeadTile, D>;
using KeyTile = Tile<KEY_TILE, D>;
using WeightTile = Tile<kHeadTile, KEY_TILE>;

struct LatentInputs {
  Source q;  // With heads in the place of tokens.
  const u16* k;
  Strides k_strides;
  const int* rows;    // The lists of `list_rows.cu`.
  const int* counts;  // How many rows each has.
  u32* counter;       // The next item. It is zero before and after each launch.
  int capacity;       // From one list to the next.
  int lists_per_query;
  int items, n, heads, group;
  float logit_scale;  // A base-2 logit is this times q.k.
};

// Some heads of one query. The items of a query are neighbours, so they run at the same time.
struct QueryItem {
  int batch;  // Negative when no work is left.
  int query, kv_head;
  int head, end_head;  // The item's first head, and the end of its group.
  int list, count;     // Its list, and the keys in it.
  int first_tile;      // The backward pass starts at this tile of the list, and wraps around.

  // The next item that no block has drawn. One thread calls this.
  static DEVICE QueryItem draw(const LatentInputs& inputs) {
    // Every block draws one item too many, and the last of those wraps the counter to zero.
    const u32 index = atomicInc(inputs.counter, inputs.items + gridDim.x - 1);
    if (index >= inputs.items) return {-1};
    // There are no registers for what the compiler would work out from the divisors in advance.
    u32 divisors[2] = {u32(inputs.group), u32(inputs.n)};
    ptx::pin(divisors);
    const auto [group, n] = divisors;
    const u32 tiles = ceil_div(group, kHeadTile), kv_heads = inputs.heads / group;
    const int token = index / tiles / kv_heads, kv_head = index / tiles % kv_heads;
    const int first = kv_head * group, head = first + index % tiles * kHeadTile;
    const int list = token * inputs.lists_per_query + (inputs.lists_per_query > 1 ? kv_head : 0);
    const int batch = token / n, query = token % n, end_head = first + group;
    return {batch, query, kv_head, head, end_head, list, inputs.counts[list]};
  }

  DEVICE bool exists() const { return batch >= 0; }
  // An empty list still has one tile, so that it needs no code of its own.
  DEVICE int tiles() const { return max(ceil_div(count, KEY_TILE), 1); }
  DEVICE const int* rows(const LatentInputs& inputs) const {
    return inputs.rows + i64(list) * inputs.capacity;
  }

  // Where the statistic of the item's `row` lies in a (batch, heads, n) tensor.
  DEVICE i64 statistic(const LatentInputs& inputs, int row) const {
    return (i64(batch) * inputs.heads + head + row) * inputs.n + query;
  }

  // A thread's two heads in a contiguous (batch, n, heads, size) tensor, from `column` on.
  template <int kColumns>
  DEVICE GlobalRows<kColumns> head_rows(const LatentInputs& inputs, int size, int column) const {
    return {batch * inputs.n + query, head, column, end_head, {i64(inputs.heads) * size, size, 1}};
  }
};

// The same operand. The compiler would otherwise work out all its descriptors before a loop, and
// keep them in more registers than there are.
template <class Operand>
DEVICE Operand afresh(Operand operand) {
  return {u32(uniform(operand.start))};
}

// Gathers an item's keys, a tile after another. Eight neighbouring lanes copy one row together, 16
// bytes of each panel for each lane. A thread has `kRows` rows, which lie 16 apart.
template <int kRows>
struct Gatherer {
  const u16* keys;
  const int* list;
  int rows[kRows];  // Of K, or -1.

  // The warpgroup's rows of each tile start at `first`.
  DEVICE Gatherer(const LatentInputs& inputs, const QueryItem& item, int first) {
    const Strides& strides = inputs.k_strides;
    keys = inputs.k + item.batch * strides.batch + item.kv_head * strides.head + lane() % 8 * 8;
    ptx::pin(keys);
    list = item.rows(inputs) + first + threadIdx.x % kWarpgroup / 8;
  }

  // Reads which rows `tile` has.
  DEVICE void look_up(int tile) {
    UNROLL for (int i = 0; i < kRows; ++i) rows[i] = list[KEY_TILE * tile + 16 * i];
  }

  // The same for the tiles after the first, one by one, which needs no register for their number.
  DEVICE void look_up_next() {
    list += KEY_TILE;
    look_up(0);
  }

  // Starts to copy their columns from `column` on, as many as `tile` has. Rows past the end of the
  // list become zeros.
  template <int kColumns>
  DEVICE void copy(const LatentInputs& inputs, Tile<KEY_TILE, kColumns>& tile, int first,
                   int column = 0) const {
    const int row = first + threadIdx.x % kWarpgroup / 8;
    const u32 target = ptx::address(tile.panels[0][row]) + 16 * (lane() % 8 ^ row % 8);
    UNROLL for (int i = 0; i < kRows; ++i) {
      const u16* from = keys + u64(u32(max(rows[i], 0))) * u32(inputs.k_strides.token) + column;
      UNROLL for (int panel = 0; panel < tile.kPanels; ++panel) {
        ptx::copy(target + (panel * KEY_TILE + 16 * i) * 128, from + 64 * panel, rows[i] >= 0);
      }
    }
  }
};

// Adds `a b` to `d`, for a tile of weights `a`. The caller fences and commits.
template <int kCount, class B>
DEVICE void issue_add_a_b(float (&d)[kCount], WeightTile::Operand a, B b) {
  UNROLL for (int i = 0; i < KEY_TILE / 16; ++i) ptx::wgmma_add(d, a.columns(i), b.rows(i));
}
