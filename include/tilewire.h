/* tilewire: dispatch and combine for mixture-of-experts models. The C interface.
 *
 * Errors    A call that fails returns its status, and tw_last_error() says why.
 * Handles   Handles are checked: one that is zero, released or of another kind is an error, never a
 *           crash. Releasing is local, works from any thread and in any order, and does nothing for
 *           a zero handle. In a forked child, inherited handles can only be released, and
 *           buffers are not copies: they are still the parent's memory.
 * Ranks     Every rank of a communicator makes the same *collective* calls in the same order, from
 *           one thread at a time. If the ranks disagree, or one has a bad argument, the call fails
 *           on all of them and the communicator stays usable. Other calls are local and
 *           thread-safe.
 * Inputs    When a call returns, its inputs may be changed or freed, but for what tw_copy copies.
 * GPUs      On a CUDA communicator, matrices, buffers and counts are device memory, and all of the
 *           above holds in the order of its stream: see tw_set_stream.
 * Structs   A struct that starts with `struct_size` can grow: zero it, then set that to its sizeof.
 */
#ifndef TILEWIRE_H_
#define TILEWIRE_H_

#include "tilewire/types.h"

#define TW_VERSION_MAJOR 0
#define TW_VERSION_MINOR 1
#define TW_VERSION_PATCH 0

#define TW_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* clang-format off */
typedef struct tw_comm { uint64_t id; } tw_comm;       /* A group of ranks. */
typedef struct tw_buffer { uint64_t id; } tw_buffer;   /* Keeps a block of shared memory alive. */
typedef struct tw_window { uint64_t id; } tw_window;   /* Symmetric memory and its signals. */
typedef struct tw_ep { uint64_t id; } tw_ep;           /* An MoE layer's shape and placement. */
typedef struct tw_plan { uint64_t id; } tw_plan;       /* Where one dispatch sent its tokens. */
typedef struct tw_event { uint64_t id; } tw_event;     /* The end of a batch of copies. */
typedef struct tw_pending { uint64_t id; } tw_pending; /* A call that has started. */
/* clang-format on */

/* ---- Errors and facts ------------------------------------------------------------------------ */

/* The message of this thread's last failed call. Valid until its next failed call. */
TW_API const char* tw_last_error(void);

/* The first rank lost, if this thread's last failed call gave TW_PEER_LOST; otherwise -1. */
TW_API int tw_last_error_rank(void);

/* The loaded library's version, as "0.1.0". */
TW_API const char* tw_version(void);

/* "float16", "int32" and so on; "unknown" for a value that is no tw_dtype. */
TW_API const char* tw_dtype_name(tw_dtype dtype);

/* All strings are static. */
typedef struct tw_machine_info {
  size_t struct_size;
  const char* simd;      /* The instruction set that row operations use, such as "avx512". */
  const char* launcher;  /* The launcher whose variables are set, or "none". */
  int cores;             /* Cores in this thread's affinity mask. */
  double core_quota;     /* The cgroup's limit in cores; 0 if there is none. */
  uint64_t memory_bytes; /* Physical memory, or the cgroup's limit if that is lower. */
  uint64_t cache_bytes;  /* The last-level cache. */
  int protocol;          /* Ranks join each other only if this is equal. */
} tw_machine_info;

TW_API tw_status tw_describe_machine(tw_machine_info* info);

typedef struct tw_cuda_info {
  size_t struct_size;
  int devices;    /* GPUs that this process can use. */
  char text[256]; /* The first one's name or, if there is none, why. */
} tw_cuda_info;

/* Loads the CUDA back end and its driver, after which a forked child cannot use them. */
TW_API tw_status tw_describe_cuda(tw_cuda_info* info);

typedef struct tw_network_info {
  size_t struct_size;
  int available;  /* Nonzero if ranks can be on several hosts. */
  char text[256]; /* UCX's version or, if it cannot be loaded, why. */
} tw_network_info;

/* Loads the UCX transport. */
TW_API tw_status tw_describe_network(tw_network_info* info);

