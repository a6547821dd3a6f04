// The backward step up to a head size of 128. Each of two consumers sums dK and dV in registers,
// for one or two slabs of 64 keys. dQ needs the dS of both, so it runs one turn late, and neither
// waits for the other. Above a head size of 64 each forms half of its columns; otherwise they take
// the turns alternately.
#include "backward.cuh"

constexpr int kSlabs = ROWS / 128;
static_assert(kSlabs * kDqPanels == 2);

struct Consumer {
  const BackwardArguments& args;
  Buffers& shared;
  const int me;
  u32 key_use = 0, use = 0;
  int late = -1;  // The turn before, as `Sweep::place` numbers it, if its dQ is this one's to add.

  struct Sums {
    float dk[PADDED_D / 2] = {}, dv[PADDED_DV / 2] = {};
  };

  DEVICE int row(int slab) const { return 128 * slab + 64 * me; }
  DEVICE int panel() const { return kDqPanels == 2 ? me : 0; }

  DEVICE void run() {
    for (u32 taken = 0; shared.queue.front(taken).exists(); ++taken) {
      Sums sums[kSlabs];
      if (const Sweep sweep = shared.queue.front(taken); sweep.tiles) sum(sweep, sums);
      const Sweep sweep = shared.queue.pop(taken);
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        write_gradients<DV>(args.dv, sums[slab].dv, 1, args, sweep, row(slab));
        write_gradients<D>(args.dk, sums[slab].dk, args.scale, args, sweep, row(slab));
      }
    }
  }

  DEVICE void sum(const Sweep& sweep, Sums (&sums)[kSlabs]) {
    const Edges edges(args.inputs, shared.visible, sweep, row(0));
    shared.key_pipe.wait_full(key_use);
    late = -1;
    sweep.for_each_turn(args, [&](int query, int head) {
      shared.query_pipe.wait_full(use);
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        // Without this, ptxas keeps the first slab's descriptors, and spills registers.
        if (slab) use = uniform(use);
        if (slab && edges.hides_second_slab(query)) {
          skip_second_slab();
          break;
        }
        PackedScores p, ds;
        form_scores(p, ds, edges, query, slab);
        if (slab == 0 && late >= 0) {
          multiply<true>(p, ds, sums[slab], slab);
        } else {
          multiply<false>(p, ds, sums[slab], slab);
        }
      }
      shared.query_pipe.mark_empty(use);
      late = kDqPanels == 2 || use % 2 == me ? sweep.place(args, query, head) : -1;
      ++use;
    });

    if (late >= 0) {
      DqPanel dq;
      start_late_dq(dq);
      finish_late_dq<0>(dq);
    }
    shared.key_pipe.mark_empty(key_use++);
  }

  DEVICE void skip_second_slab() {
    shared.ds[use].store(row(1), PackedScores{});
    publish_ds();
  }

  DEVICE void publish_ds() {
    ptx::fence_async();
    shared.ds_pipe.mark_full(use);
  }

  DEVICE void form_scores(PackedScores& p, PackedScores& ds, const Edges& edges, int query,
                          int slab) {
    Scores s, dp, slope;
    start_scores(s, shared, use, row(slab));
    start_dp(dp, shared, use, row(slab));
    finish<1>(s);
    apply_softcap(s, args.inputs);
    edges.hide(s, query, row(slab));
    if (!SOFTCAP) probabilities(s, slope, args.inputs, shared.statistics[use]);
    shared.ds_pipe.wait_empty(use);  // Waiting here keeps ptxas from hoisting the next wait.
    finish(dp);
    // With a softcap, compute P after dP has arrived. Earlier, its slopes would spill registers.
    if (SOFTCAP) probabilities(s, slope, args.inputs, shared.statistics[use]);
    score_gradients(dp, slope, shared.statistics[use]);
    pack(ds, dp);
    pack(p, s);
  }

  // Adds this turn's dK and dV, and with `kLate` the dQ of the turn before.
  template <bool kLate>
  DEVICE void multiply(const PackedScores& p, const PackedScores& ds, Sums& sums, int slab) {
    DqPanel dq;
    if (kLate) start_late_dq(dq);
    start_add_a_b(sums.dv, p, shared.queries[use].dout.at());
    shared.ds[use].store(row(slab), ds);
    start_add_a_b(sums.dk, ds, shared.queries[use].q.at());
    if (slab == kSlabs - 1) publish_ds();
    if (kLate) finish_late_dq<2>(dq);
    finish(sums.dv);
    finish(sums.dk);
  }

  DEVICE void start_late_dq(DqPanel& dq) {
    shared.ds_pipe.wait_full(use - 1);
    start_dq(dq, shared, use - 1, panel());
  }

  template <int kLater>
  DEVICE void finish_late_dq(DqPanel& dq) {
    finish<kLater>(dq);
    shared.ds_pipe.mark_empty(use - 1);
    add_dq(dq, args, late, panel());
  }
};

extern "C" __global__ void __launch_bounds__(3 * kWarpgroup, 1)
    fold_queries(const __grid_constant__ BackwardArguments args) {
  Buffers& shared = shared_memory<Buffers>();
  if (threadIdx.x == 0) {
    shared.key_pipe.init(1, 8);
    shared.query_pipe.init(1, 8);
    shared.ds_pipe.init(8, 4 * kDqPanels);
    shared.queue.init(8);
  }
  __syncthreads();

  const int role = warpgroup();
  if (role == 0) {
    ptx::shrink_registers<24>();
    if (is_first_warp() && ptx::elect()) produce(args, shared);
  } else {
    ptx::grow_registers<240>();
    Consumer{args, shared, role - 1}.run();
  }
}
