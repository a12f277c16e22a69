// C = A @ B in fp32 with AVX-512, for operands of any strides and a contiguous C.
// Each element is summed in one order, whatever the number of threads.
#include <immintrin.h>

#include <algorithm>
#include <cstdint>

namespace funcgan {

constexpr int64_t LANES = 16, PANEL = 4 * LANES, DEPTH = 256, ROWS = 6;

struct Matrix {
    const float* data;
    int64_t batch_stride, row_stride, column_stride;
    Matrix from(int64_t batch, int64_t row, int64_t column) const {
        return {data + batch * batch_stride + row * row_stride + column * column_stride, 0, row_stride,
                column_stride};
    }
};

inline __mmask16 first_lanes(int64_t count) { return count >= LANES ? 0xFFFF : (1u << count) - 1; }

// R rows by V vectors of C stay in registers along the depth.
template <int R, int V>
inline void tile(Matrix a, const float* panel, int64_t depth, float* c, int64_t c_stride, __mmask16 tail,
                 bool add) {
    __m512 sums[R][V];
#pragma GCC unroll 24
    for (int i = 0; i < R * V; i++) {
        __mmask16 lanes = !add ? 0 : i % V == V - 1 ? tail : 0xFFFF;
        sums[i / V][i % V] =
            add ? _mm512_maskz_loadu_ps(lanes, c + i / V * c_stride + i % V * LANES) : _mm512_setzero_ps();
    }
    for (int64_t k = 0; k < depth; k++, panel += V * LANES, a.data += a.column_stride) {
#pragma GCC unroll 6
        for (int r = 0; r < R; r++) {
            __m512 factor = _mm512_set1_ps(a.data[r * a.row_stride]);
#pragma GCC unroll 4
            for (int v = 0; v < V; v++)
                sums[r][v] = _mm512_fmadd_ps(factor, _mm512_load_ps(panel + v * LANES), sums[r][v]);
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < R * V; i++)
        _mm512_mask_storeu_ps(c + i / V * c_stride + i % V * LANES, i % V == V - 1 ? tail : 0xFFFF,
                              sums[i / V][i % V]);
}

template <int V>
__attribute__((noinline)) void tiles(Matrix a, const float* panel, int64_t rows, int64_t depth, float* c,
                                     int64_t c_stride, __mmask16 tail, bool add) {
    int64_t r = 0;
    for (; r + ROWS <= rows; r += ROWS)
        tile<ROWS, V>(a.from(0, r, 0), panel, depth, c + r * c_stride, c_stride, tail, add);
    for (; r + 2 <= rows; r += 2)
        tile<2, V>(a.from(0, r, 0), panel, depth, c + r * c_stride, c_stride, tail, add);
    if (r < rows) tile<1, V>(a.from(0, r, 0), panel, depth, c + r * c_stride, c_stride, tail, add);
}

// Four rounds of interleaving rows i and i + 8 transpose a 16 by 16 block.
inline void transpose_block(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    __m512 rows[5][LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) rows[0][i] = _mm512_loadu_ps(from + i * from_stride);
#pragma GCC unroll 64
    for (int step = 0; step < 4 * LANES; step++) {
        int round = step / LANES, i = step % LANES;
        rows[round + 1][i] =
            _mm512_permutex2var_ps(rows[round][i / 2], i % 2 ? high : low, rows[round][i / 2 + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) _mm512_store_ps(to + i * to_stride, rows[4][i]);
}

// Copies depth by columns of B into rows of `width` floats, padded with zeros.
__attribute__((noinline)) void pack(Matrix b, int64_t depth, int64_t columns, int64_t width, float* panel) {
    for (int64_t j = 0; j < columns; j += LANES) {
        int64_t k = 0, count = std::min(LANES, columns - j);
        if (b.column_stride == 1 || count == 1)
            for (; k < depth; k++)
                _mm512_store_ps(panel + k * width + j,
                                _mm512_maskz_loadu_ps(first_lanes(count), b.from(0, k, j).data));
        if (b.row_stride == 1 && count == LANES)
            for (; k + LANES <= depth; k += LANES)
                transpose_block(b.from(0, k, j).data, b.column_stride, panel + k * width + j, width);
        for (; k < depth; k++) {
            _mm512_store_ps(panel + k * width + j, _mm512_setzero_ps());
            for (int64_t i = 0; i < count; i++) panel[k * width + j + i] = *b.from(0, k, j + i).data;
        }
    }
}

__attribute__((noinline)) void block(Matrix a, Matrix b, float* c, int64_t rows, int64_t columns,
                                     int64_t depth, int64_t c_stride) {
    alignas(64) float panel[DEPTH * PANEL];
    int64_t vectors = (columns + LANES - 1) / LANES, passes = (depth + DEPTH - 1) / DEPTH;
    int64_t stride = ((depth + passes - 1) / passes + LANES - 1) / LANES * LANES;
    auto run = vectors == 4 ? tiles<4> : vectors == 3 ? tiles<3> : vectors == 2 ? tiles<2> : tiles<1>;
    for (int64_t k = 0; k < depth; k += stride) {
        int64_t part = std::min(stride, depth - k);
        pack(b.from(0, k, 0), part, columns, vectors * LANES, panel);
        run(a.from(0, 0, k), panel, rows, part, c, c_stride, first_lanes(columns - (vectors - 1) * LANES),
            k > 0);
    }
}

__attribute__((noinline)) void matmul(Matrix a, Matrix b, float* c, int64_t batches, int64_t rows,
                                      int64_t columns, int64_t depth, int threads) {
    int64_t panels = (columns + PANEL - 1) / PANEL, strips = (rows + 383) / 384;
    int64_t height = ((rows + strips - 1) / strips + ROWS - 1) / ROWS * ROWS,
            tasks = batches * strips * panels;
    auto task = [&](int64_t index) {
        int64_t batch = index / panels / strips, row = index / panels % strips * height,
                column = index % panels * PANEL;
        if (row < rows)
            block(a.from(batch, row, 0), b.from(batch, 0, column),
                  c + (batch * rows + row) * columns + column, std::min(height, rows - row),
                  std::min(PANEL, columns - column), depth, columns);
    };
    if (threads > 1 && tasks > 1 && batches * rows * columns * depth > (1 << 20)) {
#pragma omp parallel for num_threads(threads)
        for (int64_t index = 0; index < tasks; index++) task(index);
    } else {
        for (int64_t index = 0; index < tasks; index++) task(index);
    }
}

}  // namespace funcgan
