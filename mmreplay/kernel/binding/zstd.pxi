# Zstandard, through the `zstandard` package. Only its compiled methods are called: Python code
# could run a signal handler, in the middle of a row.

cdef object zstandard = None
cdef list packers = [], unpackers = []  # idle ones: each serves one thread at a time


cdef size_t pack_frame(const uint8_t *frame, size_t size, uint8_t *out, size_t limit) noexcept with gil:
    cdef bytes record
    try:
        packer = packers.pop() if packers else zstandard.ZstdCompressor(1)
        record = packer.compress(PyMemoryView_FromMemory(<char *> frame, size, PyBUF_READ))
        packers.append(packer)
    except BaseException:  # the frame is stored another way
        return MM_TOO_BIG
    if <size_t> len(record) > limit:
        return MM_TOO_BIG
    memcpy(out, <char *> record, len(record))
    return len(record)


cdef bint unpack_frame(const uint8_t *record, size_t record_size, uint8_t *frame, size_t size) noexcept with gil:
    cdef bytes unpacked
    try:
        view = PyMemoryView_FromMemory(<char *> record, record_size, PyBUF_READ)
        if zstandard.frame_content_size(view) != size:
            return False
        unpacker = unpackers.pop() if unpackers else zstandard.ZstdDecompressor()
        unpacked = unpacker.decompress(view)
        unpackers.append(unpacker)
    except BaseException:
        return False
    if <size_t> len(unpacked) == size:
        memcpy(frame, <char *> unpacked, size)
    return <size_t> len(unpacked) == size


def load_zstd():
    global zstandard
    with needs("mmreplay[zstd]"):
        zstandard = import_module("zstandard")
    mm_zstd.pack, mm_zstd.unpack = pack_frame, unpack_frame
