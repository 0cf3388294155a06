// Dispatch and combine on scheduled cores. All values are small whole numbers, so that every order
// of summation gives the same exact result.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "scheduled_cores.hpp"
#include "tilewire.h"
#include "tilewire/kernels/combine.hpp"
#include "tilewire/kernels/dispatch.hpp"

namespace tilewire::test {
namespace {

using kernels::Outcome;
using Dispatch = kernels::Dispatch<kernels::DirectLink>;
using Combine = kernels::Combine<kernels::DirectLink>;

constexpr float kPoison = 1e30F;

struct Rank {
  uint32_t tokens = 0;
  std::vector<float> x, weights, out, private_y;
  std::vector<int32_t> ids;
  std::vector<int64_t> counts;
  size_t routes = 0, kept_weights = 0;
  float* y = nullptr;
  kernels::DispatchReport dispatched{};
  kernels::CombineReport combined{};
};

class Round {
 public:
  explicit Round(uint32_t seed) : random_(seed), world_(draw_cores(), size_t{1} << 20) {
    // Now and then, more experts than one notice can count.
    const uint32_t experts = below(8) == 0 ? 1000 + below(2000) : 1 + below(12);
    seats_.resize(experts);
    for (kernels::Seat& seat : seats_) seat.rank = below(world_.size());
    uint32_t position = 0;
    for (uint32_t rank = 0; rank <= world_.size(); ++rank) {
      first_position_.push_back(position);
      for (kernels::Seat& seat : seats_) {
        if (seat.rank == rank) seat.position = position++;
      }
    }
    layer_ = {experts,    1 + below(6),  1 + below(20),
              TW_FLOAT32, seats_.data(), first_position_.data()};
    for (uint32_t rank = 0; rank < world_.size(); ++rank) draw_inputs(rank);
  }

  // The first offers are empty, so this also takes the way through kNeedsRoom.
  void dispatch() {
    for (uint32_t r = 0; r < world_.size(); ++r) dispatch_args_.push_back(dispatch_args(r));
    ASSERT_TRUE(world_.run<Dispatch>(dispatch_args_, random_, [](uint32_t) {}));
    for (uint32_t r = 0; r < world_.size(); ++r) {
      ASSERT_EQ(ranks_[r].dispatched.outcome, ranks_[0].dispatched.outcome);
      const size_t bytes = ranks_[r].dispatched.needed_bytes;
      dispatch_args_[r].offer = {world_.allocate(r, bytes), bytes};
    }
    ASSERT_TRUE(world_.run<Dispatch>(dispatch_args_, random_, [&](uint32_t r) { check_rows(r); }));
  }

  // `gives_up` is a rank that is marked as having abandoned the call.
  bool combine(std::optional<uint32_t> gives_up = {}) {
    const bool whole_rows = below(2) == 0;
    const size_t chunk_bytes = size_t{256} << below(6);
    std::vector<kernels::CombineArgs> args;
    args.reserve(world_.size());
    for (uint32_t r = 0; r < world_.size(); ++r) {
      args.push_back(combine_args(r, whole_rows, chunk_bytes, gives_up || below(2) == 0));
    }
    if (gives_up) *pointer<uint64_t>(*gives_up, kernels::control::kState) = 1;
    return world_.run<Combine>(args, random_, [&](uint32_t r) { check_sums(r); });
  }

  [[nodiscard]] uint32_t size() const { return world_.size(); }

 private:
  uint32_t below(uint32_t bound) { return random_() % bound; }

  std::vector<uint32_t> draw_cores() {
    std::vector<uint32_t> cores(1 + below(6));
    for (uint32_t& count : cores) count = 1 + below(7);
    return cores;
  }

  template <class T>
  T* pointer(uint32_t rank, size_t offset) {
    return world_.link(rank).direct<T>(rank, offset);
  }

  void draw_inputs(uint32_t r) {
    Rank& rank = ranks_.emplace_back();
    rank.tokens = below(4) == 0 ? 0 : below(30);
    const size_t slots = size_t{rank.tokens} * layer_.top_k;
    for (size_t i = 0; i < rank.tokens * layer_.hidden; ++i) rank.x.push_back(below(100));
    for (size_t i = 0; i < slots; ++i) {
      rank.ids.push_back(below(5) == 0 ? -1 : static_cast<int32_t>(below(layer_.experts)));
      rank.weights.push_back(1 + below(4));
    }
    rank.counts.resize(first_position_[r + 1] - first_position_[r]);
    rank.routes = world_.allocate(r, slots * sizeof(kernels::Route));
    rank.kept_weights = world_.allocate(r, slots * sizeof(float));
  }

