#include "comm/collective.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "comm/background.hpp"
#include "comm/traffic.hpp"
#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/gather.hpp"

namespace tilewire {
namespace {

namespace control = kernels::control;

// What a rank says after a disagreement: its call or, with a status, why it refused.
struct Statement {
  tw_status status = TW_OK;
  FixedText<1020> text;
};

Failure verdict(const std::vector<Statement>& statements, int self) {
  // A rank that refused reports its own reason, and the others report the first.
  if (statements[self].status != TW_OK) {
    return {statements[self].status, std::string(statements[self].text.view())};
  }
  std::vector<std::pair<std::string_view, std::vector<int>>> calls;
  for (int rank = 0; const Statement& statement : statements) {
    if (statement.status != TW_OK) return {statement.status, std::string(statement.text.view())};
    auto call = std::ranges::find(calls, statement.text.view(), [](auto& c) { return c.first; });
    if (call == calls.end()) call = calls.insert(call, {statement.text.view(), {}});
    call->second.push_back(rank++);
  }
  std::string message = "the ranks disagree";
  for (const char* separator = ":"; const auto& [call, ranks] : calls) {
    message +=
        fmt::format("{} {} called {}", std::exchange(separator, ";"), name_ranks(ranks), call);
  }
  return {TW_MISMATCH, message};
}

// The ranks whose notice of exchange `sequence` has not come, or else the one that its kernel
// names.
std::vector<int> absent_ranks(const Link& link, uint64_t sequence) {
  std::vector<int> absent;
  for (uint32_t rank = 0; rank < link.size(); ++rank) {
    const auto* word = link.direct<uint64_t>(link.rank(), control::notice(rank, sequence));
    // Relaxed: nothing else is read.
    if (__atomic_load_n(word, __ATOMIC_RELAXED) != sequence)
      absent.push_back(static_cast<int>(rank));
  }
  const uint64_t awaited = *link.direct<uint64_t>(link.rank(), control::kAwaited);
  if (absent.empty() && awaited != 0) absent.push_back(static_cast<int>(awaited - 1));
  return absent;
}

std::string name_awaited(const std::vector<int>& absent) {
  return absent.empty() ? "its kernel" : name_ranks(absent);
}

}  // namespace

Signature::Signature(std::string text) : text_(std::move(text)) {
  std::memcpy(&hash_, digest(text_).data(), sizeof(hash_));
}

// It delegates, so that the destructor runs if this body throws.
Collective::Collective(Communicator& comm) : Collective(comm, Entering{}) {
  if (comm.gpu() == nullptr) return;
  comm.gpu()->note_caller();
  captured_ = or_break([&] { return comm.gpu()->capturing(); });
  raise_halt();
}

Collective::Collective(Communicator& comm, Entering /*tag*/) : comm_(comm) {
  comm.background().catch_up();
  Health& health = comm.health();
  health.look();  // A peer that has given up may have left the notice that this call waits for.
  // Whether a peer has left too early for a GPU's calls, only their kernels know.
  if (health.broken() || (health.peers_left() && comm.gpu() == nullptr)) {
    health.check([](int /*peer*/, Health::Exit /*exit*/) { return true; });
  }
  // Acquire: pairs with the release in the destructor, for callers that change threads.
  if (comm.in_collective_.exchange(true, std::memory_order_acquire)) {
    reject(
        "another thread is in a collective call on this communicator; make them one at a time, "
        "or give each thread a communicator of its own");
  }
  comm.sweep();
}

Collective::~Collective() {
  const Link& link = comm_.link();
  if (!comm_.health().broken()) {
    // Release: pairs with the acquire in FarPeers::bid_farewell. Peers on this host read it only
    // after this rank's state word or its death, which order it.
    __atomic_store_n(link.direct<uint64_t>(link.rank(), control::kFinished), sequence(),
                     __ATOMIC_RELEASE);
  }
  *link.direct<uint64_t>(link.rank(), control::kAwaited) = 0;
  comm_.in_collective_.store(false, std::memory_order_release);  // Pairs with the constructor.
}

uint64_t Collective::sequence() const {
  return *comm_.link().direct<uint64_t>(comm_.link().rank(), control::kSequence);
}

Health::Matters Collective::unfinished() const {
  return [this](int peer, Health::Exit /*exit*/) {
    if (comm_.gpu() != nullptr) return true;  // Its host waits only ahead of a last exchange.
    const auto* finished = comm_.link().direct<uint64_t>(peer, control::kFinished);
    return __atomic_load_n(finished, __ATOMIC_RELAXED) < sequence();  // See the destructor.
  };
}

Failure Collective::give_up(Wait& wait, kernels::Ending ending) {
  const std::vector<int> absent = absent_ranks(comm_.link(), sequence());
  if (ending == kernels::Ending::kTimedOut) return time_out(absent, wait.diagnosis());
  Failure failure = wait.give_up();
  if (failure.status() != TW_TIMEOUT) return failure;
  return {TW_TIMEOUT, fmt::format("{} while rank {} was waiting for {}{}", failure.what(),
                                  comm_.rank(), name_awaited(absent), wait.diagnosis())};
}

Failure Collective::time_out(const std::vector<int>& absent, std::string_view diagnosis) {
  return comm_.health().fail(
      {TW_TIMEOUT,
       fmt::format("rank {} timed out ({:g} s) waiting for {}{}", comm_.rank(),
                   comm_.heritage().patience.seconds(), name_awaited(absent), diagnosis)});
}

bool Collective::exchange(const kernels::Notice& notice, void* bodies) {
  if (comm_.gpu() != nullptr) return exchange_on_gpu(notice, bodies);
  kernels::Outcome outcome{};
  const kernels::GatherArgs args{notice, bodies, &outcome};
  run<kernels::Gather<Link>>(args, {args, comm_.link().size()}, {.cores = 1});
  return outcome == kernels::Outcome::kDone;
}

void Collective::agree(const Signature& signature) {
  if (!exchange({signature.hash(), nullptr, 0}, nullptr)) explain(signature.text());
}

bool Collective::line_up() {
  sim::Device* sim = comm_.sim();
  if (sim == nullptr) return true;
  Wait wait(comm_, unfinished());
  const bool gathered =
      sim->world().gather(sim->memory().space(), comm_.link().size(), sim->owner(), wait);
  if (wait.interrupted()) throw wait.give_up();
  return gathered;
}

void Collective::barrier() {
  static const Signature kSignature("barrier");
  // A notice follows the puts to its own peer, but a third rank may look there too.
  if (comm_.network() != nullptr && comm_.has_put_.exchange(false, std::memory_order_relaxed)) {
    Wait wait(comm_, [](int /*peer*/, Health::Exit /*exit*/) { return true; });
    try {
      Traffic(comm_, wait).flush({0, comm_.link().size()});
    } catch (const Failure& failure) {
      if (comm_.health().broken()) throw;
      throw comm_.health().fail(failure);
    }
  }
  agree(kSignature);
}

void Collective::refuse(const Failure& reason) {
  // A call that is only being captured concerns no peer yet.
  if (captured_) throw Failure(reason);
  exchange({kernels::kRefusal, nullptr, 0}, nullptr);
  confess(reason.status(), fmt::format("rank {}: {}", comm_.rank(), reason.what()));
}

void Collective::explain(std::string_view call) { confess(TW_OK, call); }

void Collective::confess(tw_status status, std::string_view reason) {
  static const Signature kSignature("explanation");
  std::vector<Statement> statements(comm_.size());
  Statement own{status, {}};
  own.text = reason;
  explaining_ = true;
  exchange(kSignature.hash(), own, statements.data());
  throw verdict(statements, comm_.rank());
}

void Collective::wait_elsewhere(const std::function<void(const Patience&)>& work) {
  Wait wait(comm_, unfinished());
  if (!line_up())
    comm_.sim()->world().run_free("a task waits for other ranks outside the simulation");
  const auto should_stop = [](void* context) -> int {
    static_cast<Wait*>(context)->woke();
    return static_cast<Wait*>(context)->stopped(true) ? 1 : 0;
  };
  std::optional<Failure> failure;
  try {
    work({comm_.heritage().patience.timeout_ns, should_stop, &wait});
  } catch (const Failure& error) {
    failure = error;
  } catch (...) {
    wait.abandon();
    throw;
  }
  if (wait.interrupted() || (failure && wait.stopped(true))) throw wait.give_up();
  if (failure && failure->status() == TW_TIMEOUT) throw comm_.health().fail(*failure);
  static const Signature kSignature("success");
  if (exchange({failure ? kernels::kRefusal : kSignature.hash(), nullptr, 0}, nullptr)) return;
  confess(failure ? failure->status() : TW_OK, failure ? failure->what() : "");
}

}  // namespace tilewire
