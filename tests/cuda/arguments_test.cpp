// A bad argument or a disagreement fails once on every rank, and breaks nothing. The last rank is
// the one at fault.
#include <fmt/format.h>

#include "cuda/exchange.hpp"

namespace tilewire::test {
namespace {

using GpuBadArgument = OnGpu;
using GpuMismatch = OnGpu;

Layer enqueuing() { return {.max_tokens = kCaps[1]}; }

std::string culprit(const Gpu& gpu) { return fmt::format("rank {}", gpu.size - 1); }

Round with_bad_id(const Gpu& gpu, const Layer& layer, int64_t id) {
  Round round(layer, 0, gpu.size);
  round.batches.back()[17].ids[1] = id;
  return round;
}

// Runs `body` on a layer that waits, and then on one that enqueues.
void on_both_layers(const Gpu& gpu,
                    const std::function<void(const Layer&, const ExpertParallel&)>& body) {
  for (const int64_t cap : kCaps) {
    SCOPED_TRACE(fmt::format("max_tokens {}", cap));
    const Layer layer{.max_tokens = cap};
    body(layer, ExpertParallel(gpu.comm, layer.options()));
  }
}

void expect_bad_ids_named(Gpu& gpu) {
  on_both_layers(gpu, [&](const Layer& layer, const ExpertParallel& ep) {
    // The last two would pass as 0 and -1 if they were cut to 32 bits.
    for (const int64_t id : {12L, -2L, 1L << 32, (1L << 32) - 1}) {
      GpuExchange bad(gpu, ep, with_bad_id(gpu, layer, id),
                      {.id_type = id < 100 ? TW_INT32 : TW_INT64});
      EXPECT_SURFACES(gpu, bad.enqueue_dispatch(), TW_INVALID_ARGUMENT, culprit(gpu), "token 17",
                      "slot 1", fmt::format("expert {}", id), "num_experts is 12");
      expect_correct(gpu, ep, Round(layer, 1, gpu.size));
    }
  });
}

TEST_F(GpuBadArgument, AnIdOutOfRangeIsNamedOnEveryRank) {
  run_threads({1, 3, 8}, expect_bad_ids_named);
  run_processes(2, expect_bad_ids_named);
}

TEST_F(GpuBadArgument, FoundOnTheGpuSurfacesOnceAtWhicheverCallIsNext) {
  run_threads({1, 3}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, enqueuing().options());
    GpuExchange bad(gpu, ep, with_bad_id(gpu, enqueuing(), 12));
    GpuExchange good(gpu, ep, Round(enqueuing(), 1, gpu.size));
    const std::pair<const char*, std::function<void()>> calls[] = {
        {"check", [&] { gpu.comm.check(); }},
        {"synchronize", [&] { gpu.comm.synchronize(); }},
        {"barrier", [&] { gpu.comm.barrier(); }},
        {"dispatch", [&] { good.enqueue_dispatch(); }}};
    for (const auto& next : calls) {
      SCOPED_TRACE(next.first);
      bad.enqueue_dispatch();
      gpu.wait();
      EXPECT_FAILS(next.second(), TW_INVALID_ARGUMENT, culprit(gpu), "expert 12");
      EXPECT_OK(tw_check(gpu.comm.handle()));
      good.dispatch().combine();
    }
  });
}

TEST_F(GpuBadArgument, SkipsAllThatWasEnqueuedBehindItAndLeavesNoCounts) {
  run_threads({1, 3}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, enqueuing().options());
    GpuExchange before(gpu, ep, Round(enqueuing(), 1, gpu.size), path(3));
    GpuExchange bad(gpu, ep, with_bad_id(gpu, enqueuing(), 12), path(3));
    GpuExchange behind(gpu, ep, Round(enqueuing(), 2, gpu.size), path(3));
    // The blocks that come next then hold counts that are not zero.
    for (GpuExchange* exchange : {&before, &behind}) exchange->dispatch().combine();
    for (GpuExchange* exchange : {&before, &behind}) exchange->dispatched = {};
    gpu.meet();
    {
      const Gate gate(gpu);  // Or a call could already report the error.
      for (GpuExchange* exchange : {&before, &bad, &behind}) {
        exchange->enqueue_dispatch();
        exchange->enqueue_combine();
      }
      gpu.meet();
    }
    EXPECT_FAILS(gpu.comm.synchronize(), TW_INVALID_ARGUMENT, culprit(gpu), "expert 12");

    before.check_rows();
    before.check_sums();
    const std::vector<int64_t> zeros(ep.local_experts().size());
    EXPECT_EQ(bad.counts(), zeros);
    EXPECT_EQ(behind.counts(), zeros);
    EXPECT_TRUE(bad.out_is_unwritten());
    EXPECT_TRUE(behind.out_is_unwritten());
    behind.dispatch().combine();
  });
}

// Makes `call` once for each flaw in each of its three matrices.
void expect_flaws_refused(const Gpu& gpu, const std::array<tw_matrix, 3>& good, const char* name,
                          const std::function<void(const std::array<tw_matrix, 3>&)>& call) {
  std::vector<std::byte> on_host(kMiB);
  const std::pair<const char*, std::function<void(tw_matrix&)>> flaws[] = {
      {"not in the GPU's memory", [&](tw_matrix& m) { m.data = on_host.data(); }},
      {"NULL", [](tw_matrix& m) { m.data = nullptr; }},
      {"", [](tw_matrix& m) { m.dtype = m.dtype == TW_INT32 ? TW_FLOAT32 : TW_INT32; }},
      {"rows", [](tw_matrix& m) { m.rows -= 1; }},
      {"columns", [](tw_matrix& m) { m.cols += 1; }}};
  for (size_t which = 0; which < good.size(); ++which) {
    for (const auto& flaw : flaws) {
      SCOPED_TRACE(fmt::format("{}, matrix {}, flaw {}", name, which, &flaw - flaws));
      std::array<tw_matrix, 3> matrices = good;
      if (gpu.is_last()) flaw.second(matrices[which]);
      EXPECT_SURFACES(gpu, call(matrices), TW_INVALID_ARGUMENT, culprit(gpu), flaw.first);
    }
  }
}

