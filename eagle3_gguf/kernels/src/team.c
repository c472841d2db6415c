// A team of threads in which nobody waits for a thread that has not started.
//
// The caller opens a task and works on it. A helper joins if the task is still open, and all of them claim
// pieces until none is left. The caller then waits only for the helpers that joined. So a helper whose core
// is slow or taken costs only the work that it would have done, where a barrier would stop every thread for
// it.
//
// Helpers yield between tasks. Another program then gets the core while the helper holds no piece, and the
// system seldom has to interrupt one in the middle of a piece.
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include "backend.h"

#define MAX_TEAMS 16  // Each engine that runs at the same moment takes one.
#define MAX_THREADS 512
// A helper stays awake for this long without a task, which bridges the gap between two passes.
#define AWAKE_NANOSECONDS 3000000
// A helper that keeps the caller waiting for this long may be waiting for the caller's own core.
#define PATIENCE_NANOSECONDS 100000

// A team's state is one word: the helpers inside the task, the threads allowed, a flag and the task's number.
#define INSIDE_MASK 0xffffull
#define THREADS_SHIFT 16
#define IS_OPEN (1ull << 31)
#define NUMBER_SHIFT 32

struct helper {
    _Alignas(64) atomic_bool is_asleep;
    pthread_mutex_t mutex;
    pthread_cond_t wakes;
    struct e3_team *team;
    int thread;
};

struct e3_team {
    _Alignas(64) _Atomic uint64_t state;
    e3_task task;
    void *argument;
    _Alignas(64) e3_counter claimed;
    _Alignas(64) atomic_bool is_taken;
    int helper_count;
    struct helper *helpers[MAX_THREADS - 1];
};

static struct e3_team teams[MAX_TEAMS];

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void sleep_until_woken(struct helper *helper) {
    pthread_mutex_lock(&helper->mutex);
    // A task that opens just before this is missed, which only leaves its pieces to the others.
    atomic_store(&helper->is_asleep, true);
    while (atomic_load(&helper->is_asleep)) pthread_cond_wait(&helper->wakes, &helper->mutex);
    pthread_mutex_unlock(&helper->mutex);
}

static void wake(struct helper *helper) {
    if (!atomic_load_explicit(&helper->is_asleep, memory_order_relaxed)) return;
    pthread_mutex_lock(&helper->mutex);
    atomic_store(&helper->is_asleep, false);
    pthread_mutex_unlock(&helper->mutex);
    pthread_cond_signal(&helper->wakes);
}

static void *help(void *argument) {
    struct helper *helper = argument;
    struct e3_team *team = helper->team;
    uint64_t finished = 0;
    for (int64_t busy_at = nanoseconds();; sched_yield()) {
        uint64_t state = atomic_load_explicit(&team->state, memory_order_relaxed);
        bool joined = false;
        while (!joined && (state & IS_OPEN) && state >> NUMBER_SHIFT != finished &&
               (uint64_t)helper->thread < (state & (IS_OPEN - 1)) >> THREADS_SHIFT)
            joined = atomic_compare_exchange_weak(&team->state, &state, state + 1);
        if (joined) {
            team->task(team->argument, &team->claimed, helper->thread);
            atomic_fetch_sub(&team->state, 1);
            finished = state >> NUMBER_SHIFT;
        } else if (nanoseconds() - busy_at < AWAKE_NANOSECONDS) {
            continue;
        } else {
            sleep_until_woken(helper);
        }
        busy_at = nanoseconds();
    }
    return NULL;
}

#ifdef _WIN32  // It has no signal masks and no fork.

static bool start_helper(pthread_t *thread, struct helper *helper) {
    return !pthread_create(thread, NULL, help, helper);
}

static void watch_for_forks(void) {}

#else

// A helper takes no signals.
static bool start_helper(pthread_t *thread, struct helper *helper) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool started = !pthread_create(thread, NULL, help, helper);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

// A forked child has none of its parent's threads.
static void forget_helpers(void) {
    for (struct e3_team *team = teams; team < teams + MAX_TEAMS; team++) {
        team->helper_count = 0;
        atomic_store(&team->state, 0);
        atomic_store(&team->is_taken, false);
    }
}

static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

#endif

// A helper lasts as long as the process.
static bool add_helper(struct e3_team *team) {
    struct helper *helper = e3_allocate(sizeof *helper);
    if (!helper) return false;
    *helper = (struct helper){false, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, team,
                              team->helper_count + 1};
    pthread_t thread;
    if (!start_helper(&thread, helper)) return e3_free(helper), false;
    pthread_detach(thread);
    team->helpers[team->helper_count++] = helper;
    return true;
}

struct e3_team *e3_take_team(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_forks);
    for (struct e3_team *team = teams; team < teams + MAX_TEAMS; team++)
        if (!atomic_exchange(&team->is_taken, true)) return team;
    return NULL;
}

void e3_return_team(struct e3_team *team) {
    if (team) atomic_store(&team->is_taken, false);
}

void e3_run_task(struct e3_team *team, int threads, e3_task task, void *argument) {
    if (!team || threads <= 1) return task(argument, &(e3_counter){0}, 0);
    threads = E3_MIN(threads, MAX_THREADS);
    while (team->helper_count < threads - 1 && add_helper(team)) continue;
    team->task = task, team->argument = argument;
    atomic_store_explicit(&team->claimed, 0, memory_order_relaxed);
    const uint64_t number = (atomic_load_explicit(&team->state, memory_order_relaxed) >> NUMBER_SHIFT) + 1;
    atomic_store_explicit(&team->state, number << NUMBER_SHIFT | IS_OPEN | (uint64_t)threads << THREADS_SHIFT,
                          memory_order_release);
    for (int i = 0; i < E3_MIN(team->helper_count, threads - 1); i++) wake(team->helpers[i]);
    task(argument, &team->claimed, 0);
    if (!(atomic_fetch_and(&team->state, ~IS_OPEN) & INSIDE_MASK)) return;
    for (const int64_t since = nanoseconds(); atomic_load(&team->state) & INSIDE_MASK;)
        if (nanoseconds() - since < PATIENCE_NANOSECONDS)
            relax();
        else
            sched_yield();
}
