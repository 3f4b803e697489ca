/* Starts a program in an image, which may have no setsid, setpriv or Python, and any C library.
 * So this uses none, and is linked statically. PROGRAM is an absolute path.
 *
 *   launch session PROGRAM...                  in a new session, as setsid does
 *   launch background PROGRAM...               the same, without waiting for it
 *   launch terminal PROGRAM...                 on a new terminal, copied to and from our streams
 *   launch user UID GID GROUP... -- PROGRAM... as another user
 *   launch pretend UID GID -- PROGRAM...       as the user whom one_id.c is to show */
#include <sys/syscall.h>

enum { CHILD_ENDED = 17, READ_WRITE_NO_TTY = 0x102, HERE = -100, READABLE = 1, INTERRUPTED = -4 };
enum { UNLOCK = 0x40045431, OPEN_PEER = 0x5441, TAKE_TERMINAL = 0x540E };
enum { LIMIT_FOR_GROUPS = 5, LIMIT_FOR_USERS = 10, ID_BITS = 21, MOST_GROUPS = 1024, FAILED = 126 };

static long call(long number, long a, long b, long c, long d) {
#if defined __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8)
                     : "rcx", "r11", "memory");
    return number;
}
__asm__(".globl _start\n_start: mov %rsp, %rdi\n call start");
#elif defined __aarch64__
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
    return x0;
}
__asm__(".globl _start\n_start: mov x0, sp\n bl start");
#else
#error This architecture is not supported.
#endif

static void leave(int status) { call(SYS_exit_group, status, 0, 0, 0); }

static long checked(long result) {
    static const char message[] = "forkback: the command could not be started\n";
    if (result >= 0) return result;
    call(SYS_write, 2, (long)message, sizeof message - 1, 0);
    leave(FAILED);
    return result;
}

static long fork_child(void) { return checked(call(SYS_clone, CHILD_ENDED, 0, 0, 0)); }

static unsigned long number(const char *text) {
    unsigned long value = 0;
    while (*text) value = value * 10 + (*text++ - '0');
    return value;
}

/* Returns whether the source has more to give. */
static int copy(int source, int target) {
    char buffer[4096];
    long size = call(SYS_read, source, (long)buffer, sizeof buffer, 0), written = 0;
    for (long at = 0; at < size && written >= 0; at += written)
        written = call(SYS_write, target, (long)(buffer + at), size - at, 0);
    return size > 0 || size == INTERRUPTED;
}

/* Only the child returns from this. */
static void enter_terminal(void) {
    int unlocked = 0;
    long screen = checked(call(SYS_openat, HERE, (long)"/dev/ptmx", READ_WRITE_NO_TTY, 0));
    checked(call(SYS_ioctl, screen, UNLOCK, (long)&unlocked, 0));
    long terminal = checked(call(SYS_ioctl, screen, OPEN_PEER, READ_WRITE_NO_TTY, 0));
    long child = fork_child();
    if (!child) {
        call(SYS_setsid, 0, 0, 0, 0);
        call(SYS_ioctl, terminal, TAKE_TERMINAL, 0, 0);
        for (int stream = 0; stream < 3; stream++) call(SYS_dup3, terminal, stream, 0, 0);
        call(SYS_close, screen, 0, 0, 0);
        call(SYS_close, terminal, 0, 0, 0);
        return;
    }
    call(SYS_close, terminal, 0, 0, 0);
    struct { int source; short wanted, seen; } watched[] = {{screen, READABLE}, {0, READABLE}};
    for (;;) {
        if (call(SYS_ppoll, (long)watched, 2, 0, 0) < 0) continue;
        if (watched[0].seen && !copy(screen, 1)) break;
        if (watched[1].seen && !copy(0, screen)) watched[1].source = -1;
    }
    call(SYS_wait4, child, 0, 0, 0);
    leave(0);
}

static void pretend(int limit, unsigned long id) {
    unsigned long values[] = {~(id << 2 * ID_BITS | id << ID_BITS | id), ~0ul};
    checked(call(SYS_prlimit64, 0, limit, (long)values, 0));
}

/* Returns the arguments that follow the `--`. */
static char **change_user(char **words, int is_real) {
    unsigned long user = number(*words++), group = number(*words++);
    unsigned groups[MOST_GROUPS], count = 0;
    for (; **words != '-'; words++)
        if (count < MOST_GROUPS) groups[count++] = number(*words);
    if (is_real) {
        checked(call(SYS_setgroups, count, (long)groups, 0, 0));
        checked(call(SYS_setresgid, group, group, group, 0));
        checked(call(SYS_setresuid, user, user, user, 0));
    } else {
        pretend(LIMIT_FOR_USERS, user);
        pretend(LIMIT_FOR_GROUPS, group);
    }
    return words + 1;
}

__attribute__((used)) void start(long *stack) {
    char **arguments = (char **)(stack + 1), **program = arguments + 2;
    char mode = stack[0] > 2 ? *arguments[1] : 0;
    if (mode == 'b' && fork_child()) leave(0);
    if (mode == 'b' || mode == 's') call(SYS_setsid, 0, 0, 0, 0);
    else if (mode == 't') enter_terminal();
    else if (mode == 'u' || mode == 'p') program = change_user(program, mode == 'u');
    else leave(FAILED);
    checked(call(SYS_execve, (long)*program, (long)program, (long)(arguments + stack[0] + 1), 0));
}
