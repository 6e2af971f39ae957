/*
 * Runs the rounds of `cargo xtask cost`, the same way for every library. See docs/performance.md.
 *
 *     cost_harness count|time|heap|stream (DRIVER TRANSPORT OPERATION SIZE ENDPOINTS ROUND)...
 *
 * `count` is for callgrind, told to collect inside the functions named region_*. `time` has the
 * drivers take turns. `heap` weighs ROUND more connections. `stream` gives the rate on the real
 * clock, for `cargo xtask loss`. Each prints one JSON object a driver,
 * and needs `mlx5-emu run --manual-step`.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <time.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#include "cost_clock.h"
#include "cost_driver.h"
#include "cost_heap.h"
#include "cost_mmio.h"

#define WARM_UP (1 << 18)
#define COUNTED (1 << 16)
#define SAMPLES 101
#define PER_SAMPLE 1024
/* Several flow-control windows. */
#define WATCHED 2048
#define WORDS_PER_DRIVER 6
#define STALL_SECONDS 30
#define STREAM_WARM_UP_NS 200000000
#define STREAM_NS 600000000

struct subject {
    struct cost_driver driver;
    size_t round;
    uint64_t accepted;
    double samples[SAMPLES];
};

static int (*step_nic)(void);
/* What happens just before and just after each region, and what a stopwatch has added up. */
static enum { NOTHING, STOPWATCH, WATCH_MMIO } around;
static int64_t region_ns;

__attribute__((noipa)) static void region_post(struct subject *s)
{
    s->accepted += s->driver.post(s->driver.state, s->round);
}

__attribute__((noipa)) static void region_receiver(struct subject *s)
{
    s->driver.drain_receiver(s->driver.state);
}

__attribute__((noipa)) static void region_sender(struct subject *s)
{
    s->driver.drain_sender(s->driver.state);
}

static void run_region(void (*region)(struct subject *), struct subject *s)
{
    if (around == STOPWATCH) {
        /* The first reading warms the clock's code, and the second tells what a reading costs. */
        now_ns();
        int64_t idle = now_ns(), start = now_ns();
        region(s);
        region_ns += now_ns() - start - (start - idle);
    } else if (around == WATCH_MMIO) {
        mmio_watch(true);
        region(s);
        mmio_watch(false);
    } else {
        region(s);
    }
}

static void drain(struct subject *s)
{
    clock_advance(NS_PER_ROUND);
    step_nic();
    run_region(region_receiver, s);
    step_nic();
    run_region(region_sender, s);
}

/* Runs whole rounds until `wanted` more operations are accepted, and returns how many were. */
static uint64_t run(struct subject *s, uint64_t wanted)
{
    uint64_t start = s->accepted;
    time_t stalled_since = 0;
    while (s->accepted - start < wanted) {
        uint64_t before = s->accepted;
        run_region(region_post, s);
        clock_advance((s->accepted - before) * NS_PER_OPERATION);
        drain(s);
        stalled_since = s->accepted > before ? 0 : stalled_since ?: time(NULL);
        REQUIRE(!stalled_since || time(NULL) - stalled_since < STALL_SECONDS,
                "nothing was accepted after operation %" PRIu64, s->accepted);
    }
    return s->accepted - start;
}

static void require_delivery(struct subject *s)
{
    for (time_t start = time(NULL); !s->driver.delivered(s->driver.state, s->accepted); drain(s))
        REQUIRE(time(NULL) - start < STALL_SECONDS, "of %" PRIu64 " operations, not all arrived", s->accepted);
}

static void open_subject(struct subject *s, char **words)
{
    void *library = dlopen(words[0], RTLD_NOW);
    REQUIRE(library, "%s", dlerror());
    typeof(cost_open) *open_driver = dlsym(library, "cost_open");
    REQUIRE(open_driver, "%s", dlerror());
    s->driver = open_driver(&(struct cost_case){"mlx5_0:1", words[1], words[2], atoi(words[3]), atoi(words[4])});
    s->round = atoi(words[5]);
}

