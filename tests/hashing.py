"""What text and crosses must hash to, from the xxhash package, and two strings that collide."""

import itertools

import xxhash

PRIMES = [None, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5]
WORD = 2**64


def _signed(bits):
    return (bits + 2**63) % WORD - 2**63


def of_text(text):
    return _signed(xxhash.xxh64_intdigest(text.encode() if isinstance(text, str) else text, 42))


def of_cross(values):
    seed = 42
    for value in values:
        id = of_text(value) if isinstance(value, str) else value
        seed = xxhash.xxh64_intdigest((id % WORD).to_bytes(8, "little"), seed)
    return _signed(seed)


def _rotated(bits, by):
    return (bits << by | bits >> 64 - by) % WORD


def _mixed(eight_bytes):
    return _rotated(int.from_bytes(eight_bytes, "little") * PRIMES[2] % WORD, 31) * PRIMES[1] % WORD


def _state_after(first_half):
    return (_rotated(42 + PRIMES[5] + 16 ^ _mixed(first_half), 27) * PRIMES[1] + PRIMES[4]) % WORD


def collision():
    """Two strings of 16 bytes with one hash. XXH64's rounds can be undone, so a second half can cancel any first."""
    for number in itertools.count():
        start = b"%08d" % number
        wanted = _state_after(b"The Long") ^ _mixed(b" Goodbye") ^ _state_after(start)
        end = _rotated(wanted * pow(PRIMES[1], -1, WORD) % WORD, 33) * pow(PRIMES[2], -1, WORD) % WORD
        if (text := start + end.to_bytes(8, "little")).isascii() and text.decode().isprintable():
            return "The Long Goodbye", text.decode()
