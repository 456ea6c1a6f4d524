// A library for LD_PRELOAD that makes chosen calls on the files under one folder fail.
// failing_calls.py drives it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

long syscall(long number, ...);

enum { kOnce, kThatCallFromThenOn, kEveryCallFromThenOn, kMostCalls = 1 << 14 };

static char folder[PATH_MAX];
static int first, error, duration, count;
static const char* names[kMostCalls];

// Call number `number` from now on fails. An empty `path` ends the watch, and keeps the record.
void watch(const char* path, int number, int code, int how_long) {
  if (*path) first = number, error = code, duration = how_long, count = 0;
  strcpy(folder, path);
}
const char* call_name(int number) { return number < count ? names[number] : NULL; }

static int fails_at(const char* name, const char* path) {
  if (!*folder || !path || strncmp(path, folder, strlen(folder)) != 0) return 0;
  const int number = __atomic_fetch_add(&count, 1, __ATOMIC_SEQ_CST);
  names[number] = name;
  if (first < 0 || number < first) return 0;
  if (number > first &&
      (duration == kOnce || (duration == kThatCallFromThenOn && strcmp(name, names[first]) != 0))) {
    return 0;
  }
  errno = error;
  return 1;
}

static int fails_on(const char* name, int descriptor) {
  if (!*folder) return 0;
  char link[32], path[PATH_MAX] = "";
  const int before = errno;
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  syscall(SYS_readlinkat, -100, link, path, sizeof path - 1);
  errno = before;
  return fails_at(name, path);
}

// Every argument of these functions fits a register, so one prototype forwards them all.
typedef long Call(long, long, long, long);
#define REAL(symbol) \
  static Call* real; \
  if (!real) real = (Call*)dlsym(RTLD_NEXT, #symbol)
#define DEFINE(symbol)                                         \
  long wrap_##symbol(long, long, long, long) __asm__(#symbol); \
  long wrap_##symbol(long a, long b, long c, long d)
#define WRAP(symbol, fails, failure)               \
  DEFINE(symbol) {                                 \
    REAL(symbol);                                  \
    return (fails) ? (failure) : real(a, b, c, d); \
  }
#define PATH(symbol, name, path) WRAP(symbol, fails_at(name, (char*)path), -1)
#define DESCRIPTOR(symbol, name, descriptor) WRAP(symbol, fails_on(name, descriptor), -1)
// The descriptor is given up even when closing it fails.
#define CLOSE(symbol, descriptor)                    \
  DEFINE(symbol) {                                   \
    REAL(symbol);                                    \
    const int fails = fails_on("close", descriptor); \
    const long result = real(a, b, c, d);            \
    return fails ? (errno = error, -1) : result;     \
  }
int dirfd(void* directory);

PATH(open, "open", a)
PATH(open64, "open", a)
WRAP(fopen, fails_at("open", (char*)a), 0)
WRAP(fopen64, fails_at("open", (char*)a), 0)
WRAP(opendir, fails_at("opendir", (char*)a), 0)
WRAP(readdir, fails_on("readdir", dirfd((void*)a)), 0)
WRAP(readdir64, fails_on("readdir", dirfd((void*)a)), 0)
PATH(stat, "stat", a)
PATH(stat64, "stat", a)
PATH(__xstat, "stat", b)
PATH(__xstat64, "stat", b)
PATH(lstat, "stat", a)
PATH(lstat64, "stat", a)
PATH(__lxstat64, "stat", b)
PATH(access, "stat", a)
PATH(readlink, "readlink", a)
DESCRIPTOR(fstat, "fstat", a)
DESCRIPTOR(fstat64, "fstat", a)
DESCRIPTOR(__fxstat64, "fstat", b)
DESCRIPTOR(read, "read", a)
DESCRIPTOR(pread, "read", a)
DESCRIPTOR(pread64, "read", a)
DESCRIPTOR(write, "write", a)
DESCRIPTOR(sendfile, "write", a)
DESCRIPTOR(sendfile64, "write", a)
WRAP(fwrite, fails_on("write", fileno((FILE*)d)), 0)
WRAP(fflush, a&& fails_on("write", fileno((FILE*)a)), -1)
// No power is cut here, so a sync that does not fail need not wait for the disk.
WRAP(fsync, *folder, fails_on("fsync", a) ? -1 : 0)
CLOSE(close, a)
CLOSE(fclose, fileno((FILE*)a))
DESCRIPTOR(flock, "flock", a)
PATH(mkdir, "mkdir", a)
PATH(rmdir, "rmdir", a)
PATH(unlink, "unlink", a)
PATH(rename, "rename", a)
PATH(link, "link", b)
PATH(linkat, "link", d)
PATH(symlink, "link", b)
