/* Loads each cache line of the given rows and does nothing else: the least that a lookup can cost. */
#include <stdint.h>

uint64_t load_rows(const uint8_t *table, int64_t row_bytes, const int32_t *ids, int64_t count, int64_t ahead) {
    uint64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint8_t *row = table + ids[i] * row_bytes;
        const uint8_t *next = table + ids[i + ahead < count ? i + ahead : i] * row_bytes;
        for (int64_t byte = 0; byte < row_bytes; byte += 64) {
            __builtin_prefetch(next + byte);
            total += row[byte];
        }
        __builtin_prefetch(next + row_bytes - 1);
        total += row[row_bytes - 1];
    }
    return total;
}
