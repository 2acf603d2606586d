#pragma once

/// \file
/// The *dump* that a failure leaves in options::dump_directory. docs/reference.md has its format.
///
/// A process has one for each world in which something has failed. So the failure after a recovery
/// gets a new file, and a further failure in the same world adds to the old one.

#include <ncclpp/detail/base/atomic_file.hpp>
#include <ncclpp/detail/runtime/comm_history.hpp>
#include <ncclpp/detail/runtime/comm_registry.hpp>

#include <forward_list>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// What a dump says. Not thread-safe.
class dump_contents {
 public:
  static constexpr int format_version = 1;

  /// `first` is the communicator whose failure is the first in its world.
  NCCLPP_COLD explicit dump_contents(const owned_comm& first) : world_(first.member->world) {
    const fault& cause = first.failure_state().cause;
    // clang-format off
    header_ = text(
        R"({"format":"ncclpp-dump","version":)", format_version,
        R"(,"world":)", json_id(shared_world_id(first)),
        R"(,"world_rank":)", first.world_rank,
        R"(,"host":)", json_string(this_host_name()),
        R"(,"pid":)", ::getpid(),
        R"(,"failure":)", json_string(cause.message),
        R"(,"world_suspects":)", json_ranks(cause.world_suspects));
    // clang-format on
  }

  /// Whether one of them is of this world and has a failure that is not recorded yet.
  [[nodiscard]] bool lacks_failure_of(const comm_list& comms) {
    for (const auto& comm : comms) {
      const entry* const known = find(*comm);
      const bool recorded = known != nullptr && known->failed;
      if (comm->member->world == world_ && comm->failed() && !recorded) return true;
    }
    return false;
  }

  /// Records these communicators as they are now. A failed one is recorded only once. Those of
  /// earlier updates stay, except that only the oldest few do once they have been closed.
  void update(const comm_list& comms) {
    for (entry& each : entries_) each.open = false;
    for (const auto& comm : comms) {
      entry& own = find_or_add(*comm);
      own.open = true;
      if (own.failed) continue;
      const bool failed = comm->failed();  // Read first, so that the history is no older.
      own.json = history_of(*comm).to_json();
      own.failed = failed;
    }
    std::size_t closed = 0;
    entries_.remove_if([&](const entry& each) { return !each.open && ++closed > closed_kept; });
  }

  [[nodiscard]] std::string to_json() const {
    std::string out = header_ + ",\n\"communicators\":[\n";
    const char* separator = "";
    for (const entry& each : entries_) {
      if (!each.json.empty()) out.append(std::exchange(separator, ",")).append(each.json);
    }
    out += "]}\n";
    return out;
  }

 private:
  static constexpr std::size_t closed_kept = 64;

  struct entry {
    std::uint64_t id = 0;
    int rank = 0;
    bool failed = false;
    bool open = false;
    std::string json = {};
  };

  entry* find(const owned_comm& comm) noexcept {
    for (entry& each : entries_) {
      if (each.id == comm.family.id && each.rank == comm.rank) return &each;
    }
    return nullptr;
  }

  entry& find_or_add(const owned_comm& comm) {
    if (entry* const known = find(comm)) return *known;
    auto last = entries_.before_begin();
    for (auto next = entries_.begin(); next != entries_.end(); ++next) last = next;
    return *entries_.insert_after(last, {comm.family.id, comm.rank});
  }

  std::uint64_t world_;
  std::string header_;
  std::forward_list<entry> entries_;  // Oldest first.
};

/// Writes the dumps of the process, each on a task, so that no caller waits for a file system.
class dump_writer {
 public:
  /// Has the dump of `failed`'s world written. `all` are the communicators in the process.
  NCCLPP_COLD void request(const owned_comm& failed, const std::string& directory,
                           const comm_list& all) {
    std::unique_lock lock{mutex_};
    dump& own = dump_of(failed, directory);
    for (const auto& comm : all) {
      bool listed = false;
      for (const auto& other : own.pending) listed = listed || other == comm;
      if (!listed) own.pending.push_back(comm);
    }
    if (std::exchange(own.writing, true)) return;
    ++dumps_in_progress;
    if (start_task([this, &own] { run(own); })) return;
    --dumps_in_progress;
    own.writing = false;
    own.pending.clear();  // The caller holds them too, so none is destroyed under the lock.
    lock.unlock();
    log_problem(directory, "the system has no thread to give");
  }

