/*
 * UCP's side of the tagged case of `cargo xtask cost`. It uses UCP at its cheapest: one thread, the
 * tag feature alone, no error handling, receive requests in its own memory, and the memory type given.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "cost_driver.h"
#include "require.h"

#define TAG 7
/* As many as this library's driver keeps posted. */
#define RECEIVES 64
#define WIRE_UP_SECONDS 60
#define UCX(call)                                                               \
    do {                                                                        \
        ucs_status_t status = (call);                                           \
        REQUIRE(status == UCS_OK, "%s: %s", #call, ucs_status_string(status)); \
    } while (0)

struct slot {
    struct bench *bench;
    void *buffer;
    ucp_request_param_t param;
};

struct bench {
    ucp_worker_h sender, receiver;
    ucp_ep_h ep;
    void *payload;
    size_t size, idle_count;
    uint64_t seen;
    ucp_request_param_t send;
    struct slot slots[RECEIVES], *idle[RECEIVES];
};

static void on_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data)
{
    struct slot *slot = data;
    (void)request;
    slot->bench->seen += status == UCS_OK && info->length == slot->bench->size;
    slot->bench->idle[slot->bench->idle_count++] = slot;
}

static size_t post(void *state, size_t count)
{
    struct bench *b = state;
    for (size_t i = 0; i < count; i++) {
        ucs_status_ptr_t request = ucp_tag_send_nbx(b->ep, b->payload, b->size, TAG, &b->send);
        if (request) {
            REQUIRE(!UCS_PTR_IS_ERR(request), "a send failed");
            ucp_request_free(request);
        }
    }
    return count;
}

static void drain_receiver(void *state)
{
    struct bench *b = state;
    while (ucp_worker_progress(b->receiver))
        ;
    while (b->idle_count) {
        struct slot *slot = b->idle[--b->idle_count];
        ucs_status_ptr_t request = ucp_tag_recv_nbx(b->receiver, slot->buffer, b->size, TAG, -1, &slot->param);
        REQUIRE(UCS_PTR_IS_PTR(request), "a receive failed");
    }
}

static void drain_sender(void *state)
{
    struct bench *b = state;
    while (ucp_worker_progress(b->sender))
        ;
}

static bool all_seen(void *state, uint64_t accepted)
{
    return ((struct bench *)state)->seen == accepted;
}

static ucp_context_h open_context(const struct cost_case *c)
{
    char transports[8];
    ucp_config_t *config;
    ucp_context_h context;
    /* `rc_x` is rc_mlx5 with UD for wire-up, and so on. */
    snprintf(transports, sizeof(transports), "%.2s_x", c->transport);
    UCX(ucp_config_read(NULL, NULL, &config));
    UCX(ucp_config_modify(config, "TLS", transports));
    UCX(ucp_config_modify(config, "NET_DEVICES", c->device));
    UCX(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG}, config, &context));
    ucp_config_release(config);
    return context;
}

static void wire_up(struct bench *b)
{
    ucp_address_t *address;
    size_t length;
    int (*step_nic)(void) = dlsym(RTLD_DEFAULT, "mlx5_emu_step");
    UCX(ucp_worker_get_address(b->receiver, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    UCX(ucp_ep_create(b->sender, &params, &b->ep));
    ucs_status_ptr_t flush = ucp_ep_flush_nbx(b->ep, &(ucp_request_param_t){0});
    REQUIRE(!UCS_PTR_IS_ERR(flush), "the flush failed");
    /* UCP polls an interface only once its background thread has seen a message arrive there. */
    post(b, 1);
    time_t start = time(NULL);
    while (!b->seen || (flush && ucp_request_check_status(flush) == UCS_INPROGRESS)) {
        REQUIRE(time(NULL) - start < WIRE_UP_SECONDS, "wire-up stands still");
        drain_sender(b);
        drain_receiver(b);
        step_nic();
        usleep(100);
    }
    b->seen = 0;
}

struct cost_driver cost_open(const struct cost_case *c)
{
    struct bench *b = calloc(1, sizeof(*b));
    ucp_context_h context = open_context(c);
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    UCX(ucp_context_query(context, &attr));
    UCX(ucp_worker_create(context, &params, &b->sender));
    UCX(ucp_worker_create(context, &params, &b->receiver));
    b->size = c->size;
    b->payload = memset(malloc(c->size), 1, c->size);
    b->send = (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_HOST};
    for (struct slot *slot = b->slots; slot < b->slots + RECEIVES; slot++) {
        *slot = (struct slot){.bench = b, .buffer = malloc(c->size), .param = b->send};
        slot->param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                    UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        slot->param.cb.recv = on_receive;
        slot->param.user_data = slot;
        slot->param.request = (char *)calloc(1, attr.request_size + 1) + attr.request_size;
        b->idle[b->idle_count++] = slot;
    }
    wire_up(b);
    return (struct cost_driver){b, post, drain_receiver, drain_sender, all_seen, NULL};
}
