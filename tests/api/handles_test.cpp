// Handles and pointers are checked: a wrong one is an error and never a crash.
#include <algorithm>
#include <set>
#include <thread>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

// One live handle of each kind.
struct Everything {
  explicit Everything(const Comm& parent)
      : comm(parent.split(0)),
        buffer(comm.alloc(8)),
        window(comm.window(8)),
        ep(comm, Layer{}.options()),
        exchange(comm, ep, Round({}, 0, comm.size())) {
    exchange.dispatch();
  }

  [[nodiscard]] std::array<uint64_t, 5> ids() const {
    return {comm.handle().id, buffer.handle().id, window.handle().id, ep.handle().id,
            exchange.dispatched.plan.handle().id};
  }

  Comm comm;
  Buffer buffer;
  Window window;
  ExpertParallel ep;
  Exchange exchange;
};

// Every call refuses `bad`, whose handles are in the order of ids(). `live` supplies the rest.
void expect_refused(const std::array<uint64_t, 5>& bad, const Everything& live) {
  const tw_comm comm{bad[0]};
  const tw_window window{bad[2]};
  const tw_ep ep{bad[3]};
  const tw_plan plan{bad[4]};

  const Exchange fresh(live.comm, live.ep, Round({}, 1, 1));
  const auto dispatch = [&](tw_comm on, tw_ep layer) {
    tw_dispatched d{};
    return tw_dispatch(on, layer, &fresh.x.matrix(), &fresh.ids.matrix(), nullptr, &d);
  };
  const auto combine = [&](tw_comm on, tw_ep layer, tw_plan by) {
    return tw_combine(on, layer, by, &live.exchange.y, nullptr, &fresh.out.matrix());
  };
  const tw_plan live_plan = live.exchange.dispatched.plan.handle();
  const tw_ep_options options = Layer{}.options();
  auto info = sized<tw_comm_info>();
  tw_comm part{};
  tw_buffer new_buffer{};
  tw_window new_window{};
  tw_ep new_ep{};
  void* data = nullptr;
  const int32_t* experts = nullptr;
  int64_t count = 0;

  const std::vector<tw_status> uses = {tw_describe_comm(comm, &info),
                                       tw_barrier(comm),
                                       tw_split(comm, 0, 0, &part),
                                       tw_abort(comm),
                                       tw_check(comm),
                                       tw_reject(comm, "dispatch", TW_OUT_OF_MEMORY, "no room"),
                                       tw_alloc(comm, 8, &new_buffer, &data),
                                       tw_trim(comm),
                                       tw_window_create(comm, 8, 1, &new_window),
                                       tw_ep_create(comm, &options, &new_ep),
                                       dispatch(comm, live.ep.handle()),
                                       combine(comm, live.ep.handle(), live_plan),
                                       tw_window_data(window, nullptr, &data),
                                       tw_put(window, 0, 0, &count, 1),
                                       tw_get(window, 0, 0, &count, 1),
                                       tw_signal(window, 0, 0),
                                       tw_put_signal(window, 0, 0, &count, 1, 0),
                                       tw_wait(window, 0, 0, 0, 0, nullptr),
                                       tw_ep_local_experts(ep, &experts, &count),
                                       dispatch(live.comm.handle(), ep),
                                       combine(live.comm.handle(), ep, live_plan),
                                       combine(live.comm.handle(), live.ep.handle(), plan)};
  EXPECT_EQ(uses, std::vector(uses.size(), TW_INVALID_ARGUMENT));

  const std::vector<tw_status> releases = {tw_close(comm), tw_free({bad[1]}),
                                           tw_window_destroy(window), tw_ep_destroy(ep),
                                           tw_plan_destroy(plan)};
  EXPECT_EQ(releases, std::vector(releases.size(), bad[0] == 0 ? TW_OK : TW_INVALID_ARGUMENT));
}

TEST(Handles, ThatAreZeroOrMadeUpAreRefused) {
  run_ranks(1, [](Rank& self) {
    Everything live(self.comm);
    for (const uint64_t id : {uint64_t{0}, UINT64_MAX, noise(1), noise(2) >> 32}) {
      expect_refused({id, id, id, id, id}, live);
    }
    live.exchange.combine();
  });
}

