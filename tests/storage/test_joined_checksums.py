import zlib

from embedkit.containers.writing import joined_checksum


def test_two_checksums_join_into_that_of_both_runs(rng):
    for sizes in [(0, 0), (0, 5), (5, 0), (1, 1), *rng.integers(100_000, size=(20, 2)).tolist()]:
        first, second = map(rng.bytes, sizes)
        assert joined_checksum(zlib.crc32(first), zlib.crc32(second), len(second)) == zlib.crc32(first + second)
