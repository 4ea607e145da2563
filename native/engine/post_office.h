#pragma once

#include <deque>
#include <unordered_map>
#include <utility>

#include "common/topology.h"
#include "engine/codec.h"
#include "engine/messages.h"
#include "transport/transport.h"

namespace adaptrain {

// Sends and collects one rank's negotiation messages. Those to itself are never encoded.
class PostOffice : public Mailer {
 public:
  PostOffice(const Topology& topology, Transport& transport, size_t cache_capacity)
      : topology_(topology), transport_(transport), cache_capacity_(cache_capacity) {}

  void send(int rank, Role role, Message&& message) override {
    if (rank == topology_.rank()) {
      inbox_.emplace_back(role, std::move(message));
    } else {
      transport_.post(rank, codec_for(rank).encode(role, message));
    }
  }

  void send_to_site_of(int rank, Message&& message) override {
    const int site = topology_.site_of(rank);
    const Role role = topology_.weight(site) > 1 ? Role::kRelay : Role::kMember;
    send(topology_.leader(site), role, std::move(message));
  }

  void send_upward(Message&& message) {
    if (topology_.weight(topology_.site()) > 1) {
      send(topology_.leader(topology_.site()), Role::kRelay, std::move(message));
    } else {
      send(coordinator_of(topology_), Role::kCoordinator, std::move(message));
    }
  }

  void accept(int sender, Bytes bytes) { inbox_.push_back(codec_for(sender).decode(bytes)); }

  bool has_mail() const { return !inbox_.empty(); }
  // The envelope stays where it is, whatever is sent meanwhile.
  Envelope& oldest() { return inbox_.front(); }
  void discard_oldest() { inbox_.pop_front(); }

 private:
  Codec& codec_for(int rank) { return codecs_.try_emplace(rank, cache_capacity_).first->second; }

  const Topology& topology_;
  Transport& transport_;
  size_t cache_capacity_;
  std::unordered_map<int, Codec> codecs_;
  std::deque<Envelope> inbox_;
};

}  // namespace adaptrain
