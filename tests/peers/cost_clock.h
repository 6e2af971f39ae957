/*
 * Callgrind and the MMIO watch slow a program a hundredfold, so that protocol timers would fire as
 * they never do at full speed. Once paced, the monotonic clock advances by the work done instead.
 * The real clock is still read, so that a reading costs what it does.
 */

#pragma once

#include <dlfcn.h>
#include <stdint.h>
#include <time.h>

/* About what each takes on the emulator, at full speed. */
#define NS_PER_ROUND 1000
#define NS_PER_OPERATION 300

/* 0 until the clock is paced. */
static int64_t paced_ns;

int clock_gettime(clockid_t clock, struct timespec *now)
{
    static typeof(clock_gettime) *real;
    if (!real)
        real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, now);
    if (paced_ns && clock == CLOCK_MONOTONIC)
        *now = (struct timespec){paced_ns / 1000000000, paced_ns % 1000000000};
    return result;
}

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void clock_pace(void)
{
    paced_ns = now_ns();
}

static void clock_advance(int64_t ns)
{
    if (paced_ns)
        paced_ns += ns;
}
