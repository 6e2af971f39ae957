/*
 * What the stock verbs programs leave out: processes that fork, stop or die, limits, events and
 * misuse. `verbs_scenarios NAME` runs one scenario and prints "NAME: ok".
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                    \
    do {                                                                                    \
        if (!(condition)) {                                                                 \
            fprintf(stderr, "line %d: %s failed (errno: %m)\n", __LINE__, #condition);      \
            exit(1);                                                                        \
        }                                                                                   \
    } while (0)

enum { BUFFER = 1 << 20, DEPTH = 64, LONG_WAIT_MS = 60000 };
static const int ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

struct side {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    char *buffer;
};

struct address {
    struct ibv_ah_attr path;
    uint32_t qpn, rkey;
    uint64_t buffer;
};

/* A negative index counts from the end of the list. */
static struct side open_side(int index, int cq_entries)
{
    struct side s;
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    CHECK(devices && count > 0);
    CHECK(s.context = ibv_open_device(devices[(count + index) % count]));
    ibv_free_device_list(devices);
    CHECK(s.pd = ibv_alloc_pd(s.context));
    CHECK(s.channel = ibv_create_comp_channel(s.context));
    CHECK(s.cq = ibv_create_cq(s.context, cq_entries, NULL, s.channel, 0));
    CHECK(s.buffer = calloc(1, BUFFER));
    CHECK(s.mr = ibv_reg_mr(s.pd, s.buffer, BUFFER, ACCESS));
    return s;
}

static struct ibv_qp *create_qp(struct side *s, struct ibv_pd *pd, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr init = {.send_cq = s->cq, .recv_cq = s->cq, .srq = srq,
                                    .cap = {DEPTH, srq ? 0 : DEPTH, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    CHECK(qp);
    return qp;
}

static struct address address_of(struct side *s, struct ibv_qp *qp)
{
    struct ibv_port_attr port;
    struct address a = {.qpn = qp->qp_num, .rkey = s->mr->rkey, .buffer = (uintptr_t)s->buffer};
    CHECK(!ibv_query_port(s->context, 1, &port));
    CHECK(!ibv_query_gid(s->context, 1, 0, &a.path.grh.dgid));
    a.path.dlid = port.lid;
    a.path.port_num = 1;
    a.path.grh.hop_limit = 64;
    a.path.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    return a;
}

/* The retries give up after about 70 ms. */
static void connect_qp(struct ibv_qp *qp, struct address *peer)
{
    struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ACCESS,
                            .ah_attr = peer->path, .dest_qp_num = peer->qpn, .path_mtu = IBV_MTU_1024,
                            .max_dest_rd_atomic = 4, .max_rd_atomic = 4, .min_rnr_timer = 12,
                            .timeout = 11, .retry_cnt = 7, .rnr_retry = 7};
    CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    a.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    a.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static struct address connect_to_itself(struct side *s, struct ibv_qp *qp)
{
    struct address self = address_of(s, qp);
    connect_qp(qp, &self);
    return self;
}

static void post(struct side *s, struct ibv_qp *qp, struct address *peer, int opcode, uint32_t length)
{
    struct ibv_sge sge = {(uintptr_t)s->buffer, length, s->mr->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode,
                                   .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {peer->buffer, peer->rkey}};
    CHECK(!ibv_post_send(qp, &wr, &bad));
}

static enum ibv_wc_status completion(struct side *s)
{
    struct ibv_wc wc;
    while (!ibv_poll_cq(s->cq, 1, &wc))
        usleep(100);
    return wc.status;
}

static int readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds);
}

static void expect_event(struct side *s, enum ibv_event_type type, void *object)
{
    struct ibv_async_event event;
    do {
        CHECK(readable(s->context->async_fd, LONG_WAIT_MS) && !ibv_get_async_event(s->context, &event));
        ibv_ack_async_event(&event);
    } while (event.event_type == IBV_EVENT_COMM_EST);
    CHECK(event.event_type == type && event.element.qp == object);
}

/* Writes the whole buffer to the peer, and reads it back. */
static void round_trip(struct side *s, struct ibv_qp *qp, struct address *peer)
{
    for (int i = 0; i < BUFFER; i++)
        s->buffer[i] = i % 251;
    post(s, qp, peer, IBV_WR_RDMA_WRITE, BUFFER);
    CHECK(completion(s) == IBV_WC_SUCCESS);
    memset(s->buffer, 0, BUFFER);
    post(s, qp, peer, IBV_WR_RDMA_READ, BUFFER);
    CHECK(completion(s) == IBV_WC_SUCCESS);
    for (int i = 0; i < BUFFER; i++)
        CHECK(s->buffer[i] == (char)(i % 251));
}

