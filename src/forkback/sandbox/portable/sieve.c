/* Compares directories with the records of their last scan, for `sieve.py`.
 *
 * A record is MessagePack: a node id, and a map from each name to nil or to its fingerprint. The
 * names are in the order in which the directory listed them. Anything unexpected counts as a
 * change, and Python then scans that directory. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>

enum { SHORT_MAP = 0x80, SHORT_ARRAY = 0x90, NIL = 0xc0, BYTES = 0xc4, UNSIGNED = 0xcc };
enum { SIGNED = 0xd0, ARRAY = 0xdc, MAP = 0xde, CHANGED = -1 };

typedef struct {
    const unsigned char *next, *end;
    int has_failed;
} Reader;

static uint64_t take(Reader *from, int width) {
    uint64_t number = 0;
    from->has_failed |= from->end - from->next < width;
    while (width-- && !from->has_failed) number = number << 8 | *from->next++;
    return number;
}

static uint64_t take_count(Reader *from, int short_type, int long_type) {
    int type = take(from, 1);
    return type < long_type ? (uint64_t)type - short_type : take(from, type == long_type ? 2 : 4);
}

static Reader take_bytes(Reader *from) {
    unsigned form = take(from, 1) - BYTES;
    uint64_t length = form < 3 ? take(from, 1 << form) : UINT64_MAX;
    if ((from->has_failed |= length > (uint64_t)(from->end - from->next))) return *from;
    from->next += length;
    return (Reader){from->next - length, from->next, 0};
}

/* A negative number is passed over, and equals nothing. */
static int takes_number(Reader *from, __int128 wanted) {
    int type = take(from, 1), is_long = type >= UNSIGNED && type < SIGNED + 4;
    uint64_t number = is_long ? take(from, 1 << (type - UNSIGNED) % 4) : (uint64_t)type;
    return number == wanted && (is_long ? type < SIGNED : type < SHORT_MAP);
}

/* The fields are those of `files.fingerprint`. */
static int takes_fingerprint(Reader *from, const struct stat *status) {
    __int128 second = 1000000000;
    int is_same = take(from, 1) == (SHORT_ARRAY | 4);
    is_same &= takes_number(from, status->st_ino);
    is_same &= takes_number(from, status->st_ctim.tv_sec * second + status->st_ctim.tv_nsec);
    is_same &= takes_number(from, status->st_mtim.tv_sec * second + status->st_mtim.tv_nsec);
    return takes_number(from, status->st_size) && is_same && !from->has_failed;
}

static int takes_name(Reader *from, const char *name) {
    Reader found = take_bytes(from);
    size_t length = found.end - found.next;
    return !found.has_failed && length == strlen(name) && !memcmp(found.next, name, length);
}

/* A file with other names counts as changed, since the scan must see all of them together. */
static int64_t size_of_files(DIR *listing, Reader *record) {
    take(record, 1);
    take_bytes(record); /* The node id. */
    uint64_t unseen = take_count(record, SHORT_MAP, MAP);
    int64_t size = 0;
    for (struct dirent *each; errno = 0, each = readdir(listing);) {
        const char *name = each->d_name;
        struct stat status;
        if (!strcmp(name, ".") || !strcmp(name, "..")) continue;
        if (!unseen-- || !takes_name(record, name)) return CHANGED;
        if (each->d_type == DT_DIR) { /* It has a record of its own. */
            if (take(record, 1) != NIL) return CHANGED;
            continue;
        }
        if (fstatat(dirfd(listing), name, &status, AT_SYMLINK_NOFOLLOW) || status.st_nlink > 1 ||
            !takes_fingerprint(record, &status))
            return CHANGED;
        size += status.st_size;
    }
    return errno || unseen || record->has_failed ? CHANGED : size;
}

static int64_t check_next(int root, Reader *cases) {
    struct stat status = {0};
    const char *path = (const char *)take_bytes(cases).next;
    if (cases->has_failed) return CHANGED;
    DIR *listing = fdopendir(openat(root, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    int is_same = listing && !fstat(dirfd(listing), &status);
    is_same &= takes_fingerprint(cases, &status);
    Reader record = take_bytes(cases);
    int64_t size = is_same ? size_of_files(listing, &record) : CHANGED;
    if (listing) closedir(listing);
    return size;
}

/* `message` is one array with the path, the fingerprint and the record of each directory in turn.
 * For each, write the size of its files, or CHANGED. */
void sift(int root, const unsigned char *message, size_t length, int64_t *sizes, int count) {
    Reader cases = {message, message + length, 0};
    take_count(&cases, SHORT_ARRAY, ARRAY);
    while (count--) *sizes++ = check_next(root, &cases);
}
