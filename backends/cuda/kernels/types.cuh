// The types of kernels' arguments. Python reads each kernel's `struct Args` to learn how to fill it.

typedef unsigned u32;
typedef unsigned short Half;  // the bits of a float16 or bfloat16
typedef long long i64;

struct alignas(16) Vec {  // eight halves, or sixteen int8: the widest load
  u32 w[4];
};

struct Heads {  // a [B,T,H,d] view whose last axis is contiguous; strides are in bytes
  char* data;
  i64 per_row, per_position, per_head;
};

struct alignas(64) TensorMap {  // a [B,T,H,d] view and a box within it, as Hopper's TMA reads them
  char bytes[128];
};

struct Barrier {  // an mbarrier
  i64 state;
};
