// A 2-D convolution and its two gradients, as products over contiguous NHWC images.
// Each pixel of the "narrow" images belongs to a window of the "wide" ones. One group's channels of a few
// images are padded at a time, so that they stay in the cache. Weights come and go in torch's own layout.

namespace funcgan {

struct Axis {
    int64_t size, stride;
};

// The offset of each position along nested axes, given from the innermost outwards.
FUNCGAN_CALLED Offsets offsets(Axis inner, Axis middle = {1, 0}, Axis outer = {1, 0}) {
    Offsets table(outer.size * middle.size * inner.size);
    int64_t* next = table.data();
    for (int64_t i = 0; i < outer.size; i++)
        for (int64_t j = 0; j < middle.size; j++)
            for (int64_t k = 0; k < inner.size; k++)
                *next++ = i * outer.stride + j * middle.stride + k * inner.stride;
    return table;
}

struct Images {
    int64_t height, width, channels;  // The channels of one group.
    int64_t row() const { return width * channels; }
    int64_t size() const { return height * row(); }
};

struct Pair {
    int64_t y, x;
};

FUNCGAN_INLINE void copy(const float* from, int64_t count, float* to) {
    for (; count > LANES; count -= LANES, from += LANES, to += LANES) store(to, load(from));
    store(to, load(from, count), count);
}

// A weight's strides for the channels of either side, one of which is 1, and for the window's taps.
struct Layout {
    int64_t narrow, wide, tap;
};

// Copies from[i * stride + j] to to[columns[j] + i], or back, for up to LANES values of each index.
FUNCGAN_INLINE void transpose_block(float* from, int64_t stride, float* to, const int64_t* columns,
                                    int64_t height, int64_t width, bool back) {
    alignas(64) float before[LANES * LANES], after[LANES * LANES];
    auto row = [&](bool is_from, int64_t i) { return is_from ? from + i * stride : to + columns[i]; };
    if (back) std::swap(height, width);
    for (int64_t i = 0; i < height; i++) store(before + i * LANES, load(row(!back, i), width));
    transpose(before, LANES, after, LANES);
    for (int64_t j = 0; j < width; j++) store(row(back, j), load(after + j * LANES), height);
}

struct Convolution {
    int64_t count, groups;
    Images wide, narrow;
    Pair kernel, stride, padding, dilation;
    bool reversed;  // The weight's two channel axes are swapped, and its taps run backwards.
    int threads;

    Images padded() const { return {wide.height + 2 * padding.y, wide.width + 2 * padding.x, wide.channels}; }
    int64_t pixels() const { return narrow.height * narrow.width; }
    int64_t window_size() const { return kernel.y * kernel.x * wide.channels; }
    int64_t all_narrow() const { return groups * narrow.channels; }
    int64_t few() const { return std::min(count, (STRIP + pixels() - 1) / pixels()); }
    int64_t turns() const { return (count + few() - 1) / few(); }
    int64_t images_in(int64_t turn) const { return std::min(few(), count - turn * few()); }
    int64_t narrow_start(int64_t turn, int64_t group) const {
        return turn * few() * pixels() * all_narrow() + group * narrow.channels;
    }

    Offsets windows() const {
        return offsets({narrow.width, stride.x * wide.channels}, {narrow.height, stride.y * padded().row()},
                       {few(), padded().size()});
    }
    Offsets taps() const {
        return offsets({wide.channels, 1}, {kernel.x, dilation.x * wide.channels},
                       {kernel.y, dilation.y * padded().row()});
    }

    Layout by_tap() const { return {1, all_narrow(), wide.channels * all_narrow()}; }
    Layout by_narrow_channel() const { return {window_size(), 1, wide.channels}; }
    Scratch blank_weight() const { return Scratch(new float[window_size() * all_narrow()]); }

    // Copies torch's weight into `layout`, or back. Each call makes its own copy, since copies that a whole
    // step shared would double the memory that a large model's weights take.
    __attribute__((hot, noinline))
    void rearrange(float* weight, float* copy, Layout layout, bool back) const {
        int64_t taps = kernel.y * kernel.x;
        Axis outer{all_narrow(), layout.narrow}, inner{wide.channels, layout.wide};
        if (reversed) std::swap(outer, inner), copy += (taps - 1) * layout.tap, layout.tap *= -1;
        // It is one matrix to transpose if the outer axis becomes the innermost, and otherwise one for each.
        bool is_one = outer.stride == 1;
        auto columns = offsets({taps, layout.tap}, {is_one ? inner.size : 1, inner.stride});
        int64_t height = is_one ? outer.size : inner.size, width = columns.size(), bands = (width + 31) / 32;
        int64_t matrices = is_one ? 1 : outer.size, workers = matrices * height * width > 1 << 16 ? threads : 1;
        for_each(matrices * bands, workers, [&](int64_t index) __attribute__((hot, flatten)) {
            int64_t matrix = index / bands, left = index % bands * 32;
            for (int64_t i = 0; i < height; i += LANES)
                for (int64_t j = left; j < std::min(width, left + 32); j += LANES)
                    transpose_block(weight + (matrix * height + i) * width + j, width,
                                    copy + matrix * outer.stride + i, &columns[j], std::min(LANES, height - i),
                                    std::min(LANES, width - j), back);
        });
    }
    Scratch rearranged(const float* weight, Layout layout) const {
        Scratch copy = blank_weight();
        rearrange(const_cast<float*>(weight), copy.get(), layout, false);
        return copy;
    }

