/* Ends the program with a message unless a condition holds. */

#pragma once

#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition, ...)                               \
    do {                                                      \
        if (!(condition)) {                                   \
            fprintf(stderr, "%s:%d: ", __func__, __LINE__);   \
            fprintf(stderr, __VA_ARGS__);                     \
            fputc('\n', stderr);                              \
            exit(1);                                          \
        }                                                     \
    } while (0)
