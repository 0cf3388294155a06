// The C side of ep_python.py's comparison: the same calls as its Python contenders make, timed here
// so that ctypes stays off the clock. Failures end the process.
#include <chrono>
#include <cstdint>
#include <tilewire.hpp>

namespace {

struct Timer {
  tilewire::Comm comm;
  tw_ep_options options;
  tilewire::ExpertParallel ep;
  int64_t tokens;
  tilewire::Dispatched dispatched;
  tilewire::Buffer out;

  Timer(const tw_ep_options& layer, int64_t batch_tokens)
      : comm(tilewire::init()), options(layer), ep(comm, options), tokens(batch_tokens) {}

  template <class Call>
  [[nodiscard]] int64_t nanoseconds_for(const Call& call) const {
    comm.barrier();
    comm.barrier();
    const auto start = std::chrono::steady_clock::now();
    call();
    return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  }
};

}  // namespace

extern "C" {

TW_API void* ep_timer_create(int64_t tokens, int64_t hidden, int64_t top_k, int64_t num_experts) {
  return new Timer(tilewire::ep_options(num_experts, hidden, top_k, TW_FLOAT16), tokens);
}

TW_API void ep_timer_destroy(void* timer) { delete static_cast<Timer*>(timer); }

TW_API int64_t ep_timer_dispatch(void* timer, const void* x, const int64_t* ids,
                                 const float* weights, void** rows, const int64_t** counts) {
  Timer& t = *static_cast<Timer*>(timer);
  return t.nanoseconds_for([&] {
    t.dispatched = {};
    t.dispatched = t.ep.dispatch(tw_matrix_of(x, TW_FLOAT16, t.tokens, t.options.hidden),
                                 tw_matrix_of(ids, TW_INT64, t.tokens, t.options.top_k),
                                 tw_matrix_of(weights, TW_FLOAT32, t.tokens, t.options.top_k));
    *rows = t.dispatched.rows.data;
    *counts = t.dispatched.counts;
  });
}

TW_API int64_t ep_timer_combine(void* timer, void** out) {
  Timer& t = *static_cast<Timer*>(timer);
  return t.nanoseconds_for([&] {
    t.out.reset();
    t.out = t.comm.alloc(t.tokens * t.options.hidden * tw_dtype_size(TW_FLOAT16));
    *out = t.out.data();
    t.ep.combine(t.dispatched.rows, t.dispatched,
                 tw_matrix_of(*out, TW_FLOAT16, t.tokens, t.options.hidden));
  });
}

}  // extern "C"
