#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "collectives/spec.h"

namespace adaptrain {

// How far a rank had come with one set's decisions, which are counted from 1 in each epoch.
struct Progress {
  uint64_t decisions = 0;
  std::vector<uint64_t> unfinished;
};

using Standing = std::map<SetId, Progress>;

// Why an engine has lost touch with the others.
struct Failure {
  std::string reason;
  std::vector<int> silent_ranks;
  Standing standing;
};

// Carries a failure to a thread that waits for one. It outlives the engine.
class FailureNotice {
 public:
  void post(std::optional<Failure> failure) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::move(failure);
    changed_.notify_all();
  }
  void clear_standing() {
    const std::scoped_lock lock(mutex_);
    if (failure_) failure_->standing.clear();
  }
  // None will come any more.
  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

  std::optional<Failure> read(bool waits) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !waits || failure_ || is_closed_; });
    return failure_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Failure> failure_;
  bool is_closed_ = false;
};

}  // namespace adaptrain