/* One TILEWIRE_* environment variable. All strings are static. */
typedef struct tw_setting {
  const char* name;
  const char* fallback; /* What holds when it is unset, in words. */
  const char* help;
  int secret; /* Nonzero: never show its value. */
} tw_setting;

/* The setting at `index`, or NULL past the last. */
TW_API const tw_setting* tw_setting_at(size_t index);

/* ---- Communicators --------------------------------------------------------------------------- */

/* Names one communicator before it exists. One rank creates it and passes the bytes round. */
typedef struct tw_unique_id {
  unsigned char bytes[128];
} tw_unique_id;

TW_API tw_status tw_unique_id_create(tw_unique_id* id);

/* Fills `received` with `bytes` from each rank, in rank order. Returns 0 on success. */
typedef int (*tw_all_gather_fn)(void* context, const void* sent, void* received, size_t bytes);

typedef struct tw_init_options {
  size_t struct_size;

  /* The longest that any one wait may last. 0: TILEWIRE_TIMEOUT, or else 60 s. */
  int64_t timeout_ms;

  /* With `id` or `all_gather` (not both), `rank` and `size` place this rank. With neither, they
   * stay 0 and the launcher's environment decides; without a launcher the world is this rank. */
  int rank;
  int size;
  const tw_unique_id* id;
  tw_all_gather_fn all_gather; /* Called once or twice inside tw_init, with no timeout. */
  void* all_gather_context;

  /* Optional. A thread that sleeps in a call asks this after each signal and every 50 ms; nonzero
   * ends the call with TW_INTERRUPTED. Communicators made by tw_split inherit it. */
  int (*interrupted)(void* context);
  void* interrupted_context;

  /* "cpu", "sim", "cuda:N", or "cuda": the GPU of this thread's CUDA context, and without one GPU
   * number rank mod their count. Of one kind on all ranks. NULL: TILEWIRE_DEVICE, or else "cpu". */
  const char* device;
  /* The most SMs that a kernel on a GPU may use. 0: this rank's share of all. */
  int max_sms;
  /* Bytes of shared memory, which a GPU takes at once. 0: as TILEWIRE_MEMORY_LIMIT says. */
  uint64_t memory_limit;
} tw_init_options;

/* Collective: joins the other ranks. `options` may be NULL. Ranks may be threads of one process. */
TW_API tw_status tw_init(const tw_init_options* options, tw_comm* comm);

/* Finishes this rank's copies and what it has enqueued on a GPU, and leaves. Buffers stay valid
 * until they are freed. Calls in progress, started or on another thread, end with TW_ABORTED. If
 * the copy engine cannot be released, this fails and keeps the handle, so it can be repeated. */
TW_API tw_status tw_close(tw_comm comm);

typedef struct tw_comm_info {
  size_t struct_size;
  int rank;
  int size;
  int threads;        /* Threads that share a large batch on this rank, the caller's included. */
  int oversubscribed; /* Nonzero if ranks outnumber their cores; waits then never spin. */
  int64_t timeout_ms;
  uint64_t used_bytes;   /* Shared memory in live buffers, windows, plans and staging. */
  uint64_t cached_bytes; /* Shared memory that is free and kept for reuse. */
  uint64_t grow_count;   /* How often this rank has asked the system for more. */
  const char* device;    /* Static: "cpu", "sim" or "cuda". */
  int device_index;      /* Which GPU; otherwise -1. */
  int sms;               /* The most that a kernel uses of it; otherwise 0. */
  int hosts;             /* How many the ranks are on. */
  int host;              /* This rank's. Hosts are numbered in the order of their lowest ranks. */
  const char* transport; /* Static: "shm", or between hosts "ucx/tcp" or "ucx/rdma". */
} tw_comm_info;

TW_API tw_status tw_describe_comm(tw_comm comm, tw_comm_info* info);

/* Collective: returns once every rank has called it. All earlier puts are then visible. */
TW_API tw_status tw_barrier(tw_comm comm);

