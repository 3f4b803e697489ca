/* Creates many small files in one call, for `filler.py`. */
#define _FILE_OFFSET_BITS 64
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each is followed by its name, a zero byte and its content. */
typedef struct __attribute__((packed)) {
    long long seconds, nanoseconds;
    unsigned mode, uid, gid, name_size, size;
} File;

static int create(int directory, const File *file) {
    const char *name = (const char *)(file + 1), *content = name + file->name_size + 1;
    struct timespec time = {.tv_sec = file->seconds, .tv_nsec = file->nanoseconds};
    int made = openat(directory, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (made < 0) return 0;
    int is_whole = write(made, content, file->size) == (ssize_t)file->size &&
                   (file->uid == -1u || !fchown(made, file->uid, file->gid)) &&
                   !fchmod(made, file->mode) && !futimens(made, (struct timespec[]){time, time});
    return !close(made) && is_whole;
}

/* Stop at the first failure, and return how many files were finished. */
int create_files(int directory, const char *files, int count) {
    int done = 0;
    for (; done < count && create(directory, (const File *)files); done++)
        files += sizeof(File) + ((const File *)files)->name_size + 1 + ((const File *)files)->size;
    return done;
}
