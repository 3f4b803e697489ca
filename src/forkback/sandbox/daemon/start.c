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
int getpid(void);
const char *gnu_get_libc_version(void) __attribute__((weak));

enum { READ_AND_WRITE = 3, PRIVATE_AND_ANONYMOUS = 0x22, LONGEST_PATH = 4096 };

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

/* Without this, a program built with AddressSanitizer refuses to run with any preloaded library. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