TEST(Handles, ThatWereReleasedAreRefusedThoughOthersTookTheirPlace) {
  run_ranks(1, [](Rank& self) {
    const std::array stale = Everything(self.comm).ids();
    for (int life = 0; life < 5; ++life) {
      Everything live(self.comm);
      expect_refused(stale, live);
      live.exchange.combine();
    }
  });
}

TEST(Handles, OfAnotherKindAreRefused) {
  run_ranks(1, [](Rank& self) {
    Everything live(self.comm);
    std::array ids = live.ids();
    for (size_t turn = 1; turn < ids.size(); ++turn) {
      std::ranges::rotate(ids, ids.begin() + 1);
      expect_refused(ids, live);
    }
    live.exchange.combine();
  });
}

TEST(Handles, ThatAreStaleOrForeignOnOneRankFailCombineOnAll) {
  run_ranks(3, [](Rank& self) {
    const std::array stale = Everything(self.comm).ids();
    Everything mine(self.comm);
    const Everything foreign(self.comm);
    const ExpertParallel other_layer(mine.comm, Layer{.experts = 13}.options());
    const auto combine = [&](uint64_t ep, uint64_t plan) {
      const bool wrong = self.rank == 1;
      return tw_combine(mine.comm.handle(), {wrong ? ep : mine.ids()[3]},
                        {wrong ? plan : mine.ids()[4]}, &mine.exchange.y, nullptr,
                        &mine.exchange.out.matrix());
    };
    EXPECT_FAILS(combine(mine.ids()[3], stale[4]), TW_INVALID_ARGUMENT, "rank 1", "plan");
    EXPECT_FAILS(combine(mine.ids()[3], foreign.ids()[4]), TW_INVALID_ARGUMENT, "rank 1", "plan");
    EXPECT_FAILS(combine(stale[3], mine.ids()[4]), TW_INVALID_ARGUMENT, "rank 1");
    EXPECT_FAILS(combine(foreign.ids()[3], mine.ids()[4]), TW_INVALID_ARGUMENT, "rank 1");
    EXPECT_FAILS(combine(other_layer.handle().id, mine.ids()[4]), TW_INVALID_ARGUMENT, "rank 1");
    mine.exchange.combine();
  });
}

TEST(Handles, MayBeReleasedInAnyOrderFromAnotherThread) {
  run_ranks(2, [](Rank& self) {
    std::array order{0, 1, 2, 3, 4, 5};
    for (int life = 0; life < 40; ++life) {
      Everything all(self.comm);
      Dispatched& d = all.exchange.dispatched;
      const std::function<void()> release[] = {
          [&] { all.comm.reset(); }, [&] { all.buffer.reset(); }, [&] { all.window.reset(); },
          [&] { all.ep.reset(); },   [&] { d.plan.reset(); },     [&] { d.buffer.reset(); }};
      std::ranges::sort(order, {}, [&](int which) { return noise(life, self.rank, which); });
      for (const int which : order) {
        std::thread(release[which]).join();
        if (d.plan && d.buffer && all.ep) all.exchange.check_rows();
        if (all.buffer) *all.buffer.data<int>() = life;
      }
    }
    expect_usable(self.comm);
  });
}

TEST(Handles, AreReleasedOnceWhenThreadsRaceForThem) {
  run_ranks(1, [](Rank& self) {
    std::vector<tw_buffer> buffers(5000);
    void* data = nullptr;
    for (tw_buffer& buffer : buffers) EXPECT_OK(tw_alloc(self.comm.handle(), 8, &buffer, &data));
    std::atomic<size_t> freed = 0;
    const auto free_all = [&] {
      for (const tw_buffer buffer : buffers) freed += tw_free(buffer) == TW_OK ? 1 : 0;
    };
    std::thread rival(free_all);
    free_all();
    rival.join();
    EXPECT_EQ(freed, buffers.size());
  });
}

