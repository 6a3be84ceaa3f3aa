// LayerNorm or RMSNorm of rows of D values, a warp to a row.
// With FP8 the result is quantised, with a scale for each row. With no NORM that is all that it does,
// except to apply the ACT that an fp8 matmul has left to it.

struct Args {
  const Half *x, *gain, *shift;
  void* y;
  float* scale;
  int rows;
  float eps;
};

constexpr int STEPS = (D + 255) / 256;

KERNEL(128, 1) {
  const i64 row = (gridDim.x - 1 - blockIdx.x) * 4 + threadIdx.x / 32;  // the last rows are still in the L2 cache
  const int start = threadIdx.x % 32 * 8;
  start_next_kernel();
  await_inputs();
  if (row >= a.rows) return;

  Vec x[STEPS];
  auto each = [&](auto visit) {
    UNROLL for (int step = 0; step < STEPS; step++)
      if (D % 256 == 0 || start + 256 * step < D) visit(x[step], start + 256 * step);
  };
  each([&](Vec& v, int i) { v = load(a.x + row * D + i); });
  if (ACT) each([&](Vec& v, int) {
    Floats y = widen(v);
    UNROLL for (float& value : y.f) value = activate<ACT>(value, 0);
    v = narrow(y);
  });
  float sum = 0, squares = 0;
  if (NORM == LAYER) each([&](Vec& v, int) { UNROLL for (float value : widen(v).f) sum += value; });
  const float mean = NORM == LAYER ? sum_lanes(sum) * (1.f / D) : 0;
  each([&](Vec& v, int) { UNROLL for (float value : widen(v).f) squares += (value - mean) * (value - mean); });
  const float inv_std = rsqrtf(sum_lanes(squares) * (1.f / D) + a.eps);
  auto normalised = [&](const Vec& v, int i) {
    Floats y = widen(v), gain = widen(NORM ? load(a.gain + i) : Vec{});
    const Floats shift = widen(NORM == LAYER ? load(a.shift + i) : Vec{});
    UNROLL for (int j = 0; NORM && j < 8; j++) y.f[j] = (y.f[j] - mean) * inv_std * gain.f[j] + shift.f[j];
    return y;
  };
  if (!FP8) return each([&](Vec& v, int i) { *(Vec*)((Half*)a.y + row * D + i) = narrow(normalised(v, i)); });

  float largest = 1e-30f;
  each([&](Vec& v, int i) { UNROLL for (float value : normalised(v, i).f) largest = fmaxf(largest, fabsf(value)); });
  const float scale = max_lanes(largest) / 448, inverse = 1 / scale;
  if (start == 0) a.scale[row] = scale;
  each([&](Vec& v, int i) {
    Floats y = normalised(v, i);
    UNROLL for (float& value : y.f) value *= inverse;
    *(i64*)((char*)a.y + row * D + i) = to_e4m3(y);
  });
}
