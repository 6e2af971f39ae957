/*
 * The parts of uct.h's contract that benchmarks and MPI seldom reach: calls from inside callbacks,
 * pending requests, failure, and destroying a busy endpoint. `plugin_check TRANSPORT` prints "ok".
 */

#include <poll.h>
#include <sys/mman.h>

#include "ucx_setup.h"

enum { PING = 1, PONG, COUNT, REQUESTS = 3000, SIZE = 4096 };

static const char *transport;
static struct domain domain;
static struct interface a, b;
static uct_ep_h a_to_b, b_to_a;
static uint64_t pongs, counted, completions, failures, purged;

#define CHECK(condition) REQUIRE(condition, "%s is false", #condition)
#define PROGRESS_UNTIL(condition)            \
    while (!(condition)) {                   \
        uct_worker_progress(a.worker);       \
        if (b.iface)                         \
            uct_worker_progress(b.worker);   \
        sched_yield();                       \
    }

static uct_ep_h connect_both_ways(uct_ep_h *back)
{
    uint8_t here[256], there[256];
    uct_ep_h ep;
    if (a.attr.cap.flags & UCT_IFACE_FLAG_CONNECT_TO_EP) {
        ep = create_endpoint(&a, here), *back = create_endpoint(&b, there);
        UCX(uct_ep_connect_to_ep(ep, (void *)b.device_address, (void *)there));
        UCX(uct_ep_connect_to_ep(*back, (void *)a.device_address, (void *)here));
    } else {
        ep = connect_to_interface(&a, b.device_address, b.address);
        *back = connect_to_interface(&b, a.device_address, a.address);
    }
    return ep;
}

static void on_completion(uct_completion_t *completion)
{
    (void)completion;
    completions++;
}

static ucs_status_t on_ping(void *unused, void *data, size_t length, unsigned flags)
{
    uct_ep_h back, extra = connect_both_ways(&back);
    (void)unused, (void)flags;
    CHECK(uct_iface_progress(b.iface) == 0);
    uct_ep_destroy(extra);
    uct_ep_destroy(back);
    CHECK(length == 8 + 5 && !memcmp((char *)data + 8, "hello", 5));
    UCX(uct_ep_am_short(b_to_a, PONG, 0, NULL, 0));
    return UCS_OK;
}

/* The header of each message must be the number of those before it. */
static ucs_status_t on_numbered(void *counter, void *data, size_t length, unsigned flags)
{
    (void)flags;
    CHECK(length == 8 && !memcmp(data, counter, 8));
    ++*(uint64_t *)counter;
    return UCS_OK;
}

static void calls_from_a_callback(void)
{
    UCX(uct_ep_am_short(a_to_b, PING, 0, "hello", 5));
    PROGRESS_UNTIL(pongs == 1);
}

static struct request {
    uct_pending_req_t super;
    uint64_t next, end;
} requests[REQUESTS];

static ucs_status_t send_next(uct_pending_req_t *pending)
{
    struct request *request = (struct request *)pending;
    ucs_status_t status = uct_ep_am_short(a_to_b, COUNT, request->next, NULL, 0);
    return status != UCS_OK ? status : ++request->next < request->end ? UCS_INPROGRESS : UCS_OK;
}

/* Sends until that is refused, then queues requests of two messages. Returns the number after the last. */
static uint64_t overfill(void)
{
    uint64_t number = counted;
    ucs_status_t status;
    while ((status = uct_ep_am_short(a_to_b, COUNT, number, NULL, 0)) == UCS_OK)
        number++;
    CHECK(status == UCS_ERR_NO_RESOURCE);
    for (struct request *r = requests; r < requests + REQUESTS; r++, number += 2) {
        *r = (struct request){.super.func = send_next, .next = number, .end = number + 2};
        UCX(uct_ep_pending_add(a_to_b, &r->super, 0));
    }
    return number;
}

static void on_purged(uct_pending_req_t *request, void *unused)
{
    (void)unused;
    CHECK(request == &requests[purged++ % REQUESTS].super);
}

static void pending_requests_keep_their_order_and_hold_up_a_flush(void)
{
    uint64_t end = overfill();
    CHECK(uct_ep_flush(a_to_b, 0, NULL) == UCS_ERR_NO_RESOURCE);
    PROGRESS_UNTIL(uct_iface_flush(a.iface, 0, NULL) == UCS_OK);
    CHECK(requests[REQUESTS - 1].next == end);
    PROGRESS_UNTIL(counted == end);

    end = overfill() - 2 * REQUESTS;
    uct_ep_pending_purge(a_to_b, on_purged, NULL);
    CHECK(purged == REQUESTS);
    PROGRESS_UNTIL(uct_ep_flush(a_to_b, 0, NULL) == UCS_OK && counted >= end);
    CHECK(counted == end);
}

static void a_message_wakes_a_sleeper(void)
{
    struct pollfd sleeper = {.events = POLLIN};
    uint64_t before = counted;
    UCX(uct_iface_event_fd_get(b.iface, &sleeper.fd));
    PROGRESS_UNTIL(uct_iface_event_arm(b.iface, UCT_EVENT_RECV) == UCS_OK && !poll(&sleeper, 1, 0));
    UCX(uct_ep_am_short(a_to_b, COUNT, before, NULL, 0));
    CHECK(poll(&sleeper, 1, 60000) == 1);
    PROGRESS_UNTIL(counted > before);
}

