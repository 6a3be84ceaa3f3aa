// Takes the place of kernels/hopper.cuh. Copies and products happen at once, and a cluster is one block.

struct Phase {  // what a Barrier holds here
  int bytes;
  unsigned short arrivals, missing : 15, parity : 1;
};

inline void count(Barrier& barrier, int arrivals, int bytes) {
  Phase& phase = (Phase&)barrier;
  phase.missing -= arrivals, phase.bytes += bytes;
  if (!phase.missing && !phase.bytes) phase.missing = phase.arrivals, phase.parity ^= 1;
}

inline void init_barrier(Barrier& barrier, int arrivals) { (Phase&)barrier = {0, Half(arrivals), Half(arrivals), 0}; }
inline void arrive(Barrier& barrier) { count(barrier, 1, 0); }
inline void arrive_in(int, Barrier& barrier) { arrive(barrier); }
inline void arrive_expecting(Barrier& barrier, int bytes) { count(barrier, 1, bytes); }

inline void wait(Barrier& barrier, int parity) {
  while (((Phase&)barrier).parity == parity) spin();
  moved_on();
}

static int turns_given[16], turns_taken[16];  // by threads

inline void sync_cluster() {
  for (int i = 0; i < 16; i++) turns_given[i] = turns_taken[i] = 0;
  __syncthreads();
}

inline void give_turn(int name) { turns_given[name]++; }

inline void await_turn(int name) {
  for (const int needed = (turns_taken[name]++ / 128 + 1) * 128; min(turns_given[name], turns_taken[name]) < needed;) spin();
  moved_on();
}

inline Half& swizzled_element(i64 address, int width) { return *(Half*)(address ^ (address >> 7 & width / 16 - 1) << 4); }

template <int BLOCKS = 1>
void start_box(void* shared, const TensorMap& map, int b, int t, int h, int d, Barrier& barrier) {
  static_assert(BLOCKS == 1);
  struct View {
    i64 address, shape[4], strides[3], positions, width;
  };
  const View& x = (const View&)map;
  for (int row = 0; row < x.positions; row++)
    for (int i = 0; i < x.width / 2; i++) {
      const bool inside = b < x.shape[0] && t + row < x.shape[1] && h < x.shape[2] && d + i < x.shape[3];
      const Half* source = (Half*)(x.address + b * x.strides[0] + (t + row) * x.strides[1] + h * x.strides[2]);
      swizzled_element(i64(shared) + row * x.width + 2 * i, x.width) = inside ? source[d + i] : 0;
    }
  count(barrier, 0, -x.positions * x.width);
}

template <int WIDTH>
i64 descriptor(const void* shared) { return i64(WIDTH) << 48 | i64(shared) / 16; }

inline Half element(i64 matrix, int row, int column) {
  const int width = matrix >> 48;
  return swizzled_element((matrix << 16 >> 12) + row * width + 2 * column, width);
}

template <int N, bool E4M3 = false>
[[gnu::noinline, gnu::optimize(2)]] void start_product(float (*c)[4], i64 a, i64 b, bool add) {
  const int first = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
  for (int i = 0; i < N / 2; i++) {
    float sum = add ? c[i / 4][i % 4] : 0;
    for (int k = 0; k < 16; k++) {
      const Half x = element(a, first + i / 2 % 2 * 8, k), y = element(b, i / 4 * 8 + t + i % 2, k);
      sum += E4M3 ? widen_e4m3(x) * widen_e4m3(y) + widen_e4m3(x >> 8) * widen_e4m3(y >> 8) : widen(x) * widen(y);
    }
    c[i / 4][i % 4] = sum;
  }
}

template <int N>
[[gnu::noinline]] void start_product(float (*c)[4], const u32 (&a)[4], i64 b) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
  for (int j = 0; j < N / 8; j++) {
    auto pair = [&](int k) { return element(b, k, 8 * j + g) | u32(element(b, k + 1, 8 * j + g)) << 16; };
    mma(c[j], a[0], a[1], a[2], a[3], pair(t), pair(t + 8));
  }
}

// A warpgroup's products end together, so one thread may then release their inputs for all.
static int finished[8];
template <int RUNNING>
void finish_products() {
  for (const int needed = (finished[threadIdx.x / 128]++ / 128 + 1) * 128; finished[threadIdx.x / 128] < needed;) spin();
  moved_on();
}

template <int COUNT>
void keep_registers() {}
template <int COUNT>
void take_registers() {}
inline int warp_index() { return threadIdx.x / 32; }
inline void begin_products() {}
inline void commit_products() {}
inline void pin(auto&) {}
