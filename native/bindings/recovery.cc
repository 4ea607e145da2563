#include "bindings/recovery.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "engine/pulse.h"

namespace nb = nanobind;

namespace adaptrain {
namespace {

// A standing as JSON can carry it.
using PlainStanding = std::vector<std::tuple<SetId, uint64_t, std::vector<uint64_t>>>;

nb::object failure_of(Session& session, bool waits) {
  const std::optional<Failure> failure = session.failure(waits);
  if (!failure) return nb::none();
  PlainStanding standing;
  for (const auto& [set, progress] : failure->standing) {
    standing.emplace_back(set, progress.decisions, progress.unfinished);
  }
  return nb::make_tuple(failure->reason, failure->silent_ranks, standing);
}

void settle(Session& session, const std::map<int, PlainStanding>& standings) {
  std::map<int, Standing> survivors;
  for (const auto& [rank, plain] : standings) {
    Standing& standing = survivors[rank];
    for (const auto& [set, decisions, unfinished] : plain) standing[set] = {decisions, unfinished};
  }
  session.settle(std::move(survivors));
}

class StoppablePulse {
 public:
  StoppablePulse(int socket, double seconds)
      : pulse_(std::make_unique<Pulse>(socket, from_seconds(seconds))) {}

  void stop() { pulse_.reset(); }
  // A forked child has no such thread to join.
  void forget() { std::ignore = pulse_.release(); }

 private:
  std::unique_ptr<Pulse> pulse_;
};

}  // namespace

void define_recovery(const nb::module_& module, nb::class_<Session>& session_class) {
  nb::class_<StoppablePulse>(module, "Pulse")
      .def(nb::init<int, double>())
      .def("stop", &StoppablePulse::stop)
      .def("forget", &StoppablePulse::forget);
  session_class.def("failure", [](Session& session) { return failure_of(session, false); })
      .def("await_failure", [](Session& session) { return failure_of(session, true); })
      .def("settle", settle)
      .def("give_up", &Session::give_up)
      .def("missed_by", &Session::missed_by)
      .def_prop_ro("live_ranks", &Session::live_ranks);
}

}  // namespace adaptrain
