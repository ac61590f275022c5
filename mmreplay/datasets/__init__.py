"""Other formats, one module each, over one stream of blocks of transitions."""
