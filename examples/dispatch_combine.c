/* One MoE layer in C, in which expert e multiplies its rows by e + 1.
 *
 *   cc dispatch_combine.c $(pkg-config --cflags --libs tilewire) -o dispatch_combine
 *   tilewire run -n 3 -- ./dispatch_combine
 */
#include <stdio.h>
#include <stdlib.h>
#include <tilewire.h>

enum { TOKENS = 4, HIDDEN = 8, TOP_K = 2, EXPERTS = 6 };

static void check(tw_status status) {
  if (status == TW_OK) return;
  fprintf(stderr, "%s\n", tw_last_error());
  _Exit(EXIT_FAILURE);
}

/* Writing the answers over the rows lets the peers sum straight from them. */
static void run_experts(tw_ep ep, const tw_dispatched* d) {
  const int32_t* experts = NULL;
  int64_t count = 0;
  check(tw_ep_local_experts(ep, &experts, &count));
  float* value = d->rows.data;
  for (int64_t e = 0; e < count; ++e) {
    for (int64_t i = 0; i < d->counts[e] * HIDDEN; ++i) *value++ *= (float)(experts[e] + 1);
  }
}

int main(void) {
  tw_comm comm;
  tw_comm_info me = {.struct_size = sizeof me};
  check(tw_init(NULL, &comm));
  check(tw_describe_comm(comm, &me));

  tw_ep ep;
  const tw_ep_options layer = {.struct_size = sizeof layer,
                               .num_experts = EXPERTS,
                               .hidden = HIDDEN,
                               .top_k = TOP_K,
                               .dtype = TW_FLOAT32};
  check(tw_ep_create(comm, &layer, &ep));

  float x[TOKENS][HIDDEN];
  int32_t ids[TOKENS][TOP_K];
  float weights[TOKENS][TOP_K];
  for (int t = 0; t < TOKENS; ++t) {
    for (int h = 0; h < HIDDEN; ++h) x[t][h] = (float)(100 * me.rank + 10 * t + h);
    for (int k = 0; k < TOP_K; ++k) {
      ids[t][k] = (me.rank + t + 3 * k) % EXPERTS;
      weights[t][k] = k == 0 ? 0.75F : 0.25F;
    }
  }

  float out[TOKENS][HIDDEN];
  const tw_matrix x_view = tw_matrix_of(x, TW_FLOAT32, TOKENS, HIDDEN);
  const tw_matrix ids_view = tw_matrix_of(ids, TW_INT32, TOKENS, TOP_K);
  const tw_matrix weights_view = tw_matrix_of(weights, TW_FLOAT32, TOKENS, TOP_K);
  const tw_matrix out_view = tw_matrix_of(out, TW_FLOAT32, TOKENS, HIDDEN);
  tw_dispatched d;
  check(tw_dispatch(comm, ep, &x_view, &ids_view, &weights_view, &d));
  run_experts(ep, &d);
  check(tw_combine(comm, ep, d.plan, &d.rows, NULL, &out_view));

  /* These numbers are exact in float32. */
  int wrong = 0;
  for (int t = 0; t < TOKENS; ++t) {
    float factor = 0;
    for (int k = 0; k < TOP_K; ++k) factor += weights[t][k] * (float)(ids[t][k] + 1);
    for (int h = 0; h < HIDDEN; ++h) wrong += out[t][h] != factor * x[t][h];
  }
  printf("rank %d of %d: answered %d rows, and its sums are %s\n", me.rank, me.size,
         (int)d.rows.rows, wrong ? "WRONG" : "right");

  check(tw_free(d.buffer));
  check(tw_plan_destroy(d.plan));
  check(tw_ep_destroy(ep));
  check(tw_close(comm));
  return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
