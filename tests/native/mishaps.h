#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "simulation.h"

namespace adaptrain::test {

enum class Mishap : uint8_t { kKill, kFreeze, kPartition };

// Strikes a simulated job at chosen *boundaries*, and plays the launcher that regroups it. There is
// a boundary before each message, and before each rank's two steps of a recovery.
class Mishaps {
 public:
  static constexpr Duration kTimeout = std::chrono::seconds(1);

  struct Blow {
    Mishap mishap;
    // Among the ranks that are left. A partition cuts off the next one too, if two then remain.
    int victim;
  };

  Mishaps(Simulation& job, std::map<int, Blow> blows) : job_(job), blows_(std::move(blows)) {
    members_ = job.rank(0).engine->topology().ranks();
  }
  Mishaps(const Mishaps&) = delete;
  Mishaps& operator=(const Mishaps&) = delete;

  // Boundaries count from here.
  void begin() {
    job_.network().before_each_message([this] { pass_boundary(); });
    job_.after_each_step([this] { return oversee(); });
  }

  int boundaries() const { return boundaries_; }
  int struck() const { return struck_; }
  // The boundary at which the survivors first met, or 0.
  int first_meeting() const { return first_meeting_; }
  // How long the job may have been held up by silence.
  Duration allowance() const { return kTimeout * silences_ * 11 / 10; }
  void cease() { blows_.clear(); }

  // The dropped ranks that are not dead go on from where they were, and are turned away.
  void wake_the_dropped() {
    job_.run_until([&] { return survivors().size() == members_.size() || is_over(); });
    job_.network().mend();
    for (const int rank : sleepers_) job_.rank(rank).frozen = false;
  }

 private:
  Engine& engine(int rank) { return *job_.rank(rank).engine; }

  std::vector<int> survivors() {
    std::vector<int> ranks = members_;
    std::erase_if(ranks, [&](int rank) { return job_.dropped().contains(rank); });
    return ranks;
  }

  bool is_over() {
    return std::ranges::all_of(survivors(), [&](int rank) { return engine(rank).over(); });
  }

  void pass_boundary() {
    const auto blow = blows_.extract(boundaries_++);
    const std::vector<int> ranks = survivors();
    if (!blow || ranks.size() < 2) return;
    ++struck_;
    const auto [mishap, place] = blow.mapped();
    std::set<int> victims{ranks[place % ranks.size()]};
    if (mishap == Mishap::kPartition && ranks.size() > 3)
      victims.insert(ranks[(place + 1) % ranks.size()]);
    for (const int victim : victims) {
      job_.drop(victim);
      if (mishap == Mishap::kKill) return job_.kill(victim);
      for (int other = 0; other < job_.size(); ++other) {
        if (!victims.contains(other)) job_.network().cut(victim, other);
      }
      job_.rank(victim).frozen = mishap == Mishap::kFreeze;
      sleepers_.push_back(victim);
    }
    ++silences_;
  }

  bool oversee() {
    bool acted = false;
    for (int rank = 0; rank < job_.size(); ++rank) {
      if (job_.rank(rank).frozen) continue;
      if (engine(rank).state() == Engine::State::kStopped) job_.network().disconnect(rank);
      const std::optional<Failure> failure = engine(rank).take_failure();
      if (!failure || engine(rank).state() != Engine::State::kInterrupted) continue;
      job_.network().disconnect(rank);
      standings_[rank] = failure->standing;
      acted = true;
    }
    for (const int rank : job_.dropped()) {
      if (standings_.erase(rank) > 0) engine(rank).give_up("it was dropped.");
    }
    std::vector<int> ranks = survivors();
    std::erase_if(ranks, [&](int rank) { return engine(rank).over(); });
    if (ranks.empty() || ranks.size() > standings_.size()) return acted;
    regroup(ranks);
    return true;
  }

  void regroup(const std::vector<int>& ranks) {
    if (first_meeting_ == 0) first_meeting_ = boundaries_;
    members_ = ranks;
    const std::map<int, Standing> standings = std::exchange(standings_, {});
    const int struck_before = struck_;
    job_.network().begin_epoch(ranks);
    for (const int rank : ranks) {
      pass_boundary();
      if (!job_.dropped().contains(rank)) engine(rank).settle(standings);
    }
    for (const int rank : ranks) {
      pass_boundary();
      if (struck_ > struck_before) {
        // Its wiring fails, though that of earlier ranks has not.
        if (!job_.rank(rank).frozen) job_.network().disconnect(rank);
        standings_[rank] = {};
        continue;
      }
      job_.rank(rank).transport = job_.network().connect(rank, kTimeout);
      engine(rank).resume(*job_.rank(rank).transport);
    }
  }

  Simulation& job_;
  std::map<int, Blow> blows_;
  std::vector<int> members_;
  std::vector<int> sleepers_;
  std::map<int, Standing> standings_;
  int boundaries_ = 0;
  int first_meeting_ = 0;
  int struck_ = 0;
  int silences_ = 0;
};

}  // namespace adaptrain::test
