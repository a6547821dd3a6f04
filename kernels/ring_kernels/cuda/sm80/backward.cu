// The backward step. A block's two warpgroups have the same keys, and each keeps one of their
// gradients in registers, so that a warp has twice the keys for each fetch of Q and dO:
// - The first forms P and dV, and one iteration late also dQ, since that needs every warp's dS.
// - The second holds V in registers, loads the queries, and forms dS, its row sums and dK.
// Warps with the same keys share a scheduler, so one's arithmetic runs under the other's products.
#include "gradients.cuh"

constexpr int kSlabs = ROWS / 64, kThreads = 2 * kWarpgroup;

using KeyTile = Tile<ROWS, D, PADDED_D>;
using ValueTile = Tile<ROWS, DV, PADDED_DV>;

// Where an iteration's queries lie in the sequence, and in the sums of dQ.
struct Place {
  int query, tile;
};

struct Queries {
  Tile<COLUMNS, D, PADDED_D> q;
  Tile<COLUMNS, DV, PADDED_DV> dout;
  Statistics statistics;
};

// An iteration's dS as 8 x 8 matrices, four for each 16 keys by 16 queries.
struct alignas(128) ScoreGradients {
  u32 pairs[ROWS / 16][COLUMNS / 16][4][32];

  // Transposing the whole square also swaps its second and third matrices.
  DEVICE void store(int slab, const PackedScores& ds) {
    UNROLL for (int i = 0; i < COLUMNS / 4; ++i) {
      pairs[4 * slab + warp_in_group()][i / 4][i % 2 * 2 + i / 2 % 2][lane()] = ds[i];
    }
  }

  // Queries by keys, as a first operand.
  DEVICE void fetch(u32* x, int query_slice, int key_slice) const {
    ptx::load_transposed(ptx::address(pairs[key_slice][query_slice]) + 16 * lane(), x);
  }
};

struct Shared {
  KeyTile k;
  Queries first_queries;
  union {
    ValueTile v;  // It is in registers before the first iteration.
    struct {
      Queries second_queries;
      Handover handovers[kSlabs];
      Stages<ScoreGradients, 2> ds;
    } later;  // NVRTC 12.6 finds no members in a struct without a name.
  };
  VisibleRows<ROWS> visible;
  Stages<BackwardItem, 2> items;
  Stages<Place, 4> places;  // Those of the next iteration, this one and the one before.

  DEVICE Queries& queries(u32 iteration) { return (&first_queries)[iteration % 2]; }
};

// After this, the block's loads have landed, and it has stopped reading what it read before.
DEVICE void finish_loads() {
  ptx::finish_copies();
  ptx::named_sync(1, kThreads);
}

// The two warps with the same keys meet here once the `Handover` is in shared memory. The writer
// could go on without waiting, but compute-sanitizer's racecheck loses track of `bar.arrive`.
DEVICE void pass_slopes() { ptx::named_sync(2 + warp_in_group(), 64); }

DEVICE int count_iterations(const BackwardArguments& args, const BackwardItem& item) {
  return item.tiles * args.heads_per_item * (kQueryTile / COLUMNS);
}

// ---- The first warpgroup

// An iteration's dQ. Each warp has a quarter of its columns.
class QueryGradients {
 public:
  DEVICE void form(Shared& shared, u32 iteration) {
    UNROLL for (int keys = 0; keys < ROWS / 16; ++keys) {
      u32 ds[COLUMNS / 16][4], k[4];
      UNROLL for (int i = 0; i < COLUMNS / 16; ++i) {
        shared.later.ds[iteration].fetch(ds[i], i, keys);
      }
      UNROLL for (int j = 0; j < kSlices; ++j) {
        shared.k.fetch_second(k, 16 * keys, kSlices * warp_in_group() + j);
        UNROLL for (int i = 0; i < COLUMNS / 16; ++i) add_square(dq[i] + 8 * j, ds[i], k);
      }
    }
  }

