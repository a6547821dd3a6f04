// The backward step up to a head size of 192 with a `dv` of 128. Each of two consumers sums dK and
// dV in registers, for one or two slabs of 64 keys. dQ needs the dS of both, so it runs one
// iteration late, and neither waits for the other. Above a head size of 64 each forms half of its
// columns; otherwise they take the iterations alternately.
#include "backward.cuh"

constexpr int kSlabs = ROWS / 128;
static_assert(kSlabs == 1 || !HELD);
static_assert(kParts <= 2);

// A consumer skips the iterations that its keys do not see. The forms without a gate are those of
// long bands, where checking the first of two slabs costs more than it saves.
constexpr bool kSkipsFirstSlab = kSlabs == 1 || kGated;

// A consumer's share of dQ is one panel of K, and half of the third panel if there is one.
constexpr int kDqShares = PADDED_D > 64 ? 2 : 1;
constexpr bool kHasThirdPanel = PADDED_D > 128;
constexpr int kDqCount = (kHasThirdPanel ? 96 : kKeyPanel) / 2;

// The last share's product sums the rows of dS, in eight more columns where K is followed by ones.
// Those lie in the unused rest of its panel, or are its second panel. Shares that have a second
// panel already each sum their own keys, in a product of its own.
constexpr bool kOnesInKeys = !SOFTCAP && kKeyPanel < 64;
constexpr bool kOnesPanel = !SOFTCAP && !kOnesInKeys && !kHasThirdPanel;
constexpr bool kSumsApart = !SOFTCAP && kHasThirdPanel;
static_assert(!ROUNDS_DQ || (kDqShares == 1 && DQ_WRITES == kFirstStores));

// A share with a third panel has no product to go out under, and would stall its consumer. So TMA
// adds as much of it as shared memory can hold. A gate would have to wait for that.
constexpr int kStagedRuns = kHasThirdPanel && !kGated ? 7 : 0;

struct Shared : Buffers {
  float4 staged_dq[8][kStagedRuns ? kStagedRuns : 1][32];  // By consumer warp, run and lane.
  Ones<kOnesPanel ? 16 * 128 : 128> panel_of_ones;
};

// A panel of K as an operand, whose second panel is the same 16 rows of ones for all of its rows.
struct KeysAndOnes {
  KeyTile::Operand keys;

  DEVICE KeysAndOnes(const Shared& shared, int panel) {
    const u32 start = descriptor_address(shared.k.panels[panel]);
    keys.start = start + (descriptor_address(&shared.panel_of_ones) - start << 16);
  }

  DEVICE u64 rows(int slice) const {
    return KeyTile::Operand{keys.start - (slice * 16 * 128 / 16 << 16)}.rows(slice);
  }
};

// The queries that any of the 64 keys from `key` sees. All warps of a consumer agree on them.
struct Reach {
  int begin, end;

  Reach() = default;
  DEVICE Reach(const Inputs& inputs, int batch, int key) {
    const WorkItem keys = item_on(inputs, batch, 0, min(key, inputs.m - 1), key + 64, inputs.m);
    begin = uniform(key < inputs.m ? keys.begin : inputs.n);
    end = uniform(keys.end);
  }

  DEVICE bool misses(int query) const { return query + kQueryTile <= begin || query >= end; }
};

// With `kSums`, its share of dQ is followed by the sums of the rows of dS.
template <bool kSums>
struct Consumer {
  using DqShare = float[kDqCount + 4 * kSums];
  const BackwardArguments& args;
  Shared& shared;
  int me;
  u32 key_use = 0, use = 0;
  // The iteration before, as `BackwardItem::place` numbers it, if its dQ is this one's to add.
  int late = -1;

  struct Sums {
    float dk[PADDED_D / 2] = {}, dv[PADDED_DV / 2] = {};
  };

  DEVICE int row(int slab) const { return 128 * slab + 64 * me; }
  DEVICE int panel() const { return kDqShares > 1 ? me : 0; }