TEST_F(GpuBadArgument, AMatrixOnTheHostOrOfTheWrongShapeFailsEitherCall) {
  run_threads({1, 3}, [](Gpu& gpu) {
    on_both_layers(gpu, [&](const Layer& layer, const ExpertParallel& ep) {
      GpuExchange good(gpu, ep, Round(layer, 0, gpu.size), path(3));
      good.write_inputs();
      expect_flaws_refused(gpu, {good.x.matrix(), good.ids.matrix(), good.weights.matrix()},
                           "dispatch",
                           [&](const auto& m) { std::ignore = ep.dispatch(m[0], m[1], m[2]); });
      good.dispatch().answer();
      expect_flaws_refused(gpu, {good.y(), good.out.matrix(), good.weights.matrix()}, "combine",
                           [&](const auto& m) { ep.combine(m[0], good.dispatched, m[1], m[2]); });

      tw_matrix out = good.out.matrix();
      if (gpu.is_last()) out.data = good.y().data;
      EXPECT_SURFACES(gpu, ep.combine(good.y(), good.dispatched, out), TW_INVALID_ARGUMENT,
                      "out overlaps y");
      good.combine();
    });
  });
}

TEST_F(GpuBadArgument, TooManyTokensAndABindingsRefusalReachEveryRank) {
  run_threads({1, 3}, [](Gpu& gpu) {
    const ExpertParallel capped_ep(gpu.comm, enqueuing().options());
    std::vector<int64_t> tokens(gpu.size, 1);
    tokens.back() = enqueuing().max_tokens + 1;
    // Made as for a layer with room, since the arguments depend on that.
    GpuExchange many(gpu, capped_ep, Round({}, 0, tokens));
    many.write_inputs();
    EXPECT_SURFACES(gpu, std::ignore = capped_ep.dispatch(many.x.matrix(), many.ids.matrix()),
                    TW_INVALID_ARGUMENT, culprit(gpu), "max_tokens");

    on_both_layers(gpu, [&](const Layer& layer, const ExpertParallel& ep) {
      GpuExchange good(gpu, ep, Round(layer, 0, gpu.size));
      const auto refuse = [&] {
        throw_if_failed(tw_reject(gpu.comm.handle(), "dispatch", TW_INVALID_ARGUMENT, "x is text"));
      };
      EXPECT_SURFACES(gpu, gpu.is_last() ? refuse() : good.enqueue_dispatch(), TW_INVALID_ARGUMENT,
                      "x is text");
      good.dispatch().combine();
    });
  });
}

TEST_F(GpuMismatch, InTheLayerFailsDispatch) {
  run_threads({2, 8}, [](Gpu& gpu) {
    on_both_layers(gpu, [&](const Layer& usual, const ExpertParallel& usual_ep) {
      std::vector<Layer> others(8, usual);
      others[0].experts = 13;
      others[1].hidden = 257;
      others[2].top_k = 3;
      others[3].dtype = TW_FLOAT16;
      others[4].invariant = true;
      others[5].placement.assign(12, 0);
      others[6].max_tokens += 33;
      others[7].max_tokens = kCaps[1] - usual.max_tokens;  // The other kind of layer.
      for (const Layer& other : others) {
        SCOPED_TRACE(fmt::format("layer {}", &other - others.data()));
        const Layer& layer = gpu.is_last() ? other : usual;
        const ExpertParallel ep(gpu.comm, layer.options());
        GpuExchange exchange(gpu, ep, Round(layer, 0, gpu.size, 4));
        EXPECT_SURFACES(gpu, exchange.enqueue_dispatch(), TW_MISMATCH, culprit(gpu));
        expect_correct(gpu, usual_ep, Round(usual, 1, gpu.size, 4));
      }
    });
  });
}

TEST_F(GpuMismatch, InTheCallOrThePlanSaysWhoCalledWhat) {
  run_threads({2, 3}, [](Gpu& gpu) {
    on_both_layers(gpu, [&](const Layer& layer, const ExpertParallel& ep) {
      // The same routing twice, so that only the plans' identity tells them apart.
      GpuExchange first(gpu, ep, Round(layer, 0, gpu.size), path(3));
      GpuExchange second(gpu, ep, Round(layer, 0, gpu.size), path(3));
      GpuExchange next(gpu, ep, Round(layer, 1, gpu.size));
      first.dispatch();
      second.dispatch();
      EXPECT_SURFACES(gpu, (gpu.is_last() ? second : first).enqueue_combine(), TW_MISMATCH);

      const std::pair<const char*, std::function<void()>> calls[] = {
          {"dispatch", [&] { next.enqueue_dispatch(); }},
          {"combine", [&] { first.enqueue_combine(); }},
          {"barrier", [&] { gpu.comm.barrier(); }}};
      for (const auto& most : calls) {
        for (const auto& last : calls) {
          if (&most == &last) continue;
          SCOPED_TRACE(fmt::format("{} against {}", most.first, last.first));
          EXPECT_SURFACES(gpu, (gpu.is_last() ? last : most).second(), TW_MISMATCH, most.first,
                          last.first, culprit(gpu));
        }
      }
      next.dispatch().combine();
      second.combine();
      first.combine();
    });
  });
}

}  // namespace
}  // namespace tilewire::test
