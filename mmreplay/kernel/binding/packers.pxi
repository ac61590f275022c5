# The way from the C code to a codec's packer, which is a Python object. What a packer raises waits
# in the log until the C code has returned.

cdef extern from *:
    """
    /* A decoding thread would otherwise make and free a thread state for each frame. */
    static void mm_keep_thread_state(void) {
        static _Thread_local bool is_kept;
        if (!is_kept) PyGILState_Ensure();
        is_kept = true;
    }
    """
    void mm_keep_thread_state()


cdef bytes as_bytes(buffer):
    return buffer if type(buffer) is bytes else memoryview(buffer).tobytes()


cdef bint is_from_outside(error) except -1:
    """Whether it comes from a signal handler or the system, and not from the frame or its record."""
    if isinstance(error, OSError) and is_alarm(error):
        return True
    return not isinstance(error, Exception) or isinstance(error, (Error, MemoryError))


cdef size_t pack_frame(
    mm_log *log, void *packer, const uint8_t *frame, size_t size, uint8_t *out, size_t limit
) noexcept with gil:
    cdef bytes record
    try:
        record = as_bytes((<object> packer).pack(PyBytes_FromStringAndSize(<const char *> frame, size)))
        if <size_t> len(record) <= limit:
            memcpy(out, <char *> record, len(record))
            return len(record)
    except BaseException as error:  # The frame is stored in another way.
        (<Log> log.owner).packer_error = error
    return MM_TOO_BIG


cdef bint unpack_frame(
    mm_log *log, void *packer, const uint8_t *record, size_t record_size, uint8_t *frame, size_t size
) noexcept with gil:
    cdef bytes unpacked
    mm_keep_thread_state()
    try:
        unpacked = as_bytes((<object> packer).unpack(PyBytes_FromStringAndSize(<const char *> record, record_size)))
        if <size_t> len(unpacked) == size:
            memcpy(frame, <char *> unpacked, size)
            return True
    except BaseException as error:
        (<Log> log.owner).packer_error = error
    return False


mm_packers.pack = pack_frame
mm_packers.unpack = unpack_frame