  DEVICE void run() {
    for (u32 taken = 0; shared.queue.front(taken).exists(); ++taken) {
      Sums sums[kSlabs];
      if (const BackwardItem item = shared.queue.front(taken); item.tiles) sum(item, sums);
      const BackwardItem item = shared.queue.pop(taken);
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        write_gradients<DV>(args.dv, sums[slab].dv, 1, args, item, row(slab));
        write_gradients<D>(args.dk, sums[slab].dk, args.scale, args, item, row(slab));
      }
    }
    if (kStagedRuns) ptx::bulk_wait_read();
  }

  DEVICE void sum(const BackwardItem& item, Sums (&sums)[kSlabs]) {
    const Edges edges(args, shared.visible, item, row(0));
    Reach reaches[kSlabs];
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      reaches[slab] = Reach(args.inputs, item.batch, item.first_key + row(slab));
    }
    shared.key_pipe.wait_full(key_use);
    if (kOnesInKeys) write_ones();
    late = -1;
    const Values first_values(shared.v, row(0));
    item.for_each_iteration(args, [&](int query, int head) {
      shared.query_pipe.wait_full(use);
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        // Without this, ptxas keeps the first slab's descriptors, and spills registers.
        if (slab) use = uniform(use);
        if ((slab || kSkipsFirstSlab) && reaches[slab].misses(query)) {
          skip(slab);
        } else {
          const Values v = HELD ? first_values : Values(shared.v, row(slab));
          fold(sums[slab], v, edges, query, item.place(args, query, head), slab);
        }
      }
      shared.query_pipe.mark_empty(use);
      // A share with a third panel fits only the registers that P and dS have left.
      if (kHasThirdPanel && late >= 0) add_late_dq();
      late = kDqShares > 1 || use % 2 == me ? item.place(args, query, head) : -1;
      ++use;
    });

    if (late >= 0) add_late_dq();
    shared.key_pipe.mark_empty(key_use++);
  }

  // The other consumer reads them only after this one's first dS.
  DEVICE void write_ones() {
    const int key = row(0) + threadIdx.x % 64, chunk = kKeyPanel / 8 ^ key % 8;
    ((uint4*)shared.k.panels[KeyTile::kPanels - 1][key])[chunk] = {kTwoOnes, kTwoOnes, kTwoOnes,
                                                                   kTwoOnes};
  }

  // One slab's iteration. If it has two parts, the second dS is formed under the first's products.
  DEVICE void fold(Sums& sums, const Values& v, const Edges& edges, int query, int place,
                   int slab) {
    float scores[kQueryTile / 2];
    Scores dp;
    PackedScores p[kParts], ds[kParts];
    auto& s = (Scores(&)[kParts])scores;
    start_scores(scores, row(slab), shared, use);
    start_dp(dp, v, shared, use, 0);
    finish<1>(scores);
    apply_softcap(scores, args.inputs);
    UNROLL for (int part = 0; part < kParts; ++part) {
      edges.hide(s[part], query + COLUMNS * part, row(slab), args.inputs,
                 shared.statistics[use][part]);
    }

    UNROLL for (int part = 0; part < kParts; ++part) {
      if (part) {
        me = uniform(me);  // Without this, ptxas keeps the first part's descriptors.
        start_dp(dp, Values(shared.v, row(slab)), shared, use, part);
        start_gradients(p[0], ds[0], sums, slab, 0);
      }
      const Statistics& statistics = shared.statistics[use][part];
      if (!SOFTCAP) probabilities(s[part], args.inputs, statistics);
      shared.ds_pipe.wait_empty(use);  // Waiting here keeps ptxas from hoisting the next wait.
      part ? finish<2>(dp) : finish(dp);
      if (SOFTCAP) {
        const auto runs = [&](int run) { return run_of(s[part], run); };
        const SumsPlace to = sums_place(args, shared, use, place, part);
        capped_gradients(p[part], ds[part], runs, dp, args.inputs, statistics, to);
      } else {
        score_gradients(ds[part], dp, s[part], statistics);
        pack(p[part], s[part]);
      }
    }

    if (slab == 0 && late >= 0 && !kHasThirdPanel) {
      multiply<true>(p[kParts - 1], ds[kParts - 1], sums, slab);
    } else {
      multiply<false>(p[kParts - 1], ds[kParts - 1], sums, slab);
    }
  }

  DEVICE void start_gradients(const PackedScores& p, const PackedScores& ds, Sums& sums, int slab,
                              int part) {
    start_add_a_b(sums.dv, p, shared.queries[use].dout.at(COLUMNS * part));
    shared.ds[use].store(row(slab), ds, COLUMNS * part);
    start_add_a_b(sums.dk, ds, shared.queries[use].q.at(COLUMNS * part));
  }

  // Takes the place of `fold` where the band hides all of a slab's scores.
  DEVICE void skip(int slab) {
    if (slab == 0) shared.ds_pipe.wait_empty(use);
    const u32 zeros[kQueryTile / 4] = {};
    shared.ds[use].store(row(slab), zeros);
    if (slab == kSlabs - 1) publish_ds();
    if (slab == 0 && late >= 0 && !kHasThirdPanel) add_late_dq();
  }

  DEVICE void publish_ds() {
    ptx::fence_async();
    shared.ds_pipe.mark_full(use);
  }

  // Adds the last part's dK and dV, and with `kLate` the dQ of the iteration before.
  template <bool kLate>
  DEVICE void multiply(const PackedScores& p, const PackedScores& ds, Sums& sums, int slab) {
    DqShare dq;
    if (kLate) start_late_dq(dq);
    start_gradients(p, ds, sums, slab, kParts - 1);
    if (slab == kSlabs - 1) publish_ds();
    if (kLate) finish_late_dq<2>(dq);
    finish(sums.dv);
    finish(sums.dk);
  }

  DEVICE void start_late_dq(DqShare& dq) {
    shared.ds_pipe.wait_full(use - 1);
    auto k = shared.k.at(0, panel());
    if (kHasThirdPanel) k.move_second_panel(me ? 32 * sizeof(u16) : sizeof(shared.k.panels[0]));
    auto& ds = shared.ds[use - 1];
    if constexpr (kSumsApart) {
      start_at_b<ROWS>((float (&)[kDqCount])dq[0], ds.at(), k);
      start_at_b<64>((float (&)[4])dq[kDqCount], ds.at(row(0)), shared.ones.at());
    } else if constexpr (kOnesPanel && kSums) {
      start_at_b<ROWS>(dq, ds.at(), KeysAndOnes(shared, panel()));
    } else {
      start_at_b<ROWS>(dq, ds.at(), k);
    }
  }

  template <int kLater>
  DEVICE void finish_late_dq(DqShare& dq) {
    finish<kLater>(dq);
    shared.ds_pipe.mark_empty(use - 1);
    const bool is_first = pass_gate(shared, use - 1);
    if (kSums) add_row_sums(dq + kDqCount, args, late, kSumsApart ? me : 0);
    if (ROUNDS_DQ && shared.lone[use - 1].exists()) {
      round_dq(dq, shared.lone[use - 1]);
    } else {
      sum_dq(dq, is_first);
    }
    leave_gate(shared, use - 1);
  }

  DEVICE void sum_dq(const DqShare& dq, bool is_first) {
    if (kStagedRuns) add_through_shared_memory(dq);
    const int first_run = kKeyPanel / 8 * panel() + kStagedRuns;
    write_dq<kKeyPanel / 8 - kStagedRuns>(dq + 4 * kStagedRuns, args, late, first_run, is_first);
    if (kHasThirdPanel) write_dq<4>(dq + kDqCount - 16, args, late, 16 + 4 * me, is_first);
  }

  DEVICE void round_dq(const DqShare& dq, const LoneTile& tile) const {
    float scaled[kDqCount];
    UNROLL for (int i = 0; i < kDqCount; ++i) scaled[i] = dq[i] * args.scale;
    GlobalRows<D>(tile.batch, tile.query, tile.head, args.inputs.n, args.inputs.heads)
        .write(args.rounded_dq, kRounded, scaled);
  }

  DEVICE void add_through_shared_memory(const DqShare& dq) {
    auto& staged = shared.staged_dq[threadIdx.x / 32 - 4];
    ptx::bulk_wait_read();
    __syncwarp();
    UNROLL for (int i = 0; i < kStagedRuns; ++i) {
      staged[i][lane()] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
    }
    ptx::fence_async();
    __syncwarp();
    float4* sums = dq_sums(args, late, 8 * panel()) + uniform(threadIdx.x % kWarpgroup);
    const u32 from = uniform(ptx::address(staged));
    if (ptx::elect()) {
      constexpr u32 kBytes = sizeof(staged[0]);
      UNROLL for (int i = 0; i < kStagedRuns; ++i) {
        ptx::bulk_add(sums + i * kWarpgroup, from + i * kBytes, kBytes);
      }
      ptx::bulk_commit();
    }
  }

  DEVICE void add_late_dq() {
    DqShare dq;
    start_late_dq(dq);
    finish_late_dq<0>(dq);
  }
};

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(3 * kWarpgroup, 1)
    fold_queries(const __grid_constant__ BackwardArguments args) {
  note_centres<3>(args.centres);
  Shared& shared = shared_memory<Shared>();
  kOnesPanel ? shared.panel_of_ones.fill() : shared.ones.fill();
  if (threadIdx.x == 0) {
    shared.key_pipe.init(1, 8);
    shared.query_pipe.init(1, 8);
    shared.ds_pipe.init(8, kDqShares > 1 ? 8 : 4);
    shared.gate.init(1, kDqShares > 1 ? 8 : 4);
    shared.queue.init(8 + kGatekeepers);
    shared.mailbox.pipe.init(1, 1);
  }
  sync_cluster();

  const int role = warpgroup();
  if (role == 0) {
    ptx::shrink_registers<24>();
    assist(args, shared);
  } else {
    ptx::grow_registers<240>();
    // With a constant for the consumer's number, ptxas keeps descriptors and lacks registers.
    if ((kOnesInKeys || kOnesPanel) && kDqShares > 1 && role == 1) {
      Consumer<false>{args, shared, uniform(role - 1)}.run();
    } else {
      Consumer<!SOFTCAP>{args, shared, uniform(role - 1)}.run();
    }
  }
}