  kernels::DispatchArgs dispatch_args(uint32_t r) {
    Rank& rank = ranks_[r];
    return {.layer = layer_,
            .signature = 1,
            .tokens = rank.tokens,
            .x = rows_of(rank.x.data()),
            .ids = tw_matrix_of(rank.ids.data(), TW_INT32, rank.tokens, layer_.top_k),
            .weights = tw_matrix_of(rank.weights.data(), TW_FLOAT32, rank.tokens, layer_.top_k),
            .offer = {},
            .relay = below(2) == 0,
            .routes = pointer<kernels::Route>(r, rank.routes),
            .kept_weights = pointer<float>(r, rank.kept_weights),
            .counts = rank.counts.data(),
            .report = &rank.dispatched};
  }

  kernels::Rows rows_of(float* data) const {
    return {reinterpret_cast<char*>(data), static_cast<int64_t>(layer_.row_bytes())};
  }

  // Also plays the experts: each adds its id to its rows, in place.
  void check_rows(uint32_t r) {
    ASSERT_EQ(ranks_[r].dispatched.outcome, Outcome::kDone);
    auto* row = pointer<float>(r, dispatch_args_[r].offer.offset);
    std::vector<int64_t> counts;
    for (int32_t expert = 0; std::cmp_less(expert, layer_.experts); ++expert) {
      if (seats_[expert].rank != r) continue;
      counts.push_back(0);
      for (const Rank& source : ranks_) {
        for (size_t slot = 0; slot < source.ids.size(); ++slot) {
          if (source.ids[slot] != expert) continue;
          ASSERT_TRUE(
              std::equal(row, row + layer_.hidden, &source.x[slot / layer_.top_k * layer_.hidden]));
          for (size_t i = 0; i < layer_.hidden; ++i) *row++ += static_cast<float>(expert);
          ++counts.back();
        }
      }
    }
    EXPECT_EQ(ranks_[r].counts, counts);
  }

  kernels::CombineArgs combine_args(uint32_t r, bool whole_rows, size_t chunk_bytes, bool shared) {
    Rank& rank = ranks_[r];
    const size_t elements = rank.dispatched.rows * layer_.hidden;
    const size_t y_offset =
        shared ? world_.allocate(r, elements * sizeof(float)) : kernels::kNotShared;
    rank.private_y.resize(elements);
    rank.y = shared ? pointer<float>(r, y_offset) : rank.private_y.data();
    std::copy_n(pointer<float>(r, dispatch_args_[r].offer.offset), elements, rank.y);
    rank.out.assign(rank.x.size(), kPoison);
    const size_t inbox =
        kernels::InboxShape(layer_, whole_rows, chunk_bytes, size()).bytes(rank.tokens);
    return {.layer = layer_,
            .signature = 3,
            .whole_rows = whole_rows,
            .chunk_bytes = chunk_bytes,
            .run_bytes = below(2) * chunk_bytes / 2,
            .own = {{y_offset, rows_of(rank.y).stride, rank.routes, rank.kept_weights, rank.tokens},
                    {world_.allocate(r, inbox), inbox}},
            .y = rows_of(rank.y),
            .y_rows = rank.dispatched.rows,
            .new_weights = {},
            .out = rows_of(rank.out.data()),
            .report = &rank.combined};
  }

  // Then spoils the call's input, as a caller may.
  void check_sums(uint32_t r) {
    const Rank& rank = ranks_[r];
    ASSERT_EQ(rank.combined.outcome, Outcome::kDone);
    std::vector<float> expected(rank.x.size());
    for (size_t slot = 0; slot < rank.ids.size(); ++slot) {
      const size_t first = slot / layer_.top_k * layer_.hidden;
      for (size_t i = first; rank.ids[slot] >= 0 && i < first + layer_.hidden; ++i) {
        expected[i] += rank.weights[slot] * (rank.x[i] + static_cast<float>(rank.ids[slot]));
      }
    }
    EXPECT_EQ(rank.out, expected);
    std::fill_n(rank.y, rank.dispatched.rows * layer_.hidden, kPoison);
  }

  std::mt19937 random_;
  ScheduledWorld world_;
  std::vector<kernels::Seat> seats_;
  std::vector<uint32_t> first_position_;
  kernels::Layer layer_{};
  std::vector<Rank> ranks_;
  std::vector<kernels::DispatchArgs> dispatch_args_;
};

TEST(ScheduledCores, GiveTheSameRowsAndSumsInAnyOrderOfSteps) {
  for (uint32_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Round round(seed);
    ASSERT_NO_FATAL_FAILURE(round.dispatch());
    ASSERT_TRUE(round.combine());
    ASSERT_TRUE(round.combine());
  }
}

TEST(ScheduledCores, NeverFinishACombineThatReadFromARankWhichGaveUp) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    Round round(seed);
    ASSERT_NO_FATAL_FAILURE(round.dispatch());
    EXPECT_FALSE(round.combine(seed % round.size()));
  }
}

}  // namespace
}  // namespace tilewire::test
