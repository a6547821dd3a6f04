// What Hopper's two backward kernels share. One thread loads, and consumer warpgroups take the
// iterations. Of the scores only dS visits shared memory, for dQ.
//
// With CLUSTER = 2, a pair of blocks takes neighbouring tiles of keys past the same queries. One
// loads Q for both, and the other dO.
#pragma once

#include "gradients.cuh"
#include "queue.cuh"

// A consumer forms dP and dS of a tile of queries in this many parts, if its registers are few.
constexpr int kParts = kQueryTile / COLUMNS;

// A consumer has the 64 keys from its first row of each 128.
using Edges = KeyEdges<128>;
// With SHARES_DS, the blocks of a pair swap their dS, and each forms half of the columns of dQ. So
// each has those columns of the keys of both, its own first.
constexpr int kDqKeys = SHARES_DS ? 2 * ROWS : ROWS;
using KeyTile = Tile<kDqKeys, SHARES_DS ? PADDED_D / 2 : PADDED_D>;
// The columns of K that each of its panels is used for. At 80 and 96, that splits dQ evenly.
constexpr int kKeyPanel = PADDED_D % 64 ? 48 : 64;
using ValueTile = Tile<ROWS, PADDED_DV>;
using Values = HeldRows<ValueTile, HELD>;

struct Queries {
  Tile<kQueryTile, PADDED_D> q;
  Tile<kQueryTile, PADDED_DV> dout;
};

// A pair would write each tile of dQ twice in an iteration.
static_assert(CLUSTER == 1 || !kGated);

constexpr int kGates = kOrdered ? 3 : 2;  // The iterations that may wait to write dQ at one time.

// A tile of dQ that only one work item of the whole pass reaches. It needs no fp32 sums, so with
// ROUNDS_DQ that item writes it to the final dQ.
struct alignas(16) LoneTile {
  int batch;  // Negative if the tile needs its fp32 sums after all.
  int query, head;

  DEVICE bool exists() const { return batch >= 0; }
};

// An operand whose product with dS sums its rows.
template <int kBytes>
struct alignas(128) Ones {
  u32 pairs[kBytes / 4];

  // The block's threads call this before they first meet.
  DEVICE void fill() {
    for (int i = threadIdx.x; i < kBytes / 4; i += blockDim.x) pairs[i] = kTwoOnes;
    ptx::fence_async();
  }

  // As eight columns of their own. Without strides, a descriptor reads 128 bytes again and again.
  struct Operand {
    u32 start;
    DEVICE u64 rows(int) const { return start; }
  };
  DEVICE Operand at() const { return {descriptor_address(pairs)}; }
};

struct Buffers {
  KeyTile k;
  ValueTile v;
  Stages<Queries, STAGES> queries;
  Stages<Tile<kDqKeys, kQueryTile>, DS_STAGES> ds;
  Stages<Statistics[kParts], STAGES> statistics;
  Ones<128> ones;
  VisibleRows<ROWS> visible;
  Pipe<1> handover_pipe;  // Only the kernel for wide heads uses it.
  Pipe<1> key_pipe;
  Pipe<STAGES, CLUSTER> query_pipe;
  Pipe<DS_STAGES, kDqKeys / ROWS> ds_pipe;
  Pipe<kGates> gate;  // With `kGated`: full when an iteration may write dQ, and empty when it has.
  Stages<int, kGates> is_first;  // Whether it is the first to, and so stores and does not add.
  Mailbox mailbox;
  Queue<BackwardItem> queue;
  Stages<LoneTile, kGates> lone;  // With ROUNDS_DQ: whether a gate's iteration has a lone tile.

  DEVICE void load_keys(const Inputs& inputs, const BackwardItem& item, u32 use) {
    u64& full = key_pipe.expect(use, sizeof(KeyTile) + sizeof(ValueTile));
    UNROLL for (int i = 0; i < KeyTile::kPanels; ++i) {
      ptx::tma_load(k.panels[i], inputs.k, full, kKeyPanel * i, item.first_key, item.kv_head,
                    item.batch);
    }
    v.load(inputs.v, full, item.batch, item.first_key, item.kv_head);
  }
};

constexpr int kGatekeepers = kGated ? kGates : 0;

// ---- The producer

