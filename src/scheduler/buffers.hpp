// Which tasks last wrote and read each byte: what dependencies are inferred from.
#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <vector>

#include "scheduler/task.hpp"

namespace tilewire::scheduler {

class Buffers {
 public:
  // These record an access of `task`, and call `follow(Task&)` with each task that it must follow.
  template <class Follow>
  void read(tw_span span, TaskRef task, Follow follow) {
    for_each_stretch(span, [&](Stretch& stretch) {
      if (Task* writer = stretch.writer.get()) follow(*writer);
      if (stretch.readers.size() == stretch.readers.capacity()) stretch.make_room();
      stretch.readers.push_back(task);
    });
  }

  template <class Follow>
  void write(tw_span span, TaskRef task, Follow follow) {
    for_each_stretch(span, [&](Stretch& stretch) {
      // Each reader follows the writer, so one that has not ended stands for it.
      bool read = false;
      for (const TaskRef& ref : stretch.readers) {
        if (Task* reader = ref.get()) {
          follow(*reader);
          read = true;
        }
      }
      if (Task* writer = stretch.writer.get(); writer != nullptr && !read) follow(*writer);
      stretch.readers.clear();
      stretch.writer = task;
    });
  }

 private:
  // Bytes that every access so far has covered wholly or not at all.
  struct Stretch {
    // Drops the readers that have ended, and leaves room for as many as remain.
    void make_room();

    uintptr_t end = 0;
    std::pair<const uintptr_t, Stretch>* same_bucket = nullptr;
    TaskRef writer{};
    std::vector<TaskRef> readers{};  // since that write
  };
  using Map = std::map<uintptr_t, Stretch>;  // by first byte

  template <class Visit>
  void for_each_stretch(tw_span span, Visit visit) {
    auto begin = reinterpret_cast<uintptr_t>(span.data);
    for (const uintptr_t end = begin + span.bytes; begin != end;) {
      // Programs name the same buffers again and again, which this finds without the tree.
      Map::value_type* known = bucket_of(begin);
      while (known != nullptr && known->first != begin) known = known->second.same_bucket;
      const bool fits = known != nullptr && known->second.end <= end;
      Stretch& stretch = fits ? known->second : carve(begin, end);
      visit(stretch);
      begin = stretch.end;
    }
  }

  Map::value_type*& bucket_of(uintptr_t begin) {
    constexpr uint64_t kGoldenRatio = 0x9E37'79B9'7F4A'7C15;
    return buckets_[(begin * kGoldenRatio) >> (64 - std::countr_zero(buckets_.size()))];
  }

  // The stretch that starts at `begin` and stops by `end`, cut or made as needed.
  Stretch& carve(uintptr_t begin, uintptr_t end);
  Map::iterator split(Map::iterator whole, uintptr_t at);
  Map::iterator index(Map::iterator entry);
  void forget_unused();

  static constexpr size_t kLeastLimit = 1024;

  Map stretches_;
  size_t limit_ = kLeastLimit;  // Twice what was in use at the last look.
  std::vector<Map::value_type*> buckets_{2 * kLeastLimit};  // a power of two
};

}  // namespace tilewire::scheduler
