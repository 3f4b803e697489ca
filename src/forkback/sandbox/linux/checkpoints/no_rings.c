/* Keeps programs from setting up rings for I/O, if they work just as well without them. CRIU
 * cannot dump io_uring, nor the older AIO without root.
 *
 * libuv, and so Node and uvloop, makes a ring for every event loop, and has no option against it.
 * MariaDB and MySQL make them by default. All use plain system calls where the kernel refuses.
 * Other programs may need their rings, and get them. */
#if defined __x86_64__ || defined __aarch64__

enum { IO_URING_SETUP = 425, NOT_IMPLEMENTED = 38, LARGEST_ERRNO = 4095 };
#define NEXT_LIBRARY ((void *)-1)

/* Declared here because reading the headers would take longer than all the rest of compiling. */
struct place { const char *file; void *rest[3]; };
int *__errno_location(void);
char *strstr(const char *, const char *);
extern char *program_invocation_short_name;
int dladdr(void *, struct place *) __attribute__((weak));
void *dlsym(void *, const char *) __attribute__((weak));

/* Node exports libuv's functions. uvloop has a copy that is hidden within its own library. */
static int is_libuv(void *caller) {
    struct place place;
    if (!dladdr || !dlsym) return 0;
    return dlsym(0, "uv_loop_init") || (dladdr(caller, &place) && strstr(place.file, "uvloop"));
}

/* Allocators call `syscall` before `dlsym` is safe to use, so this cannot look up the real one. */
static long enter_kernel(long number, long a, long b, long c, long d, long e, long f) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#endif
}

long syscall(long number, long a, long b, long c, long d, long e, long f) {
    int is_refused = number == IO_URING_SETUP && is_libuv(__builtin_return_address(0));
    long result = is_refused ? -NOT_IMPLEMENTED : enter_kernel(number, a, b, c, d, e, f);
    if (result >= 0 || result < -LARGEST_ERRNO) return result;
    *__errno_location() = -result;
    return -1;
}

/* The real function of that name, or null if this program is to do without it. */
static void *unless_innodb(const char *function) {
    const char *name = program_invocation_short_name;
    if (!dlsym || strstr(name, "mariadbd") || strstr(name, "mysqld")) return 0;
    return dlsym(NEXT_LIBRARY, function);
}

int io_uring_queue_init(unsigned entries, void *ring, unsigned flags) {
    int (*real)(unsigned, void *, unsigned) = unless_innodb("io_uring_queue_init");
    return real ? real(entries, ring, flags) : -NOT_IMPLEMENTED;
}

int io_setup(int events, void *context) {
    int (*real)(int, void *) = unless_innodb("io_setup");
    return real ? real(events, context) : -NOT_IMPLEMENTED;
}

#endif
