// refimpl/dtw.py's token_frames for one text, with a thread for each row of its attention.
// Row r works on column step - r, so the cells above it and diagonally above it are one and two steps old.

struct Args {
  const float* attention;  // [B,T,S]
  const int* sizes;        // [B,2]: the rows and columns that are real
  int *entries, *frames;   // [B,T,S] of scratch; [B,T]
  int rows, columns;
};

constexpr int THREADS = 512;

KERNEL(THREADS, 1) {
  __shared__ float scales[MAX_COLUMNS];
  __shared__ double totals[2][THREADS];
  __shared__ int edges[THREADS];
  const int b = blockIdx.x, row = threadIdx.x;
  start_next_kernel();
  await_inputs();
  const int rows = a.sizes[2 * b], columns = a.sizes[2 * b + 1];
  const float *attention = a.attention + i64(b) * a.rows * a.columns, *own = attention + row * a.columns;
  int* entries = a.entries + i64(b) * a.rows * a.columns;

  for (int column = threadIdx.x; column < columns; column += THREADS) {
    float squares = 0;
    _Pragma("unroll 8") for (int i = column; i < rows * a.columns; i += a.columns) squares += attention[i] * attention[i];
    scales[column] = -1 / fmaxf(sqrtf(squares), 1e-20f);
  }

  // An entry is twice the column at which the best path to a cell enters its row, plus 1 if it does so diagonally.
  double total = row ? INF : 0, diagonal = INF;
  int entry = 0;
  for (int step = 0; step < rows + columns - 1; step++) {
    const int column = step - row;
    const bool inside = row < rows && column >= 0 && column < columns;
    const float weight = inside ? own[column] : 0;
    __syncthreads();
    if (!inside) continue;
    const double above = row ? totals[1 - step % 2][row - 1] : INF, best = diagonal < above ? diagonal : above;
    if (best < total) total = best, entry = 2 * column + (diagonal < above);
    totals[step % 2][row] = total += weight * scales[column];
    entries[row * a.columns + column] = entry, diagonal = above;
  }
  __syncthreads();
  for (int r = rows - 1, column = columns - 1; row == 0 && r >= 0; r--) {
    entry = entries[r * a.columns + column];
    edges[r] = entry / 2, column = entry / 2 - entry % 2;
  }
  __syncthreads();

  if (row >= a.rows) return;
  int median = 0;
  if (row < rows - 1) {
    const int end = max(edges[row + 1], edges[row] + 1);
    float mass = 0;
    for (int column = edges[row]; column < end; column++) mass += own[column];
    median = edges[row];
    for (float sum = own[median]; sum < mass / 2;) sum += own[++median];
  }
  a.frames[b * a.rows + row] = 2 * median;
}
