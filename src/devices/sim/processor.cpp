#include "devices/sim/processor.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "base/error.hpp"
#include "tilewire/host/coherent.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::sim {
namespace {

// Beyond this many bulk operations the oldest is complete, as in any real queue.
constexpr size_t kQueueDepth = 64;

// A launch's memory starts as rubbish.
template <class Unit>
std::vector<Unit> rubbish(size_t bytes) {
  Unit unit;
  unit.fill('\xA5');
  return std::vector<Unit>((bytes + sizeof(Unit) - 1) / sizeof(Unit), unit);
}

const char* verb(host::SimServices::Access access) {
  return access == host::SimServices::Access::kRead ? "reads" : "writes";
}

}  // namespace

Cluster::Cluster(World& world, Memory& memory, uint32_t cores, size_t shared_bytes,
                 bool uses_windows)
    : world_(world),
      memory_(memory),
      cores_(cores),
      shared_(rubbish<AlignedPage>(shared_bytes)),
      past_(memory.past(uses_windows)),
      arrivals_(cores) {
  past_.keep_pages({shared_.data(), shared_.size() * kPageBytes});
}

Doorbell::Doorbell()
    : host::Doorbell{[](host::Doorbell& /*self*/, uint32_t /*value*/) {
                       fail(TW_DEVICE_FAULT, "only a simulated core can use a simulated engine");
                     },
                     [](host::Doorbell& /*self*/) { return false; }} {}

Processor::Processor(Cluster& cluster, uint32_t index, size_t scratch_bytes)
    : cluster_(cluster),
      world_(cluster.world_),
      index_(index),
      debtor_(cluster.memory_.new_debtor()),
      scratch_(rubbish<Line>(scratch_bytes)),
      cache_(cluster.memory_, cluster.past_) {}

Processor::~Processor() {
  if (in_debt_) cluster_.memory_.owe(debtor_, {});
}

bool Processor::in_scratch(Bytes bytes) const {
  return Bytes(scratch_.data(), scratch_.size() * sizeof(Line)).contains(bytes);
}

void Processor::check_drained(Access access, Bytes bytes, Place place) const {
  const auto overlaps = [bytes](Bytes other) { return bytes.overlaps(other); };
  for (const Operation& operation : operations_) {
    const bool writing = overlaps(operation.target);
    if (writing || (access == Access::kWrite && std::ranges::any_of(operation.sources, overlaps))) {
      fail(TW_DEVICE_FAULT,
           "{} at {} what its bulk operation of {} may still be {}. A drain must come between them",
           verb(access), name_of(place), name_of(operation.place), writing ? "writing" : "reading");
    }
  }
}

void Processor::check_debts(Access access, Bytes bytes, Place place) const {
  const bool writing = access == Access::kWrite;
  if (const auto story = cluster_.memory_.debt_in(bytes, writing, debtor_)) {
    fail(TW_DEVICE_FAULT, "{} at {}: {}", writing ? "writes too soon" : "makes a stale read",
         name_of(place), *story);
  }
}

void Processor::check_past_cache(Access access, Bytes bytes, Place place) const {
  check_drained(access, bytes, place);
  if (const auto stored = cache_.dirty(bytes)) {
    fail(TW_DEVICE_FAULT,
         "{} at {}, past its cache, what it stored at {}. A write_back must come between them",
         verb(access), name_of(place), name_of(*stored));
  }
}

void Processor::touch(Access access, const void* data, size_t bytes, Place place) {
  check_past_cache(access, {data, bytes}, place);
  check_debts(access, {data, bytes}, place);
  if (access == Access::kRead || in_scratch({data, bytes})) return;
  cluster_.past_.keep({data, bytes});
  cache_.learn();
  paid_late_.clear();
}

void Processor::load(void* value, const void* source, size_t bytes, Place place) {
  check_drained(Access::kRead, {source, bytes}, place);
  if (in_scratch({source, bytes})) {
    std::memcpy(value, source, bytes);
    return;
  }
  check_debts(Access::kRead, {source, bytes}, place);
  cache_.load(static_cast<char*>(value), {source, bytes}, place);
  note_poll({place, std::nullopt, std::nullopt});
}

