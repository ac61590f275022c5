"""Import and export. Each format is a module that reads or writes blocks of transitions."""
