"""Where the files of a store are kept, and what a process may spend on them."""
