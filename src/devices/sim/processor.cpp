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

Cluster::Cluster(World& world, Memory& memory, uint32_t cores, size_t shared_bytes)
    : world_(world),
      memory_(memory),
      cores_(cores),
      shared_(rubbish<AlignedPage>(shared_bytes)),
      snapshot_(memory.snapshot()),
      arrivals_(cores) {
  for (const Page& page : shared_) snapshot_[reinterpret_cast<uintptr_t>(page.data())] = page;
}

Processor::Processor(Cluster& cluster, uint32_t index, size_t scratch_bytes)
    : cluster_(cluster),
      world_(cluster.world_),
      index_(index),
      debtor_(cluster.memory_.new_debtor()),
      scratch_(rubbish<Line>(scratch_bytes)),
      cache_(cluster.memory_, cluster.snapshot_) {}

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

void Processor::check_published(Bytes bytes, Place place) const {
  if (const auto story = cluster_.memory_.debt_in(bytes, debtor_)) {
    fail(TW_DEVICE_FAULT, "makes a stale read at {}: {}", name_of(place), *story);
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
  if (access == Access::kRead) check_published({data, bytes}, place);
}

void Processor::load(void* value, const void* source, size_t bytes, Place place) {
  check_drained(Access::kRead, {source, bytes}, place);
  if (in_scratch({source, bytes})) {
    std::memcpy(value, source, bytes);
    return;
  }
  check_published({source, bytes}, place);
  cache_.load(static_cast<char*>(value), {source, bytes}, place);
  poll_ = {place, std::nullopt, std::nullopt};
}

void Processor::store(void* target, const void* value, size_t bytes, Place place) {
  check_drained(Access::kWrite, {target, bytes}, place);
  if (in_scratch({target, bytes})) {
    std::memcpy(target, value, bytes);
  } else {
    cache_.store({target, bytes}, static_cast<const char*>(value), place);
  }
}

void Processor::write_back(const void* data, size_t bytes, Place place) {
  if (world_.guards().drops("write_back", place)) return;
  if (cache_.write_back({data, bytes}, place)) world_.stir();
}

void Processor::invalidate(const void* data, size_t bytes, Place place) {
  if (!world_.guards().drops("invalidate", place)) cache_.invalidate({data, bytes});
}

uint64_t Processor::acquire(const uint64_t* word, Place place) {
  check_past_cache(Access::kRead, {word, sizeof(*word)}, place);
  const uint64_t seen = host::CoherentOps::acquire(word);  // The kernel names its partner.
  poll_ = {place, seen, std::nullopt};
  return seen;
}

bool Processor::reached(const uint64_t* word, uint64_t value, Place place) {
  const uint64_t seen = acquire(word, place);
  poll_.wanted = value;
  return world_.guards().drops("wait", place) || seen >= value;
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

void Processor::arrive() {
  overtake();
  ++cluster_.arrivals_[index_];
  world_.stir();
}

bool Processor::all_arrived(Place place) {
  poll_ = {place, std::nullopt, std::nullopt};
  return world_.guards().drops("wait", place) ||
         std::ranges::min(cluster_.arrivals_) >= cluster_.arrivals_[index_];
}

void Processor::begin(Operation operation) {
  for (const Bytes source : operation.sources) {
    touch(Access::kRead, pointer(source.begin), source.size(), operation.place);
  }
  check_past_cache(Access::kWrite, operation.target, operation.place);
  if (operations_.size() == kQueueDepth) {
    operations_.front().transfer.land();
    operations_.pop_front();
  }
  operations_.push_back(std::move(operation));
  world_.stir();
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
    sources.emplace_back(term.row, elements * tw_dtype_size(term.dtype));
  }
  // It is computed now, because the kernel is told at once whether it overflowed.
  std::vector<char> result(elements * tw_dtype_size(dtype));
  const bool overflowed =
      kernels::SerialOps::sum(result.data(), dtype, terms, count, elements, use);
  const Transfer transfer(target, result.data(), result.size());
  const Bytes written(target, result.size());
  begin({transfer, written, std::move(sources), std::move(result), place});
  return overflowed;
}

void Processor::drain(Place place) {
  if (world_.guards().drops("drain", place) || operations_.empty()) return;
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
  in_debt_ = true;
}

void Processor::publish_debts() {
  if (!in_debt_) return;
  std::vector<std::pair<Bytes, std::string>> debts;
  const auto owe = [&](Bytes bytes, Place place, const char* missing) {
    debts.emplace_back(bytes,
                       fmt::format("rank {}, core {} wrote it at {}, and signalled with no {}",
                                   world_.rank(), index_, name_of(place), missing));
  };
  for (const auto& [bytes, place] : cache_.overtaken()) owe(bytes, place, "write_back");
  for (const Operation& operation : operations_) {
    if (operation.overtaken) owe(operation.target, operation.place, "drain");
  }
  cluster_.memory_.owe(debtor_, debts);
  in_debt_ = !debts.empty();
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
  if (poll_.place.file == nullptr) return "without polling anything";
  std::string text = fmt::format("at {}", name_of(poll_.place));
  if (poll_.wanted) text += fmt::format(" for {}", *poll_.wanted);
  if (poll_.seen) text += fmt::format(", and sees {}", *poll_.seen);
  return text;
}

}  // namespace tilewire::sim
