// Random layers, routing and ways of calling, shrunk to a small case when one fails.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

template <class T>
T between(T low, T high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(low, high + 1));
}

template <class Options>
auto one_of(const Options& options) {
  return options[between<size_t>(0, options.size() - 1)];
}

Layer any_layer(int ranks) {
  Layer layer{between(1, 40), between(1, 300), between(1, 9), one_of(kRowTypes),
              between(0, 1) == 1};
  if (between(0, 1) == 1) {
    layer.placement.resize(layer.experts);
    for (int32_t& owner : layer.placement) owner = between(0, ranks - 1);
  }
  return layer;
}

Round any_round(const Layer& layer, int number, int ranks) {
  std::vector<int64_t> tokens(ranks);
  for (int64_t& count : tokens) count = *rc::gen::inRange(0, 24);
  // A narrow range of ids gives skew, repeats and unused slots.
  const auto low = between<int64_t>(-1, layer.experts - 1);
  const auto high = between<int64_t>(low, layer.experts - 1);
  return Round(layer, number, tokens).route([&](const Token&, int64_t) {
    return between(0, 7) == 7 ? -1 : between(low, high);
  });
}

Style any_style(int ranks) {
  Style style{std::vector<Place>(ranks), one_of(kWeights), one_of(kFloatTypes),
              one_of(std::array{TW_INT32, TW_INT64}), one_of(kLayouts)};
  for (Place& place : style.places) place = one_of(kPlaces);
  return style;
}

RC_GTEST_PROP(Property, AnySequenceOfRoundsMatchesTheReference, ()) {
  const int ranks = one_of(std::array{1, 2, 3, 8});
  const Layer layer = any_layer(ranks);
  std::vector<std::pair<Round, Style>> rounds;
  for (int left = between(1, 3); left > 0; --left) {
    Round round = any_round(layer, left, ranks);
    rounds.emplace_back(std::move(round), any_style(ranks));
  }

  const int relaying = between(0, (1 << ranks) - 1);

  Job job(ranks, {.join = false}, [&](Rank& self) {
    set_variable("TILEWIRE_RELAY", (relaying >> self.rank & 1) != 0 ? "always" : "never");
    const Comm comm = self.join_another();
    const ExpertParallel ep(comm, layer.options());
    for (const auto& [round, style] : rounds) expect_correct(comm, ep, round, style);
  });
  const std::string failures = job.failures();
  RC_LOG() << failures;
  RC_ASSERT(failures.empty());
}

}  // namespace
}  // namespace tilewire::test
