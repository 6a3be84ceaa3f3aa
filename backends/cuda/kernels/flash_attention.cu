// Flash attention on tensor cores: an online softmax over tiles of 64 keys, with no scores kept.
// A block takes one head of one row; each of its WARPS takes 16 * TILES queries.
// The next tile of keys and values loads while this one is used.

struct Args {
  Heads q, k, v;
  const int *pos, *slot;
  Half* y;
  int queries, keys, group;
  float scale;
};

// A tile lies in shared memory in panels of PANEL bytes for each key, with the 16-byte pieces swizzled over the banks.
constexpr int KEYS = 64, THREADS = 32 * WARPS, PANEL = SIZE % 64 ? 32 : 128, TILE_BYTES = KEYS * SIZE * 2;
static_assert(SHARED == 4 * TILE_BYTES);

DEVICE int place(int key, int d) { return 2 * d / PANEL * KEYS * PANEL + key * PANEL + 2 * d % PANEL; }

DEVICE void start_tile(char* tile, const char* first, int stride, int keys) {
  constexpr int PIECES = PANEL / 16;
  UNROLL for (int step = 0; step < (TILE_BYTES / 16 + THREADS - 1) / THREADS; step++) {
    const u32 i = threadIdx.x + step * THREADS;
    const int key = i / PIECES % KEYS, byte = i / PIECES / KEYS * PANEL + i % PIECES * 16;
    if (TILE_BYTES / 16 % THREADS == 0 || i < TILE_BYTES / 16)
      start_copy(tile + swizzled<PANEL>(16 * i), first + u32(key * stride + byte), key < keys);
  }
}

// With VALUES, c += a V. Otherwise c = a K^T.
template <bool VALUES, int COLUMNS, int STEPS>
DEVICE void multiply(float (&c)[TILES][COLUMNS][4], u32 (&a)[TILES][STEPS][4], const char* tile) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < STEPS; i++)
    UNROLL for (int j = 0; j < COLUMNS; j += 2) {
      const int offset = VALUES ? place(16 * i + lane % 16, 8 * j + lane / 16 * 8)
                                : place(8 * j + lane % 8 + lane / 16 * 8, 16 * i + lane / 8 % 2 * 8);
      const Vec b = load_matrices<VALUES>((const Half*)(tile + swizzled<PANEL>(offset)));
      UNROLL for (int m = 0; m < TILES; m++)
        UNROLL for (int n = 0; n < 2; n++) {
          UNROLL for (float& sum : c[m][j + n]) sum = VALUES || i ? sum : 0;
          mma(c[m][j + n], a[m][i][0], a[m][i][1], a[m][i][2], a[m][i][3], b.w[2 * n], b.w[2 * n + 1]);
        }
    }
}

KERNEL(THREADS, 2) {
  DYNAMIC_SHARED(tiles);  // keys and values, twice over
  const int lane = threadIdx.x % 32, g = lane / 4, t = 2 * (lane % 4), head = blockIdx.x, b = blockIdx.z;
  const int block_first = (gridDim.y - 1 - blockIdx.y) * WARPS * 16 * TILES;  // the longest work goes first
  const int first = block_first + threadIdx.x / 32 * 16 * TILES;
  start_next_kernel();
  await_inputs();

  auto visible_to = [&](int query) {
    return CAUSAL ? min(a.pos[b * a.queries + min(query, a.queries - 1)] + 1, a.keys) : a.keys;
  };
  int end = 0;
  UNROLL for (int i = 0; i < WARPS * 16 * TILES; i += 32) end = max(end, visible_to(block_first + i + lane));
  if (CAUSAL) end = max_lanes(end);
  const int row = a.slot ? a.slot[b] : b;
  const char *k = (char*)at(a.k, row, 0, head / a.group), *v = (char*)at(a.v, row, 0, head / a.group);
  auto keys_at = [&](int base) { return tiles + (base & KEYS ? 2 * TILE_BYTES : 0); };
  auto start_tiles = [&](int base) {
    start_tile(keys_at(base), k, a.k.per_position, end - base);
    start_tile(keys_at(base) + TILE_BYTES, v, a.v.per_position, end - base);
    k += KEYS * a.k.per_position, v += KEYS * a.v.per_position;
  };
  start_tiles(0);

  // A lane sees the queries first + g + 8 r.
  u32 q[TILES][SIZE / 16][4];
  int visible[2 * TILES], fewest = end;
  float y[TILES][SIZE / 8][4] = {}, peak[2 * TILES], total[2 * TILES] = {};
  UNROLL for (int r = 0; r < 2 * TILES; r++) {
    const Half* query = at(a.q, b, min(first + g + 8 * r, a.queries - 1), head);
    UNROLL for (int i = 0; i < SIZE / 8; i++) q[r / 2][i / 2][i % 2 * 2 + r % 2] = *(const u32*)(query + 8 * i + t);
    visible[r] = visible_to(first + g + 8 * r), peak[r] = -1e30f;
    fewest = min(fewest, visible[r]);
  }
  const float scale = a.scale * LOG2E;

  for (int base = 0; base < end; base += KEYS) {
    finish_copies(), __syncthreads();
    if (base + KEYS < end) start_tiles(base + KEYS);
    float s[TILES][KEYS / 8][4];
    u32 p[TILES][KEYS / 16][4];
    multiply<false>(s, q, keys_at(base));
    if (base + KEYS > fewest) {
      UNROLL for (int r = 0; r < 2 * TILES; r++)
        UNROLL for (int i = 0; i < KEYS / 4; i++)
          if (i / 2 * 8 + i % 2 >= visible[r] - base - t) s[r / 2][i / 2][r % 2 * 2 + i % 2] = -INF;
    }
    UNROLL for (int r = 0; r < 2 * TILES; r++) {
      auto score = [&](int i) { return s[r / 2][i / 2][r % 2 * 2 + i % 2]; };
      float top = peak[r];
      UNROLL for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, score(i));
      top = max_lanes<4>(top);
      const float correction = fast_exp2((peak[r] - top) * scale), offset = top * scale;
      peak[r] = top, total[r] *= correction;
      UNROLL for (int i = 0; i < SIZE / 4; i++) y[r / 2][i / 2][r % 2 * 2 + i % 2] *= correction;
      UNROLL for (int i = 0; i < KEYS / 8; i++) {
        const float low = fast_exp2(score(2 * i) * scale - offset), high = fast_exp2(score(2 * i + 1) * scale - offset);
        total[r] += low + high;
        p[r / 2][i / 2][i % 2 * 2 + r % 2] = pack(low, high);
      }
    }
    multiply<true>(y, p, keys_at(base) + TILE_BYTES);
  }

  UNROLL for (int r = 0; r < 2 * TILES; r++) {
    const float share = __fdividef(1, sum_lanes<4>(total[r]));
    const int query = first + g + 8 * r;
    Half* out = a.y + ((i64(b) * a.queries + query) * gridDim.x + head) * SIZE + t;
    UNROLL for (int i = 0; i < SIZE / 8; i++)
      if (query < a.queries)
        *(u32*)(out + 8 * i) = pack(y[r / 2][i][r % 2 * 2] * share, y[r / 2][i][r % 2 * 2 + 1] * share);
  }
}
