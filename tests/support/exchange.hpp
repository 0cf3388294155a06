// Plays one rank's part in a round, and checks each result against the reference. A wrong result
// throws, which ends the rank and fails the test.
#pragma once

#include <array>
#include <vector>

#include "support/array.hpp"
#include "support/reference.hpp"
#include "tilewire.hpp"

namespace tilewire::test {

// Where the experts write their answers.
enum class Place { kShared, kOverRows, kPrivate };
inline constexpr std::array kPlaces{Place::kShared, Place::kOverRows, Place::kPrivate};

// At kTwice, dispatch gets wrong weights that those of combine must replace.
enum class Weights { kAtDispatch, kAtCombine, kNowhere, kTwice };
inline constexpr std::array kWeights{Weights::kAtDispatch, Weights::kAtCombine, Weights::kNowhere,
                                     Weights::kTwice};

// The ways of making the same calls.
struct Style {
  std::vector<Place> places{Place::kShared};  // Of ranks 0, 1 and on, repeated as needed.
  Weights weights = Weights::kAtDispatch;
  tw_dtype weight_type = TW_FLOAT32;
  tw_dtype id_type = TW_INT32;
  Layout layout = Layout::kContiguous;  // Of every matrix that the caller makes.
};

// The direct path, the partial-sum path, answers over the rows, or a mixture of them, in turn.
Style path(int turn);
inline constexpr int kPaths = 4;

class Exchange {
 public:
  // Makes the arguments, and calls nothing collective.
  Exchange(const Comm& comm, const ExpertParallel& ep, Round round, Style style = {});

  // Dispatches, checks the rows and counts, and lets the experts answer.
  Exchange& dispatch();
  // Combines, checks the sums, and returns them.
  std::vector<Row> combine();

  // The steps of those two.
  void call_dispatch();
  void check_rows() const { check_rows(dispatched.rows, dispatched.counts); }
  void answer();
  void call_combine() const;
  void check_sums() const;

  // For those who make the calls themselves, on copies in a device's memory.
  [[nodiscard]] int64_t row_count() const { return std::ssize(routes_); }
  [[nodiscard]] Place place(int rank) const { return style_.places[rank % style_.places.size()]; }
  void check_rows(const tw_matrix& rows, const int64_t* counts) const;
  // Fills the first row_count() rows.
  void write_answers(const tw_matrix& answers) const;

  // The arguments and results, for tests that tamper with them.
  Array x;
  Array ids;
  Array weights;
  Dispatched dispatched;
  tw_matrix y{};
  Array out;

 private:
  [[nodiscard]] const std::vector<Token>& batch() const { return round_.batches[rank_]; }
  [[nodiscard]] double weight(const Token& token, int64_t slot) const;

  const Comm& comm_;
  const ExpertParallel& ep_;
  int rank_;
  int levels_;  // of partial sums
  Round round_;
  Style style_;
  std::vector<Route> routes_;
  Array answers_;
};

// Plays and checks a whole round, and returns this rank's sums.
std::vector<Row> expect_correct(const Comm& comm, const ExpertParallel& ep, const Round& round,
                                const Style& style = {});
std::vector<Row> expect_correct(const Comm& comm, const Round& round, const Style& style = {});

// One round on each path.
void expect_correct_on_all_paths(const Comm& comm, const Round& round);

// One ordinary round: shows that `comm` works, or still does.
void expect_usable(const Comm& comm, int number = 0);

}  // namespace tilewire::test
