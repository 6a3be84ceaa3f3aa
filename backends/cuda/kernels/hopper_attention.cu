// Flash attention on Hopper, in the manner of FlashAttention-3.
//
// A block stays on its processor, and takes one head's 64 * GROUPS queries after another. Its last warpgroup
// only loads tiles, through the TMA. Each of the others takes 64 queries, and they use the tensor cores by
// turns, so that one's softmax runs during another's products.

struct Args {
  TensorMap q, k, v;
  const int *pos, *slot;
  Half* y;
  int batch, heads, queries, keys, group;
  float scale;
};

// A tile lies in panels, each with PANEL bytes of every row.
constexpr int QUERIES = 64 * GROUPS, KEYS = 128, PANEL = SIZE % 64 ? 32 : 128, PANELS = 2 * SIZE / PANEL;

struct Shared {
  char q[2][PANELS][QUERIES * PANEL], k[STAGES][PANELS][KEYS * PANEL], v[STAGES][PANELS][KEYS * PANEL];
  Ring<2> q_ring;
  Ring<STAGES> k_ring, v_ring;
};
static_assert(sizeof(Shared) <= SHARED);

struct Item {
  int b, head, first, end;  // its queries start at `first`, and see no key from `end` on
};

DEVICE int visible_to(const Args& a, int b, int query) {
  return CAUSAL ? min(a.pos[b * a.queries + min(query, a.queries - 1)] + 1, a.keys) : a.keys;
}

