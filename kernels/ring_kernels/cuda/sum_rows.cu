// Moves rows of K and V, or sums rows of dK and dV in fp32, as a table says. `sum_rows` in
// `reference.py` is the specification. A thread has the same eight elements of a few rows.
#include "fragments.cuh"

constexpr int kThreads = 256, kRowsPerThread = 4;
constexpr int kKeyVectors = D / 8, kHeadVectors = (D + DV) / 8;

struct RowTensor {
  char* data;
  Strides strides;
};

struct RowPair {
  RowTensor k, v;
};

struct SumRowsArguments {
  RowPair source, target, carry;  // The carry is fp32, and has the target's rows. It may be null.
  // (1 + sources, rows): target rows, and then source rows or -1 for none. If it is null, there
  // are no sources, and the target rows are all of them.
  const int* table;
  int rows, sources, batch, heads;
  int wide;  // Whether the target is fp32.
};

// Where a thread's eight elements lie in each row, and its first column of the table.
struct Place {
  int first, batch, head, column;

  DEVICE explicit Place(const SumRowsArguments& args) {
    const u64 at = u64(blockIdx.x) * kThreads + threadIdx.x;
    const u32 unit = at / kHeadVectors, row = unit / args.heads;
    column = at % kHeadVectors, head = unit % args.heads;
    batch = row % args.batch, first = row / args.batch * kRowsPerThread;
  }

  // The table's entry in `line` for this thread's row `index`, or -1 past its end.
  DEVICE int row(const SumRowsArguments& args, int line, int index) const {
    if (first + index >= args.rows) return -1;
    return args.table ? args.table[i64(line) * args.rows + first + index] : first + index;
  }

  template <typename Element>
  DEVICE Element* in(const RowPair& pair, int row) const {
    const bool is_key = column < kKeyVectors;
    const RowTensor& x = is_key ? pair.k : pair.v;
    return (Element*)x.data + batch * x.strides.batch + row * x.strides.token +
           head * x.strides.head + 8 * (is_key ? column : column - kKeyVectors);
  }
};

DEVICE void load(const SumRowsArguments& args, const Place& place, int line,
                 uint4 (&loaded)[kRowsPerThread]) {
  int rows[kRowsPerThread];
  UNROLL for (int i = 0; i < kRowsPerThread; ++i) rows[i] = place.row(args, line, i);
  UNROLL for (int i = 0; i < kRowsPerThread; ++i) {
    loaded[i] = rows[i] < 0 ? uint4{} : *(const uint4*)place.in<u16>(args.source, rows[i]);
  }
}

// One source, no carry and a 16-bit target need no sums, and so few registers.
extern "C" __global__ void __launch_bounds__(kThreads, 6)
    copy_rows(const __grid_constant__ SumRowsArguments args) {
  const Place place(args);
  int targets[kRowsPerThread];
  UNROLL for (int i = 0; i < kRowsPerThread; ++i) targets[i] = place.row(args, 0, i);
  uint4 loaded[kRowsPerThread];
  load(args, place, 1, loaded);
  UNROLL for (int i = 0; i < kRowsPerThread; ++i) {
    if (targets[i] >= 0) *(uint4*)place.in<u16>(args.target, targets[i]) = loaded[i];
  }
}

DEVICE void add_carry(const float* carry, float (&sums)[8]) {
  const float4 halves[2] = {((const float4*)carry)[0], ((const float4*)carry)[1]};
  UNROLL for (int i = 0; i < 8; ++i) sums[i] += ((const float*)halves)[i];
}

DEVICE void store(const SumRowsArguments& args, const Place& place, int row, float (&sums)[8]) {
  if (args.wide) {
    float4* target = (float4*)place.in<float>(args.target, row);
    target[0] = {sums[0], sums[1], sums[2], sums[3]};
    target[1] = {sums[4], sums[5], sums[6], sums[7]};
  } else {
    *(uint4*)place.in<u16>(args.target, row) = {
        ptx::pack(sums[0], sums[1]), ptx::pack(sums[2], sums[3]), ptx::pack(sums[4], sums[5]),
        ptx::pack(sums[6], sums[7])};
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 3)
    sum_rows(const __grid_constant__ SumRowsArguments args) {
  const Place place(args);
  float sums[kRowsPerThread][8] = {};
  NO_UNROLL for (int line = 1; line <= args.sources; ++line) {
    uint4 loaded[kRowsPerThread];
    load(args, place, line, loaded);
    UNROLL for (int i = 0; i < kRowsPerThread; ++i) {
      UNROLL for (int j = 0; j < 8; ++j) sums[i][j] += ptx::widen(((const u16*)&loaded[i])[j]);
    }
  }
  int targets[kRowsPerThread];
  UNROLL for (int i = 0; i < kRowsPerThread; ++i) targets[i] = place.row(args, 0, i);
  UNROLL for (int i = 0; i < kRowsPerThread; ++i) {
    if (targets[i] >= 0 && args.carry.k.data)
      add_carry(place.in<float>(args.carry, targets[i]), sums[i]);
  }
  UNROLL for (int i = 0; i < kRowsPerThread; ++i) {
    if (targets[i] >= 0) store(args, place, targets[i], sums[i]);
  }
}
