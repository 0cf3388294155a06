// The hardware of one simulated core: its cache, its bulk operations, and the checks on both.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "devices/sim/cache.hpp"
#include "devices/sim/memory.hpp"
#include "devices/sim/transfer.hpp"
#include "devices/sim/world.hpp"
#include "tilewire/host/doorbell.hpp"
#include "tilewire/host/services.hpp"

namespace tilewire::sim {

// What the cores of one launch share.
class Cluster {
 public:
  Cluster(World& world, Memory& memory, uint32_t cores, size_t shared_bytes,
          bool uses_windows = false);

  [[nodiscard]] void* shared() { return shared_.data(); }

  // What an engine knows of a failure that it has told a core of only by a code.
  void explain_fault(std::string cause) {
    if (cause_.empty()) cause_ = std::move(cause);
  }

 private:
  friend class Processor;

  struct alignas(kPageBytes) AlignedPage : Page {};

  World& world_;
  Memory& memory_;
  uint32_t cores_;
  std::vector<AlignedPage> shared_;
  Past past_;
  std::vector<uint64_t> arrivals_;  // by core
  uint64_t barriers_ = 0;           // that the leader has seen complete
  std::string cause_;
};

class Processor;

// What a ring's doorbell points to. Its base answers a real core that rings it by mistake.
class Doorbell : public host::Doorbell {
 public:
  Doorbell();

  virtual void accept(Processor& ringer, uint32_t value, Place place) = 0;

 protected:
  ~Doorbell() = default;
};

// All calls need the World's Lock. A fault is thrown as a Failure whose message lacks its subject.
class Processor final : public host::SimServices {
 public:
  Processor(Cluster& cluster, uint32_t index, size_t scratch_bytes);
  Processor(const Processor&) = delete;
  Processor& operator=(const Processor&) = delete;
  ~Processor();

  [[nodiscard]] host::Identity identity() { return {index_, cluster_.cores_, scratch_.data()}; }
  [[nodiscard]] Cluster& cluster() const { return cluster_; }

  [[nodiscard]] int64_t now_ns() const override { return world_.now_ns(); }
  void arrive() override;
  bool all_arrived(Place place) override;
  void copy(void* target, const void* source, size_t bytes, Place place) override;
  void fan_out(void* const* targets, size_t count, const void* source, size_t bytes,
               Place place) override;
  bool sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
           kernels::Use use, Place place) override;
  void quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype, size_t elements,
                Place place) override;
  void drain(Place place) override;
  void load(void* value, const void* source, size_t bytes, Place place) override;
  void store(void* target, const void* value, size_t bytes, Place place) override;
  void write_back(const void* data, size_t bytes, Place place) override;
  void invalidate(const void* data, size_t bytes, Place place) override;
  uint64_t acquire(const uint64_t* word, Place place) override;
  bool reached(const uint64_t* word, uint64_t value, Place place) override;
  void release(uint64_t* word, uint64_t value, Place place) override;
  void doorbell(void* doorbell, uint32_t value, Place place) override;
  void fault(const char* what, uint32_t code, Place place) override;
  void touch(Access access, const void* data, size_t bytes, Place place) override;

  // Where it wrote any of these bytes, if no write_back or drain has followed.
  [[nodiscard]] std::optional<Place> unwritten(Bytes bytes) const;

  // Lands a piece of some bulk operation. False if none is under way.
  bool deliver();
  // Follows each step of its kernel. True if that step signalled ahead of an access.
  bool publish_debts();
  // Follows the last: all that it wrote must have reached memory.
  void check_finished() const;
  // What its last step waited for.
  [[nodiscard]] std::string wait() const;

 private:
  struct alignas(kernels::kLineBytes) Line : LineData {};

  // It counts as under way until a drain, even if it has landed: the kernel cannot know.
  struct Operation {
    Transfer transfer;
    Bytes target;
    std::vector<Bytes> sources;
    std::vector<char> result;  // of a sum or a quantize
    Place place;
    bool overtaken = false;
  };

  struct Poll {
    Place place{};
    std::optional<uint64_t> seen;
    std::optional<uint64_t> wanted;
    bool failed = false;
  };

  [[nodiscard]] bool in_scratch(Bytes bytes) const;
  void check_drained(Access access, Bytes bytes, Place place) const;
  void check_debts(Access access, Bytes bytes, Place place) const;
  void check_past_cache(Access access, Bytes bytes, Place place) const;
  void begin(Operation operation);
  void begin_with(std::vector<char> result, void* target, std::vector<Bytes> sources, Place place);
  void note_poll(const Poll& poll);
  bool wait(bool over, Poll poll);
  void overtake();
  [[nodiscard]] std::vector<Memory::Owed> debts() const;
  void pay_late();

  Cluster& cluster_;
  World& world_;
  uint32_t index_;
  uint64_t debtor_;
  std::vector<Line> scratch_;
  Cache cache_;
  std::list<Operation> operations_;
  bool in_debt_ = false;
  bool signalled_ = false;  // in this step
  std::vector<Memory::Owed> paid_late_;
  Poll poll_;  // of this step
  Poll last_poll_;
};

}  // namespace tilewire::sim
