// Hopper's own instructions: the tensor memory accelerator (TMA), mbarriers and wgmma. They need sm_90a.

DEVICE void init_barrier(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

// Every thread of the cluster's blocks waits here, and sees the barriers that they initialised.
DEVICE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// At the same barrier in this block of the cluster.
DEVICE void arrive_in(int block, Barrier& barrier) {
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}"
               ::"r"(shared_address(&barrier)), "r"(block) : "memory");
}

// The barrier's phase also waits for so many bytes from start_box().
DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// Until the phase with this parity is over.
DEVICE void wait(Barrier& barrier, int parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}

// Copies the map's box at [b,t,h,d] to shared memory, swizzled, with zeros for whatever lies outside the array.
// With several BLOCKS it is multicast: each block of the cluster gets it, at the same place.
template <int BLOCKS = 1>
DEVICE void start_box(void* shared, const TensorMap& map, int b, int t, int h, int d, Barrier& barrier) {
#define COPY "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX "r"(shared_address(shared)), "l"(&map), "r"(d), "r"(h), "r"(t), "r"(b), "r"(shared_address(&barrier))
  if (BLOCKS == 1) asm volatile(COPY " [%0], [%1, {%2,%3,%4,%5}], [%6];" ::BOX : "memory");
  else asm volatile(COPY ".multicast::cluster [%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::BOX, "h"(Half((1 << BLOCKS) - 1)) : "memory");
}

// The warpgroup that loads hands most of its registers to those that multiply.
template <int COUNT>
DEVICE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A named barrier between two warpgroups: one waits at it, and the other only arrives.
DEVICE void await_turn(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }
DEVICE void give_turn(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }

// The compiler knows that this is the same for the whole warp.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// How wgmma finds a matrix in shared memory, in swizzled rows of WIDTH bytes. Adding 1 moves it by 16 bytes.
template <int WIDTH>
DEVICE i64 descriptor(const void* shared) {
  return i64(WIDTH == 128 ? 1 : 3) << 62 | i64(WIDTH / 2) << 32 | 1 << 16 | shared_address(shared) >> 4 & 0x3fff;
}

#define SUMS_4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_32(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3), SUMS_4(i + 4), SUMS_4(i + 5), SUMS_4(i + 6), SUMS_4(i + 7)
#define NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26," \
  "%27,%28,%29,%30,%31"
#define NAMES_64 NAMES_32 "," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56," \
  "%57,%58,%59,%60,%61,%62,%63"
#define NAMES_128 NAMES_64 "," \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88," \
  "%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110," \
  "%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA_IF(add) "{.reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64"
#define WGMMA_OF(n, add) WGMMA_IF(add) "n" n "k16.f32." TYPE "." TYPE

// c[64 x N] (+)= a[64 x 16] b^T across a warpgroup, from shared memory. Each warp holds 16 rows of c, as for mma().
// In E4M3 the same bytes hold 32 values of k.
template <int N, bool E4M3 = false>
DEVICE void start_product(float (*c)[4], i64 a, i64 b, bool add) {
  if constexpr (E4M3)
    asm volatile(WGMMA_IF("%130") "n256k32.f32.e4m3.e4m3 {" NAMES_128 "}, %128, %129, p, 1, 1;}"
                 : SUMS_32(0), SUMS_32(8), SUMS_32(16), SUMS_32(24) : "l"(a), "l"(b), "r"(int(add)));
  else if constexpr (N == 128)
    asm volatile(WGMMA_OF("128", "%66") " {" NAMES_64 "}, %64, %65, p, 1, 1, 0, 0;}"
                 : SUMS_32(0), SUMS_32(8) : "l"(a), "l"(b), "r"(int(add)));
  else
    asm volatile(WGMMA_OF("256", "%130") " {" NAMES_128 "}, %128, %129, p, 1, 1, 0, 0;}"
                 : SUMS_32(0), SUMS_32(8), SUMS_32(16), SUMS_32(24) : "l"(a), "l"(b), "r"(int(add)));
}

// c[64 x N] += a[64 x 16] b, with a in registers as for mma(). A row of b is one panel wide.
template <int N>
DEVICE void start_product(float (*c)[4], const u32 (&a)[4], i64 b) {
  if constexpr (N == 64)
    asm volatile(WGMMA_OF("64", "1") " {" NAMES_32 "}, {%32,%33,%34,%35}, %36, p, 1, 1, 1;}"
                 : SUMS_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  else
    asm volatile(WGMMA_OF("16", "1") " {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, p, 1, 1, 1;}"
                 : SUMS_4(0), SUMS_4(1) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until only so many of the committed groups are still running.
template <int RUNNING>
DEVICE void finish_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory"); }

// wgmma is asynchronous, so the compiler must not move its registers' uses past this point.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T, int N>
DEVICE void pin(T (&all)[N]) {
  _Pragma("unroll") for (T& x : all) pin(x);
}