/* Collective: ranks of one `color` form a new, independent communicator, ordered by `key` and then
 * by their rank here. A negative color joins none and gives a zero handle. */
TW_API tw_status tw_split(tw_comm comm, int color, int key, tw_comm* part);

/* Breaks the communicator: calls in progress and later ones fail on every rank. */
TW_API tw_status tw_abort(tw_comm comm);

/* Fails as the next call would if the communicator is broken, a peer has died, or a GPU has found
 * an error. In the last case, the thread of the latest collective call waits for the peers to say
 * what they called; any other thread only learns that there is an error, and leaves it pending. */
TW_API tw_status tw_check(tw_comm comm);

/* Puts the later calls of a CUDA communicator on `stream`, a cudaStream_t, behind all that the
 * stream before it holds now. It must exist until it is replaced or the communicator is closed.
 * At first they use the default stream.
 * Ranks that share a process and a GPU need a stream each, and start with one of the library's. */
TW_API tw_status tw_set_stream(tw_comm comm, void* stream);

/* Waits for all that the communicator's stream holds, if it has one, and then does tw_check. */
TW_API tw_status tw_synchronize(tw_comm comm);

/* Collective, for bindings: stands in for a collective `call` whose arguments the binding refused,
 * so that it fails on every rank with `status` (TW_INVALID_ARGUMENT or TW_OUT_OF_MEMORY) and
 * `reason`. Never returns TW_OK. */
TW_API tw_status tw_reject(tw_comm comm, const char* call, tw_status status, const char* reason);

/* ---- Shared memory --------------------------------------------------------------------------- */

/* Allocates memory that the peers on this host read directly: 64-byte aligned, not zeroed, and
 * already backed by pages. `*data` is never NULL, and is valid until tw_free, even past tw_close.
 */
TW_API tw_status tw_alloc(tw_comm comm, size_t bytes, tw_buffer* buffer, void** data);

TW_API tw_status tw_free(tw_buffer buffer);

/* Gives the cache of free blocks back to the system. */
TW_API tw_status tw_trim(tw_comm comm);

/* ---- Windows --------------------------------------------------------------------------------- */

/* Collective: `bytes` of zeroed memory on every rank, and `signals` counters (1 to 1,024) from each
 * rank to each rank, starting at 0. */
TW_API tw_status tw_window_create(tw_comm comm, size_t bytes, int signals, tw_window* window);

/* Peers may go on using this rank's part: it is recycled once they have all destroyed theirs. */
TW_API tw_status tw_window_destroy(tw_window window);

/* This rank's part. `*data` is valid while the window exists or, if `buffer` is not NULL, until
 * that is freed too. */
TW_API tw_status tw_window_data(tw_window window, tw_buffer* buffer, void** data);

/* Copies `bytes` into `peer`'s part. The peer may read them after a later signal or barrier. */
TW_API tw_status tw_put(tw_window window, int peer, size_t offset, const void* source,
                        size_t bytes);

/* Copies `bytes` out of `peer`'s part. A peer on another host must not have closed. */
TW_API tw_status tw_get(tw_window window, int peer, size_t offset, void* target, size_t bytes);

/* Adds 1 to counter `signal` from this rank to `peer`. A peer that sees the new count also sees
 * this thread's earlier puts: those to itself, and those within a host that it shares. */
TW_API tw_status tw_signal(tw_window window, int peer, int signal);

/* tw_put, then tw_signal. */
TW_API tw_status tw_put_signal(tw_window window, int peer, size_t offset, const void* source,
                               size_t bytes, int signal);

/* As tw_wait's `peer`: the sum of the counters from all ranks. */
#define TW_ANY_PEER (-1)

/* Waits until counter `signal` from `peer` is at least `count`, and stores what it saw in `*seen`,
 * which may be NULL. A `timeout_ms` of 0 means the communicator's. A timeout here breaks nothing.
 */
TW_API tw_status tw_wait(tw_window window, int peer, int signal, uint64_t count, int64_t timeout_ms,
                         uint64_t* seen);

