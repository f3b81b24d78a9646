// A library to preload, which makes chosen file operations fail or go elsewhere.
//
//   FAIL_OPEN=TEXT     opening a file or listing a folder whose path has TEXT fails with EIO
//   FAIL_UNLINK=TEXT   removing a file whose name has TEXT fails with EBUSY, as on NFS
//   FULL_AFTER=COUNT   after so many writes to files, each one fails with ENOSPC
//   LOG_OPEN=TEXT      each path with TEXT that is opened is added to the file `opened`
//   FAKE_PROC=FOLDER   a process's `cgroup` and `mountinfo` are read from that folder
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int fails(const char *variable, const char *path, int error) {
  const char *text = getenv(variable);
  if (!text || !strstr(path, text)) return 0;
  errno = error;
  return 1;
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;
  va_end(rest);
  const char *fake = getenv("FAKE_PROC"), *name = strrchr(path, '/');
  char moved[4096];
  if (fake && !strncmp(path, "/proc/", 6) && (!strcmp(name, "/cgroup") || !strcmp(name, "/mountinfo"))) {
    snprintf(moved, sizeof moved, "%s%s", fake, name);
    path = moved;
  }
  if (getenv("LOG_OPEN") && strstr(path, getenv("LOG_OPEN"))) {
    FILE *log = fopen("opened", "a");
    fprintf(log, "%s\n", path);
    fclose(log);
  }
  return fails("FAIL_OPEN", path, EIO) ? -1 : REAL(open64)(path, flags, mode);
}

DIR *opendir(const char *path) { return fails("FAIL_OPEN", path, EIO) ? NULL : REAL(opendir)(path); }

int unlinkat(int folder, const char *name, int flags) {
  return fails("FAIL_UNLINK", name, EBUSY) ? -1 : REAL(unlinkat)(folder, name, flags);
}

static int is_full(int file) {
  static long writes;
  const char *count = getenv("FULL_AFTER");
  struct stat status;
  if (!count || file <= 2 || fstat(file, &status) || !S_ISREG(status.st_mode)) return 0;
  if (__atomic_fetch_add(&writes, 1, __ATOMIC_RELAXED) < atol(count)) return 0;
  errno = ENOSPC;
  return 1;
}

ssize_t write(int file, const void *bytes, size_t count) { return is_full(file) ? -1 : REAL(write)(file, bytes, count); }

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t at) {
  return is_full(file) ? -1 : REAL(pwrite64)(file, bytes, count, at);
}
