// What fibers.cpp offers to a kernel.

struct Dim {
  unsigned x, y, z;
};
extern Dim threadIdx, blockIdx, gridDim;

union Lane {  // what one lane shows the rest of its warp
  float values[12];
  const unsigned short* row;
};

void __syncthreads();
void spin();      // lets the other threads run
void moved_on();  // says that a wait has ended, and so that the block is not stuck
Lane& my_mailbox();
const Lane* exchange();  // waits for the whole warp, then gives all 32 mailboxes
void start_copy(void* shared, const void* global, bool real);
void finish_copies();
