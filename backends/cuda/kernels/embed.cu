// Rows of a table, plus a residual. Without ids it takes every row, which widens an int8 matrix.

struct Args {
  const int* ids;
  const char* table;
  const float* scale;
  const Half* residual;
  Half* y;
  int width;
};

KERNEL(128, 1) {
  const i64 row = blockIdx.x;
  start_next_kernel();
  await_inputs();
  const i64 id = a.ids ? a.ids[row] : row;
  const float scale = INT8 ? a.scale[id] : 1;
  _Pragma("unroll 4") for (int i = threadIdx.x * 8; i < a.width; i += 128 * 8) {
    Floats y = widen(load_weights<INT8>(a.table, id * a.width + i));
    const Floats residual = widen(a.residual ? load(a.residual + row * a.width + i) : Vec{});
    UNROLL for (int j = 0; j < 8; j++) y.f[j] = y.f[j] * scale + residual.f[j];
    *(Vec*)(a.y + row * a.width + i) = narrow(y);
  }
}