/*
 * Forks a passive peer on the last device, connects `qp` to it and checks the connection. The peer
 * leaves a child of its own, which must not make it look alive. Both end when this process does.
 */
static pid_t fork_peer(struct side *s, struct ibv_qp *qp, struct address *peer)
{
    int ends[2];
    char byte;
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    struct address mine = address_of(s, qp);
    pid_t pid = fork();
    if (pid == 0) {
        close(ends[0]);
        struct side own = open_side(-1, DEPTH);
        struct ibv_qp *own_qp = create_qp(&own, own.pd, NULL);
        *peer = address_of(&own, own_qp);
        connect_qp(own_qp, &mine);
        if (fork())
            CHECK(write(ends[1], peer, sizeof *peer) > 0);
        exit(read(ends[1], &byte, 1) != 0);
    }
    close(ends[1]);
    CHECK(read(ends[0], peer, sizeof *peer) > 0);
    connect_qp(qp, peer);
    round_trip(s, qp, peer);
    return pid;
}

static void killed_peer(struct side *s)
{
    struct address doomed, other;
    struct ibv_qp *qp = create_qp(s, s->pd, NULL), *other_qp = create_qp(s, s->pd, NULL);
    pid_t pid = fork_peer(s, qp, &doomed);
    fork_peer(s, other_qp, &other);
    CHECK(!kill(pid, SIGKILL) && waitpid(pid, NULL, 0) == pid);
    post(s, qp, &doomed, IBV_WR_RDMA_WRITE, BUFFER);
    CHECK(completion(s) == IBV_WC_RETRY_EXC_ERR);
    round_trip(s, other_qp, &other);
}

/* A real adapter answers for a process that sits in a debugger, so retries must not run out. */
static void stopped_peer(struct side *s)
{
    struct address peer;
    struct ibv_qp *qp = create_qp(s, s->pd, NULL);
    pid_t pid = fork_peer(s, qp, &peer);
    CHECK(!kill(pid, SIGSTOP) && waitpid(pid, NULL, WUNTRACED) == pid);
    post(s, qp, &peer, IBV_WR_RDMA_WRITE, 8);
    usleep(500000);
    CHECK(!kill(pid, SIGCONT));
    CHECK(completion(s) == IBV_WC_SUCCESS);
}

static void children_that_close_everything(struct side *s)
{
    struct address peer;
    struct ibv_qp *qp = create_qp(s, s->pd, NULL);
    fork_peer(s, qp, &peer);
    if (fork() == 0) {
        ibv_close_device(s->context);
        exit(0);
    }
    CHECK(wait(NULL) > 0);
    if (vfork() == 0) {
        close(s->context->cmd_fd);
        _exit(0);
    }
    CHECK(wait(NULL) > 0 && system("true") == 0);
    round_trip(s, qp, &peer);
    CHECK(!ibv_destroy_qp(qp));
}

/* A NIC thread that spun would use the whole second, or on a busy machine its share of it. */
static void idle(struct side *s)
{
    struct address peer;
    struct rusage before, after;
    struct timeval used;
    fork_peer(s, create_qp(s, s->pd, NULL), &peer);
    getrusage(RUSAGE_SELF, &before);
    sleep(1);
    getrusage(RUSAGE_SELF, &after);
    timeradd(&before.ru_utime, &before.ru_stime, &before.ru_utime);
    timeradd(&after.ru_utime, &after.ru_stime, &after.ru_utime);
    timersub(&after.ru_utime, &before.ru_utime, &used);
    CHECK(used.tv_sec == 0 && used.tv_usec < 100000);
}

/* Needs a limit of 2.5 buffers. The side has already pinned just over one buffer. */
static void memlock(struct side *s)
{
    struct ibv_mr *second;
    CHECK(second = ibv_reg_mr(s->pd, s->buffer, BUFFER, ACCESS));
    CHECK(!ibv_reg_mr(s->pd, s->buffer, BUFFER, ACCESS) && errno == ENOMEM);
    CHECK(!ibv_create_cq(s->context, BUFFER / 64, NULL, NULL, 0) && errno == ENOMEM);
    CHECK(!ibv_dereg_mr(second) && ibv_reg_mr(s->pd, s->buffer, BUFFER, ACCESS));
}