void Processor::store(void* target, const void* value, size_t bytes, Place place) {
  check_drained(Access::kWrite, {target, bytes}, place);
  if (in_scratch({target, bytes})) {
    std::memcpy(target, value, bytes);
  } else {
    check_debts(Access::kWrite, {target, bytes}, place);
    paid_late_.clear();
    cache_.store({target, bytes}, static_cast<const char*>(value), place);
  }
}

void Processor::write_back(const void* data, size_t bytes, Place place) {
  if (world_.guards().drops("write_back", place)) return;
  pay_late();
  if (cache_.write_back({data, bytes}, place)) world_.stir();
}

void Processor::invalidate(const void* data, size_t bytes, Place place) {
  if (!world_.guards().drops("invalidate", place)) cache_.invalidate({data, bytes});
}

void Processor::note_poll(const Poll& poll) {
  if (!poll_.failed) poll_ = poll;
}

bool Processor::wait(bool over, Poll poll) {
  poll.failed = !world_.guards().drops("wait", poll.place) && !over;
  note_poll(poll);
  if (!poll.failed) cache_.end_wait();
  return !poll.failed;
}

uint64_t Processor::acquire(const uint64_t* word, Place place) {
  check_past_cache(Access::kRead, {word, sizeof(*word)}, place);
  const uint64_t seen = host::CoherentOps::acquire(word);  // The kernel names its partner.
  note_poll({place, seen, std::nullopt});
  cache_.learn();
  return seen;
}

bool Processor::reached(const uint64_t* word, uint64_t value, Place place) {
  check_past_cache(Access::kRead, {word, sizeof(*word)}, place);
  const uint64_t seen = host::CoherentOps::acquire(word);  // The kernel names its partner.
  return wait(seen >= value, {place, seen, value});
}

void Processor::release(uint64_t* word, uint64_t value, Place place) {
  check_past_cache(Access::kWrite, {word, sizeof(*word)}, place);
  overtake();
  // Only this core writes the word, so this load pairs with nothing.
  const bool changes = __atomic_load_n(word, __ATOMIC_RELAXED) != value;
  host::CoherentOps::release(word, value);  // The kernel names its partner.
  if (changes) world_.stir();
}

void Processor::doorbell(void* doorbell, uint32_t value, Place place) {
  overtake();
  static_cast<Doorbell*>(static_cast<host::Doorbell*>(doorbell))->accept(*this, value, place);
  world_.stir();
}

void Processor::fault(const char* what, uint32_t code, Place place) {
  fail(TW_DEVICE_FAULT, "at {} {} {:#x}{}{}", name_of(place), what, code,
       cluster_.cause_.empty() ? "" : ": ", cluster_.cause_);
}

void Processor::arrive() {
  if (cluster_.arrivals_[index_] != cluster_.barriers_) {
    fail(TW_DEVICE_FAULT, "arrives again before core 0 has seen all_arrived");
  }
  overtake();
  ++cluster_.arrivals_[index_];
  world_.stir();
}

bool Processor::all_arrived(Place place) {
  if (index_ != 0)
    fail(TW_DEVICE_FAULT, "polls all_arrived at {}, which only core 0 may", name_of(place));
  const uint64_t own = cluster_.arrivals_[0];
  const bool over =
      wait(std::ranges::min(cluster_.arrivals_) >= own, {place, std::nullopt, std::nullopt});
  if (over) cluster_.barriers_ = own;
  return over;
}

void Processor::begin(Operation operation) {
  for (const Bytes source : operation.sources) {
    touch(Access::kRead, pointer(source.begin), source.size(), operation.place);
  }
  touch(Access::kWrite, pointer(operation.target.begin), operation.target.size(), operation.place);
  if (operations_.size() == kQueueDepth) {
    operations_.front().transfer.land();
    operations_.pop_front();
  }
  operations_.push_back(std::move(operation));
  world_.stir();
}

void Processor::begin_with(std::vector<char> result, void* target, std::vector<Bytes> sources,
                           Place place) {
  const Transfer transfer(target, result.data(), result.size());
  const Bytes written(target, result.size());
  begin({transfer, written, std::move(sources), std::move(result), place});
}

void Processor::copy(void* target, const void* source, size_t bytes, Place place) {
  if (bytes != 0) begin({{target, source, bytes}, {target, bytes}, {{source, bytes}}, {}, place});
}

void Processor::fan_out(void* const* targets, size_t count, const void* source, size_t bytes,
                        Place place) {
  touch(Access::kRead, static_cast<const void*>(targets), count * sizeof(*targets), place);
  for (void* target : std::span(targets, count)) copy(target, source, bytes, place);
}

