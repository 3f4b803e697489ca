/* Keeps a copy of what a program was started with, so that it can be started again.
 *
 * Servers change directory and overwrite their arguments and variables, and /proc then shows only
 * the result. Preloaded into commands, this runs before the program does. The copy stays in the
 * process's own memory, so it passes to forked children, is part of a checkpoint, and goes with
 * the process. `start.py` reads it, and only from processes that outlive their command. */
typedef unsigned long word;

/* Declared here because reading the headers would take longer than all the rest of compiling. */
void *mmap(void *, word, int, int, int, long);
char *getcwd(char *, word);
unsigned umask(unsigned);
int getpid(void), access(const char *, int), strncmp(const char *, const char *, word);
int execve(const char *, char **, char **), execvpe(const char *, char **, char **);
char *strstr(const char *, const char *);
extern char **environ;
const char *gnu_get_libc_version(void) __attribute__((weak));

enum { READABLE = 4, READ_AND_WRITE = 3, PRIVATE_AND_ANONYMOUS = 0x22, LONGEST_PATH = 4096 };

/* `text` holds the directory, the arguments and the variables, each ended by a zero byte. */
static volatile struct {
    char marker[16];
    word text, size, argument_count, pid, umask;
} record = {.marker = "forkback start 1"};

static word size_of(char **strings) {
    word size = 0;
    for (; strings && *strings; strings++, size++)
        for (char *next = *strings; *next; next++) size++;
    return size;
}

static char *append(char *end, char **strings) {
    for (; strings && *strings; strings++)
        for (char *next = *strings; (*end++ = *next++);) {}
    return end;
}

__attribute__((constructor)) static void keep_start(int count, char **arguments, char **variables) {
    if (!gnu_get_libc_version) return; /* Only glibc passes these to a constructor. */
    word room = LONGEST_PATH + size_of(arguments) + size_of(variables);
    char *text = mmap(0, room, READ_AND_WRITE, PRIVATE_AND_ANONYMOUS, -1, 0), *end = text;
    if (text == (char *)-1 || !getcwd(text, LONGEST_PATH)) return;
    while (*end++) {}
    record.size = append(append(end, arguments), variables) - text;
    record.argument_count = count;
    record.pid = getpid();
    umask(record.umask = umask(077));
    record.text = (word)text;
}

/* A nested sandbox or a chroot hides the preloaded libraries, and the loader would then complain
 * about them in every program. Forkback's come first in the list and end with this one. Once they
 * are out of reach, they are blanked out. */
static char **without_hidden_libraries(void) {
    for (char **variable = environ; variable && *variable; variable++) {
        if (strncmp(*variable, "LD_PRELOAD=", 11)) continue;
        char *names = *variable + 11, *end = strstr(names, "/start.so"), path[LONGEST_PATH];
        if (!end || (end += 9) - names >= LONGEST_PATH) continue;
        word length = 0;
        for (char *next = names; next < end; next++) {
            path[length++] = *next;
            if (*next == ' ' || *next == ':') length = 0;
        }
        path[length] = 0;
        if (access(path, READABLE))
            while (names < end) *names++ = ' ';
    }
    return environ;
}

int execv(const char *path, char **arguments) {
    return execve(path, arguments, without_hidden_libraries());
}

int execvp(const char *name, char **arguments) {
    return execvpe(name, arguments, without_hidden_libraries());
}

/* Without this, a program built with AddressSanitizer refuses to run with any preloaded library. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