static void refusals(struct side *s)
{
    struct ibv_qp *qp = create_qp(s, s->pd, NULL);
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 2};
    struct ibv_port_attr port;
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    char *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(ibv_reg_mr(s->pd, page, 4096, IBV_ACCESS_REMOTE_READ));
    CHECK(!ibv_reg_mr(s->pd, page, 4096, ACCESS) && errno == EFAULT);
    CHECK(!ibv_reg_mr(s->pd, NULL, 4096, 0) && errno == EFAULT);
    CHECK(ibv_query_port(s->context, 2, &port) == EINVAL);
    CHECK(ibv_modify_qp(qp, &init, mask) == EINVAL);
    init.port_num = 1;
    CHECK(ibv_modify_qp(qp, &init, mask & ~IBV_QP_PKEY_INDEX) == EINVAL);
    CHECK(ibv_modify_qp(qp, &init, mask | IBV_QP_QKEY) == EINVAL);
    CHECK(ibv_destroy_cq(s->cq) == EBUSY && ibv_dealloc_pd(s->pd) == EBUSY);
    CHECK(!ibv_modify_qp(qp, &init, mask));
}

/* The first two WQEs are what `bound_key.rs` posts. */
static void windows(struct side *s)
{
    struct ibv_qp *qp = create_qp(s, s->pd, NULL);
    struct address self = connect_to_itself(s, qp);
    struct ibv_mr *mr = ibv_reg_mr(s->pd, s->buffer, BUFFER, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    struct ibv_mw *mw = ibv_alloc_mw(s->pd, IBV_MW_TYPE_1);
    struct ibv_mw_bind unbind = {.send_flags = IBV_SEND_SIGNALED}, bind = unbind;
    CHECK(mr && mw);
    bind.bind_info = (struct ibv_mw_bind_info){mr, self.buffer, 4096, IBV_ACCESS_REMOTE_READ};
    CHECK(!ibv_bind_mw(qp, mw, &bind) && completion(s) == IBV_WC_SUCCESS);
    CHECK(!ibv_bind_mw(qp, mw, &unbind) && completion(s) == IBV_WC_SUCCESS);
    CHECK(!ibv_bind_mw(qp, mw, &bind) && completion(s) == IBV_WC_SUCCESS);
    self.rkey = mw->rkey;
    post(s, qp, &self, IBV_WR_RDMA_READ, 4096);
    CHECK(completion(s) == IBV_WC_SUCCESS);
    CHECK(!ibv_dealloc_mw(mw) && !ibv_dereg_mr(mr));
}

static void events(struct side *s)
{
    struct ibv_srq_init_attr init = {.attr = {.max_wr = DEPTH, .max_sge = 1}};
    struct ibv_srq *srq = ibv_create_srq(s->pd, &init);
    struct ibv_sge sge = {(uintptr_t)s->buffer, 64, s->mr->lkey};
    struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
    struct ibv_qp_attr error = {.qp_state = IBV_QPS_ERR};
    CHECK(srq && !ibv_post_srq_recv(srq, &wr, &bad) && !ibv_post_srq_recv(srq, &wr, &bad));
    struct ibv_qp *qp = create_qp(s, s->pd, srq), *unheard = create_qp(s, s->pd, srq);
    struct address self = connect_to_itself(s, qp);
    connect_to_itself(s, unheard);

    CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT));
    CHECK(!ibv_req_notify_cq(s->cq, 0));
    post(s, qp, &self, IBV_WR_SEND, 8);
    expect_event(s, IBV_EVENT_SRQ_LIMIT_REACHED, srq);
    CHECK(completion(s) == IBV_WC_SUCCESS && completion(s) == IBV_WC_SUCCESS);
    CHECK(!ibv_modify_qp(qp, &error, IBV_QP_STATE));
    expect_event(s, IBV_EVENT_QP_LAST_WQE_REACHED, qp);

    /* Events that nobody read go with their objects. */
    CHECK(!ibv_modify_qp(unheard, &error, IBV_QP_STATE));
    CHECK(readable(s->context->async_fd, LONG_WAIT_MS) && readable(s->channel->fd, LONG_WAIT_MS));
    CHECK(!ibv_destroy_qp(unheard) && !ibv_destroy_qp(qp) && !ibv_destroy_cq(s->cq));
    CHECK(!readable(s->context->async_fd, 0) && !readable(s->channel->fd, 0));
}

