#include "comm/traffic.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/wait.hpp"

namespace tilewire {
namespace {

using kernels::Step;

// Long transfers go in these, a few at a time.
constexpr size_t kPieceBytes = size_t{256} << 10;

template <class Function>
struct Stepper {
  template <class Core>
  Step step(Core& /*core*/) {
    return function();
  }

  Function function;
};

}  // namespace

// `peer` is the one that `step` is waiting for.
template <class Function>
void Traffic::run(const uint32_t& peer, Function step) const {
  size_t backlog = 0;
  Stepper kernel{[&] {
    const Step result = step();
    if (result != Step::kBlocked) return result;
    const size_t now = comm_.network()->backlog(peer);
    return now < std::exchange(backlog, now) ? Step::kAdvanced : Step::kBlocked;
  }};
  const Patience& patience = comm_.heritage().patience;
  if (wait_.run(kernel, patience.timeout_ns)) return;
  fail(TW_TIMEOUT, "rank {} timed out ({:g} s) waiting for rank {}, on another host, to answer",
       comm_.rank(), patience.seconds(), peer);
}

void Traffic::put(uint32_t peer, size_t offset, const void* source, size_t bytes) const {
  Transport& network = *comm_.network();
  comm_.note_puts();
  size_t done = 0;
  run(peer, [&] {
    if (network.backlog(peer) >= Transport::kAmpleBytes) return Step::kBlocked;
    const size_t piece = std::min(bytes - done, kPieceBytes);
    network.put(peer, offset + done, static_cast<const char*>(source) + done, piece);
    done += piece;
    return done == bytes ? Step::kDone : Step::kAdvanced;
  });
}

void Traffic::get(uint32_t peer, size_t offset, void* target, size_t bytes) const {
  Transport& network = *comm_.network();
  std::array<uint64_t, Transport::kAmpleBytes / kPieceBytes> tickets{};
  const size_t pieces = (bytes + kPieceBytes - 1) / kPieceBytes;
  size_t asked = 0;
  size_t answered = 0;
  try {
    run(peer, [&] {
      for (; asked < pieces && asked - answered < tickets.size(); ++asked) {
        const size_t done = asked * kPieceBytes;
        tickets[asked % tickets.size()] =
            network.get(peer, offset + done, static_cast<char*>(target) + done,
                        std::min(bytes - done, kPieceBytes));
      }
      if (answered == pieces) return Step::kDone;
      if (!network.answered(peer, tickets[answered % tickets.size()])) return Step::kBlocked;
      ++answered;
      return Step::kAdvanced;
    });
  } catch (...) {
    network.forget(peer, target, bytes);
    throw;
  }
}

void Traffic::flush(kernels::Range peers) const {
  Transport& network = *comm_.network();
  // All are asked first, so that the round trips overlap. Asking again sends nothing.
  for (uint32_t peer = peers.begin; peer < peers.end; ++peer) {
    if (network.reaches(peer)) network.confirm(peer);
  }
  for (uint32_t peer = peers.begin; peer < peers.end; ++peer) {
    if (!network.reaches(peer)) continue;
    run(peer, [&, ticket = network.confirm(peer)] {
      return network.answered(peer, ticket) || network.dropped(peer) ? Step::kDone : Step::kBlocked;
    });
  }
}

}  // namespace tilewire
