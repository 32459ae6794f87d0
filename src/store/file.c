/* A store in a directory. The layout, which docs/discovery.md also gives, never changes:
 *
 *     format      "towline store 1\n"
 *     lock        Empty. Whoever changes a key holds a lock on one byte of it.
 *     HASH        One key: "EXPIRY KEY_SIZE VALUE_SIZE\n", the key, and the value.
 *     HASH.new    Its next state, until that is renamed.
 *
 * HASH is the key's SHA-256 in hexadecimal, so no key is ever a path; its first six bytes choose
 * the lock's byte. EXPIRY is in nanoseconds since 1970, or 0 for never. Readers take no lock, and
 * the kernel frees a dead writer's. */
#include "core/folder.h"
#include "core/process.h"
#include "peer/hmac.h"
#include "store/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT_WORDS "towline store "
#define HEAD_FORMAT "%" PRIu64 " %zu %zu\n"

enum { FORMAT = 1, HASH_TEXT = 64, HEAD_MAX = 64, NAME_ROOM = HASH_TEXT + 8 };

typedef struct file_store {
    tow_store store;
    uint64_t timeout;
    char *url;
    char path[PATH_MAX - NAME_ROOM];
} file_store;

/* The parsed content of a key's file. `key` is NULL if the file does not exist. */
typedef struct record {
    char *bytes;
    const char *key;
    tow_entry entry;
} record;

static const char *path_of(const file_store *files, const char *name, char path[PATH_MAX])
{
    stpcpy(stpcpy(stpcpy(path, files->path), "/"), name);
    return path;
}

static tow_status fail_on(const char *action, const char *path)
{
    char text[TOW_TEXT_MAX / 2];
    int error = errno;
    tow_format(text, sizeof text, "%s %s, for the store", action, path);
    errno = error;
    return tow_fail_errno(text);
}

static void name_of(const char *key, char name[HASH_TEXT + 1])
{
    tow_digest hash = tow_sha256(key, strlen(key));
    for (size_t i = 0; i < sizeof hash.bytes; i++)
        (void)snprintf(name + 2 * i, 3, "%02x", hash.bytes[i]);
}

/* Reads up to `most` bytes, and gives the size of the whole file. `bytes->data` is NULL if the file
 * does not exist. */
static tow_status read_file(const char *path, size_t most, tow_bytes *bytes, size_t *size)
{
    struct stat info;
    *bytes = (tow_bytes){0};
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? TOW_OK : fail_on("open", path);
    tow_status status = fstat(fileno(file), &info) == 0 ? TOW_OK : fail_on("examine", path);
    if (status == TOW_OK) {
        *size = (size_t)info.st_size;
        size_t wanted = TOW_MIN(*size, most);
        char *data = calloc(1, wanted + 1);
        if (data && fread(data, 1, wanted, file) == wanted) {
            *bytes = (tow_bytes){data, wanted};
        } else {
            status = data ? fail_on("read", path) : tow_fail_memory();
            free(data);
        }
    }
    (void)fclose(file);
    return status;
}

/* Members' records hold their nodes' secrets, so only those who may write to the directory can read
 * its files. */
static FILE *create_file(const char *directory, const char *path)
{
    struct stat info;
    if (stat(directory, &info) != 0)
        return NULL;
    mode_t writers = info.st_mode & (S_IWGRP | S_IWOTH), readers = writers << 1;
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600 | writers | readers);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (fd >= 0 && !file)
        close(fd);
    return file;
}

/* Writes `temporary` and renames it, so that readers see the whole new file or the whole old one.
 */
static tow_status replace_file(const file_store *files, const char *path, const char *temporary,
                               const char *text, tow_bytes bytes)
{
    FILE *file = create_file(files->path, temporary);
    if (!file)
        return fail_on("create", temporary);
    bool written = fputs(text, file) >= 0 && fwrite(bytes.data, 1, bytes.size, file) == bytes.size;
    if (fclose(file) == 0 && written && rename(temporary, path) == 0)
        return TOW_OK;
    tow_status status = fail_on("write", path);
    unlink(temporary);
    return status;
}

