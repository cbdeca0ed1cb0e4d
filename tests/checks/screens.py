"""How long a message may be."""


def fits_a_screen(text):
    return len(text) <= 24 * 80 and text.count("\n") < 24
