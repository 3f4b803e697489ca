/* Compares a directory with the record of its last scan, for `sieve.py`.
 *
 * A record is MessagePack: a node id, and a map from each name to nil or to its fingerprint. The
 * names are in the order in which the directory listed them. On anything unexpected this gives up,
 * and Python then looks at every name. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <dirent.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>

enum { SHORT_MAP = 0x80, FOUR_ITEMS = 0x94, NIL = 0xc0, BYTES = 0xc4, UNSIGNED = 0xcc, MAP = 0xde };
enum { BEFORE_MAP = 35 }; /* The headers of the record and of the id, and the id. */

typedef struct {
    const unsigned char *next, *end;
    int has_failed;
} Reader;

static uint64_t take(Reader *record, int width) {
    uint64_t number = 0;
    record->has_failed |= record->end - record->next < width;
    while (width-- && !record->has_failed) number = number << 8 | *record->next++;
    return number;
}

static uint64_t take_count(Reader *record) {
    int type = take(record, 1);
    return type < MAP ? (uint64_t)type - SHORT_MAP : take(record, type == MAP ? 2 : 4);
}

static int takes_number(Reader *record, __int128 wanted) {
    int type = take(record, 1), is_long = type >= UNSIGNED && type < UNSIGNED + 4;
    record->has_failed |= type >= SHORT_MAP && !is_long;
    return wanted == (is_long ? take(record, 1 << (type - UNSIGNED)) : (uint64_t)type);
}

static int takes_name(Reader *record, const char *name) {
    int is_same = take(record, 1) == BYTES && take(record, 1) == strlen(name);
    while (is_same && *name) is_same = take(record, 1) == (unsigned char)*name++;
    return is_same;
}

/* The fields are those of `files.fingerprint`. */
static int takes_fingerprint(Reader *record, const struct stat *status) {
    __int128 second = 1000000000;
    int is_same = takes_number(record, status->st_ino);
    is_same &= takes_number(record, status->st_ctim.tv_sec * second + status->st_ctim.tv_nsec);
    is_same &= takes_number(record, status->st_mtim.tv_sec * second + status->st_mtim.tv_nsec);
    return takes_number(record, status->st_size) && is_same;
}

static int compare(DIR *listing, Reader *record, char *names, int64_t *size) {
    uint64_t unseen = take_count(record);
    for (struct dirent *each; (each = readdir(listing));) {
        const char *name = each->d_name;
        struct stat status;
        if (!strcmp(name, ".") || !strcmp(name, "..")) continue;
        if (!unseen-- || !takes_name(record, name)) return 0;
        int type = take(record, 1);
        if (type != NIL) {
            if (type != FOUR_ITEMS || fstatat(dirfd(listing), name, &status, AT_SYMLINK_NOFOLLOW) ||
                status.st_nlink > 1)
                return 0;
            if (takes_fingerprint(record, &status)) {
                *size += status.st_size;
                continue;
            }
        }
        names = stpcpy(stpcpy(names, name), "/");
    }
    return !unseen && !record->has_failed;
}

/* Write the names that may have changed, each followed by a slash, and add up the sizes of the
 * others. `names` has room for as many bytes as the record. Return 0 to give up. */
int sift(int directory, const unsigned char *bytes, int length, char *names, int64_t *size) {
    if (length <= BEFORE_MAP) return 0;
    DIR *listing = fdopendir(openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!listing) return 0;
    Reader record = {bytes + BEFORE_MAP, bytes + length, 0};
    int has_compared = compare(listing, &record, names, size);
    closedir(listing);
    return has_compared;
}
