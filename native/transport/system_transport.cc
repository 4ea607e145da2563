#include "transport/system_transport.h"

#include <sys/epoll.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include "common/descriptor.h"
#include "transport/link_transport.h"
#include "transport/shared_memory_link.h"
#include "transport/socket_pipe.h"
#include "transport/stream_lane.h"

namespace adaptrain {
namespace {

class SystemWatcher : public Watcher {
 public:
  SystemWatcher(std::shared_ptr<const shm::Segment> segment, size_t own_index)
      : segment_(std::move(segment)), own_index_(own_index) {}

  Link add_neighbour(int rank, size_t index, int socket) {
    if (!outbox_) outbox_.emplace(*segment_, own_index_);
    shm::Neighbour& neighbour =
        neighbours_.emplace_back(*segment_, *outbox_, own_index_, index, socket);
    watch(neighbour.doorbell(), EPOLLIN);
    return neighbour.make_link(rank);
  }

  Link add_remote(int rank, int control_socket, int data_socket) {
    has_remotes_ = true;

    auto control = std::make_unique<SocketPipe>(control_socket);
    auto data = std::make_unique<SocketPipe>(data_socket);
    watch(*control, EPOLLIN | EPOLLOUT);
    watch(*data, EPOLLIN | EPOLLOUT);
    return {rank, std::move(control), std::make_unique<StreamLane>(std::move(data))};
  }

  void refresh(bool thorough) override {
    const bool was_armed = std::exchange(armed_, false);
    if (was_armed) set_wakefulness(shm::Wakefulness::kAwake);
    if (events_.empty() || !(thorough || was_armed || has_remotes_)) return;
    const int count =
        ::epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()), 0);
    for (const epoll_event& event : std::span(events_).first(std::max(count, 0))) {
      static_cast<SocketPipe*>(event.data.ptr)->note_events(event.events);
    }
  }

  bool arm(bool wants_room) override {
    armed_ = true;
    set_wakefulness(wants_room ? shm::Wakefulness::kAsleepWantingRoom : shm::Wakefulness::kAsleep);
    return std::ranges::none_of(neighbours_, &shm::Neighbour::has_work);
  }

  int descriptor() const override { return epoll_.get(); }

 private:
  void watch(SocketPipe& pipe, uint32_t events) {
    epoll_event event{.events = events | EPOLLRDHUP | EPOLLET, .data = {.ptr = &pipe}};
    checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, pipe.socket(), &event), "epoll_ctl");
    events_.emplace_back();
  }

  void set_wakefulness(shm::Wakefulness wakefulness) {
    if (segment_) segment_->area(own_index_).wakefulness.store(wakefulness);
  }

  Descriptor epoll_{::epoll_create1(EPOLL_CLOEXEC), "epoll_create1"};
  std::vector<epoll_event> events_;
  std::shared_ptr<const shm::Segment> segment_;
  size_t own_index_;
  std::optional<shm::Outbox> outbox_;
  std::deque<shm::Neighbour> neighbours_;
  bool has_remotes_ = false;
  bool armed_ = false;
};

}  // namespace

std::unique_ptr<Transport> make_system_transport(const Topology& topology,
                                                 const Connections& connections,
                                                 Duration failure_timeout) {
  std::vector<int> local_ranks = topology.ranks_on_host(topology.host_of(topology.rank()));
  std::erase_if(local_ranks, [&](int rank) { return !topology.includes(rank); });
  const auto index_of = [&](int rank) {
    return static_cast<size_t>(std::ranges::find(local_ranks, rank) - local_ranks.begin());
  };
  auto watcher = std::make_unique<SystemWatcher>(connections.segment, index_of(topology.rank()));
  std::vector<Link> links;
  links.reserve(connections.local_sockets.size() + connections.remote_sockets.size());
  for (const auto& [rank, socket] : connections.local_sockets) {
    links.push_back(watcher->add_neighbour(rank, index_of(rank), socket));
  }
  for (const auto& [rank, sockets] : connections.remote_sockets) {
    links.push_back(watcher->add_remote(rank, sockets.first, sockets.second));
  }
  return std::make_unique<LinkTransport>(topology, std::move(watcher), std::move(links),
                                         failure_timeout, connections.mpi);
}

}  // namespace adaptrain