// Calls `visit` with each of this block's items. Causal ones come longest first, and others by head.
template <class Visit>
DEVICE void each_item(const Args& a, Visit visit) {
  const u32 heads = a.batch * a.heads, parts = (a.queries + QUERIES - 1) / QUERIES;
  for (u32 round = 0;; round++) {
    const u32 i = round * gridDim.x + (CAUSAL && round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (i >= heads * parts) return;
    const int head = CAUSAL ? i % heads : i / parts, part = CAUSAL ? parts - 1 - i / heads : i % parts;
    Item item = {head / a.heads, head % a.heads, part * QUERIES, 0};
    UNROLL for (int j = 0; j < QUERIES; j += 32) item.end = max(item.end, visible_to(a, item.b, item.first + j + threadIdx.x % 32));
    if (CAUSAL) item.end = max_lanes(item.end);
    visit(item, round);
  }
}

DEVICE void load_tiles(const Args& a, Shared& shared) {
  u32 n = 0;
  each_item(a, [&](Item item, u32 round) {
    auto start = [&](char* tile, int rows, Barrier& barrier, const TensorMap& map, int b, int first, int head) {
      UNROLL for (int i = 0; i < PANELS; i++) start_box(tile + i * rows * PANEL, map, b, first, head, i * PANEL / 2, barrier);
    };
    if (threadIdx.x % 32) return;
    const int row = a.slot ? a.slot[item.b] : item.b, head = item.head / a.group;
    start(shared.q[round % 2][0], QUERIES, shared.q_ring.expect(round, sizeof shared.q[0]), a.q, item.b, item.first, item.head);
    _Pragma("unroll 1") for (int base = 0; base < item.end; base += KEYS, n++) {
      start(shared.k[n % STAGES][0], KEYS, shared.k_ring.expect(n, sizeof shared.k[0]), a.k, row, base, head);
      start(shared.v[n % STAGES][0], KEYS, shared.v_ring.expect(n, sizeof shared.v[0]), a.v, row, base, head);
    }
  });
}

DEVICE void attend(const Args& a, Shared& shared, int warp) {
  const int warpgroup = warp / 4, g = threadIdx.x % 32 / 4, t = 2 * (threadIdx.x % 4);
  const float scale = a.scale * LOG2E;
  auto release = [](Barrier& barrier) {
    if (threadIdx.x % 128 == 0) arrive(barrier);
  };
  if (warpgroup == GROUPS - 1) give_turn(1);
  u32 n = 0;  // counts the tiles of keys

  each_item(a, [&](Item item, u32 round) {
    // A lane has the queries first + 8 r. `s` holds a tile's scores and then their exponentials.
    const int first = item.first + 16 * warp + g;
    const int visible[2] = {visible_to(a, item.b, first), visible_to(a, item.b, first + 8)};
    float s[KEYS / 8][4], y[SIZE / 8][4] = {}, peak[2] = {-1e30f, -1e30f}, total[2] = {}, correction[2];
    u32 p[KEYS / 16][4];

    auto start_scores = [&] {
      const i64 q = descriptor<PANEL>(shared.q[round % 2][0] + 64 * PANEL * warpgroup);
      const i64 k = descriptor<PANEL>(shared.k[n % STAGES]);
      shared.k_ring.await_full(n);
      await_turn(1 + warpgroup);
      begin_products();
      UNROLL for (int byte = 0; byte < 2 * SIZE; byte += 32) {
        const int panel = byte / PANEL * PANEL, within = byte % PANEL;
        start_product<KEYS>(s, q + (panel * QUERIES + within) / 16, k + (panel * KEYS + within) / 16, byte > 0);
      }
      commit_products();
    };
    auto start_values = [&](u32 tile) {
      const i64 v = descriptor<PANEL>(shared.v[tile % STAGES]);
      shared.v_ring.await_full(tile);
      pin(y), pin(p), begin_products();
      UNROLL for (int i = 0; i < KEYS / 16; i++)
        UNROLL for (int j = 0; j < PANELS; j++) start_product<PANEL / 2>(y + j * PANEL / 16, p[i], v + (j * KEYS + 16 * i) * PANEL / 16);
      commit_products();
    };
    auto pass_turn = [&] { give_turn(1 + (warpgroup + 1) % GROUPS); };
    auto softmax = [&](int base) {
      pin(s), release(shared.k_ring.empty[n++ % STAGES]);
      if (base + KEYS > min(visible[0], visible[1])) {
        UNROLL for (int i = 0; i < KEYS / 2; i++)
          if (i / 4 * 8 + i % 2 >= visible[i / 2 % 2] - base - t) s[i / 4][i % 4] = -INF;
      }
      float top[4] = {peak[0], peak[0], peak[1], peak[1]}, sums[4] = {};
      UNROLL for (int i = 0; i < KEYS / 2; i++) top[i % 4] = fmaxf(top[i % 4], s[i / 4][i % 4]);
      UNROLL for (int r = 0; r < 2; r++) {
        const float highest = max_lanes<4>(fmaxf(top[2 * r], top[2 * r + 1]));
        correction[r] = fast_exp2((peak[r] - highest) * scale), peak[r] = highest;
      }
      UNROLL for (int i = 0; i < KEYS / 2; i++) {
        float& x = s[i / 4][i % 4];
        x = fast_exp2(fmaf(x, scale, -(peak[i / 2 % 2] * scale)));
        sums[i % 4] = i < 4 ? x : sums[i % 4] + x;
      }
      UNROLL for (int r = 0; r < 2; r++) total[r] = total[r] * correction[r] + sums[2 * r] + sums[2 * r + 1];
    };
    auto finish_values = [&](u32 tile) {
      finish_products<0>(), pin(y), pin(p), release(shared.v_ring.empty[tile % STAGES]);
    };
    auto pack_and_rescale = [&] {
      UNROLL for (int i = 0; i < KEYS / 4; i++) p[i / 4][i % 4] = pack(s[i / 2][i % 2 * 2], s[i / 2][i % 2 * 2 + 1]);
      UNROLL for (int i = 0; i < SIZE / 2; i++) y[i / 4][i % 4] *= correction[i / 2 % 2];
    };

    shared.q_ring.await_full(round);
    start_scores(), pass_turn(), finish_products<0>(), softmax(0), pack_and_rescale();
    for (int base = KEYS; base < item.end; base += KEYS) {
      start_scores(), start_values(n - 1), pass_turn();
      finish_products<1>(), softmax(base);
      // ptxas would wait for the values before the softmax, but not past this other wait, which is long over.
      if (GROUPS == 3 || SIZE == 128) pin(s), shared.q_ring.await_full(round);
      finish_values(n - 2), pack_and_rescale();
    }
    release(shared.q_ring.empty[round % 2]);
    start_values(n - 1), finish_values(n - 1);

    UNROLL for (int r = 0; r < 2; r++) {
      const float share = __fdividef(1, sum_lanes<4>(total[r]));
      Half* out = a.y + ((i64(item.b) * a.queries + first + 8 * r) * a.heads + item.head) * SIZE + t;
      if (first + 8 * r >= a.queries) continue;
      UNROLL for (int i = 0; i < SIZE / 8; i++) *(u32*)(out + 8 * i) = pack(y[i][2 * r] * share, y[i][2 * r + 1] * share);
    }
  });
}

KERNEL(128 * (GROUPS + 1), 1) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.q_ring.init(1, GROUPS), shared.k_ring.init(1, GROUPS), shared.v_ring.init(1, GROUPS);
  sync_cluster();
  start_next_kernel();
  await_inputs();
  if (warp >= 4 * GROUPS) {
    keep_registers<GROUPS == 2 ? 56 : 32>();
    if (warp == 4 * GROUPS) load_tiles(a, shared);
  } else {
    take_registers<GROUPS == 2 ? 224 : 160>();
    attend(a, shared, warp);
  }
}
