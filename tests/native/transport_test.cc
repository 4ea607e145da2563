// One suite for every medium.
#include <poll.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "local_cluster.h"
#include "support.h"
#include "virtual_network.h"

namespace adaptrain::test {
namespace {

constexpr Duration kFailureTimeout = std::chrono::hours(1);

struct InProcess {
  VirtualNetwork network{{0, 1}, 1};

  Time now() {
    network.advance_to(network.now() + std::chrono::microseconds(100));
    return network.now();
  }
};

template <int kSecondHost>
struct OverSockets {
  LocalCluster network{{0, kSecondHost}};

  static Time now() { return Clock::now(); }
};
using SharedMemory = OverSockets<0>;
using Tcp = OverSockets<1>;

std::vector<std::byte> pattern(size_t size, int seed) {
  std::vector<std::byte> bytes(size);
  for (size_t index = 0; index < size; ++index) {
    bytes[index] = static_cast<std::byte>((index % 251) + seed);
  }
  return bytes;
}

struct Side : Transport::Listener {
  explicit Side(std::unique_ptr<Transport> opened) : transport(std::move(opened)) {}

  void receive(int peer, const Tag& tag, size_t size, Token token) {
    buffers[token].resize(size);
    transport->receive(peer, tag, buffers[token], token);
  }

  void on_message(int /*peer*/, Bytes message) override {
    messages.emplace_back(message.begin(), message.end());
  }
  void on_sent(Token token) override { CHECK(sent.insert(token).second); }
  void on_received(Token token, const std::byte* data) override {
    CHECK(received.try_emplace(token, data, data + buffers.at(token).size()).second);
  }

  std::unique_ptr<Transport> transport;
  std::vector<std::vector<std::byte>> messages;
  std::set<Token> sent;
  std::map<Token, std::vector<std::byte>> buffers;
  std::map<Token, std::vector<std::byte>> received;
};

template <typename Medium>
struct Pair {
  void step(Side& side) {
    side.transport->poll(medium.now(), side);
    side.transport->flush();
  }

  void run_until(const std::function<bool()>& condition) {
    const Time deadline = Clock::now() + std::chrono::seconds(20);
    while (!condition()) {
      REQUIRE(Clock::now() < deadline);
      step(first);
      step(second);
    }
  }

  // What the second side throws, while only it runs.
  std::string failure() {
    for (const Time deadline = Clock::now() + std::chrono::seconds(20); Clock::now() < deadline;) {
      try {
        second.transport->prepare_to_sleep(medium.now());
        step(second);
      } catch (const JobFailure& error) {
        return error.what();
      }
    }
    return "";
  }

