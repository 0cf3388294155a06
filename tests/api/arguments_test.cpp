// A bad argument or a disagreement fails the call on every rank, and breaks nothing.
#include <fmt/format.h>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

// The parameter is the number of ranks. The last of them is at fault.
using BadArgument = RankCounts;
FOR_RANK_COUNTS(BadArgument, 1, 3);

struct Flaw {
  const char* named;  // A part of the message.
  std::function<void(tw_matrix&)> apply;
};

// What may be wrong with any matrix.
const auto& flaws() {
  static const Flaw kFlaws[] = {
      {"NULL", [](tw_matrix& m) { m.data = nullptr; }},
      {"", [](tw_matrix& m) { m.dtype = static_cast<tw_dtype>(77); }},
      {"", [](tw_matrix& m) { m.dtype = m.dtype == TW_INT32 ? TW_FLOAT32 : TW_INT32; }},
      {"-1", [](tw_matrix& m) { m.rows = -1; }},
      {"", [](tw_matrix& m) { m.rows -= 1; }},
      {"", [](tw_matrix& m) { m.rows = INT64_MAX; }},
      {"", [](tw_matrix& m) { m.cols -= 1; }},
      {"", [](tw_matrix& m) { m.cols += 1; }},
  };
  return kFlaws;
}

// Makes `call` once for each flaw in each of its three matrices.
void expect_flaws_refused(const Rank& self, const std::array<tw_matrix, 3>& good, const char* name,
                          const std::function<void(const std::array<tw_matrix, 3>&)>& call) {
  for (size_t which = 0; which < good.size(); ++which) {
    for (const Flaw& flaw : flaws()) {
      SCOPED_TRACE(fmt::format("matrix {}, flaw {}", which, &flaw - flaws()));
      std::array<tw_matrix, 3> matrices = good;
      if (self.rank == self.size - 1) flaw.apply(matrices[which]);
      EXPECT_FAILS(call(matrices), TW_INVALID_ARGUMENT, name, fmt::format("rank {}", self.size - 1),
                   flaw.named);
    }
  }
}

TEST_P(BadArgument, AnIdOutOfRangeIsNamedOnEveryRank) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    // The last two would pass as 0 and -1 if they were cut to 32 bits.
    for (const int64_t id : {12L, -2L, 1L << 32, (1L << 32) - 1}) {
      Round round({}, 0, self.size);
      round.batches.back()[17].ids[1] = id;
      Exchange exchange(self.comm, ep, round, {.id_type = id < 100 ? TW_INT32 : TW_INT64});
      EXPECT_FAILS(exchange.call_dispatch(), TW_INVALID_ARGUMENT,
                   fmt::format("rank {}", self.size - 1), "token 17", "slot 1",
                   fmt::format("expert {}", id), "12");
      expect_usable(self.comm);
    }
  });
}

TEST_P(BadArgument, AMatrixOfTheWrongShapeOrTypeFailsDispatch) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Exchange good(self.comm, ep, Round({}, 0, self.size));
    expect_flaws_refused(self, {good.x.matrix(), good.ids.matrix(), good.weights.matrix()},
                         "dispatch",
                         [&](const auto& m) { std::ignore = ep.dispatch(m[0], m[1], m[2]); });
    good.dispatch().combine();
  });
}

TEST_P(BadArgument, AMatrixOfTheWrongShapeOrTypeFailsCombine) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    for (int turn = 0; turn < kPaths; ++turn) {
      Exchange good(self.comm, ep, Round({}, 0, self.size), path(turn));
      good.dispatch();
      expect_flaws_refused(self, {good.y, good.out.matrix(), good.weights.matrix()}, "combine",
                           [&](const auto& m) { ep.combine(m[0], good.dispatched, m[1], m[2]); });
      good.combine();
    }
  });
}

TEST_P(BadArgument, AnOutputThatOverlapsTheAnswersOrItselfFailsCombine) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Exchange good(self.comm, ep, Round({}, 0, self.size));
    good.dispatch();
    std::vector<tw_matrix> outs(3, good.out.matrix());
    if (self.rank == self.size - 1) {
      outs[0].data = good.y.data;
      outs[1].row_stride = 0;
      outs[2].col_stride = 0;
    }
    for (const tw_matrix& out : outs) {
      EXPECT_FAILS(ep.combine(good.y, good.dispatched, out), TW_INVALID_ARGUMENT, "out");
    }
    good.combine();
  });
}

