"""Splits UTF-8 text into rows and cells.

pyarrow's reader forgives a stray quote, which changes a cell or swallows the rows after it, and it cannot say which
line a row came from. Python's reader makes an object of every cell. Neither takes a separator such as "::".

The cells of all columns go into one buffer, without their quotes and escapes, laid out as an Arrow array of strings.
A column is then a `take` from that array.
"""

cimport cython
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcmp

import numpy as np

cdef enum:
    QUOTE = 34
    BACKSLASH = 92
    SPACE = 32
    CR = 13
    LF = 10

cdef enum Outcome:
    NEXT_CELL
    NEXT_ROW
    UNFINISHED  # the text ends inside the row
    STRAY_QUOTE

# What a backslash and a letter stand for, in the text formats of PostgreSQL and MySQL.
cdef bytes UNESCAPED = bytes.maketrans(b"0btnvfr", b"\0\b\t\n\v\f\r")


@cython.final
cdef class _Scanner:
    """Copies cells from `text` to `cells`. It never writes more bytes than it has read, so `cells` cannot overflow."""

    cdef const uint8_t* text
    cdef const uint8_t* separator
    cdef const uint8_t* unescaped
    cdef uint8_t* cells
    cdef Py_ssize_t size, separator_size, read, written, line
    cdef bint quotes, backslash_quotes, backslash_escapes, spaces_after, spaces_before

    cdef inline bint at(self, uint8_t byte) noexcept nogil:
        return self.read < self.size and self.text[self.read] == byte

    cdef inline bint at_separator(self) noexcept nogil:
        if not self.separator_size or not self.at(self.separator[0]):
            return False
        return self.separator_size == 1 or (
            self.separator_size <= self.size - self.read
            and memcmp(self.text + self.read, self.separator, self.separator_size) == 0
        )

    cdef inline void skip_spaces(self) noexcept nogil:
        while self.at(SPACE) and not self.at_separator():
            self.read += 1

    cdef inline void copy_byte(self) noexcept nogil:
        cdef uint8_t byte = self.text[self.read]
        self.cells[self.written] = byte
        self.read += 1
        self.written += 1
        if byte == LF or (byte == CR and not self.at(LF)):
            self.line += 1

    cdef inline void copy_escape(self) noexcept nogil:
        """Copy what the backslash at `read` stands for. \\N marks a null, so it stays as it is."""
        if self.read + 1 == self.size or self.text[self.read + 1] == c"N":
            self.copy_byte()
        elif self.backslash_escapes:
            self.read += 1
            self.copy_byte()
            self.cells[self.written - 1] = self.unescaped[self.cells[self.written - 1]]
        else:
            if self.text[self.read + 1] == QUOTE or self.text[self.read + 1] == BACKSLASH:
                self.read += 1
            self.copy_byte()

    cdef inline void copy_quoted(self) noexcept nogil:
        """Copy a cell, and stop after its closing quote or at the end of the text."""
        self.read += 1
        while self.read < self.size:
            if self.at(BACKSLASH) and (self.backslash_quotes or self.backslash_escapes):
                self.copy_escape()
                continue
            if self.at(QUOTE):
                self.read += 1
                if not self.at(QUOTE):
                    return
            self.copy_byte()

    cdef inline void copy_unquoted(self) noexcept nogil:
        cdef Py_ssize_t start = self.written
        while self.read < self.size and not (self.at(LF) or self.at(CR) or self.at_separator()):
            if self.backslash_escapes and self.at(BACKSLASH):
                self.copy_escape()
            else:
                self.copy_byte()
        while self.spaces_before and self.written > start and self.cells[self.written - 1] == SPACE:
            self.written -= 1

    cdef Outcome copy_cell(self) noexcept nogil:
        """Copy one cell, and pass the separator or the line break after it."""
        if self.quotes and self.at(QUOTE):
            self.copy_quoted()
            if self.spaces_before:
                self.skip_spaces()
        else:
            self.copy_unquoted()
        if self.read == self.size:
            return UNFINISHED
        if self.at_separator():
            self.read += self.separator_size
            if self.spaces_after:
                self.skip_spaces()
            return NEXT_CELL
        if not (self.at(CR) or self.at(LF)):
            return STRAY_QUOTE
        if self.at(CR):
            self.read += 1
        if self.at(LF):
            self.read += 1
        self.line += 1
        return NEXT_ROW


def split(bytes text not None, dialect):
    """The fields of `rows.Rows`, for the rows of `text` that end in a line break."""
    if len(text) >= 2**31 - 1:
        raise ValueError("the text is too long for 32-bit offsets")
    cdef bytes separator = dialect.separator.encode()
    # Each cell but the last takes at least one byte of the text, which bounds their number.
    cdef uint8_t[::1] cells = np.empty(len(text) + 1, np.uint8)
    cdef int32_t[::1] offsets = np.empty(len(text) + 2, np.int32)
    cdef int32_t[::1] firsts = np.empty(len(text) + 1, np.int32)
    cdef int32_t[::1] starts = np.empty(len(text) + 1, np.int32)
    cdef int32_t[::1] lines = np.empty(len(text) + 1, np.int32)

    cdef _Scanner scanner = _Scanner()
    scanner.text, scanner.size, scanner.cells = text, len(text), &cells[0]
    scanner.separator, scanner.separator_size, scanner.unescaped = separator, len(separator), UNESCAPED
    scanner.quotes = dialect.quotes
    scanner.backslash_quotes, scanner.backslash_escapes = dialect.backslash_quotes, dialect.backslash_escapes
    scanner.spaces_after, scanner.spaces_before = dialect.spaces_after, dialect.spaces_before

    cdef Py_ssize_t cell = 0, row = 0
    cdef Outcome outcome = NEXT_ROW
    offsets[0] = firsts[0] = starts[0] = lines[0] = 0
    with nogil:
        while outcome == NEXT_CELL or outcome == NEXT_ROW:
            outcome = scanner.copy_cell()
            cell += 1
            offsets[cell] = scanner.written
            if outcome == NEXT_ROW:
                row += 1
                firsts[row], starts[row], lines[row] = cell, scanner.read, scanner.line
    cell = firsts[row]
    return (
        cells.base[: offsets[cell]],
        offsets.base[: cell + 1],
        firsts.base[: row + 1],
        starts.base[: row + 1],
        lines.base[: row + 1],
        scanner.read if outcome == STRAY_QUOTE else None,
    )
