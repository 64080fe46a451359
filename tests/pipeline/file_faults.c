/* Preloaded into pipeline_gpt by the tests: kills it at rename number KILL_AT_RENAME, and with NO_LINKS makes the file
 * system seem to have no symbolic links. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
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