  Medium medium;
  Side first{medium.network.connect(0, kFailureTimeout)};
  Side second{medium.network.connect(1, kFailureTimeout)};
};

TEST_CASE_TEMPLATE("messages of any size arrive in order", Medium, InProcess, SharedMemory, Tcp) {
  Pair<Medium> pair;
  std::vector<std::vector<std::byte>> messages;
  for (const size_t size : {5, 0, 70000, 1, 1000000, 3}) {
    pair.first.transport->post(1, messages.emplace_back(pattern(size, 1)));
  }
  pair.run_until([&] { return pair.second.messages.size() == messages.size(); });
  CHECK(pair.second.messages == messages);
}

TEST_CASE_TEMPLATE("transfers match by tag, whichever side comes first", Medium, InProcess,
                   SharedMemory, Tcp) {
  Pair<Medium> pair;
  Dice dice(2);
  constexpr int kTransfers = 60;
  std::vector<std::vector<std::byte>> data;
  std::vector<int> actions;
  for (int index = 0; index < kTransfers; ++index) {
    data.push_back(
        pattern(dice.pick<size_t>({1, 8192, 8193, Transport::kMaxTransferBytes}), index));
    actions.insert(actions.end(), {2 * index, (2 * index) + 1});
  }
  dice.shuffle(actions);
  for (const int action : actions) {
    const auto index = static_cast<uint32_t>(action / 2);
    const Tag tag{index % 2, index / 2 % 2, index / 4};
    if (action % 2 == 0) {
      pair.first.transport->send(1, tag, data[index], index,
                                 index % 2 == 0 ? Store::kCached : Store::kStreamed);
    } else {
      pair.second.receive(0, tag, data[index].size(), index);
    }
    pair.step(dice.one_in(2) ? pair.first : pair.second);
  }
  pair.run_until([&] {
    return pair.second.received.size() == kTransfers && pair.first.sent.size() == kTransfers;
  });
  for (int index = 0; index < kTransfers; ++index)
    CHECK(pair.second.received[index] == data[index]);
}

TEST_CASE("transfers stay whole while shared buffers pass among three ranks") {
  constexpr int kRanks = 3;
  constexpr uint32_t kTransfers = 240;
  const LocalCluster network({0, 0, 0});
  std::vector<Side> sides;
  sides.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    sides.emplace_back(network.connect(rank, kFailureTimeout));
  }
  Dice dice(3);
  std::vector<std::vector<std::byte>> data;
  std::vector<int> receivers;
  for (uint32_t index = 0; index < kTransfers; ++index) {
    const int sender = dice.pick<int>({0, 0, 1, 2});
    const int receiver = receivers.emplace_back((sender + dice.pick<int>({1, 2})) % kRanks);
    data.push_back(pattern(9000 + index, static_cast<int>(index)));
    sides[sender].transport->send(receiver, {1, index}, data.back(), index, Store::kCached);
    sides[receiver].receive(sender, {1, index}, data.back().size(), index);
  }
  const auto waiting = [](const Side& side) { return side.received.size() < side.buffers.size(); };
  const Time deadline = Clock::now() + std::chrono::seconds(20);
  while (std::ranges::any_of(sides, waiting)) {
    REQUIRE(Clock::now() < deadline);
    // Long turns let a rank fill all its slots before another reads.
    Side& side = sides[dice.pick<int>({0, 1, 2})];
    for (int steps = dice.pick<int>({1, 2, 12}); steps > 0; --steps) {
      side.transport->poll(Clock::now(), side);
      side.transport->flush();
    }
  }
  for (uint32_t index = 0; index < kTransfers; ++index) {
    CHECK(sides[receivers[index]].received[index] == data[index]);
  }
}

TEST_CASE_TEMPLATE("a large transfer that nobody has asked for blocks nothing", Medium, InProcess,
                   SharedMemory, Tcp) {
  Pair<Medium> pair;
  const auto data = pattern(Transport::kMaxTransferBytes, 0);
  for (uint32_t slice = 0; slice <= 100; ++slice) {
    pair.first.transport->send(1, {1, slice}, data, slice, Store::kCached);
  }
  pair.second.receive(0, {1, 100}, data.size(), 7);
  pair.run_until([&] { return pair.second.received.contains(7); });
  CHECK(pair.first.sent == std::set<Token>{100});
}

TEST_CASE_TEMPLATE("a peer that dies is named", Medium, InProcess, SharedMemory, Tcp) {
  Pair<Medium> pair;
  pair.first.transport->post(1, pattern(3, 0));
  pair.run_until([&] { return pair.second.messages.size() == 1; });
  pair.medium.network.disconnect(0);
  CHECK(mentions(pair.failure(), "rank 0 (on host0) has died"));
}

TEST_CASE_TEMPLATE("an abort carries its reason", Medium, SharedMemory, Tcp) {
  Pair<Medium> pair;
  pair.first.transport->abort("rank 9 is to blame");
  pair.medium.network.disconnect(0);
  CHECK(pair.failure() == "rank 9 is to blame");
}

TEST_CASE_TEMPLATE("after goodbyes, leaving is no fault", Medium, InProcess, SharedMemory, Tcp) {
  Pair<Medium> pair;
  pair.first.transport->close();
  pair.step(pair.first);
  CHECK_FALSE(pair.first.transport->closed());
  pair.second.transport->close();
  pair.run_until([&] { return pair.first.transport->closed(); });
  pair.medium.network.disconnect(0);
  pair.run_until([&] { return pair.second.transport->closed(); });
}

TEST_CASE_TEMPLATE("a sleeper is woken by a message, and only then", Medium, SharedMemory, Tcp) {
  Pair<Medium> pair;
  pollfd sleeper{pair.second.transport->descriptor(), POLLIN, 0};
  do {
    pair.step(pair.first);
    pair.step(pair.second);
  } while (pair.second.transport->prepare_to_sleep(Clock::now()) <= Clock::now() ||
           ::poll(&sleeper, 1, 20) != 0);
  pair.first.transport->post(1, pattern(3, 0));
  pair.step(pair.first);
  CHECK(::poll(&sleeper, 1, 20000) == 1);
}

}  // namespace
}  // namespace adaptrain::test