  DEVICE void add_to_sums(const BackwardArguments& args, Place place) const {
    const int first = 8 * kSlices * warp_in_group();
    float* sums = (float*)args.dq + (i64(place.tile) * 4 * kDqRuns + first) * kWarpgroup +
                  u32(place.query) % kQueryTile * 2 + lane();
    UNROLL for (int j = 0; j < 8 * kSlices; ++j) {
      if (D < PADDED_D && first + j >= 4 * kDqRuns) break;
      UNROLL for (int i = 0; i < COLUMNS / 16; ++i) {
        atomicAdd(sums + j * kWarpgroup + 32 * i, dq[i][j]);
      }
    }
  }

 private:
  static constexpr int kSlices = PADDED_D / 64;
  float dq[COLUMNS / 16][8 * kSlices] = {};
};

struct ValueGradients {
  static constexpr bool kDraws = false;
  const BackwardArguments& args;
  Shared& shared;
  float dv[kSlabs][PADDED_DV / 2] = {};

  DEVICE void sum(const BackwardItem& item) {
    const Inputs& inputs = args.inputs;
    shared.k.start_load({inputs.k, item.batch, item.kv_head, inputs.m}, item.first_key);
    const KeyEdges<64> edges(args, shared.visible, item, 0);
    const int iterations = uniform(count_iterations(args, item));
    finish_loads();
    const Slabs<KeyTile, kSlabs, HELD> k(shared.k, 0);

    const auto fold = [&](int iteration, bool has_late) {
      finish_loads();
      const Queries& queries = shared.queries(iteration);
      const int query = shared.places[iteration].query;
      Scores s[kSlabs];
      set_a_bt(s, k, queries.q);
      UNROLL for (Scores& scores : s) apply_softcap(scores, inputs);
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        edges.hide(s[slab], query, 64 * slab, inputs, queries.statistics);
      }

      PackedScores p[kSlabs];
      form_probabilities(s, queries.statistics);
      // The products for dQ run beside the exponentials. A softcap leaves no registers for that.
      if (SOFTCAP) hand_over(p, s);
      QueryGradients dq;
      if (has_late) dq.form(shared, iteration - 1);
      if (!SOFTCAP) hand_over(p, s);
      if (has_late) dq.add_to_sums(args, shared.places[iteration - 1]);
      add_a_b(dv, p, queries.dout);
    };
    fold(0, false);
    NO_UNROLL for (int iteration = 1; iteration < iterations; ++iteration) fold(iteration, true);
    finish_loads();
    QueryGradients dq;
    dq.form(shared, iterations - 1);
    dq.add_to_sums(args, shared.places[iterations - 1]);
  }

  // A store between two slabs would make the second read the statistics again, and wait for them.
  DEVICE void form_probabilities(Scores (&s)[kSlabs], const Statistics& statistics) const {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      shared.later.handovers[slab].form(s[slab], args.inputs, statistics);
    }
  }

  DEVICE void hand_over(PackedScores (&p)[kSlabs], const Scores (&s)[kSlabs]) const {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      shared.later.handovers[slab].give(p[slab], s[slab]);
    }
    pass_slopes();
  }

  DEVICE void write(const BackwardItem& item) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      write_gradients<DV>(args.dv, dv[slab], 1, args, item, 64 * slab);
    }
  }
};

// ---- The second warpgroup

struct KeyGradients {
  static constexpr bool kDraws = true;  // The next item, while the other forms its last dQ.
  const BackwardArguments& args;
  Shared& shared;
  float dk[kSlabs][PADDED_D / 2] = {};