  NCCLPP_COLD static void log_problem(const std::string& directory, std::string_view why) noexcept {
    try {
      log_without_blocking(text("cannot write a dump to ", json_string(directory), ": ", why));
    } catch (const std::bad_alloc&) {
      log_without_blocking("cannot write a dump: out of memory");
    }
  }

 private:
  /// How long a directory may not answer before that is logged, and an exit stops waiting for it.
  static constexpr milliseconds stall_limit{1000};

  struct dump {
    dump(const owned_comm& first, const std::string& directory)
        : world(first.member->world),
          member(first.member),
          contents(first),
          file(directory, text("ncclpp-", hexadecimal(world), "-rank", first.world_rank), ".json") {
    }

    const std::uint64_t world;
    const std::weak_ptr<world_member> member;  // Once it has expired, nothing more can fail.
    // The mutex guards these two, and the task that is writing owns the rest.
    comm_list pending;
    bool writing = false;
    dump_contents contents;
    atomic_file file;
  };

  dump& dump_of(const owned_comm& failed, const std::string& directory) {
    dumps_.remove_if([](const dump& each) { return !each.writing && each.member.expired(); });
    for (dump& each : dumps_) {
      if (each.world == failed.member->world) return each;
    }
    return dumps_.emplace_front(failed, directory);
  }

  /// If there are none, the task must not touch `own` again.
  comm_list take_pending(dump& own) noexcept {
    const std::lock_guard lock{mutex_};
    own.writing = !own.pending.empty();
    return std::exchange(own.pending, {});
  }

  void run(dump& own) noexcept {
    for (comm_list comms = take_pending(own); !comms.empty(); comms = take_pending(own)) {
      try {
        if (!own.contents.lacks_failure_of(comms)) continue;
        own.contents.update(comms);
        comms.clear();
        write(own.file, own.contents.to_json());
      } catch (const std::bad_alloc&) {
        log_problem(own.file.directory(), "out of memory");
      }
    }
    --dumps_in_progress;
  }

  /// A second task does the writing, so that this one can notice if it hangs.
  static void write(atomic_file& file, const std::string& json) {
    int code = EAGAIN;
    const std::string stalled = text("it has not answered for ", stall_limit, "; still trying");
    const std::shared_ptr<latch> done = start_awaitable_task([&] {
      try {
        code = file.write(json);
      } catch (const std::bad_alloc&) {
        code = ENOMEM;
      }
    });
    for (std::uint64_t seen = file.progress(); done && !done->wait_for(stall_limit);) {
      if (const std::uint64_t now = file.progress(); std::exchange(seen, now) != now) continue;
      log_problem(file.directory(), stalled);
      --dumps_in_progress;
      done->wait();
      ++dumps_in_progress;
    }
    if (code != 0) log_problem(file.directory(), std::generic_category().message(code));
  }

  std::mutex mutex_;  // Never held while the file system is used.
  std::forward_list<dump> dumps_;
};

NCCLPP_SHARED inline dump_writer& the_dump_writer() {
  // Never destroyed, because its tasks may outlive the statics.
  static auto* const instance = new dump_writer;
  return *instance;
}

/// Starts on the dump for a communicator that has failed, and returns at once. If it has no dump
/// directory, that of another in its world is used.
NCCLPP_COLD inline void start_dump(const owned_comm& failed) noexcept {
  const std::string* directory = &failed.settings.dump_directory;
  std::shared_ptr<owned_comm> oldest_with_directory;
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    if (other->member != failed.member) continue;
    if (other->provisional) return;  // An attempt to grow has come to nothing, and the job goes on.
    if (!other->settings.dump_directory.empty()) oldest_with_directory = other;
  }
  if (directory->empty() && oldest_with_directory) {
    directory = &oldest_with_directory->settings.dump_directory;
  }
  if (directory->empty()) return;
  try {
    the_dump_writer().request(failed, *directory, registry().snapshot());
  } catch (const std::bad_alloc&) {
    dump_writer::log_problem(*directory, "out of memory");
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
