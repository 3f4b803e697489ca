/* Starts a sandbox's parent shell as `parent_shell.py` does, but with vfork. Forking init would
 * copy its page tables, and then each page that Python touches, which takes milliseconds. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FEWEST_CAPABILITIES = 41, FAILED = 127 };

static int open_as(int stream, const char *path, int flags) {
    int descriptor = open(path, flags | O_CLOEXEC);
    return descriptor >= 0 && dup2(descriptor, stream) >= 0;
}

static int keep_only(unsigned long capabilities) {
    for (int number = 0; number < 64; number++) {
        if (capabilities >> number & 1 || !prctl(PR_CAPBSET_DROP, number, 0, 0, 0)) continue;
        if (number < FEWEST_CAPABILITIES || errno != EINVAL) return 0;
        break; /* This kernel has no more capabilities. */
    }
    return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
}

/* `last_pids` are written to `last_pid` in turn, and only the first has to be accepted. */
int start(char **argv, char **variables, char **streams, int last_pid, char **last_pids,
          unsigned long capabilities, int clears_groups) {
    int pid = vfork();
    if (pid) return pid;
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    signal(SIGCHLD, SIG_DFL);
    for (char **each = last_pids; *each; each++)
        if (pwrite(last_pid, *each, strlen(*each), 0) < 0 && each == last_pids) _exit(FAILED);
    if (!prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) && setsid() >= 0 && !chdir("/")
        && open_as(0, streams[0], O_RDWR) && open_as(1, streams[1], O_WRONLY)
        && open_as(2, streams[2], O_WRONLY) && !(clears_groups && syscall(SYS_setgroups, 0, NULL))
        && keep_only(capabilities))
        execve(*argv, argv, variables);
    _exit(FAILED);
}
