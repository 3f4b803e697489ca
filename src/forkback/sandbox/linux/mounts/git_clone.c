/* Lets Git clone a local repository whose objects lie in a lower layer.
 *
 * Git links each object, and gives up if the link has another inode number than the original had.
 * Overlayfs often gives it another, as linking copies the file up. Git copies the objects instead
 * where it cannot link them, so this takes such a link back and says that it is impossible. */

/* Declared here because reading the headers would take longer than all the rest of compiling. */
struct status { unsigned long long before[4], inode, after[27]; };
int statx(int, const char *, int, unsigned, struct status *) __attribute__((weak));
int linkat(int, const char *, int, const char *, int);
int unlink(const char *);
int strcmp(const char *, const char *);
int *__errno_location(void);
extern char *program_invocation_short_name;

enum { WORKING_DIRECTORY = -100, NO_FOLLOW = 0x100, WANT_INODE = 0x100, CROSS_DEVICE = 18 };

static unsigned long long inode_of(const char *path) {
    struct status status;
    return statx(WORKING_DIRECTORY, path, NO_FOLLOW, WANT_INODE, &status) ? 0 : status.inode;
}

int link(const char *old, const char *new) {
    int is_git = statx && !strcmp(program_invocation_short_name, "git");
    unsigned long long original = is_git ? inode_of(old) : 0;
    int result = linkat(WORKING_DIRECTORY, old, WORKING_DIRECTORY, new, 0);
    if (result || !original || inode_of(new) == original) return result;
    unlink(new);
    *__errno_location() = CROSS_DEVICE;
    return -1;
}
