// Takes the place of kernels/hardware.cuh, and adds the CUDA built-ins that the kernels use.

#include "fibers.h"

#define DEVICE inline
#define __shared__ static
#define DYNAMIC_SHARED(name) alignas(1024) static char name[SHARED]
#define KERNEL(threads, blocks)                                             \
  static void kernel(const Args a);                                         \
  extern "C" const int most_threads = threads, args_size = sizeof(Args);    \
  extern "C" void entry(const void* bytes) {                                \
    Args args;                                                              \
    __builtin_memcpy(&args, bytes, sizeof args);                            \
    kernel(args);                                                           \
  }                                                                         \
  static void kernel(const Args a)

extern "C" float rintf(float), fabsf(float), logf(float), log1pf(float), expf(float), exp2f(float), sqrtf(float),
    sinf(float), cosf(float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
#define __sinf sinf
#define __cosf cosf
#define fast_exp2 exp2f

inline u32 __byte_perm(u32 a, u32 b, u32 picks) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u32((i64(b) << 32 | a) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline float __shfl_xor_sync(u32, float x, int step) {
  my_mailbox().values[0] = x;
  return exchange()[threadIdx.x % 32 ^ step].values[0];
}

inline float widen(Half h) { return BF16 ? __uint_as_float(u32(h) << 16) : float(__builtin_bit_cast(_Float16, h)); }

inline Half narrow(float f) {
  const u32 bits = __builtin_bit_cast(u32, f);
  if (!BF16) return __builtin_bit_cast(Half, _Float16(f));
  return f != f ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 pack(float low, float high) { return narrow(low) | u32(narrow(high)) << 16; }

inline u32 pack_e4m3(float low, float high) {
  auto one = [](float x) {
    float size = fminf(x < 0 ? -x : x, 448), step = 1.f / 512;
    u32 bits = 0;
    while (size >= 16 * step) step *= 2, bits += 8;
    return x != x ? 127 : bits + u32(rintf(size / step)) + (x < 0) * 128;
  };
  return ARCH >= 89 ? one(low) | one(high) << 8 : 0;
}

inline float widen_e4m3(u32 byte);

inline u32 fma2(u32 a, u32 b, u32 c) {
  auto one = [&](int shift) { return widen(Half(a >> shift)) * widen(Half(b >> shift)) + widen(Half(c >> shift)); };
  return pack(one(0), one(16));
}

[[gnu::noinline, gnu::optimize(2)]] static void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const u32 pairs[6] = {a0, a2, a1, a3, b0, b1};  // four k of row g, of row g + 8, and of column g
  float* mine = my_mailbox().values;
  for (int i = 0; i < 12; i++) mine[i] = widen(Half(pairs[i / 2] >> i % 2 * 16));
  const Lane* lanes = exchange();
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; i++) {
    float sum = c[i];
    for (int lane = 0; lane < 4; lane++) {
      const float *a = lanes[4 * g + lane].values + i / 2 * 4, *b = lanes[4 * (t + i % 2) + lane].values + 8;
      sum += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
    }
    c[i] = sum;
  }
}

template <bool TRANSPOSE>
[[gnu::noinline]] Vec load_matrices(const Half* row) {
  my_mailbox().row = row;
  const Lane* lanes = exchange();
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
  Vec v;
  for (int m = 0; m < 4; m++) {
    auto element = [&](int j) { return u32(TRANSPOSE ? lanes[8 * m + t + j].row[g] : lanes[8 * m + g].row[t + j]); };
    v.w[m] = element(0) | element(1) << 16;
  }
  return v;
}

inline Vec load_constant(const void* p) { return *(const Vec*)p; }
inline float load_fresh(const float* p) { return *p; }
inline bool arrive(u32* count, u32 blocks) { return (*count = (*count + 1) % blocks) == 0; }
inline void prefetch(const void*) {}
inline void start_next_kernel() {}
inline void await_inputs() {}
