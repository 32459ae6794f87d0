// What one core does with the blocks when both pools are its own.
#include <stdint.h>
#include <string.h>

void copy_blocks(char *into, const char *from, const int64_t (*rows)[3], int64_t count,
                 int64_t repeats)
{
    for (int64_t repeat = 0; repeat < repeats; repeat++) {
        for (int64_t i = 0; i < count; i++) {
            memcpy(into + rows[i][0], from + rows[i][1], (size_t)rows[i][2]);
        }
    }
}
