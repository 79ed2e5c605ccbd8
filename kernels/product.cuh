// Matrix products that are too small for cuBLAS to pay, in tiles through shared memory.

constexpr int SIDE = 16;    // a block is SIDE x SIDE threads
constexpr int SLAB = 16;    // the depth that is held in shared memory at a time
constexpr int WIDEST = 64;  // tile

FUNCTION void* slabs() {
    __shared__ double memory[2 * SLAB * (WIDEST + 1)];
    return memory;
}

FUNCTION float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
FUNCTION double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// slab[k][i] = read(i, k), with zeros past the edges. DEEP says that k runs along memory.
template <int TILE, bool DEEP, typename T, typename Read>
FUNCTION void fill_slab(T* slab, Index length, Index depth, Read read) {
#pragma unroll
    for (int pass = 0; pass < TILE / SIDE; ++pass) {
        const int place = pass * SIDE * SIDE + threadIdx.x;
        const int i = DEEP ? place / SLAB : place % TILE, k = DEEP ? place % SLAB : place / TILE;
        slab[k * (TILE + 1) + i] = i < length && k < depth ? read(i, k) : T(0);
    }
}

// store(m, i, j, the sum of a(m, i, k) * b(m, j, k) over the span range(m)), for each matrix m.
// A thread keeps EACH x EACH totals in registers.
template <typename T, int EACH, bool A_DEEP, bool B_DEEP, typename Range, typename A, typename B,
          typename Store>
FUNCTION void product(Share share, Index matrices, Index rows, Index columns, Range range, A a,
                      B b, Store store) {
    constexpr int TILE = SIDE * EACH, LINE = TILE + 1;  // the odd length avoids bank conflicts
    static_assert(TILE <= WIDEST, "the slabs would not fit");
    T* const left = (T*)slabs();
    T* const right = left + SLAB * LINE;
    const int y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
    const Index down = (rows + TILE - 1) / TILE, across = (columns + TILE - 1) / TILE;
    for (Index tile = share.block; tile < matrices * down * across; tile += share.blocks) {
        const Index m = tile / (down * across);
        const Index row = tile / across % down * TILE, column = tile % across * TILE;
        const Span depth = range(m);
        T totals[EACH][EACH] = {};
        for (Index start = depth.first; start < depth.end; start += SLAB) {
            fill_slab<TILE, A_DEEP>(left, rows - row, depth.end - start,
                                    [&](int i, int k) { return a(m, row + i, start + k); });
            fill_slab<TILE, B_DEEP>(right, columns - column, depth.end - start,
                                    [&](int j, int k) { return b(m, column + j, start + k); });
            __syncthreads();
#pragma unroll
            for (int k = 0; k < SLAB; ++k) {
#pragma unroll
                for (int n = 0; n < EACH * EACH; ++n) {
                    const int i = n / EACH, j = n % EACH;
                    totals[i][j] = multiply_add(left[k * LINE + y + i * SIDE],
                                                right[k * LINE + x + j * SIDE], totals[i][j]);
                }
            }
            __syncthreads();
        }
#pragma unroll
        for (int n = 0; n < EACH * EACH; ++n) {
            const Index i = row + y + n / EACH * SIDE, j = column + x + n % EACH * SIDE;
            if (i < rows && j < columns) store(m, i, j, totals[n / EACH][n % EACH]);
        }
    }
}
