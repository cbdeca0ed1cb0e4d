# A batch from columns. Each key becomes a batch of its own, which uses the column's memory where it can, and the
# result is a view of them all.

cdef enum:
    # Of each column. The lookup cannot prefetch a row before it has the id, and columns lie far apart.
    PREFETCHED_BYTES = 512

cdef tuple ONE_KEY = ("key",)


@cython.final
@cython.internal
cdef class EqualBags:
    """Offsets of bags that all have one length. The columns of one call share them."""

    cdef ndarray latest
    cdef int64_t length

    cdef ndarray offsets(self, int64_t count, int64_t length):
        cdef int64_t bag
        cdef int64_t* offsets
        if self.latest is None or self.latest.shape[0] != count + 1 or self.length != length:
            self.latest, self.length = new_vector(count + 1, cnp.NPY_INT64), length
            offsets = <int64_t*>cnp.PyArray_DATA(self.latest)
            for bag in range(count + 1):
                offsets[bag] = bag * length
        return self.latest


cdef inline bint is_clean_integers(ndarray values) noexcept:
    """A shortcut past `ids_or_numbers`, which would return these as they are."""
    cdef int number = cnp.PyArray_TYPE(values)
    return cnp.PyArray_ISCARRAY_RO(values) and number in (cnp.NPY_INT64, cnp.NPY_INT32, cnp.NPY_UINT64)


cdef Jagged over_values(cls, ndarray values, ndarray offsets, int kind, int as_numbers):
    """None for values that are refused, so that Python words the error."""
    if kind == TEXT and as_numbers == ALWAYS:
        return None
    if as_numbers == ALWAYS or not is_clean_integers(values):
        try:
            values, kind = ids_or_numbers(values, "", AsNumbers(as_numbers))
        except (TypeError, ValueError):
            return None
    cdef int64_t start
    for start in range(0, min(cnp.PyArray_NBYTES(values), PREFETCHED_BYTES), CACHE_LINE):
        prefetch_far(<uintptr_t>cnp.PyArray_DATA(values) + start)
    cdef Jagged batch = blank(cls)
    batch.hold(ONE_KEY, values, offsets, None)
    if kind >= TEXT:
        batch.key_kinds = PyBytes_FromStringAndSize(<char*>&kind, 1)
    return batch


cdef Jagged over_column(cls, column, int as_numbers, EqualBags equal):
    cdef ndarray values
    if cnp.PyArray_CheckExact(column):
        values = <ndarray>column
        if not cnp.PyArray_ISNUMBER(values) or not 1 <= values.ndim <= 2:
            return None
        offsets = equal.offsets(values.shape[0], 1 if values.ndim == 1 else values.shape[1])
        values = safe_to_keep(values, "a column")
        flat = values if values.ndim == 1 else cnp.PyArray_Ravel(values, cnp.NPY_CORDER)
        return over_values(cls, flat, offsets, SIGNED_IDS, as_numbers)
    if type(column) is not ArrowColumn:
        return from_plain_lists(cls, ONE_KEY, [column], bytes([as_numbers])) if is_plain_sequence(column) else None
    try:
        parts = column.parts()
    except (TypeError, ValueError):
        return None
    if len(parts) != 1:
        return None
    values, offsets, nulls, format = parts[0]
    if nulls is not None or (format is not None and format != "text"):
        return None
    offsets = equal.offsets(values.shape[0], 1) if offsets is None else offsets
    return over_values(cls, values, offsets, SIGNED_IDS if format is None else TEXT, as_numbers)


def from_column(cls, column, int as_numbers):
    """A batch of one key, or None unless this is a usual and sound column of NumPy, Arrow or Python's lists."""
    return over_column(cls, column, as_numbers, EqualBags.__new__(EqualBags))


def from_columns(cls, tuple keys not None, list columns not None, bytes as_numbers not None, weighted, read_key):
    """`read_key(key, column, as_numbers)` reads the keys in `weighted`, and those that `from_column` does not take."""
    cdef Py_ssize_t key, count = len(keys)
    cdef bint has_weights = bool(weighted)
    cdef Jagged batch = None
    if not len(columns) == len(as_numbers) == count > 0:
        raise ValueError("a batch needs one column for each key")
    if not has_weights and is_plain_sequence(columns[0]):
        batch = from_plain_lists(cls, keys, columns, as_numbers)
    if batch is not None:
        return batch
    cdef EqualBags equal = EqualBags.__new__(EqualBags)
    cdef Selection selection = Selection.__new__(Selection, keys, None)
    cdef list batches = []
    for key in range(count):
        batch = None
        if not (has_weights and keys[key] in weighted):
            # A view takes its class from its first source, and the base class is quicker to make.
            batch = over_column(Jagged if key else cls, columns[key], as_numbers[key], equal)
        if batch is None:
            batch = read_key(keys[key], columns[key], as_numbers[key])
        batches.append(batch)
        selection.origins[key].source = key
        if batch.size != (<Jagged>batches[0]).size:
            raise ValueError(
                f"key {shown(keys[key])} has {batch.size} samples, but key {shown(keys[0])} has {batches[0].size}"
            )
    return view(tuple(batches), selection, batch.size)


def owning(Jagged batch not None):
    """A result of `from_columns` with arrays of its own, which no change to the columns can reach."""
    if batch.selection is None:
        return batch
    cdef Jagged flat = batch.flat()
    kinds, flat.key_kinds = flat.key_kinds, None
    return with_kinds(flat, kinds)