static bool parse(tow_bytes bytes, size_t size, record *found)
{
    char *text = bytes.data, *end, head[HEAD_MAX];
    uint64_t expiry = strtoull(text, &end, 10);
    size_t key_size = strtoull(end, &end, 10), value_size = strtoull(end, &end, 10);
    size_t length = (size_t)snprintf(head, sizeof head, HEAD_FORMAT, expiry, key_size, value_size);
    if (key_size > TOW_KEY_MAX || value_size > TOW_VALUE_MAX ||
        size != length + key_size + value_size || memcmp(text, head, length) != 0)
        return false;
    /* The key moves back by one, to make room for its null byte. */
    char *key = memmove(text + length - 1, text + length, key_size);
    key[key_size] = 0;
    *found = (record){text, key, {{key + key_size + 1, value_size}, expiry ? expiry : TOW_NEVER}};
    return true;
}

/* `found->entry.value` is valid only if `with_value` is set. The caller frees `found->bytes`. */
static tow_status read_record(const file_store *files, const char *name, bool with_value,
                              record *found)
{
    char path[PATH_MAX];
    tow_bytes bytes;
    size_t size, most = HEAD_MAX + TOW_KEY_MAX + (with_value ? TOW_VALUE_MAX : 0);
    *found = (record){0};
    tow_status status = read_file(path_of(files, name, path), most, &bytes, &size);
    if (status != TOW_OK || !bytes.data || parse(bytes, size, found))
        return status;
    free(bytes.data);
    return tow_fail(TOW_MISMATCH, "the store's file %s is damaged. Delete it, or set its key again",
                    path);
}

static bool is_unexpired(const record *found)
{
    return found->key && found->entry.expiry > tow_clock(CLOCK_REALTIME);
}

static tow_status write_format(const file_store *files, const char *path)
{
    char temporary[PATH_MAX], name[NAME_ROOM], text[32];
    uint64_t unique;
    tow_status status = tow_random(&unique, sizeof unique);
    if (status == TOW_OK && !tow_make_private_folder(files->path))
        status = fail_on("create", files->path); /* Members' records hold their nodes' secrets. */
    if (status != TOW_OK)
        return status;
    (void)snprintf(name, sizeof name, "format.%016" PRIx64 ".new", unique);
    (void)snprintf(text, sizeof text, FORMAT_WORDS "%d\n", FORMAT);
    return replace_file(files, path, path_of(files, name, temporary), text, (tow_bytes){"", 0});
}

/* This runs when the store opens and before each change, since the directory may have been removed
 * or replaced. */
static tow_status check_format(const file_store *files)
{
    char path[PATH_MAX];
    tow_bytes text;
    size_t size, words = strlen(FORMAT_WORDS);
    tow_status status = read_file(path_of(files, "format", path), HEAD_MAX, &text, &size);
    if (status != TOW_OK || !text.data)
        return status == TOW_OK ? write_format(files, path) : status;
    bool ours = strncmp(text.data, FORMAT_WORDS, words) == 0;
    long format = ours ? strtol((char *)text.data + words, NULL, 10) : 0;
    free(text.data);
    if (format > FORMAT)
        return tow_fail(TOW_UNSUPPORTED,
                        "the store in %s has format %ld, and this towline reads %d. Upgrade "
                        "towline, or use another directory",
                        files->path, format, FORMAT);
    if (format < 1)
        return tow_fail(TOW_INVALID, "%s is not a store's: use another directory", path);
    return TOW_OK;
}

/* Locks the byte that stands for `name`. tow_socket_adopt() has a forked child close its copy of
 * `*fd`, which would otherwise keep the lock after this process has died. */
