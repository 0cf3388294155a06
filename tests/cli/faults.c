/* Preloaded into the program, this spoils rank 1's bfloat16 results, or any copies, packed rows
 * or tasks, in the way that FAULT names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <tilewire.h>

static int has_fault(const char* name) {
  return strcmp(getenv("TILEWIRE_RANK"), "1") == 0 && strcmp(getenv("FAULT"), name) == 0;
}

static uint16_t* last_row(const tw_matrix* matrix) {
  return (uint16_t*)matrix->data + (matrix->rows - 1) * matrix->cols;
}

tw_status tw_dispatch(tw_comm comm, tw_ep ep, const tw_matrix* x, const tw_matrix* expert_ids,
                      const tw_matrix* weights, tw_dispatched* dispatched) {
  __typeof__(tw_dispatch)* real = dlsym(RTLD_NEXT, "tw_dispatch");
  const tw_status status = real(comm, ep, x, expert_ids, weights, dispatched);
  if (status != TW_OK) return status;
  if (has_fault("count")) ++*(int64_t*)dispatched->counts;
  if (has_fault("bit")) *last_row(&dispatched->rows) ^= 1; /* Too small for a sum to show. */
  for (int64_t i = 0; has_fault("swap") && i < x->cols; ++i) {
    uint16_t* first = dispatched->rows.data;
    uint16_t* last = last_row(&dispatched->rows);
    const uint16_t kept = first[i];
    first[i] = last[i];
    last[i] = kept;
  }
  return status;
}

tw_status tw_combine(tw_comm comm, tw_ep ep, tw_plan plan, const tw_matrix* y,
                     const tw_matrix* weights, const tw_matrix* out) {
  static int calls = 0;
  tw_matrix target = *out;
  if (has_fault("stale") && ++calls == 3) target.data = calloc(out->rows, out->row_stride);
  __typeof__(tw_combine)* real = dlsym(RTLD_NEXT, "tw_combine");
  const tw_status status = real(comm, ep, plan, y, weights, &target);
  if (target.data != out->data) free(target.data);
  if (has_fault("element")) last_row(out)[out->cols - 1] = 0x4040; /* 3: no sum reaches it */
  if (has_fault("nan")) last_row(out)[0] = 0x7FC0;
  return status;
}

/* Only the first copies of the named size arrive whole. */
tw_status tw_copy(tw_comm comm, const tw_transfer* transfers, size_t count, tw_event* event) {
  static int calls = 0;
  __typeof__(tw_copy)* real = dlsym(RTLD_NEXT, "tw_copy");
  tw_transfer shortened = *transfers;
  const int spoils =
      count == 1 && shortened.bytes == strtoul(getenv("FAULT"), NULL, 10) && ++calls > 2;
  shortened.bytes -= 8;
  return real(comm, spoils ? &shortened : transfers, count, event);
}

/* The byte that FAULT gives is wrong in each packed row. */
size_t tw_rows_quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype,
                        size_t elements) {
  __typeof__(tw_rows_quantize)* real = dlsym(RTLD_NEXT, "tw_rows_quantize");
  const size_t bytes = real(target, packed, source, dtype, elements);
  if (target != NULL) ((uint8_t*)target)[strtoul(getenv("FAULT"), NULL, 10)] ^= 2;
  return bytes;
}

/* The task whose number FAULT gives does nothing. */
tw_status tw_task_submit(tw_scheduler scheduler, const tw_task_spec* spec, tw_task* task) {
  static unsigned long calls = 0;
  __typeof__(tw_task_submit)* real = dlsym(RTLD_NEXT, "tw_task_submit");
  tw_task_spec changed = *spec;
  if (++calls == strtoul(getenv("FAULT"), NULL, 10)) changed.function = NULL;
  return real(scheduler, &changed, task);
}
