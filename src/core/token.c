/* A new token is written to a draft, which then gets the file's name only if that is still free. So
 * of processes that race, one wins, all read its token, and none reads half of one. */
#include "core/token.h"

#include "core/process.h"
#include "core/status.h"
#include "core/text.h"

#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RANDOM_BYTES = 32 };

/* As the XDG specification asks, a folder that is not absolute is passed over. */
static bool join_path(const char *folder, const char *rest, char path[PATH_MAX])
{
    char copy[PATH_MAX];
    (void)snprintf(copy, sizeof copy, "%s", folder ? folder : "");
    folder = tow_trim(copy);
    return *folder == '/' && snprintf(path, PATH_MAX, "%s/%s", folder, rest) < PATH_MAX;
}

void tow_token_path(char path[PATH_MAX])
{
    static const char in_home[] = ".config/towline/token";
    if (join_path(secure_getenv("XDG_CONFIG_HOME"), "towline/token", path) ||
        join_path(secure_getenv("HOME"), in_home, path))
        return;
    struct passwd entry, *user = NULL;
    char texts[4096];
    getpwuid_r(geteuid(), &entry, texts, sizeof texts, &user);
    if (!user || !join_path(user->pw_dir, in_home, path))
        *path = '\0';
}

static tow_status fail_with_errno(const char *opcode, const char *path)
{
    if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
        return tow_fail_errno("read the token file");
    return tow_fail(TOW_AUTH_ERROR, "%.200s cannot be %s (%m)", path, opcode);
}

static tow_status check_file(int fd, const char *path)
{
    struct stat facts;
    if (fstat(fd, &facts) != 0)
        return fail_with_errno("read", path);
    if (!S_ISREG(facts.st_mode))
        return tow_fail(TOW_AUTH_ERROR, "%.200s is not a plain file", path);
    if (facts.st_uid != geteuid())
        return tow_fail(TOW_AUTH_ERROR, "%.200s belongs to another user", path);
    if (facts.st_mode & (S_IRWXG | S_IRWXO))
        return tow_fail(TOW_AUTH_ERROR,
                        "%.200s is open to other users (delete it, and a new one is made)", path);
    return TOW_OK;
}

static tow_status read_text(int fd, const char *path, char token[TOW_TOKEN_MAX + 1])
{
    char text[2 * TOW_TOKEN_MAX];
    ssize_t size = read(fd, text, sizeof text - 1);
    if (size < 0)
        return fail_with_errno("read", path);
    text[size] = '\0';
    bool whole = strlen(text) == (size_t)size && (size_t)size < sizeof text - 1;
    const char *trimmed = tow_trim(text);
    if (!whole || !*trimmed || strlen(trimmed) > TOW_TOKEN_MAX)
        return tow_fail(TOW_AUTH_ERROR,
                        "%.200s is empty, or is not a text of at most %d bytes (delete it, and a "
                        "new one is made)",
                        path, TOW_TOKEN_MAX);
    memcpy(token, trimmed, strlen(trimmed) + 1);
    return TOW_OK;
}

static tow_status read_file(const char *path, char token[TOW_TOKEN_MAX + 1])
{
    /* Opening a pipe would otherwise wait for its writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return errno == ENOENT ? tow_fail(TOW_NOT_FOUND, "%.200s does not exist", path)
                               : fail_with_errno("read", path);
    tow_status status = check_file(fd, path);
    if (status == TOW_OK)
        status = read_text(fd, path, token);
    close(fd);
    return status;
}

/* Root may have another user's HOME, as under `sudo -E`. What it made there would lock that user
 * out of the file. */
static tow_status make_folders(const char *path)
{
    char folder[PATH_MAX];
    bool foreign = false;
    for (const char *end = strchr(path + 1, '/'); end; end = strchr(end + 1, '/')) {
        struct stat facts;
        (void)snprintf(folder, sizeof folder, "%.*s", (int)(end - path), path);
        if (stat(folder, &facts) == 0)
            foreign = geteuid() == 0 && facts.st_uid != 0 && !(facts.st_mode & S_IWOTH);
        else if (!foreign && mkdir(folder, S_IRWXU) != 0 && errno != EEXIST)
            return fail_with_errno("made", path);
    }
    return foreign ? tow_fail(TOW_AUTH_ERROR, "%.200s would be in another user's folder", path)
                   : TOW_OK;
}

/* NFS has links but cannot rename without replacing, and some file systems are the other way. */
static bool publish(const char *draft, const char *path)
{
    return link(draft, path) == 0 || errno == EEXIST ||
           renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) == 0 || errno == EEXIST;
}

static tow_status make_file(const char *path)
{
    uint8_t random[RANDOM_BYTES];
    char line[2 * RANDOM_BYTES + 1], draft[PATH_MAX + sizeof ".XXXXXX"];
    tow_status status = tow_random(random, sizeof random);
    if (status == TOW_OK)
        status = make_folders(path);
    if (status != TOW_OK)
        return status;
    for (size_t i = 0; i < RANDOM_BYTES; i++)
        (void)snprintf(line + 2 * i, 3, "%02x", random[i]);
    line[sizeof line - 1] = '\n';
    (void)snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return fail_with_errno("made", path);
    errno = ENOSPC; /* A short write sets none. */
    if (write(fd, line, sizeof line) != sizeof line || fsync(fd) != 0 || !publish(draft, path))
        status = fail_with_errno("made", path);
    close(fd);
    unlink(draft);
    return status;
}

tow_status tow_token_read(const char *path, bool make, char token[TOW_TOKEN_MAX + 1])
{
    if (!*path)
        return tow_fail(TOW_AUTH_ERROR, "this user has no home, and XDG_CONFIG_HOME is not set");
    tow_status status = read_file(path, token);
    if (status != TOW_NOT_FOUND || !make)
        return status;
    status = make_file(path);
    if (status == TOW_OK)
        status = read_file(path, token);
    return status == TOW_NOT_FOUND ? tow_fail(TOW_AUTH_ERROR, "%.200s is a broken link", path)
                                   : status;
}

tow_status tow_user_token(char token[TOW_TOKEN_MAX + 1])
{
    char path[PATH_MAX];
    tow_token_path(path);
    tow_status status = tow_token_read(path, true, token);
    if (status == TOW_AUTH_ERROR)
        tow_set_error("there is no token, since %s. Give one as token=, or set TOWLINE_TOKEN",
                      tow_last_error());
    return status;
}
