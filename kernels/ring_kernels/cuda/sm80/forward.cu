// The forward step. A persistent block is WORKERS sets of warps, each of which draws its own tiles
// of queries, so that one worker's softmax and barriers run under another's products. Each of a
// worker's WARPGROUPS holds SLABS slabs of 64 queries, and the keys stream past KEY_TILE at a time.
#include "online_softmax.cuh"

constexpr int kWorkerThreads = WARPGROUPS * kWarpgroup, kRows = 64 * SLABS * WARPGROUPS;

using QueryTile = Tile<kRows, D, PADDED_D>;
using KeyTile = Tile<KEY_TILE, D, PADDED_D>;
using Queries = Slabs<QueryTile, SLABS, HELD>;

struct KeyBuffers {
  Stages<KeyTile, 2> k;
  Stages<Tile<KEY_TILE, DV, PADDED_DV>, 2> v;
};

// K and V take the place of those panels of Q that are wholly in registers.
constexpr int kHeldBytes = HELD / 64 * sizeof(QueryTile::panels[0]);
constexpr int kQueriesAt = sizeof(KeyBuffers) > kHeldBytes ? sizeof(KeyBuffers) - kHeldBytes : 0;

struct WorkerMemory {
  union {
    KeyBuffers keys;
    u8 bytes[kQueriesAt + sizeof(QueryTile)];
  };
  VisibleRows<kRows> visible;
  Stages<WorkItem, 2> items;

  DEVICE QueryTile& queries() { return *reinterpret_cast<QueryTile*>(bytes + kQueriesAt); }
};

struct Worker {
  const ForwardArguments& args;
  WorkerMemory& shared;
  const int me;

  DEVICE void run() {
    const Inputs& inputs = args.inputs;
    for (u32 taken = 0;; ++taken) {
      if (threadIdx.x % kWorkerThreads == 0) {
        shared.items[taken] = find_item<kRows>(inputs, draw(inputs), inputs.n, inputs.heads);
      }
      finish_loads();
      const WorkItem& item = shared.items[taken];
      if (!item.exists()) return;
      if (item.is_empty() && args.carry == args.out) continue;  // The output is already right.

      Output o[SLABS] = {};
      OnlineSoftmax softmax[SLABS];
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        if (args.carry) slab_of(item, slab).prefetch_carry(args);
      }
      if (!item.is_empty()) attend(item, softmax, o);
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        const QuerySlab queries = slab_of(item, slab);
        queries.merge(args, softmax[slab], o[slab]);
        queries.store(args, o[slab]);
      }
    }
  }

  // After this, the worker's loads have landed, and it has stopped reading what it read before.
  DEVICE void finish_loads() const {
    ptx::finish_copies();
    ptx::named_sync(1 + me, kWorkerThreads);
  }

  DEVICE int row(int slab) const {
    return 64 * (threadIdx.x % kWorkerThreads / kWarpgroup * SLABS + slab);
  }

  DEVICE QuerySlab slab_of(const WorkItem& item, int slab) const {
    return {item.batch, item.first + row(slab), item.head};
  }

  // Loads Q, and notes which keys its rows see.
  DEVICE Queries take_queries(const WorkItem& item) {
    const Inputs& inputs = args.inputs;
    const SourceRows source(inputs.q, item.batch, item.head, inputs.n);
    shared.queries().start_load<kWorkerThreads>(source, item.first);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      shared.visible.keep(row(slab), Visible(inputs, item.batch, item.first + row(slab), inputs.n));
    }
    finish_loads();
    const Queries q(shared.queries(), row(0));
    finish_loads();
    return q;
  }

  DEVICE void attend(const WorkItem item, OnlineSoftmax (&softmax)[SLABS], Output (&o)[SLABS]) {
    const Inputs& inputs = args.inputs;
    const int kv_head = u32(item.head) / inputs.group, count = count_tiles(item);
    const InnerTiles inner = inner_tiles(item);
    const SourceRows k(inputs.k, item.batch, kv_head, inputs.m);
    const SourceRows v(inputs.v, item.batch, kv_head, inputs.m);
    KeyBuffers& keys = shared.keys;
    const auto start_loads = [&](int tile) {
      keys.k[tile].start_load<kWorkerThreads>(k, first_key(item, tile));
      keys.v[tile].start_load<kWorkerThreads>(v, first_key(item, tile));
    };

    const Queries q = take_queries(item);
    start_loads(0);
    NO_UNROLL for (int tile = 0; tile < count; ++tile) {
      const MaskedKeys masked(inputs, item.batch, first_key(item, tile));
      finish_loads();
      start_loads(tile + 1);  // The last of these is never used, but it spares a branch.

      Weights p[SLABS];
      const bool is_inner = tile && inner.begin <= tile && tile < inner.end && !masked.any();
      if (!is_inner || !try_without_rescale(p, q, keys.k[tile], softmax)) {
        Scores s[SLABS];
        form_scores(s, q, keys.k[tile]);
        if (!is_inner) hide(s, first_key(item, tile), masked);
        absorb(p, s, softmax, o);
      }
      add_a_b(o, p, keys.v[tile]);
    }
  }

  DEVICE void form_scores(Scores (&s)[SLABS], const Queries& q, const KeyTile& k) const {
    set_a_bt(s, q, k);
    UNROLL for (Scores& scores : s) apply_softcap(scores, args.inputs);
  }

  // Inside the band, the old row max nearly always serves. There are no registers to keep the
  // scores for when it does not, so they are then formed again.
  DEVICE bool try_without_rescale(Weights (&p)[SLABS], const Queries& q, const KeyTile& k,
                                  OnlineSoftmax (&softmax)[SLABS]) const {
    Scores s[SLABS];
    form_scores(s, q, k);
    OnlineSoftmax tried[SLABS];
    bool served = true;
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      tried[slab] = softmax[slab];
      served &= tried[slab].try_absorb(p[slab], s[slab], args.inputs.logit_scale);
    }
    if (served) UNROLL for (int slab = 0; slab < SLABS; ++slab) softmax[slab] = tried[slab];
    return served;
  }

  DEVICE void hide(Scores (&s)[SLABS], int key, const MaskedKeys& masked) const {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      shared.visible.of(row(slab)).hide_outside(s[slab], key);
    }
    if (masked.any()) UNROLL for (Scores& scores : s) masked.hide(scores);
  }

  DEVICE void absorb(Weights (&p)[SLABS], Scores (&s)[SLABS], OnlineSoftmax (&softmax)[SLABS],
                     Output (&o)[SLABS]) const {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      softmax[slab].absorb(s[slab], args.inputs.logit_scale);
      pack(p[slab], s[slab]);
    }
    UNROLL for (int slab = 0; slab < SLABS; ++slab) softmax[slab].rescale(o[slab]);
  }
};

extern "C" __global__ void __launch_bounds__(WORKERS* kWorkerThreads, 1)
    fold_keys(const __grid_constant__ ForwardArguments args) {
  const int me = uniform(threadIdx.x / kWorkerThreads);
  Worker{args, shared_memory<WorkerMemory[WORKERS]>()[me], me}.run();
}
