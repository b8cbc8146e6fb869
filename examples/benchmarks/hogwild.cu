// Lock-free SGD at 64 factors, in which concurrent updates of a row overwrite each other (Hogwild!;
// Niu, Recht, Re and Wright 2011). It waits for nothing, and so bounds the speed of any ordered SGD.
// Each half of a warp takes a rating, and each of its lanes four factors of both rows.

extern "C" __global__ void hogwild(const int* users, const int* items, const float* ratings,
                                   long long n_ratings, float4* user_factors, float4* item_factors,
                                   float rate, float penalty) {
    const int lane = threadIdx.x % 16;
    const unsigned half = 0xffffu << (threadIdx.x & 16);
    const long long first = (1ll * blockIdx.x * blockDim.x + threadIdx.x) / 16;
    for (long long n = first; n < n_ratings; n += 1ll * gridDim.x * blockDim.x / 16) {
        float4* const user = user_factors + 16ll * users[n] + lane;
        float4* const item = item_factors + 16ll * items[n] + lane;
        const float4 p = __ldcg(user), q = __ldcg(item);
        float product = p.x * q.x + p.y * q.y + p.z * q.z + p.w * q.w;
        for (int distance = 8; distance; distance /= 2)
            product += __shfl_xor_sync(half, product, distance);
        const float step = rate * (ratings[n] - product), keep = 1 - rate * penalty;
        const auto moved = [&](float4 a, float4 b) {
            return float4{keep * a.x + step * b.x, keep * a.y + step * b.y,
                          keep * a.z + step * b.z, keep * a.w + step * b.w};
        };
        *user = moved(p, q);
        *item = moved(q, p);
    }
}
