// The rows that a convolution multiplies: each holds `taps` neighbouring positions, with zeros past the ends.
// Those positions are adjacent in x, so a row is one copy.

struct Args {
  const Half* x;
  Half* y;
  int length, channels, taps, stride;
};

KERNEL(128, 1) {
  const int width = a.taps * a.channels, start = (int(blockIdx.x) * a.stride - a.taps / 2) * a.channels;
  const Half* x = a.x + i64(blockIdx.y) * a.length * a.channels;
  Half* y = a.y + (i64(blockIdx.y) * gridDim.x + blockIdx.x) * width;
  start_next_kernel();
  await_inputs();
  _Pragma("unroll 4") for (int i = threadIdx.x * 8; i < width; i += 128 * 8) {
    if (0 <= start + i && start + i < a.length * a.channels) *(Vec*)(y + i) = load(x + start + i);
    else *(Vec*)(y + i) = Vec{};
  }
}
