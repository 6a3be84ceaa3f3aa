// Copies a range of positions from one slot of a KV cache to another, as beams do when they branch.
// A block takes one copy in one layer's keys or values. No slot is both a source and a target.

struct Args {
  Heads cache;        // the first layer's keys
  const int* copies;  // [N,4]: the source, the target, and the range's start and stop
  i64 per_array;      // bytes from keys to values, and from those to the next layer's keys
  int heads, size;
};

KERNEL(256, 1) {
  start_next_kernel();
  await_inputs();
  const int* copy = a.copies + 4 * blockIdx.x;
  const int source = copy[0], target = copy[1], start = copy[2], pieces = a.size / 8, length = (copy[3] - start) * pieces;
  for (int i = threadIdx.x; i < a.heads * length; i += 256) {
    auto piece = [&](int slot) {
      return (Vec*)(at(a.cache, slot, start + i % length / pieces, i / length) + blockIdx.y * a.per_array / 2) + i % pieces;
    };
    *piece(target) = *piece(source);
  }
}
