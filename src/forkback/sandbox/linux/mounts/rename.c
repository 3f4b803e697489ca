/* Without root, overlayfs answers EXDEV to renaming a directory that comes from a lower layer.
 * Preloaded into commands, this rebuilds such a directory in the upper layer and tries again. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#define DIRECTORY (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)

static int move(int from, const char *old, int to, const char *new, unsigned flags) {
    return syscall(SYS_renameat2, from, old, to, new, flags);
}

static int lift(int parent, const char *name);

static int move_child(int source, int target, const char *name) {
    struct stat status;
    if (fstatat(source, name, &status, AT_SYMLINK_NOFOLLOW))
        return errno == ENOENT ? 0 : -1; /* Listed twice, as `lift` made it anew. */
    if (!S_ISDIR(status.st_mode)) return move(source, name, target, name, 0);
    fchmodat(source, name, status.st_mode | S_IRWXU, 0); /* Moving a directory writes to it. */
    int result = move(source, name, target, name, 0);
    if (result && errno == EXDEV && !lift(source, name))
        result = move(source, name, target, name, 0);
    fchmodat(result ? source : target, name, status.st_mode, 0);
    return result;
}

static int move_children(int source, int target) {
    DIR *listing = fdopendir(openat(source, ".", DIRECTORY));
    if (!listing) return -1;
    int result = 0;
    for (struct dirent *entry; !result && (entry = readdir(listing));) {
        const char *name = entry->d_name;
        if (!strcmp(name, ".") || !strcmp(name, "..")) continue;
        result = move_child(source, target, name);
    }
    closedir(listing);
    return result;
}

/* The target first loses the ACLs that it inherited when it was made. */
static void copy_xattrs(int source, int target) {
    char *names = malloc(XATTR_LIST_MAX + XATTR_SIZE_MAX);
    if (!names) return;
    char *value = names + XATTR_LIST_MAX;
    fremovexattr(target, "system.posix_acl_access");
    fremovexattr(target, "system.posix_acl_default");
    ssize_t length = flistxattr(source, names, XATTR_LIST_MAX);
    for (ssize_t at = 0; at < length; at += strlen(names + at) + 1) {
        ssize_t size = fgetxattr(source, names + at, value, XATTR_SIZE_MAX);
        if (size >= 0) fsetxattr(target, names + at, value, size, 0);
    }
    free(names);
}

/* Replace a directory with an equal one in the upper layer. On failure it is left as it was. */
static int lift(int parent, const char *name) {
    char spare[64];
    struct stat status;
    int result = -1, source = openat(parent, name, DIRECTORY);
    if (source < 0) return -1;
    snprintf(spare, sizeof spare, ".forkback-rename-%ld", syscall(SYS_gettid));
    if (!fstat(source, &status) && !mkdirat(parent, spare, 0700)) {
        int target = openat(parent, spare, DIRECTORY);
        struct timespec times[2] = {status.st_atim, status.st_mtim};
        fchmod(source, status.st_mode | S_IRWXU);
        copy_xattrs(source, target);
        result = move_children(source, target) || move(parent, spare, parent, name, 0);
        if (result) {
            move_children(target, source);
            unlinkat(parent, spare, AT_REMOVEDIR);
        }
        fchmod(result ? source : target, status.st_mode);
        futimens(result ? source : target, times);
        close(target);
    }
    close(source);
    return result;
}

/* Open the directory that holds a path, and copy out the path's last name. */
static int open_parent(int from, const char *path, char name[static NAME_MAX + 1]) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/') end--;
    size_t start = end;
    while (start && path[start - 1] != '/') start--;
    char parent[start + 2];
    snprintf(parent, sizeof parent, "%.*s.", (int)start, path);
    snprintf(name, NAME_MAX + 1, "%.*s", (int)(end - start), path + start);
    return openat(from, parent, O_PATH | O_CLOEXEC);
}

int renameat2(int from, const char *old, int to, const char *new, unsigned flags) {
    int result = move(from, old, to, new, flags);
    if (!result || errno != EXDEV) return result;
    char name[NAME_MAX + 1], unused[NAME_MAX + 1];
    int source = open_parent(from, old, name), target = open_parent(to, new, unused);
    struct stat here, there;
    int lifted = !fstat(source, &here) && !fstat(target, &there) && here.st_dev == there.st_dev &&
                 !lift(source, name);
    close(source);
    close(target);
    errno = EXDEV;
    return lifted ? move(from, old, to, new, flags) : -1;
}

int renameat(int from, const char *old, int to, const char *new) {
    return renameat2(from, old, to, new, 0);
}

int rename(const char *old, const char *new) { return renameat2(AT_FDCWD, old, AT_FDCWD, new, 0); }
