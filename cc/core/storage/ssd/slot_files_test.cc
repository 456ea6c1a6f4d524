// What the files do about forks and about running out of descriptors.
#include "cc/core/storage/ssd/slot_files.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <filesystem>

#include "cc/core/testing/checks.h"

namespace mxrec::testing {
namespace {

std::vector<std::string> Folders() {
  const char* const folder = std::getenv("TEST_TMPDIR");
  return {folder != nullptr ? folder : "/tmp"};
}

SlotFiles::Slot Put(SlotFiles& files, float value) {
  return files.Write(1, [&](int64_t, float* record) { *record = value; }, {})[0];
}

float Get(const SlotFiles& files, SlotFiles::Slot slot) {
  float value = 0;
  files.Read({slot}, [&](int64_t, const float* record) { value = *record; }, {});
  return value;
}

// Runs `first` here, and then `checks` in a process that was forked before it. Returns whether the
// checks passed.
bool PassesInAFork(const std::function<void()>& first, const std::function<void()>& checks) {
  int ends[2];
  EXPECT_EQ(pipe(ends), 0);
  const pid_t child = fork();
  if (child == 0) {
    close(ends[1]);
    try {
      char nothing;
      EXPECT_EQ(read(ends[0], &nothing, 1), 0);
      checks();
    } catch (...) {
      _exit(1);  // The child must not return to GoogleTest, which would run the other tests.
    }
    _exit(::testing::Test::HasFailure());
  }
  first();
  for (const int end : ends) close(end);
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(SlotFilesTest, AForkReadsUntilItsParentWritesAndNeverWritesItself) {
  SlotFiles files(Folders(), 4, "items");
  const SlotFiles::Slot slot = Put(files, 5);
  const auto read_and_write = [&] {
    EXPECT_EQ(Get(files, slot), 5);
    files.Free(slot);
    EXPECT_ERROR(Code::kFailedPrecondition, "forked", Put(files, 6));
  };
  ASSERT_TRUE(PassesInAFork([] {}, read_and_write));
  ASSERT_EQ(Get(files, slot), 5);

  const auto overwrite = [&] {
    files.Free(slot);
    EXPECT_EQ(Put(files, 7), slot);
  };
  ASSERT_TRUE(PassesInAFork(overwrite, [&] {
    EXPECT_ERROR(Code::kFailedPrecondition, "changed them", Get(files, slot));
  }));
  ASSERT_EQ(Get(files, slot), 7);
}

int64_t OpenFiles() {
  const std::filesystem::directory_iterator entries("/proc/self/fd");
  return std::distance(begin(entries), end(entries));
}

TEST(SlotFilesTest, TablesTakeFewerFilesAsDescriptorsRunShortAndSayWhenThereAreNone) {
  const auto exhaust_descriptors = [] {
    const rlimit limit{128, 128};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    std::deque<SlotFiles> tables;
    const auto add = [&](int count) {
      while (count-- > 0) tables.emplace_back(Folders(), 4, "items");
    };
    const int64_t before = OpenFiles();
    for (int round = 0; round < 2; ++round) {
      add(8);
      EXPECT_EQ(OpenFiles() - before, 32);
      add(50);
      EXPECT_EQ(OpenFiles() - before, 82);
      EXPECT_ERROR(Code::kResourceExhausted, "ulimit -n", add(128));
      tables.clear();
    }
  };
  ASSERT_TRUE(PassesInAFork([] {}, exhaust_descriptors));
}

}  // namespace
}  // namespace mxrec::testing
