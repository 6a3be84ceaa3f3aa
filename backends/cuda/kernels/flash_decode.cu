// Attention for one query at a time, where reading the cache is all the cost.
//
// A block takes a stretch of the keys for GROUP query heads that share them, with LANES lanes to a key.
// The block that finishes last merges the stretches. With FRESH, this step's key and value are given apart:
// the kernel rotates (if ROTATE) and stores them itself, which saves a launch in every layer.

struct Args {
  Heads q, k, v, new_k, new_v;
  const float* inv_freq;
  const int *pos, *slot;
  float* partials;
  u32* arrivals;
  Half* y;
  int queries, keys, group;
  float scale;
};

constexpr int LANES = SIZE <= 32 ? 4 : SIZE <= 64 ? 8 : SIZE <= 128 ? 16 : 32;
constexpr int DEPTH = 4;  // keys that a lane has in flight
constexpr int THREADS = 32 * WARPS, TEAMS = THREADS / LANES, SWEEP = TEAMS * DEPTH;
constexpr int PEAK = SIZE, TOTAL = SIZE + 1, RECORD = SIZE + 2;  // a partial result: SIZE sums, then these

struct Merged {
  float peak = -1e30f, total = 0, value = 0;

  DEVICE void add(float other_peak, float other_total, float other_value) {
    const float top = fmaxf(peak, other_peak), mine = fast_exp2(peak - top), theirs = fast_exp2(other_peak - top);
    peak = top, total = total * mine + other_total * theirs, value = value * mine + other_value * theirs;
  }
};

