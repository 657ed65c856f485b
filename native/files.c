/* Looking up and reading many small files, where Python would take the GIL for each system call. */
#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "loops.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* This many files are asked for at once, so that a cold disk has several requests to work on. */
enum { OPEN_AT_ONCE = 32 };

typedef struct {
    int64_t size, modified;
} Version;

static const Version NO_FILE = {-1, -1};

static Version version_of(const struct stat *status) {
    int64_t nanoseconds;
    bool overflows = __builtin_mul_overflow(status->st_mtim.tv_sec, 1000000000, &nanoseconds) ||
                     __builtin_add_overflow(nanoseconds, status->st_mtim.tv_nsec, &nanoseconds);
    if (overflows || !S_ISREG(status->st_mode)) return NO_FILE;
    return (Version){status->st_size, nanoseconds};
}

/* Takes the first path off `paths`. Returns false if there is none, or it is too long. */
static bool take_path(Buffer *paths, char path[PATH_MAX]) {
    const uint8_t *end = paths->size ? memchr(paths->data, 0, paths->size) : NULL;
    if (!end || end - paths->data >= PATH_MAX) return false;
    size_t length = end - paths->data;
    memcpy(path, paths->data, length);
    path[length] = 0;
    *paths = (Buffer){paths->data + length + 1, paths->size - length - 1};
    return true;
}

Status stat_files(Buffer paths, Buffer versions) {
    char path[PATH_MAX], folder[PATH_MAX] = "";
    int folder_fd = -1;
    size_t index = 0, count = versions.size / sizeof(Version);
    for (; index < count && take_path(&paths, path); index++) {
        /* Neighbours share a folder, whose path the kernel then walks only once. */
        const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
        size_t length = name - path;
        if (strncmp(folder, path, length) || folder[length]) {
            if (folder_fd >= 0) close(folder_fd);
            memcpy(folder, path, length);
            folder[length] = 0;
            folder_fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        }
        struct stat status;
        int failed = folder_fd < 0 ? stat(path, &status) : fstatat(folder_fd, name, &status, 0);
        Version version = failed ? NO_FILE : version_of(&status);
        memcpy(versions.data + index * sizeof version, &version, sizeof version);
    }
    if (folder_fd >= 0) close(folder_fd);
    return index == count && !paths.size ? OK : UNREAD;
}

static int open_ahead(Buffer *paths) {
    char path[PATH_MAX];
    if (!take_path(paths, path)) return -1;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
#ifdef POSIX_FADV_WILLNEED
    if (fd >= 0) posix_fadvise(fd, 0, 0, POSIX_FADV_WILLNEED);
#endif
    return fd;
}

/* Reads a file to the start of `out`, and takes that much off `out`. */
static Status read_file(int fd, Version expected, Buffer *out) {
    if ((uint64_t)expected.size > out->size) return WRONG_SIZE;
    struct stat status;
    if (!read_exactly(fd, 0, expected.size, out->data) || fstat(fd, &status)) return UNREAD;
    Version found = version_of(&status);
    if (found.size != expected.size || found.modified != expected.modified) return UNREAD;
    *out = (Buffer){out->data + expected.size, out->size - expected.size};
    return OK;
}

Status read_files(Buffer paths, Buffer versions, Buffer out) {
    Status status = OK;
    size_t count = versions.size / sizeof(Version);
    for (size_t first = 0; first < count && status == OK; first += OPEN_AT_ONCE) {
        int fds[OPEN_AT_ONCE];
        size_t group = count - first < OPEN_AT_ONCE ? count - first : OPEN_AT_ONCE;
        for (size_t at = 0; at < group; at++) fds[at] = open_ahead(&paths);
        for (size_t at = 0; at < group; at++) {
            Version version;
            memcpy(&version, versions.data + (first + at) * sizeof version, sizeof version);
            if (status == OK) status = read_file(fds[at], version, &out);
            if (fds[at] >= 0) close(fds[at]);
        }
    }
    return status == OK && out.size ? WRONG_SIZE : status;
}
