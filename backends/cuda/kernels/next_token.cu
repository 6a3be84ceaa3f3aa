// refimpl/reference/sampling.py for one row: the logit rules, top-k, top-p, the draw and the row's new state.
// The rules leave two ranges of ids, one of text and one of timestamps, so the logits are never masked.

struct Args {
  const float *logits, *temperature;
  const bool *stop, *suppress, *begin_suppress;
  int *last, *pos, *num_generated, *max_new_tokens, *done, *seed, *tokens, *candidate_ids;
  float *sum_logprob, *candidate_logprobs;
  int pitch, vocabulary, per_row, per_token, eot, timestamp_begin, max_initial, timestamp_end, top_k, num_candidates;
  float top_p;
};

constexpr int THREADS = 1024, AHEAD = 8;

struct Choice {
  float value;
  int id;
};

DEVICE bool beats(Choice x, Choice y) { return x.value > y.value || (x.value == y.value && x.id < y.id); }

// These reduce over the block, and every thread gets the result.
template <class Reduce>
DEVICE float across(float x, Reduce reduce) {
  __shared__ float parts[32];
  x = reduce(x);
  __syncthreads();
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
  __syncthreads();
  return reduce(parts[threadIdx.x % 32]);
}
DEVICE float sum_block(float x) { return across(x, [](float v) { return sum_lanes(v); }); }
DEVICE float max_block(float x) { return across(x, [](float v) { return max_lanes(v); }); }
DEVICE Choice best_in_block(Choice mine) {
  const float value = max_block(mine.value);
  return {value, int(-max_block(mine.value == value ? -mine.id : -INF))};
}

DEVICE u32 hash32(u32 x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// Maps floats to unsigned integers in the same order.
DEVICE float from_rank(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 0x80000000u : ~rank); }

struct Range {
  int from, to, skip_from, skip_to;  // text skips the timestamps, where added tokens follow them
};

