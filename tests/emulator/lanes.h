// Runs CUDA source on the host. Each thread is a fibre, which runs until it has to wait for others.
//
// The fibres take turns forwards, backwards or at random, so that code which lacks a wait gives
// other bits in some order. Memory is always coherent here: a missing acquire or release cannot be
// seen, so test_cuda_source.py looks for those in the compiled code.
//
// An asynchronous copy fills its destination with NaN when it starts, and with the data only when
// its thread waits for it. So code that reads it too early gives other bits.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <deque>
#include <type_traits>
#include <utility>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define SHARED(Type, name)                                       \
    static_assert(sizeof(Type) <= emulator::SHARED_BYTES);       \
    Type& name = *reinterpret_cast<Type*>(emulator::groups[emulator::current->group].shared)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr size_t STACK = 1 << 17, SHARED_BYTES = 48 << 10;
constexpr unsigned BLOCKS_AT_A_TIME = 2;  // unless the launch is cooperative
enum { WRONG_ARGUMENTS = 1, DEADLOCK = 2, TRAP = 3 };

struct Group {  // a thread block
    unsigned arrived, meetings;
    unsigned long long posts[2][32];  // two sets, since a fast lane may post before a slow one reads
    alignas(16) char shared[SHARED_BYTES];
};

struct Copy {
    float* to;
    const float* from;
    unsigned commit;  // the number of the commit that it belongs to
};

struct Fibre {
    jmp_buf place;  // unlike `swapcontext`, `_longjmp` makes no system call
    unsigned group, lane;
    bool has_work;
    long waits_for;  // the meeting of its group that it is in
    std::deque<Copy> copies;  // that have started, and not arrived
    unsigned commits;
};

static jmp_buf scheduler;
static Fibre *current, **pool;
static size_t pool_size, idle_turns;
static Group* groups;
static void (*body)();
static unsigned lanes;
static bool has_trapped;

static __attribute__((noinline)) void pause() {
    if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

static __attribute__((noinline)) void resume() {
    if (!_setjmp(scheduler)) _longjmp(current->place, 1);
}

static void work_for_ever() {
    for (;;) {
        pause();
        body();
        current->has_work = false, idle_turns = 0;
    }
}

static __attribute__((noinline)) void create_fibre() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK), 0, STACK};
    makecontext(&context, work_for_ever, 0);
    pool = static_cast<Fibre**>(realloc(pool, (pool_size + 1) * sizeof *pool));
    current = pool[pool_size++] = new Fibre;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void meet() {
    Group& group = groups[current->group];
    current->waits_for = group.meetings;
    idle_turns = 0;
    if (++group.arrived == lanes) group.arrived = 0, ++group.meetings;
    pause();
}

static void meet(unsigned mask) {
    if (lanes > 32 || mask != (1ull << lanes) - 1) abort();  // only whole groups are emulated
    meet();
}

// Post a value, wait for the other lanes, and return the posts of all.
template <class T>
const unsigned long long* post(unsigned mask, T value) {
    Group& group = groups[current->group];
    auto& posts = group.posts[group.meetings % 2];
    posts[threadIdx.x] = 0;
    memcpy(posts + threadIdx.x, &value, sizeof value);
    meet(mask);
    return posts;
}

// Run `n_groups` thread blocks at once, from the number `first` on.
// `order`: bit 0 reverses the lanes, bit 1 reverses the groups; from 4 on, it seeds a random order.
static int run_together(unsigned first, unsigned n_groups, unsigned order) {
    const size_t n_fibres = n_groups * lanes;
    while (pool_size < n_fibres) create_fibre();
    groups = static_cast<Group*>(realloc(groups, n_groups * sizeof(Group)));
    memset(groups, 0x7b, n_groups * sizeof(Group));  // shared memory starts as garbage
    for (unsigned n = 0; n < n_groups; ++n) groups[n].arrived = groups[n].meetings = 0;
    for (size_t n = 0; n < n_fibres; ++n) {
        pool[n]->lane = order & 1 ? lanes - 1 - n % lanes : n % lanes;
        pool[n]->group = order & 2 ? n_groups - 1 - n / lanes : n / lanes;
        pool[n]->has_work = true, pool[n]->waits_for = -1;
        pool[n]->copies.clear(), pool[n]->commits = 0;
    }
    unsigned long long dice = order;
    idle_turns = 0, has_trapped = false;
    for (size_t turn = 0, left = n_fibres; left; ++turn) {
        if (has_trapped || ++idle_turns > 100 * n_fibres) {
            pool_size = 0;  // these fibres are stuck in the kernel
            return has_trapped ? TRAP : DEADLOCK;
        }
        dice = dice * 6364136223846793005ull + 1442695040888963407ull;
        current = pool[unsigned(order < 4 ? turn : dice >> 33) % unsigned(n_fibres)];
        if (!current->has_work || current->waits_for == groups[current->group].meetings) continue;
        threadIdx.x = current->lane, blockIdx.x = first + current->group;
        resume();
        left -= !current->has_work;
    }
    return 0;
}

