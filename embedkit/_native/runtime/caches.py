"""The size of the CPU's last-level cache."""

import sys
from contextlib import suppress


def last_level_bytes(folder: str = "/sys/devices/system/cpu/cpu0/cache") -> int:
    """The cache size that Linux reports for one core, or if that is unknown, a size that nothing exceeds.

    glibc is not asked, because it counts the whole socket's cache.
    """
    with suppress(OSError, ValueError), open(f"{folder}/index3/size") as file:
        return int(file.read().strip().removesuffix("K")) * 1024
    return sys.maxsize
