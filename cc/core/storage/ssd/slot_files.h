#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cc/core/base/workers.h"
#include "cc/core/storage/ssd/cached_reads.h"
#include "cc/core/storage/ssd/fork_guard.h"

namespace mxrec {

// Fixed-size records in scratch files. The files have no names, so they vanish with the process
// however it ends. Reads are thread-safe; nothing else is.
//
// Records are read singly, but written in runs. Slots lie in extents, and a write sweeps
// on through the extents and fills each one's free slots with a single system call. The files grow
// to keep a quarter of their slots free, which bounds how much is rewritten along the way.
class SlotFiles {
  class File;

 public:
  using Slot = uint32_t;
  // Handles record `i` of a call. Called from many threads at once.
  using Consume = std::function<void(int64_t i, const float* record)>;
  using Produce = std::function<void(int64_t i, float* record)>;

  // Creates the folders if need be. `table` is a name for messages.
  SlotFiles(const std::vector<std::string>& folders, int64_t record_bytes, std::string table);

  int64_t slots() const { return free_in_.size() * extent_slots_; }
  int64_t size() const { return slots() - free_; }
  int64_t file_bytes() const { return slots() * record_bytes_; }
  int64_t memory_bytes() const { return slots() / 8 + free_in_.size() * sizeof(int32_t); }

  // Throws in a process that was forked from the one that made the files.
  void RequireOwner() const;

  // In such a process, throws once the owner has written.
  void Read(const std::vector<Slot>& slots, const Consume& consume, const Workers& workers) const;
  // Returns the slots taken. If it throws, it takes none, and no other record has changed.
  std::vector<Slot> Write(int64_t count, const Produce& produce, const Workers& workers);
  void Free(Slot slot);

  // Parts of the files that will soon be read. It needs no lock, and may outlive the table.
  class ReadAhead {
   public:
    // Has the system read them into its page cache, and waits for none of them.
    void Start() const;

   private:
    friend class SlotFiles;
    std::vector<std::shared_ptr<const File>> files_;
    std::vector<FilePlace> records_, extents_;
    int64_t record_bytes_ = 0, extent_bytes_ = 0;
  };
  // These records, and the extents that the next `writes` records will be written into.
  ReadAhead PlanReadAhead(const std::vector<Slot>& slots, int64_t writes) const;

 private:
  class File {
   public:
    File(int descriptor, std::string folder);
    File(const File&) = delete;
    ~File();
    int descriptor() const { return descriptor_; }
    const std::string& folder() const { return folder_; }

   private:
    int descriptor_;
    std::string folder_;
  };

  // Returns false if a file that is not `needed` finds no descriptor.
  bool Open(const std::string& folder, bool needed);
  [[noreturn]] void FailForked(const char* what) const;
  const File& FileOf(Slot slot) const { return *files_[slot / extent_slots_ % files_.size()]; }
  int64_t OffsetOf(Slot slot) const;
  FilePlace PlaceOf(Slot slot) const { return {FileOf(slot).descriptor(), OffsetOf(slot)}; }
  // Both take neighbouring slots of one extent.
  void ReadSlots(Slot first, int64_t count, char* to) const;
  void WriteSlots(Slot first, int64_t count, const char* from) const;

  // Whether the sweep stops at this extent.
  bool IsWorthFilling(size_t extent) const {
    return 4 * int64_t{free_in_[extent]} >= extent_slots_;
  }
  size_t NextExtent();
  void FillExtent(const std::vector<Slot>& slots, int64_t begin, int64_t end,
                  const Produce& produce) const;

  const std::string table_;
  const int64_t record_bytes_;
  const uint32_t extent_slots_;
  std::vector<std::shared_ptr<const File>> files_;
  ForkGuard fork_guard_;
  std::vector<bool> taken_;
  std::vector<int32_t> free_in_;  // for each extent
  int64_t free_ = 0;
  size_t filling_ = 0;  // the extent that the last write ended in
  size_t sweep_ = 0;
  mutable std::atomic<size_t> planned_{SIZE_MAX};  // the extent that the last read-ahead ended in
};

}  // namespace mxrec