static void thread_domains(struct side *s)
{
    enum { DOMAINS = 40 };
    void *registers[DOMAINS];
    for (int i = 0; i < DOMAINS; i++) {
        struct ibv_td *td = ibv_alloc_td(s->context, &(struct ibv_td_init_attr){0});
        struct ibv_parent_domain_init_attr attr = {.pd = s->pd, .td = td};
        struct ibv_pd *parent = ibv_alloc_parent_domain(s->context, &attr);
        CHECK(td && parent);
        struct ibv_qp *qp = create_qp(s, parent, NULL);
        struct address self = connect_to_itself(s, qp);
        post(s, qp, &self, IBV_WR_RDMA_WRITE, 8);
        CHECK(completion(s) == IBV_WC_SUCCESS);
        struct mlx5dv_qp raw = {0};
        CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &raw}}, MLX5DV_OBJ_QP));
        CHECK(raw.bf.size == 256);
        registers[i] = raw.bf.reg;
        for (int j = 0; j < i; j++)
            CHECK(registers[j] != registers[i]);
    }
}

static void tables(struct side *s)
{
    struct ibv_port_attr port;
    struct ibv_gid_entry table[16], entry;
    __be16 pkey;
    CHECK(!ibv_query_port(s->context, 1, &port));
    int roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    ssize_t count = ibv_query_gid_table(s->context, table, 16, 0);
    CHECK(count > 0 && count <= port.gid_tbl_len);
    for (ssize_t i = 0; i < count; i++) {
        CHECK(!ibv_query_gid_ex(s->context, 1, table[i].gid_index, &entry, 0));
        CHECK(!memcmp(&entry, &table[i], sizeof entry) && !entry.ndev_ifindex == !roce);
        int roce_type = entry.gid_index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
        CHECK(entry.gid_type == (uint32_t)(roce ? roce_type : IBV_GID_TYPE_IB));
    }
    CHECK(ibv_query_gid_ex(s->context, 1, port.gid_tbl_len, &entry, 0) == EINVAL);
    CHECK(!ibv_query_pkey(s->context, 1, 0, &pkey) && pkey == 0xffff);
    struct ibv_ah_attr nobody = {.is_global = 1, .port_num = 1, .dlid = 9, .grh.dgid.raw = {0xfe, 0x80, 9}};
    CHECK((ibv_create_ah(s->pd, &nobody) == NULL) == roce);
}

static void devx(struct side *s)
{
    struct mlx5dv_context_attr attr = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    CHECK(mlx5dv_open_device(s->context->device, &attr));
}

/* A bug that the program itself never notices: more completions than the CQ holds. */
static void overrun(struct side *unused)
{
    (void)unused;
    struct side s = open_side(0, 3);
    struct ibv_qp *qp = create_qp(&s, s.pd, NULL);
    struct address self = connect_to_itself(&s, qp);
    for (int i = 0; i < 16; i++)
        post(&s, qp, &self, IBV_WR_RDMA_WRITE, 8);
    expect_event(&s, IBV_EVENT_CQ_ERR, s.cq);
}

static void manual_step(struct side *s)
{
    int (*step)(void) = dlsym(RTLD_DEFAULT, "mlx5_emu_step");
    struct ibv_qp *qp = create_qp(s, s->pd, NULL);
    struct address self = connect_to_itself(s, qp);
    struct ibv_wc wc;
    post(s, qp, &self, IBV_WR_RDMA_WRITE, BUFFER);
    for (int i = 0; i < 300; i++) {
        usleep(1000);
        CHECK(!ibv_poll_cq(s->cq, 1, &wc));
    }
    CHECK(step && step() == 1 && step() == 0);
    CHECK(ibv_poll_cq(s->cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

/* A kernel with RDMA support would list its own devices on this socket, so asking for it is fatal. */
static void forbid_rdma_netlink(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, NETLINK_RDMA, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    CHECK(!setrlimit(RLIMIT_CORE, &(struct rlimit){0}) && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

int main(int argc, char **argv)
{
#define SCENARIO(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(struct side *);
    } scenarios[] = {
        SCENARIO(killed_peer), SCENARIO(stopped_peer), SCENARIO(children_that_close_everything),
        SCENARIO(idle), SCENARIO(memlock), SCENARIO(refusals), SCENARIO(events),
        SCENARIO(thread_domains), SCENARIO(tables), SCENARIO(devx), SCENARIO(overrun),
        SCENARIO(manual_step), SCENARIO(windows), {"no_rdma_netlink", tables},
    };
    for (size_t i = 0; argc == 2 && i < sizeof scenarios / sizeof *scenarios; i++) {
        if (!strcmp(argv[1], scenarios[i].name)) {
            if (!strcmp(argv[1], "no_rdma_netlink"))
                forbid_rdma_netlink();
            struct side s = open_side(0, DEPTH);
            scenarios[i].run(&s);
            printf("%s: ok\n", argv[1]);
            return 0;
        }
    }
    fprintf(stderr, "usage: verbs_scenarios SCENARIO\n");
    return 2;
}
