// Which rows arrive where, and what comes back, for every kind of routing and shape.
#include <cmath>

#include "cuda/exchange.hpp"

namespace tilewire::test {
namespace {

using GpuRouting = OnGpu;

std::vector<int32_t> scattered(int64_t experts, int ranks, uint64_t seed) {
  std::vector<int32_t> placement(experts);
  for (int64_t expert = 0; expert < experts; ++expert) {
    placement[expert] = static_cast<int32_t>(noise(seed, expert) % ranks);
  }
  return placement;
}

TEST_F(GpuRouting, MatchesTheReferenceInEachRowTypeAndPlacement) {
  run_threads(kAllSizes, [](Gpu& gpu) {
    for (const tw_dtype dtype : kRowTypes) {
      expect_correct_on_all_paths(gpu, Round({.dtype = dtype}, dtype, gpu.size));
    }
    expect_correct_on_all_paths(gpu, Round({.placement = scattered(12, gpu.size, 0)}, 0, gpu.size));
    const Layer on_the_last{.placement = std::vector(12, gpu.size - 1)};
    expect_correct_on_all_paths(gpu, Round(on_the_last, 1, gpu.size));
  });
}

TEST_F(GpuRouting, MatchesTheReferenceBetweenProcesses) {
  run_processes(3, [](Gpu& gpu) {
    expect_correct_on_all_paths(gpu, Round({.top_k = 4}, 0, {40, 0, 17}));
    const Layer wide{.experts = 64, .hidden = 5120, .top_k = 6, .dtype = TW_FLOAT16};
    expect_correct_on_both_layers(gpu, Round(wide, 1, 3), path(3));
  });
}

void play_idle_ranks(Gpu& gpu, const Layer& layer) {
  const ExpertParallel ep(gpu.comm, layer.options());
  const std::vector<int32_t> owners = layer.owners(gpu.size);
  for (int number = 0; number < repeats(24, 500); ++number) {
    const int turn = number / 3;
    std::vector<int64_t> tokens(gpu.size);
    for (int rank = 0; rank < gpu.size && number % 3 != 1; ++rank) {
      tokens[rank] = std::array{9, 0, 5}[(rank + turn) % 3];
    }
    Round round(layer, number, tokens);
    if (number % 3 == 2) {
      round.route([&](const Token& token, int64_t slot) {
        return owners[token.ids[slot]] == turn % gpu.size ? -1 : token.ids[slot];
      });
    }
    expect_correct(gpu, ep, round, path(turn));
  }
}

TEST_F(GpuRouting, HandlesRanksWithNoTokensOrRowsAndOneExpertWithAll) {
  run_threads(kAllSizes, [](Gpu& gpu) {
    for (const int64_t cap : kCaps) {
      const Layer layer{.max_tokens = cap};
      play_idle_ranks(gpu, layer);
      // These fill a layer that enqueues to its last row.
      const ExpertParallel ep(gpu.comm, layer.options());
      for (int number = 0; number < repeats(8, 200); ++number) {
        Round round(layer, number, gpu.size);
        round.route([&](const Token&, int64_t) { return number * 5 % layer.experts; });
        expect_correct(gpu, ep, round, path(number));
      }
    }
  });
}

TEST_F(GpuRouting, SkipsUnusedSlotsAndCountsRepeatedIdsWithNoStaleNan) {
  run_threads(kAllSizes, [](Gpu& gpu) {
    const Round poison = all_nan({.top_k = 3}, 0, gpu.size);
    const Round odd = oddly_routed({.top_k = 3}, 1, gpu.size);
    for (int turn = 0; turn < kPaths; ++turn) {
      expect_correct_on_both_layers(gpu, poison, path(turn));
      expect_correct_on_both_layers(gpu, odd, path(turn));
    }
  });
}

TEST_F(GpuRouting, HandlesRowsOfAnyLength) {
  run_threads({1, 3, 8}, [](Gpu& gpu) {
    int number = 0;
    for (const int hidden : {1, 7, 8, 100, 264, 4099, 5120, 7168}) {
      for (const tw_dtype dtype : kRowTypes) {
        const Round round({.hidden = hidden, .top_k = 3, .dtype = dtype}, ++number, gpu.size, 4);
        for (const int turn : {0, 1}) expect_correct_on_both_layers(gpu, round, path(turn));
      }
    }
  });
}

TEST_F(GpuRouting, HandlesAnyNumberOfSlotsAndExperts) {
  run_threads({1, 3, 8}, [](Gpu& gpu) {
    int number = 0;
    // Round a warp's 32 lanes, and with fewer experts than ranks.
    for (const int top_k : {1, 6, 8, 31, 32, 33, 65, 300}) {
      for (const int experts : {1, 2, 257}) {
        const Layer layer{experts, 40, top_k, kRowTypes[noise(++number) % 3]};
        expect_correct_on_both_layers(gpu, Round(layer, number, gpu.size, 9), path(number));
      }
    }
    for (const int experts : {1023, 1024, 1025, 5003, 40001}) {
      Round round({.experts = experts, .hidden = 9, .top_k = 8}, experts, gpu.size, 200);
      round.batches.back().back().ids = {0, experts - 1, 0, experts - 1, 1, experts - 2, -1, 0};
      expect_correct_on_both_layers(gpu, round, path(++number));
    }
  });
}

TEST_F(GpuRouting, HandlesThousandsOfTokens) {
  run_threads({1, 2, 8}, [](Gpu& gpu) {
    std::vector<int64_t> tokens(gpu.size, 1025);
    tokens[0] = 4099;
    const Round narrow({.experts = 256, .hidden = 16, .top_k = 8}, 0, tokens);
    for (const int turn : {0, 1}) expect_correct_on_both_layers(gpu, narrow, path(turn));

    const Layer wide{.experts = 64, .hidden = 2048, .top_k = 2, .dtype = TW_FLOAT16};
    expect_correct_on_both_layers(gpu, Round(wide, 1, gpu.size, 2048 / gpu.size), path(3));
  });
}

// With 8 ranks a chunk is under 5 MiB, so rank 0 gets three or more and reuses its first lanes.
TEST_F(GpuRouting, HandlesPrivateAnswersThatTakeSeveralChunks) {
  run_threads({8}, [](Gpu& gpu) {
    const std::vector<int64_t> tokens{650, 0, 3, 300, 1, 0, 9, 2};
    const Layer layers[] = {
        {64, 4096, 2, TW_FLOAT32}, {64, 4096, 2, TW_FLOAT32, true}, {64, 8192, 2, TW_FLOAT16}};
    for (const Layer& layer : layers) expect_correct(gpu, Round(layer, 0, tokens), path(1));
  });
}

// Every rank makes the same choices.
void play_random_round(Gpu& gpu, int seed) {
  auto draw = [&, draws = 0](size_t limit) mutable {
    return static_cast<int64_t>(noise(seed, gpu.size, ++draws) % limit);
  };
  Layer layer{1 + draw(70), (1 + draw(90)) * (draw(2) == 0 ? 1 : 8), 1 + draw(9),
              kRowTypes[draw(3)], draw(4) == 0};
  if (draw(2) == 0) layer.placement = scattered(layer.experts, gpu.size, seed);

  std::vector<int64_t> tokens(gpu.size);
  for (int64_t& count : tokens) count = draw(5) == 0 ? 0 : draw(40);
  // A narrow range of ids gives skew, repeats and unused slots.
  const int64_t low = draw(layer.experts + 1) - 1;
  const int64_t width = 1 + draw(layer.experts - low);
  Round round(layer, seed, tokens);
  round.route([&](const Token&, int64_t) { return draw(8) == 0 ? -1 : low + draw(width); });

  Style style{std::vector<Place>(gpu.size), kWeights[draw(kWeights.size())],
              kFloatTypes[draw(kFloatTypes.size())], draw(2) == 0 ? TW_INT32 : TW_INT64,
              draw(2) == 0 ? Layout::kContiguous : kLayouts[draw(kLayouts.size())]};
  for (Place& place : style.places) place = kPlaces[draw(kPlaces.size())];
  expect_correct(gpu, draw(2) == 0 ? round : capped(round, draw(3)), style);
}

TEST_F(GpuRouting, MatchesTheReferenceOnRandomLayersAndCalls) {
  run_threads(kAllSizes, [](Gpu& gpu) {
    for (int seed = 0; seed < repeats(60, 2000); ++seed) play_random_round(gpu, seed);
  });
}

}  // namespace
}  // namespace tilewire::test