  DEVICE void sum(const BackwardItem& item) {
    const Inputs& inputs = args.inputs;
    shared.v.start_load({inputs.v, item.batch, item.kv_head, inputs.m}, item.first_key);
    int query = item.start, head = item.first_head;
    start_load(item, 0, query, head);
    const int iterations = uniform(count_iterations(args, item));
    finish_loads();
    const Slabs<ValueTile, kSlabs, PADDED_DV> v(shared.v, 0);

    NO_UNROLL for (int iteration = 0; iteration < iterations; ++iteration) {
      finish_loads();
      if (const u32 next = iteration + 1; next < iterations) {
        if (next % (kQueryTile / COLUMNS) == 0) item.advance(args, query, head);
        start_load(item, next, query, head);
      }
      if (iteration) add_row_sums(iteration - 1);
      const Queries& queries = shared.queries(iteration);
      Scores dp[kSlabs];
      set_a_bt(dp, v, queries.dout);
      PackedScores ds[kSlabs];
      form_score_gradients(ds, dp, queries.statistics, shared.places[iteration]);
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        shared.later.ds[iteration].store(slab, ds[slab]);
      }
      add_a_b(dk, ds, queries.q);
    }
    finish_loads();
    add_row_sums(iterations - 1);
  }

  // Each warp sums a quarter of an iteration's dS, as a product with ones.
  DEVICE void add_row_sums(u32 iteration) const {
    if (SOFTCAP) return;  // `capped_gradients` has added them.
    constexpr int kSlices = COLUMNS / 16;
    const int slice = warp_in_group() % kSlices;
    const u32 ones[2] = {kTwoOnes, kTwoOnes};
    float sums[4] = {};
    UNROLL for (int keys = 0; keys < ROWS / 16; keys += 4 / kSlices) {
      u32 ds[4];
      shared.later.ds[iteration].fetch(ds, slice, keys + warp_in_group() / kSlices);
      ptx::mma(sums, ds, ones);
    }
    const Place place = shared.places[iteration];
    args.row_sums[place.tile].add(u32(place.query) % kQueryTile + 16 * slice, sums);
  }

  DEVICE void form_score_gradients(PackedScores (&ds)[kSlabs], Scores (&dp)[kSlabs],
                                   const Statistics& statistics, const Place& place) const {
    const SumsPlace to = {args.row_sums + place.tile, place.query % kQueryTile};
    pass_slopes();
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      shared.later.handovers[slab].take(ds[slab], dp[slab], args.inputs, statistics, to);
    }
  }

  // Loads the queries of `iteration`, which lie in the tile from `first`.
  DEVICE void start_load(const BackwardItem& item, u32 iteration, int first, int head) const {
    const int within = iteration * COLUMNS % kQueryTile, thread = ptx::fresh_thread() % kWarpgroup;
    const Place place = {first + within, item.place(args, first, head)};
    Queries& queries = shared.queries(iteration);
    queries.q.start_load({args.inputs.q, item.batch, head, args.inputs.n}, place.query);
    queries.dout.start_load({args.dout, item.batch, head, args.inputs.n}, place.query);
    if (thread < COLUMNS) {
      const uint4* statistics = args.statistics + i64(place.tile) * kQueryTile + within;
      ptx::start_copy(ptx::address(queries.statistics.queries + thread), statistics + thread);
    }
    if (thread == 0) shared.places[iteration] = place;
  }

  DEVICE void write(const BackwardItem& item) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      write_gradients<D>(args.dk, dk[slab], args.scale, args, item, 64 * slab);
    }
  }
};

template <class Role>
DEVICE void run(const BackwardArguments& args, Shared& shared) {
  for (u32 taken = 0;; ++taken) {
    finish_loads();
    const BackwardItem& item = shared.items[taken];
    if (!item.exists()) return;
    Role role{args, shared};
    if (item.tiles) role.sum(item);
    if (Role::kDraws && threadIdx.x == kWarpgroup)
      shared.items[taken + 1] = find_backward_item(args, draw(args.inputs));
    role.write(item);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    fold_queries(const __grid_constant__ BackwardArguments args) {
  note_centres<2>(args.centres);
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.items[0] = find_backward_item(args, draw(args.inputs));
  if (warpgroup() == 0) {
    run<ValueGradients>(args, shared);
  } else {
    run<KeyGradients>(args, shared);
  }
}