struct Launch {
    void** args;
    const char* kinds;
    unsigned n_groups, n_lanes, cooperative, order;
};

// As in a real launch, each argument is raw bytes. Here, its size and kind are checked as well.
template <class... Args, size_t... N>
int launch(void (*kernel)(Args...), std::index_sequence<N...>, Launch how) {
    const char wanted[] = {(std::is_pointer_v<Args>           ? 'p'
                            : std::is_same_v<Args, float>     ? 'f'
                            : std::is_same_v<Args, double>    ? 'd'
                            : std::is_same_v<Args, int>       ? 'i'
                            : std::is_same_v<Args, long long> ? 'l'
                                                              : '?')..., 0};
    if (strcmp(wanted, how.kinds)) return WRONG_ARGUMENTS;
    static void (*function)(Args...);
    static void** args;
    function = kernel, args = how.args;
    body = [] { function(*static_cast<Args*>(args[N])...); };
    gridDim.x = how.n_groups, lanes = how.n_lanes;
    const unsigned step = how.cooperative ? how.n_groups : BLOCKS_AT_A_TIME;
    for (unsigned first = 0; first < how.n_groups; first += step) {
        const unsigned left = how.n_groups - first;
        if (const int status = run_together(first, left < step ? left : step, how.order)) return status;
    }
    return 0;
}

template <class... Args>
constexpr auto positions(void (*)(Args...)) { return std::index_sequence_for<Args...>(); }

}  // namespace emulator

#define EXPORT(kernel)                                                                       \
    extern "C" int launch_##kernel(void** args, const char* kinds, unsigned n_groups,        \
                                   unsigned n_lanes, unsigned cooperative, unsigned order) { \
        return emulator::launch(kernel, emulator::positions(kernel),                         \
                                {args, kinds, n_groups, n_lanes, cooperative, order});       \
    }

// CUDA's built-in functions.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int apart) {
    memcpy(&value, emulator::post(mask, value) + (threadIdx.x ^ apart), sizeof value);
    return value;
}
inline unsigned __match_any_sync(unsigned mask, unsigned value) {
    const unsigned long long* const posts = emulator::post(mask, value);
    unsigned same = 0;
    for (unsigned lane = 0; lane < emulator::lanes; ++lane) same |= unsigned(posts[lane] == value) << lane;
    return same;
}
template <class T>
T atomicAdd(T* at, T amount) { return std::exchange(*at, *at + amount); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::meet(mask); }
inline void __syncthreads() { emulator::meet(); }
inline void __nanosleep(unsigned) { emulator::pause(); }
inline void __trap() { emulator::has_trapped = true, emulator::pause(); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline bool __isShared(const void* address) {
    return size_t(address) - size_t(emulator::groups[emulator::current->group].shared) < emulator::SHARED_BYTES;
}
inline float __fmaf_ieee_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __fsqrt_rn(float a) { return __builtin_sqrtf(a); }
inline float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
inline unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }

// What arithmetic.cuh and sgd.cu write in PTX.
inline float divided(float a, float b) { return a / b; }
inline float clip(float value, float low, float high) {
    value = value < high ? value : high;
    return value > low ? value : low;
}
inline double to_double(float value) { return value; }
inline void prefetch(const float*) {}
inline int load_acquire(const int* address) { return *static_cast<const volatile int*>(address); }
inline void store_release(int* address, int value) { *static_cast<volatile int*>(address) = value; }
inline void copy_4_floats(float* to, const float* from) {
    if ((size_t(to) | size_t(from)) % 16 || !__isShared(to) || __isShared(from)) abort();
    memset(to, 0xff, 16);
    emulator::current->copies.push_back({to, from, emulator::current->commits});
}
inline void commit_copies() { ++emulator::current->commits; }
inline void wait_for_all_but_the_last_commit() {
    auto& copies = emulator::current->copies;
    for (; !copies.empty() && copies.front().commit + 1 < emulator::current->commits; copies.pop_front())
        memcpy(copies.front().to, copies.front().from, 16);
}
