// One step of a beam search, as Job.beam_step takes it, with a warp for each search. It takes only ordinary
// steps. If a hypothesis would end, the rows stand still and repeat their step until the host looks.

struct Args {
  const int* searches;  // [N,3]: the first row, the beams, and the rows with any padding after them
  const int *candidate_ids, *max_new_tokens;
  const float* candidate_logprobs;
  const bool* stop;
  int *last, *pos, *slot, *num_generated, *tokens, *copies;  // copies is [B,4] of zeros, for copy_kv.cu
  float* sum_logprob;
  int per_row, per_token, num_candidates;
};

KERNEL(32, 1) {
  __shared__ int parents[32], chosen[32], slots[32], history[32][32];
  __shared__ float scores[32];
  start_next_kernel();
  await_inputs();
  const int* search = a.searches + 3 * blockIdx.x;
  const int lane = threadIdx.x, first = search[0], beams = search[1], row = first + min(lane, beams - 1);
  const int count = a.num_generated[first], pos = a.pos[first];
  auto token = [&](int beam, int i) -> int& { return a.tokens[(first + beam) * a.per_row + i * a.per_token]; };
  if (count + 1 >= a.max_new_tokens[first]) return;

  // Each beam's candidates are sorted, so the best of all come from merging them.
  for (int beam = 0, next = row * a.num_candidates; beam < beams; beam++) {
    const float offer = lane < beams ? a.sum_logprob[row] + a.candidate_logprobs[next] : -INF, best = max_lanes(offer);
    const int parent = -max_lanes(offer == best ? -lane : -32);
    if (lane == parent) parents[beam] = parent, chosen[beam] = a.candidate_ids[next++], scores[beam] = best;
    __syncthreads();
    if (!(best > -INF) || a.stop[chosen[beam]]) return;
  }

  // A parent's first child keeps its slot. The others move into the slots of beams that died out.
  u32 alive = 0, kept = 0;
  for (int beam = 0; beam < beams; beam++) alive |= 1u << parents[beam];
  for (int beam = 0; beam < beams; beam++) {
    const int parent = parents[beam];
    int home = parent;
    if (kept >> parent & 1) {
      for (home = 0; alive >> home & 1;) home++;
      int same = count;
      for (int i = lane; i < count; i += 32) same = token(parent, i) != token(home, i) ? min(same, i) : same;
      same = -max_lanes(-same);
      const Vec copy = {{u32(a.slot[first + parent]), u32(a.slot[first + home]), u32(pos + 1 - count + same), u32(pos + 1)}};
      if (lane == 0) ((Vec*)a.copies)[first + beam] = copy;
    }
    alive |= 1u << home, kept |= 1u << parent;
    if (lane == 0) slots[beam] = a.slot[first + home];
  }
  __syncthreads();

  for (int i = lane; i <= count; i += 32) {
    for (int beam = 0; beam < beams; beam++) history[beam][lane] = i < count ? token(parents[beam], i) : chosen[beam];
    for (int beam = 0; beam < beams; beam++) token(beam, i) = history[beam][lane];
  }
  for (int i = lane; i < search[2]; i += 32) {
    const int beam = min(i, beams - 1);
    a.last[first + i] = chosen[beam], a.slot[first + i] = slots[beam], a.sum_logprob[first + i] = scores[beam];
    a.pos[first + i] = pos + 1, a.num_generated[first + i] = count + 1;
  }
}