/* UCP flushes and closes endpoints on interfaces that it polls only after an event. */
static void a_flush_wakes_an_interface_that_nobody_polls(void)
{
    struct pollfd event = {.events = POLLIN};
    uct_ep_h back, ep = connect_both_ways(&back);
    UCX(uct_iface_event_fd_get(a.iface, &event.fd));
    PROGRESS_UNTIL(uct_iface_event_arm(a.iface, UCT_EVENT_RECV) == UCS_OK && !poll(&event, 1, 100));
    CHECK(uct_ep_flush(ep, 0, NULL) == UCS_OK || poll(&event, 1, 10000) == 1);
    PROGRESS_UNTIL(uct_ep_flush(ep, 0, NULL) == UCS_OK);
    PROGRESS_UNTIL(uct_iface_event_arm(a.iface, UCT_EVENT_RECV) == UCS_OK);
    uct_ep_destroy(ep);
    CHECK(poll(&event, 1, 10000) == 1);
    uct_ep_destroy(back);
}

static void a_remote_flush_outlasts_a_local_one(void)
{
    uct_mem_h memh;
    uint8_t key[8];
    char *window = allocate_registered(domain, SIZE, &memh);
    UCX(uct_md_mkey_pack(domain.md, memh, key));
    UCX(uct_ep_put_short(a_to_b, "put", 4, (uintptr_t)window, unpack_key(domain, key)));
    PROGRESS_UNTIL(uct_ep_flush(a_to_b, UCT_FLUSH_FLAG_LOCAL, NULL) == UCS_OK);
    CHECK(uct_ep_flush(a_to_b, UCT_FLUSH_FLAG_REMOTE, NULL) == UCS_INPROGRESS);
    PROGRESS_UNTIL(uct_ep_flush(a_to_b, UCT_FLUSH_FLAG_REMOTE, NULL) == UCS_OK);
    CHECK(!strcmp(window, "put"));
    UCX(uct_md_mem_dereg(domain.md, memh));
    free(window);
}

static void destroying_an_endpoint_ends_its_operations_at_once(void)
{
    uct_iov_t iov = {.length = 8, .count = 1};
    uct_completion_t completion = {on_completion, 2, UCS_OK};
    uct_ep_h back, ep = connect_both_ways(&back);
    /* Read-only memory must do for sending. */
    iov.buffer = mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    UCX(uct_md_mem_reg(domain.md, iov.buffer, SIZE, UCT_MD_MEM_ACCESS_LOCAL_READ, &iov.memh));
    pongs = 0;
    UCX(uct_iface_set_am_handler(b.iface, PONG, on_numbered, &pongs, 0));
    CHECK(uct_ep_am_zcopy(ep, PONG, NULL, 0, &iov, 1, 0, &completion) == UCS_INPROGRESS);
    CHECK(uct_ep_flush(ep, 0, &completion) == UCS_INPROGRESS);
    uct_ep_destroy(ep);
    CHECK(completions == 1 && completion.status == UCS_ERR_CANCELED);
    PROGRESS_UNTIL(uct_iface_flush(a.iface, 0, NULL) == UCS_OK);
    CHECK(completions == 1 && completion.count == 0);
    uct_ep_destroy(back);
    UCX(uct_md_mem_dereg(domain.md, iov.memh));
}

static ucs_status_t on_failure(void *unused, uct_ep_h ep, ucs_status_t status)
{
    (void)unused;
    CHECK(ep == a_to_b && status == UCS_ERR_ENDPOINT_TIMEOUT);
    uct_ep_pending_purge(ep, on_purged, NULL);
    uct_ep_destroy(ep);
    failures++;
    return UCS_OK;
}

static ucs_status_t never_finish(uct_pending_req_t *request)
{
    (void)request;
    return UCS_ERR_NO_RESOURCE;
}

static void a_failed_endpoint_keeps_its_pending_requests(void)
{
    uct_ep_destroy(b_to_a);
    uct_iface_close(b.iface);
    b.iface = NULL;
    overfill();
    requests[0].super.func = never_finish;
    PROGRESS_UNTIL(failures && uct_iface_flush(a.iface, 0, NULL) == UCS_OK);
    CHECK(failures == 1 && purged == 2 * REQUESTS);
}

int main(int argc, char **argv)
{
    REQUIRE(argc > 1, "usage: plugin_check TRANSPORT [unhandled]");
    transport = argv[1];
    domain = open_domain("mlx5_0:1", transport);
    a.on_failure = argc > 2 ? NULL : on_failure;
    open_interface(&a, domain, "mlx5_0:1", transport);
    open_interface(&b, domain, "mlx5_0:1", transport);
    UCX(uct_iface_set_am_handler(b.iface, PING, on_ping, NULL, 0));
    UCX(uct_iface_set_am_handler(a.iface, PONG, on_numbered, &pongs, 0));
    UCX(uct_iface_set_am_handler(b.iface, COUNT, on_numbered, &counted, 0));
    a_to_b = connect_both_ways(&b_to_a);

    calls_from_a_callback();
    pending_requests_keep_their_order_and_hold_up_a_flush();
    a_message_wakes_a_sleeper();
    a_flush_wakes_an_interface_that_nobody_polls();
    if (a.attr.cap.flags & UCT_IFACE_FLAG_PUT_SHORT)
        a_remote_flush_outlasts_a_local_one();
    destroying_an_endpoint_ends_its_operations_at_once();
    a_failed_endpoint_keeps_its_pending_requests();

    uct_iface_close(a.iface);
    uct_md_close(domain.md);
    puts("plugin_check: ok");
}