TEST_P(BadArgument, ANullPointerFailsACollectiveCallOnEveryRank) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel layer(self.comm, Layer{}.options());
    Exchange good(self.comm, layer, Round({}, 0, self.size));
    good.dispatch();
    const auto null = [&](auto* pointer) { return self.rank == self.size - 1 ? nullptr : pointer; };
    const tw_comm comm = self.comm.handle();
    const tw_ep ep = layer.handle();
    const tw_plan plan = good.dispatched.plan.handle();
    const Exchange fresh(self.comm, layer, Round({}, 1, self.size));
    const tw_matrix* x = &fresh.x.matrix();
    const tw_matrix* ids = &fresh.ids.matrix();
    const tw_matrix* out = &good.out.matrix();
    tw_dispatched d{};
    tw_window window{};
    tw_comm part{};
    EXPECT_FAILS(tw_dispatch(comm, ep, null(x), ids, nullptr, &d), TW_INVALID_ARGUMENT, "NULL");
    EXPECT_FAILS(tw_dispatch(comm, ep, x, null(ids), nullptr, &d), TW_INVALID_ARGUMENT, "NULL");
    EXPECT_FAILS(tw_dispatch(comm, ep, x, ids, nullptr, null(&d)), TW_INVALID_ARGUMENT, "NULL");
    EXPECT_FAILS(tw_combine(comm, ep, plan, null(&good.y), nullptr, out), TW_INVALID_ARGUMENT,
                 "NULL");
    EXPECT_FAILS(tw_combine(comm, ep, plan, &good.y, nullptr, null(out)), TW_INVALID_ARGUMENT,
                 "NULL");
    EXPECT_FAILS(tw_window_create(comm, 8, 1, null(&window)), TW_INVALID_ARGUMENT, "NULL");
    EXPECT_FAILS(tw_split(comm, 0, 0, null(&part)), TW_INVALID_ARGUMENT, "NULL");
    EXPECT_EQ(d.buffer.id | d.plan.id | window.id | part.id, 0);
    good.combine();
  });
}

TEST_P(BadArgument, ASignalCountOutOfRangeFailsTheWindow) {
  run_ranks(GetParam(), [](Rank& self) {
    for (const int signals : {0, -1, 1025}) {
      EXPECT_FAILS(self.comm.window(8, self.rank == self.size - 1 ? signals : 1),
                   TW_INVALID_ARGUMENT, "signals", std::to_string(signals));
    }
    expect_usable(self.comm);
  });
}

TEST_P(BadArgument, TooManyRoutesAreRefusedBeforeAnyIsRead) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, ep_options(4, 1, 2, TW_FLOAT32));
    int32_t zero = 0;
    const int64_t tokens = self.rank == self.size - 1 ? (int64_t{1} << 31) / self.size + 1 : 1;
    EXPECT_FAILS(
        ep.dispatch({&zero, TW_FLOAT32, tokens, 1, 0, 0}, {&zero, TW_INT32, tokens, 2, 0, 0}),
        TW_INVALID_ARGUMENT);
    expect_usable(self.comm);
  });
}

TEST_P(BadArgument, ABindingsRefusalReachesEveryRank) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Exchange good(self.comm, ep, Round({}, 0, self.size));
    const auto refuse = [&](tw_status status, const char* reason) {
      if (self.rank < self.size - 1) return STATUS_OF(good.call_dispatch());
      return tw_reject(self.comm.handle(), "dispatch", status, reason);
    };
    EXPECT_FAILS(refuse(TW_INVALID_ARGUMENT, "x is a {str} %s"), TW_INVALID_ARGUMENT,
                 "x is a {str} %s");
    EXPECT_FAILS(refuse(TW_OUT_OF_MEMORY, "no room for a copy"), TW_OUT_OF_MEMORY, "no room");
    EXPECT_FAILS(refuse(TW_INVALID_ARGUMENT, std::string(100'000, 'a').c_str()),
                 TW_INVALID_ARGUMENT, "aaaa");
    EXPECT_FAILS(refuse(TW_OK, "no failure"), TW_INVALID_ARGUMENT);
    EXPECT_FAILS(refuse(TW_INVALID_ARGUMENT, nullptr), TW_INVALID_ARGUMENT);
    good.dispatch().combine();
  });
}

TEST_P(BadArgument, FailuresBackToBackEachKeepTheirOwnMessage) {
  run_ranks(GetParam(), [](Rank& self) {
    for (int number = 0; number < 1000 && !HasFailure(); ++number) {
      const int signals = 2000 + number;
      EXPECT_FAILS(self.comm.window(8, self.rank == number / 3 % self.size ? signals : 1),
                   TW_INVALID_ARGUMENT, std::to_string(signals));
    }
  });
}

