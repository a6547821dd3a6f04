// The backward step at the largest head sizes, where a warpgroup's registers hold only one
// gradient. Three consumers work in a chain on the same 64 keys: the first forms P and dV, the
// second dS and dK, and the third dQ.
//
// So few keys add to dQ too often for the L2 cache. With SHARES_DS, a pair of blocks halves that:
// each sends its dS to the other, and forms half of the columns of dQ for the keys of both. The
// rest of its own keys' columns stay in the first consumer's registers.
#include "backward.cuh"

static_assert(ROWS == 64);

static_assert(!SHARES_DS || (CLUSTER == 2 && DS_STAGES == 1));

using HeldKeyTile = Tile<ROWS, PADDED_D / 2>;

// The first of the panels of dQ that this block forms.
DEVICE int first_panel() { return SHARES_DS ? KeyTile::kPanels * ptx::cluster_rank() : 0; }

struct Shared : Buffers {
  union {
    Handover handover;
    HeldKeyTile held_keys;  // They are in registers before an item's first iteration.
  };

  DEVICE void load_keys(const Inputs& inputs, const BackwardItem& item, u32 use) {
    if (!SHARES_DS) return Buffers::load_keys(inputs, item, use);
    u64& full = key_pipe.expect(use, sizeof(KeyTile) + sizeof(HeldKeyTile) + sizeof(ValueTile));
    const auto load = [&](auto& tile, int row, int column, int key) {
      tile.load_part(row, column, inputs.k, full, item.batch, key, item.kv_head);
    };
    const int column = 64 * first_panel();
    load(k, 0, column, item.first_key);
    load(held_keys, 0, column ^ PADDED_D / 2, item.first_key);
    v.load(inputs.v, full, item.batch, item.first_key, item.kv_head);
    load(k, ROWS, column, item.first_key ^ ROWS);
  }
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

using HeldKeys = HeldRows<HeldKeyTile, SHARES_DS ? PADDED_D / 2 : 0>;

DEVICE void start_scores(Scores& s, const HeldKeys& held, Shared& shared, u32 use) {
  if (!SHARES_DS) return start_scores(s, 0, shared, use);
  const auto& q = shared.queries[use].q;
  issue_a_bt<PADDED_D / 2>(s, held, q.at(0, first_panel() ^ KeyTile::kPanels));
  const auto keys = shared.k.at();
  const auto queries = q.at(0, first_panel());
  UNROLL for (int i = 0; 16 * i < PADDED_D / 2; ++i) {
    ptx::wgmma<false>(s, keys.columns(i), queries.columns(i), true);
  }
  ptx::wgmma_commit();
}

DEVICE void value_gradients(const BackwardArguments& args, Shared& shared) {
  float dv[PADDED_DV / 2] = {};
  u32 use = 0;
  const auto fold = [&](const Edges& edges, const HeldKeys& held, int query) {
    Scores s;
    PackedScores p;
    shared.query_pipe.wait_full(use);
    start_scores(s, held, shared, use);
    finish(s);
    apply_softcap(s, args.inputs);
    edges.hide(s, query, 0, args.inputs, shared.statistics[use][0]);
    shared.handover_pipe.wait_empty(use);
    shared.handover.form(s, args.inputs, shared.statistics[use][0]);
    shared.handover.give(p, s);
    shared.handover_pipe.mark_full(use);
    add_a_b(dv, p, shared.queries[use].dout);
    finish(dv);
    shared.query_pipe.mark_empty(use++);
  };
  const auto sum = [&](const BackwardItem& item) {
    const Edges edges(args, shared.visible, item, 0);
    const HeldKeys held(shared.held_keys, 0);
    if (SHARES_DS) ptx::named_sync(1, kWarpgroup);  // The handover overwrites other warps' keys.
    item.for_each_iteration(args, [&](int query, int) { fold(edges, held, query); });
    if (SHARES_DS) ptx::fence_async();  // TMA overwrites the handover.
  };
  consume(shared, sum, [&](const BackwardItem& item) {
    write_gradients<DV>(args.dv, dv, 1, args, item, 0);
    UNROLL for (float& x : dv) x = 0;
  });
}

// Each warp sends its 16 keys to the other block, and expects as many from there.
DEVICE void publish_ds(Shared& shared, u32 use) {
  ptx::fence_async();
  if (!SHARES_DS) return shared.ds_pipe.mark_full(use);
  const int row = uniform(threadIdx.x % kWarpgroup / 32 * 16);
  auto& rows = shared.ds[use].panels[0];
  constexpr u32 kBytes = 16 * sizeof(rows[0]);
  u64& full = shared.ds_pipe.full[0];
  __syncwarp();
  if (!ptx::elect()) return;
  ptx::bulk_send(ptx::cluster_rank() ^ 1, rows[kDqKeys - ROWS + row], rows[row], kBytes, full);
  ptx::mbarrier_expect(full, kBytes);
}

DEVICE void key_gradients(const BackwardArguments& args, Shared& shared) {
  float dk[PADDED_D / 2] = {};
  u32 use = 0;
  const auto fold = [&](int place) {
    Scores dp;
    PackedScores ds;
    shared.query_pipe.wait_full(use);
    start_dp(dp, Values(shared.v, 0), shared, use);
    finish(dp);
    shared.handover_pipe.wait_full(use);
    const SumsPlace to = sums_place(args, shared, use, place);
    shared.handover.take(ds, dp, args.inputs, shared.statistics[use][0], to);
    shared.handover_pipe.mark_empty(use);
    shared.ds_pipe.wait_empty(use);
    shared.ds[use].store(0, ds);
    add_a_b(dk, ds, shared.queries[use].q);
    publish_ds(shared, use);
    finish(dk);
    shared.query_pipe.mark_empty(use++);
  };
  const auto sum = [&](const BackwardItem& item) {
    item.for_each_iteration(args,
                            [&](int query, int head) { fold(item.place(args, query, head)); });
  };
  consume(shared, sum, [&](const BackwardItem& item) {
    write_gradients<D>(args.dk, dk, args.scale, args, item, 0);
    UNROLL for (float& x : dk) x = 0;
  });
  shared.ds_pipe.drain(use);
}

DEVICE void query_gradients(const BackwardArguments& args, Shared& shared) {
  constexpr int kOwnPanels = SHARES_DS ? KeyTile::kPanels : kPanels;
  u32 use = 0;
  const auto fold = [&](int place) {
    shared.ds_pipe.wait_full(use);
    bool is_first;
    UNROLL for (int panel = 0; panel < kOwnPanels; ++panel) {
      float dq[32], row_sums[4];
      const bool sums_rows = !SOFTCAP && panel == 0;
      start_at_b<kDqKeys>(dq, shared.ds[use].at(), shared.k.at(0, panel));
      if (sums_rows) start_at_b<ROWS>(row_sums, shared.ds[use].at(), shared.ones.at());
      finish(dq);
      if (sums_rows) ptx::pin(row_sums);
      if (panel == 0) is_first = pass_gate(shared, use);
      if (sums_rows) add_row_sums(row_sums, args, place);
      if (panel == kOwnPanels - 1) shared.ds_pipe.mark_empty(use);
      write_dq<8>(dq, args, place, 8 * (first_panel() + panel), is_first);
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

// The first consumer gets the rest. It needs more if it holds keys.
constexpr int kProducerRegisters = SHARES_DS && SOFTCAP ? 24 : 32;
constexpr int kKeyRegisters = SHARES_DS ? 192 : 208, kQueryRegisters = 64;

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(4 * kWarpgroup, 1)
    fold_queries(const __grid_constant__ BackwardArguments args) {
  note_centres<4>(args.centres);
  Shared& shared = shared_memory<Shared>();
  // With the loop of `Ones::fill`, ptxas spills registers.
  if (is_first_warp()) shared.ones.pairs[lane()] = kTwoOnes;
  ptx::fence_async();
  if (threadIdx.x == 0) {
    shared.key_pipe.init(1, 12);
    shared.query_pipe.init(1, 8);
    shared.handover_pipe.init(4, 4);
    shared.ds_pipe.init(4, 4);
    shared.gate.init(1, 4);
    shared.queue.init(12 + kGatekeepers);
    shared.mailbox.pipe.init(1, 1);
  }
  sync_cluster();

  const int role = warpgroup();
  if (role == 0) {
    ptx::shrink_registers<kProducerRegisters>();
    assist(args, shared);
  } else if (role == 1) {
    ptx::grow_registers<512 - kProducerRegisters - kKeyRegisters - kQueryRegisters>();
    value_gradients(args, shared);
  } else if (role == 2) {
    ptx::grow_registers<kKeyRegisters>();
    key_gradients(args, shared);
  } else {
    ptx::shrink_registers<kQueryRegisters>();
    query_gradients(args, shared);
  }
}
