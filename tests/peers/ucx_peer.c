/*
 * One interface and one endpoint of UCX, on uct.h alone, for tests/interop to talk to. That
 * crate declares the same structures in side.rs and ucx.rs. Any failure is fatal.
 */

#define _GNU_SOURCE
#include <stddef.h>
#include <sys/mman.h>

#include "ucx_setup.h"

#define SLOTS 64
#define MAX_SPANS 16
/* The same in every run, so that the remote addresses of two runs can be compared. */
#define FIRST_WINDOW 0x100000000000

/* UCX does not install uct_v2.h, and reads a flush key only if it is told the address's length. */
#define EP_ADDRESS_LENGTH 2
struct address_lengths {
    uint64_t given;
    size_t device, ep;
};
ucs_status_t uct_ep_connect_to_ep_v2(uct_ep_h, const void *, const void *, const struct address_lengths *);

enum operation {
    AM_SHORT, AM_SHORT_IOV, AM_BCOPY, AM_ZCOPY, PUT_SHORT, PUT_BCOPY, PUT_ZCOPY, GET_BCOPY, GET_ZCOPY,
    ATOMIC, FETCH_ATOMIC, FENCE, FLUSH, CHECK, FLUSH_REMOTE,
    TAG_SHORT, TAG_BCOPY, TAG_ZCOPY, TAG_RENDEZVOUS, TAG_REQUEST, TAG_RECV,
};

enum tagged { MATCHED = UCT_AM_ID_MAX, MATCHED_REQUEST, EAGER, REQUEST, RENDEZVOUS };

struct request {
    enum operation operation;
    uct_atomic_op_t atomic;
    uint8_t am_id;
    /* `length` counts the header too; for an atomic it is the width. */
    size_t length, header_length, spans;
    uint64_t offset, operand, compare, token;
};

struct limits {
    size_t am_short, am_bcopy, am_zcopy, am_header, am_spans, put_short, put_bcopy, get_bcopy, rma_spans;
    size_t shortest_get_zcopy;
};

struct description {
    struct limits limits;
    const uint8_t *device_address, *address;
    size_t device_address_length, address_length, ep_address_length;
    uint8_t *window;
    uint8_t key[16];
    bool has_check;
};

/* A message, with its id as the token; or a completion, with the bytes that it fetched. */
typedef void event_fn(void *context, bool is_message, uint64_t token, const void *data, size_t length);

struct slot {
    uct_completion_t completion;
    struct peer *peer;
    bool busy;
    uint64_t token;
    uint8_t *buffer;
    size_t fetched;
    uct_tag_context_t receive;
};

struct peer {
    struct domain domain;
    struct interface interface;
    uct_ep_h ep;
    uct_mem_h buffers;
    uint64_t remote;
    uct_rkey_t rkey;
    event_fn *on_event;
    void *context;
    struct slot slots[SLOTS];
    struct kind {
        struct peer *peer;
        uint8_t id;
    } kinds[UCT_AM_ID_MAX];
};

static ucs_status_t on_message(void *arg, void *data, size_t length, unsigned flags)
{
    struct kind *kind = arg;
    (void)flags;
    kind->peer->on_event(kind->peer->context, true, kind->id, data, length);
    return UCS_OK;
}

static void on_completion(uct_completion_t *completion)
{
    struct slot *slot = (struct slot *)completion;
    UCX(completion->status);
    slot->busy = false;
    slot->peer->on_event(slot->peer->context, false, slot->token, slot->buffer, slot->fetched);
}

static ucs_status_t report(struct peer *p, enum tagged kind, uint64_t tag, uint64_t detail, const void *data,
                           size_t length)
{
    uint64_t event[3 + length / 8];
    event[0] = tag, event[1] = detail;
    memcpy(event + 2, data, length);
    p->on_event(p->context, true, kind, event, 16 + length);
    return UCS_OK;
}

static ucs_status_t on_eager(void *p, void *data, size_t length, unsigned flags, uct_tag_t tag,
                             uint64_t immediate, void **context)
{
    /* With multi-packet receive a message comes in pieces. There is one sender. */
    static uint8_t whole[1 << 17];
    static size_t received;
    (void)context;
    if (flags & UCT_CB_PARAM_FLAG_FIRST)
        received = 0;
    REQUIRE(received + length <= sizeof(whole), "an unexpected message is too long");
    memcpy(whole + received, data, length);
    received += length;
    return flags & UCT_CB_PARAM_FLAG_MORE ? UCS_OK : report(p, EAGER, tag, immediate, whole, received);
}

static ucs_status_t on_rendezvous(void *p, unsigned flags, uint64_t tag, const void *header,
                                  unsigned header_length, uint64_t address, size_t length, const void *key)
{
    (void)flags, (void)address;
    return report(p, key ? RENDEZVOUS : REQUEST, tag, length, header, header_length);
}

static struct slot *end_receive(uct_tag_context_t *receive, ucs_status_t status)
{
    struct slot *slot = (struct slot *)((char *)receive - offsetof(struct slot, receive));
    UCX(status);
    slot->busy = false;
    return slot;
}

