// The sizes that flash attention is built in: the pass, the widest head, M and STEP. None spills registers.
//
// A card gets the largest of which two blocks fit a multiprocessor's shared memory, or else the smallest. That memory
// is 228 KiB on 9.0 and 164 KiB on 8.0, but 100 KiB on 8.6, 8.9 and 12.0.
FLASH(forward, 64, 2, 64)
FLASH(backward_queries, 64, 2, 32)
FLASH(backward_keys, 64, 2, 32)

FLASH(forward, 128, 2, 32)
FLASH(forward, 128, 1, 32)
FLASH(backward_queries, 128, 1, 64)
FLASH(backward_queries, 128, 1, 32)
FLASH(backward_queries, 128, 1, 16)
FLASH(backward_keys, 128, 1, 32)
FLASH(backward_keys, 128, 1, 16)

FLASH(forward, 256, 1, 32)
FLASH(forward, 256, 1, 16)
FLASH(backward_queries, 256, 1, 16)
FLASH(backward_keys, 256, 1, 16)

FLASH_WITH_DROPOUT(forward, 64, 2, 32)
FLASH_WITH_DROPOUT(backward_queries, 64, 2, 32)
FLASH_WITH_DROPOUT(backward_keys, 64, 1, 64)

FLASH_WITH_DROPOUT(forward, 128, 1, 32)
FLASH_WITH_DROPOUT(backward_queries, 128, 1, 16)
FLASH_WITH_DROPOUT(backward_keys, 128, 1, 16)

FLASH_WITH_DROPOUT(forward, 256, 1, 16)
FLASH_WITH_DROPOUT(backward_queries, 256, 1, 16)
FLASH_WITH_DROPOUT(backward_keys, 256, 1, 16)
