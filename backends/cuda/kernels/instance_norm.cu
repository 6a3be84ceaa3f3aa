// Normalises each channel of [B,T,D] over all T, in float32. A block takes one sequence.
// Its threads step through memory by a multiple of D, so each stays with one channel.

struct Args {
  const float *x, *gain, *shift;
  float* y;
  int length;
  float eps;
};

constexpr int THREADS = 1024, STEP = THREADS / D * D;

KERNEL(THREADS, 1) {
  __shared__ float parts[THREADS];
  const int tid = threadIdx.x, channel = tid % D, size = tid < STEP ? a.length * D : 0;
  const i64 first = i64(blockIdx.x) * a.length * D;
  start_next_kernel();
  await_inputs();

  auto mean_of = [&](auto term) {
    float sum = 0;
    _Pragma("unroll 16") for (int i = tid; i < size; i += STEP) sum += term(a.x[first + i]);
    __syncthreads(), parts[tid] = sum, __syncthreads();
    sum = 0;
    for (int i = channel; i < STEP; i += D) sum += parts[i];
    return sum / a.length;
  };
  const float mean = mean_of([](float x) { return x; });
  const float variance = mean_of([&](float x) { return (x - mean) * (x - mean); });
  const float gain = a.gain[channel] / sqrtf(variance + a.eps), shift = a.shift[channel];
  const float* __restrict__ x = a.x + first;
  float* __restrict__ y = a.y + first;
  _Pragma("unroll 16") for (int i = tid; i < size; i += STEP) y[i] = (x[i] - mean) * gain + shift;
}
