// Turns a selection into lists of rows of K, without gaps, for the kernels of sparse attention.
// A warp makes one list. It ends in -1 up to a whole number of tiles, and has at least one tile.
#include "fragments.cuh"

constexpr int kWarps = 4;      // `_LIST_WARPS` in `latents.py`.
constexpr int kListTile = 64;  // `KEY_TILE` there.
constexpr int kBatch = 16;     // The entries that a lane reads at a time.

struct ListArguments {
  const int* indices;  // (lists, count): the first row of each block, or a negative number.
  const int* lengths;  // The rows of each block, or null if a block is one row.
  const u8* key_mask;  // Contiguous (batch, m), or null.
  int* rows;           // (lists, capacity).
  int* counts;         // How many rows each list has.
  int lists, lists_per_batch, count, block, capacity, m;
};

// The row that an entry of a selection stands for, or -1. Each block has `args.block` entries.
DEVICE int row_at(const ListArguments& args, int list, int entry) {
  if (entry >= args.count * args.block) return -1;
  if (!args.lengths) return args.indices[i64(list) * args.count + entry];
  const i64 at = i64(list) * args.count + entry / args.block;
  if (entry % args.block >= args.lengths[at]) return -1;
  const int row = args.indices[at] + entry % args.block, batch = list / args.lists_per_batch;
  return !args.key_mask || args.key_mask[i64(batch) * args.m + row] ? row : -1;
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    list_rows(const __grid_constant__ ListArguments args) {
  const int list = blockIdx.x * kWarps + threadIdx.x / 32;
  if (list >= args.lists) return;
  int* rows = args.rows + i64(list) * args.capacity;
  int count = 0;
  for (int first = 0; first < args.count * args.block; first += 32 * kBatch) {
    int batch[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) batch[i] = row_at(args, list, first + 32 * i + lane());
    UNROLL for (int row : batch) {
      const u32 kept = __ballot_sync(kAllLanes, row >= 0);
      if (row >= 0) rows[count + __popc(kept & (1u << lane()) - 1)] = row;
      count += __popc(kept);
    }
  }
  const int end = max(ceil_div(count, kListTile), 1) * kListTile;
  for (int at = count + lane(); at < end; at += 32) rows[at] = -1;
  if (lane() == 0) args.counts[list] = count;
}
