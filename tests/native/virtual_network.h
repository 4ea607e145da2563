#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "support.h"
#include "transport/transport.h"

namespace adaptrain::test {

// The in-process transport: hosts on a switch, each with one full-duplex link, in virtual time.
class VirtualNetwork {
 public:
  static constexpr Duration kTimePerByte = std::chrono::nanoseconds(8);  // 1 Gbit/s

  // With a seed, pipes move arbitrary fractions of what they are offered, after arbitrary delays.
  explicit VirtualNetwork(std::vector<int> host_of_rank, uint64_t seed = 0);

  std::unique_ptr<Transport> connect(int rank, Duration failure_timeout);
  // Closes all of a rank's connections, as the kernel does when it dies.
  void disconnect(int rank);
  // Nothing passes between these two, not even a connection's end.
  void cut(int rank, int peer) { cuts_.insert(std::minmax(rank, peer)); }
  void mend() { cuts_.clear(); }
  // Later connections are among these ranks, and share nothing with earlier ones.
  void begin_epoch(std::vector<int> ranks);
  // Control pipes then take one frame at a time. It is called before each, and each bulk packet.
  void before_each_message(std::function<void()> action) { meddler_ = std::move(action); }

  Time now() const { return now_; }
  void advance_to(Time time) { now_ = time; }
  Time next_delivery() const;
  size_t bytes_sent_by(int host) const { return hosts_.at(host).bytes_sent; }

 private:
  struct Wire;
  class End;
  struct Host {
    Time sending_until;
    Time receiving_until;
    size_t bytes_sent = 0;
  };

  std::unique_ptr<End> open(int rank, int peer, bool bulk);
  Time schedule(int from, int to, size_t bytes);
  size_t portion(size_t bytes);
  bool is_cut(int rank, int peer) const { return cuts_.contains(std::minmax(rank, peer)); }

  std::vector<int> host_of_rank_;
  bool erratic_;
  Dice dice_;
  Time now_;
  std::map<int, Host> hosts_;
  std::vector<int> members_;
  int epoch_ = 0;
  std::map<int, int> epoch_of_rank_;
  // By sender, receiver, whether it is for bulk, and epoch.
  std::map<std::tuple<int, int, bool, int>, std::shared_ptr<Wire>> wires_;
  std::set<std::pair<int, int>> cuts_;
  std::function<void()> meddler_;
};

}  // namespace adaptrain::test
