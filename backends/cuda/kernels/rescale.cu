// After an fp8 matmul, where cuBLASLt cannot scale each row: y = act(y * scales + bias) + residual, in place.

struct Args {
  Half* y;
  const Half *bias, *residual;
  const float *row_scale, *column_scale;
  int width;
  float factor;
};

KERNEL(128, 1) {
  const i64 row = blockIdx.x;
  start_next_kernel();
  await_inputs();
  const float scale = a.row_scale[row] * a.factor;
  _Pragma("unroll 2") for (int i = threadIdx.x * 8; i < a.width; i += 128 * 8) {
    Floats y = widen(load(a.y + row * a.width + i));
    const Floats bias = widen(a.bias ? load(a.bias + i) : Vec{});
    const Floats residual = widen(a.residual ? load(a.residual + row * a.width + i) : Vec{});
    UNROLL for (int j = 0; j < 8; j++)
      y.f[j] = activate<ACT>(y.f[j] * scale * a.column_scale[i + j] + bias.f[j], 0) + residual.f[j];
    *(Vec*)(a.y + row * a.width + i) = narrow(y);
  }
}
