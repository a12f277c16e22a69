// A 3×3 convolution of stride 1 and its weight gradient by Winograd's F(2×2, 3×3), which takes 16
// multiplications for a tile of 2×2 pixels where the direct sum takes 36. Each pixel of the result is still
// computed from its own window alone, so a window of zeros gives exactly zero.
// The arguments are those of the functions in convolution.h. Channels must fill whole vectors.

namespace funcgan::winograd {

constexpr int64_t TILES = 96;  // They are transformed together, and should stay in the cache.

// The transforms along one axis. Those of the two gradients are the transposes of the other two.
struct Window {
    static constexpr int FROM = 4, TO = 4;
    static FUNCGAN_INLINE void run(const Vector* x, Vector* y) {
        y[0] = x[0] - x[2], y[1] = x[1] + x[2], y[2] = x[2] - x[1], y[3] = x[1] - x[3];
    }
};
struct Weight {
    static constexpr int FROM = 3, TO = 4;
    static FUNCGAN_INLINE void run(const Vector* x, Vector* y) {
        y[0] = x[0], y[1] = (x[0] + x[2] + x[1]) * 0.5f, y[2] = (x[0] + x[2] - x[1]) * 0.5f, y[3] = x[2];
    }
};
struct WeightGradient {
    static constexpr int FROM = 4, TO = 3;
    static FUNCGAN_INLINE void run(const Vector* x, Vector* y) {
        Vector mean = (x[1] + x[2]) * 0.5f;
        y[0] = x[0] + mean, y[1] = (x[1] - x[2]) * 0.5f, y[2] = mean + x[3];
    }
};
struct Output {
    static constexpr int FROM = 4, TO = 2;
    static FUNCGAN_INLINE void run(const Vector* x, Vector* y) {
        y[0] = x[0] + x[1] + x[2], y[1] = x[1] - x[2] - x[3];
    }
};
struct OutputGradient {
    static constexpr int FROM = 2, TO = 4;
    static FUNCGAN_INLINE void run(const Vector* x, Vector* y) {
        y[0] = x[0], y[1] = x[0] + x[1], y[2] = x[0] - x[1], y[3] = -x[1];
    }
};

using Square = std::array<float*, 16>;  // The address of each element of a small square, row by row.

// Applies a transform along both axes of a square whose elements are runs of `size` floats.
template <typename T>
FUNCGAN_CALLED void transform(const Square& from, const Square& to, int64_t size) {
    for (int64_t at = 0; at < size; at += LANES) {
        Vector x[4], y[4], columns[4][4];
#pragma GCC unroll 4
        for (int i = 0; i < T::FROM; i++) {
#pragma GCC unroll 4
            for (int j = 0; j < T::FROM; j++) x[j] = load(from[i * T::FROM + j] + at);
            T::run(x, y);
#pragma GCC unroll 4
            for (int j = 0; j < T::TO; j++) columns[j][i] = y[j];
        }
#pragma GCC unroll 4
        for (int j = 0; j < T::TO; j++) {
            T::run(columns[j], y);
#pragma GCC unroll 4
            for (int i = 0; i < T::TO; i++) store(to[i * T::TO + j] + at, y[i]);
        }
    }
}

FUNCGAN_INLINE Square spaced(const float* first, int64_t stride) {
    Square square;
    for (int i = 0; i < 16; i++) square[i] = const_cast<float*>(first) + i * stride;
    return square;
}

// One matrix for each element of a transformed tile. The gaps keep them in different sets of the cache.
struct Planes {
    int64_t columns, stride;
    Scratch data;
    Planes(int64_t rows, int64_t columns)
        : columns(columns), stride(rows * columns + 16), data(new float[16 * stride]) {}
    float* operator[](int64_t index) const { return data.get() + index * stride; }
    Square row(int64_t row) const { return spaced(data.get() + row * columns, stride); }
};

struct Tiling : Convolution {
    int64_t across() const { return (narrow.width + 1) / 2; }
    int64_t down() const { return (narrow.height + 1) / 2; }
    int64_t tiles() const { return count * down() * across(); }

