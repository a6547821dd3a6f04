// The backward step up to a head size of 128. Each of two consumers sums dK and dV of 64 keys in
// registers, and forms one of a step's two pieces of dQ. That needs the other's dS, so it runs one
// step late, and neither waits for the other.
#include "backward.cuh"

static_assert(ROWS == 128 && kPieces == 2);

struct Consumer {
  const Arguments& args;
  Buffers& shared;
  const int me;
  u32 key_use = 0, use = 0;

  struct Sums {
    float dk[PADDED_D / 2] = {}, dv[PADDED_DV / 2] = {};
  };

  DEVICE void run() {
    for (u32 taken = 0; shared.queue.front(taken).exists(); ++taken) {
      Sums sums;
      if (const Sweep sweep = shared.queue.front(taken); sweep.tiles) sum(sweep, sums);
      const Sweep sweep = shared.queue.pop(taken);
      write_gradients<DV>(args.dv, sums.dv, 1, args, sweep, 64 * me);
      write_gradients<D>(args.dk, sums.dk, args.scale, args, sweep, 64 * me);
    }
  }

  DEVICE void sum(const Sweep& sweep, Sums& sums) {
    const Edges edges(args.step, shared, sweep, 64 * me);
    shared.key_pipe.wait_full(key_use);
    i64 late_row = -1;
    sweep.for_each_step(args, [&](int query, int head) {
      PackedScores p, ds;
      form_scores(p, ds, edges, query);
      multiply(p, ds, sums, late_row);
      late_row = sweep.row(args, query, head);
      ++use;
    });

    Piece dq;
    shared.ds_pipe.wait_full(use - 1);
    start_dq(dq, shared, use - 1, me);
    finish(dq);
    shared.ds_pipe.mark_empty(use - 1);
    shared.key_pipe.mark_empty(key_use++);
    add_dq(dq, args, late_row, me);
  }

  DEVICE void form_scores(PackedScores& p, PackedScores& ds, const Edges& edges, int query) {
    const Statistics& statistics = shared.statistics[use];
    Scores s, dp, slope;
    shared.query_pipe.wait_full(use);
    // Reads of shared memory queue behind the products, so this one goes first if registers allow.
    constexpr bool kReadEarly = STEP == 64 && !SOFTCAP;
    const ByColumn early_shift(statistics.shift);
    start_a_bt<D>(s, shared.k.at(64 * me), shared.queries[use].q.at());
    start_a_bt<DV>(dp, shared.v.at(64 * me), shared.queries[use].dout.at());

    finish<1>(s);
    apply_softcap(s, args.step);
    edges.hide(s, query);
    if (!SOFTCAP)
      probabilities(s, slope, args.step, kReadEarly ? early_shift : ByColumn(statistics.shift));
    shared.ds_pipe.wait_empty(use);  // Here, it keeps ptxas from hoisting the next wait.
    finish(dp);
    if (SOFTCAP)
      probabilities(s, slope, args.step, ByColumn(statistics.shift));  // Or slopes spill.
    score_gradients(dp, slope, ByColumn(statistics.delta));
    pack(ds, dp);
    pack(p, s);
  }

  // dK and dV of this step, and dQ of the one before. With none before, that product is discarded.
  DEVICE void multiply(const PackedScores& p, const PackedScores& ds, Sums& sums, i64 late_row) {
    Piece dq;
    constexpr bool kStoreFirst = STEP > 64;  // Slower, but otherwise so many scores would spill.
    if (kStoreFirst) shared.ds[use].store(64 * me, ds);
    if (late_row >= 0) shared.ds_pipe.wait_full(use - 1);
    start_dq(dq, shared, use - 1, me);
    start_add_a_b(sums.dv, p, shared.queries[use].dout.at());
    if (!kStoreFirst) shared.ds[use].store(64 * me, ds);
    start_add_a_b(sums.dk, ds, shared.queries[use].q.at());
    ptx::fence_async();
    shared.ds_pipe.mark_full(use);

    finish<2>(dq);
    if (late_row >= 0) {
      shared.ds_pipe.mark_empty(use - 1);
      add_dq(dq, args, late_row, me);
    }
    finish(sums.dv);
    finish(sums.dk);
    shared.query_pipe.mark_empty(use);
  }
};

extern "C" __global__ void __launch_bounds__(3 * kWarpgroup, 1)
    fold_queries(const __grid_constant__ Arguments args) {
  Buffers& shared = shared_memory<Buffers>();
  if (threadIdx.x == 0) {
    shared.key_pipe.init(1, 8);
    shared.query_pipe.init(1, 8);
    shared.ds_pipe.init(8, 8);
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
