// Preloaded into `nebula train` and all that it starts. A point is a call that changes a file under
// POINTS_ROOT, prints a message or sends a signal. Each role counts its own points, by the size of
// the file POINTS_COUNTS/ROLE. Just before its point number KILL_AT_ROLE, the process kills the
// command and itself; at STOP_AT_ROLE it sends the command SIGTERM.
//
// The roles are `supervisor`, `compiler` and each cloud's name.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

long syscall(long number, ...);

enum { kSigKill = 9, kSigTerm = 15, kStderr = 2, kLongestPath = 4096 };

static const char *role, *root;
static long supervisor, killAt, stopAt;

static long numberIn(const char *prefix) {
  char name[kLongestPath];
  snprintf(name, sizeof name, "%s%s", prefix, role);
  return getenv(name) ? atol(getenv(name)) : 0;
}

__attribute__((constructor)) static void findRole(int count, char **arguments) {
  const char *program = program_invocation_short_name;
  if (!getenv("POINTS_SUPERVISOR")) {
    char pid[32];
    snprintf(pid, sizeof pid, "%ld", syscall(SYS_getpid));
    setenv("POINTS_SUPERVISOR", pid, 1);
  }
  supervisor = atol(getenv("POINTS_SUPERVISOR"));
  root = getenv("POINTS_ROOT");
  if (supervisor == syscall(SYS_getpid))
    role = "supervisor";
  else if (strcmp(program, "neb-compile") == 0)
    role = "compiler";
  else if (strcmp(program, "neb-run") == 0)
    for (int index = 1; index < count; ++index)
      if (strncmp(arguments[index], "--out=", strlen("--out=")) == 0)
        role = basename(arguments[index]);
  if (role) {
    killAt = numberIn("KILL_AT_");
    stopAt = numberIn("STOP_AT_");
  }
}

static void reachPoint(void) {
  char path[kLongestPath];
  snprintf(path, sizeof path, "%s/%s", getenv("POINTS_COUNTS"), role);
  long file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  syscall(SYS_write, file, ".", 1);
  long number = syscall(SYS_lseek, file, 0, SEEK_CUR);
  syscall(SYS_close, file);
  if (number == stopAt)
    syscall(SYS_kill, supervisor, kSigTerm);
  if (number == killAt) {
    syscall(SYS_kill, supervisor, kSigKill);
    syscall(SYS_kill, syscall(SYS_getpid), kSigKill);
  }
}

static int isWatchedPath(long path) {
  return *(char *)path != '/' || strncmp((char *)path, root, strlen(root)) == 0;
}

// Two writes show a file empty and in part. More of them in a row would show nothing new,
// unless each is a step of the history.
static int isWatchedFile(long descriptor) {
  static _Thread_local char lastPath[kLongestPath];
  static _Thread_local int writesInARow;
  char link[64], path[kLongestPath] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", (int)descriptor);
  syscall(SYS_readlinkat, AT_FDCWD, link, path, sizeof path - 1);
  if ((int)descriptor == kStderr)
    return 1;
  if (*path != '/' || !isWatchedPath((long)path))
    return 0;
  writesInARow = strcmp(path, lastPath) == 0 ? writesInARow + 1 : 1;
  strcpy(lastPath, path);
  return writesInARow <= 2 || strstr(path, ".jsonl");
}

// The label names the symbol, and keeps clear of stdio.h's `rename` and `remove`.
#define POINT(name, isPoint)                                                                       \
  long at_##name(long, long, long, long, long, long) __asm__(#name);                               \
  long at_##name(long a, long b, long c, long d, long e, long f) {                                 \
    if (role && (isPoint))                                                                         \
      reachPoint();                                                                                \
    return ((__typeof__(&at_##name))dlsym(RTLD_NEXT, #name))(a, b, c, d, e, f);                    \
  }

POINT(write, isWatchedFile(a))
POINT(writev, isWatchedFile(a))
POINT(pwrite, isWatchedFile(a))
POINT(pwrite64, isWatchedFile(a))
POINT(sendfile, isWatchedFile(a))
POINT(sendfile64, isWatchedFile(a))
POINT(copy_file_range, isWatchedFile(c))
POINT(ftruncate, isWatchedFile(a))
POINT(ftruncate64, isWatchedFile(a))
POINT(truncate, isWatchedPath(a))
POINT(truncate64, isWatchedPath(a))
POINT(rename, isWatchedPath(b))
POINT(renameat, isWatchedPath(d))
POINT(renameat2, isWatchedPath(d))
POINT(link, isWatchedPath(b))
POINT(linkat, isWatchedPath(d))
POINT(mkdir, isWatchedPath(a))
POINT(rmdir, isWatchedPath(a))
POINT(remove, isWatchedPath(a))
POINT(unlink, isWatchedPath(a))
POINT(unlinkat, isWatchedPath(b))
POINT(kill, 1)
