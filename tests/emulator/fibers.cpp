// Runs a CUDA grid on one host thread, with a fiber for each CUDA thread.
//
// A warp runs all the way to its next block barrier before another warp moves at all, and blocks
// alternate the order of their warps, so a missing __syncthreads() gives wrong numbers every time.
// Races between blocks are not modelled.

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "fibers.h"

Dim threadIdx, blockIdx, gridDim;

namespace {

enum State { RUNNING, SPINNING, AT_WARP, AT_BLOCK, DONE };

struct Copy {
  void* to;
  char bytes[16];
};

struct Fiber {
  jmp_buf context;
  State state;
  int turn, pending;
  Copy copies[128];
  char* stack;
};

constexpr int STACK = 1 << 16;
Fiber fibers[1024], *current;
Lane mailboxes[32][2][32];
bool progress;
jmp_buf scheduler;
void (*body)(const void*);
const void* arguments;

void pause(State state) {
  current->state = state, progress |= state != SPINNING;
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void resume(int thread) {
  current = fibers + thread, threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(current->context, 1);
}

void live() {
  while (true) pause(DONE), body(arguments);
}

// ucontext only makes the stack: switching through it would cost a system call each time.
void create(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack = (char*)malloc(STACK), .ss_flags = 0, .ss_size = STACK};
  makecontext(&context, live, 0);
  current = &fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp until it has to wait for another one, or ends.
void run_warp(Fiber* lanes) {
  for (int at_warp = 32; at_warp == 32;) {
    at_warp = 0;
    for (int i = 0; i < 32; i++) {
      if (lanes[i].state < AT_WARP) resume(lanes + i - fibers);
      at_warp += lanes[i].state == AT_WARP;
    }
    for (int i = 0; i < 32 && at_warp == 32; i++) lanes[i].state = RUNNING;
  }
}

}  // namespace

void __syncthreads() { pause(AT_BLOCK); }

void spin() { pause(SPINNING); }
void moved_on() { progress = true; }

Lane& my_mailbox() { return mailboxes[threadIdx.x / 32][current->turn][threadIdx.x % 32]; }

const Lane* exchange() {
  const Lane* all = mailboxes[threadIdx.x / 32][current->turn];
  current->turn ^= 1;
  pause(AT_WARP);
  return all;
}

// Until the wait the destination holds NaN, which exposes both an early read and a late one.
void start_copy(void* shared, const void* global, bool real) {
  Copy& copy = current->copies[current->pending++];
  copy.to = shared;
  real ? memcpy(copy.bytes, global, 16) : memset(copy.bytes, 0, 16);
  memset(shared, 0xff, 16);
}

void finish_copies() {
  while (current->pending) {
    const Copy& copy = current->copies[--current->pending];
    memcpy(copy.to, copy.bytes, 16);
  }
}

extern "C" bool run_grid(void (*kernel)(const void*), const void* args, int x, int y, int z, int threads) {
  body = kernel, arguments = args, gridDim = {unsigned(x), unsigned(y), unsigned(z)};
  for (int i = 0; i < threads; i++)
    if (!fibers[i].stack) create(fibers[i]);
  for (int block = 0; block < x * y * z; block++) {
    blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
    for (int i = 0; i < threads; i++) fibers[i].state = RUNNING, fibers[i].turn = fibers[i].pending = 0;
    for (int done = 0; done < threads;) {
      int at_block = done = progress = 0;
      for (int i = 0; i < threads; i += 32) run_warp(fibers + (block % 2 ? threads - 32 - i : i));
      if (!progress) {
        for (Fiber& fiber : fibers) free(fiber.stack), fiber.stack = nullptr;
        return false;
      }
      for (int i = 0; i < threads; i++) at_block += fibers[i].state == AT_BLOCK, done += fibers[i].state == DONE;
      for (int i = 0; i < threads && at_block + done == threads; i++)
        if (fibers[i].state == AT_BLOCK) fibers[i].state = RUNNING;
    }
  }
  return true;
}