TEST(LayerOptions, OutOfRangeAreRefusedByName) {
  run_ranks(1, [](Rank& self) {
    const auto create = [&](auto tw_ep_options::* field, auto value) {
      tw_ep_options options = Layer{}.options();
      options.*field = value;
      const ExpertParallel ep(self.comm, options);
    };
    for (const int64_t experts : {0, -1, (1 << 20) + 1}) {
      EXPECT_FAILS(create(&tw_ep_options::num_experts, experts), TW_INVALID_ARGUMENT,
                   "num_experts");
    }
    for (const int64_t hidden : {0, -1, (1 << 28) + 1}) {
      EXPECT_FAILS(create(&tw_ep_options::hidden, hidden), TW_INVALID_ARGUMENT, "hidden");
    }
    for (const int64_t top_k : {0, -1, 4097}) {
      EXPECT_FAILS(create(&tw_ep_options::top_k, top_k), TW_INVALID_ARGUMENT, "top_k");
    }
    for (const tw_dtype dtype : {tw_dtype{}, TW_FLOAT64, TW_INT32, static_cast<tw_dtype>(-7)}) {
      EXPECT_FAILS(create(&tw_ep_options::dtype, dtype), TW_INVALID_ARGUMENT, "dtype");
    }
    EXPECT_FAILS(create(&tw_ep_options::wire, static_cast<tw_wire>(3)), TW_INVALID_ARGUMENT,
                 "wire");
    EXPECT_FAILS(create(&tw_ep_options::max_tokens, -1), TW_INVALID_ARGUMENT, "max_tokens");
    EXPECT_NE(STATUS_OF(create(&tw_ep_options::max_tokens, INT64_MAX)), TW_OK);
    for (const int32_t owner : {-1, 1}) {
      std::vector<int32_t> placement(12);
      placement[11] = owner;
      EXPECT_FAILS(create(&tw_ep_options::placement, placement.data()), TW_INVALID_ARGUMENT,
                   "placement", "11");
    }
  });
}

// The parameter is the number of ranks. The last of them differs.
using Mismatch = RankCounts;
FOR_RANK_COUNTS(Mismatch, 2, 3, 8);

TEST_P(Mismatch, InTheCallSaysWhoCalledWhat) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Exchange open(self.comm, ep, Round({}, 0, self.size), path(3));
    Exchange next(self.comm, ep, Round({}, 1, self.size));
    open.dispatch();
    const std::pair<const char*, std::function<void()>> calls[] = {
        {"barrier", [&] { self.comm.barrier(); }},
        {"dispatch", [&] { next.call_dispatch(); }},
        {"combine", [&] { open.call_combine(); }},
        {"window", [&] { std::ignore = self.comm.window(8); }},
        {"split", [&] { std::ignore = self.comm.split(0); }}};
    for (const auto& most : calls) {
      for (const auto& last : calls) {
        if (&most == &last) continue;
        EXPECT_FAILS((self.rank < self.size - 1 ? most : last).second(), TW_MISMATCH, most.first,
                     last.first, fmt::format("rank {}", self.size - 1));
      }
    }
    next.dispatch().combine();
    open.combine();
  });
}

TEST_P(Mismatch, InTheLayerFailsDispatch) {
  run_ranks(GetParam(), [](Rank& self) {
    const Layer others[] = {{.experts = 13},     {.hidden = 257},
                            {.top_k = 3},        {.dtype = TW_FLOAT16},
                            {.invariant = true}, {.placement = std::vector(12, 0)}};
    const bool differs = self.rank == self.size - 1;
    const auto dispatch = [&](const Layer& layer, const tw_ep_options& options) {
      Exchange(self.comm, ExpertParallel(self.comm, options), Round(layer, 0, self.size))
          .call_dispatch();
    };
    for (const Layer& other : others) {
      const Layer layer = differs ? other : Layer{};
      EXPECT_FAILS(dispatch(layer, layer.options()), TW_MISMATCH) << "layer " << &other - others;
      expect_usable(self.comm);
    }
    tw_ep_options options = Layer{}.options();
    if (differs) options.wire = TW_WIRE_INT8;
    EXPECT_FAILS(dispatch({}, options), TW_MISMATCH);

    // The default placement, spelled out, is the same layer.
    const Layer spelled_out{.placement = Layer{}.owners(self.size)};
    expect_correct(self.comm, Round(differs ? spelled_out : Layer{}, 0, self.size));
  });
}

TEST_P(Mismatch, InTheWindowsSizeGivesNoWindow) {
  run_ranks(GetParam(), [](Rank& self) {
    const int more = self.rank == self.size - 1 ? 1 : 0;
    EXPECT_FAILS(self.comm.window(1000 + more), TW_MISMATCH, "1000", "1001");
    EXPECT_FAILS(self.comm.window(1000, 1 + more), TW_MISMATCH);
    expect_usable(self.comm);
  });
}

TEST_P(Mismatch, InThePlanFailsCombine) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    for (int turn = 0; turn < kPaths; ++turn) {
      // The same routing twice, so that only the plans' identity tells them apart.
      Exchange first(self.comm, ep, Round({}, 0, self.size), path(turn));
      Exchange second(self.comm, ep, Round({}, 0, self.size), path(turn));
      first.dispatch();
      second.dispatch();
      EXPECT_FAILS((self.rank == self.size - 1 ? second : first).call_combine(), TW_MISMATCH);
      first.combine();
      second.combine();
    }
  });
}

}  // namespace
}  // namespace tilewire::test
