/* Notifies a peer and defers on its answer. Each rank asks the next for the double of a number. The
 * tasks that wait hold no worker, so one worker runs all four in whatever order the signals allow.
 *
 *   tilewire run -n 3 -- ./notify
 */
#include <stdio.h>
#include <stdlib.h>
#include <tilewire.h>

enum { QUESTION, ANSWER, SLOTS }; /* A slot of the window, and its signal. */

typedef struct {
  tw_window window;
  int* slots;
  int next, previous;
  int asked, answered;
} Rank;

static const char* failure(tw_status status) { return status == TW_OK ? NULL : tw_last_error(); }

static tw_status send_to(const Rank* rank, int peer, int slot, int value) {
  return tw_put_signal(rank->window, peer, (size_t)slot * sizeof(int), &value, sizeof(int), slot);
}

/* Returns at once, but ends only when the answer is here. */
static const char* ask(void* context, tw_task self) {
  const Rank* rank = context;
  (void)self;
  if (send_to(rank, rank->next, QUESTION, rank->asked) != TW_OK) return tw_last_error();
  return failure(tw_window_defer(rank->window, rank->next, ANSWER, 1, 0));
}

static const char* read_answer(void* context, tw_task self) {
  Rank* rank = context;
  (void)self;
  rank->answered = rank->slots[ANSWER];
  return NULL;
}

static const char* expect_question(void* context, tw_task self) {
  const Rank* rank = context;
  (void)self;
  return failure(tw_window_defer(rank->window, rank->previous, QUESTION, 1, 0));
}

static const char* answer(void* context, tw_task self) {
  const Rank* rank = context;
  (void)self;
  return failure(send_to(rank, rank->previous, ANSWER, 2 * rank->slots[QUESTION]));
}

static void check(tw_status status) {
  if (status == TW_OK) return;
  fprintf(stderr, "%s\n", tw_last_error());
  _Exit(EXIT_FAILURE);
}

typedef const char* (*Function)(void*, tw_task);

static void submit_in_order(tw_scheduler scheduler, Rank* rank, Function first, Function second) {
  tw_task task;
  tw_task_spec spec = {.struct_size = sizeof(spec), .function = first, .context = rank};
  check(tw_task_submit(scheduler, &spec, &task));
  spec.function = second;
  spec.after = &task;
  spec.after_count = 1;
  check(tw_task_submit(scheduler, &spec, NULL));
}

int main(void) {
  tw_comm comm;
  tw_comm_info info = {.struct_size = sizeof(info)};
  check(tw_init(NULL, &comm));
  check(tw_describe_comm(comm, &info));

  Rank rank = {.next = (info.rank + 1) % info.size,
               .previous = (info.rank + info.size - 1) % info.size,
               .asked = 100 + info.rank};
  void* slots = NULL;
  check(tw_window_create(comm, SLOTS * sizeof(int), SLOTS, &rank.window));
  check(tw_window_data(rank.window, NULL, &slots));
  rank.slots = slots;

  tw_scheduler scheduler;
  const tw_scheduler_options options = {.struct_size = sizeof(options), .workers = 1};
  check(tw_scheduler_create(comm, &options, &scheduler));
  submit_in_order(scheduler, &rank, ask, read_answer);
  submit_in_order(scheduler, &rank, expect_question, answer);
  check(tw_task_wait(scheduler, NULL, 0, NULL));

  const int right = rank.answered == 2 * rank.asked;
  printf("rank %d of %d: question %d and answer %d are %s\n", info.rank, info.size, rank.asked,
         rank.answered, right ? "right" : "WRONG");
  check(tw_scheduler_destroy(scheduler));
  check(tw_window_destroy(rank.window));
  check(tw_close(comm));
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
