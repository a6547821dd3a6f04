// The forward step. A persistent block has TEAMS teams, each of which draws its own tiles of
// queries, so that one team's softmax and barriers run under another's products. Each of a team's
// WARPGROUPS holds SLABS slabs of 64 queries, and the keys stream past KEY_TILE at a time.
#include "online_softmax.cuh"

constexpr int kTeamThreads = WARPGROUPS * kWarpgroup, kRows = 64 * SLABS * WARPGROUPS;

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

struct TeamMemory {
  union {
    KeyBuffers keys;
    u8 bytes[kQueriesAt + sizeof(QueryTile)];
  };
  VisibleRows<kRows> visible;
  Stages<Work, 2> works;

  DEVICE QueryTile& queries() { return *reinterpret_cast<QueryTile*>(bytes + kQueriesAt); }
};

struct Team {
  const ForwardArguments& args;
  TeamMemory& shared;
  const int me;

  DEVICE void run() {
    const Inputs& inputs = args.inputs;
    for (u32 taken = 0;; ++taken) {
      if (threadIdx.x % kTeamThreads == 0) {
        shared.works[taken] = find_work<kRows>(inputs, draw(inputs), inputs.n, inputs.heads);
      }
      finish_loads();
      const Work& work = shared.works[taken];
      if (!work.exists()) return;
      if (work.is_empty() && args.carry == args.out) continue;  // The output is already right.

      Output o[SLABS] = {};
      OnlineSoftmax softmax[SLABS];
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        if (args.carry) slab_of(work, slab).prefetch_carry(args);
      }
      if (!work.is_empty()) attend(work, softmax, o);
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        const QuerySlab queries = slab_of(work, slab);
        queries.merge(args, softmax[slab], o[slab]);
        queries.store(args, o[slab]);
      }
    }
  }

  // After this, the team's loads have landed, and it has stopped reading what it read before.
  DEVICE void finish_loads() const {
    ptx::finish_copies();
    ptx::named_sync(1 + me, kTeamThreads);
  }

  DEVICE int row(int slab) const {
    return 64 * (threadIdx.x % kTeamThreads / kWarpgroup * SLABS + slab);
  }

  DEVICE QuerySlab slab_of(const Work& work, int slab) const {
    return {work.batch, work.first + row(slab), work.head};
  }

  // Loads Q, and notes which keys its rows see.
  DEVICE Queries take_queries(const Work& work) {
    const Inputs& inputs = args.inputs;
    const SourceRows source(inputs.q, work.batch, work.head, inputs.n);
    shared.queries().start_load<kTeamThreads>(source, work.first);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      shared.visible.keep(row(slab), Visible(inputs, work.batch, work.first + row(slab), inputs.n));
    }
    finish_loads();
    const Queries q(shared.queries(), row(0));
    finish_loads();
    return q;
  }

  DEVICE void attend(const Work work, OnlineSoftmax (&softmax)[SLABS], Output (&o)[SLABS]) {
    const Inputs& inputs = args.inputs;
    const int kv_head = u32(work.head) / inputs.group, count = count_tiles(work);
    const InnerTiles inner = inner_tiles(work);
    const SourceRows k(inputs.k, work.batch, kv_head, inputs.m);
    const SourceRows v(inputs.v, work.batch, kv_head, inputs.m);
    KeyBuffers& keys = shared.keys;
    const auto start_loads = [&](int tile) {
      keys.k[tile].start_load<kTeamThreads>(k, first_key(work, tile));
      keys.v[tile].start_load<kTeamThreads>(v, first_key(work, tile));
    };

    const Queries q = take_queries(work);
    start_loads(0);
    NO_UNROLL for (int tile = 0; tile < count; ++tile) {
      const MaskedKeys masked(inputs, work.batch, first_key(work, tile));
      finish_loads();
      start_loads(tile + 1);  // The last of these is never used, but it spares a branch.

      Weights p[SLABS];
      const bool is_inner = tile && inner.begin <= tile && tile < inner.end && !masked.any();
      if (!is_inner || !try_without_rescale(p, q, keys.k[tile], softmax)) {
        Scores s[SLABS];
        form_scores(s, q, keys.k[tile]);
        if (!is_inner) hide(s, first_key(work, tile), masked);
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

extern "C" __global__ void __launch_bounds__(TEAMS* kTeamThreads, 1)
    fold_keys(const __grid_constant__ ForwardArguments args) {
  const int me = uniform(threadIdx.x / kTeamThreads);
  Team{args, shared_memory<TeamMemory[TEAMS]>()[me], me}.run();
}
