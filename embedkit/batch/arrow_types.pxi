# What a schema says: Arrow's format strings, and which types a column may have.

cdef int64_t LONGEST = 2**48  # values in an array; this keeps every product of a place and a width within 64 bits
cdef const char* NO_BYTES = ""
cdef dict REFUSED_TYPES = {
    "b": "bool", "tts": "time32", "ttm": "time32", "tt": "time64", "tD": "duration", "ti": "interval", "+s": "struct",
    "+m": "map", "+us": "sparse_union", "+ud": "dense_union", "+": "lists of lists",
}


cdef int reject_damage(str cause) except -1:
    raise ValueError(f"its Arrow data is damaged: {cause}")


cdef inline bint starts_with(const char* text, const char* start) noexcept nogil:
    cdef int i = 0
    while start[i] and text != NULL and text[i] == start[i]:
        i += 1
    return start[i] == 0


cdef inline bint is_letter(const char* format, const char* letters) noexcept nogil:
    return format[0] != 0 and format[1] == 0 and strchr(letters, format[0]) != NULL


cdef inline bint is_list(const char* format) noexcept nogil:
    return format[0] == b"+" and format[1] != 0 and strchr("lLwv", format[1]) != NULL


cdef inline bint is_binary(const char* format) noexcept nogil:
    return is_letter(format, "zZ") or starts_with(format, "vz") or starts_with(format, "w:")


cdef inline bint is_text(const char* format) noexcept nogil:
    return is_letter(format, "uU") or starts_with(format, "vu") or is_binary(format)


cdef inline bint is_rare(const char* format) noexcept nogil:
    """Times and decimals, whose stored integers Python turns into their meaning."""
    return starts_with(format, "ts") or starts_with(format, "td") or starts_with(format, "d:")


cdef rare_format(const char* format):
    if is_letter(format, "lLiIcCsSefgn"):
        return None
    return "text" if is_text(format) else format.decode("utf-8", "replace")


cdef int64_t size_after_colon(const char* format) except -1:
    """The size that a format such as "+w:3" states."""
    cdef const char* colon = strchr(format, b":")
    cdef int64_t size = -1 if colon == NULL else strtoll(colon + 1, NULL, 10)
    if not 0 <= size < 2**31:
        reject_damage("a fixed size is out of range")
    return size


cdef str name_of(const ArrowSchema* schema):
    return "" if schema.name == NULL else schema.name.decode("utf-8", "surrogateescape")


cdef const ArrowSchema* field_of(const ArrowSchema* schema, int64_t field) except NULL:
    if field >= schema.n_children or schema.children == NULL or schema.children[field] == NULL:
        reject_damage("its type lacks a field")
    return schema.children[field]


cdef int check_extension(const char* metadata) except -1:
    """Metadata is a count of pairs, and then each name and value after its length."""
    cdef int32_t _pair, name_size, value_size
    cdef const char* name = metadata + 8
    found = {}
    for _pair in range(<int32_t>u32_at(metadata)):
        name_size = <int32_t>u32_at(name - 4)
        value_size = -1 if name_size < 0 else <int32_t>u32_at(name + name_size)
        if value_size < 0:
            reject_damage("its metadata has a negative length")
        if name_size > 16 and memcmp(name, "ARROW:extension:", 16) == 0:
            found[name[16:name_size]] = (name + name_size + 4)[:value_size].decode("utf-8", "replace")
        name += <int64_t>name_size + value_size + 8
    if b"name" in found:
        extensions.check_exported(found[b"name"], found.get(b"metadata"))
    return 0


cdef int check_type(const ArrowSchema* schema, bint in_list) except -1:
    cdef const char* format = schema.format
    if format == NULL:
        reject_damage("it has no type")
    if schema.metadata != NULL:
        check_extension(schema.metadata)
    if schema.dictionary != NULL:
        return check_type(schema.dictionary, in_list)
    if is_letter(format, "lLiIcCsSefgn") or is_text(format) or is_rare(format):
        return 0
    if starts_with(format, "+r"):
        return check_type(field_of(schema, 1), in_list)
    if is_list(format) and not in_list:
        return check_type(field_of(schema, 0), True)
    code = format.decode("utf-8", "replace")
    name = REFUSED_TYPES.get(code[:3]) or REFUSED_TYPES.get(code[:2]) or REFUSED_TYPES.get(code[:1], repr(code[:40]))
    raise TypeError(f"it holds {name}, not text, numbers or lists of numbers or text")