static void on_consumed(uct_tag_context_t *receive)
{
    (void)receive;
}

static void on_matched(uct_tag_context_t *receive, uct_tag_t tag, uint64_t immediate, size_t length,
                       void *inline_data, ucs_status_t status)
{
    struct slot *slot = end_receive(receive, status);
    report(slot->peer, MATCHED, tag, immediate, inline_data ? inline_data : slot->buffer, length);
}

static void on_matched_request(uct_tag_context_t *receive, uct_tag_t tag, const void *header,
                               unsigned length, ucs_status_t status, unsigned flags)
{
    (void)flags;
    report(end_receive(receive, status)->peer, MATCHED_REQUEST, tag, 0, header, length);
}

struct peer *peer_open(const char *device, const char *transport, size_t window_length, bool on_demand,
                       size_t longest, event_fn *on_event, void *context, struct description *description)
{
    static uintptr_t next_window = FIRST_WINDOW;
    struct peer *p = calloc(1, sizeof(*p));
    p->domain = open_domain(device, transport);
    p->on_event = on_event, p->context = context;
    p->interface = (struct interface){.on_eager = on_eager, .on_rendezvous = on_rendezvous, .tag_context = p};
    open_interface(&p->interface, p->domain, device, transport);
    for (uint8_t id = 0; id < UCT_AM_ID_MAX; id++) {
        p->kinds[id] = (struct kind){p, id};
        UCX(uct_iface_set_am_handler(p->interface.iface, id, on_message, &p->kinds[id], 0));
    }
    uint8_t *buffers = allocate_registered(p->domain, SLOTS * longest, &p->buffers);
    for (size_t i = 0; i < SLOTS; i++)
        p->slots[i] = (struct slot){.peer = p, .buffer = buffers + i * longest};

    uct_mem_h memh;
    uint8_t key[256] = {0};
    uint8_t *window = mmap((void *)next_window, window_length, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    REQUIRE(window != MAP_FAILED, "cannot map the window");
    next_window += window_length;
    unsigned flags = UCT_MD_MEM_ACCESS_ALL | (on_demand ? UCT_MD_MEM_FLAG_NONBLOCK : 0);
    UCX(uct_md_mem_reg(p->domain.md, window, window_length, flags, &memh));
    UCX(uct_md_mkey_pack(p->domain.md, memh, key));

    uct_iface_attr_t *attr = &p->interface.attr;
    __auto_type cap = &attr->cap;
    *description = (struct description){
        {cap->am.max_short, cap->am.max_bcopy, cap->am.max_zcopy, cap->am.max_hdr, cap->am.max_iov,
         cap->flags & UCT_IFACE_FLAG_PUT_SHORT ? cap->put.max_short : 0, cap->put.max_bcopy,
         cap->get.max_bcopy, cap->put.max_iov, cap->get.min_zcopy},
        p->interface.device_address, p->interface.address,
        attr->device_addr_len, attr->iface_addr_len, attr->ep_addr_len,
        window, {0}, !!(cap->flags & UCT_IFACE_FLAG_EP_CHECK),
    };
    memcpy(description->key, key, sizeof(description->key));
    return p;
}

void peer_create_ep(struct peer *p, void *address)
{
    p->ep = create_endpoint(&p->interface, address);
}

/* Connects to an endpoint if there is an `ep_address`, and otherwise to the interface. */
void peer_connect(struct peer *p, const void *device_address, const void *address, const void *ep_address)
{
    struct address_lengths lengths = {EP_ADDRESS_LENGTH, .ep = p->interface.attr.ep_addr_len};
    REQUIRE(uct_iface_is_reachable(p->interface.iface, device_address, address), "the peer is unreachable");
    if (ep_address)
        UCX(uct_ep_connect_to_ep_v2(p->ep, device_address, ep_address, &lengths));
    else
        p->ep = connect_to_interface(&p->interface, device_address, address);
}

void peer_aim(struct peer *p, uint64_t window, const void *key)
{
    p->remote = window;
    p->rkey = unpack_key(p->domain, key);
}

void peer_progress(struct peer *p)
{
    while (uct_worker_progress(p->interface.worker)) {
    }
}

static size_t pack(void *to, void *arg)
{
    const uct_iov_t *from = arg;
    memcpy(to, from->buffer, from->length);
    return from->length;
}

static void unpack(void *to, const void *from, size_t length)
{
    memcpy(to, from, length);
}

static ucs_status_t packed(ssize_t result)
{
    return result < 0 ? result : UCS_OK;
}

static ucs_status_t post_atomic(struct peer *p, const struct request *r, struct slot *slot)
{
    uint64_t at = p->remote + r->offset;
    void *old = slot->buffer;
    uct_completion_t *done = &slot->completion;
    bool wide = r->length == 8;
    if (r->operation == ATOMIC)
        return wide ? uct_ep_atomic64_post(p->ep, r->atomic, r->operand, at, p->rkey)
                    : uct_ep_atomic32_post(p->ep, r->atomic, r->operand, at, p->rkey);
    if (r->atomic == UCT_ATOMIC_OP_CSWAP)
        return wide ? uct_ep_atomic_cswap64(p->ep, r->compare, r->operand, at, p->rkey, old, done)
                    : uct_ep_atomic_cswap32(p->ep, r->compare, r->operand, at, p->rkey, old, done);
    return wide ? uct_ep_atomic64_fetch(p->ep, r->atomic, r->operand, old, at, p->rkey, done)
                : uct_ep_atomic32_fetch(p->ep, r->atomic, r->operand, old, at, p->rkey, done);
}

static ucs_status_t post(struct peer *p, const struct request *r, struct slot *slot)
{
    uint8_t *data = slot->buffer;
    uint64_t at = p->remote + r->offset;
    uct_completion_t *done = &slot->completion;
    uct_iov_t whole = {.buffer = data, .length = r->length}, iov[MAX_SPANS];
    size_t body = r->length - r->header_length;
    for (size_t i = 0; i < r->spans; i++) {
        size_t start = body * i / r->spans, end = body * (i + 1) / r->spans;
        iov[i] = (uct_iov_t){data + r->header_length + start, end - start, p->buffers, 0, 1};
    }
    switch (r->operation) {
    case AM_SHORT:
        return uct_ep_am_short(p->ep, r->am_id, *(uint64_t *)data, data + 8, r->length - 8);
    case AM_SHORT_IOV:
        return uct_ep_am_short_iov(p->ep, r->am_id, iov, r->spans);
    case AM_BCOPY:
        return packed(uct_ep_am_bcopy(p->ep, r->am_id, pack, &whole, 0));
    case AM_ZCOPY:
        return uct_ep_am_zcopy(p->ep, r->am_id, data, r->header_length, iov, r->spans, 0, done);
    case PUT_SHORT:
        return uct_ep_put_short(p->ep, data, r->length, at, p->rkey);
    case PUT_BCOPY:
        return packed(uct_ep_put_bcopy(p->ep, pack, &whole, at, p->rkey));
    case PUT_ZCOPY:
        return uct_ep_put_zcopy(p->ep, iov, r->spans, at, p->rkey, done);
    case GET_BCOPY:
        return uct_ep_get_bcopy(p->ep, unpack, data, r->length, at, p->rkey, done);
    case GET_ZCOPY:
        return uct_ep_get_zcopy(p->ep, iov, r->spans, at, p->rkey, done);
    case FENCE:
        return uct_ep_fence(p->ep, 0);
    case FLUSH:
        return uct_ep_flush(p->ep, 0, done);
    case FLUSH_REMOTE:
        return uct_ep_flush(p->ep, UCT_FLUSH_FLAG_REMOTE, done);
    case CHECK:
        return uct_ep_check(p->ep, 0, NULL);
    case TAG_SHORT:
        return uct_ep_tag_eager_short(p->ep, r->operand, data, r->length);
    case TAG_BCOPY:
        return packed(uct_ep_tag_eager_bcopy(p->ep, r->operand, r->compare, pack, &whole, 0));
    case TAG_ZCOPY:
        return uct_ep_tag_eager_zcopy(p->ep, r->operand, r->compare, iov, 1, 0, done);
    case TAG_RENDEZVOUS: {
        void *id = uct_ep_tag_rndv_zcopy(p->ep, r->operand, data, r->header_length, iov, 1, 0, done);
        return UCS_PTR_IS_ERR(id) ? UCS_PTR_STATUS(id) : UCS_INPROGRESS;
    }
    case TAG_REQUEST:
        return uct_ep_tag_rndv_request(p->ep, r->operand, data, r->length, 0);
    case TAG_RECV:
        slot->receive = (uct_tag_context_t){on_consumed, on_matched, on_matched_request, {0}};
        /* UCX would give the adapter a length of 0, which means 2 GiB. */
        iov->length += !iov->length;
        UCX(uct_iface_tag_recv_zcopy(p->interface.iface, r->operand, r->compare, iov, 1, &slot->receive));
        return UCS_INPROGRESS;
    default:
        return post_atomic(p, r, slot);
    }
}

/* Returns false for want of resources. A request with a token completes, at once or later. */
bool peer_post(struct peer *p, const struct request *r, const uint8_t *data, size_t length)
{
    struct slot *slot = p->slots;
    while (slot->busy)
        if (++slot == p->slots + SLOTS)
            return false;
    bool fetches = r->operation == GET_BCOPY || r->operation == GET_ZCOPY || r->operation == FETCH_ATOMIC;
    slot->completion = (uct_completion_t){on_completion, 1, UCS_OK};
    slot->token = r->token;
    slot->fetched = fetches ? r->length : 0;
    memcpy(slot->buffer, data, length);
    ucs_status_t status = post(p, r, slot);
    if (status == UCS_ERR_NO_RESOURCE)
        return false;
    REQUIRE(status >= 0, "operation %d of %zu bytes: %s", r->operation, r->length, ucs_status_string(status));
    slot->busy = status == UCS_INPROGRESS;
    if (r->token && !slot->busy)
        on_completion(&slot->completion);
    return true;
}
