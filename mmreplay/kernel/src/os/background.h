/* Waits for the disk that the writer leaves to short-lived threads. Nothing depends on their
 * outcome. */
#ifndef MM_BACKGROUND_H
#define MM_BACKGROUND_H

/* A removed file's space is freed when its last user lets go. With online discard that takes about
 * a millisecond, and a commit may remove hundreds of files. */
typedef struct mm_hold mm_hold;

/* Adds a file to a list, which starts as NULL. Where that fails, removing the file is only slower.
 */
mm_hold *mm_hold_file(mm_hold *list, const char *path);
void mm_release_later(mm_hold *list);

/* Empties the drive's cache, so that a commit finds little there. The file is opened anew, so that
 * an error is still reported to the writer's own descriptor. */
void mm_sync_later(const char *path);

void mm_wait_for_background(void);

#endif
