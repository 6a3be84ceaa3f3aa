// The activation after a large matmul: cuBLAS's own GELU is the tanh form. y may be x, except with SwiGLU.
// It starts at the end of x, which the matmul wrote last and is still in the L2 cache.

struct Args {
  const Half* x;
  Half* y;
  i64 size;
  int width;
};

KERNEL(256, 1) {
  const i64 first = i64(gridDim.x - 1 - blockIdx.x) * 4096 + threadIdx.x * 8;
  start_next_kernel();
  await_inputs();
  Vec x[2] = {}, ups[2] = {};
  UNROLL for (int n = 0; n < 2; n++) {
    const i64 i = first + 2048 * n, from = ACT == SWIGLU ? i + i / a.width * a.width : i;
    if (i < a.size) x[n] = load(a.x + from);
    if (i < a.size && ACT == SWIGLU) ups[n] = load(a.x + from + a.width);
  }
  UNROLL for (int n = 0; n < 2; n++) {
    Floats y = widen(x[n]), up = widen(ups[n]);
    UNROLL for (int j = 0; j < 8; j++) y.f[j] = activate<ACT>(y.f[j], up.f[j]);
    if (first + 2048 * n < a.size) *(Vec*)(a.y + first + 2048 * n) = narrow(y);
  }
}
