/* Preloaded into pipeline_gpt by the tests. It kills it at rename number KILL_AT_RENAME. With NO_LINKS the file system
 * seems to have no symbolic links, with NO_LOCKS no locks, and with FREE_BYTES only that much room. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

int rename(const char *from, const char *to) {
    static _Atomic int count;
    const char *fatal = getenv("KILL_AT_RENAME");
    if (fatal && ++count == atoi(fatal)) raise(SIGKILL);
    return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int symlink(const char *target, const char *path) {
    if (!getenv("NO_LINKS")) return symlinkat(target, AT_FDCWD, path);
    errno = ENOSYS;
    return -1;
}

int flock(int file, int operation) {
    if (!getenv("NO_LOCKS")) return syscall(SYS_flock, file, operation);
    errno = ENOSYS;
    return -1;
}

int statvfs(const char *path, struct statvfs *disk) {
    const char *free_bytes = getenv("FREE_BYTES");
    int file = open(path, O_PATH), result = fstatvfs(file, disk);
    close(file);
    if (free_bytes) disk->f_bavail = atol(free_bytes) / disk->f_frsize;
    return result;
}
