/* Lets programs in an image change owners and users, where the sandbox has only one real id.
 *
 * Without root, the kernel knows only the image's root, and refuses every other id. So this library
 * answers in its place. It guards nothing: every process keeps root's access to the branch.
 *
 * - A process's ids are kept in two resource limits that Linux no longer enforces. Limits survive
 *   fork, exec and a checkpoint. Each holds a saved, a real and an effective id, inverted so that
 *   "unlimited" stands for root.
 * - A file's owner is kept in an extended attribute, which snapshots hold. A file with none belongs
 *   to whoever asks, so a server finds that it owns the files that it made.
 *
 * A seccomp filter would reach static programs too, but CRIU cannot dump one without root. */
#include <sys/syscall.h>

/* Declared here so that the library needs no particular C library, nor any version of one. */
long syscall(long, ...);
int snprintf(char *, unsigned long, const char *, ...);
int strncmp(const char *, const char *, unsigned long);
int access(const char *, int), execvpe(const char *, char *const *, char *const *);
int *__errno_location(void);
extern char **environ;

typedef unsigned id;
struct ids { id effective, real, saved; };
struct owner { id user, group; };

#define OWNER "user.forkback.owner"
#define PRELOAD "LD_PRELOAD="
#define SELF "/dev/.forkback/image.so"
#define UNCHANGED ((id)-1)
enum { GROUPS = 5, USERS = 10, HERE = -100, NO_FOLLOW = 0x100, EMPTY_PATH = 0x1000 };
enum { ID_BITS = 21, LARGEST_ID = (1 << ID_BITS) - 1, NOT_PERMITTED = 1, INVALID = 22 };
enum { READABLE = 4, SOCKET_LEVEL = 1, PEER = 17, LONGEST_PATH = 4200, OWNER_IN_STATX = 20 };
#if defined __x86_64__
enum { OWNER_IN_STAT = 28 };
#elif defined __aarch64__
enum { OWNER_IN_STAT = 24 };
#else
#error This architecture is not supported.
#endif

static struct ids ids_of(long pid, long kind) {
    unsigned long limit[2] = {~0ul};
    syscall(SYS_prlimit64, pid, kind, 0L, limit);
    /* A limit that someone really set is far lower. */
    unsigned long packed = limit[0] >> 63 ? ~limit[0] : 0;
    return (struct ids){packed & LARGEST_ID, packed >> ID_BITS & LARGEST_ID, packed >> 2 * ID_BITS};
}

static int fail(int error) { return *__errno_location() = error, -1; }

/* Servers check that they cannot become root again, so the usual rule holds. */
static int change(long kind, id real, id effective, id saved) {
    struct ids now = ids_of(0, kind);
    id wanted[] = {saved, real, effective}, present[] = {now.saved, now.real, now.effective};
    unsigned long limit[] = {0, ~0ul};
    for (int at = 0; at < 3; at++) {
        id new = wanted[at] == UNCHANGED ? present[at] : wanted[at];
        int is_held = new == now.real || new == now.effective || new == now.saved;
        if (new > LARGEST_ID) return fail(INVALID);
        if (!is_held && ids_of(0, USERS).effective) return fail(NOT_PERMITTED);
        limit[0] = limit[0] << ID_BITS | new;
    }
    limit[0] = ~limit[0];
    return syscall(SYS_prlimit64, 0L, kind, limit, 0L);
}

static int change_all(long kind, id new) {
    id others = ids_of(0, USERS).effective ? UNCHANGED : new;
    return change(kind, others, new, others);
}

static int change_two(long kind, id real, id effective) {
    struct ids now = ids_of(0, kind);
    if (real == UNCHANGED && (effective == UNCHANGED || effective == now.real))
        return change(kind, real, effective, UNCHANGED);
    return change(kind, real, effective, effective == UNCHANGED ? now.effective : effective);
}

