#include "engine/engine.h"

#include <algorithm>
#include <exception>
#include <iterator>
#include <utility>

#include "engine/complaints.h"

namespace adaptrain {

Engine::Engine(Topology topology, Config config, Transport& transport, Device& device)
    : job_(std::move(topology)),
      config_(std::move(config)),
      device_(device),
      absences_(job_.rank(), device),
      live_ranks_(job_.ranks()),
      epoch_(std::make_unique<Epoch>(*this, transport)) {}

void Engine::declare(Declaration declaration) {
  known_sets_.try_emplace(declaration.set, declaration.ranks);
  if (state_ != State::kRunning) return;
  epoch_->sets.add(declaration);
  epoch_->post_office.send_upward(std::move(declaration));
}

void Engine::run(Errand errand, Time now) {
  if (epoch_) return epoch_->coordinator.value().run(std::move(errand), now);
  if (auto* const audit = std::get_if<Audit>(&errand)) {
    Accounts none;
    none.is_last = true;
    audit->accounts.set_value(std::move(none));
  }
}

void Engine::submit(RequestPtr request) {
  const Treatment& treatment = request->spec().treatment;
  if (join_ || is_reuniting_) {
    request->error = title_of(request->description, unnamed_calls_[treatment.set] + 1) +
                     ": this rank is in join(), and can make no call until all ranks have joined.";
    return end(std::move(request));
  }
  if (withdraws(treatment.collective) && goes_on()) {
    join_order_ = Joined::kJustNow;
    join_ = std::move(request);
    absences_.forget();
    return fail_those_behind_rejected();
  }
  if (request->description.name.empty()) request->sequence = ++unnamed_calls_[treatment.set];
  enqueue(std::move(request));
}

void Engine::enqueue(RequestPtr request) {
  const auto& [name, spec] = request->description;
  // Even after the job has ended: the others may have finished before this rank caught up.
  if (absences_.take_if_claim(request)) return;
  if (!goes_on()) {
    set_cut_short(*request);
    return end(std::move(request));
  }
  if (!behind_rejected_.empty()) {
    const auto queue = behind_rejected_.find({spec.treatment.set, name});
    if (queue != behind_rejected_.end()) return queue->second.push_back(std::move(request));
  }
  if (!name.empty() && !spec.rejection.empty()) behind_rejected_[{spec.treatment.set, name}];
  awaiting_input_.push_back(std::move(request));
}

// They would wait for a refusal that may in turn wait for this rank to join.
void Engine::fail_those_behind_rejected() {
  for (auto& [name, queue] : behind_rejected_) {
    for (RequestPtr& request : std::exchange(queue, {})) {
      request->error = title_of(request->description, 0) +
                       ": this rank joined before the others had answered its invalid call of "
                       "the same name.";
      end(std::move(request));
    }
  }
}

void Engine::leave() {
  is_leaving_ = true;
  if (state_ != State::kRunning) return;
  // Copies are left to `step`, which survives a lack of memory for them.
  if (config_.carries_on) return;
  announce_ready_inputs();
  announce_leave();
}

bool Engine::step(Time now) {
  if (over() || !epoch_)
    return absences_.deliver(ended_) || (is_aborting() && epoch_->transport.flush());
  now_ = now;
  try {
    if (!advance(now)) return false;
    if (over() && epoch_->coordinator) epoch_->coordinator->close(now);
  } catch (const JobFailure& failure) {
    config_.carries_on ? interrupt(failure.what()) : fail(failure.what());
  } catch (const std::exception& error) {
    fail(topology().describe(topology().rank()) + " has failed: " + error.what());
  }
  return true;
}

bool Engine::advance(Time now) {
  bool progressed = announce_ready_inputs();
  progressed |= announce_join();
  progressed |= is_leaving_ && announce_leave();
  progressed |= epoch_->transport.poll(now, *this);
  progressed |= epoch_->prober.has_news() && probe(now);
  progressed |= negotiate(now);
  // Other ranks should not wait for a decision while this one does arithmetic.
  progressed |= epoch_->transport.flush();
  if (epoch_->executor.advance(*this)) {
    epoch_->transport.flush();
    progressed = true;
  }
  progressed |= absences_.deliver(ended_);
  progressed |= reunion_in_escrow_ != 0 && finish_reunion();
  if (state_ == State::kStopping && decided_.empty() && escrow_.size() == 0) {
    epoch_->transport.close();
    progressed |= epoch_->transport.flush();
    if (epoch_->transport.closed()) state_ = State::kStopped;
  }
  return progressed || over();
}

bool Engine::announce_ready_inputs() {
  // For all requests together, so that heartbeats go on meanwhile.
  constexpr size_t kMostCopiedAtOnce = size_t{8} << 20U;
  is_backing_up_ = false;
  const size_t before = awaiting_input_.size();
  if (before == 0) return false;
  size_t room = kMostCopiedAtOnce;
  for (RequestPtr& request : awaiting_input_) {
    if (!device_.finished(request->input_ready) || absences_.holds_up(*request)) continue;
    if (config_.carries_on && !request->back_up(topology().rank(), device_, room)) {
      is_backing_up_ = true;
    } else {
      announce(std::exchange(request, nullptr));
    }
  }
  std::erase(awaiting_input_, nullptr);
  return is_backing_up_ || awaiting_input_.size() < before;
}

void Engine::announce(RequestPtr request) {
  std::shared_ptr<const Description> description(request, &request->description);
  const int rank = topology().rank();
  Arrival arrival{
      ++last_ticket_, rank, {request->sequence, std::move(description)}, request->extents};
  // A stand-in has no splits, and its rank may not know the set yet.
  if (const SetId set = request->spec().treatment.set; epoch_number_ > 0 && !request->stands_in) {
    arrival.extents = request->extents_among(members_of(set), epoch_->sets.at(set));
  }
  arrival.last_rank = rank;
  if (request->left_out) arrival.left_out.push_back(rank);
  epoch_->post_office.send_upward(std::move(arrival));
  if (request->spec().treatment.standby) ++standing_by_;
  negotiating_.emplace(last_ticket_, std::move(request));
}

// After all of this rank's own requests, or it would be summoned for them too.
bool Engine::announce_join() {
  if (!join_ || join_announced_ || !awaiting_input_.empty()) return false;
  epoch_->post_office.send_upward(Joined{topology().rank(), retires(), join_order_});
  join_announced_ = true;
  return true;
}

// After the requests that are ready, so that those which all ranks have made still finish.
bool Engine::announce_leave() {
  if (leave_announced_ || is_backing_up_ || state_ != State::kRunning) return false;
  epoch_->post_office.send_upward(Leave{topology().rank()});
  leave_announced_ = true;
  return true;
}

bool Engine::probe(Time now) {
  for (const Finding& finding : epoch_->prober.advance(now))
    epoch_->post_office.send_upward(finding);
  return true;
}

bool Engine::negotiate(Time now) {
  bool progressed = false;
  if (epoch_->relay && state_ == State::kRunning) epoch_->relay->report_holdups(now);
  while (true) {
    for (; epoch_->post_office.has_mail(); epoch_->post_office.discard_oldest()) {
      deliver(epoch_->post_office.oldest(), now);
      progressed = true;
    }
    if (!epoch_->coordinator || !epoch_->coordinator->decide(now)) return progressed;
    progressed = true;
  }
}

void Engine::deliver(Envelope& envelope, Time now) {
  if (const auto* receipt = std::get_if<Receipt>(&envelope.message)) return on(*receipt);
  // Reports that crossed the decision to stop have nobody left to act on them.
  if (state_ != State::kRunning) return;
  if (envelope.addressee == Role::kCoordinator) {
    return epoch_->coordinator.value().handle(envelope.message, now);
  }
  if (envelope.addressee == Role::kRelay) {
    return epoch_->relay.value().handle(envelope.message, now);
  }
  const Handlers handlers{
      [&](Introduction& introduction) {
        known_sets_.try_emplace(introduction.declaration.set, introduction.declaration.ranks);
        epoch_->sets.add(introduction.declaration);
      },
      [&](Release& release) { on(std::move(release)); },
      [&](Commit& commit) { on(std::move(commit)); },
      [&](Refusal& refusal) { on(refusal); },
      [&](Summons& summons) { on(summons); },
      [&](Excusal& excusal) { on(excusal); },
      [&](Adoption& adoption) { epoch_->strategies.adopt(std::move(adoption)); },
      [&](Probe& probe) { epoch_->prober.start(probe, now); },
      [&](Reunion& reunion) { on(reunion); },
      [&](Stop& stop) { on(stop); },
      [](auto&) { throw std::logic_error("A rank was sent a report."); },
  };
  std::visit(handlers, envelope.message);
}

void Engine::on(Release release) {
  const Treatment& treatment = release.treatment;
  tensors_.clear();
  if (release.ticket == kNoTicket) {
    tensors_.push_back({.count = release.count, .type = treatment.type});
  } else {
    negotiating_.at(release.ticket)->append_tensors(tensors_);
    std::erase_if(tensors_, [&](const Tensor& tensor) { return tensor.type != treatment.type; });
  }
  started_early_[release.operation] = {treatment.set, release.ticket};
  const Topology& set = epoch_->sets.at(treatment.set);
  epoch_->executor.start_early(release.operation, {set, treatment, tensors_},
                               epoch_->strategies.arrange(release.strategy, treatment.set, set),
                               release.first, release.end, std::move(release.route));
}

void Engine::on(Commit commit) {
  started_early_.erase(commit.operation);
  Decided& decided = decided_[commit.operation];
  decided.requests.reserve(commit.tickets.size());
  for (const Ticket ticket : commit.tickets) decided.requests.push_back(take_negotiating(ticket));
  Request& first = *decided.requests.at(0);
  const Treatment& treatment = first.spec().treatment;
  const Topology& set = epoch_->sets.at(treatment.set);
  decided.set = treatment.set;
  decided.committed = true;
  put_in_escrow(decided);
  const std::span<const int> members = members_of(treatment.set);
  std::vector<int> lost;
  if (epoch_number_ > 0)
    std::ranges::set_difference(members, set.ranks(), std::back_inserter(lost));
  // Only requests that are never fused have outputs to prepare.
  first.prepare_outputs(members, set, std::move(commit.rows), device_);
  tensors_.clear();
  for (const RequestPtr& request : decided.requests) {
    request->operation = commit.operation;
    request->missed_by = lost;
    request->append_tensors(tensors_);
    if (!request->stands_in) last_own_operation_ = std::max(last_own_operation_, commit.operation);
  }
  auto arrangement = epoch_->strategies.arrange(commit.plan.strategy, treatment.set, set);
  epoch_->executor.commit(commit.operation,
                          {set, treatment, tensors_, members, first.rows, first.extents},
                          std::move(arrangement), std::move(commit.plan));
}

void Engine::on(const Refusal& refusal) {
  started_early_.erase(refusal.operation);
  Decided& decided = decided_[refusal.operation];
  Request& request = *decided.requests.emplace_back(take_negotiating(refusal.ticket));
  decided.set = request.spec().treatment.set;
  request.error = refusal.reason;
  epoch_->executor.abandon(refusal.operation);
  put_in_escrow(decided);
}

void Engine::on(const Summons& summons) {
  if (!join_) throw std::logic_error("The coordinator summoned a rank that has not joined.");
  // Otherwise the caller may be lost before all have been summoned.
  if (!config_.carries_on) count_unnamed_call(*summons.call.description, summons.call.sequence);
  announce(make_stand_in(summons.call, retires()));
}

void Engine::count_unnamed_call(const Description& description, uint64_t sequence) {
  if (!description.name.empty()) return;
  uint64_t& unnamed_calls = unnamed_calls_[description.spec.treatment.set];
  unnamed_calls = std::max(unnamed_calls, sequence);
}

// The rank's own call may have crossed the offer. If so it is undecided, since the commit follows.
void Engine::on(const Excusal& excusal) {
  const CallKey key = excusal.call.key();
  const auto is_that_call = [&](const RequestPtr& request) { return request->key() == key; };
  if (join_ || std::ranges::any_of(awaiting_input_, is_that_call) ||
      std::ranges::any_of(negotiating_, is_that_call,
                          &std::pair<const Ticket, RequestPtr>::second)) {
    return;
  }
  if (RequestPtr stand_in = absences_.stand_in_for(excusal)) announce(std::move(stand_in));
}

void Engine::on(const Reunion& reunion) {
  if (!join_) throw std::logic_error("The coordinator ended a join that was never begun.");
  join_->last_to_join = reunion.last_rank;
  join_announced_ = false;
  if (!config_.carries_on) return end(std::exchange(join_, nullptr));
  is_reuniting_ = true;
  reunion_in_escrow_ =
      escrow_.open(kGlobalSet, epoch_->sets.job(), {std::exchange(join_, nullptr)});
}

// Last, since a call that had to be made again would need the ranks to have joined still.
bool Engine::finish_reunion() {
  if (escrow_.size() > 1) return false;
  escrow_.finish(kGlobalSet, std::exchange(reunion_in_escrow_, 0), epoch_->post_office);
  return true;
}

void Engine::put_in_escrow(Decided& decided) {
  if (!config_.carries_on) return;
  decided.number_in_escrow =
      escrow_.open(decided.set, epoch_->sets.at(decided.set), decided.requests);
}

void Engine::on(const Receipt& receipt) {
  for (RequestPtr& request : escrow_.on(receipt, epoch_->post_office)) {
    release(std::move(request));
  }
}

void Engine::on(const Stop& stop) {
  state_ = State::kStopping;
  end_reason_ = stop.reason;
  for (const auto& [operation, started] : std::exchange(started_early_, {})) {
    Decided& decided = decided_[operation];
    decided.set = started.set;
    if (started.ticket != kNoTicket) {
      set_cut_short(*decided.requests.emplace_back(take_negotiating(started.ticket)));
    }
    epoch_->executor.abandon(operation);
  }
  cut_short_unstarted();
}

RequestPtr Engine::take_negotiating(Ticket ticket) {
  const auto taken = negotiating_.extract(ticket);
  if (!taken) throw std::logic_error("The coordinator decided on a request that was never made.");
  if (taken.mapped()->spec().treatment.standby) --standing_by_;
  return std::move(taken.mapped());
}

// Ends a request that was decided.
void Engine::release(RequestPtr request) {
  const auto& [name, spec] = request->description;
  if (request->stands_in && !request->left_out) {
    return count_unnamed_call(request->description, request->sequence);
  }
  if (withdraws(spec.treatment.collective)) is_reuniting_ = false;
  request->drop_backups();
  std::vector<RequestPtr> behind;
  if (!spec.rejection.empty()) {
    if (const auto queue = behind_rejected_.extract({spec.treatment.set, name}))
      behind.swap(queue.mapped());
  }
  end(std::move(request));
  for (RequestPtr& next : behind) enqueue(std::move(next));
}

void Engine::end(RequestPtr request) {
  if (!request->stands_in) {
    ended_.push_back(std::move(request));
  } else if (request->left_out) {
    absences_.on_ended(*request);
  }
}

void Engine::set_cut_short(Request& request) const {
  request.error =
      title_of(request.description, request.sequence) + " cannot finish: " + end_reason_;
}

void Engine::cut_short_unstarted() {
  for (auto& [ticket, request] : negotiating_) awaiting_input_.push_back(std::move(request));
  negotiating_.clear();
  standing_by_ = 0;
  for (const auto& [name, queue] : std::exchange(behind_rejected_, {})) {
    awaiting_input_.insert(awaiting_input_.end(), queue.begin(), queue.end());
  }
  if (join_) awaiting_input_.push_back(std::exchange(join_, nullptr));
  for (RequestPtr& request : std::exchange(awaiting_input_, {})) {
    set_cut_short(*request);
    end(std::move(request));
  }
}

void Engine::on_carry_delivered() {
  if (state_ == State::kRunning) epoch_->post_office.send_upward(Delivery{});
}

void Engine::on_operation_ended(OperationId operation) {
  const auto ended = decided_.extract(operation);
  Decided& decided = ended.mapped();
  const Topology& set = epoch_->sets.at(decided.set);
  if (decided.number_in_escrow != 0) {
    escrow_.finish(decided.set, decided.number_in_escrow, epoch_->post_office);
  } else {
    for (RequestPtr& request : decided.requests) release(std::move(request));
  }
  if (set.ranks().front() != topology().rank()) return;
  const Completion completion{operation, decided.set, decided.committed};
  if (epoch_->coordinator) return epoch_->coordinator->on(completion, now_);
  if (state_ == State::kRunning) epoch_->post_office.send_upward(completion);
}

Time Engine::prepare_to_sleep(Time now) {
  constexpr Duration kAbortRetryInterval = std::chrono::milliseconds(10);
  constexpr Duration kDevicePollInterval = std::chrono::microseconds(50);
  if (over() || !epoch_) {
    if (absences_.has_news()) return now + kDevicePollInterval;
    return is_aborting() && epoch_->transport.busy() ? now + kAbortRetryInterval : kNever;
  }
  Time wake = epoch_->transport.prepare_to_sleep(now);
  if (epoch_->coordinator) wake = std::min(wake, epoch_->coordinator->next_decision());
  if (epoch_->relay && state_ == State::kRunning)
    wake = std::min(wake, epoch_->relay->next_holdup_report());
  if (!awaiting_input_.empty() || epoch_->executor.runner().waits_for_device() ||
      absences_.has_news()) {
    wake = std::min(wake, now + kDevicePollInterval);
  }
  return wake;
}

bool Engine::busy() const {
  return !over() && epoch_ &&
         (state_ == State::kStopping || !awaiting_input_.empty() ||
          negotiating_.size() > standing_by_ || escrow_.size() > 0 ||
          epoch_->executor.has_running_slices() || epoch_->post_office.has_mail() ||
          epoch_->transport.busy() || epoch_->prober.busy() || absences_.has_news());
}

}  // namespace adaptrain