bool Processor::sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count,
                    size_t elements, kernels::Use use, Place place) {
  touch(Access::kRead, terms, count * sizeof(*terms), place);
  std::vector<Bytes> sources;
  for (const tw_term& term : std::span(terms, count)) {
    sources.emplace_back(term.row, kernels::row_bytes_of(term.dtype, elements));
  }
  // It is computed now, because the kernel is told at once whether it overflowed.
  std::vector<char> result(elements * tw_dtype_size(dtype));
  const bool overflowed =
      kernels::SerialOps::sum(result.data(), dtype, terms, count, elements, use);
  begin_with(std::move(result), target, std::move(sources), place);
  return overflowed;
}

void Processor::quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype,
                         size_t elements, Place place) {
  std::vector<char> result(kernels::packed_bytes(packed, elements));
  if (result.empty()) return;
  kernels::SerialOps::quantize(result.data(), packed, source, dtype, elements);
  begin_with(std::move(result), target, {{source, elements * tw_dtype_size(dtype)}}, place);
}

void Processor::drain(Place place) {
  if (world_.guards().drops("drain", place) || operations_.empty()) return;
  pay_late();
  cache_.learn();
  for (Operation& operation : operations_) operation.transfer.land();
  operations_.clear();
  world_.stir();
}

std::optional<Place> Processor::unwritten(Bytes bytes) const {
  for (const Operation& operation : operations_) {
    if (bytes.overlaps(operation.target)) return operation.place;
  }
  return cache_.dirty(bytes);
}

bool Processor::deliver() {
  std::vector<Transfer*> open;
  for (Operation& operation : operations_) {
    if (!operation.transfer.landed()) open.push_back(&operation.transfer);
  }
  if (open.empty()) return false;
  open[world_.draw(open.size())]->land_piece(world_);
  return true;
}

void Processor::overtake() {
  cache_.overtake();
  for (Operation& operation : operations_) operation.overtaken = true;
  in_debt_ = signalled_ = true;
  paid_late_.clear();
}

std::vector<Memory::Owed> Processor::debts() const {
  std::vector<Memory::Owed> debts;
  const auto owe = [&](Bytes bytes, bool only_reads, Place place, const char* missing) {
    debts.push_back(
        {bytes, only_reads,
         fmt::format("rank {}, core {} {} it at {}, and signalled with no {} first", world_.rank(),
                     index_, only_reads ? "read" : "wrote", name_of(place), missing)});
  };
  for (const auto& [bytes, place] : cache_.overtaken(Seat::kMostDebts))
    owe(bytes, false, place, "write_back");
  for (const Operation& operation : operations_) {
    if (!operation.overtaken) continue;
    owe(operation.target, false, operation.place, "drain");
    for (const Bytes source : operation.sources) owe(source, true, operation.place, "drain");
  }
  return debts;
}

// Whoever saw the signal may have got in first, although no other core steps within this one's
// step.
void Processor::pay_late() {
  if (signalled_ && paid_late_.empty()) paid_late_ = debts();
}

bool Processor::publish_debts() {
  last_poll_ = std::exchange(poll_, {});
  if (!in_debt_) return false;
  const std::vector<Memory::Owed> all = paid_late_.empty() ? debts() : paid_late_;
  cluster_.memory_.owe(debtor_, all);
  in_debt_ = !all.empty();
  return std::exchange(signalled_, false) && in_debt_;
}

void Processor::check_finished() const {
  if (!operations_.empty()) {
    fail(TW_DEVICE_FAULT, "ends with no drain after its bulk operation of {}",
         name_of(operations_.back().place));
  }
  if (const auto stored = cache_.dirty({nullptr, SIZE_MAX})) {
    fail(TW_DEVICE_FAULT, "ends with no write_back of what it stored at {}", name_of(*stored));
  }
}

std::string Processor::wait() const {
  const Poll& poll = last_poll_;
  if (poll.place.file == nullptr) return "without polling anything";
  std::string text = fmt::format("at {}", name_of(poll.place));
  if (poll.wanted) text += fmt::format(" for {}", *poll.wanted);
  if (poll.seen) text += fmt::format(", and sees {}", *poll.seen);
  return text;
}

}  // namespace tilewire::sim
