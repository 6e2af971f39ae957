/*
 * What cost_harness.c asks of a library's driver: a shared object that exports cost_open.
 * benches/cost declares the same two structures in Rust.
 */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct cost_case {
    const char *device, *transport, *operation;
    /* The bytes of each operation, and the connections to make. */
    size_t size, endpoints;
};

/* Two connected interfaces. */
struct cost_driver {
    void *state;
    /* Posts `count` operations, or stops at the first refusal. Returns how many were accepted. */
    size_t (*post)(void *state, size_t count);
    /* Each progresses one interface until that returns 0. */
    void (*drain_receiver)(void *state);
    void (*drain_sender)(void *state);
    /* Whether all of the `accepted` operations so far have been seen to take effect. */
    bool (*delivered)(void *state, uint64_t accepted);
    /* Makes one more connection, and returns how many endpoints that took. */
    size_t (*connect)(void *state);
};

struct cost_driver cost_open(const struct cost_case *);
