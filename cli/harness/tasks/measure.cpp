#include "harness/tasks/measure.hpp"

#include <thread>

#include "harness/failure.hpp"
#include "harness/percentile.hpp"

namespace tilewire::harness::tasks {

std::vector<Score> measure(Pattern pattern, const std::vector<Entrant>& entrants,
                           const Method& method) {
  constexpr int64_t kRoundsInTurn = 10;
  constexpr int64_t kWarmupsInTurn = 3;
  Workload workload(pattern, method.tasks, method.work_ns);
  std::vector<std::vector<double>> times(entrants.size());
  uint64_t seed = 0;
  for (int64_t done = 0; done < method.rounds; done += kRoundsInTurn) {
    for (size_t i = 0; i < entrants.size(); ++i) {
      Contender& contender = *entrants[i].contender;
      std::this_thread::sleep_for(method.pause);
      contender.enter(workload);
      const int64_t rounds = std::min(kRoundsInTurn, method.rounds - done);
      for (int64_t round = -kWarmupsInTurn; round < rounds; ++round) {
        workload.reset(++seed);
        const auto start = std::chrono::steady_clock::now();
        contender.run(workload);
        const std::chrono::duration<double, std::nano> took =
            std::chrono::steady_clock::now() - start;
        if (!workload.is_right()) {
          fail("{} gave a wrong result for the {}", entrants[i].name, name_of(pattern));
        }
        if (round >= 0) times[i].push_back(took.count() / static_cast<double>(method.tasks));
      }
      contender.leave();
    }
  }
  std::vector<Score> scores;
  scores.reserve(times.size());
  for (const auto& own : times) scores.push_back({percentile(own, 50), percentile(own, 99)});
  return scores;
}

}  // namespace tilewire::harness::tasks