TEST(Pointers, ThatAreNullAreRefusedByLocalCalls) {
  run_ranks(1, [](Rank& self) {
    const Everything live(self.comm);
    const tw_comm comm = live.comm.handle();
    const tw_ep_options options = Layer{}.options();
    tw_buffer buffer{};
    tw_ep ep{};
    void* data = nullptr;
    const int32_t* experts = nullptr;
    int64_t count = 0;
    const std::vector<tw_status> statuses = {
        tw_describe_machine(nullptr),
        tw_unique_id_create(nullptr),
        tw_init(nullptr, nullptr),
        tw_describe_comm(comm, nullptr),
        tw_alloc(comm, 8, nullptr, &data),
        tw_alloc(comm, 8, &buffer, nullptr),
        tw_window_data(live.window.handle(), &buffer, nullptr),
        tw_ep_create(comm, nullptr, &ep),
        tw_ep_create(comm, &options, nullptr),
        tw_ep_local_experts(live.ep.handle(), nullptr, &count),
        tw_ep_local_experts(live.ep.handle(), &experts, nullptr),
        tw_reject(comm, nullptr, TW_INVALID_ARGUMENT, "why")};
    EXPECT_EQ(statuses, std::vector(statuses.size(), TW_INVALID_ARGUMENT));
  });
}

// `call` refuses a struct that is too small, and takes one that a later header has grown.
template <class Struct, class Call>
void expect_size_checked(const Struct& good, const Call& call) {
  struct {
    Struct known;
    uint64_t later = 0;
  } grown{good};
  for (const size_t size : {size_t{0}, sizeof(size_t), sizeof(Struct) - 8}) {
    grown.known.struct_size = size;
    EXPECT_FAILS(call(&grown.known), TW_INVALID_ARGUMENT, "struct_size");
  }
  grown.known.struct_size = sizeof(grown);
  EXPECT_OK(call(&grown.known));
  EXPECT_EQ(grown.later, 0);
}

TEST(Structs, HaveTheirSizeChecked) {
  run_ranks(1, [](Rank& self) {
    const tw_comm comm = self.comm.handle();
    expect_size_checked(tw_machine_info{}, tw_describe_machine);
    expect_size_checked(tw_comm_info{}, [&](auto* info) { return tw_describe_comm(comm, info); });
    expect_size_checked(tw_init_options{}, [](auto* options) { return STATUS_OF(init(*options)); });
    expect_size_checked(Layer{}.options(), [&](auto* options) {
      return STATUS_OF(ExpertParallel(self.comm, *options));
    });
  });
}

TEST(LastError, BelongsToItsThreadAndOutlastsSuccess) {
  run_ranks(1, [](Rank& self) {
    EXPECT_FAILS(self.comm.window(8, 7777), TW_INVALID_ARGUMENT, "7777");
    std::thread([&] {
      EXPECT_FAILS(self.comm.window(8, 8888), TW_INVALID_ARGUMENT, "8888");
    }).join();
    self.comm.barrier();
    EXPECT_PRED2(contains, tw_last_error(), "7777");
    EXPECT_EQ(tw_last_error_rank(), -1);
  });
}

TEST(Facts, NameTheVersionTheTypesAndEachSettingOnce) {
  EXPECT_EQ(tw_version(), std::to_string(TW_VERSION_MAJOR) + "." +
                              std::to_string(TW_VERSION_MINOR) + "." +
                              std::to_string(TW_VERSION_PATCH));
  EXPECT_STREQ(tw_dtype_name(TW_BFLOAT16), "bfloat16");
  EXPECT_STREQ(tw_dtype_name(TW_INT64), "int64");
  EXPECT_STREQ(tw_dtype_name(static_cast<tw_dtype>(8)), "unknown");

  std::set<std::string> names;
  for (size_t index = 0; const tw_setting* setting = tw_setting_at(index); ++index) {
    EXPECT_TRUE(names.insert(setting->name).second) << setting->name;
    EXPECT_STRNE(setting->help, "");
    EXPECT_EQ(setting->secret != 0, std::string_view(setting->name) == "TILEWIRE_TOKEN");
  }
  EXPECT_TRUE(names.contains("TILEWIRE_TIMEOUT"));
  EXPECT_EQ(tw_setting_at(SIZE_MAX), nullptr);
}

}  // namespace
}  // namespace tilewire::test
