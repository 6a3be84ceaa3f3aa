// Cross-attention on the encoder's output, step 3 of 3: merge the splits, then y = x W_v^T + b_v for each head.
// A block takes one head of 8 rows. Its WARPS share the D inputs, in any order, as in gemv.cu.

struct Args {
  const Half *partials, *bias;
  const float *peaks, *totals, *scale;
  const char* weight;
  Half* y;
  int rows, splits;
};

constexpr int THREADS = 32 * WARPS, STEPS = D / WARPS / 32;

KERNEL(THREADS, 1) {
  __shared__ float products[WARPS][8][SIZE + 4];
  const int tid = threadIdx.x, warp = tid / 32, g = tid % 32 / 4, t = tid % 4, head = blockIdx.x, heads = gridDim.x;
  const int first_row = blockIdx.y * 8, k = warp * STEPS * 32 + 8 * t;
  const i64 first = (i64(min(first_row + g, a.rows - 1)) * heads + head) * a.splits;
  start_next_kernel();
  constexpr int BYTES = SIZE * D * (INT8 ? 1 : 2);  // of a head's weights
  for (int i = 128 * tid; blockIdx.y == 0 && i < BYTES; i += 128 * THREADS) prefetch(a.weight + i64(head) * BYTES + i);
  await_inputs();

  float top = -1e30f, total = 0;
  for (int split = t; split < a.splits; split += 4) top = fmaxf(top, a.peaks[first + split]);
  top = max_lanes<4>(top);
  Floats x[STEPS] = {};
  _Pragma("unroll 2") for (int split = 0; split < a.splits; split++) {
    const float weight = fast_exp2(a.peaks[first + split] - top) * a.totals[first + split];
    total += weight;
    UNROLL for (int i = 0; i < STEPS; i++) {
      const Floats part = widen(load(a.partials + (first + split) * D + k + 32 * i));
      UNROLL for (int j = 0; j < 8; j++) x[i].f[j] += weight * part.f[j];
    }
  }

  const float share = __fdividef(1, total);
  float y[SIZE / 16][4] = {};
  UNROLL for (int i = 0; i < STEPS; i++) {
    UNROLL for (float& value : x[i].f) value *= share;
    const Vec merged = narrow(x[i]);
    UNROLL for (int m = 0; m < SIZE / 16; m++) {
      const i64 index = i64(head * SIZE + 16 * m + g) * D + k + 32 * i;
      multiply(y[m], load_weights<INT8>(a.weight, index), load_weights<INT8>(a.weight, index + 8 * D), merged);
    }
  }
  UNROLL for (int m = 0; m < SIZE / 16; m++)
    UNROLL for (int i = 0; i < 4; i++) products[warp][2 * t + i % 2][16 * m + g + i / 2 * 8] = y[m][i];
  __syncthreads();

  for (int i = tid; i < 8 * SIZE && first_row + i / SIZE < a.rows; i += THREADS) {
    const int column = head * SIZE + i % SIZE;
    float sum = 0;
    UNROLL for (auto& part : products) sum += part[i / SIZE][i % SIZE];
    sum = sum * (INT8 ? a.scale[column] : 1) + (a.bias ? widen(a.bias[column]) : 0);
    a.y[i64(first_row + i / SIZE) * heads * SIZE + column] = narrow(sum);
  }
}
