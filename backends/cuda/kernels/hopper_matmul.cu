// y = act(x W^T + bias) + residual on Hopper, for many rows. cuBLAS's own GELU is the tanh form, and a separate
// pass for the exact one would add a third to the time. With FP8, x and W have a scale for each row.
//
// A block stays on its processor, and makes one tile of y after another. One warp loads through the TMA. Two
// warpgroups multiply 64 rows each, and leave them in shared memory. Three more warps finish the tile
// and store it while the next is multiplied. The blocks of a cluster share their tile of W.

struct Args {
  TensorMap x, weight;
  const Half *bias, *residual;
  const float *row_scale, *column_scale;
  Half* y;
  int rows, outputs, inputs;  // fp8 inputs count in pairs
};

constexpr int ROWS = 128, COLUMNS = 256, PANEL = 128, STAGES = 3, STORING_WARPS = 3;
constexpr float UNIT = FP8 ? 65536 : 1;  // of the unscaled sums, so that 8,192 times 448 squared fits float16

struct Shared {
  char x[STAGES][ROWS * PANEL], weight[STAGES][COLUMNS * PANEL];
  Vec y[ROWS][COLUMNS / 8];  // swizzled: piece i of a row lies at i ^ row % 8
  Ring<STAGES> inputs;
  Ring<1> results;
};
static_assert(sizeof(Shared) <= SHARED);

// Calls visit(row, column, n) with the corner of this block's nth tile. Its rows may all lie past the end.
template <class Visit>
DEVICE void each_tile(const Args& a, Visit visit) {
  const u32 across = (a.outputs + COLUMNS - 1) / COLUMNS, down = (a.rows + CLUSTER * ROWS - 1) / (CLUSTER * ROWS);
  for (u32 i = blockIdx.x / CLUSTER, n = 0; i < across * down; i += gridDim.x / CLUSTER, n++)
    visit((i / across * CLUSTER + blockIdx.x % CLUSTER) * ROWS, i % across * COLUMNS, n);
}

DEVICE void load_tiles(const Args& a, Shared& shared) {
  const int part = blockIdx.x % CLUSTER * (COLUMNS / CLUSTER);
  u32 n = 0;
  each_tile(a, [&](int row, int column, u32) {
    for (int k = 0; k < a.inputs; k += PANEL / 2, n++) {
      Barrier& full = shared.inputs.expect(n, (ROWS + COLUMNS) * PANEL);
      start_box(shared.x[n % STAGES], a.x, 0, row, 0, k, full);
      start_box<CLUSTER>(shared.weight[n % STAGES] + part * PANEL, a.weight, 0, column + part, 0, k, full);
    }
  });
  for (int i = 0; i < STAGES; i++) shared.inputs.await_empty(n + i);  // the other block still arrives here
}

DEVICE void multiply_tiles(const Args& a, Shared& shared, int warp) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto release = [&](u32 n) {
    if (threadIdx.x % 128 < CLUSTER) arrive_in(threadIdx.x % 128, shared.inputs.empty[n % STAGES]);
  };
  u32 n = 0;
  each_tile(a, [&](int, int, u32 tile) {
    float c[COLUMNS / 8][4];
    for (int k = 0; k < a.inputs; k += PANEL / 2, n++) {
      const i64 x = descriptor<PANEL>(shared.x[n % STAGES] + warp / 4 * 64 * PANEL);
      const i64 weight = descriptor<PANEL>(shared.weight[n % STAGES]);
      shared.inputs.await_full(n), begin_products();
      UNROLL for (int i = 0; i < PANEL / 16; i += 2) start_product<COLUMNS, FP8>(c, x + i, weight + i, k || i);
      commit_products(), finish_products<1>();
      if (k) release(n - 1);
    }
    shared.results.await_empty(tile);
    finish_products<0>(), pin(c), release(n - 1);
    UNROLL for (int i = 0; i < COLUMNS / 8; i++)
      UNROLL for (int r = 0; r < 2; r++)
        shared.y[16 * warp + 8 * r + g][i ^ g].w[t] = pack(c[i][2 * r] * (1 / UNIT), c[i][2 * r + 1] * (1 / UNIT));
    arrive(shared.results.full[0]);
  });
}

DEVICE void store_tiles(const Args& a, Shared& shared, int warp) {
  constexpr int AHEAD = RESIDUAL ? 11 : FP8 ? 4 : 2;  // rows whose loads are under way
  const int lane = threadIdx.x % 32;
  each_tile(a, [&](int row, int first_column, u32 tile) {
    const int column = first_column + 8 * lane, rows = column < a.outputs ? min(ROWS, a.rows - row) : 0;
    const i64 corner = i64(row) * a.outputs + column;
    const Floats bias = widen(a.bias && rows > 0 ? load(a.bias + column) : Vec{});
    Floats scales;
    UNROLL for (int j = 0; j < 8; j++) scales.f[j] = FP8 && rows > 0 ? a.column_scale[column + j] * UNIT : 1;
    Vec residuals[AHEAD] = {};
    float row_scales[AHEAD];
    auto fetch = [&](int n, int i) {
      if (RESIDUAL && i < rows) residuals[n] = load(a.residual + corner + i * a.outputs);
      if (FP8 && i < rows) row_scales[n] = a.row_scale[row + i];
    };
    UNROLL for (int n = 0; n < AHEAD; n++) fetch(n, warp + n * STORING_WARPS);
    shared.results.await_full(tile);
    for (int base = warp; base < rows; base += AHEAD * STORING_WARPS)
      UNROLL for (int n = 0; n < AHEAD; n++) {
        const int i = base + n * STORING_WARPS;
        Floats y = widen(load(&shared.y[i % ROWS][lane ^ i % 8]));
        const Floats residual = widen(residuals[n]);
        UNROLL for (int j = 0; j < 8; j++) {
          y.f[j] = activate<ACT>((FP8 ? y.f[j] * row_scales[n] * scales.f[j] : y.f[j]) + bias.f[j], 0);
          if (RESIDUAL) y.f[j] += residual.f[j];
        }
        fetch(n, i + AHEAD * STORING_WARPS);
        if (i < rows) *(Vec*)(a.y + corner + i * a.outputs) = narrow(y);
      }
    arrive(shared.results.empty[0]);
  });
}

KERNEL(384, 1) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.inputs.init(1, 2 * CLUSTER), shared.results.init(256, 32 * STORING_WARPS);
  sync_cluster();
  start_next_kernel();
  await_inputs();
  if (warp < 8) multiply_tiles(a, shared, warp);
  else if (warp > 8) store_tiles(a, shared, warp - 9);
  else if (threadIdx.x % 32 == 0) load_tiles(a, shared);
}
