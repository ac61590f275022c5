/* Removing files with no wait for their space, which a file system frees when the last user lets go.
 * With online discard that takes about a millisecond a file, and a commit may remove hundreds. */
#ifndef MM_PINS_H
#define MM_PINS_H

typedef struct mm_pin mm_pin;

/* Adds a file to a list, which starts as NULL. Where that fails, removing the file is only slower. */
mm_pin *mm_pin_file(mm_pin *list, const char *path);
/* Lets go of the files on a thread of its own. */
void mm_unpin_later(mm_pin *list);
/* Returns when those threads are done. */
void mm_wait_for_unpins(void);

#endif
