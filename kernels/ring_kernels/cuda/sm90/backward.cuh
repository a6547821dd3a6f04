// What Hopper's two backward kernels share. One thread loads, and consumer warpgroups take the
// turns. Of the scores only dS visits shared memory, for dQ.
#pragma once

#include "queue.cuh"
#include "sweep.cuh"

static_assert(TURN == kQueryTile);

// A consumer has the 64 keys from its first row of each 128.
using Edges = KeyEdges<128>;
using KeyTile = Tile<ROWS, PADDED_D>;
using ValueTile = Tile<ROWS, PADDED_DV>;

struct Queries {
  Tile<kQueryTile, PADDED_D> q;
  Tile<kQueryTile, PADDED_DV> dout;
};

struct Buffers {
  KeyTile k;
  ValueTile v;
  Stages<Queries, STAGES> queries;
  Stages<Tile<ROWS, kQueryTile>, 2> ds;
  Stages<Statistics, STAGES> statistics;
  VisibleRows<ROWS> visible;
  Pipe<1> key_pipe;
  Pipe<STAGES> query_pipe;
  Pipe<2> ds_pipe;
  Queue<Sweep> queue;
};

// ---- The producer

DEVICE void produce(const BackwardArguments& args, Buffers& shared) {
  const Inputs& inputs = args.inputs;
  for (u32 taken = 0, key_use = 0, use = 0;; ++taken) {
    const Sweep& sweep = shared.queue.push(taken, take_sweep(args));
    if (!sweep.exists()) return;
    if (!sweep.tiles) continue;

    KeyTile::prefetch(inputs.k, sweep.batch, sweep.first_key, sweep.kv_head);
    ValueTile::prefetch(inputs.v, sweep.batch, sweep.first_key, sweep.kv_head);
    const u32 first_use = use;
    sweep.for_each_turn(args, [&](int query, int head) {
      u64& full = shared.query_pipe.expect(use, sizeof(Queries) + sizeof(Statistics));
      shared.queries[use].q.load(inputs.q, full, sweep.batch, query, head);
      shared.queries[use].dout.load(args.dout, full, sweep.batch, query, head);
      const i64 row = i64(sweep.place(args, query, head)) * kQueryTile;
      ptx::bulk_load(&shared.statistics[use], args.statistics + row, sizeof(Statistics), full);
      if (use++ != first_use) return;

      // The previous keys are in use until their last turn ends, so the first queries went ahead.
      u64& keys_full = shared.key_pipe.expect(key_use++, sizeof(KeyTile) + sizeof(ValueTile));
      shared.k.load(inputs.k, keys_full, sweep.batch, sweep.first_key, sweep.kv_head);
      shared.v.load(inputs.v, keys_full, sweep.batch, sweep.first_key, sweep.kv_head);
    });
  }
}

// ---- The consumers' steps

template <int kDepth, class A, class B>
DEVICE void start_shifted(Scores& d, A a, B b, const Statistics& by_query, int which) {
  if (!kShiftInProducts) return start_a_bt<kDepth>(d, a, b);
  start_a_bt_plus<kDepth>(d, a, b, by_query.queries, which);
}

// The scores and dP of the 64 keys from `row`. With `kShiftInProducts`, each query's shift is
// already taken off the one, and its delta off the other.
DEVICE void start_scores(Scores& s, Buffers& shared, u32 use, int row) {
  start_shifted<D>(s, shared.k.at(row), shared.queries[use].q.at(), shared.statistics[use], 0);
}

DEVICE void start_dp(Scores& dp, Buffers& shared, u32 use, int row) {
  start_shifted<DV>(dp, shared.v.at(row), shared.queries[use].dout.at(), shared.statistics[use], 1);
}

// A turn's dQ comes in panels of 64 columns.
constexpr int kDqPanels = KeyTile::kPanels;
using DqPanel = float[32];

DEVICE void start_dq(DqPanel& dq, Buffers& shared, u32 use, u32 panel) {
  start_at_b<ROWS>(dq, shared.ds[use].at(), shared.k.at(0, panel));
}

DEVICE void add_dq(const DqPanel& dq, const BackwardArguments& args, int place, u32 panel) {
  const int first = 8 * panel;
  float4* sums = args.dq + (i64(place) * kDqRuns + first) * kWarpgroup + threadIdx.x % kWarpgroup;
  UNROLL for (int i = 0; i < 8; ++i) {
    if (D == PADDED_D || first + i < kDqRuns) ptx::add(sums + i * kWarpgroup, dq + 4 * i);
  }
}
