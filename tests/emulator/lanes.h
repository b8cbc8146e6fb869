// Runs CUDA source on the host. Each lane is a fibre, which runs until it has to wait for others.
//
// The fibres take turns forwards, backwards or at random, so that code which lacks a wait gives
// other bits in some order. Memory is always coherent here: a missing fence cannot be seen.
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr size_t STACK = 1 << 16;
enum { WRONG_ARGUMENTS = 1, DEADLOCK = 2 };

struct Group {
    unsigned arrived = 0, meetings = 0;
    unsigned long long posts[2][32];  // two sets, since a fast lane may post before a slow one reads
};

struct Fibre {
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[STACK]};
    unsigned group, lane;
    bool done = false;
    long waits_for = -1;  // the meeting of its group that it is in
};

static ucontext_t scheduler;
static Fibre* current;
static std::vector<Group> groups;
static std::function<void()> body;
static unsigned lanes;
static size_t idle_turns;

static void pause() { swapcontext(&current->context, &scheduler); }

static void meet(unsigned mask) {
    if (mask != (1ull << lanes) - 1) abort();  // only whole groups are emulated
    Group& group = groups[blockIdx.x];
    current->waits_for = group.meetings;
    idle_turns = 0;
    if (++group.arrived == lanes) group.arrived = 0, ++group.meetings;
    pause();
}

template <class T>
T exchange(unsigned mask, T value, unsigned from) {
    auto& posts = groups[blockIdx.x].posts[groups[blockIdx.x].meetings % 2];
    memcpy(posts + threadIdx.x, &value, sizeof value);
    meet(mask);
    memcpy(&value, posts + from, sizeof value);
    return value;
}

// `order`: bit 0 reverses the lanes, bit 1 reverses the groups; from 4 on, it seeds a random order.
static int run(unsigned n_groups, unsigned n_lanes, unsigned order) {
    gridDim.x = n_groups, lanes = n_lanes, idle_turns = 0;
    groups.assign(n_groups, Group());
    std::vector<Fibre> fibres(n_groups * n_lanes);
    for (size_t n = 0; n < fibres.size(); ++n) {
        Fibre& fibre = fibres[n];
        fibre.lane = order & 1 ? n_lanes - 1 - n % n_lanes : n % n_lanes;
        fibre.group = order & 2 ? n_groups - 1 - n / n_lanes : n / n_lanes;
        getcontext(&fibre.context);
        fibre.context.uc_stack.ss_sp = fibre.stack.get();
        fibre.context.uc_stack.ss_size = STACK;
        fibre.context.uc_link = &scheduler;
        makecontext(&fibre.context, [] { body(), current->done = true, idle_turns = 0; }, 0);
    }
    std::mt19937 dice(order);
    for (size_t turn = 0, left = fibres.size(); left; ++turn) {
        if (++idle_turns > 100 * fibres.size()) return DEADLOCK;
        current = &fibres[(order < 4 ? turn : dice()) % fibres.size()];
        if (current->done || current->waits_for == groups[current->group].meetings) continue;
        threadIdx.x = current->lane, blockIdx.x = current->group;
        swapcontext(&scheduler, &current->context);
        left -= current->done;
    }
    return 0;
}

// As in a real launch, each argument is raw bytes. Here, its size and kind are checked as well.
template <class... Args, size_t... N>
int launch(void (*kernel)(Args...), std::index_sequence<N...>, void** args, const char* kinds,
           unsigned n_groups, unsigned n_lanes, unsigned order) {
    const char wanted[] = {(std::is_pointer_v<Args>        ? 'p'
                            : std::is_same_v<Args, float>  ? 'f'
                            : std::is_same_v<Args, int>    ? 'i'
                            : std::is_same_v<Args, long long> ? 'l'
                                                              : '?')..., 0};
    if (strcmp(wanted, kinds)) return WRONG_ARGUMENTS;
    body = [=] { kernel(*static_cast<Args*>(args[N])...); };
    return run(n_groups, n_lanes, order);
}

template <class... Args>
constexpr auto positions(void (*)(Args...)) { return std::index_sequence_for<Args...>(); }

}  // namespace emulator

#define EXPORT(kernel)                                                                           \
    extern "C" int launch_##kernel(void** args, const char* kinds, unsigned n_groups,            \
                                   unsigned n_lanes, unsigned order) {                           \
        return emulator::launch(kernel, emulator::positions(kernel), args, kinds, n_groups,      \
                                n_lanes, order);                                                 \
    }

template <class T>
T __shfl_sync(unsigned mask, T value, int from) { return emulator::exchange(mask, value, from); }
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int apart) { return emulator::exchange(mask, value, threadIdx.x ^ apart); }
template <class T>
T atomicAdd(T* at, T amount) { return std::exchange(*at, *at + amount); }
inline int atomicExch(int* at, int value) { return std::exchange(*at, value); }
inline void __syncwarp(unsigned mask) { emulator::meet(mask); }
inline void __nanosleep(unsigned) { emulator::pause(); }
inline void __threadfence() {}
inline float __fmaf_ieee_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return std::sqrt(a); }
inline float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
inline unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
