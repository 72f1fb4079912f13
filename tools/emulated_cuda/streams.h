// Devices, streams and events. A vector clock for each stream says what its next work comes after.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <vector>

#include <c10/util/Exception.h>

extern "C" {
int PyGILState_Check();
void *PyEval_SaveThread();
void PyEval_RestoreThread(void *);
}

namespace emulated {

constexpr int MOST_DEVICES = 8; // Stream d is the default stream of device d.
constexpr int STREAMS = 128;    // The others are handed out in turn, as from torch's own pool.

// For each stream, how many pieces of its work are known to be done.
using Clock = std::array<long, STREAMS>;

struct LateCopy {
    int stream;
    long tick;
    std::function<void()> run;
};

// __init__.py reads these in this order, and says what they mean.
struct Counts {
    long syncs, kernels, copies, races, to_host, live, peak;
};

// This is never destroyed, because tensors are still freed while the process ends.
inline struct State {
    std::recursive_mutex mutex;
    std::array<Clock, STREAMS> clocks = {};
    std::list<LateCopy> late; // In the order of their launch.
    Clock host = {};
    std::vector<Clock> events;
    int side_streams = 0;
    Counts counts = {};
    std::array<long, MOST_DEVICES> calls = {};
    std::string last_race;
    bool forbids_waits = false, is_forked = false;
    long *calls_after_fork = nullptr; // Forked children share it.
} &state = *new State;

inline thread_local int current_device = 0;
inline thread_local std::array<int, MOST_DEVICES> current_side_stream = {};

inline int device_count() {
    static const int count = getenv("EMU_DEVICES") ? atoi(getenv("EMU_DEVICES")) : 1;
    return count;
}

inline int or_current(int device) { return device < 0 ? current_device : device; }

inline int current_stream(int device) {
    return current_side_stream[device] ? current_side_stream[device] : device;
}

// Holds all of the state. A tensor's destructor takes the GIL, so nobody may wait here with it.
struct Lock {
    Lock() {
        if (state.mutex.try_lock()) return;
        void *thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
        state.mutex.lock();
        if (thread) PyEval_RestoreThread(thread);
    }
    ~Lock() { state.mutex.unlock(); }
};

inline const int on_fork = pthread_atfork(nullptr, nullptr, [] {
    new (&state.mutex) std::recursive_mutex;
    state.is_forked = state.calls_after_fork != nullptr;
});

// Notes a call to CUDA's runtime. The first one on a device would make a context there.
inline void call_on(int device) {
    Lock lock;
    if (!state.calls_after_fork) {
        const int access = PROT_READ | PROT_WRITE, kind = MAP_SHARED | MAP_ANONYMOUS;
        state.calls_after_fork = static_cast<long *>(mmap(nullptr, 8, access, kind, -1, 0));
    }
    state.calls[device]++;
    *state.calls_after_fork += state.is_forked;
}

inline void join(Clock &clock, const Clock &other) {
    for (int stream = 0; stream < STREAMS; stream++)
        if (other[stream] > clock[stream]) clock[stream] = other[stream];
}

inline Clock &clock_of(int stream) { return state.clocks[stream]; }

// Begins a piece of work on a stream. It comes after all that the host has waited for.
inline void launch(int stream) {
    join(clock_of(stream), state.host);
    clock_of(stream)[stream]++;
}

// Carries out the late copies that come before this moment, and no others.
inline void catch_up(const Clock moment) {
    std::list<LateCopy> due;
    for (auto copy = state.late.begin(); copy != state.late.end();)
        if (const auto one = copy++; one->tick <= moment[one->stream])
            due.splice(due.end(), state.late, one);
    for (const LateCopy &copy : due) copy.run();
}

inline void reach(const Clock moment) {
    catch_up(moment);
    join(state.host, moment);
}

inline void wait_for(const Clock &moment) {
    state.counts.syncs++;
    reach(moment);
}

// As on a GPU, torch's sync debug mode sees the waits for a stream, and not those for an event.
inline void wait_for_stream(int stream) {
    TORCH_CHECK(!state.forbids_waits, "called a synchronizing CUDA operation");
    wait_for(clock_of(stream));
}

inline void wait_for_all_streams() {
    Clock end = {};
    for (const Clock &clock : state.clocks) join(end, clock);
    wait_for(end);
}

} // namespace emulated