static tow_status lock(const file_store *files, const char *name, uint64_t timeout, int *fd)
{
    char path[PATH_MAX], digits[13] = "";
    memcpy(digits, name, 12);
    struct flock range = {F_WRLCK, SEEK_SET, .l_start = strtoll(digits, NULL, 16), .l_len = 1};
    *fd = tow_socket_adopt(open(path_of(files, "lock", path), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    tow_status status = *fd < 0 ? fail_on("open", path) : TOW_OK;
    uint64_t deadline = tow_now() + timeout, pause = 0;
    while (status == TOW_OK && fcntl(*fd, F_OFD_SETLK, &range) != 0) {
        if (errno != EAGAIN && errno != EACCES)
            status = fail_on("lock", path);
        else if (tow_now() >= deadline)
            status = tow_fail(TOW_TIMEOUT,
                              "another process has held a key of the store in %s for %g s. Check "
                              "that it is not frozen",
                              files->path, tow_to_seconds(timeout));
        else
            status = tow_store_pause(&pause, deadline);
    }
    return status;
}

static void unlock(int fd)
{
    if (fd >= 0)
        fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    tow_socket_close(&fd);
}

static tow_status write_record(const file_store *files, const char *name, const char *key,
                               tow_entry entry)
{
    char path[PATH_MAX], temporary[PATH_MAX], head[HEAD_MAX + TOW_KEY_MAX];
    stpcpy(stpcpy(temporary, path_of(files, name, path)), ".new");
    if (!entry.value.data) {
        unlink(temporary);
        return unlink(path) == 0 || errno == ENOENT ? TOW_OK : fail_on("remove", path);
    }
    (void)snprintf(head, sizeof head, HEAD_FORMAT "%s",
                   entry.expiry == TOW_NEVER ? 0 : entry.expiry, strlen(key), entry.value.size,
                   key);
    return replace_file(files, path, temporary, head, entry.value);
}

static tow_status write_key(const file_store *files, const char *name,
                            const tow_store_request *request, tow_store_reply *reply)
{
    record old = {0};
    tow_update change;
    int fd = -1;
    tow_status status = check_format(files);
    if (status == TOW_OK)
        status = lock(files, name, files->timeout, &fd);
    if (status == TOW_OK && request->opcode != TOW_SET)
        status = read_record(files, name, true, &old);
    if (status == TOW_OK)
        status = tow_store_request_apply(request, is_unexpired(&old) ? old.entry : (tow_entry){0},
                                         tow_clock(CLOCK_REALTIME), &change, reply);
    if (status == TOW_OK && change.made)
        status = write_record(files, name, request->key, change.entry);
    free(old.bytes);
    unlock(fd);
    return status;
}

/* Failures are ignored, since readers already treat an expired key as absent. */
static void remove_expired(const file_store *files, const char *name)
{
    record old = {0};
    int fd;
    if (lock(files, name, 0, &fd) == TOW_OK && read_record(files, name, false, &old) == TOW_OK &&
        !is_unexpired(&old))
        write_record(files, name, "", (tow_entry){0});
    free(old.bytes);
    unlock(fd);
}

static tow_status list_keys(const file_store *files, const char *prefix, tow_bytes *listing)
{
    DIR *directory = opendir(files->path);
    if (!directory)
        return errno == ENOENT ? TOW_OK : fail_on("list", files->path);
    size_t capacity = 0;
    tow_status status = TOW_OK;
    const struct dirent *file = readdir(directory);
    for (; file && status == TOW_OK; file = readdir(directory)) {
        const char *name = file->d_name;
        if (strspn(name, "0123456789abcdef") != HASH_TEXT || name[HASH_TEXT])
            continue;
        record found;
        status = read_record(files, name, false, &found);
        if (status == TOW_MISMATCH)
            status = TOW_OK;
        if (found.key && !is_unexpired(&found))
            remove_expired(files, name);
        else if (found.key && strncmp(found.key, prefix, strlen(prefix)) == 0)
            status = tow_listing_add(listing, &capacity, found.key);
        free(found.bytes);
    }
    closedir(directory);
    if (status != TOW_OK)
        free(listing->data);
    return status;
}

static tow_status answer(tow_store *store, const tow_store_request *request, tow_store_reply *reply)
{
    const file_store *files = (file_store *)store;
    if (request->opcode == TOW_KEYS)
        return list_keys(files, request->key, &reply->bytes);
    char name[HASH_TEXT + 1];
    name_of(request->key, name);
    if (request->opcode != TOW_GET)
        return write_key(files, name, request, reply);
    record found;
    tow_status status = read_record(files, name, true, &found);
    if (status == TOW_OK)
        status = is_unexpired(&found) ? tow_bytes_copy(found.entry.value, &reply->bytes)
                                      : tow_fail(TOW_NOT_FOUND, "no such key");
    free(found.bytes);
    return status;
}

static void destroy(tow_store *store)
{
    free(((file_store *)store)->url);
    free(store);
}

tow_status tow_file_store_open(const char *url, const char *path, uint64_t timeout,
                               tow_store **store)
{
    static const tow_store_kind kind = {.answer = answer, .destroy = destroy};
    file_store *files = malloc(sizeof *files);
    if (!files)
        return tow_fail_memory();
    files->url = strdup(url);
    files->timeout = timeout;
    tow_store_init(&files->store, &kind, files->url);
    tow_status status = files->url ? TOW_OK : tow_fail_memory();
    if (status == TOW_OK && !memccpy(files->path, path, 0, sizeof files->path))
        status = tow_fail(TOW_INVALID, "the store's path is too long: use at most %zu bytes",
                          sizeof files->path - 1);
    if (status == TOW_OK)
        status = check_format(files);
    if (status == TOW_OK)
        *store = &files->store;
    else
        destroy(&files->store);
    return status;
}
