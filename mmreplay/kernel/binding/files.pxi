# A set of checksummed files, such as a segment. Python writes them; this side maps them and holds what is pending.

cdef tuple CODECS = ("auto", "raw", "zstd")  # in the order of MM_PATCHES, MM_RAW and MM_ZSTD


cdef class Files:
    cdef mm_segment c
    cdef size_t n_files, n_screens
    cdef readonly list paths

    def __init__(self, list paths, uint32_t salt, int64_t first, list layouts):
        cdef size_t index
        if self.c.files:
            raise TypeError("already initialised")
        self.paths = paths
        self.c.first = first
        self.c.files = <mm_file *> allocate(len(paths), sizeof(mm_file))
        self.n_files = len(paths)
        self.c.layouts = <mm_layout *> allocate(len(layouts), sizeof(mm_layout))
        self.c.owners = <mm_buffer *> allocate(len(layouts), sizeof(mm_buffer))
        self.n_screens = len(layouts)
        for index in range(self.n_files):
            self.c.files[index].salt = salt + (<uint32_t> index << 20)
        for index in range(self.n_screens):
            depth, outer, inner, pitch, pixel, codec = layouts[index]
            if not (0 < depth <= MM_MAX_DEPTH and outer > 0 and inner > 0 and 0 < pixel <= MM_LANE) or pitch and not MM_LANE <= pitch <= outer * inner:
                raise ValueError("impossible frame layout")
            if codec == "zstd":
                load_zstd()
            self.c.layouts[index] = mm_layout(depth, outer, inner, pitch, pixel, CODECS.index(codec))

    def __dealloc__(self):
        self.release()
        free(self.c.files)
        free(self.c.layouts)
        free(self.c.owners)

    def close(self):
        self.release()

    @cython.final
    cdef void release(self) noexcept:
        cdef size_t index
        for index in range(self.n_files):
            mm_file_close(self.c.files + index)
        for index in range(self.n_screens):
            mm_buffer_free(self.c.owners + index)

    cdef mm_file *file(self, size_t index) except NULL:
        if index >= self.n_files:
            raise IndexError(index)
        return self.c.files + index

    @property
    def first(self):
        return self.c.first

    @property
    def rows(self):
        return self.c.rows

    def sizes(self):
        return [mm_file_size(self.c.files + index) for index in range(self.n_files)]

    def stored(self):
        return [self.c.files[index].stored for index in range(self.n_files)]

    def tail_sums(self):
        return [self.c.files[index].tail_sum for index in range(self.n_files)]

    def put(self, size_t index, bytes data not None):
        cdef mm_file *file = self.file(index)
        if not mm_reserve(&file.pending, len(data)):
            raise MemoryError
        mm_put(&file.pending, <char *> data, len(data))

    def pending(self, size_t index):
        cdef mm_file *file = self.file(index)
        cdef size_t blocks = mm_file_size(file) // MM_BLOCK - file.stored // MM_BLOCK
        cdef bytes sums = PyBytes_FromStringAndSize(NULL, 4 * blocks)
        tail_sum = mm_file_pending_sums(file, <uint32_t *> <char *> sums)
        return PyBytes_FromStringAndSize(<char *> file.pending.bytes, file.pending.size), sums, tail_sum

    def map(self, size_t index, uint64_t size, str sums_path, bint growing, bint anew=False):
        cdef mm_file *file = self.file(index)
        path = self.paths[index]
        cdef int error = mm_map_file(&file.data, os.fsencode(path), size, growing, anew)
        if not error:
            path = sums_path
            error = mm_map_file(&file.sums, os.fsencode(path), size // MM_BLOCK * 4, growing, anew)
        if error:
            raise OSError(error, os.strerror(error), path)
        if not mm_file_prepare(file, size):
            raise MemoryError

    def settle(self, int64_t rows, list sizes, list tail_sums):
        cdef size_t index
        self.c.rows = rows
        for index in range(self.n_files):
            mm_file_settle(self.c.files + index, sizes[index], tail_sums[index])
        for index in range(self.n_screens):
            mm_buffer_free(self.c.owners + index)

    def read(self, size_t index, uint64_t at, uint64_t size):
        cdef mm_file *file = self.file(index)
        cdef const uint8_t *data
        with nogil:
            mm_file_advise(file, at, size)
            data = mm_file_read(file, at, size)
        if not data:
            raise damage(self.paths[index], at)
        return PyBytes_FromStringAndSize(<const char *> data, size)

    def block_sums(self, size_t index, uint64_t count):
        cdef mm_file *file = self.file(index)
        if count > file.stored // MM_BLOCK:
            raise IndexError(count)
        return PyBytes_FromStringAndSize(<const char *> file.sums.bytes, 4 * count)

    def records(self, size_t index, cnp.ndarray numbers not None, size_t width):
        cdef mm_file *file = self.file(index)
        cdef const int64_t *wanted = int64s(numbers)
        cdef cnp.ndarray records = new_values(numbers, (width,), np.dtype(np.uint8), width)
        cdef const uint8_t *data
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(numbers)):
            data = mm_file_read(file, wanted[i] * width, width) if wanted[i] >= 0 else NULL
            if not data:
                raise damage(self.paths[index], wanted[i] * width)
            memcpy(records.data + i * width, data, width)
        return records

    def damaged_blocks(self, size_t index):
        cdef mm_file *file = self.file(index)
        cdef uint64_t block, ahead = 1024
        cdef list damaged = []
        for block in range((file.stored + MM_BLOCK - 1) // MM_BLOCK):
            if block % ahead == 0:
                mm_file_advise(file, block * MM_BLOCK, 2 * ahead * MM_BLOCK)
                PyErr_CheckSignals()
            if not mm_file_check(file, block):
                damaged.append(block)
        return damaged


cdef object damage(path, uint64_t at):
    return DamageError(
        f"{path} is damaged near byte {at}: it fails its checksum or contradicts itself. "
        "`mmreplay verify` lists the transitions concerned and `mmreplay repair` saves the rest."
    )