/* ---- Asynchronous copies --------------------------------------------------------------------- */

/* One side of a copy: an address on this rank, or a place in `peer`'s part of a window. */
typedef struct tw_location {
  void* address;
  tw_window window;
  int peer;
  size_t offset;
} tw_location;

static inline tw_location tw_at_address(const void* address) {
  const tw_location location = {(void*)address, {0}, 0, 0};
  return location;
}

static inline tw_location tw_in_window(tw_window window, int peer, size_t offset) {
  const tw_location location = {NULL, window, peer, offset};
  return location;
}

/* Any length and alignment. The two sides must not overlap. */
typedef struct tw_transfer {
  tw_location target;
  tw_location source;
  size_t bytes;
} tw_transfer;

/* Starts `count` copies, which run in order after this thread's earlier ones on `comm`. Blocks only
 * while the engine's ring is full; but a batch that touches another host has ended when this
 * returns. `event` may be NULL.
 *
 * A copy has *ended* once a test or a wait says so of its event or a later one of its thread, or
 * tw_copy_engine_stop or tw_close succeeds. Until then, keep its addresses valid and its source
 * unchanged; its windows keep themselves. A signal or barrier publishes only copies that have
 * ended: wait for the event, then signal. A call that fails has started nothing, unless the
 * communicator is broken: then it has ended all copies, as tw_copy_engine_stop does. */
TW_API tw_status tw_copy(tw_comm comm, const tw_transfer* transfers, size_t count, tw_event* event);

/* Stores whether the event's copies have ended. If the rank has no core to spare for the engine,
 * a thread's copies advance only in this call and the next, and while its ring is full. */
TW_API tw_status tw_event_test(tw_event event, int* ended);

/* Waits until they have. A `timeout_ms` of 0 means the communicator's. A timeout here breaks
 * nothing. This and a test fail if the communicator breaks first, and then end all its copies. */
TW_API tw_status tw_event_wait(tw_event event, int64_t timeout_ms);

/* Neither waits nor cancels. */
TW_API tw_status tw_event_destroy(tw_event event);

typedef struct tw_copy_engine_info {
  size_t struct_size;
  const char* engine; /* Static: "thread", "waiter", "sim", or "none" if copies are plain ones. */
  tw_copy_view view;  /* For kernels. Valid until tw_copy_engine_stop or tw_close. */
  char reason[256];   /* Why there is no engine; otherwise empty. */
} tw_copy_engine_info;

/* Starts and tests the communicator's engine, as its first copy would, and describes it. An engine
 * that fails is no error: copies are then made at once by whoever submits them. */
TW_API tw_status tw_copy_engine_start(tw_comm comm, tw_copy_engine_info* info);

/* Finishes all copies and releases the engine; the next need starts a new one. No kernel may be
 * using it. A failure keeps what could not be released, and the call can be repeated. */
TW_API tw_status tw_copy_engine_stop(tw_comm comm);

/* ---- The caller's own kernels ---------------------------------------------------------------- */

/* For a kernel's arguments. Valid until the window is destroyed. */
TW_API tw_status tw_describe_window(tw_window window, tw_window_view* view);

/* Makes sure that this rank has `count` queue pairs (1 to 1024; 0 means 1), and describes them for
 * a kernel's arguments. Valid until tw_close. */
TW_API tw_status tw_queue_pairs(tw_comm comm, int count, tw_queue_view* view);

typedef struct tw_core tw_core;

/* Kernels are C++ templates, and <tilewire/launch.hpp> fills this in from one. */
typedef struct tw_kernel {
  size_t struct_size;
  const char* name;     /* Equal on all ranks. */
  int cores;            /* 1 to 1024. A CPU or a GPU gives no more than the rank can run at once. */
  size_t state_bytes;   /* Each core's `state`. These three, on all cores, fit in 1 GiB. */
  size_t scratch_bytes; /* Each core's scratch memory. */
  size_t shared_bytes;  /* For each core, in one block that the rank's cores share. */
  const void* args;
  void (*start)(void* state, const tw_core* core, const void* args);
  int (*step)(void* state, const tw_core* core); /* Returns a tilewire::kernels::Step. */
  /* On a GPU, in place of those two: a CUfunction, as <tilewire/cuda/launch.cuh> makes it. */
  void* gpu_function;
  int gpu_version;
} tw_kernel;

