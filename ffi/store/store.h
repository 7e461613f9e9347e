// The records off the device: in RAM, or in the checkpoint's files.
#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "store/backend.h"
#include "store/layers.h"
#include "store/stored_expert.h"
#include "workers/mail_work.h"

namespace jmo {

enum class Host : int { kAll, kOffloaded, kDisk };

struct StoreOptions {
  Host host = Host::kAll;
  bool grouped = true;  // If false, a store on disk uploads an expert tensor by tensor, and waits for each.
  Seconds timeout{30};
};

// What uploads cost the host, counted where it happens.
struct Traffic {
  std::atomic<uint64_t> copies = 0, waits = 0, wait_ns = 0;
};

// Holds one expert in host memory. It may still be on its way there.
class Loan {
 public:
  virtual ~Loan() = default;
  // Waits for it to arrive.
  virtual const char* record() = 0;
  // Queues its upload. Afterwards the loan may end, though a record that the map names must stay there until the
  // stream is done.
  virtual void upload(char* slot, Stream& stream, Traffic& traffic, Seconds limit) = 0;
};

class Store {
 public:
  virtual ~Store() = default;

  // Before seal(), from any thread.
  virtual void add(int expert, const StoredExpert& stored) = 0;
  virtual void renumber(Renumbering renumbering) = 0;
  // Ends loading: allocates the remaining records, and pins all. Returns false if the system refused to pin any.
  // `records` has a count for each size class. For a store in RAM, that is the spare records for experts that may lose
  // their slots. For one on disk it is all the records, of which the map may name `kept`; the others are for reads and
  // swaps to pass through.
  virtual bool seal(std::span<const int> records, std::span<const int> kept) = 0;

  // For the map, once the expert has no slot.
  virtual Place place(int expert) = 0;
  // Lends an expert's record, and starts to read it if it is on disk. The caller keeps `place` from being reused. If no
  // record is free for the read, this returns null or, with `waits`, blocks. Only a caller that holds no other loan may
  // wait.
  virtual std::unique_ptr<Loan> borrow(int expert, Place place, bool waits) = 0;

  // Reserves the records for the swap that starts next. Either expert may be -1, for none. If it returns false, the
  // swap must wait for others to end.
  virtual bool prepare_swap(int incoming, int outgoing) { return true; }
  // These two start the halves of a swap, on streams of their own. A failure shows in the event.
  virtual Transfer swap_in(int expert, char* slot) = 0;
  // Returns null if the store kept its copy.
  virtual std::shared_ptr<Event> write_back(int expert, const char* slot) = 0;
  // Forgets the copy of an expert that has a slot, unless the store keeps all. The memory lasts while the result does.
  virtual Memory drop(int expert) = 0;

  // After seal(): whether and where the device sees the records that captured calls may name.
  virtual std::vector<Mapping> mappings() { return {}; }

  // The rest is for a store on disk, after seal().
  // Before the pool starts: reads an expert into RAM, where place() then finds it. It blocks.
  virtual void keep(int expert) { throw Error("only a store on disk chooses what RAM keeps"); }
  // How the workers get the experts that are on disk.
  virtual Fetch fetcher() { return nullptr; }
  // See RecordCache::read_ahead.
  virtual void read_ahead(std::span<const int> experts) {}
  // Takes a score for each expert, higher for hotter.
  virtual void rank(std::span<const float> scores) {}
  // Adds to an edit the changes that put hotter experts in RAM in the place of colder ones. The colder ones' records go
  // to `unmapped`, which keeps them from being reused.
  virtual void revise(Edit& edit, std::vector<Memory>& unmapped) {}
  // Starts no more reads of its own, and returns whether all are over.
  virtual bool stop_reading() { return true; }
  // One of those that the experts are read from.
  virtual std::shared_ptr<File> file() { return nullptr; }
  virtual uint64_t bytes_read() { return 0; }
};

// `layers` outlives the store.
std::unique_ptr<Store> make_ram_store(Backend& backend, const Layers& layers, const StoreOptions& options);
std::unique_ptr<Store> make_disk_store(Backend& backend, const Layers& layers, const StoreOptions& options);

}  // namespace jmo