KERNEL(THREADS, 1) {
  __shared__ float records[WARPS][GROUP][RECORD];
  __shared__ bool is_last;
  const int tid = threadIdx.x, team = tid / LANES;
  const bool idle = tid % LANES * 8 >= SIZE;  // a head of 80 uses 10 lanes of 16
  const int offset = idle ? 0 : tid % LANES * 8;
  const int query = blockIdx.z, b = query / a.queries, t = query % a.queries;
  const int head = blockIdx.y * GROUP, key_head = head / a.group;
  start_next_kernel();

  // Positions and slots change only between steps, so they may be read before the wait.
  const int length = a.pos ? min(a.pos[query] + 1, a.keys) : a.keys, row = a.slot ? a.slot[b] : b;
  const int stretch = ((length + gridDim.x - 1) / gridDim.x + SWEEP - 1) / SWEEP * SWEEP;
  const int splits = (length + stretch - 1) / stretch, start = blockIdx.x * stretch, end = min(start + stretch, length);
  const int cached = FRESH ? min(end, length - 1) : end;
  auto key = [&](int i) { return at(a.k, row, i, key_head) + offset; };
  auto value = [&](int i) { return at(a.v, row, i, key_head) + offset; };
  UNROLL for (int u = 0; u < DEPTH; u++)
    if (const int i = start + u * TEAMS + team; i < cached && tid % 2 == 0) prefetch(key(i)), prefetch(value(i));
#if ROTATE
  const Rotation<SIZE> rotation(a.inv_freq, length - 1, offset);
  auto rotated = [&](const Half* x) { return rotation.of(x); };
#else
  auto rotated = [&](const Half* x) { return load(x + offset); };
#endif
  await_inputs();
  if (start >= end) return;

  Vec k[DEPTH], v[DEPTH];
  auto fetch = [&](int base) {
    UNROLL for (int u = 0; u < DEPTH; u++) {
      const int i = base + u * TEAMS + team;
      k[u] = i < cached ? load(key(i)) : Vec{};
      v[u] = i < cached ? load(value(i)) : Vec{};
    }
  };
  fetch(start);
  Floats q[GROUP], y[GROUP] = {};
  float peak[GROUP], total[GROUP] = {};
  UNROLL for (int h = 0; h < GROUP; h++) q[h] = widen(rotated(at(a.q, b, t, head + h))), peak[h] = -1e30f;
  const Vec new_k = FRESH ? rotated(at(a.new_k, b, t, key_head)) : Vec{};
  const Vec new_v = FRESH ? load(at(a.new_v, b, t, key_head) + offset) : Vec{};
  if (FRESH && end == length && team == 0 && !idle && head % a.group == 0)
    *(Vec*)key(length - 1) = new_k, *(Vec*)value(length - 1) = new_v;
  const float scale = idle ? 0 : a.scale * LOG2E;

  for (int base = start;;) {
    float s[GROUP][DEPTH];
    UNROLL for (int u = 0; u < DEPTH; u++) {
      const int i = base + u * TEAMS + team;
      if (FRESH && i == length - 1) k[u] = new_k, v[u] = new_v;
      const Floats x = widen(k[u]);
      UNROLL for (int h = 0; h < GROUP; h++) {
        float dot = 0;
        UNROLL for (int j = 0; j < 8; j++) dot += q[h].f[j] * x.f[j];
        dot = sum_lanes<LANES>(dot * scale);
        s[h][u] = i < end ? dot : -INF;
      }
    }
    UNROLL for (int h = 0; h < GROUP; h++) {
      float top = peak[h];
      UNROLL for (float score : s[h]) top = fmaxf(top, score);
      const float correction = fast_exp2(peak[h] - top);
      peak[h] = top, total[h] *= correction;
      UNROLL for (float& sum : y[h].f) sum *= correction;
      UNROLL for (int u = 0; u < DEPTH; u++) {
        const float p = fast_exp2(s[h][u] - top);
        const Floats x = widen(v[u]);
        total[h] += p;
        UNROLL for (int j = 0; j < 8; j++) y[h].f[j] += p * x.f[j];
      }
    }
    if ((base += SWEEP) >= end) break;
    fetch(base);
  }

  // Merge the teams of a warp, then the warps, then the blocks.
  UNROLL for (int h = 0; h < GROUP; h++) {
    const float top = max_lanes(peak[h]), correction = fast_exp2(peak[h] - top);
    auto over_teams = [&](float x) {
      x *= correction;
      UNROLL for (int step = LANES; step < 32; step *= 2) x += __shfl_xor_sync(~0u, x, step);
      return x;
    };
    float* record = records[tid / 32][h];
    UNROLL for (int j = 0; j < 8; j++)
      if (const float sum = over_teams(y[h].f[j]); tid % 32 < SIZE / 8) record[offset + j] = sum;
    if (const float sum = over_teams(total[h]); tid % 32 == 0) record[PEAK] = top, record[TOTAL] = sum;
  }
  __syncthreads();

  const i64 first = i64(query) * gridDim.y * GROUP + head;
  auto partial = [&](int h, int split) { return a.partials + ((first + h) * gridDim.x + split) * RECORD; };
  for (int i = tid; i < GROUP * SIZE; i += THREADS) {
    const int h = i / SIZE, d = i % SIZE;
    Merged all;
    UNROLL for (auto& warp : records) all.peak = fmaxf(all.peak, warp[h][PEAK]);
    UNROLL for (auto& warp : records) {
      const float correction = fast_exp2(warp[h][PEAK] - all.peak);
      all.total += warp[h][TOTAL] * correction, all.value += warp[h][d] * correction;
    }
    if (splits == 1) {
      a.y[first * SIZE + i] = narrow(__fdividef(all.value, all.total));
      continue;
    }
    float* record = partial(h, blockIdx.x);
    record[d] = all.value;
    if (d == 0) record[PEAK] = all.peak, record[TOTAL] = all.total;
  }
  if (splits == 1) return;
  __syncthreads();
  if (tid == 0) is_last = arrive(a.arrivals + first, splits);
  __syncthreads();

  for (int i = tid; is_last && i < GROUP * SIZE; i += THREADS) {
    Merged all;
    for (int base = 0; base < splits; base += 12) {
      float parts[12][3];  // all loads start before the first is used
      UNROLL for (int j = 0; j < 12; j++) {
        const float* record = partial(i / SIZE, min(base + j, splits - 1));
        parts[j][0] = load_fresh(record + PEAK), parts[j][1] = load_fresh(record + TOTAL);
        parts[j][2] = load_fresh(record + i % SIZE);
      }
      UNROLL for (int j = 0; j < 12; j++)
        if (base + j < splits) all.add(parts[j][0], parts[j][1], parts[j][2]);
    }
    a.y[first * SIZE + i] = narrow(__fdividef(all.value, all.total));
  }
}