template <class Shared>
DEVICE void produce(const BackwardArguments& args, Shared& shared) {
  const Inputs& inputs = args.inputs;
  for (u32 taken = 0, key_use = 0, use = 0;; ++taken) {
    BackwardItem found = find_backward_item(args, shared.mailbox.draw_shared(inputs, taken));
    if (CLUSTER > 1) found.first_key += ROWS * ptx::cluster_rank();
    const BackwardItem& item = shared.queue.push(taken, found);
    if (!item.exists()) return shared.query_pipe.drain(use);
    if (!item.tiles) continue;

    Tile<ROWS, PADDED_D>::prefetch(inputs.k, item.batch, item.first_key, item.kv_head);
    ValueTile::prefetch(inputs.v, item.batch, item.first_key, item.kv_head);
    const u32 first_use = use;
    item.for_each_iteration(args, [&](int query, int head) {
      u64& full = shared.query_pipe.expect(use, sizeof(Queries) + kParts * sizeof(Statistics));
      shared.queries[use].q.load_by(0, inputs.q, full, item.batch, query, head);
      shared.queries[use].dout.load_by(1, args.dout, full, item.batch, query, head);
      const i64 row = i64(item.place(args, query, head)) * kQueryTile;
      ptx::bulk_load(&shared.statistics[use], args.statistics + row, kParts * sizeof(Statistics),
                     full);
      if (use++ != first_use) return;

      // The previous keys are in use until their last iteration ends, so the first queries go
      // ahead.
      shared.load_keys(inputs, item, key_use++);
    });
  }
}

// ---- The gatekeepers

// The end of the earlier keys' queries, and the start of the later keys' queries.
// A form reads only the bounds that it uses.
struct Neighbours {
  int previous_end = 0, next_begin;

  DEVICE Neighbours(const BackwardArguments& args, const BackwardItem& item)
      : next_begin(args.padded_n) {
    const Inputs& inputs = args.inputs;
    const int *starts = inputs.ranges + item.batch * inputs.band_stride, *ends = starts + inputs.m;
    const int previous_key = item.first_key - 1, next_key = item.first_key + ROWS;
    if ((kOrdered || ROUNDS_DQ) && item.first_key) previous_end = uniform(ends[previous_key]);
    if (ROUNDS_DQ && next_key < inputs.m) next_begin = uniform(starts[next_key]);
  }
};

// These two wait until an iteration may write the tile of dQ that has `stamp`. They return whether
// it is the first to.

// The iteration follows that of the tile of keys before, whose stamp is `previous`. This cannot
// deadlock, however few blocks run: the host lists each head's tiles of keys in rising order, so an
// item waits only for one that a running block has already drawn.
DEVICE bool wait_for_order(const int* stamp, bool has_previous, int previous) {
  int found = ptx::load_acquire(stamp);
  while (has_previous && found != previous) found = ptx::load_acquire(stamp);
  return found == 0;
}

// The first iteration to arrive claims the tile, and the others wait until it has stored. The
// block's earlier iterations must have passed their gates, so that a claim's holder never waits for
// another's.
DEVICE bool claim_or_wait(int* stamp) {
  int found = ptx::load_acquire(stamp);
  if (found == 0) {
    if (uniform(lane() == 0 ? atomicCAS(stamp, 0, kClaimedStamp) : 0) == 0) return true;
    found = ptx::load_acquire(stamp);
  }
  while (found == kClaimedStamp) found = ptx::load_acquire(stamp);
  return false;
}

// These warps take the iterations in rotation. Each waits until its iteration may write dQ, lets
// the consumers write, and then tells the other blocks.
DEVICE void keep_gate(const BackwardArguments& args, Buffers& shared, int me) {
  for (u32 taken = 0, use = 0;; ++taken) {
    const BackwardItem item = shared.queue.pop(taken);
    if (!item.exists()) return;
    const Neighbours neighbours(args, item);
    const int mine = args.first_stamp + u32(item.first_key) / ROWS;
    item.for_each_iteration(args, [&](int query, int head) {
      if (use % kGates == me) {
        int* stamp = args.stamps + item.place(args, query, head);
        const bool has_previous = query < neighbours.previous_end;
        const bool has_next = query + kQueryTile > neighbours.next_begin;
        const bool is_lone = ROUNDS_DQ && args.rounded_dq && !has_previous && !has_next;
        if (!kOrdered && use) shared.gate.wait_full(use - 1);
        const bool is_first = kOrdered ? wait_for_order(stamp, has_previous, mine - 1)
                                       : !is_lone && claim_or_wait(stamp);
        shared.is_first[use] = is_first;
        if (ROUNDS_DQ) shared.lone[use] = {is_lone ? item.batch : -1, query, head};
        shared.gate.mark_full(use);
        if (is_lone) *stamp = kRoundedStamp;
        shared.gate.wait_empty(use + kGates);
        if ((kOrdered || is_first) && ptx::elect()) ptx::store_release(stamp, mine);
      }
      ++use;
    });
  }
}

