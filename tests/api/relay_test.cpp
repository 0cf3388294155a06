// Tokens that cross to a peer once and are copied there. Left alone, timing decides who relays.

#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Relay = RankCounts;
FOR_RANK_COUNTS(Relay, 1, 2, 3, 8);

// Runs `body` with no rank relaying, with the even ranks, with the odd ranks, and with all.
void for_each_choice(int ranks, const std::function<void(const Comm&)>& body) {
  for (const int choice : {0b00, 0b01, 0b10, 0b11}) {
    SCOPED_TRACE(testing::Message() << "choice " << choice);
    run_ranks(ranks, {.join = false, .environment = {{"TILEWIRE_THREADS", "2"}}}, [&](Rank& self) {
      set_variable("TILEWIRE_RELAY", (choice >> self.rank % 2 & 1) != 0 ? "always" : "never");
      body(self.join_another());
    });
  }
}

TEST_P(Relay, ChangesNoResultWhicheverRanksChooseIt) {
  for_each_choice(GetParam(), [](const Comm& comm) {
    for (int number = 0; number < 24; ++number) {
      const Layer layer{std::array{3, 12, 2500}[number % 3], 1 + 37 * number, 1 + number % 8,
                        kRowTypes[number / 3 % 3]};
      std::vector<int64_t> tokens(comm.size());
      for (int rank = 0; rank < comm.size(); ++rank)
        tokens[rank] = std::array{0, 1, 9}[noise(number, rank) % 3];
      Round round(layer, number, tokens);
      round.route([](const Token& token, int64_t slot) {
        return noise(token.key, slot) % 5 == 0 ? -1 : token.ids[slot];
      });
      expect_correct(comm, round, {.places = path(number).places, .layout = kLayouts[number / 3]});
    }
  });
}

TEST_P(Relay, HandlesALargeBatchOnWorkers) {
  for_each_choice(GetParam(), [](const Comm& comm) {
    // The ranks differ in how many threads their batches are worth.
    std::vector<int64_t> tokens(comm.size(), 3);
    tokens.back() = 101;
    const Round round({.hidden = 2051, .top_k = 6, .dtype = TW_FLOAT32}, 0, tokens);
    expect_correct(comm, round, {.places = {Place::kOverRows}});
  });
}

}  // namespace
}  // namespace tilewire::test
