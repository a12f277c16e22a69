// A 2-D convolution and its two gradients, as products over contiguous NHWC images.
// Each pixel of the "narrow" images belongs to a window of the "wide" ones. A few images are padded at a
// time, so that they stay in the cache.

namespace funcgan {

struct Images {
    int64_t height, width, channels;
    int64_t row() const { return width * channels; }
    int64_t size() const { return height * row(); }
};

struct Pair {
    int64_t y, x;
};

using Scratch = std::unique_ptr<float[]>;

struct Convolution {
    int64_t count;
    Images wide, narrow;
    Pair kernel, stride, padding;
    int threads;

    Images padded() const { return {wide.height + 2 * padding.y, wide.width + 2 * padding.x, wide.channels}; }
    int64_t pixels() const { return narrow.height * narrow.width; }
    int64_t window_row() const { return kernel.x * wide.channels; }
    int64_t window_size() const { return kernel.y * window_row(); }
    int64_t group() const { return std::min(count, (STRIP / 2 + pixels() - 1) / pixels()); }
    int64_t groups() const { return (count + group() - 1) / group(); }
    int64_t images_in(int64_t index) const { return std::min(group(), count - index * group()); }

    std::vector<int64_t> windows() const {
        return offsets({narrow.width, stride.x * wide.channels}, {narrow.height, stride.y * padded().row()},
                       {group(), padded().size()});
    }
    std::vector<int64_t> taps() const { return offsets({window_row(), 1}, {kernel.y, padded().row()}); }

    // Calls copy(offset in the wide images, offset in the group's padded ones) for each row.
    template <typename Copy>
    void for_each_row(int64_t index, Copy copy) const {
        for (int64_t image = 0; image < images_in(index); image++)
            for (int64_t y = 0; y < wide.height; y++)
                copy((index * group() + image) * wide.size() + y * wide.row(),
                     image * padded().size() + (y + padding.y) * padded().row() + padding.x * wide.channels);
    }
    Scratch blank_group() const { return Scratch(new float[group() * padded().size()]()); }
    Scratch padded_group(const float* images, int64_t index) const {
        auto scratch = blank_group();
        for_each_row(index,
                     [&](int64_t own, int64_t at) { std::copy_n(images + own, wide.row(), &scratch[at]); });
        return scratch;
    }
};

// The convolution. The weight is (kernel.y, kernel.x, wide.channels, narrow.channels).
FUNCGAN_CALLED void gather_windows(const float* wide, const float* weight, float* narrow, Convolution c) {
    int64_t channels = c.narrow.channels;
    auto windows = c.windows(), taps = c.taps(), pixels = offsets({c.group() * c.pixels(), channels});
    bool by_group = c.groups() >= c.threads;
    for_each(c.groups(), by_group ? c.threads : 1, [&](int64_t index) {
        auto padded = c.padded_group(wide, index);
        product({padded.get(), windows.data(), taps.data()}, {weight, 0, channels, 1},
                {narrow + index * c.group() * c.narrow.size(), pixels.data(), false},
                c.images_in(index) * c.pixels(), channels, c.window_size(), by_group ? 1 : c.threads);
    });
}

// Its transpose. The weight is (narrow.channels, kernel.y, kernel.x, wide.channels).
FUNCGAN_CALLED void scatter_windows(const float* narrow, const float* weight, float* wide, Convolution c) {
    int64_t channels = c.narrow.channels;
    auto windows = c.windows(), depths = offsets({channels, 1});
    auto pixels = offsets({c.group() * c.pixels(), channels});
    for_each(c.groups(), c.threads, [&](int64_t index) {
        auto padded = c.blank_group();
        for (int64_t y = 0; y < c.kernel.y; y++)
            product({narrow + index * c.group() * c.narrow.size(), pixels.data(), depths.data()},
                    {weight + y * c.window_row(), 0, c.window_size(), 1},
                    {padded.get() + y * c.padded().row(), windows.data(), true},
                    c.images_in(index) * c.pixels(), c.window_row(), channels, 1);
        c.for_each_row(index,
                       [&](int64_t own, int64_t at) { std::copy_n(&padded[at], c.wide.row(), wide + own); });
    });
}

// The weight's gradient, shaped as the weight of gather_windows.
FUNCGAN_CALLED void correlate_windows(const float* wide, const float* narrow, float* weight, Convolution c) {
    int64_t channels = c.narrow.channels;
    auto windows = c.windows(), taps = c.taps(), rows = offsets({c.window_size(), channels});
    for (int64_t index = 0; index < c.groups(); index++) {
        auto padded = c.padded_group(wide, index);
        product({padded.get(), taps.data(), windows.data()},
                {narrow + index * c.group() * c.narrow.size(), 0, channels, 1},
                {weight, rows.data(), index > 0}, c.window_size(), channels, c.images_in(index) * c.pixels(),
                c.threads);
    }
}

}  // namespace funcgan
