# `concat`: each key of the result is that key's bags in the first batch, then in the second, and so on.

cdef list check_batches(batches):
    if isinstance(batches, Jagged) or not hasattr(batches, "__iter__"):
        raise TypeError(f"batches must be a list of batches, not one {type(batches).__name__}")
    cdef list checked = list(batches)
    if not checked:
        raise ValueError("there are no batches to join; pass at least one")
    for index, batch in enumerate(checked):
        if not isinstance(batch, Jagged):
            raise TypeError(f"batches[{index}] is a {type(batch).__name__}, not a Batch")
        keys, first_keys = (<Jagged>batch).keys, (<Jagged>checked[0]).keys
        if keys != first_keys and (odd_keys := set(keys) ^ set(first_keys)):
            odd = next(key for key in first_keys + keys if key in odd_keys)
            raise ValueError(
                f"batches[{index}] has the keys {listing(keys, near=odd)}, but batches[0] has "
                f"{listing(first_keys, near=odd)}; only one of them has {shown(odd)}"
            )
    return checked


cdef int describe_parts(Bags* parts, list batches, Py_ssize_t key) except -1:
    """Find one key's bags in each batch. `key` is its place in the first."""
    cdef tuple keys = (<Jagged>batches[0]).keys
    cdef Jagged batch
    cdef Py_ssize_t index
    for index in range(len(batches)):
        batch = <Jagged>batches[index]
        batch.bags(key if batch.keys is keys else <Py_ssize_t>batch._place_of(keys[key]), parts + index)
    return 0


cdef bint has_top_bit(const Bags* bags) noexcept nogil:
    cdef int64_t i, bits = 0
    for i in range(bags.begin, bags.end):
        bits |= id_at(bags, i)
    return bits < 0


cdef int common_kind(const Bags* parts, Py_ssize_t count, str key) except -1:
    """The kind of one key in the result. A part with no values has no say in it."""
    cdef Py_ssize_t index
    cdef dict first_of_kind = {}
    for index in range(count):
        if parts[index].begin < parts[index].end:
            first_of_kind.setdefault(parts[index].kind, index)
    if len(first_of_kind) <= 1:
        return next(iter(first_of_kind), parts[0].kind)
    first_kind = next(iter(first_of_kind))
    for kind, index in first_of_kind.items():
        if Kind(kind).public_name != Kind(first_kind).public_name:
            raise TypeError(
                f"{shown(key)} is of the kind {Kind(kind).public_name!r} in batches[{index}], but of the kind "
                f"{Kind(first_kind).public_name!r} in batches[{first_of_kind[first_kind]}]"
            )
    if first_kind >= Kind.NUMBERS:
        return max(first_of_kind)  # the narrowest type
    cdef dict needs_kind = {}  # the first part with ids that only its own type can hold
    for index in range(count):
        if has_top_bit(parts + index):
            needs_kind.setdefault(parts[index].kind, index)
    if len(needs_kind) == 2:
        raise ValueError(
            f"{shown(key)} has negative ids in batches[{needs_kind[SIGNED_IDS]}] and ids of 2**63 or more in "
            f"batches[{needs_kind[UNSIGNED_IDS]}]; no 64-bit integer type holds both"
        )
    return next(iter(needs_kind), SIGNED_IDS)


cdef bint append_part(const Bags* target, int64_t* offsets, Bags part, int64_t size) noexcept nogil:
    """Continue `offsets` from `offsets[0]`, and copy the part's ids and weights there. False for bad offsets."""
    cdef int64_t i, stop = part.begin, filled = offsets[0], count = part.end - part.begin
    cdef int64_t width = 8 if part.wide_ids else 4
    cdef float* weights = <float*>target.weights
    for i in range(size):
        stop = bag_stop(&part, i, stop)
        if stop < 0:
            return False
        offsets[i + 1] = filled + stop - part.begin
    if target.wide_ids == part.wide_ids:
        memcpy(<char*>target.ids + filled * width, <const char*>part.ids + part.begin * width, count * width)
    else:
        for i in range(count):
            (<int64_t*>target.ids)[filled + i] = id_at(&part, part.begin + i)
    if part.weights != NULL:
        memcpy(weights + filled, part.weights + part.begin, 4 * count)
    elif weights != NULL:
        for i in range(count):
            weights[filled + i] = 1
    return stop == part.end


cdef Jagged join_keys(Jagged template, list batches, const Bags* parts, list keys, bint weighted):
    """Join the keys at the places `keys`, under the keys of `template`. `parts` has each key's bags in each batch."""
    cdef Py_ssize_t key, index, batch_count = len(batches)
    cdef int64_t size, id_count = 0, sample_count = sum([(<Jagged>batch).size for batch in batches])
    cdef bint wide = False, copied
    cdef const Bags* part
    kinds = bytearray()
    for key in keys:
        kinds.append(common_kind(parts + key * batch_count, batch_count, (<Jagged>batches[0]).keys[key]))
        for index in range(key * batch_count, (key + 1) * batch_count):
            id_count += parts[index].end - parts[index].begin
            wide |= parts[index].wide_ids
    cdef ndarray ids = new_vector(id_count, id_type(False, wide))
    cdef ndarray weights = new_vector(id_count, cnp.NPY_FLOAT32) if weighted else None
    cdef ndarray offset_array = new_vector(len(keys) * sample_count + 1, cnp.NPY_INT64)
    cdef Bags target = bags_of(ids, offset_array, weights)
    cdef int64_t* offsets = <int64_t*>data_of(offset_array)
    offsets[0] = 0
    for key in keys:
        for index in range(batch_count):
            part, size = parts + key * batch_count + index, (<Jagged>batches[index]).size
            with nogil:
                copied = append_part(&target, offsets, part[0], size)
            if not copied:
                (<Jagged>batches[index]).reject_offsets(batches[index]._place_of((<Jagged>batches[0]).keys[key]))
            offsets += size
    return with_kinds(template.derive(ids, offset_array, weights, None), bytes(kinds) if any(kinds) else None)


def concat(batches):
    """A batch with a copy of the samples of all `batches`, in order, under the keys of the first."""
    cdef list checked = check_batches(batches), plain_keys = [], weighted_keys = []
    cdef Jagged first = checked[0], plain, weighted
    cdef Py_ssize_t key, index, count = len(checked)
    cdef Bags* parts = <Bags*>PyMem_Malloc(len(first.keys) * count * sizeof(Bags))
    if parts == NULL:
        raise MemoryError
    try:
        origins = []
        for key in range(len(first.keys)):
            describe_parts(parts + key * count, checked, key)
            has_weights = any([parts[key * count + index].weights != NULL for index in range(count)])
            group = weighted_keys if has_weights else plain_keys
            origins.append((has_weights, len(group)))
            group.append(key)
        if not (plain_keys and weighted_keys):
            return join_keys(first, checked, parts, plain_keys or weighted_keys, bool(weighted_keys))
        # Keys that no batch gives weights get arrays of their own, so that they stay unweighted.
        plain = join_keys(template_for(first, plain_keys), checked, parts, plain_keys, False)
        weighted = join_keys(template_for(first, weighted_keys), checked, parts, weighted_keys, True)
        return view((plain, weighted), Selection(first.keys, origins), plain.size)
    finally:
        PyMem_Free(parts)