/* Collective: once all ranks have called it, runs the kernel to its end on this rank's cores. */
TW_API tw_status tw_launch(tw_comm comm, const tw_kernel* kernel);

typedef struct tw_sim_info {
  size_t struct_size;
  uint64_t seed;
  int replays;    /* Nonzero while the seed alone has decided the run. */
  uint64_t trace; /* A digest of when this rank's cores and engines have stepped. */
  /* What TILEWIRE_SIM_DROP could name: each such step that this rank has taken, one to a line.
   * Valid until this thread's next tw_describe_sim. */
  const char* guards;
} tw_sim_info;

/* Fails unless the device is sim. */
TW_API tw_status tw_describe_sim(tw_comm comm, tw_sim_info* info);

/* ---- Expert parallelism ---------------------------------------------------------------------- */

typedef struct tw_ep_options {
  size_t struct_size;
  int64_t num_experts; /* E: 1 to 2^20 */
  int64_t hidden;      /* H: 1 to 2^28 */
  int64_t top_k;       /* K: 1 to 4,096 */
  tw_dtype dtype;      /* float16, bfloat16 or float32 */
  tw_wire wire;
  int invariant; /* Nonzero: the bits depend on neither ranks, placement nor kind of buffer. */
  /* On a CPU, reserves memory for evenly routed batches this large. On a GPU it is a cap, equal on
   * all ranks, and the layer's calls only *enqueue*: they do not wait for the GPU, and can be
   * captured in a graph. Their errors surface at a later call, tw_check or tw_synchronize. */
  int64_t max_tokens;
  /* The rank of each expert. NULL: contiguous blocks, the first E mod size ranks with one more. */
  const int32_t* placement;
  int group_scales; /* Nonzero: `wire` has a scale for each 128 elements, not one for the row. */
  /* Nonzero: every rank counts as a host of its own, and combine streams one row for each route. */
  int per_route;
  int fp8_dispatch; /* Nonzero: dispatch quantises to FP8, with a scale for each 128 elements. */
} tw_ep_options;

/* Local. Everything but a CPU's `max_tokens` must agree among the ranks, which each call checks. */
TW_API tw_status tw_ep_create(tw_comm comm, const tw_ep_options* options, tw_ep* ep);

TW_API tw_status tw_ep_destroy(tw_ep ep);

/* This rank's experts in ascending order. `*experts` is valid until tw_ep_destroy. */
TW_API tw_status tw_ep_local_experts(tw_ep ep, const int32_t** experts, int64_t* count);

/* A contiguous row-major matrix. */
static inline tw_matrix tw_matrix_of(const void* data, tw_dtype dtype, int64_t rows, int64_t cols) {
  const int64_t element = (int64_t)tw_dtype_size(dtype);
  const tw_matrix matrix = {(void*)data, dtype, rows, cols, cols * element, element};
  return matrix;
}

/* What a dispatch brought to this rank. Release `buffer` and `plan`, each when it is done with. */
typedef struct tw_dispatched {
  /* [N, H], contiguous: by local expert, then source rank, token and slot. May be overwritten.
   * If the layer enqueues, N is size * max_tokens * K, and rows past the counts are undefined. */
  tw_matrix rows;
  tw_buffer buffer;      /* Owns `rows`. */
  const int64_t* counts; /* The rows of each local expert. */
  tw_plan plan;          /* Owns `counts`. Leads tw_combine back to the tokens. */
  /* With `fp8_dispatch`, `rows` are TW_FLOAT8_E4M3 and this is [N, ceil(H / 128)] float32; both
   * have gaps between their rows, and `buffer` owns both. Otherwise it is zero. */
  tw_matrix scales;
} tw_dispatched;

