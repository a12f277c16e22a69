// C = A @ B in fp32. Each element is summed in one order, whatever the number of threads.
// A and C are addressed through tables of offsets, so that a convolution's windows need no copy.

namespace funcgan {

constexpr int64_t PANEL = TILE_VECTORS * LANES, DEPTH = 256, STRIP = 384;

using Offsets = std::vector<int64_t>;
using Scratch = std::unique_ptr<float[]>;

struct Left {  // Element (i, k) is data[rows[i] + depths[k]].
    const float* data;
    const int64_t *rows, *depths;
};

struct Matrix {
    const float* data;
    int64_t batch_stride, row_stride, column_stride;
    const float* at(int64_t row, int64_t column) const {
        return data + row * row_stride + column * column_stride;
    }
};

struct Result {  // Element (i, j) is data[rows[i] + j]. Rows may overlap when adding on one thread.
    float* data;
    const int64_t* rows;
    bool add;
};

// R rows by V vectors of C stay in registers along the depth.
template <int R, int V>
FUNCGAN_INLINE void tile(Left a, const float* panel, Result c, int64_t row, int64_t depth, int64_t tail) {
    Vector sums[R][V];
    const float* rows[R];
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) rows[r] = a.data + a.rows[row + r];
#pragma GCC unroll 24
    for (int i = 0; i < R * V; i++) sums[i / V][i % V] = filled(0);
#pragma GCC unroll 2
    for (const int64_t *k = a.depths, *end = k + depth; k != end; k++, panel += V * LANES) {
#pragma GCC unroll 8
        for (int r = 0; r < R; r++) {
            Vector factor = filled(rows[r][*k]);
#pragma GCC unroll 4
            for (int v = 0; v < V; v++)
                sums[r][v] = multiply_add(factor, load(panel + v * LANES), sums[r][v]);
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < R * V; i++) {
        float* to = c.data + c.rows[row + i / V] + i % V * LANES;
        int64_t lanes = i % V == V - 1 ? tail : LANES;
        store(to, c.add ? sums[i / V][i % V] + load(to, lanes) : sums[i / V][i % V], lanes);
    }
}

template <int V>
FUNCGAN_CALLED void tiles(Left a, const float* panel, Result c, int64_t rows, int64_t depth, int64_t tail) {
    constexpr int ROWS = V < TILE_VECTORS ? 8 : 6;  // Enough sums to hide each one's latency.
    int64_t row = 0;
    for (; row + ROWS <= rows; row += ROWS) tile<ROWS, V>(a, panel, c, row, depth, tail);
    for (; row + 4 <= rows; row += 4) tile<4, V>(a, panel, c, row, depth, tail);
    for (; row < rows; row++) tile<1, V>(a, panel, c, row, depth, tail);
}

// Copies depth by columns of B into rows of `width` floats, padded with zeros.
FUNCGAN_CALLED void pack(Matrix b, int64_t depth, int64_t columns, int64_t width, float* panel) {
    for (int64_t j = 0; j < columns; j += LANES) {
        int64_t k = 0, count = std::min(LANES, columns - j);
        if (b.column_stride == 1 || count == 1)
            for (; k < depth; k++) store(panel + k * width + j, load(b.at(k, j), count));
        if (b.row_stride == 1 && count == LANES)
            for (; k + LANES <= depth; k += LANES)
                transpose(b.at(k, j), b.column_stride, panel + k * width + j, width);
        for (; k < depth; k++) {
            store(panel + k * width + j, filled(0));
            for (int64_t i = 0; i < count; i++) panel[k * width + j + i] = *b.at(k, j + i);
        }
    }
}

// Up to PANEL columns of C.
FUNCGAN_CALLED void block(Left a, Matrix b, Result c, int64_t rows, int64_t columns, int64_t depth) {
    alignas(64) float panel[DEPTH * PANEL];
    int64_t vectors = (columns + LANES - 1) / LANES, passes = (depth + DEPTH - 1) / DEPTH;
    int64_t stride = ((depth + passes - 1) / passes + LANES - 1) / LANES * LANES;
    auto run = vectors == TILE_VECTORS ? tiles<TILE_VECTORS>
               : vectors == 1          ? tiles<1>
               : vectors == 2          ? tiles<2>
                                       : tiles<TILE_VECTORS - 1>;
    for (int64_t k = 0; k < depth; k += stride) {
        int64_t part = std::min(stride, depth - k);
        pack({b.at(k, 0), 0, b.row_stride, b.column_stride}, part, columns, vectors * LANES, panel);
        run({a.data, a.rows, a.depths + k}, panel, {c.data, c.rows, c.add || k > 0}, rows, part,
            columns - (vectors - 1) * LANES);
    }
}

FUNCGAN_CALLED void product(Left a, Matrix b, Result c, int64_t rows, int64_t columns, int64_t depth,
                            int threads) {
    int64_t panels = (columns + PANEL - 1) / PANEL, strips = (rows + STRIP - 1) / STRIP;
    if (rows * columns * depth <= (1 << 20)) threads = 1;
    strips = std::max(strips, (threads + panels - 1) / panels);
    int64_t height = ((rows + strips - 1) / strips + 23) / 24 * 24;  // Whole tiles of either height.
    for_each(strips * panels, threads, [&](int64_t index) {
        int64_t row = index / panels * height, column = index % panels * PANEL;
        if (row < rows)
            block({a.data, a.rows + row, a.depths}, {b.at(0, column), 0, b.row_stride, b.column_stride},
                  {c.data + column, c.rows + row, c.add}, std::min(height, rows - row),
                  std::min(PANEL, columns - column), depth);
    });
}

// Copies a transposed A so that each tile's six rows lie together. Its own long strides would make a tile's
// elements evict one another from the cache.
FUNCGAN_CALLED Scratch by_tile(Matrix a, int64_t rows, int64_t depth, int threads) {
    Scratch copy(new float[(rows + 5) * depth]);
    for_each((depth + 7) / 8, threads, [&, to = copy.get()](int64_t band) {
        for (int64_t row = 0; row < rows; row += 6)
            for (int64_t k = band * 8; k < std::min(depth, band * 8 + 8); k++)
                if (row + 6 <= rows) __builtin_memcpy(to + row * depth + k * 6, a.at(row, k), 6 * sizeof(float));
                else std::copy_n(a.at(row, k), rows - row, to + row * depth + k * 6);
    });
    return copy;
}

// Operands of any strides. The result is contiguous, unless `c_stride` gives the step between its rows.
FUNCGAN_CALLED void matmul(Matrix a, Matrix b, float* c, int64_t batches, int64_t rows, int64_t columns,
                           int64_t depth, int threads, int64_t c_stride = 0, bool add = false) {
    static thread_local Offsets tables;  // Allocating them would be felt in a small product.
    if (int64_t(tables.size()) < 2 * rows + depth) tables.resize(2 * rows + depth);
    int64_t *a_rows = tables.data(), *c_rows = a_rows + rows, *a_depths = c_rows + rows;
    bool copies = a.row_stride == 1 && a.column_stride >= 256 && columns >= 256;  // Then the copy pays.
    for (int64_t i = 0; i < rows; i++) a_rows[i] = copies ? i / 6 * 6 * depth + i % 6 : i * a.row_stride;
    for (int64_t i = 0; i < rows; i++) c_rows[i] = i * std::max(c_stride, columns);
    for (int64_t k = 0; k < depth; k++) a_depths[k] = k * (copies ? 6 : a.column_stride);
    bool by_batch = batches >= threads && batches * rows * columns * depth > (1 << 20);
    for_each(batches, by_batch ? threads : 1, [&](int64_t batch) {
        Matrix own{a.data + batch * a.batch_stride, 0, a.row_stride, a.column_stride};
        Scratch copy = copies ? by_tile(own, rows, depth, by_batch ? 1 : threads) : nullptr;
        product({copies ? copy.get() : own.data, a_rows, a_depths},
                {b.data + batch * b.batch_stride, 0, b.row_stride, b.column_stride},
                {c + batch * rows * columns, c_rows, add}, rows, columns, depth,
                by_batch ? 1 : threads);
    });
}

}  // namespace funcgan
