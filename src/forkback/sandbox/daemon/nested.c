/* A nested sandbox or a chroot hides the preloaded libraries, and the loader would then complain
 * about them in every program. So they leave LD_PRELOAD when a program starts out of their reach. */
#include <sys/syscall.h>

/* Declared here because reading their headers would take longer than all the rest of compiling. */
int access(const char *, int), strncmp(const char *, const char *, unsigned long);
int execvpe(const char *, char **, char **);
char *strstr(const char *, const char *);
long syscall(long, ...);
extern char **environ;

enum { READABLE = 4, LONGEST_PATH = 4096 };

/* Forkback's libraries come first in the list, and the last of them is this one. They are blanked
 * out in place, because a child of `vfork` may not allocate memory. */
static char **without_hidden_libraries(char **variables) {
    for (char **variable = variables; variable && *variable; variable++) {
        if (strncmp(*variable, "LD_PRELOAD=", 11)) continue;
        char *names = *variable + 11, *end = strstr(names, "/start.so"), path[LONGEST_PATH];
        if (!end || (end += 9) - names >= LONGEST_PATH) continue;
        int length = 0;
        for (char *next = names; next < end; next++) {
            path[length++] = *next;
            if (*next == ' ' || *next == ':') length = 0;
        }
        path[length] = 0;
        if (access(path, READABLE))
            while (names < end) *names++ = ' ';
    }
    return variables;
}

int execve(const char *path, char **arguments, char **variables) {
    return syscall(SYS_execve, path, arguments, without_hidden_libraries(variables));
}

int execv(const char *path, char **arguments) { return execve(path, arguments, environ); }

int execvp(const char *name, char **arguments) {
    return execvpe(name, arguments, without_hidden_libraries(environ));
}
