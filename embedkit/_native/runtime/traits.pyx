"""The table of traits.h, for formats.py."""


def format_traits():
    """The traits of each format, in the order of their numbers."""
    return [
        {
            "number": format,
            "name": TRAITS[format].name.decode(),
            "bits": TRAITS[format].bits,
            "quantized": is_quantized(format),
            "trailer_bytes": TRAITS[format].trailer_bytes,
            "least_dim": TRAITS[format].least_dim,
        }
        for format in range(FORMAT_COUNT)
    ]