KERNEL(THREADS, 1) {
  const int b = blockIdx.x, tid = threadIdx.x;
  start_next_kernel();
  for (int i = 64 * tid; i < a.vocabulary; i += 64 * THREADS) prefetch(a.suppress + i), prefetch(a.stop + i);
  await_inputs();
  const float* logits = a.logits + i64(b) * a.pitch;
  int* tokens = a.tokens + i64(b) * a.per_row;
  const int count = a.num_generated[b], limit = a.max_new_tokens[b], done = a.done[b];
  const float temperature = a.temperature[b];

  Range text = {0, a.vocabulary}, times = {0, 0};
  if (TIMESTAMPS) {
    int latest = 0;
    const int end = min(a.timestamp_end, a.vocabulary);
    auto timed = [&](int i) { return tokens[i * a.per_token] >= a.timestamp_begin && tokens[i * a.per_token] < end; };
    for (int i = tid; i < count; i += THREADS) latest = timed(i) ? max(latest, tokens[i * a.per_token]) : latest;
    const bool after_time = count >= 1 && timed(count - 1);
    const bool after_text = count >= 2 && !timed(count - 2);
    const bool closed = after_time && after_text, opened = after_time && !after_text;
    text = {closed ? a.eot : 0, count ? a.timestamp_begin - 1 : 0};
    if (count && !closed && end < a.vocabulary) text = {0, a.vocabulary, a.timestamp_begin - 1, end};
    times.from = max(a.timestamp_begin, int(max_block(latest)) + !closed);
    times.to = opened ? 0 : count ? end : min(a.timestamp_begin + a.max_initial + 1, end);
  }

  // Calls `visit` on this thread's share of a range, AHEAD logits at a time; suppressed ones are -inf.
  auto scan = [&](Range range, auto visit) {
    for (int base = range.from + tid; base < range.to; base += AHEAD * THREADS) {
      float x[AHEAD];
      bool banned[AHEAD];
      UNROLL for (int j = 0; j < AHEAD; j++) {
        const int id = min(base + j * THREADS, range.to - 1);
        x[j] = logits[id], banned[j] = a.suppress[id] | (count == 0 && a.begin_suppress[id]);
        banned[j] |= id >= range.skip_from && id < range.skip_to;
      }
      UNROLL for (int j = 0; j < AHEAD; j++)
        if (banned[j] || base + j * THREADS >= range.to) x[j] = -INF;
      visit(x, base);
    }
  };
  auto each = [&](auto visit) {
    auto one_by_one = [&](const float (&x)[AHEAD], int base) {
      UNROLL for (int j = 0; j < AHEAD; j++)
        if (x[j] > -INF) visit(Choice{x[j], base + j * THREADS});
    };
    scan(text, one_by_one), scan(times, one_by_one);
  };
  // The likeliest token of a range, and the log of the range's summed exponentials.
  auto summarise = [&](Range range, float& log_total) {
    Choice top = {-1e30f, 0};
    float total = 0;
    scan(range, [&](const float (&x)[AHEAD], int base) {
      const float before = top.value;
      UNROLL for (int j = 0; j < AHEAD; j++)
        if (x[j] > top.value) top = {x[j], base + j * THREADS};
      total *= fast_exp2((before - top.value) * LOG2E);
      UNROLL for (float value : x) total += fast_exp2((value - top.value) * LOG2E);
    });
    const Choice best = best_in_block(top);
    log_total = best.value + logf(sum_block(total * fast_exp2((top.value - best.value) * LOG2E)));
    return best;
  };

  float log_total;
  Choice best = summarise(text, log_total);
  if (times.from < times.to) {
    float log_times;
    const Choice time = summarise(times, log_times);
    if (log_times > best.value) text = {0, 0}, best = time, log_total = log_times;
    else log_total += log1pf(expf(log_times - log_total));
  }

  Choice chosen = best;
  if (temperature > 0 && log_total > -INF) {
    auto tempered = [&](Choice x) { return (x.value - best.value) / temperature; };
    Choice floor = {-INF, a.vocabulary};  // only tokens that beat this may be drawn
    // The k-th largest logit, bit by bit. A bound that keeps exactly k tokens is as good.
    for (u32 rank = 0, bit = 1u << 31; a.top_k && bit; bit >>= 1) {
      const float bound = from_rank(rank | bit);
      float kept = 0;
      each([&](Choice x) { kept += x.value >= bound; });
      if ((kept = sum_block(kept)) >= a.top_k) rank |= bit, floor.value = bound;
      if (kept == a.top_k) break;
    }
    // Top-p needs no sort: draw, and if too much mass lies before the winner, draw among what beats it.
    const Choice kth = floor;
    const u32 stream = hash32(hash32(a.seed[b]) + count);
    while (true) {
      Choice draw = {-INF, 0};
      each([&](Choice x) {
        if (!beats(x, floor) || tempered(x) < -20) return;  // the noise spans less than 20
        const float uniform = (float(hash32(stream ^ hash32(x.id)) >> 9) + 0.5f) / 8388608;
        const Choice noisy = {tempered(x) - logf(-logf(uniform)), x.id};
        if (beats(noisy, draw)) draw = noisy;
      });
      chosen.id = best_in_block(draw).id, chosen.value = logits[chosen.id];
      if (a.top_p >= 1 || chosen.id == best.id) break;
      float before = 0, all = 0;
      each([&](Choice x) {
        const float mass = beats(x, kth) ? fast_exp2(tempered(x) * LOG2E) : 0;
        all += mass, before += beats(x, chosen) ? mass : 0;
      });
      if (!(sum_block(before) > a.top_p * sum_block(all))) break;
      floor = chosen;
    }
  }

  for (int n = 0; n < a.num_candidates; n++) {
    if (tid == 0) a.candidate_ids[b * a.num_candidates + n] = best.id;
    if (tid == 0) a.candidate_logprobs[b * a.num_candidates + n] = best.value - log_total;
    Choice next = {-INF, 0};
    each([&](Choice x) {
      if (beats(best, x) && beats(x, next)) next = x;
    });
    best = best_in_block(next);
  }

  __syncthreads();
  if (tid || done) return;
  tokens[count * a.per_token] = chosen.id;
  a.sum_logprob[b] += log_total > -INF ? chosen.value - log_total : INF - INF;
  a.num_generated[b] = count + 1;
  if (a.stop[chosen.id] || count + 1 >= limit) a.done[b] = 1;
  else a.last[b] = chosen.id, a.pos[b]++;
}
