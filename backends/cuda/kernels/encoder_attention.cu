// Cross-attention on the encoder's output E, step 2 of 3: softmax(q E^T) E for all the heads of one query.
// E is both the keys and the values of every head, as in multi-head latent attention, so it is read once.
//
// A block takes one split of the keys, KEYS at a time. The heads are the columns of each product, and a warp
// owns a slice of the D channels: it adds its part to the scores, and keeps its part of the result.

struct Args {
  const Half* q;
  const char* states;
  const int* slot;
  Half* partials;
  float *peaks, *totals;
  int queries, keys, keys_per_split;
  float scale;
};

constexpr int THREADS = 32 * WARPS, TILES = (HEADS + 7) / 8, SLICE = D / WARPS, STEPS = SLICE / 16;
constexpr int BYTES = FP8 ? 1 : 2, PITCH = D * BYTES + 16;  // padded, so that rows start in different banks
constexpr float UNIT = FP8 ? E4M3_UNIT : 1;
constexpr float SLACK = 8;  // by which a score, in bits, may pass the peak before the result is rescaled

struct Shared {
  char tiles[STAGES][KEYS * PITCH];
  float scores[WARPS][8 * TILES][KEYS + 4];
  u32 probabilities[8 * TILES][KEYS / 2 + 4];
  float factors[8 * TILES];
};
static_assert(sizeof(Shared) == SHARED && SLICE % 32 == 0 && THREADS >= 64 * TILES && !(FP8 && BF16));

// Calls use(step, a0, a1, a2, a3) with each 16 channels of E, or of E^T, as mma() takes them. In fp8 the
// even channels of the 16 come first, and then the odd ones.
template <bool TRANSPOSE, class Use>
DEVICE void each_fragment(const char* slice, Use use) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < SLICE * BYTES / 32; i++) {
    const Vec v = load_matrices<TRANSPOSE>((const Half*)(slice + lane % 16 * PITCH + 32 * i + lane / 16 * 16));
    UNROLL for (int part = 0; part < 2 / BYTES; part++) {
      Vec x = v;
      UNROLL for (int j = 0; FP8 && j < 4; j++) x.w[j] = from_e4m3(v.w[2 * part + j % 2], j / 2);
      use(i * 2 / BYTES + part, x.w[0], x.w[TRANSPOSE ? 2 : 1], x.w[TRANSPOSE ? 1 : 2], x.w[3]);
    }
  }
}

