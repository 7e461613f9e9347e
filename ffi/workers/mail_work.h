// A captured call's share for the workers. Experts in RAM are computed at once, and each one from disk as it arrives.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "protocol/protocol.h"
#include "workers/work.h"

namespace jmo {

// A record in RAM, or on its way there from disk.
struct Arrival {
  char* record = nullptr;
  const Kind* kind = nullptr;
  std::string failure;             // of the read
  std::atomic<bool> over = false;  // Publishes the record's bytes and the failure.
};

// Keeps the record from being reused.
using Hold = std::shared_ptr<const Arrival>;

// Holds an expert's record, and starts to read it unless it is cached. It never waits, and returns null while all
// records are in use.
using Fetch = std::function<Hold(int expert)>;

class MailWork final : public ExpertWork {
 public:
  MailWork(const View& view, int lane, Fetch fetch);

  // Takes the request that is in the lane's mailbox.
  void collect();
  // Throws if a read fails, or if the pool does meanwhile.
  int next_phase(int threads) override;

 private:
  struct Awaited {
    Task task;
    int expert;
    Hold hold;
  };

  void start_reads();
  void take_arrived();

  const Board& board_;
  const Mailbox& mailbox_;
  const Fetch fetch_;
  std::vector<Awaited> awaited_;
  std::vector<Hold> in_use_;  // by `tasks`
};

}  // namespace jmo
