# Appending. `add` is the whole of an ordinary Replay.add; it declines whatever needs Python.

cdef double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


def clock():
    return now()


cdef object NumpyBool = np.bool_, NumpyInteger = np.integer, Float32 = np.float32, Float64 = np.float64


@cython.final
cdef class Slot:
    """Where one leaf of a transition goes, and what it must look like."""

    cdef size_t index
    cdef cnp.ndarray like  # has the leaf's shape and dtype
    cdef object convert, kept
    cdef int kind
    cdef uint64_t scalar

    def __cinit__(self, size_t index, tuple shape, cnp.dtype dtype, convert):
        self.index, self.convert = index, convert
        self.like = np.broadcast_to(np.zeros((), dtype), shape)
        self.kind = -1 if shape else dtype.type_num

    cdef bint fits(self, cnp.ndarray array) noexcept:
        return (
            cnp.PyArray_TYPE(array) == cnp.PyArray_TYPE(self.like)
            and cnp.PyArray_ISNOTSWAPPED(array)
            and cnp.PyArray_IS_C_CONTIGUOUS(array)
            and cnp.PyArray_SAMESHAPE(array, self.like)
        )

    cdef bint take_float(self, double value) noexcept:
        cdef float narrow = <float> value
        if self.kind == cnp.NPY_FLOAT64:
            memcpy(&self.scalar, &value, 8)
        elif self.kind == cnp.NPY_FLOAT32 and fabs(value) <= FLT_MAX:
            memcpy(&self.scalar, &narrow, 4)
        else:
            return False
        return True

    cdef bint take_integer(self, value) except -1:
        cdef int overflow
        cdef int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return False
        self.scalar = <uint64_t> whole  # little-endian: a narrower value is its first bytes
        return (
            self.kind == cnp.NPY_INT64
            or self.kind == cnp.NPY_INT32 and whole == <int32_t> whole
            or self.kind == cnp.NPY_UINT8 and 0 <= whole < 256
            or self.kind == cnp.NPY_BOOL and 0 <= whole < 2
            or whole == <int32_t> whole and self.take_float(whole)
        )

    cdef const uint8_t *bytes_of(self, value) except NULL:
        """The value's bytes, valid until the next call. Only unusual values reach `convert`."""
        if type(value) is cnp.ndarray:
            if self.fits(value):
                self.kept = value
                return <const uint8_t *> (<cnp.ndarray> value).data
        elif self.kind >= 0:
            if isinstance(value, float):
                if self.take_float(value):
                    return <const uint8_t *> &self.scalar
            elif type(value) is Float32 and self.kind == cnp.NPY_FLOAT32:
                cnp.PyArray_ScalarAsCtype(value, &self.scalar)
                return <const uint8_t *> &self.scalar
            elif isinstance(value, (int, NumpyInteger)) and not cnp.is_timedelta64_object(value):
                if self.take_integer(value):
                    return <const uint8_t *> &self.scalar
        self.kept = self.convert(value)
        if not self.fits(<cnp.ndarray?> self.kept):
            raise TypeError("a converted value does not fit its column")
        return <const uint8_t *> (<cnp.ndarray> self.kept).data


cdef bint bind(plan, value, const uint8_t **pointers) except -1:
    """Points at each leaf of `value`. False if it is not nested exactly as `plan` is."""
    cdef Py_ssize_t i
    if type(plan) is Slot:
        pointers[(<Slot> plan).index] = (<Slot> plan).bytes_of(value)
    elif type(plan) is dict:
        if not isinstance(value, dict) or len(value) != len(<dict> plan):
            return False
        for key, part in (<dict> plan).items():
            if key not in value or not bind(part, value[key], pointers):
                return False
    else:
        if not isinstance(value, tuple) or len(value) != len(<tuple> plan):
            return False
        for i in range(len(<tuple> plan)):
            if not bind((<tuple> plan)[i], value[i], pointers):
                return False
    return True


cdef struct Strided:
    const uint8_t *base
    Py_ssize_t stride


cdef Strided rows_of(cnp.ndarray array, Py_ssize_t count, size_t width) except *:
    """Rows may lie anywhere, and overlap as in a sliding window, if each is contiguous."""
    if array is None or not array.ndim or array.shape[0] != count or <size_t> array.nbytes != count * width:
        raise ValueError("the rows do not fit the log")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) and not cnp.PyArray_IS_C_CONTIGUOUS(array[:1]):
        raise ValueError("the rows are not contiguous")
    return Strided(<const uint8_t *> array.data, array.strides[0])


cdef int truth(value) except -2:
    """1 or 0 for a bool, or for the integers 1 and 0; otherwise -1."""
    if value is False or value is True:
        return value is True
    if type(value) is NumpyBool or type(value) is int and 0 <= value <= 1:
        return 1 if value else 0
    return -1


