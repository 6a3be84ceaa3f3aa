// y = act(norm(x) W^T + bias) + residual, for so few rows of x that reading W is all the cost.
//
// A block makes 16 outputs for up to 8 * TILES rows, and its WARPS share the K inputs. Weights go from
// memory straight into the tensor cores' A operand: a dot product allows any order along k, so each lane
// takes 16 adjacent bytes of W and the same stretch of x.
//
// The norm needs no pass of its own, because with W' = W * gain
//     norm(x) W^T = (x W'^T - mean * sum(W')) / deviation + shift W^T,
// and the tensor cores find those sums, and x's own, on the way.

struct Args {
  const Half *x, *gain, *shift, *bias, *residual;
  const char* weight;
  const float* scale;
  void* y;
  int rows, outputs;
  float eps;
};

constexpr int PER_LANE = INT8 ? 16 : 8, CHUNK = 4 * PER_LANE, CHUNKS = K / CHUNK;
constexpr int STEPS = (CHUNKS + WARPS - 1) / WARPS, AHEAD = STEPS < 6 ? STEPS : 6;
constexpr int THREADS = 32 * WARPS, ROWS = 8 * TILES;
constexpr int COLUMNS = ACT == SWIGLU ? 8 : 16;  // with SwiGLU the lower 8 weight rows gate the upper 8
constexpr int SHARE = (ROWS * COLUMNS + THREADS - 1) / THREADS;  // results for each thread

KERNEL(THREADS, 1) {
  __shared__ Vec gains[NORM ? K / 8 : 1], shifts[NORM == LAYER ? K / 8 : 1];
  __shared__ float products[WARPS][ROWS + 2][16], moments[WARPS][ROWS][2];
  const int tid = threadIdx.x, warp = tid / 32, g = tid % 32 / 4, t = tid % 4;
  const int first_row = blockIdx.x * ROWS, first_column = blockIdx.y * COLUMNS;
  auto weight_row = [&](int i) {
    return min(first_column + i % COLUMNS, a.outputs - 1) + (i >= COLUMNS ? a.outputs : 0);
  };
  auto exists = [&](int step) { return CHUNKS % WARPS == 0 || warp * STEPS + step < CHUNKS; };
  start_next_kernel();

  for (int i = tid; NORM && i < K / 8; i += THREADS) {
    start_copy(gains + i, a.gain + 8 * i, true);
    if (NORM == LAYER) start_copy(shifts + i, a.shift + 8 * i, true);
  }
  const char* source[2];
  UNROLL for (int half = 0; half < 2; half++)
    source[half] = a.weight + i64(weight_row(g + 8 * half)) * (CHUNKS * 64) + warp * STEPS * 64 + t * 16;
  Vec fetched[AHEAD][2];
  auto fetch = [&](int step) {
    UNROLL for (int half = 0; half < 2; half++)
      fetched[step % AHEAD][half] = exists(step) ? load_constant(source[half] + step * 64) : Vec{};
  };
  UNROLL for (int step = 0; step < AHEAD; step++) fetch(step);

  const int column = tid % COLUMNS;
  float scale[2], bias[2];
  UNROLL for (int half = 0; half < 16 / COLUMNS; half++) {
    scale[half] = INT8 ? a.scale[weight_row(column + 8 * half)] : 1;
    bias[half] = a.bias ? widen(a.bias[weight_row(column + 8 * half)]) : 0;
  }
  if (NORM) finish_copies(), __syncthreads();
  await_inputs();

  Half residual[SHARE];
  UNROLL for (int i = 0; i < SHARE; i++) {
    const int row = first_row + (tid + i * THREADS) / COLUMNS;
    residual[i] = a.residual && row < a.rows ? a.residual[i64(row) * a.outputs + weight_row(column)] : 0;
  }

  float product[TILES][4] = {}, moment[TILES][4] = {}, gained[4] = {}, shifted[4] = {};
  const Vec ones = {{ONES, ONES, ONES, ONES}};
  UNROLL for (int step = 0; step < STEPS; step++) {
    const Vec raw[2] = {fetched[step % AHEAD][0], fetched[step % AHEAD][1]};
    if (step + AHEAD < STEPS) fetch(step + AHEAD);
    UNROLL for (int part = 0; part < PER_LANE / 8; part++) {
      const int k = exists(step) ? (warp * STEPS + step) * CHUNK + t * PER_LANE + 8 * part : 0;
      Vec w[2];
      UNROLL for (int half = 0; half < 2; half++)
        w[half] = INT8 ? from_int8(raw[half].w[2 * part], raw[half].w[2 * part + 1]) : raw[half];
      if (NORM == LAYER) multiply(shifted, w[0], w[1], shifts[k / 8]);
      if (NORM) {
        const Vec gain = gains[k / 8];
        UNROLL for (int i = 0; i < 8; i++) w[i / 4].w[i % 4] = fma2(w[i / 4].w[i % 4], gain.w[i % 4], SIGNS);
      }
      if (NORM == LAYER) multiply(gained, w[0], w[1], ones);
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        const int row = first_row + 8 * tile + g;
        const Vec x = row < a.rows && exists(step) ? load(a.x + i64(row) * K + k) : Vec{};
        multiply(product[tile], w[0], w[1], x);
        if (NORM) multiply(moment[tile], x, ones, x);  // x x^T, whose diagonal is wanted, above the sums
      }
    }
  }

  UNROLL for (int tile = 0; tile < TILES; tile++) {
    UNROLL for (int i = 0; i < 4; i++) products[warp][8 * tile + 2 * t + i % 2][g + i / 2 * 8] = product[tile][i];
    if (NORM && t == g / 2) {
      moments[warp][8 * tile + g][0] = g % 2 ? moment[tile][3] : moment[tile][2];
      moments[warp][8 * tile + g][1] = g % 2 ? moment[tile][1] : moment[tile][0];
    }
  }
  UNROLL for (int half = 0; half < 2; half++)
    if (NORM == LAYER && t < 2) products[warp][ROWS + t][g + 8 * half] = t ? shifted[2 * half] : gained[2 * half];
  __syncthreads();

  auto total = [](auto& parts, int row, int i) {
    float sum = 0;
    UNROLL for (int w = 0; w < WARPS; w++) sum += parts[w][row][i];
    return sum;
  };
  UNROLL for (int i = 0; i < SHARE; i++) {
    const int row = (tid + i * THREADS) / COLUMNS;
    if (row >= ROWS || first_row + row >= a.rows || first_column + column >= a.outputs) break;
    const float mean = NORM == LAYER ? total(moments, row, 0) * (1.f / K) : 0;
    const float inv_std = NORM ? rsqrtf(fmaxf(total(moments, row, 1) * (1.f / K) - mean * mean, 0) + a.eps) : 1;
    float y[2] = {};
    UNROLL for (int half = 0; half < 16 / COLUMNS; half++) {
      const int j = column + 8 * half;
      y[half] = total(products, row, j) * inv_std;
      if (NORM == LAYER) y[half] += total(products, ROWS + 1, j) - mean * inv_std * total(products, ROWS, j);
      y[half] = y[half] * scale[half] + bias[half];
    }
    const float result = activate<ACT>(y[0], y[1]) + widen(residual[i]);
    const i64 place = i64(first_row + row) * a.outputs + first_column + column;
    if (WIDE) ((float*)a.y)[place] = result;
    else ((Half*)a.y)[place] = narrow(result);
  }
}
