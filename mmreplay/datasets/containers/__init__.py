"""HDF5, Zarr and NumPy files, opened so that they can neither run code nor reach other files."""