/* Collective: sends row t of `x` [T, H] to each expert in row t of `expert_ids` [T, K] (int32 or
 * int64; -1 is an unused slot). `weights` [T, K], of any float type or NULL, are kept for combine.
 * T may be 0 and may differ by rank; T * K * size must be below 2^32. */
TW_API tw_status tw_dispatch(tw_comm comm, tw_ep ep, const tw_matrix* x,
                             const tw_matrix* expert_ids, const tw_matrix* weights,
                             tw_dispatched* dispatched);

/* Collective: out[t] = sum over k of weights[t, k] * y[row of (t, k)], accumulated in FP32.
 * `y` [N, H] is fastest in this communicator's shared memory: tw_alloc, or the dispatched rows.
 * `weights` NULL means those given to dispatch, or ones if it had none. The addresses that `out`
 * [T, H] spans must not overlap those of `y`. A plan may be combined any number of times. */
TW_API tw_status tw_combine(tw_comm comm, tw_ep ep, tw_plan plan, const tw_matrix* y,
                            const tw_matrix* weights, const tw_matrix* out);

/* Collective: a plan for rows that the caller has dispatched by other means. Row i of `origins`
 * [N, 3] (int32 or int64) is the source rank, token and slot that row i of `y` will answer. This
 * rank has `tokens` of its own, with `weights` as for tw_dispatch. A slot that no row answers is
 * unused; one that two answer is an error. A CUDA communicator gives TW_UNSUPPORTED. */
TW_API tw_status tw_plan_create(tw_comm comm, tw_ep ep, int64_t tokens, const tw_matrix* origins,
                                const tw_matrix* weights, tw_plan* plan);

TW_API tw_status tw_plan_destroy(tw_plan plan);

/* Dispatch and combine in two halves, between which a thread of the communicator's goes on with the
 * call. A start is collective, and matches a start or the blocking call on another rank. It does
 * not wait, and the call's errors come from the finish. Until then, keep the memory of its matrices
 * valid and its inputs unchanged; the structs, the layer and the plan may go at once. Collective
 * calls run in the order of their starts, so a blocking one first waits for those. On a GPU, a
 * start does all that the blocking call does.
 *
 * A finish is local, and they may come in any order. Each pending call needs one, even after
 * tw_close, which aborts the calls that have not ended. It releases the handle whether or not it
 * fails, unless its thread is in the middle of a started call (in `interrupted`, or in a task on
 * sim): it then gives TW_UNSUPPORTED and does nothing. A NULL `dispatched` drops the result. */
TW_API tw_status tw_dispatch_start(tw_comm comm, tw_ep ep, const tw_matrix* x,
                                   const tw_matrix* expert_ids, const tw_matrix* weights,
                                   tw_pending* pending);
TW_API tw_status tw_dispatch_finish(tw_pending pending, tw_dispatched* dispatched);

TW_API tw_status tw_combine_start(tw_comm comm, tw_ep ep, tw_plan plan, const tw_matrix* y,
                                  const tw_matrix* weights, const tw_matrix* out,
                                  tw_pending* pending);
TW_API tw_status tw_combine_finish(tw_pending pending);

/* tw_reject as a start. Either finish reports it. */
TW_API tw_status tw_reject_start(tw_comm comm, tw_status status, const char* reason,
                                 tw_pending* pending);

/* ---- Tasks -----------------------------------------------------------------------------------
 * A task *ends* when its function has returned and every condition that it deferred on holds. One
 * that fails cancels those that depend on it. A broken communicator cancels all. */

/* clang-format off */
typedef struct tw_scheduler { uint64_t id; } tw_scheduler; /* A graph of tasks, and its workers. */
/* clang-format on */

