// Attention with no mask, and its first and second derivatives, for sequences so short that one head's
// scores fit in the cache. The formulas are those of `_modules/derivatives/attention_blocks.py`.

namespace funcgan {

// 2^x for x <= 0, as 2^n exp(r log(2)) with |r| <= 1/2.
FUNCGAN_INLINE Vector decay(Vector x) {
    typedef int32_t Integers __attribute__((vector_size(sizeof(Vector))));
    Integers n = __builtin_convertvector(x - 0.5f, Integers);
    Vector r = x - __builtin_convertvector(n, Vector), sum = filled(1.5403530e-4f);
#pragma GCC unroll 6
    for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.0f})
        sum = multiply_add(sum, r, filled(term));  // The terms are log(2)^k / k!.
    return x < -125.0f ? filled(0) : sum * (Vector)((n + 127) << 23);
}

struct Heads {  // A tensor of shape (batch, heads, length, width).
    float* data;
    int64_t batch_stride, head_stride, row_stride, column_stride;
};

struct Attention {
    int64_t batch, heads, queries, keys, width;
    float scale;
    int threads;
};

// One head's work. Its planes are (keys, queries), so that a sum over the keys runs down whole vectors.
struct Head : Attention {
    // An odd number of cache lines to a row, so that a column is spread over all the cache's sets.
    int64_t index, stride = ((queries + 15) / 16 | 1) * 16;

    Matrix of(Heads x) const {
        return {x.data + index / heads * x.batch_stride + index % heads * x.head_stride, 0, x.row_stride,
                x.column_stride};
    }
    // plane = by_key @ by_query.T
    void pair(Heads by_key, Heads by_query, float* plane, bool add = false) const {
        Matrix right = of(by_query);
        std::swap(right.row_stride, right.column_stride);
        matmul(of(by_key), right, plane, 1, keys, queries, width, 1, stride, add);
    }
    // result = plane.T @ by_key
    void to_queries(const float* plane, Heads by_key, Heads result, bool add = false) const {
        float* to = const_cast<float*>(of(result).data);
        matmul({plane, 0, 1, stride}, of(by_key), to, 1, queries, width, keys, 1, result.row_stride, add);
    }
    // result = plane @ by_query
    void to_keys(const float* plane, Heads by_query, Heads result, bool add = false) const {
        float* to = const_cast<float*>(of(result).data);
        matmul({plane, 0, stride, 1}, of(by_query), to, 1, keys, width, queries, 1, result.row_stride, add);
    }

    template <typename Visit>
    FUNCGAN_INLINE void down(int64_t column, Visit visit) const {
        for (int64_t at = column, step = stride, end = keys * stride; at < end; at += step) visit(at);
    }
    // The mean of a column of `plane`, under the weights p.
    FUNCGAN_INLINE Vector expected(const float* p, const float* plane, int64_t column) const {
        Vector sum = filled(0);
        down(column, [&](auto at) { sum = multiply_add(load(p + at), load(plane + at), sum); });
        return sum;
    }
    __attribute__((hot, noinline, flatten)) void weights(Heads query, Heads key, float* p) const {
        pair(key, query, p);
        constexpr int PARTS = 16 / LANES;  // The columns of one cache line go down together.
        for (int64_t column = 0; column < queries; column += 16) {
            Vector peak[PARTS], sum[PARTS] = {}, factor = filled(scale * 1.44269504f);
            auto each = [&](auto visit) {
                down(column, [&](auto at) {
#pragma GCC unroll 2
                    for (int i = 0; i < PARTS; i++) visit(i, p + at + i * LANES);
                });
            };
            for (int i = 0; i < PARTS; i++) peak[i] = load(p + column + i * LANES);
            each([&](int i, float* at) { peak[i] = load(at) > peak[i] ? load(at) : peak[i]; });
            each([&](int i, float* at) {
                Vector weight = decay((load(at) - peak[i]) * factor);
                store(at, weight), sum[i] += weight;
            });
            for (Vector& total : sum) total = 1 / total;
            each([&](int i, float* at) { store(at, load(at) * sum[i]); });
        }
    }
};

// Calls task(head, planes) for each head, with room for COUNT planes.
template <int COUNT, typename Task>
FUNCGAN_INLINE void for_each_head(Attention a, Task task) {
    int64_t total = a.batch * a.heads, size = a.keys * Head{a}.stride + 16;
    for_each(a.threads, a.threads, [=](int64_t worker) __attribute__((hot, flatten)) {
        std::vector<float> room(COUNT * size + 16);
        float* first = room.data() + -(uintptr_t(room.data()) / sizeof(float)) % 16;  // It starts a cache line.
        std::array<float*, COUNT> planes;
        for (int i = 0; i < COUNT; i++) planes[i] = first + i * size;
        for (int64_t index = total * worker / a.threads; index < total * (worker + 1) / a.threads; index++)
            task(Head{a, index}, planes);
    });
}

FUNCGAN_CALLED void short_attention(Heads q, Heads k, Heads v, Heads output, Attention a) {
    for_each_head<1>(a, [=](Head head, auto planes) {
        head.weights(q, k, planes[0]);
        head.to_queries(planes[0], v, output);
    });
}

FUNCGAN_CALLED void short_attention_first(Heads g, Heads q, Heads k, Heads v, Heads dq, Heads dk, Heads dv,
                                          Attention a) {
    for_each_head<2>(a, [=](Head head, auto planes) {
        float *p = planes[0], *s = planes[1];
        head.weights(q, k, p);
        head.pair(v, g, s);
        for (int64_t column = 0; column < a.queries; column += LANES) {
            Vector mean = head.expected(p, s, column), scale = filled(a.scale);
            head.down(column, [&](auto at) { store(s + at, (load(s + at) - mean) * load(p + at) * scale); });
        }
        head.to_queries(s, k, dq), head.to_keys(s, q, dk), head.to_keys(p, g, dv);
    });
}

// uq, uk and uv are the cotangents of the three gradients.
FUNCGAN_CALLED void short_attention_second(Heads uq, Heads uk, Heads uv, Heads g, Heads q, Heads k, Heads v,
                                           Heads dg, Heads dq, Heads dk, Heads dv, Attention a) {
    for_each_head<4>(a, [=](Head head, auto planes) {
        float *p = planes[0], *s = planes[1], *t = planes[2], *r = planes[3];
        head.weights(q, k, p);
        head.pair(v, g, s), head.pair(uv, g, r), head.pair(k, uq, t), head.pair(uk, q, t, true);
        for (int64_t column = 0; column < a.queries; column += LANES) {
            Vector s_mean = head.expected(p, s, column), t_mean = head.expected(p, t, column);
            Vector scale = filled(a.scale), total = filled(0);
            head.down(column, [&](auto at) {
                Vector weight = load(p + at), centred = load(s + at) - s_mean;
                Vector tangent = (load(t + at) - t_mean) * weight * scale;
                Vector term = load(r + at) * weight + tangent * centred;
                store(s + at, centred * weight * scale), store(t + at, tangent), store(r + at, term);
                total += term;
            });
            head.down(column, [&](auto at) { store(r + at, (load(r + at) - load(p + at) * total) * scale); });
        }
        head.to_queries(p, uv, dg), head.to_queries(t, v, dg, true);
        head.to_queries(r, k, dq), head.to_queries(s, uk, dq, true);
        head.to_keys(r, q, dk), head.to_keys(s, uq, dk, true), head.to_keys(t, g, dv);
    });
}

}  // namespace funcgan