static void count(struct subject *s)
{
    clock_pace();
    run(s, WARM_UP);
    heap_allocations = 0;
    CALLGRIND_START_INSTRUMENTATION;
    uint64_t operations = run(s, COUNTED);
    CALLGRIND_DUMP_STATS;
    CALLGRIND_STOP_INSTRUMENTATION;
    printf("{\"operations\":%" PRIu64 ",\"allocations\":%" PRId64 "}\n", operations, heap_allocations);
}

static void weigh(struct subject *s)
{
    size_t endpoints = 0;
    heap_bytes = 0;
    for (size_t i = 0; i < s->round; i++)
        endpoints += s->driver.connect(s->driver.state);
    printf("{\"bytes\":%f}\n", (double)heap_bytes / endpoints);
}

/* Runs whole rounds for at least `ns`, and returns the operations accepted each second. */
static double run_for(struct subject *s, int64_t ns)
{
    uint64_t before = s->accepted;
    int64_t start = now_ns();
    while (now_ns() - start < ns)
        run(s, 1);
    return (s->accepted - before) * 1e9 / (now_ns() - start);
}

static void stream(struct subject *s)
{
    run_for(s, STREAM_WARM_UP_NS);
    double rate = run_for(s, STREAM_NS);
    printf("{\"rate\":%f,\"messages\":%" PRIu64 "}\n", rate, s->accepted);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void time_in_turns(struct subject *subjects, int subject_count)
{
    for (struct subject *s = subjects; s < subjects + subject_count; s++)
        run(s, WARM_UP);
    around = STOPWATCH;
    for (int sample = 0; sample < SAMPLES; sample++) {
        for (struct subject *s = subjects; s < subjects + subject_count; s++) {
            region_ns = 0;
            uint64_t operations = run(s, PER_SAMPLE);
            s->samples[sample] = (double)region_ns / operations;
        }
    }
    around = WATCH_MMIO;
    clock_pace();
    for (struct subject *s = subjects; s < subjects + subject_count; s++) {
        mmio_begin();
        double operations = run(s, WATCHED);
        qsort(s->samples, SAMPLES, sizeof(double), ascending);
        printf("{\"ns\":%f,\"doorbells\":%f,\"mmio_bytes\":%f}\n", s->samples[SAMPLES / 2],
               mmio_doorbells / operations, mmio_bytes / operations);
    }
    around = NOTHING;
}

int main(int argc, char **argv)
{
    REQUIRE(argc > 2 && (argc - 2) % WORDS_PER_DRIVER == 0, "see the usage in cost_harness.c");
    step_nic = dlsym(RTLD_DEFAULT, "mlx5_emu_step");
    REQUIRE(step_nic, "run this under `mlx5-emu run --manual-step`");
    REQUIRE(!_dl_find_object(step_nic, &emulator), "cannot find the emulator's code");
    int subject_count = (argc - 2) / WORDS_PER_DRIVER;
    struct subject subjects[subject_count];
    memset(subjects, 0, sizeof(subjects));
    for (int i = 0; i < subject_count; i++)
        open_subject(&subjects[i], argv + 2 + i * WORDS_PER_DRIVER);
    if (!strcmp(argv[1], "count"))
        count(subjects);
    else if (!strcmp(argv[1], "heap"))
        weigh(subjects);
    else if (!strcmp(argv[1], "stream"))
        stream(subjects);
    else
        time_in_turns(subjects, subject_count);
    for (int i = 0; i < subject_count; i++)
        require_delivery(&subjects[i]);
    /* The emulator writes its last counters at a normal exit. */
    if (!strcmp(argv[1], "stream"))
        return 0;
    /* The drivers close nothing, which UCX's destructors would complain of. */
    fflush(stdout);
    _exit(0);
}
