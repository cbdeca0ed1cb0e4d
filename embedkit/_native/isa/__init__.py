"""One header and one module for each instruction set, and the choice among them."""