/* As the kernel does for a new program, this makes the saved ids the effective ones. */
__attribute__((constructor)) static void forget_saved_ids(void) {
    for (long kind = GROUPS; kind <= USERS; kind += USERS - GROUPS) {
        struct ids now = ids_of(0, kind);
        if (now.saved != now.effective) change(kind, UNCHANGED, UNCHANGED, now.effective);
    }
}

#define ID_CALLS(name, kind)                                                                    \
    id get##name(void) { return ids_of(0, kind).real; }                                         \
    id gete##name(void) { return ids_of(0, kind).effective; }                                   \
    int getres##name(id *real, id *effective, id *saved) {                                      \
        struct ids now = ids_of(0, kind);                                                       \
        return *real = now.real, *effective = now.effective, *saved = now.saved, 0;             \
    }                                                                                           \
    int set##name(id new) { return change_all(kind, new); }                                     \
    int sete##name(id new) { return change(kind, UNCHANGED, new, UNCHANGED); }                  \
    int setre##name(id real, id effective) { return change_two(kind, real, effective); }        \
    int setres##name(id real, id effective, id saved) { return change(kind, real, effective, saved); }
ID_CALLS(uid, USERS)
ID_CALLS(gid, GROUPS)

int setgroups(unsigned long count, const id *groups) { return 0; }
int initgroups(const char *user, id group) { return 0; }
int getgroups(int room, id *groups) { return 0; }

/* PostgreSQL asks who is at the other end of a socket. */
int getsockopt(int socket, int level, int option, void *value, unsigned *size) {
    struct { int pid; struct owner owner; } *peer = value;
    int result = syscall(SYS_getsockopt, (long)socket, (long)level, (long)option, value, size);
    if (!result && level == SOCKET_LEVEL && option == PEER && *size == sizeof *peer && peer->pid)
        peer->owner = (struct owner){
            ids_of(peer->pid, USERS).effective, ids_of(peer->pid, GROUPS).effective};
    return result;
}

/* `su -`, `service` and `env -i` clear the variables, and the next program would be root again.
 * But in a chroot this library is out of reach, and the loader would complain about it. */
static int execute(const char *program, char *const *arguments, char *const *variables, int search) {
    int count = 0, kept = 0, is_hidden = access(SELF, READABLE), has_preload = 0;
    while (variables && variables[count]) count++;
    char *all[count + 2];
    for (int at = 0; at < count; at++) {
        has_preload |= !strncmp(variables[at], PRELOAD, sizeof PRELOAD - 1);
        if (!is_hidden || strncmp(variables[at], PRELOAD SELF, sizeof(PRELOAD SELF) - 1))
            all[kept++] = variables[at];
    }
    if (!has_preload && !is_hidden) all[kept++] = PRELOAD SELF;
    all[kept] = 0;
    return search ? execvpe(program, arguments, all) : syscall(SYS_execve, program, arguments, all);
}

/* Perl starts its shell with this one. */
int execl(const char *path, const char *first, ...) {
    __builtin_va_list rest;
    int count = 1;
    __builtin_va_start(rest, first);
    while (first && __builtin_va_arg(rest, char *)) count++;
    __builtin_va_end(rest);
    char *arguments[count + 1];
    arguments[0] = (char *)first;
    __builtin_va_start(rest, first);
    for (int at = 1; at <= count; at++) arguments[at] = first ? __builtin_va_arg(rest, char *) : 0;
    __builtin_va_end(rest);
    return execute(path, arguments, environ, 0);
}

int execv(const char *path, char *const *arguments) { return execute(path, arguments, environ, 0); }
int execvp(const char *name, char *const *arguments) { return execute(name, arguments, environ, 1); }

int execve(const char *path, char *const *arguments, char *const *variables) {
    return execute(path, arguments, variables, 0);
}

