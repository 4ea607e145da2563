// Losses that cross other events in a job that carries on: its end, a refusal, a join, a backup.
#include "meetings.h"
#include "mishaps.h"

namespace adaptrain::test {
namespace {

Config carrying_on() {
  Config config;
  config.carries_on = true;
  config.slice_bytes = config.min_early_bytes = 64;
  config.max_doubling_bytes = config.max_fusable_bytes = 0;
  return config;
}

// Plays the scene with each of four ranks killed at each boundary in turn.
void with_each_death(const std::function<void(Simulation&)>& scene) {
  for (int victim = 0; victim < 4; ++victim) {
    for (int boundary = 0;; ++boundary) {
      CAPTURE(victim);
      CAPTURE(boundary);
      Simulation job({0, 1, 1, 2}, carrying_on(), 0, false, Mishaps::kTimeout);
      job.run_for(std::chrono::milliseconds(1));
      Mishaps mishaps(job, {{boundary, {Mishap::kKill, victim}}});
      mishaps.begin();
      scene(job);
      if (mishaps.struck() > 0) continue;
      REQUIRE(boundary > 10);
      break;
    }
  }
}

Call& add_own_bit(Simulation& job, int rank) {
  return job.submit(rank, "x", kFloatSum, filled(32, std::ldexp(1, rank)));
}

// The survivors all have the right sum, or all have an error and their input. Returns which.
bool succeeded_alike(const Simulation& job, std::map<int, Call*> calls) {
  for (const int rank : job.dropped()) calls.erase(rank);
  const Request& first = *calls.begin()->second->request;
  double sum = 15;
  for (const int lost : first.missed_by) sum -= std::ldexp(1, lost);
  for (const auto& [rank, call] : calls) {
    REQUIRE(call->request->ended);
    REQUIRE(call->error().empty() == first.error.empty());
    REQUIRE(call->request->missed_by == first.missed_by);
    REQUIRE(call->result() == filled(32, first.error.empty() ? sum : std::ldexp(1, rank)));
  }
  return first.error.empty();
}

TEST_CASE("a call that crosses the job's end ends alike on all, whenever a rank is lost") {
  std::set<bool> outcomes;
  with_each_death([&](Simulation& job) {
    std::map<int, Call*> calls;
    for (int rank = 0; rank < 4; ++rank) calls[rank] = &add_own_bit(job, rank);
    job.run_until([&] { return calls[1]->request->operation + calls[3]->request->operation > 0; });
    for (const int rank : {1, 3}) job.rank(rank).engine->leave();
    job.run_until([&] {
      bool have_stopped = true;
      for (const auto& [rank, call] : calls) {
        const Engine& engine = *job.rank(rank).engine;
        // Frameworks tell the job's end from a refusal by it.
        if (call->request->ended && !call->error().empty()) REQUIRE_FALSE(engine.goes_on());
        have_stopped &= job.dropped().contains(rank) || engine.state() == Engine::State::kStopped;
      }
      return have_stopped;
    });
    outcomes.insert(succeeded_alike(job, calls));
  });
  CHECK(outcomes.contains(true));
}

TEST_CASE("the call behind a rejected one pairs with the next, whenever a rank is lost") {
  constexpr int kCareless = 2;
  with_each_death([&](Simulation& job) {
    const auto rejected = std::make_shared<Request>();
    rejected->description = {"x", {kFloatSum, {}, "it is no tensor"}};
    job.submit(kCareless, rejected);
    std::map<int, Call*> firsts;
    std::map<int, Call*> seconds{{kCareless, &add_own_bit(job, kCareless)}};
    for (const int rank : {0, 1, 3}) firsts[rank] = &add_own_bit(job, rank);
    job.run_until([&] {
      bool all_went_on = true;
      for (const auto& [rank, first] : firsts) {
        if (seconds.contains(rank) || job.dropped().contains(rank)) continue;
        all_went_on &= first->request->ended;
        if (first->request->ended) seconds[rank] = &add_own_bit(job, rank);
      }
      return all_went_on;
    });
    job.finish();
    REQUIRE((!succeeded_alike(job, firsts) || job.dropped().contains(kCareless)));
    REQUIRE(succeeded_alike(job, seconds));
  });
}

TEST_CASE("a rank is in join() until all have confirmed its end, which a loss may undo") {
  Simulation job({0, 1, 2}, carrying_on(), 0, false, Mishaps::kTimeout);
  Mishaps mishaps(job, {});
  mishaps.begin();
  std::vector<RequestPtr> joins;
  for (int rank = 0; rank < 3; ++rank) {
    job.submit(rank, joins.emplace_back(withdrawal(Collective::kJoin)));
  }
  joins[0]->last_to_join = -1;
  job.run_until([&] { return joins[0]->last_to_join >= 0; });
  REQUIRE_FALSE(joins[0]->ended);
  // As a program does that exits on Ctrl-C.
  const RequestPtr retirement = withdrawal(Collective::kRetire);
  job.submit(0, retirement);
  job.network().cut(0, 1);
  job.drop(2);
  job.kill(2);
  job.run_for(std::chrono::milliseconds(1));
  job.network().mend();
  job.finish();
  CHECK(mentions(retirement->error, "is in join()"));
  CHECK(joins[0]->error == "");
  const Call& later = add_own_bit(job, 0);
  add_own_bit(job, 1);
  job.finish();
  CHECK(later.result() == filled(32, 3));
}

TEST_CASE("a step backs up only so much, and a rank that leaves meanwhile finishes its calls") {
  constexpr size_t kCount = 800000;
  Config config;
  config.carries_on = true;
  Simulation job({0}, config);
  for (const char* name : {"a", "b", "c"}) job.submit(0, name, kFloatSum, filled(kCount, 1));
  Engine& engine = *job.rank(0).engine;
  engine.leave();
  engine.step(job.network().now());
  size_t copied = 0;
  for (const Call& call : job.calls()) copied += call.request->memory.backed_up_bytes;
  CHECK(copied == size_t{8} << 20U);
  job.leave_and_stop(0);
  for (const Call& call : job.calls()) CHECK((call.request->ended && call.error().empty()));
}

TEST_CASE("a rank that gives up while it runs lets go of its transport, and the rest carry on") {
  Simulation job({0, 1, 1, 2}, carrying_on(), 0, false, Mishaps::kTimeout);
  Mishaps mishaps(job, {});
  mishaps.begin();
  std::map<int, Call*> calls;
  for (int rank = 0; rank < 4; ++rank) calls[rank] = &add_own_bit(job, rank);
  job.run_until([&] { return calls[1]->request->operation > 0; });
  job.drop(1);
  job.rank(1).engine->give_up("it cannot go on.");
  REQUIRE(job.rank(1).engine->state() == Engine::State::kFailed);
  job.rank(1).transport.reset();
  job.finish();
  CHECK(mentions(calls[1]->error(), "it cannot go on."));
  CHECK(succeeded_alike(job, calls));
}

}  // namespace
}  // namespace adaptrain::test
