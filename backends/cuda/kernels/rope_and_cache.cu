// Rotates queries and keys (if ROTATE), and writes keys and values into a cache (if SCATTER).
// A block takes one position. A tensor with no heads is left out.

struct Args {
  Heads q, k, v, q_out, k_out, v_out;
  const float* inv_freq;
  const int *pos, *slot;
  int q_heads, k_heads;
};

constexpr int LANES = SIZE / 8, HEADS_AT_ONCE = 128 / LANES;

KERNEL(128, 1) {
  const int t = blockIdx.x, b = blockIdx.y, offset = threadIdx.x % LANES * 8, first = threadIdx.x / LANES;
  start_next_kernel();
  await_inputs();
  if (first >= HEADS_AT_ONCE) return;
  const int pos = a.pos[b * gridDim.x + t];
  const int row = SCATTER && a.slot ? a.slot[b] : b, place = SCATTER ? pos : t;
#if ROTATE
  const Rotation<SIZE> rotation(a.inv_freq, pos, offset);
  auto rotated = [&](const Half* head) { return rotation.of(head); };
#else
  auto rotated = [&](const Half* head) { return load(head + offset); };
#endif
  for (int h = first; h < a.q_heads; h += HEADS_AT_ONCE) *(Vec*)(at(a.q_out, b, t, h) + offset) = rotated(at(a.q, b, t, h));
  for (int h = first; h < a.k_heads; h += HEADS_AT_ONCE) {
    // With a run-time condition in place of SCATTER, NVRTC 12.0 and 12.4 never finish compiling this.
    const Vec k = rotated(at(a.k, b, t, h)), v = SCATTER ? load(at(a.v, b, t, h) + offset) : Vec{};
    *(Vec*)(at(a.k_out, row, place, h) + offset) = k;
    if (SCATTER) *(Vec*)(at(a.v_out, row, place, h) + offset) = v;
  }
}