    // The pixels of a tile's window (SIDE 4) or of its result (SIDE 2). Any beyond the edge are `outside`.
    template <int SIDE>
    __attribute__((hot, noinline, flatten))
    Square pixels_of(int tile, const float* data, float* outside) const {
        const Images& images = SIDE == 4 ? wide : narrow;
        int row = tile / int(across()), image = row / int(down());
        int64_t top = 2 * (row - image * down()) - (SIDE == 4) * padding.y;
        int64_t left = 2 * (tile - row * across()) - (SIDE == 4) * padding.x;
        float* start = const_cast<float*>(data) + image * images.size();
        Square square;
        for (int64_t y = top, i = 0; y < top + SIDE; y++)
            for (int64_t x = left; x < left + SIDE; x++) {
                bool inside = uint64_t(y) < uint64_t(images.height) && uint64_t(x) < uint64_t(images.width);
                square[i++] = inside ? start + y * images.row() + x * images.channels : outside;
            }
        return square;
    }
};

FUNCGAN_CALLED void gather_windows(const float* wide, const float* weight, float* narrow, Tiling c) {
    int64_t in = c.wide.channels, out = c.narrow.channels, turns = (c.tiles() + TILES - 1) / TILES;
    Planes weights(in, out);
    transform<Weight>(spaced(c.rearranged(weight, c.by_tap()).get(), in * out), weights.row(0), in * out);
    auto rows = offsets({TILES, in}), depths = offsets({in, 1}), result_rows = offsets({TILES, out});
    int workers = std::min<int64_t>(turns, c.threads);
    for_each(workers, workers, [&](int64_t worker) {
        Planes windows(TILES, in), sums(TILES, out);
        std::vector<float> zeros(in), dropped(out);
        int64_t end = c.tiles() * (worker + 1) / workers;
        for (int64_t first = c.tiles() * worker / workers; first < end; first += TILES) {
            int64_t count = std::min(TILES, end - first);
            for (int64_t i = 0; i < count; i++)
                transform<Window>(c.pixels_of<4>(first + i, wide, zeros.data()), windows.row(i), in);
            for_each(16, workers > 1 ? 1 : c.threads, [&](int64_t plane) {
                product({windows[plane], rows.data(), depths.data()}, {weights[plane], 0, out, 1},
                        {sums[plane], result_rows.data(), false}, count, out, in, 1);
            });
            for (int64_t i = 0; i < count; i++)
                transform<Output>(sums.row(i), c.pixels_of<2>(first + i, narrow, dropped.data()), out);
        }
    });
}

FUNCGAN_CALLED void correlate_windows(const float* wide, const float* narrow, float* weight, Tiling c) {
    int64_t in = c.wide.channels, out = c.narrow.channels;
    Planes windows(TILES, in), gradients(TILES, out), sums(in, out);
    auto rows = offsets({in, 1}), depths = offsets({TILES, in}), result_rows = offsets({in, out});
    std::vector<float> zeros(std::max(in, out));
    for (int64_t first = 0; first < c.tiles(); first += TILES) {
        int64_t count = std::min(TILES, c.tiles() - first);
        for_each(count, c.threads, [&](int64_t i) {
            transform<Window>(c.pixels_of<4>(first + i, wide, zeros.data()), windows.row(i), in);
            transform<OutputGradient>(c.pixels_of<2>(first + i, narrow, zeros.data()), gradients.row(i), out);
        });
        for_each(16, c.threads, [&](int64_t plane) {
            product({windows[plane], rows.data(), depths.data()}, {gradients[plane], 0, out, 1},
                    {sums[plane], result_rows.data(), first > 0}, in, out, count, 1);
        });
    }
    Scratch gradient = c.blank_weight();
    transform<WeightGradient>(sums.row(0), spaced(gradient.get(), in * out), in * out);
    c.rearrange(weight, gradient.get(), c.by_tap(), true);
}

}  // namespace funcgan::winograd
