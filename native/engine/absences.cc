#include "engine/absences.h"

#include <algorithm>

#include "engine/complaints.h"

namespace adaptrain {

RequestPtr Absences::stand_in_for(const Excusal& excusal) {
  const CallId& call = excusal.call;
  Series& series = series_[{call.set(), call.description->name}];
  const Spec& spec = call.spec();
  if (std::cmp_greater_equal(series.missed_in_a_row, spec.treatment.max_lag)) return nullptr;
  ++series.missed_in_a_row;
  RequestPtr stand_in = make_stand_in(call, false);
  stand_in->left_out = true;
  for (size_t tensor = 0; tensor < spec.tensors(); ++tensor) {
    stand_in->allocate_output(tensor, 1, device_);
  }
  series.unclaimed.push_back({stand_in, excusal.first_caller});
  return stand_in;
}

bool Absences::take_if_claim(const RequestPtr& request) {
  if (series_.empty()) return false;
  const auto series = series_.find({request->spec().treatment.set, request->description.name});
  if (series == series_.end()) return false;
  std::deque<Absence>& unclaimed = series->second.unclaimed;
  if (unclaimed.empty()) {
    // An invalid call brings no gradient.
    if (request->spec().rejection.empty()) series_.erase(series);
    return false;
  }
  claimed_.push_back({std::move(unclaimed.front()), request});
  unclaimed.pop_front();
  has_news_ = true;
  return true;
}

bool Absences::holds_up(const Request& request) const {
  return !request.stands_in && std::ranges::any_of(claimed_, [&](const Claimed& claimed) {
    return !claimed.stand_in->ended && claimed.stand_in->key() == request.key();
  });
}

bool Absences::deliver_news(std::vector<RequestPtr>& ended) {
  has_news_ = false;
  const size_t before = claimed_.size();
  for (Claimed& claimed : claimed_) {
    if (!claimed.stand_in->ended) continue;
    if (!std::exchange(claimed.is_answered, true)) answer(claimed);
    if (device_.finished(claimed.copied)) {
      ended.push_back(std::exchange(claimed.request, nullptr));
    } else {
      has_news_ = true;
    }
  }
  std::erase_if(claimed_, [](const Claimed& claimed) { return !claimed.request; });
  return claimed_.size() < before;
}

void Absences::answer(Claimed& claimed) {
  Request& request = *claimed.request;
  Request& stand_in = *claimed.stand_in;
  request.left_out = true;
  request.operation = stand_in.operation;
  request.missed_by = stand_in.missed_by;
  request.error = stand_in.error;
  if (request.error.empty() && request.spec() != stand_in.spec()) {
    const CallId call{0, std::make_shared<Description>(request.description)};
    request.error =
        explain_mismatch(call, {{rank_, request.spec()}, {claimed.first_caller, stand_in.spec()}}) +
        " The call went on without rank " + std::to_string(rank_) + ".";
  }
  // Until then the device may still be writing the caller's memory.
  claimed.copied = request.input_ready;
  if (!request.error.empty()) return;
  for (size_t tensor = 0; tensor < request.spec().tensors(); ++tensor) {
    const Memory& kept = stand_in.memory_of(tensor);
    if (kept.output_bytes == 0) continue;
    claimed.copied =
        device_.convert({.from = DataType::kUint8, .to = DataType::kUint8},
                        request.memory_of(tensor).output, kept.output, kept.output_bytes);
  }
}

}  // namespace adaptrain
