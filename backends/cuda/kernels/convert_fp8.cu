// Converts through E4M3, with no scale. FROM_FP8 and TO_FP8 say which sides are bytes; if neither, it rounds.

struct Args {
  const char* x;
  char* y;
  i64 size;
};

KERNEL(256, 1) {
  const i64 i = (i64(blockIdx.x) * 256 + threadIdx.x) * 8;
  start_next_kernel();
  await_inputs();
  if (i >= a.size) return;
  const i64 bytes = FROM_FP8 ? *(const i64*)(a.x + i) : to_e4m3(widen(load(a.x + 2 * i)));
  Floats y;
  UNROLL for (int j = 0; j < 8; j++) y.f[j] = widen_e4m3(u32(bytes >> 8 * j));
  if (TO_FP8) *(i64*)(a.y + i) = bytes;
  else *(Vec*)(a.y + 2 * i) = narrow(y);
}