// What the warps of the first warpgroup do.
template <class Shared>
DEVICE void assist(const BackwardArguments& args, Shared& shared) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 0) {
    if (ptx::elect()) produce(args, shared);
  } else if (warp <= kGatekeepers) {
    keep_gate(args, shared, warp - 1);
  }
}

// ---- The consumers' steps

// The scores of 64 keys in the iteration `use`, or a part of their dP. With `kShiftInProducts`,
// each query's shift is already taken off the one, and its delta off the other.
template <int kDepth, int kCount, class A, class B>
DEVICE void start_shifted(float (&d)[kCount], const A& a, B b, const Statistics& by_query,
                          int which) {
  if constexpr (kShiftInProducts) {
    start_a_bt_plus<kDepth>(d, a, b, by_query.queries, which);
  } else {
    start_a_bt<kDepth>(d, a, b);
  }
}

// 64 keys as the first operand of a product.
struct KeyRows {
  KeyTile::Operand keys;

  DEVICE u64 columns(int slice) const {
    constexpr int kSlices = kKeyPanel / 16;
    return keys.columns(slice / kSlices * 4 + slice % kSlices);
  }
};

DEVICE void start_scores(float (&s)[kQueryTile / 2], int row, Buffers& shared, u32 use) {
  const auto q = shared.queries[use].q.at();
  start_shifted<D>(s, KeyRows{shared.k.at(row)}, q, shared.statistics[use][0], 0);
}

DEVICE void start_dp(Scores& dp, const Values& v, Buffers& shared, u32 use, int part = 0) {
  const auto dout = shared.queries[use].dout.at(COLUMNS * part);
  start_shifted<DV>(dp, v, dout, shared.statistics[use][part], 1);
}

// Waits until the iteration `use` may write dQ. Returns whether it is the first to.
DEVICE bool pass_gate(Buffers& shared, u32 use) {
  if (kGated) shared.gate.wait_full(use);
  return kGated && shared.is_first[use];
}

// Where a consumer's warp adds the `RowSums` of the iteration `use` under a softcap. That is before
// its dQ, so an ordered kernel must wait for the gate here already.
DEVICE SumsPlace sums_place(const BackwardArguments& args, Buffers& shared, u32 use, int place,
                            int part = 0) {
  if (SOFTCAP && kOrdered) shared.gate.wait_full(use);
  return {args.row_sums + i64(place) * kSumSlots + threadIdx.x / 32 % kSumSlots, COLUMNS * part};
}

DEVICE void add_row_sums(const float* sums, const BackwardArguments& args, int place,
                         int slot = 0) {
  RowSums& to = args.row_sums[i64(place) * kSumSlots + slot % kSumSlots];
  to.add(threadIdx.x % kWarpgroup / 32 * 16, sums);
}

DEVICE void leave_gate(Buffers& shared, u32 use) {
  if (kGated) shared.gate.mark_empty(use);
}

// The run `run` of eight columns, in the tile `place` of dQ. It has a float4 for each thread.
DEVICE float4* dq_sums(const BackwardArguments& args, int place, u32 run) {
  return args.dq + (i64(place) * kDqRuns + run) * kWarpgroup;
}

// Writes `kRuns` runs of eight columns, from the run `first` of the tile `place`.
template <int kRuns>
DEVICE void write_dq(const float* dq, const BackwardArguments& args, int place, u32 first,
                     bool is_first) {
  float4* sums = dq_sums(args, place, first) + threadIdx.x % kWarpgroup;
  UNROLL for (int i = 0; i < kRuns; ++i) {
    if ((D < PADDED_D || D % 32) && first + i >= kDqRuns) break;
    const float* x = dq + 4 * i;
    if (is_first) {
      sums[i * kWarpgroup] = {x[0], x[1], x[2], x[3]};
    } else {
      ptx::add(sums + i * kWarpgroup, x);
    }
  }
}
