/* Plain types shared by the C interface and the kernels. Programs include <tilewire.h>. */
#ifndef TILEWIRE_TYPES_H_
#define TILEWIRE_TYPES_H_

#include <stddef.h>
#include <stdint.h>

/* Lets C++ hold, and so reject, any integer that a C caller passes for an enumeration. */
#ifdef __cplusplus
#define TW_ENUM(name) enum name : int32_t
#else
#define TW_ENUM(name) enum name
#endif

/* "Breaks": the communicator can then only be closed. Results already returned stay valid. */
/* clang-format off */
typedef TW_ENUM(tw_status) {
  TW_OK = 0,
  TW_INVALID_ARGUMENT = 1, /* In a collective call: on this rank or on any other. */
  TW_MISMATCH = 2,         /* The ranks made different collective calls. */
  TW_TIMEOUT = 3,          /* Breaks, except in tw_wait, tw_event_wait and tw_task_wait. */
  TW_PEER_LOST = 4,        /* Breaks. A rank died, or left before it had done its part. */
  TW_ABORTED = 5,          /* Breaks. A rank called tw_abort, or a peer was interrupted. */
  TW_INTERRUPTED = 6,      /* Breaks. This rank's `interrupted` callback ended a wait. */
  TW_OUT_OF_MEMORY = 7,    /* In a collective call: on this rank or on any other. */
  TW_UNSUPPORTED = 8,      /* Valid, but not something that this build can do. */
  TW_SYSTEM_ERROR = 9,     /* The operating system refused something. */
  TW_DEVICE_FAULT = 10,    /* Breaks. The device found a fault in a kernel, on this rank or another. */
  TW_TASK_FAILED = 11      /* A task failed, or was cancelled because one before it had. */
} tw_status;

typedef TW_ENUM(tw_dtype) {
  TW_FLOAT16 = 1, TW_BFLOAT16 = 2, TW_FLOAT32 = 3, TW_FLOAT64 = 4, TW_INT32 = 5, TW_INT64 = 6,
  TW_FLOAT8_E4M3 = 7,
  /* Packed rows, which have no element size: 8-bit values with one FP32 scale for the row, or one
   * for each group of 128. tilewire/kernels/packed.hpp gives the layout. */
  TW_INT8_ROW = 16, TW_FP8_ROW = 17, TW_INT8_GROUPS = 18, TW_FP8_GROUPS = 19,
} tw_dtype;

/* What combine may do to rows that cross a network link. Within a host they always stay native. */
typedef TW_ENUM(tw_wire) { TW_WIRE_NATIVE = 0, TW_WIRE_INT8 = 1, TW_WIRE_FP8 = 2 } tw_wire;
/* clang-format on */

/* A view of the caller's memory: element (r, c) is at data + r * row_stride + c * col_stride.
 * Strides are in bytes and may be negative, or zero in an input. No alignment is needed. */
typedef struct tw_matrix {
  void* data;
  tw_dtype dtype;
  int64_t rows;
  int64_t cols;
  int64_t row_stride;
  int64_t col_stride;
} tw_matrix;

/* One addend of a weighted sum of rows. */
typedef struct tw_term {
  const void* row;
  float weight;
  tw_dtype dtype; /* float16, bfloat16, float32, or a packed row */
} tw_term;

/* A window, as a kernel's argument. tilewire/kernels/window.hpp reads it. */
typedef struct tw_window_view {
  const uint64_t* offsets; /* Of each rank's part, in that rank's arena. */
  uint64_t start;          /* What its counters held at first. */
  uint32_t signals;
} tw_window_view;

/* A copy engine's channels, as a kernel's argument. tilewire/kernels/copy.hpp reads it. */
typedef struct tw_copy_view {
  const void* channels;
  uint32_t count; /* 0 if there is no engine. */
} tw_copy_view;

/* A rank's queue pairs, as a kernel's argument. tilewire/kernels/queue_pair.hpp reads it. */
typedef struct tw_queue_view {
  const void* queues;
  uint32_t count;
  uint32_t whole_bytes; /* Aligned blocks of this size arrive whole. 0 if none do. */
} tw_queue_view;

/* Names a task. It is a value that needs no releasing, and stays valid after the task has ended. */
typedef struct tw_task {
  uint64_t number; /* From 1, in the order of submission. 0 is no task. */
  uint32_t slot;
  uint32_t scheduler;
} tw_task;

typedef struct tw_span {
  const void* data;
  size_t bytes;
} tw_span;

typedef struct tw_task_spec {
  size_t struct_size;
  /* Returns NULL, or why it failed: tw_last_error(), say. The text is copied. May be NULL. */
  const char* (*function)(void* context, tw_task self);
  void* context;
  /* Optional. The last thing that a submitted task does, once, even if it is cancelled. */
  void (*release)(void* context);
  const char* name; /* Optional, for messages. Must stay valid until the task has ended. */

  /* It starts after these, */
  const tw_task* after;
  size_t after_count;
  /* after earlier tasks that write any byte that it reads or writes, and after those that read any
   * byte that it writes. */
  const tw_span* reads;
  size_t read_count;
  const tw_span* writes;
  size_t write_count;

  int manual;         /* Nonzero: it does not end before tw_task_complete. */
  int64_t timeout_ms; /* For that call, from the function's return. 0: the communicator's. */
} tw_task_spec;

/* The 64-bit word at a condition's `address` is at least `expected`. Raise it by a release store.
 */
#define TW_KIND_COUNTER 0
/* The first of a scheduler's own kinds. */
#define TW_KIND_USER 1

typedef struct tw_condition {
  int kind;
  const void* address;
  uint64_t expected;
  void* context;
  int64_t timeout_ms; /* 0: the communicator's. */
} tw_condition;

/* A scheduler calls one of these at a time, on any of its workers. They must not block. */
typedef struct tw_condition_kind {
  const char* name;
  /* Positive if the condition holds, 0 if not yet, negative if it never will. `*seen` is for the
   * message. */
  int (*poll)(const tw_condition* condition, uint64_t* seen);
  /* Optional. Called exactly once for each condition, also for one that did not hold. */
  void (*retire)(const tw_condition* condition);
} tw_condition_kind;

#ifdef __cplusplus
#define TW_INLINE constexpr
#else
#define TW_INLINE static inline
#endif

/* Bytes in one element; 0 for a packed row, and for a value that is no tw_dtype. */
#if defined(__CUDACC__)
__host__ __device__
#endif
    TW_INLINE size_t tw_dtype_size(tw_dtype dtype) {
  switch (dtype) {
    case TW_FLOAT8_E4M3:
      return 1;
    case TW_FLOAT16:
    case TW_BFLOAT16:
      return 2;
    case TW_FLOAT32:
    case TW_INT32:
      return 4;
    case TW_FLOAT64:
    case TW_INT64:
      return 8;
    default:
      return 0;
  }
}

#endif /* TILEWIRE_TYPES_H_ */