/* Makes one of three calls on a file's attribute, which follow links, do not, or take no path. */
static long on_attribute(const long calls[3], int parent, const char *path, int flags, void *owner) {
    char whole[LONGEST_PATH];
    int saved = *__errno_location(), is_open = !path || !*path;
    if (!is_open && *path != '/' && parent != HERE) {
        snprintf(whole, sizeof whole, "/proc/self/fd/%d/%s", parent, path);
        path = whole;
    }
    long call = calls[is_open ? 2 : !!(flags & NO_FOLLOW)];
    long result = syscall(call, is_open ? parent : (long)path, OWNER, owner, sizeof(struct owner), 0L);
    *__errno_location() = saved;
    return result;
}

static const long READ[] = {SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr};
static const long WRITE[] = {SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr};
static const long REMOVE[] = {SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr};

static void show_owner(int parent, const char *path, int flags, struct owner *owner) {
    if (owner->user || on_attribute(READ, parent, path, flags, owner) == sizeof *owner) return;
    *owner = (struct owner){ids_of(0, USERS).effective, ids_of(0, GROUPS).effective};
}

static int status_of(int parent, const char *path, char *status, int flags) {
    int result = syscall(SYS_newfstatat, (long)parent, path, status, (long)flags);
    if (!result) show_owner(parent, path, flags, (struct owner *)(status + OWNER_IN_STAT));
    return result;
}

int statx(int parent, const char *path, int flags, unsigned wanted, char *status) {
    int result = syscall(SYS_statx, (long)parent, path, (long)flags, (long)wanted, status);
    if (!result) show_owner(parent, path, flags, (struct owner *)(status + OWNER_IN_STATX));
    return result;
}

static int status_of_open(int file, char *status) {
    int result = syscall(SYS_fstat, (long)file, status);
    if (!result) show_owner(file, "", 0, (struct owner *)(status + OWNER_IN_STAT));
    return result;
}

/* Before version 2.33, glibc had only the forms that begin with a version number. */
#define STAT_CALLS(bits)                                                                          \
    int stat##bits(const char *p, char *s) { return status_of(HERE, p, s, 0); }                   \
    int lstat##bits(const char *p, char *s) { return status_of(HERE, p, s, NO_FOLLOW); }          \
    int fstat##bits(int file, char *s) { return status_of_open(file, s); }                        \
    int fstatat##bits(int at, const char *p, char *s, int f) { return status_of(at, p, s, f); }   \
    int __xstat##bits(int v, const char *p, char *s) { return status_of(HERE, p, s, 0); }         \
    int __lxstat##bits(int v, const char *p, char *s) { return status_of(HERE, p, s, NO_FOLLOW); } \
    int __fxstat##bits(int v, int file, char *s) { return status_of_open(file, s); }              \
    int __fxstatat##bits(int v, int at, const char *p, char *s, int f) {                          \
        return status_of(at, p, s, f);                                                            \
    }
STAT_CALLS()
STAT_CALLS(64)

/* Symlinks, sockets and pipes can hold no attribute, so their change of owner is forgotten. */
static int change_owner(int parent, const char *path, id user, id group, int flags) {
    unsigned long status[32];
    if (status_of(parent, path, (char *)status, flags)) return -1;
    struct owner owner = *(struct owner *)((char *)status + OWNER_IN_STAT);
    if (user != UNCHANGED) owner.user = user;
    if (group != UNCHANGED) owner.group = group;
    on_attribute(owner.user || owner.group ? WRITE : REMOVE, parent, path, flags, &owner);
    return 0;
}

int chown(const char *path, id user, id group) { return change_owner(HERE, path, user, group, 0); }
int fchown(int file, id user, id group) { return change_owner(file, "", user, group, EMPTY_PATH); }

int lchown(const char *path, id user, id group) {
    return change_owner(HERE, path, user, group, NO_FOLLOW);
}

int fchownat(int parent, const char *path, id user, id group, int flags) {
    return change_owner(parent, path, user, group, flags);
}
