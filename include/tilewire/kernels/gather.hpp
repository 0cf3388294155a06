// One exchange as a kernel: a barrier, or an all-gather of a few bytes.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/exchange.hpp"

namespace tilewire::kernels {

struct GatherArgs {
  Notice notice;
  TW_GLOBAL void* bodies;  // out: [ranks, notice.bytes]
  TW_GLOBAL Outcome* outcome;
};

struct GatherLayout {
  TW_FN GatherLayout(const GatherArgs& /*args*/, uint32_t /*ranks*/) {}

  size_t scratch_bytes = 0;
  size_t shared_bytes = 0;
};

template <class Link>
class Gather {
 public:
  using Args = GatherArgs;
  using Layout = GatherLayout;

  template <class Core>
  TW_FN Gather(Core& core, const Link& link, const Args& args, TW_GLOBAL void* /*shared*/)
      : args_(args), exchange_(core, link) {}

  template <class Core>
  TW_FN Step step(Core& core) {
    if (!exchange_.advance(core, [&] { return args_.notice; })) return Step::kBlocked;
    if (core.index() != 0) return Step::kDone;
    const bool agreed = exchange_.agreed(core, args_.notice.signature);
    const size_t bytes = args_.notice.bytes;
    for (uint32_t rank = 0; agreed && bytes != 0 && rank < exchange_.link().size(); ++rank) {
      core.copy(at<char>(args_.bodies, rank * bytes),
                exchange_.template body<char>(core, rank, bytes), bytes);
    }
    core.drain();
    core.store(args_.outcome, agreed ? Outcome::kDone : Outcome::kDisagreed);
    core.write_back(args_.outcome, sizeof(Outcome));
    return Step::kDone;
  }

 private:
  Args args_;
  Exchange<Link> exchange_;
};

}  // namespace tilewire::kernels