@cython.final
@cython.no_gc_clear
cdef class Appender:
    cdef mm_appender c
    cdef mm_row row
    cdef Log log
    cdef object obs_plan, next_plan, action_plan, reward_plan, extras_plan
    cdef list slots
    cdef public int64_t capacity, until_id
    cdef public uint64_t until_pending
    cdef public double deadline

    def __cinit__(self, Log log not None, tuple plans, list slots):
        cdef size_t count = log.c.n_columns + log.c.n_screens
        self.log, self.slots = log, slots
        self.c.log = &log.c
        self.obs_plan, self.next_plan, self.action_plan, self.reward_plan, self.extras_plan = plans
        self.row.values = <const uint8_t **> allocate(2 * count, sizeof(void *))
        self.row.nexts = self.row.values + count

    def __dealloc__(self):
        if self.c.log:
            mm_leave_segment(&self.c, True)
        mm_buffer_free(&self.c.scratch)
        free(self.row.values)

    @property
    def segment_size(self):
        return self.c.segment_size

    @property
    def full(self):
        return self.c.full

    @property
    def pending_size(self):
        return self.c.pending_size

    def flushed(self):
        self.until_pending -= min(self.until_pending, self.c.pending_size)
        self.c.pending_size = 0

    def update_digests(self):
        if not mm_update_digests(&self.c):
            raise MemoryError

    def enter_segment(self, uint64_t size, bint new_layouts):
        mm_leave_segment(&self.c, new_layouts)
        self.c.segment_size = size

    def regroup(self, Files segment not None):
        if not mm_regroup(&self.c, &segment.c):
            raise MemoryError

    @property
    def due(self):
        return self.needs_upkeep()

    cdef bint needs_upkeep(self) noexcept nogil:
        return (
            self.log.c.stop >= self.until_id
            or self.c.pending_size >= self.until_pending
            or self.c.full
            or not self.log.c.n_segments
        )

    cdef bint append(self) noexcept nogil:
        if not mm_append(&self.c, &self.row):
            return False
        self.log.c.start = max(self.log.c.start, self.log.c.stop - self.capacity)
        return True

    def add(self, obs, action, reward, next_obs, terminated, truncated, stream, extras, first):
        cdef int ended = truth(terminated), cut = truth(truncated), begins = -1 if first is None else truth(first)
        cdef Slot slot
        if self.needs_upkeep() or now() >= self.deadline or ended < 0 or cut < 0 or (begins < 0 and first is not None):
            return False
        if not (type(stream) is int or isinstance(stream, NumpyInteger)) or not 0 <= stream < MM_STREAMS:
            return False
        try:
            if not (
                bind(self.obs_plan, obs, self.row.values)
                and (next_obs is None or bind(self.next_plan, next_obs, self.row.nexts))
                and bind(self.action_plan, action, self.row.values)
                and bind(self.reward_plan, reward, self.row.values)
                and (not self.extras_plan if extras is None else bind(self.extras_plan, extras, self.row.values))
            ):
                return False
            self.row.stream, self.row.first = stream, begins
            self.row.flags = ended * MM_TERMINATED | cut * MM_TRUNCATED | (next_obs is not None) * MM_HAS_NEXT
            if not self.append():
                raise MemoryError
        finally:
            for slot in self.slots:
                slot.kept = None
        return True

    def add_rows(self, list values, list nexts, const int64_t[::1] rows, const int64_t[::1] streams,
                 const uint8_t[::1] flags, const int8_t[::1] first, Py_ssize_t position):
        cdef size_t i, count = self.log.c.n_columns + self.log.c.n_screens
        cdef Py_ssize_t row, n = flags.shape[0]
        cdef Strided *arrays = <Strided *> allocate(2 * count, sizeof(Strided))
        cdef size_t width
        cdef bint sound = len(values) == len(nexts) == <Py_ssize_t> count and streams.shape[0] == first.shape[0] == n
        cdef bint has_nexts = True
        try:
            for i in range(count if sound else 0):
                if i < self.log.c.n_columns:
                    width = self.log.c.widths[i]
                else:
                    width = self.log.c.screen_sizes[i - self.log.c.n_columns]
                arrays[i] = rows_of(values[i], n, width)
                if nexts[i] is not None:
                    arrays[count + i] = rows_of(nexts[i], n, width)
                elif i >= self.log.c.n_columns or self.log.c.paired[i]:
                    has_nexts = False
            with nogil:
                while sound and position < rows.shape[0] and not self.needs_upkeep():
                    row = rows[position]
                    sound = 0 <= row < n and 0 <= streams[row] < MM_STREAMS
                    sound = sound and (has_nexts or not flags[row] & MM_HAS_NEXT)
                    if not sound:
                        break
                    for i in range(2 * count):  # the nexts follow the values
                        self.row.values[i] = arrays[i].base + row * arrays[i].stride if arrays[i].base else NULL
                    self.row.stream, self.row.flags, self.row.first = streams[row], flags[row], first[row]
                    if not self.append():
                        with gil:
                            raise MemoryError
                    position += 1
        finally:
            free(arrays)
        if not sound:
            raise ValueError("the rows do not fit the log")
        return position
