// The recurrence of a bidirectional LSTM of CELLS cells, in float32. A block takes one direction of one
// sequence through all its steps, and reads its weights from memory only once.
//
// Two neighbouring threads share a cell: each sums half of the terms of its four gates. With 128 cells the
// weights are as large as the register file, so those that do not fit there are kept in shared memory.

struct Args {
  const float *x, *recurrent;  // [B,T,2,4,CELLS], [2,4,CELLS,CELLS]
  float* y;                    // [B,T,2,CELLS]
  int length;
};

struct alignas(16) Four {
  float f[4];
};

constexpr int THREADS = 2 * CELLS, PARTS = CELLS / 2;  // a thread's weights, in fours
constexpr int IN_REGISTERS = 53, IN_SHARED = PARTS > IN_REGISTERS ? PARTS - IN_REGISTERS : 1;

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(fminf(-x, 80) * LOG2E)); }
DEVICE float fast_tanh(float x) { return 2 * sigmoid(2 * x) - 1; }

KERNEL(THREADS, 1) {
  __shared__ Four rest[IN_SHARED][THREADS], h[2][CELLS / 4];  // a step reads one h and writes the other
  const int backward = blockIdx.y, cell = threadIdx.x / 2, half = threadIdx.x % 2;
  start_next_kernel();
  await_inputs();

  Four held[IN_REGISTERS];
  UNROLL for (int i = 0; i < PARTS; i++) {
    const Four* row = (const Four*)(a.recurrent + ((4 * backward + i % 4) * CELLS + cell) * CELLS);
    (i < IN_REGISTERS ? held[i] : rest[i - IN_REGISTERS][threadIdx.x]) = row[i / 4 * 2 + half];
  }
  if (!half) h[0][cell / 4].f[cell % 4] = 0;
  float c = 0;

  for (int step = 0; step < a.length; step++) {
    const i64 at = (i64(blockIdx.x) * a.length + (backward ? a.length - 1 - step : step)) * 2 + backward;
    const float* x = a.x + (4 * at + 2 * half) * CELLS + cell;
    const float first = x[0], second = x[CELLS];  // they arrive while the sums run
    __syncthreads();
    float z[4] = {};  // i, o, f, g
    UNROLL for (int i = 0; i < PARTS; i++) {
      const Four w = i < IN_REGISTERS ? held[i] : rest[i - IN_REGISTERS][threadIdx.x];
      const Four state = h[step % 2][i / 4 * 2 + half];
      UNROLL for (int j = 0; j < 4; j++) z[i % 4] = fmaf(w.f[j], state.f[j], z[i % 4]);
    }
    UNROLL for (int gate = 0; gate < 4; gate++)
      z[gate] = sum_lanes<2>(z[gate] + (gate / 2 != half ? 0 : gate % 2 ? second : first));
    c = sigmoid(z[2]) * c + sigmoid(z[0]) * fast_tanh(z[3]);
    const float output = sigmoid(z[1]) * fast_tanh(c);
    if (half) a.y[at * CELLS + cell] = output;
    else h[1 - step % 2][cell / 4].f[cell % 4] = output;
  }
}
