#include "cc/core/storage/ssd/slot_files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <limits>
#include <system_error>
#include <utility>

#include "cc/core/base/buffer.h"
#include "cc/core/base/error.h"

namespace mxrec {
namespace {

constexpr int64_t kExtentBytes = 64 << 10;
// A file system lets one thread at a time write to a file.
constexpr int kFilesPerFolder = 4;
constexpr int64_t kReadsPerTask = 256;

std::string Reason(int error) { return std::generic_category().message(error); }

std::atomic<uint64_t> open_files{0};  // of all tables

uint64_t DescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

}  // namespace

SlotFiles::File::File(int descriptor, std::string folder)
    : descriptor_(descriptor), folder_(std::move(folder)) {
  ++open_files;
}

SlotFiles::File::~File() {
  close(descriptor_);
  --open_files;
}

SlotFiles::SlotFiles(const std::vector<std::string>& folders, int64_t record_bytes,
                     std::string table)
    : table_(std::move(table)),
      record_bytes_(record_bytes),
      extent_slots_(std::max<int64_t>(1, kExtentBytes / record_bytes)) {
  for (const std::string& folder : folders) Open(folder, /*needed=*/true);
  // More files only add speed, and less so the more tables there are to keep the threads busy. They
  // stop at a quarter of the descriptors, which leaves room for a restore's copy of every table.
  for (int i = 1; i < kFilesPerFolder && open_files + folders.size() <= DescriptorLimit() / 4;
       ++i) {
    for (const std::string& folder : folders) {
      if (!Open(folder, /*needed=*/false)) return;
    }
  }
}

bool SlotFiles::Open(const std::string& folder, bool needed) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  int descriptor = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0) {
    // Network file systems have no nameless files.
    std::string path = folder + "/mxrec-XXXXXX";
    descriptor = mkostemp(path.data(), O_CLOEXEC);
    if (descriptor >= 0) unlink(path.c_str());
  }
  if (const int reason = errno; descriptor < 0 && (reason == EMFILE || reason == ENFILE)) {
    if (!needed) return false;
    Fail(
        Error::Code::kResourceExhausted, "Table '", table_, "' cannot create a file in '", folder,
        "', as there is no file descriptor left: ", Reason(reason), ". A table needs one for each ",
        "folder of its ssd_data_path, and twice that while it is restored. Raise `ulimit -n` from ",
        DescriptorLimit(), ", or use fewer SSD tables.");
  }
  if (descriptor < 0) {
    Fail(errno == ENOSPC ? Error::Code::kResourceExhausted : Error::Code::kInvalidArgument,
         "Table '", table_, "' cannot create a file in '", folder,
         "': ", Reason(error ? error.value() : errno), ". Set ssd_data_path to a writable folder.");
  }
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
  fcntl(descriptor, F_SETFL, O_NOATIME);
  files_.push_back(std::make_shared<File>(descriptor, folder));
  return true;
}

void SlotFiles::FailForked(const char* what) const {
  Fail(Error::Code::kFailedPrecondition, "Table '", table_,
       "' is in SSD mode, and its files belong ", "to the process that this one was forked from",
       what, ". Create the table after the fork, or ",
       "start processes with 'spawn', and restore a checkpoint into it.");
}

void SlotFiles::RequireOwner() const {
  if (!fork_guard_.IsOwner()) FailForked(", so it cannot be trained or assigned to here");
}

int64_t SlotFiles::OffsetOf(Slot slot) const {
  const int64_t extents_before = slot / extent_slots_ / files_.size();
  return (extents_before * extent_slots_ + slot % extent_slots_) * record_bytes_;
}

void SlotFiles::ReadSlots(Slot first, int64_t count, char* to) const {
  const File& file = FileOf(first);
  for (int64_t done = 0, size = count * record_bytes_; done < size;) {
    const int64_t got = pread(file.descriptor(), to + done, size - done, OffsetOf(first) + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) {
      Fail(Error::Code::kDataLoss, "Table '", table_, "' cannot read its rows in '", file.folder(),
           "': ", got == 0 ? "a file has been cut short" : Reason(errno),
           ". Check the disk and, if the fault lasts, restore a checkpoint.");
    }
    done += got;
  }
}

void SlotFiles::WriteSlots(Slot first, int64_t count, const char* from) const {
  const File& file = FileOf(first);
  for (int64_t done = 0, size = count * record_bytes_; done < size;) {
    const int64_t put = pwrite(file.descriptor(), from + done, size - done, OffsetOf(first) + done);
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) {
      Fail(Error::Code::kResourceExhausted, "Table '", table_, "' cannot write rows to '",
           file.folder(), "': ", Reason(errno),
           ". No row is lost. Free some space there, or use another ssd_data_path.");
    }
    done += put;
  }
}

