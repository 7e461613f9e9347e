// The records off the device: in RAM, or in the checkpoint's files.
#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "formats/packing.h"
#include "store/backend.h"
#include "store/layers.h"

namespace jmo {

enum class Host : int { kAll, kOffloaded, kDisk };

struct StoreOptions {
  Host host = Host::kAll;
  bool grouped = true;  // whether an expert's three copies from disk share one wait
  Seconds timeout{30};
};

// What uploads cost the host, counted where it happens.
struct Traffic {
  std::atomic<uint64_t> copies = 0, waits = 0, wait_ns = 0;
};

// Background work between two events.
struct Transfer {
  std::shared_ptr<Event> begun, done;
};

// Holds one expert in host memory. It may still be on its way there.
class Loan {
 public:
  virtual ~Loan() = default;
  // Waits for the part to arrive.
  virtual const char* part(int part) = 0;
  // Queues its upload. Afterwards the loan may end, though a record in RAM must stay mapped until the stream is done.
  // If this throws before `limit`, nothing that it queued is still running.
  virtual void upload(char* slot, Stream& stream, Traffic& traffic, Seconds limit) = 0;
};

class Store {
 public:
  virtual ~Store() = default;

  // Before seal(), from any thread.
  virtual void add(int expert, const ExpertSource& source) = 0;
  virtual void renumber(Renumbering renumbering) = 0;
  // Sets RAM aside for more records, and pins all. Returns false if the system refused any. In RAM, `records` has a
  // count for each size class, of experts that may lose their slots. From disk, their sum is the size of the cache.
  virtual bool seal(std::span<const int> records) = 0;

  // The expert's place when it has no slot.
  virtual Place place(int expert) = 0;
  // The caller keeps `place` from being reused.
  virtual std::unique_ptr<Loan> borrow(int expert, Place place) = 0;

  // These two start the halves of a swap, on streams of their own. A failure shows in the event.
  virtual Transfer swap_in(int expert, char* slot) = 0;
  // Returns null if the store kept its copy.
  virtual std::shared_ptr<Event> write_back(int expert, const char* slot) = 0;
  // Forgets the copy of an expert that has a slot, unless the store keeps all. The memory lasts while the result does.
  virtual Memory drop(int expert) = 0;

  // After seal(): whether and where the device sees the records that captured calls may name.
  virtual std::vector<Mapping> mappings() { return {}; }
  virtual uint64_t bytes_read() { return 0; }
  // The experts that a store on disk has in RAM, or is reading.
  virtual std::vector<int> cached() { return {}; }
};

// `layers` outlives the store.
std::unique_ptr<Store> make_ram_store(Backend& backend, const Layers& layers, const StoreOptions& options);
std::unique_ptr<Store> make_disk_store(Backend& backend, const Layers& layers, const StoreOptions& options);

}  // namespace jmo
