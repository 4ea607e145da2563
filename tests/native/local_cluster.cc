#include "local_cluster.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <utility>

#include "common/descriptor.h"
#include "support.h"

namespace adaptrain::test {
namespace {

std::array<int, 2> unix_pair() {
  std::array<int, 2> ends{};
  checked(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), "socketpair");
  return ends;
}

std::array<int, 2> tcp_pair() {
  const Descriptor listener(::socket(AF_INET, SOCK_STREAM, 0), "socket");
  sockaddr_in loopback{};
  loopback.sin_family = AF_INET;
  loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t length = sizeof(loopback);
  checked(::bind(listener.get(), address, length), "bind");
  checked(::listen(listener.get(), 1), "listen");
  checked(::getsockname(listener.get(), address, &length), "getsockname");
  const int caller = checked(::socket(AF_INET, SOCK_STREAM, 0), "socket");
  checked(::connect(caller, address, length), "connect");
  const std::array ends{caller, checked(::accept(listener.get(), nullptr, nullptr), "accept")};
  const int on = 1;
  for (const int end : ends) ::setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return ends;
}

}  // namespace

LocalCluster::LocalCluster(std::vector<int> host_of_rank, const std::vector<int>& lost)
    : host_of_rank_(std::move(host_of_rank)), connections_(host_of_rank_.size()) {
  const Topology topology = topology_of(0, host_of_rank_);
  const auto is_lost = [&](int rank) { return std::ranges::count(lost, rank) > 0; };
  members_ = topology.ranks();
  std::erase_if(members_, is_lost);
  for (int host = 0; host < topology.hosts(); ++host) {
    std::vector<int> ranks = topology.ranks_on_host(host);
    std::erase_if(ranks, is_lost);
    if (ranks.empty()) continue;
    // One mapping for all, so that the thread sanitizer sees one address for each byte.
    const Descriptor memory(::memfd_create("test", 0), "memfd_create");
    const auto segment = std::make_shared<shm::Segment>(memory.get(), ranks.size());
    for (const int rank : ranks) connections_[rank].segment = segment;
  }
  for (int high = 0; high < topology.size(); ++high) {
    for (int low = 0; low < high; ++low) {
      if (is_lost(low) || is_lost(high)) continue;
      if (topology.host_of(low) == topology.host_of(high)) {
        const auto ends = unix_pair();
        connections_[low].local_sockets[high] = ends[0];
        connections_[high].local_sockets[low] = ends[1];
      } else {
        const auto control = tcp_pair();
        const auto data = tcp_pair();
        connections_[low].remote_sockets[high] = {control[0], data[0]};
        connections_[high].remote_sockets[low] = {control[1], data[1]};
      }
    }
  }
}

LocalCluster::~LocalCluster() {
  for (size_t rank = 0; rank < connections_.size(); ++rank) {
    for (const int socket : sockets_of(static_cast<int>(rank))) ::close(socket);
  }
}

std::unique_ptr<Transport> LocalCluster::connect(int rank, Duration failure_timeout) const {
  return make_system_transport(topology_of(rank, host_of_rank_).subset(members_),
                               connections_[rank], failure_timeout);
}

void LocalCluster::disconnect(int rank) const {
  for (const int socket : sockets_of(rank)) ::shutdown(socket, SHUT_RDWR);
}

std::vector<int> LocalCluster::sockets_of(int rank) const {
  std::vector<int> sockets;
  for (const auto& [peer, socket] : connections_[rank].local_sockets) sockets.push_back(socket);
  for (const auto& [peer, pair] : connections_[rank].remote_sockets) {
    sockets.insert(sockets.end(), {pair.first, pair.second});
  }
  return sockets;
}

}  // namespace adaptrain::test
