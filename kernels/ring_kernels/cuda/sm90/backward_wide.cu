// The backward step at the largest head sizes, where a warpgroup's registers hold only one
// gradient. Three consumers work in a chain on the same 64 keys: the first forms P and dV, the
// second dS and dK, and the third dQ.
#include "backward.cuh"

static_assert(ROWS == 64);

struct Shared : Buffers {
  float4 slopes[kQueryTile / 8][kWarpgroup];
  Pipe<1> slope_pipe;
};

// The loop of each consumer: `sum(item)` for an item that has iterations, and then `end(item)`.
template <class Sum, class End>
DEVICE void consume(Shared& shared, Sum sum, End end) {
  for (u32 taken = 0, key_use = 0; shared.queue.front(taken).exists(); ++taken) {
    if (const BackwardItem item = shared.queue.front(taken); item.tiles) {
      shared.key_pipe.wait_full(key_use);
      sum(item);
      shared.key_pipe.mark_empty(key_use++);
    }
    end(shared.queue.pop(taken));
  }
}

// d += a b in two halves. With four warpgroups, ptxas allows an instruction at most 128 registers.
template <int kColumns>
DEVICE void add_a_b(float (&d)[kColumns / 2], const PackedScores& a,
                    const Tile<kQueryTile, kColumns>& b) {
  start_add_a_b((float (&)[64])d[0], a, b.at());
  if constexpr (kColumns > 128) start_add_a_b((float (&)[kColumns / 2 - 64]) d[64], a, b.at(0, 2));
}

DEVICE void value_gradients(const BackwardArguments& args, Shared& shared) {
  float dv[PADDED_DV / 2] = {};
  u32 use = 0;
  const auto fold = [&](const Edges& edges, int query) {
    Scores s, slope;
    PackedScores p;
    shared.query_pipe.wait_full(use);
    start_scores(s, 0, shared, use);
    finish(s);
    apply_softcap(s, args.inputs);
    edges.hide(s, query, 0);
    shared.slope_pipe.wait_empty(use);
    probabilities(s, slope, args.inputs, shared.statistics[use][0]);
    pack(p, s);
    UNROLL for (int i = 0; i < kQueryTile / 2; i += 4) {
      shared.slopes[i / 4][threadIdx.x % kWarpgroup] = {slope[i], slope[i + 1], slope[i + 2],
                                                        slope[i + 3]};
    }
    shared.slope_pipe.mark_full(use);
    add_a_b(dv, p, shared.queries[use].dout);
    finish(dv);
    shared.query_pipe.mark_empty(use++);
  };
  const auto sum = [&](const BackwardItem& item) {
    const Edges edges(args.inputs, shared.visible, item, 0);
    item.for_each_iteration(args, [&](int query, int) { fold(edges, query); });
  };
  consume(shared, sum, [&](const BackwardItem& item) {
    write_gradients<DV>(args.dv, dv, 1, args, item, 0);
    UNROLL for (float& x : dv) x = 0;
  });
}

DEVICE void key_gradients(const BackwardArguments& args, Shared& shared) {
  float dk[PADDED_D / 2] = {};
  u32 use = 0;
  const auto fold = [&](int, int) {
    Scores dp, slope;
    PackedScores ds;
    shared.query_pipe.wait_full(use);
    start_dp(dp, Values(shared.v, 0), shared, use);
    finish(dp);
    shared.slope_pipe.wait_full(use);
    UNROLL for (int i = 0; i < kQueryTile / 2; i += 4)
        unpack(slope + i, shared.slopes[i / 4][threadIdx.x % kWarpgroup]);
    score_gradients(dp, slope, shared.statistics[use][0]);
    pack(ds, dp);
    shared.slope_pipe.mark_empty(use);
    shared.ds_pipe.wait_empty(use);
    shared.ds[use].store(0, ds);
    add_a_b(dk, ds, shared.queries[use].q);
    ptx::fence_async();
    shared.ds_pipe.mark_full(use);
    finish(dk);
    shared.query_pipe.mark_empty(use++);
  };
  const auto sum = [&](const BackwardItem& item) { item.for_each_iteration(args, fold); };
  consume(shared, sum, [&](const BackwardItem& item) {
    write_gradients<D>(args.dk, dk, args.scale, args, item, 0);
    UNROLL for (float& x : dk) x = 0;
  });
}

DEVICE void query_gradients(const BackwardArguments& args, Shared& shared) {
  u32 use = 0;
  const auto fold = [&](int place) {
    shared.ds_pipe.wait_full(use);
    bool is_first;
    UNROLL for (int panel = 0; 64 * panel < D; ++panel) {
      float dq[32];
      start_at_b<ROWS>(dq, shared.ds[use].at(), shared.k.at(0, panel));
      finish(dq);
      if (64 * (panel + 1) >= D) shared.ds_pipe.mark_empty(use);
      if (panel == 0) is_first = pass_gate(shared, use);
      write_dq<8>(dq, args, place, 8 * panel, is_first);
    }
    leave_gate(shared, use);
    ++use;
  };
  const auto sum = [&](const BackwardItem& item) {
    item.for_each_iteration(args,
                            [&](int query, int head) { fold(item.place(args, query, head)); });
  };
  consume(shared, sum, [](const BackwardItem&) {});
}

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(4 * kWarpgroup, 1)
    fold_queries(const __grid_constant__ BackwardArguments args) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.key_pipe.init(1, 12);
    shared.query_pipe.init(1, 8);
    shared.slope_pipe.init(4, 4);
    shared.ds_pipe.init(4, 4);
    shared.gate.init(1, 4);
    shared.queue.init(12 + kGatekeepers);
    shared.mailbox.pipe.init(1, 1);
  }
  sync_cluster();

  const int role = warpgroup();
  if (role == 0) {
    ptx::shrink_registers<32>();
    assist(args, shared);
  } else if (role == 3) {
    ptx::shrink_registers<64>();
    query_gradients(args, shared);
  } else {
    ptx::grow_registers<208>();
    if (role == 1) {
      value_gradients(args, shared);
    } else {
      key_gradients(args, shared);
    }
  }
}
