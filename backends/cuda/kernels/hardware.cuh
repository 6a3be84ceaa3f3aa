// Every instruction that needs inline PTX, but for those in hopper.cuh. The host emulator replaces both files.
// ARCH is the compute capability (75, 80, ...); BF16 says which 16-bit type the bits of a `Half` are.
// No CUDA header is included, which keeps compilation to a fraction of a second.

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) CLUSTER_DIMS kernel(const __grid_constant__ Args a)
#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_DIMS
#endif
#define DYNAMIC_SHARED(name) extern __shared__ __align__(1024) char name[]
#if BF16
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

DEVICE float widen(Half h) {
  if (BF16) return __uint_as_float(u32(h) << 16);
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
}

DEVICE Half narrow(float f) {
  Half h;
  asm("cvt.rn." TYPE ".f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
}

DEVICE u32 pack(float low, float high) {
#if ARCH >= 80
  u32 pair;
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow(low) | u32(narrow(high)) << 16;
#endif
}

// Two E4M3 bytes, rounded to nearest even and stopping at 448. Only cards from Ada on may call it.
DEVICE u32 pack_e4m3(float low, float high) {
  unsigned short pair = 0;
#if ARCH >= 89
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

// a * b + c on two pairs of halves.
DEVICE u32 fma2(u32 a, u32 b, u32 c) {
  asm("fma.rn." TYPE "x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// c[16x8] += a[16x16] b[16x8] across a warp. With g = lane / 4 and t = 2 * (lane % 4), a lane holds
// a: (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8);  b: (t, g), (t + 8, g), each with its successor along k;
// c: (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1).
DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if ARCH >= 80
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
}

DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// Four 8x8 matrices from shared memory. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSE>
DEVICE Vec load_matrices(const Half* row) {
  Vec v;
  if (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3]) : "r"(shared_address(row)) : "memory");
  return v;
}

// 16 bytes to shared memory, or zeros if not `real`. They have arrived after finish_copies().
DEVICE void start_copy(void* shared, const void* global, bool real) {
#if ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(real ? 16 : 0) : "memory");
#else
  *(Vec*)shared = real ? *(const Vec*)global : Vec{};
#endif
}

DEVICE void finish_copies() {
#if ARCH >= 80
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// 16 bytes of weights, which no kernel writes and each block reads once.
DEVICE Vec load_constant(const void* p) {
  Vec v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3]) : "l"(p));
  return v;
}

// Counts this block in, publishing its writes. True for the last of `blocks`, which leaves the count at 0.
DEVICE bool arrive(u32* count, u32 blocks) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(blocks - 1) : "memory");
  return before == blocks - 1;
}

// A value that another block of this launch wrote.
DEVICE float load_fresh(const float* p) {
  float f;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(f) : "l"(p) : "memory");
  return f;
}

DEVICE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// Programmatic dependent launch: in a graph on Hopper, a kernel starts early and fetches its weights.
// Every kernel must call await_inputs() before it reads an activation or writes anything.
DEVICE void start_next_kernel() {
#if ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs() {
#if ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