KERNEL(THREADS, 1) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int tid = threadIdx.x, warp = tid / 32, g = tid % 32 / 4, t = tid % 4;
  const int start = blockIdx.y * a.keys_per_split, end = min(start + a.keys_per_split, a.keys);
  const i64 query = blockIdx.x;
  start_next_kernel();
  await_inputs();

  const char* states = a.states + i64(a.slot[blockIdx.x / a.queries]) * a.keys * D * BYTES;
  auto tile_at = [&](int base) { return shared.tiles[base / KEYS % STAGES]; };
  auto start_tile = [&](int base) {
    constexpr int LANES = THREADS / KEYS;  // for each key
    const int key = tid / LANES, byte = tid % LANES * 16;
    const char* source = states + min(base + key, end - 1) * D * BYTES + byte;
    UNROLL for (int i = 0; i < D * BYTES; i += LANES * 16)
      start_copy(tile_at(base) + key * PITCH + byte + i, source + i, base + key < end);
  };
  start_tile(start);

  u32 q[TILES][STEPS][2];
  UNROLL for (int n = 0; n < TILES; n++)
    UNROLL for (int i = 0; i < STEPS; i++) {
      const u32* from = (const u32*)(a.q + (query * HEADS + min(8 * n + g, HEADS - 1)) * D + warp * SLICE + 16 * i);
      const u32 low = from[FP8 ? 2 * t : t], high = from[FP8 ? 2 * t + 1 : t + 4];
      q[n][i][0] = FP8 ? __byte_perm(low, high, 0x5410) : low;
      q[n][i][1] = FP8 ? __byte_perm(low, high, 0x7632) : high;
    }

  // For the online softmax, a thread takes OWN keys of one head.
  constexpr int OWN = KEYS / 8;
  struct alignas(4 * OWN) Scores {
    float f[OWN];
  };
  const int head = tid / 8, first = tid % 8 * OWN;
  float y[STEPS][TILES][4] = {}, peak = -1e30f, total = 0;
  for (int base = start; base < end; base += KEYS) {
    if (STAGES == 1 && base > start) __syncthreads(), start_tile(base);
    finish_copies(), __syncthreads();
    if (STAGES == 2 && base + KEYS < end) start_tile(base + KEYS);
    const char* slice = tile_at(base) + warp * SLICE * BYTES;

    UNROLL for (int key = 0; key < KEYS; key += 16) {
      float s[TILES][4] = {};
      each_fragment<false>(slice + key * PITCH, [&](int i, u32 a0, u32 a1, u32 a2, u32 a3) {
        UNROLL for (int n = 0; n < TILES; n++) mma(s[n], a0, a1, a2, a3, q[n][i][0], q[n][i][1]);
      });
      UNROLL for (int n = 0; n < TILES; n++)
        UNROLL for (int i = 0; i < 4; i++) shared.scores[warp][8 * n + 2 * t + i % 2][key + g + i / 2 * 8] = s[n][i];
    }
    __syncthreads();

    if (head < 8 * TILES) {
      float score[OWN] = {}, top = -INF;
      UNROLL for (auto& part : shared.scores) {
        const Scores own = *(const Scores*)&part[head][first];
        UNROLL for (int i = 0; i < OWN; i++) score[i] += own.f[i];
      }
      UNROLL for (int i = 0; i < OWN; i++)
        top = fmaxf(top, score[i] = base + first + i < end ? score[i] * (a.scale * LOG2E * UNIT) : -INF);
      top = max_lanes<8>(top), top = top > peak + SLACK ? top : peak;
      const float correction = fast_exp2(peak - top);
      peak = top, total *= correction;
      UNROLL for (int i = 0; i < OWN; i += 2) {
        const float low = fast_exp2(score[i] - top), high = fast_exp2(score[i + 1] - top);
        total += low + high, shared.probabilities[head][(first + i) / 2] = pack(low, high);
      }
      if (first == 0) shared.factors[head] = correction;
    }
    __syncthreads();

    float least = 1;
    UNROLL for (int n = 0; n < 2 * TILES; n++) least = fminf(least, shared.factors[n / 2 * 8 + 2 * t + n % 2]);
    if (least < 0.5f)
      UNROLL for (int n = 0; n < TILES; n++)
        UNROLL for (int i = 0; i < 4 * STEPS; i++) y[i / 4][n][i % 4] *= shared.factors[8 * n + 2 * t + i % 2];
    UNROLL for (int key = 0; key < KEYS; key += 16) {
      u32 p[TILES][2];
      UNROLL for (int n = 0; n < 2 * TILES; n++) p[n / 2][n % 2] = shared.probabilities[n / 2 * 8 + g][key / 2 + t + n % 2 * 4];
      each_fragment<true>(slice + key * PITCH, [&](int i, u32 a0, u32 a1, u32 a2, u32 a3) {
        UNROLL for (int n = 0; n < TILES; n++) mma(y[i][n], a0, a1, a2, a3, p[n][0], p[n][1]);
      });
    }
  }

  // Each split's result is normalised, so that it fits 16 bits. Step 3 weighs them.
  auto record = [&](int h) { return (query * HEADS + h) * gridDim.y + blockIdx.y; };
  total = sum_lanes<8>(total);
  __syncthreads();
  if (head < HEADS && first == 0) {
    a.peaks[record(head)] = peak, a.totals[record(head)] = total;
    shared.factors[head] = __fdividef(UNIT, total);
  }
  __syncthreads();
  UNROLL for (int n = 0; n < TILES; n++)
    UNROLL for (int j = 0; j < 2; j++) {
      const int h = 8 * n + 2 * t + j;
      if (h >= HEADS) continue;
      const float share = shared.factors[h];
      Half* out = a.partials + record(h) * D + warp * SLICE + (FP8 ? 2 * g : g);
      UNROLL for (int i = 0; i < STEPS; i++) {
        const u32 two = pack(y[i][n][j] * share, y[i][n][j + 2] * share);
        if (FP8) *(u32*)(out + 16 * i) = two;
        else out[16 * i] = two, out[16 * i + 8] = two >> 16;
      }
    }
}
