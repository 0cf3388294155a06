// What a rank says of a dispatch or a combine whose first exchange did not agree.
#pragma once

#include "comm/collective.hpp"
#include "tilewire/kernels/dispatch.hpp"

namespace tilewire::ep {

[[noreturn]] inline void fail_dispatch(Collective& call, const Signature& signature,
                                       const kernels::Layer& layer,
                                       const kernels::DispatchReport& report) {
  if (report.bad_route == kernels::kNoBadRoute) call.explain(signature.text());
  call.confess(
      TW_INVALID_ARGUMENT,
      fmt::format("rank {}, token {}, slot {} names expert {}, but num_experts is {} (ids "
                  "run from 0 to {}; -1 is an unused slot)",
                  call.comm().rank(), report.bad_route / layer.top_k,
                  report.bad_route % layer.top_k, report.bad_id, layer.experts, layer.experts - 1));
}

// `round` is the plan's.
[[noreturn]] inline void fail_combine(Collective& call, const Signature& signature,
                                      uint64_t round) {
  if (round == 0) {
    call.confess(TW_INVALID_ARGUMENT,
                 fmt::format("rank {}: the dispatch (plan) failed", call.comm().rank()));
  }
  call.explain(fmt::format("{} on the dispatch of step {}", signature.text(),
                           round - call.comm().heritage().settings.counter_start));
}

}  // namespace tilewire::ep