typedef struct tw_scheduler_options {
  size_t struct_size;
  /* At most this many, and never more than the rank's threads; 0 is all of those. One worker is the
   * thread in tw_task_wait, so if there is no other, tasks run only during that call. */
  int workers;
  const tw_condition_kind* kinds; /* Kind TW_KIND_USER + i is kinds[i]. They are copied. */
  size_t kind_count;
} tw_scheduler_options;

/* Local. `options` may be NULL. */
TW_API tw_status tw_scheduler_create(tw_comm comm, const tw_scheduler_options* options,
                                     tw_scheduler* scheduler);

/* Cancels what has not ended, and waits for running functions and for copies that were deferred on.
 * Its own tasks cannot call this. */
TW_API tw_status tw_scheduler_destroy(tw_scheduler scheduler);

/* Adds a task, from any thread or task, and does not block. `task` may be NULL. If this fails,
 * none of the spec's functions is called. */
TW_API tw_status tw_task_submit(tw_scheduler scheduler, const tw_task_spec* spec, tw_task* task);

/* Runs tasks until `*task` has ended, and fails as that did: with TW_TIMEOUT if a condition never
 * held, and with TW_TASK_FAILED if it failed or was cancelled. `*culprit` is then the task where
 * the failure began; it may be NULL.
 *
 * A NULL `task` waits for all and gives the first failure. After that, the buffers of failed tasks
 * cancel no more. `timeout_ms` bounds the call, and passing it changes nothing. With 0, the call
 * gives up only if functions run for the communicator's timeout and none returns. */
TW_API tw_status tw_task_wait(tw_scheduler scheduler, const tw_task* task, int64_t timeout_ms,
                              tw_task* culprit);

/* Lets a manual task end, from any thread, even before it has started. `failure` is NULL, or why
 * the task fails. A second call is refused, as is one for a task that has ended. */
TW_API tw_status tw_task_complete(tw_scheduler scheduler, tw_task task, const char* failure);

/* For a task's function, any number of times: the task will not end before `condition` holds. */
TW_API tw_status tw_defer(const tw_condition* condition);

/* tw_defer, on what tw_wait would wait for. `peer` is one rank. */
TW_API tw_status tw_window_defer(tw_window window, int peer, int signal, uint64_t count,
                                 int64_t timeout_ms);

/* tw_defer, on what tw_event_wait would wait for. The event may be destroyed at once. */
TW_API tw_status tw_event_defer(tw_event event, int64_t timeout_ms);

/* tw_defer, until the call has ended, well or not, and its finish would not wait. */
TW_API tw_status tw_pending_defer(tw_pending pending, int64_t timeout_ms);

/* ---- Row operations --------------------------------------------------------------------------
 * The vector code under dispatch and combine, for kernels and baselines of your own. Arguments are
 * not checked, and targets must not overlap sources. `batch_bytes` is how much the whole batch of
 * calls reads and writes: if that outgrows the cache, stores bypass it, and other threads see them
 * only after tw_rows_drain. */

/* Copies one row to each of `count` targets. */
TW_API void tw_rows_copy(void* const* targets, size_t count, const void* source, size_t bytes,
                         size_t batch_bytes);

/* target[i] = sum of weight * row[i] over `terms`, in order, by FP32 fused multiply-add, rounded
 * once to `dtype` (nearest, ties to even). No terms give zeros, and one of weight 1 converts.
 * Returns nonzero if a 16-bit `dtype` got an element that is not finite.
 * `next` is only a hint: the `next_count` terms of the following call, whose rows start to load
 * while this one ends. It may be NULL with a count of 0. */
TW_API int tw_rows_sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count,
                       size_t elements, size_t batch_bytes, const tw_term* next, size_t next_count);

/* Quantises a row of float16, bfloat16 or float32 into the type `packed`, such as TW_INT8_ROW,
 * which tw_rows_sum takes as a term. Returns its size in bytes, which is all it does for a NULL
 * `target`. */
TW_API size_t tw_rows_quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype,
                               size_t elements);

TW_API void tw_rows_drain(void);

#ifdef __cplusplus
}
#endif

#endif /* TILEWIRE_H_ */