void SlotFiles::Read(const std::vector<Slot>& slots, const Consume& consume,
                     const Workers& workers) const {
  workers.ForRanges(slots.size(), kReadsPerTask, [&](int64_t begin, int64_t end) {
    const int64_t floats = record_bytes_ / sizeof(float);
    const int64_t batch = std::min<int64_t>({kMostCachedReads, extent_slots_, end - begin});
    const Buffer<float> records = Uninitialized<float>(batch * floats);
    char* const bytes = reinterpret_cast<char*>(records.get());
    // Every read that needs the disk is started before any is waited for.
    std::vector<int64_t> started;
    for (int64_t first = begin; first < end; first += batch) {
      const int count = std::min(batch, end - first);
      FilePlace places[kMostCachedReads];
      for (int i = 0; i < count; ++i) places[i] = PlaceOf(slots[first + i]);
      const auto cached = ReadCached(places, count, record_bytes_, bytes);
      for (int i = 0; i < count; ++i) {
        if (cached[i]) {
          consume(first + i, &records[i * floats]);
        } else {
          posix_fadvise(places[i].descriptor, places[i].offset, record_bytes_, POSIX_FADV_WILLNEED);
          started.push_back(first + i);
        }
      }
    }
    for (const int64_t i : started) {
      ReadSlots(slots[i], 1, bytes);
      consume(i, records.get());
    }
  });
  if (!slots.empty() && !fork_guard_.IsCurrent()) FailForked(", which has changed them since");
}

SlotFiles::ReadAhead SlotFiles::PlanReadAhead(const std::vector<Slot>& slots,
                                              int64_t writes) const {
  ReadAhead plan;
  plan.files_ = files_;
  plan.record_bytes_ = record_bytes_;
  plan.extent_bytes_ = extent_slots_ * record_bytes_;
  for (const Slot slot : slots) plan.records_.push_back(PlaceOf(slot));
  // Files that are still growing take the writes in new extents, which are not read.
  writes = std::min<int64_t>(writes, free_ + writes * 3 / 4 - this->slots() / 4);
  const size_t planned = planned_;
  for (size_t i = 1; writes > 0 && i <= free_in_.size(); ++i) {
    const size_t extent = (sweep_ + i) % free_in_.size();
    if (!IsWorthFilling(extent)) continue;
    plan.extents_.push_back(PlaceOf(extent * extent_slots_));
    if (extent == planned) plan.extents_.clear();
    planned_.store(extent, std::memory_order_relaxed);
    writes -= free_in_[extent];
  }
  return plan;
}

void SlotFiles::ReadAhead::Start() const {
  for (const auto [descriptor, offset] : extents_) {
    posix_fadvise(descriptor, offset, extent_bytes_, POSIX_FADV_WILLNEED);
  }
  for (const auto [descriptor, offset] : records_) {
    posix_fadvise(descriptor, offset, record_bytes_, POSIX_FADV_WILLNEED);
  }
}

size_t SlotFiles::NextExtent() {
  if (4 * free_ > slots()) {
    do {
      sweep_ = (sweep_ + 1) % free_in_.size();
    } while (!IsWorthFilling(sweep_));
    return sweep_;
  }
  if (slots() + extent_slots_ > std::numeric_limits<Slot>::max()) {
    Fail(Error::Code::kResourceExhausted, "Table '", table_, "' has ", size(),
         " rows on disk, which is all that one rank can hold. Use more ranks, or remove keys.");
  }
  // In this order, a failed allocation leaves the counts true.
  taken_.resize((free_in_.size() + 1) * extent_slots_);
  free_in_.push_back(extent_slots_);
  free_ += extent_slots_;
  return free_in_.size() - 1;
}

std::vector<SlotFiles::Slot> SlotFiles::Write(int64_t count, const Produce& produce,
                                              const Workers& workers) {
  RequireOwner();
  fork_guard_.NoteWrite();
  std::vector<Slot> slots;
  slots.reserve(count);
  try {
    std::vector<int64_t> starts;  // in `slots`, of each extent's share
    for (int64_t left = count; left > 0;) {
      if (free_in_.empty() || free_in_[filling_] == 0) filling_ = NextExtent();
      starts.push_back(slots.size());
      for (Slot slot = filling_ * extent_slots_; left > 0 && free_in_[filling_] > 0; ++slot) {
        if (taken_[slot]) continue;
        taken_[slot] = true;
        slots.push_back(slot);
        --free_in_[filling_], --free_, --left;
      }
    }
    starts.push_back(count);
    workers.For(starts.size() - 1,
                [&](int64_t i) { FillExtent(slots, starts[i], starts[i + 1], produce); });
  } catch (...) {
    for (const Slot slot : slots) Free(slot);
    throw;
  }
  return slots;
}

// The records between the new ones are written back as they were, so a write that breaks off
// midway harms none of them.
void SlotFiles::FillExtent(const std::vector<Slot>& slots, int64_t begin, int64_t end,
                           const Produce& produce) const {
  const Slot first = slots[begin];
  const int64_t span = slots[end - 1] - first + 1, floats = record_bytes_ / sizeof(float);
  const Buffer<float> records = Uninitialized<float>(span * floats);
  char* const bytes = reinterpret_cast<char*>(records.get());
  // Only up to the last old record: the file may end there.
  int64_t last_run = end - 1;
  while (last_run > begin && slots[last_run - 1] + 1 == slots[last_run]) --last_run;
  ReadSlots(first, slots[last_run] - first, bytes);
  for (int64_t i = begin; i < end; ++i) produce(i, records.get() + (slots[i] - first) * floats);
  WriteSlots(first, span, bytes);
}

void SlotFiles::Free(Slot slot) {
  taken_[slot] = false;
  ++free_in_[slot / extent_slots_];
  ++free_;
}

}  // namespace mxrec
