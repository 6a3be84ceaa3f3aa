// What several kernels share.

#define UNROLL _Pragma("unroll")
#define INF __uint_as_float(0x7f800000u)
constexpr float LOG2E = 1.4426950408889634f;
constexpr u32 ONES = BF16 ? 0x3f803f80u : 0x3c003c00u, SIGNS = 0x80008000u;

DEVICE Half* at(const Heads& x, int row, int position, int head) {
  return (Half*)(x.data + row * x.per_row + position * x.per_position + head * x.per_head);
}

DEVICE Vec load(const void* p) { return *(const Vec*)p; }

// Where the swizzle puts a byte of a panel whose rows are WIDTH bytes long.
template <int WIDTH>
DEVICE u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & WIDTH - 16); }

struct Floats {
  float f[8];
};

DEVICE Floats widen(const Vec& v) {
  Floats x;
  UNROLL for (int i = 0; i < 8; i++) x.f[i] = widen(Half(v.w[i / 2] >> i % 2 * 16));
  return x;
}

DEVICE Vec narrow(const Floats& x) {
  Vec v;
  UNROLL for (int i = 0; i < 4; i++) v.w[i] = pack(x.f[2 * i], x.f[2 * i + 1]);
  return v;
}

// Eight int8 as halves, exactly. In the mantissa of a power of two whose last bit is worth 1, a byte's
// low seven bits add their value and its sign bit adds 128, so one subtraction leaves the number.
DEVICE Vec from_int8(u32 first, u32 second) {
  constexpr u32 BASE = BF16 ? 0x43004300u : 0x64006400u;
  Vec v;
  UNROLL for (int i = 0; i < 4; i++) {
    u32 two = __byte_perm(i < 2 ? first : second, 0, i % 2 ? 0x4342 : 0x4140);
    v.w[i] = fma2((two & 0x00800080u) | BASE, ONES | SIGNS, (two & 0x007f007fu) | BASE);
  }
  return v;
}

// Eight weights as halves, from this element on.
template <bool IS_INT8>
DEVICE Vec load_weights(const char* weights, i64 index) {
  if (!IS_INT8) return load(weights + 2 * index);
  const i64 bytes = *(const i64*)(weights + index);
  return from_int8(u32(bytes), u32(bytes >> 32));
}

// c += [low; high] b^T over 32 values of k, of which each lane has the same eight on both sides.
DEVICE void multiply(float (&c)[4], const Vec& low, const Vec& high, const Vec& b) {
  mma(c, low.w[0], high.w[0], low.w[1], high.w[1], b.w[0], b.w[1]);
  mma(c, low.w[2], high.w[2], low.w[3], high.w[3], b.w[2], b.w[3]);
}

DEVICE i64 to_e4m3(const Floats& x) {
  i64 bytes = 0;
  UNROLL for (int i = 0; i < 8; i += 2) bytes |= i64(pack_e4m3(x.f[i], x.f[i + 1])) << 8 * i;
  return bytes;
}

// The even or the odd two of four E4M3 bytes, as float16. Only the bits move, so the values are too small
// by a factor of E4M3_UNIT, which is the difference between the two exponents' biases.
constexpr float E4M3_UNIT = 256;
DEVICE u32 from_e4m3(u32 bytes, bool odd) {
  if (!odd) bytes <<= 8;
  return (bytes & SIGNS) | (bytes & 0x7f007f00u) >> 1;
}

DEVICE float widen_e4m3(u32 byte) {
  const int exponent = byte >> 3 & 15, mantissa = byte & 7;
  const float size = exponent ? __uint_as_float((exponent + 120) << 23 | mantissa << 20) : mantissa * (1.f / 512);
  return (byte & 127) == 127 ? __uint_as_float(0x7fffffffu) : byte & 128 ? -size : size;
}

template <int LANES = 32>
DEVICE float sum_lanes(float x) {
  UNROLL for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

template <int LANES = 32>
DEVICE float max_lanes(float x) {
  UNROLL for (int step = 1; step < LANES; step *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

enum Activation { NONE, GELU, RELU, SILU, SWIGLU };
enum Normalisation { LAYER = 1, RMS };

template <int KIND>
DEVICE float activate(float x, float up) {
  if (KIND == GELU) {  // the erf form within 6e-7, by a fit to log2 of the normal distribution's tail
    const float z = fabsf(x), high = -0.052131687f + z * (0.007194394f + z * -0.00048763063f);
    return fmaxf(x, 0) - z * fast_exp2(-1.0000051f + z * (-1.1509823f + z * (-0.45962006f + z * high)));
  }
  if (KIND == RELU) return x < 0 ? 0 : x;
  if (KIND == NONE) return x;
  return __fdividef(x, 1 + fast_exp2(fminf(-x, 80) * LOG2E)) * (KIND == SWIGLU ? up : 1);
}

// RoPE for the eight values from `offset` of a head of HEAD values, whose partners lie half a head away.
template <int HEAD>
struct Rotation {
  Floats cos, sin;
  int offset;

  DEVICE Rotation(const float* inv_freq, int position, int offset) : offset(offset) {
    UNROLL for (int i = 0; i < 8; i++) {
      // The fast sine is accurate only near zero, so whole turns go first, with 2 pi in two parts.
      float angle = __fmul_rn(position, inv_freq[offset % (HEAD / 2) + i]), turns = rintf(angle * 0.15915494f);
      angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
      cos.f[i] = __cosf(angle);
      sin.f[i] = offset < HEAD / 2 ? -__sinf(angle) : __sinf(angle);
    }
  }

  DEVICE Vec of(const Half* head) const {
    Floats x = widen(load(head + offset)), partner = widen(load(head + (offset + HEAD / 2) % HEAD));
    UNROLL for (int i = 0; i < 8; i++) x.f[i] = x.f[i] * cos.f[i] + partner.f[i] * sin.f[i];
    return narrow(x);
  }
};

#if HOPPER
// The barriers of a ring of buffers, which producers fill and consumers empty. The nth item uses buffer n % DEPTH.
template <int DEPTH>
struct Ring {
  Barrier full[DEPTH], empty[DEPTH];

  DEVICE void init(int producers, int consumers) {
    for (int i = 0; i < DEPTH; i++) init_barrier(full[i], producers), init_barrier(empty[i], consumers);
  }
  DEVICE void await_empty(u32 n) { wait(empty[n % DEPTH], ~(n / DEPTH) & 1); }
  DEVICE void await_full(u32 n) { wait(full[n % DEPTH], n / DEPTH & 1); }

  // Waits for the buffer, and gives the barrier for the boxes that will fill it.
  DEVICE Barrier& expect(u32 n, int bytes) {
    await_empty(n), arrive_expecting(full[n % DEPTH], bytes);
    return full[n % DEPTH];
  }
};
#endif
