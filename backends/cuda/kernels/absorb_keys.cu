// Cross-attention on the encoder's output, step 1 of 3: y = q W_k for each head, [rows, heads, D].
// A block takes 64 columns of one head's SIZE rows of W_k, and each of its warps takes 16 rows of q.

struct Args {
  const Half* q;
  const char* weight;
  const float* scale;
  Half* y;
  int rows;
};

constexpr float BOOST = INT8 ? 256 : 1;  // int8's scales go into q, which they would make subnormal

KERNEL(128, 1) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = 2 * (lane % 4), head = blockIdx.y, heads = gridDim.y;
  const int first_row = blockIdx.z * 64 + threadIdx.x / 32 * 16, first_column = blockIdx.x * 64;
  start_next_kernel();
  if (first_row >= a.rows) return;

  // A lane loads eight adjacent columns, and gives one to each of eight products.
  Vec weights[SIZE / 16][4];
  UNROLL for (int i = 0; i < SIZE / 4; i++)
    weights[i / 4][i % 4] = load_weights<INT8>(a.weight, i64(head * SIZE + i / 2 * 8 + t + i % 2) * D + first_column + 8 * g);
  await_inputs();
  float y[8][4] = {};
  UNROLL for (int step = 0; step < SIZE / 16; step++) {
    u32 q[4];
    const Vec* w = weights[step];
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = min(first_row + g + i % 2 * 8, a.rows - 1), k = head * SIZE + 16 * step + i / 2 * 8 + t;
      q[i] = *(const u32*)(a.q + i64(row) * heads * SIZE + k);
      if (INT8) q[i] = pack(widen(Half(q[i])) * a.scale[k] * BOOST, widen(Half(q[i] >> 16)) * a.scale[k + 1] * BOOST);
    }
    UNROLL for (int n = 0; n < 8; n++) {
      auto pair = [&](int i) { return __byte_perm(w[i].w[n / 2], w[i + 1].w[n / 2], n % 2 ? 0x7632 : 0x5410); };
      mma(y[n], q[0], q[1], q[2], q[3], pair(0), pair(2));
    }
  }

  UNROLL for (int i = 0; i < 4; i++) {
    const i64 row = first_row + g + i / 2 * 8;
    Floats out;
    UNROLL for (int n = 0; n < 8; n++) out.f[n] = y[n][i] * (1 / BOOST);
    if (row < a.rows) *(Vec*)(a.y + (row * heads + head) * D + first_column + 8 * (t + i % 2)) = narrow(out);
  }
}