    // Calls visit(offset in the wide images, offset in the padded ones, length) for each unbroken run.
    template <typename Visit>
    void for_each_run(int64_t turn, int64_t group, Visit visit) const {
        int64_t run = groups == 1 ? wide.width : 1;
        for (int64_t image = 0; image < images_in(turn); image++)
            for (int64_t y = 0; y < wide.height; y++) {
                int64_t own = ((turn * few() + image) * wide.size() + y * wide.row()) * groups;
                int64_t at = image * padded().size() + (y + padding.y) * padded().row();
                for (int64_t x = 0; x < wide.width; x += run)
                    visit(own + (x * groups + group) * wide.channels, at + (x + padding.x) * wide.channels,
                          run * wide.channels);
            }
    }
    // The padded images, which are held in `scratch` if they had to be copied.
    __attribute__((hot, noinline, flatten))
    const float* pad(const float* images, int64_t turn, int64_t group, Scratch& scratch) const {
        if (groups == 1 && padding.y == 0 && padding.x == 0) return images + turn * few() * wide.size();
        scratch.reset(new float[few() * padded().size()]);
        float *start = scratch.get(), *end = start;
        for_each_run(turn, group, [&](auto own, auto at, auto size) {
            if (end != start + at) std::fill(end, start + at, 0.0f);
            copy(images + own, size, start + at);
            end = start + at + size;
        });
        std::fill(end, start + images_in(turn) * padded().size(), 0.0f);
        return start;
    }
};

// The convolution.
FUNCGAN_CALLED void gather_windows(const float* wide, const float* weight, float* narrow, Convolution c) {
    Scratch weights = c.rearranged(weight, c.by_tap());
    auto windows = c.windows(), taps = c.taps(), pixels = offsets({c.few() * c.pixels(), c.all_narrow()});
    bool by_turn = c.turns() * c.groups >= c.threads;
    for_each(c.turns() * c.groups, by_turn ? c.threads : 1, [&](int64_t index) {
        int64_t turn = index / c.groups, group = index % c.groups;
        Scratch scratch;
        product({c.pad(wide, turn, group, scratch), windows.data(), taps.data()},
                {&weights[group * c.narrow.channels], 0, c.all_narrow(), 1},
                {narrow + c.narrow_start(turn, group), pixels.data(), false}, c.images_in(turn) * c.pixels(),
                c.narrow.channels, c.window_size(), by_turn ? 1 : c.threads);
    });
}

// Its transpose.
FUNCGAN_CALLED void scatter_windows(const float* narrow, const float* weight, float* wide, Convolution c) {
    Scratch weights = c.rearranged(weight, c.by_narrow_channel());
    auto windows = c.windows(), taps = c.taps(), depths = offsets({c.narrow.channels, 1});
    auto pixels = offsets({c.few() * c.pixels(), c.all_narrow()});
    int64_t run = (c.dilation.x == 1 ? c.kernel.x : 1) * c.wide.channels;
    for_each(c.turns() * c.groups, c.threads, [&](int64_t index) {
        int64_t turn = index / c.groups, group = index % c.groups;
        Scratch padded(new float[c.few() * c.padded().size()]());
        for (int64_t tap = 0; tap < c.window_size(); tap += run)
            product({narrow + c.narrow_start(turn, group), pixels.data(), depths.data()},
                    {&weights[group * c.narrow.channels * c.window_size() + tap], 0, c.window_size(), 1},
                    {padded.get() + taps[tap], windows.data(), true}, c.images_in(turn) * c.pixels(), run,
                    c.narrow.channels, 1);
        c.for_each_run(turn, group,
                       [&](auto own, auto at, auto size) { copy(&padded[at], size, wide + own); });
    });
}

// The weight's gradient.
FUNCGAN_CALLED void correlate_windows(const float* wide, const float* narrow, float* weight, Convolution c) {
    Scratch sums = c.blank_weight();
    auto windows = c.windows(), taps = c.taps(), rows = offsets({c.window_size(), c.all_narrow()});
    bool by_group = c.groups >= c.threads;
    for (int64_t turn = 0; turn < c.turns(); turn++)
        for_each(c.groups, by_group ? c.threads : 1, [&](int64_t group) {
            Scratch scratch;
            product({c.pad(wide, turn, group, scratch), taps.data(), windows.data()},
                    {narrow + c.narrow_start(turn, group), 0, c.all_narrow(), 1},
                    {&sums[group * c.narrow.channels], rows.data(), turn > 0}, c.window_size(),
                    c.narrow.channels, c.images_in(turn) * c.pixels(), by_group ? 1 : c.threads);
        });
    c.rearrange(weight, sums.get(), c.by_tap(), true);
}

}  // namespace funcgan
