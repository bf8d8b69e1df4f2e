// Preloaded into a member, to note what a power cut would leave. `power.rs` reads the notes.
//
// $SYNC_RECORD/journal gets "file INODE WRITTEN LENGTH" for each synced file, where only zeros follow
// WRITTEN, and "folder PATH NAME INODE ..." for each synced folder, with tabs between. Every file named
// is also linked as $SYNC_RECORD/INODE.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;

static int keep(int folder, const char *name, ino_t inode) {
    char kept[PATH_MAX];
    snprintf(kept, sizeof kept, "%s/%lu", getenv("SYNC_RECORD"), (unsigned long)inode);
    return linkat(folder, name, AT_FDCWD, kept, AT_SYMLINK_FOLLOW) == 0 || errno == EEXIST;
}

static long before_zeros(const char *path, long end) {
    char block[4096];
    int file = open(path, O_RDONLY);
    for (long left = 0; end > 0 && left == 0; end += left) {
        left = end < (long)sizeof block ? end : (long)sizeof block;
        end -= left;
        if (pread(file, block, left, end) != left) abort();
        while (left > 0 && block[left - 1] == 0) left--;
    }
    close(file);
    return end;
}

static void describe(int descriptor, FILE *note) {
    char link[64], path[PATH_MAX] = {0};
    struct stat status;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (fstat(descriptor, &status) != 0 || readlink(link, path, sizeof path - 1) < 0) abort();
    if (!S_ISDIR(status.st_mode)) {
        keep(AT_FDCWD, link, status.st_ino);
        fprintf(note, "file\t%lu\t%ld\t%ld\n", (unsigned long)status.st_ino, before_zeros(link, status.st_size),
                (long)status.st_size);
        return;
    }
    DIR *folder = opendir(path);
    fprintf(note, "folder\t%s", path);
    for (struct dirent *entry; (entry = readdir(folder));) {
        if (entry->d_type != DT_DIR && keep(dirfd(folder), entry->d_name, entry->d_ino))
            fprintf(note, "\t%s\t%lu", entry->d_name, (unsigned long)entry->d_ino);
    }
    fprintf(note, "\n");
    closedir(folder);
}

// A sync covers what was there when it began, and counts only once it has ended.
static int sync_and_record(const char *call, int descriptor) {
    char *text, path[PATH_MAX];
    size_t length;
    pthread_mutex_lock(&one_at_a_time);
    FILE *note = open_memstream(&text, &length);
    describe(descriptor, note);
    fclose(note);
    int outcome = ((int (*)(int))dlsym(RTLD_NEXT, call))(descriptor);
    snprintf(path, sizeof path, "%s/journal", getenv("SYNC_RECORD"));
    int journal = open(path, O_WRONLY | O_APPEND | O_CREAT, 0600);
    if (outcome != 0 || write(journal, text, length) != (ssize_t)length) abort();
    close(journal);
    free(text);
    pthread_mutex_unlock(&one_at_a_time);
    return 0;
}

int fsync(int descriptor) { return sync_and_record("fsync", descriptor); }

int fdatasync(int descriptor) { return sync_and_record("fdatasync", descriptor); }
